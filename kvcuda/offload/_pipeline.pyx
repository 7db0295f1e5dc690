"""The staged pipeline that takes blocks across the link.

Two streams take turns. Each copies a slice between the host and its own staging buffer, and runs a
kernel between that and the cache, so one's kernel hides behind the other's copy. Copy engines
ignore priority and serve copies in order. But a pipeline has only two waiting at a time, so
another pipeline's copies get their turn at once.
"""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libcpp.algorithm cimport find, is_sorted
from libcpp.vector cimport vector

from ..core._args cimport MAX_STAGED_BLOCKS, Plane, StageBlocksArgs
from ..core._backend cimport COPY_ROWS, NOTHING, Rows, new_command, new_launch
from ..core._dtypes cimport as_dtype
from ..core._integers cimport read_ints
from ..core._memory cimport Pinning, Pool
from ..core._stream cimport Event, Stream
from ..core._view cimport DEVICE, View
from ..paged._ids cimport refuse_repeats
from ..paged._planes cimport Planes


@cython.final
cdef class Blocks:
    """The checked ids at one end of a transfer. Those that are `written` must differ."""

    cdef vector[int32_t] ids

    def __init__(self, ids, str name, int64_t num_blocks, bint written, null_block=None):
        read_ints(ids, name, 0, num_blocks - 1, self.ids)
        if written:
            refuse_repeats(self.ids, name, -1, 1)
        if written and null_block is not None:
            if find(self.ids.begin(), self.ids.end(), <int32_t>null_block) != self.ids.end():
                raise ValueError(f"{name} has {null_block}, the null block, which is never written")

    def __len__(self):
        return self.ids.size()

    def stamp(self, int64_t[:, ::1] last, int column, int64_t number):
        """Set `column` in these blocks' rows, and return the largest that each column held."""
        cdef vector[int64_t] largest = vector[int64_t](last.shape[1])
        for block in self.ids:
            for i in range(last.shape[1]):
                largest[i] = max(largest[i], last[block, i])
        for block in self.ids:
            last[block, column] = number
        return largest


