cimport cython
from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from ..core._args cimport StageBlocksArgs
from ..core._stream cimport Stream
from ..core._view cimport View


@cython.final
cdef class SpillTable:
    cdef View table  # Mapped memory, with a Spill for each block, or one for all blocks.
    cdef int64_t step  # From one block's Spill to the next block's: 1, or 0 if they share one.

    # Only when packing: the bytes written to each spill. The kernel counts on the device.
    cdef View device_counts, host_counts

    # Only when unpacking, for `nbytes`. A spill whose offload is unsettled has no size yet, so
    # `pending_counts` points into that offload's `host_counts`, which `count_owners` keeps alive.
    cdef int64_t known_bytes
    cdef vector[const uint32_t*] pending_counts
    cdef set count_owners

    cdef void set_spill(self, int64_t index, char* address, int64_t nbytes) noexcept
    cdef int count_later(self, SpillTable writer, int64_t index) except -1
    cdef void fill_args(self, StageBlocksArgs* args, int64_t first) noexcept
    cdef int begin(self, Stream stream) except -1
    cdef int end(self, Stream stream) except -1
    cdef int64_t written_bytes(self, int64_t index) noexcept
