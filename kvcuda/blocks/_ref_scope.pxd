cimport cython

from ..core._stream cimport Event, Stream


@cython.final
cdef class RefScope:
    cdef readonly Stream stream
    cdef object stream_owner  # The stream as the user gave it, which keeps a borrowed one alive.
    cdef unsigned long thread  # The thread that made the scope.
    cdef readonly list ref_lists, operands
    cdef readonly bint ended

    cpdef Event record(self)
    cpdef end(self)
    cdef bint release(self) except -1
