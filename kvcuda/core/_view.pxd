cimport cython
from libc.stdint cimport int64_t

from ._args cimport MAX_DIMS
from ._dtypes cimport DType
from ._memory cimport MemoryPool
from ._stream cimport Region


cdef enum Memory:
    DEVICE, PINNED, MAPPED


@cython.no_gc
cdef class View(Region):
    cdef MemoryPool pool
    cdef object owner  # Keeps the memory alive: an Allocation, or what another library lent.
    cdef char* data
    cdef DType element
    cdef int num_dims
    cdef int64_t extent[MAX_DIMS]
    cdef int64_t stride[MAX_DIMS]  # In bytes. They and `data` are multiples of the item size.
    cdef Memory place
    cdef bint frozen  # Read-only.

    cdef int allocate(
        self, MemoryPool pool, shape, DType element, Memory place, bint may_trim
    ) except -1
    cdef int allocate_flat(
        self, MemoryPool pool, int64_t count, DType element, Memory place
    ) except -1
    cdef int take_memory(self, MemoryPool pool, Memory place, bint may_trim) except -1
    cdef void share(self, View other) noexcept
    cdef int set_shape(self, shape) except -1
    cdef void set_compact_strides(self) noexcept
    cdef void set_bounds(self) noexcept
    cdef int64_t count(self) noexcept
    cdef tuple get_shape(self)
    cdef tuple get_strides(self)
    cdef bint is_compact(self) noexcept
    cdef bint overlaps(self, View other) except -1
    cdef int require_writable(self, str name) except -1
    cdef int require_reachable(self, str name) except -1
    cdef object host_array(self)

    cdef int index(self, key) except -1
    cdef int permute(self, axes) except -1
    cdef int change_shape(self, shape) except -1
    cdef int change_dtype(self, DType element) except -1
    cdef int broadcast(self, View target, str name) except -1
