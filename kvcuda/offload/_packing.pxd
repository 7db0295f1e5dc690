cimport cython
from libc.stdint cimport int64_t, uint32_t
from libcpp.vector cimport vector

from ..core._args cimport StageBlocksArgs
from ..core._stream cimport Stream
from ..core._view cimport View


@cython.final
cdef class SpillTable:
    cdef View table  # A Spill for each block, or one for all.
    cdef View spilled, report  # The pack kernel's counts, on the device and then on the host.
    cdef int64_t step
    cdef int64_t known_bytes
    cdef vector[const uint32_t*] counts  # What it reads of spills that are still being written.
    cdef set reports  # Those point into these.

    cdef void point(self, int64_t index, char* address, int64_t nbytes) noexcept
    cdef int count_later(self, SpillTable writer, int64_t index) except -1
    cdef void aim(self, StageBlocksArgs* args, int64_t first) noexcept
    cdef int begin(self, Stream stream) except -1
    cdef int end(self, Stream stream) except -1
    cdef int64_t count(self, int64_t index) noexcept
