"""The table from which the packing kernels of one transfer learn where each block's spill is.

Spills do not go through staging: the kernels write and read them in place, in mapped memory.
"""

import numpy as np

cimport cython
from libc.string cimport memset

from ..core._args cimport Spill
from ..core._backend cimport COPY, ZERO, new_command
from ..core._dtypes cimport as_dtype
from ..core._memory cimport MemoryPool
from ..core._view cimport DEVICE, MAPPED, Memory


cdef View new_buffer(MemoryPool pool, int64_t nbytes, Memory place):
    cdef View buffer = View.__new__(View)
    buffer.allocate_flat(pool, nbytes, as_dtype(np.uint8), place)
    return buffer


@cython.final
cdef class SpillTable:
    """The addresses of `count` spills, which start empty, or of one `shared` by all blocks.

    `written` says that the transfer packs, and so must count the bytes that it spills. The table
    does not own the spills' memory, so a `Transfer` can keep the table without keeping that.
    """

    def __init__(self, MemoryPool pool not None, int64_t count, bint written, View shared=None):
        self.step, self.count_owners = shared is None, set()
        self.table = new_buffer(pool, count * sizeof(Spill), MAPPED)
        memset(self.table.data, 0, count * sizeof(Spill))
        if written:
            self.device_counts = new_buffer(pool, count * sizeof(uint32_t), DEVICE)
            self.host_counts = new_buffer(pool, count * sizeof(uint32_t), MAPPED)
            memset(self.host_counts.data, 0, count * sizeof(uint32_t))
        if shared is not None:
            self.set_spill(0, shared.data, shared.extent[0])

    cdef void set_spill(self, int64_t index, char* address, int64_t nbytes) noexcept:
        (<Spill*>self.table.data)[index] = Spill(address, nbytes)

    cdef int count_later(self, SpillTable writer, int64_t index) except -1:
        """Include in `nbytes` whatever an earlier offload turns out to write to a spill."""
        self.pending_counts.push_back(<uint32_t*>writer.host_counts.data + index)
        self.count_owners.add(writer.host_counts)
        return 0

    cdef void fill_args(self, StageBlocksArgs* args, int64_t first) noexcept:
        """Fill in the arguments for a slice that starts at the transfer's block `first`."""
        args.spills, args.spill_step = <Spill*>self.table.data + first * self.step, self.step
        if self.device_counts is not None:
            args.spilled = <uint32_t*>self.device_counts.data + first * self.step

    cdef int begin(self, Stream stream) except -1:
        """Queue the zeroing of the counts, ahead of the first slice."""
        if self.device_counts is not None and self.device_counts.extent[0]:
            command = new_command(ZERO)
            command.dst, command.nbytes = self.device_counts.data, self.device_counts.extent[0]
            stream.submit(&command, (), (self,))
        return 0

    cdef int end(self, Stream stream) except -1:
        """Queue the copy of the counts to the host, behind the last slice."""
        if self.device_counts is not None and self.device_counts.extent[0]:
            command = new_command(COPY)
            command.src, command.dst = self.device_counts.data, self.host_counts.data
            command.nbytes = self.device_counts.extent[0]
            stream.submit(&command, (), (self,))
        return 0

    cdef int64_t written_bytes(self, int64_t index) noexcept:
        """The size of one spill. Valid once the transfer has ended."""
        return (<uint32_t*>self.host_counts.data)[index]

    @property
    def nbytes(self):
        """The bytes of spills that the transfer wrote or read. Valid once it has ended."""
        cdef int64_t total = self.known_bytes
        for count in self.pending_counts:
            total += count[0]
        if self.host_counts is not None:
            for i in range(self.host_counts.extent[0] // sizeof(uint32_t)):
                total += self.written_bytes(i)
        return total
