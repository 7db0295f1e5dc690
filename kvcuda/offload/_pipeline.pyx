"""The staged pipeline that takes blocks across the link.

Two streams take turns. Each copies a slice between the host and its own staging buffer, and runs a
kernel between that and the cache, so one's kernel hides behind the other's copy. Copy engines
ignore priority and serve copies in order. But a pipeline has only two waiting at a time, so
another pipeline's copies get their turn at once.
"""

import numpy as np

cimport cython
from libc.stdint cimport int64_t
from libcpp.vector cimport vector

from ..core._args cimport MAX_STAGED_BLOCKS, Plane, StageBlocksArgs
from ..core._backend cimport COPY_ROWS, NOTHING, Rows, new_command, new_launch
from ..core._dtypes cimport as_dtype
from ..core._memory cimport MemoryPool
from ..core._stream cimport Event, Stream
from ..core._view cimport DEVICE, View
from ._descriptor cimport CopyDescriptor

from ..core._device import memory_pool_of
from ..core._keep_gil import KeepGil


@cython.final
cdef class Pipeline:
    """One direction at one priority. Its caller runs one transfer's calls at a time."""

    cdef MemoryPool pool
    cdef bint to_cache
    cdef Stream stream, other  # Whose turn it is, and whose it is not.
    cdef View staging, other_staging
    cdef Event end, other_end  # Of their last slices.
    cdef Event start  # Of this transfer, until the other stream has been made to wait for it.

    def __init__(self, device, bint to_cache, int priority):
        self.pool, self.to_cache = memory_pool_of(device), to_cache
        self.stream, self.other = device.stream(priority), device.stream(priority)

    def keep_gil(self):
        return KeepGil(self.stream, self.other)

    def reserve(self, CopyDescriptor desc):
        """Have staging for a descriptor, so that it cannot run out of memory half way."""
        cdef int64_t nbytes = min(desc.slice_bytes, desc.block_bytes * len(desc))
        nbytes = max(nbytes, desc.layer_bytes)
        if desc.is_staged and (self.staging is None or self.staging.extent[0] < nbytes):
            nbytes = min(1 << (<object>nbytes - 1).bit_length(), desc.slice_bytes)
            self.staging, self.other_staging = self.new_staging(nbytes), self.new_staging(nbytes)

    cdef View new_staging(self, int64_t nbytes):
        cdef View staging = View.__new__(View)
        staging.allocate_flat(self.pool, nbytes, as_dtype(np.uint8), DEVICE)
        return staging

    def begin(self, CopyDescriptor desc, list after, bint timing):
        """Start a transfer after these events. With `timing`, return that moment as an event."""
        for event in after:
            self.stream.follow(event)
        if desc.spill_table is not None:
            desc.spill_table.begin(self.stream)
        if desc.checksum is not None:
            desc.checksum.begin(self.stream)
        is_one_slice = (
            desc.block_bytes * len(desc) <= desc.slice_bytes and len(desc) <= MAX_STAGED_BLOCKS
        )
        self.start = self.stream.record(timing=timing) if timing or not is_one_slice else None
        return self.start if timing else None

    def reach(self, CopyDescriptor desc, bint timing):
        """An event that completes once all that this pipeline was given has."""
        if self.other_end is not None:
            self.stream.follow(self.other_end)
        if desc.spill_table is not None:
            desc.spill_table.end(self.stream)
        if desc.checksum is not None:
            desc.checksum.end(self.stream)
        command = new_command(NOTHING)
        self.end = self.stream.submit(&command, (), (desc,), timing)
        return self.end

    def move(self, CopyDescriptor desc, int64_t first_layer, int64_t end_layer, int64_t most_bytes):
        """Queue some layers of all the blocks, in slices of `most_bytes` if they fit."""
        cdef int64_t layer_bytes = desc.layer_bytes
        cdef int64_t slice_bytes = max(min(desc.slice_bytes, most_bytes), layer_bytes)
        cdef int64_t layers = min(end_layer - first_layer, slice_bytes // layer_bytes)
        cdef int64_t blocks = slice_bytes // (layers * layer_bytes), total = len(desc)
        blocks = min(blocks, <int64_t>MAX_STAGED_BLOCKS)
        for layer in range(first_layer, end_layer, layers):
            for block in range(0, total, blocks):
                if layer > desc.first_layer or block:
                    self.take_turns()
                self.move_slice(
                    desc, layer, min(layers, end_layer - layer), block, min(blocks, total - block)
                )

    cdef int take_turns(self) except -1:
        if self.start is not None:
            self.other.follow(self.start)
            self.start = None
        self.end, self.other_end = self.other_end, self.end
        self.stream, self.other = self.other, self.stream
        self.staging, self.other_staging = self.other_staging, self.staging
        return 0

    cdef int move_slice(
        self, CopyDescriptor desc, int64_t layer, int64_t layers, int64_t first, int64_t count
    ) except -1:
        planes = desc.planes
        cdef int64_t per_layer = planes.per_layer
        cdef int64_t skipped_bytes = (layer - desc.first_layer) * desc.layer_bytes
        cdef StageBlocksArgs args
        args.planes = <Plane*>planes.table.data + layer * per_layer
        args.first_offset_bytes = layer * desc.layer_bytes
        args.vector_bytes, args.to_cache = planes.vector_bytes, self.to_cache
        args.pieces, args.piece_tokens = planes.pieces, planes.piece_tokens
        args.parcel.sum = NULL
        if desc.checksum is not None:
            desc.checksum.aim(&args, first, (layer - desc.first_layer) * per_layer)
        for i in range(count):
            args.blocks[i] = desc.blocks[first + i]
        launch = new_launch(desc.kernel, &args, sizeof(args), count, 0)
        if desc.spill_table is None:
            planes.shape_launch(&launch, layers * per_layer)
        else:
            planes.shape_tiles(&launch, layers * per_layer)
            desc.spill_table.aim(&args, first)

        cdef tuple views = planes.views[layer * per_layer:(layer + layers) * per_layer]
        held = self.staging, desc
        if not desc.is_staged:  # The other end is on the device too, so the kernel reaches it.
            args.staging = desc.address(first) + skipped_bytes
            args.staged_block_bytes = desc.block_bytes
            written, read = (views, held) if self.to_cache else ((), views + held)
            self.end = self.stream.submit(&launch, written, read)
            return 0

        args.staging, args.staged_block_bytes = self.staging.data, layers * desc.layer_bytes
        cdef vector[Rows] pieces
        self.list_pieces(desc, &args, skipped_bytes, first, count, pieces)
        copy = new_command(COPY_ROWS)
        copy.src, copy.nbytes = <char*>pieces.data(), pieces.size() * sizeof(Rows)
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
        self, CopyDescriptor desc, const StageBlocksArgs* args, int64_t skipped_bytes,
        int64_t first, int64_t count, vector[Rows]& pieces,
    ) except -1:
        """One piece for each run of consecutive host blocks that are back to back."""
        cdef size_t width = args.staged_block_bytes, pitch = desc.block_bytes, row, height
        cdef int64_t start = 0, end, block
        cdef char* host
        cdef char* staged
        while start < count:
            block, end = desc.host_blocks[first + start], start + 1
            while (
                end < count
                and desc.host_blocks[first + end] == block + end - start
                and (block + end - start) % desc.run_blocks
            ):
                end += 1
            host = desc.address(block) + skipped_bytes
            staged, row, height = args.staging + start * width, width, end - start
            if width == pitch:
                row, height = width * height, 1
            if self.to_cache:
                pieces.push_back(Rows(staged, host, row, height, width, pitch))
            else:
                pieces.push_back(Rows(host, staged, row, height, pitch, width))
            start = end
        return 0
