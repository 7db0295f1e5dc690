cimport cython

from ..core._stream cimport Event, Stream


@cython.final
cdef class RefScope:
    cdef readonly Stream stream
    cdef object lender
    cdef unsigned long thread
    cdef readonly list ref_lists, operands
    cdef readonly bint ended

    cpdef Event record(self)
    cpdef end(self)
    cdef bint release(self) except -1
