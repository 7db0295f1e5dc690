"""What one transfer moves: blocks of a cache, and their places in a host cache or a parcel."""

from collections import namedtuple

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.algorithm cimport find, is_sorted, sort
from libcpp.vector cimport vector

from ..core._integers cimport read_ints
from ..core._memory cimport Pinning
from ..core._view cimport DEVICE, View
from ..paged._ids cimport refuse_repeats
from ..paged._planes cimport Planes

# Where blocks lie in a host cache, whose memory is a list of separately pinned *chunks*. A chunk
# has `chunk_blocks` blocks, in *runs* of `run_blocks` with no gaps. Runs start `run_stride_bytes`
# apart, so there may be padding between them.
Spacing = namedtuple("Spacing", "chunk_blocks run_blocks run_stride_bytes")


@cython.final
cdef class BlockIds:
    """The checked ids at one end of a transfer. The `written` end may not repeat an id."""

    def __init__(self, ids, str name, int64_t num_blocks, bint written, null_block=None):
        read_ints(ids, name, 0, num_blocks - 1, self.ids)
        if written:
            refuse_repeats(self.ids, name, -1, 1)
        if written and null_block is not None:
            if find(self.ids.begin(), self.ids.end(), <int32_t>null_block) != self.ids.end():
                raise ValueError(f"{name} has {null_block}, the null block, which is never written")

    def __len__(self):
        return self.ids.size()

    def stamp(self, int64_t[::1] by_block, int64_t number):
        """Set `by_block[ids] = number`."""
        for block in self.ids:
            by_block[block] = number

    def latest(self, const int64_t[::1] by_block):
        """The largest of `by_block[ids]`, or 0 if there are no ids."""
        cdef int64_t largest = 0
        for block in self.ids:
            largest = max(largest, by_block[block])
        return largest


@cython.final
cdef class CopyDescriptor:
    """A copy between `blocks[i]` of a cache and `host_blocks[i]` of `chunks`, for a Pipeline.

    `chunks` is a host cache's Pinnings, or a parcel's one array, which may be on the device. A
    block there has `layer_bytes` for each of `layers`. The pairs are sorted by host block, so that
    neighbours share a copy. If `packed`, the caller must set `spill_table` before queueing.
    """

    def __init__(
        self, Planes planes not None, BlockIds blocks, BlockIds host_blocks, tuple chunks,
        spacing, layers, int64_t layer_bytes, int64_t slice_bytes, bint to_cache,
        bint packed, Checksum checksum=None,
    ):
        cdef vector[int32_t]* host_ids = &host_blocks.ids
        cdef vector[uint64_t] pairs  # The host's id above the cache's, so that they sort as one.
        self.blocks, self.host_blocks = blocks.ids, host_blocks.ids
        if not is_sorted(host_ids.begin(), host_ids.end()):
            pairs.resize(host_ids.size())
            for i in range(pairs.size()):
                pairs[i] = <uint64_t>host_ids[0][i] << 32 | blocks.ids[i]
            sort(pairs.begin(), pairs.end())
            for i in range(pairs.size()):
                self.blocks[i], self.host_blocks[i] = <int32_t>pairs[i], pairs[i] >> 32
        self.planes, self.checksum = planes, checksum
        self.kernel = planes.kernel("stage_blocks" if checksum is None else "stage_parcel")
        if packed:
            kernels = planes.table.pool.timeline.backend.kernels
            self.kernel = kernels["unpack_blocks" if to_cache else "pack_blocks"]
        self.chunks, self.spill_owners = chunks, []
        self.chunk_blocks, self.run_blocks, self.run_stride_bytes = spacing
        self.first_layer, self.num_layers = layers.start, len(layers)
        self.layer_bytes, self.block_bytes = layer_bytes, layer_bytes * self.num_layers
        self.slice_bytes = max(slice_bytes, layer_bytes)
        self.is_staged = not (
            chunks and isinstance(chunks[0], View) and (<View>chunks[0]).place == DEVICE
        )

    def __len__(self):
        return self.blocks.size()

    cdef char* address(self, int64_t host_block) noexcept:
        chunk = self.chunks[host_block // self.chunk_blocks]
        first = (<View>chunk).data if isinstance(chunk, View) else (<Pinning>chunk).address
        cdef int64_t index = host_block % self.chunk_blocks, run = index // self.run_blocks
        return first + run * self.run_stride_bytes + index % self.run_blocks * self.block_bytes
