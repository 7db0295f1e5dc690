cimport cython
from libc.stdint cimport int64_t, uint64_t

from ..core._args cimport ParcelArgs, StageBlocksArgs
from ..core._stream cimport Stream
from ..core._view cimport View


@cython.final
cdef class Checksum:
    # Two words on the device: the running sum, and the result on its way to the host if host
    # memory cannot be mapped.
    cdef View sums
    cdef View report  # The result, on the host.
    cdef bint is_zero  # Whether the running sum will be 0 once the queued work has run.
    cdef ParcelArgs parcel

    cdef void fill_args(
        self, StageBlocksArgs* args, int64_t first_piece, int64_t first_plane
    ) noexcept
    cdef int begin(self, Stream stream) except -1
    cdef int end(self, Stream stream) except -1
    cdef uint64_t result(self) noexcept
