cimport cython

from ._view cimport View


@cython.final
@cython.no_gc
cdef class ndarray(View):
    cdef object __weakref__


cdef ndarray alias(View view)
