"""The staged pipeline that takes blocks across the link.

A transfer is cut into *slices*: some layers of some blocks, as much as fits a staging buffer on the
GPU. A slice takes a copy between the host and that buffer, and a kernel between the buffer and the
cache. Two streams take slices in turn, each with its own buffer, so that one stream's kernel
overlaps the other's copy.

Copy engines ignore priority, and serve copies in order. But a pipeline has at most two copies
waiting, so another pipeline's copy is never behind a long queue.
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
    """The streams and staging for one direction at one priority. The caller serialises transfers.

    A transfer is `reserve_staging`, `begin`, and then for each band of layers `queue_layers` and
    `record_end`.
    """

    cdef MemoryPool pool
    cdef bint to_cache
    # In each pair, the first belongs to the stream whose turn it is. `switch_streams` swaps them.
    cdef Stream stream, other
    cdef View staging, other_staging
    cdef Event end, other_end  # Of each stream's last slice.
    cdef Event start  # Of the current transfer, until `other` has been made to wait for it.

    def __init__(self, device, bint to_cache, int priority):
        self.pool, self.to_cache = memory_pool_of(device), to_cache
        self.stream, self.other = device.stream(priority), device.stream(priority)

    def keep_gil(self):
        return KeepGil(self.stream, self.other)

    def reserve_staging(self, CopyDescriptor desc):
        """Grow the staging buffers first, so that a transfer cannot run out of memory half way."""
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
        # The other stream must wait for `after` too, by way of `start`. A transfer of one slice
        # never uses that stream, and saves the event. This test ignores bands, so a transfer of
        # several bands must be timed.
        is_one_slice = (
            desc.block_bytes * len(desc) <= desc.slice_bytes and len(desc) <= MAX_STAGED_BLOCKS
        )
        self.start = self.stream.record(timing=timing) if timing or not is_one_slice else None
        return self.start if timing else None

    def record_end(self, CopyDescriptor desc, bint timing):
        """Join the two streams, and return an event that follows every slice queued so far."""
        if self.other_end is not None:
            self.stream.follow(self.other_end)
        if desc.spill_table is not None:
            desc.spill_table.end(self.stream)
        if desc.checksum is not None:
            desc.checksum.end(self.stream)
        command = new_command(NOTHING)
        self.end = self.stream.submit(&command, (), (desc,), timing)
        return self.end

    def queue_layers(
        self, CopyDescriptor desc, int64_t first_layer, int64_t end_layer, int64_t most_bytes
    ):
        """Queue some layers of all the blocks.

        A slice has at most `most_bytes`, unless one layer of one block is larger than that.
        """
        cdef int64_t layer_bytes = desc.layer_bytes
        cdef int64_t slice_bytes = max(min(desc.slice_bytes, most_bytes), layer_bytes)
        cdef int64_t layers = min(end_layer - first_layer, slice_bytes // layer_bytes)
        cdef int64_t blocks = slice_bytes // (layers * layer_bytes), total = len(desc)
        blocks = min(blocks, <int64_t>MAX_STAGED_BLOCKS)
        for layer in range(first_layer, end_layer, layers):
            for block in range(0, total, blocks):
                if layer > desc.first_layer or block:  # Not the transfer's first slice.
                    self.switch_streams()
                self.queue_slice(
                    desc, layer, min(layers, end_layer - layer), block, min(blocks, total - block)
                )

    cdef int switch_streams(self) except -1:
        if self.start is not None:
            self.other.follow(self.start)
            self.start = None
        self.end, self.other_end = self.other_end, self.end
        self.stream, self.other = self.other, self.stream
        self.staging, self.other_staging = self.other_staging, self.staging
        return 0

    cdef int queue_slice(
        self, CopyDescriptor desc, int64_t layer, int64_t layers, int64_t first, int64_t count
    ) except -1:
        """Queue `layers` layers from `layer` on, of `count` blocks from the transfer's `first`."""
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
            desc.checksum.fill_args(&args, first, (layer - desc.first_layer) * per_layer)
        for i in range(count):
            args.blocks[i] = desc.blocks[first + i]
        launch = new_launch(desc.kernel, &args, sizeof(args), count, 0)
        if desc.spill_table is None:
            planes.shape_launch(&launch, layers * per_layer)
        else:
            planes.shape_tiles(&launch, layers * per_layer)
            desc.spill_table.fill_args(&args, first)

        cdef tuple views = planes.views[layer * per_layer:(layer + layers) * per_layer]
        held = self.staging, desc
        if not desc.is_staged:  # A parcel on the device needs no copy: the kernel reaches it.
            args.staging = desc.address(first) + skipped_bytes
            args.staged_block_bytes = desc.block_bytes
            written, read = (views, held) if self.to_cache else ((), views + held)
            self.end = self.stream.submit(&launch, written, read)
            return 0

        args.staging, args.staged_block_bytes = self.staging.data, layers * desc.layer_bytes
        cdef vector[Rows] copies
        self.list_copies(desc, &args, skipped_bytes, first, count, copies)
        copy = new_command(COPY_ROWS)
        copy.src, copy.nbytes = <char*>copies.data(), copies.size() * sizeof(Rows)
        # Only the second command records an event, which stands for both. The first bypasses
        # `Stream.submit`, so the wait for the producers of imported arrays is made here.
        self.stream.follow_imports(views)
        backend = self.pool.timeline.backend
        if self.to_cache:
            backend.submit(self.stream.handle, &copy, 0)
            self.end = self.stream.submit(&launch, views, held)
        else:
            backend.submit(self.stream.handle, &launch, 0)
            self.end = self.stream.submit(&copy, (), views + held)
        return 0

    cdef int list_copies(
        self, CopyDescriptor desc, const StageBlocksArgs* args, int64_t skipped_bytes,
        int64_t first, int64_t count, vector[Rows]& copies,
    ) except -1:
        """List a 2-D copy, a row a block, for each stretch of host blocks that are back to back."""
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
            if width == pitch:  # The slice has all layers, so the rows join into one.
                row, height = width * height, 1
            if self.to_cache:
                copies.push_back(Rows(staged, host, row, height, width, pitch))
            else:
                copies.push_back(Rows(host, staged, row, height, pitch, width))
            start = end
        return 0
