"""The sizes of packed blocks, and what tells the kernels of one transfer where their spills are.

A packed block is a body, whose size the spec decides, and a spill, which only the kernel can size.
Bodies cross the link like any block. Kernels write and read spills in place, in host memory.
"""

import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memset

from ..core._args cimport Spill, StageBlocksArgs, packed_body_bytes, padded_values
from ..core._backend cimport COPY, ZERO, new_command
from ..core._dtypes cimport as_dtype
from ..core._memory cimport MemoryPool
from ..core._stream cimport Stream
from ..core._view cimport DEVICE, MAPPED, Memory, View

from ..core._device import backend_of
from ..paged._spec import format_of

MAX_LAYER_BYTES = 256 << 20  # A grid has at most 65,535 tiles to a page.
MAX_PACKED_BYTES = 8 << 30  # Of all that shares a spill, since its offsets have 32 bits.


def is_packable(spec):
    """Whether its blocks are paged, and all their planes bfloat16."""
    block_format = format_of(spec)
    dtypes = {plane.dtype.name for plane in block_format.layer_planes}
    return block_format.num_tokens is not None and dtypes == {"bfloat16"}


def require_packable(spec):
    block_format = format_of(spec)
    if not is_packable(spec):
        encoding = block_format.encoding
        raise TypeError(f"packed=True needs a bfloat16 cache, but this one is {encoding}")
    if block_format.layer_bytes > MAX_LAYER_BYTES or block_format.block_bytes > MAX_PACKED_BYTES:
        raise ValueError(
            f"packed=True takes blocks of up to {MAX_LAYER_BYTES:,} bytes a layer and "
            f"{MAX_PACKED_BYTES:,} in all, but these have {block_format.block_bytes:,}"
        )


def require_mapping(device):
    if not backend_of(device).can_map:
        raise RuntimeError(f"packed=True needs mapped host memory, which {device} refuses")


def stored_layer_bytes(block_format, bint packed):
    """What one layer of a block takes outside the GPU: its body, and the most that it spills."""
    if not packed:
        return block_format.layer_bytes, 0
    sizes = [plane.size for plane in block_format.layer_planes]
    body = sum([packed_body_bytes(values) for values in sizes])
    return body, sum([padded_values(values) // 2 for values in sizes])


def body_bytes(spec):
    return spec.num_layers * stored_layer_bytes(format_of(spec), True)[0]


def max_spill_bytes(spec):
    return spec.num_layers * stored_layer_bytes(format_of(spec), True)[1]


cdef View new_buffer(MemoryPool pool, int64_t nbytes, Memory place):
    cdef View buffer = View.__new__(View)
    buffer.allocate_flat(pool, nbytes, as_dtype(np.uint8), place)
    return buffer


@cython.final
cdef class SpillTable:
    """The spills of `count` blocks, which start with none, or else one `shared` by all blocks.

    It does not keep their memory alive, so that a transfer's handle can have it.
    """

    def __init__(self, MemoryPool pool not None, int64_t count, bint written, View shared=None):
        self.step, self.reports = shared is None, set()
        self.table = new_buffer(pool, count * sizeof(Spill), MAPPED)
        memset(self.table.data, 0, count * sizeof(Spill))
        if written:
            self.spilled = new_buffer(pool, count * sizeof(uint32_t), DEVICE)
            self.report = new_buffer(pool, count * sizeof(uint32_t), MAPPED)
            memset(self.report.data, 0, count * sizeof(uint32_t))
        if shared is not None:
            self.point(0, shared.data, shared.extent[0])

    cdef void point(self, int64_t index, char* address, int64_t nbytes) noexcept:
        (<Spill*>self.table.data)[index] = Spill(address, nbytes)

    cdef int count_later(self, SpillTable writer, int64_t index) except -1:
        self.counts.push_back(<uint32_t*>writer.report.data + index)
        self.reports.add(writer.report)
        return 0

    cdef void aim(self, StageBlocksArgs* args, int64_t first) noexcept:
        """Fill in the arguments for a slice that starts at the transfer's block `first`."""
        args.spills, args.spill_step = <Spill*>self.table.data + first * self.step, self.step
        if self.spilled is not None:
            args.spilled = <uint32_t*>self.spilled.data + first * self.step

    cdef int begin(self, Stream stream) except -1:
        if self.spilled is not None and self.spilled.extent[0]:
            command = new_command(ZERO)
            command.dst, command.nbytes = self.spilled.data, self.spilled.extent[0]
            stream.submit(&command, (), (self,))
        return 0

    cdef int end(self, Stream stream) except -1:
        if self.spilled is not None and self.spilled.extent[0]:
            command = new_command(COPY)
            command.src, command.dst = self.spilled.data, self.report.data
            command.nbytes = self.spilled.extent[0]
            stream.submit(&command, (), (self,))
        return 0

    cdef int64_t count(self, int64_t index) noexcept:
        return (<uint32_t*>self.report.data)[index]

    @property
    def nbytes(self):
        """How much of the spills was written or read, once the transfer has ended."""
        cdef int64_t total = self.known_bytes
        for count in self.counts:
            total += count[0]
        for i in range(0 if self.report is None else self.report.extent[0] // sizeof(uint32_t)):
            total += self.count(i)
        return total
