cimport cython
from libc.stdint cimport int64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from ._stream cimport Timeline


cdef class MemoryPool


cdef struct SpareChunk:
    char* address
    bint on_host


@cython.final
@cython.no_gc
cdef class Allocation:
    cdef MemoryPool pool
    cdef char* address
    cdef int64_t nbytes
    cdef bint on_host
    cdef bint exported  # Another library has had the address.


@cython.final
@cython.no_gc
cdef class AllocationBatch:
    cdef MemoryPool pool
    cdef vector[char*] addresses
    cdef int64_t nbytes  # Of each allocation.

    cdef Allocation take(self, size_t index)
    cdef void clear(self) noexcept


@cython.final
@cython.no_gc
cdef class Pages:
    cdef MemoryPool pool
    cdef char* address
    cdef int64_t nbytes


@cython.final
@cython.no_gc
cdef class Pinning:
    cdef MemoryPool pool
    cdef char* address
    cdef int64_t nbytes
    cdef readonly object array


@cython.final
cdef class MemoryPool:
    cdef readonly Timeline timeline
    # Dropped allocations, by `size * 2 + on_host`. Exported ones are under 0, and never reused.
    cdef unordered_map[int64_t, vector[SpareChunk]] spare
    cdef readonly int64_t spare_bytes
    cdef int64_t spare_host_bytes  # The spare memory that is pinned, and can be reused.
    cdef list dropped_pins  # (address, nbytes, array) of each Pinning that waits to be unpinned.
    cdef readonly int64_t pinned_bytes  # Of all Pinnings, `dropped_pins` included.
    cdef readonly int64_t paged_bytes  # Of all Pages.
    cdef readonly int64_t num_driver_allocations

    cdef Allocation allocate(self, int64_t nbytes, bint on_host, bint may_trim)
    cdef char* take_spare(self, int64_t nbytes, bint on_host) noexcept
    cdef int64_t shortfall(self, size_t count, int64_t nbytes) noexcept
    cdef void add_spare(self, char* address, int64_t nbytes, bint on_host, bint exported) noexcept
    cdef int refuse_shortage(self, int64_t nbytes) except -1
    cpdef int unpin_dropped(self) except -1
    cpdef int unpin_if_idle(self) except -1
    cpdef int trim(self) except -1
    cpdef int trim_excess(self) except -1
