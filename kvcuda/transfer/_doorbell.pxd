cimport cython


@cython.final
cdef class Doorbell:
    cdef readonly int descriptor

    cpdef void ring(self) noexcept nogil
    cpdef void clear(self) noexcept nogil
    cdef void sleep(self, double seconds) noexcept nogil