@cython.final
cdef class Route:
    """What one transfer moves. The pairs are in order of host block, so neighbours share a copy."""

    cdef Planes planes
    cdef uintptr_t kernel
    cdef tuple chunks
    cdef vector[int32_t] blocks, host_blocks
    cdef int64_t num_layers, block_bytes, chunk_blocks, slice_bytes

    def __init__(self, cache, host, Blocks blocks, Blocks host_blocks, slice_bytes):
        cdef vector[int32_t]* parked = &host_blocks.ids
        cdef const Py_ssize_t[::1] order
        self.blocks, self.host_blocks = blocks.ids, host_blocks.ids
        if not is_sorted(parked.begin(), parked.end()):
            order = np.argsort(<int32_t[:parked.size()]>parked.data())
            for i in range(order.shape[0]):
                self.blocks[i], self.host_blocks[i] = blocks.ids[order[i]], parked[0][order[i]]
        self.planes = cache._planes
        self.chunks, self.chunk_blocks = host._chunks, host._chunk_blocks
        self.kernel = self.planes.kernel("stage_blocks")
        self.num_layers, self.block_bytes = cache.spec.num_layers, cache.spec.block_bytes
        self.slice_bytes = max(slice_bytes, self.block_bytes // self.num_layers)

    def __len__(self):
        return self.blocks.size()


@cython.final
cdef class Pipeline:
    """One direction at one priority. Its caller runs one transfer's calls at a time."""

    cdef Pool pool
    cdef bint to_cache
    cdef Stream stream, other  # Whose turn it is, and whose it is not.
    cdef View staging, other_staging
    cdef Event end, other_end  # Of their last slices.

    def __init__(self, device, bint to_cache, int priority):
        self.pool, self.to_cache = device._pool, to_cache
        self.stream, self.other = device.stream(priority), device.stream(priority)

    def reserve(self, Route route):
        """Have staging for a route, so that it cannot run out of memory half way."""
        cdef int64_t least = route.block_bytes // route.num_layers
        cdef int64_t nbytes = max(min(route.slice_bytes, route.block_bytes * len(route)), least)
        if self.staging is None or self.staging.extent[0] < nbytes:
            nbytes = min(1 << (<object>nbytes - 1).bit_length(), route.slice_bytes)
            self.staging, self.other_staging = self.new_staging(nbytes), self.new_staging(nbytes)

    cdef View new_staging(self, int64_t nbytes):
        cdef View staging = View.__new__(View)
        staging.allocate_flat(self.pool, nbytes, as_dtype(np.uint8), DEVICE)
        return staging

    def begin(self, list after):
        """Start a transfer once these events have completed, and return that moment."""
        for event in after:
            self.stream.follow(event)
        start = self.stream.record(timing=True)
        self.other.follow(start)
        return start

    def reach(self, Route route, bint timing):
        """An event that completes once all that this pipeline was given has."""
        if self.other_end is not None:
            self.stream.follow(self.other_end)
        command = new_command(NOTHING)
        self.end = self.stream.submit(&command, (), (route,), timing)
        return self.end

    def move(self, Route route, int64_t first_layer, int64_t end_layer, int64_t most_bytes):
        """Queue some layers of all the route's blocks, in slices of `most_bytes` if they fit."""
        cdef int64_t layer_bytes = route.block_bytes // route.num_layers
        cdef int64_t slice_bytes = max(min(route.slice_bytes, most_bytes), layer_bytes)
        cdef int64_t layers = min(end_layer - first_layer, slice_bytes // layer_bytes)
        cdef int64_t blocks = slice_bytes // (layers * layer_bytes), total = len(route)
        blocks = min(blocks, <int64_t>MAX_STAGED_BLOCKS)
        for layer in range(first_layer, end_layer, layers):
            for block in range(0, total, blocks):
                if layer > first_layer or block or first_layer:
                    self.take_turns()
                self.move_slice(
                    route, layer, min(layers, end_layer - layer), block, min(blocks, total - block)
                )

    cdef int take_turns(self) except -1:
        self.end, self.other_end = self.other_end, self.end
        self.stream, self.other = self.other, self.stream
        self.staging, self.other_staging = self.other_staging, self.staging
        return 0

    cdef int move_slice(
        self, Route route, int64_t layer, int64_t layers, int64_t first, int64_t count
    ) except -1:
        cdef int64_t layer_bytes = route.block_bytes // route.num_layers
        cdef int64_t per_layer = len(route.planes.views) // route.num_layers
        cdef StageBlocksArgs args
        args.planes = <Plane*>route.planes.table.data + layer * per_layer
        args.staging, args.staged_block_bytes = self.staging.data, layers * layer_bytes
        args.first_offset_bytes = layer * layer_bytes
        args.vector_bytes, args.to_cache = route.planes.vector_bytes, self.to_cache
        for i in range(count):
            args.blocks[i] = route.blocks[first + i]
        launch = new_launch(route.kernel, &args, sizeof(args), count, 0)
        route.planes.shape_launch(&launch, layers * per_layer)

        cdef vector[Rows] pieces
        self.list_pieces(route, &args, first, count, pieces)
        copy = new_command(COPY_ROWS)
        copy.src, copy.nbytes = <char*>pieces.data(), pieces.size() * sizeof(Rows)

        cdef tuple views = route.planes.views[layer * per_layer:(layer + layers) * per_layer]
        held = self.staging, route
        self.stream.follow_imports(views)
        backend = self.pool.timeline.backend
        if self.to_cache:  # The second command's event stands for both.
            backend.submit(self.stream.handle, &copy, 0)
            self.end = self.stream.submit(&launch, views, held)
        else:
            backend.submit(self.stream.handle, &launch, 0)
            self.end = self.stream.submit(&copy, (), views + held)
        return 0

    cdef int list_pieces(
        self, Route route, const StageBlocksArgs* args, int64_t first, int64_t count,
        vector[Rows]& pieces,
    ) except -1:
        """One piece for each run of consecutive host blocks within a chunk."""
        cdef size_t width = args.staged_block_bytes, pitch = route.block_bytes, row, height
        cdef int64_t start = 0, end, block
        cdef char* host
        cdef char* staged
        while start < count:
            block, end = route.host_blocks[first + start], start + 1
            while (
                end < count
                and route.host_blocks[first + end] == block + end - start
                and (block + end - start) % route.chunk_blocks
            ):
                end += 1
            host = (<Pinning>route.chunks[block // route.chunk_blocks]).address
            host += block % route.chunk_blocks * route.block_bytes + args.first_offset_bytes
            staged, row, height = args.staging + start * width, width, end - start
            if width == pitch:
                row, height = width * height, 1
            if self.to_cache:
                pieces.push_back(Rows(staged, host, row, height, width, pitch))
            else:
                pieces.push_back(Rows(host, staged, row, height, pitch, width))
            start = end
        return 0
