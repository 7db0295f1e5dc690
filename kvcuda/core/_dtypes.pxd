cimport cython

from ._args cimport Format


@cython.final
cdef class DType:
    cdef readonly object numpy
    cdef readonly int itemsize
    cdef Format format  # RAW unless the kernels can convert it.
    cdef int dlpack_code


cpdef DType as_dtype(dtype, str name=*)
cdef DType from_dlpack(int code, int bits)
