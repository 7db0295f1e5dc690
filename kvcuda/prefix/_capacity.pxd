cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from ..blocks._units cimport UnitAllocator


@cython.final
cdef class DeviceCapacity:
    cdef tuple managers
    cdef UnitAllocator allocator  # None unless several groups share a pool.
    cdef int64_t unit_bytes  # Of the pool, or 0 if there is none.
    # The blocks that a planned step would give up, which count as free while it is being planned.
    cdef vector[pair[int, int32_t]] supposed  # With an allocator: their groups and ids.
    cdef vector[int64_t] num_supposed  # Without one: their number, by group.
    cdef public int64_t num_refusals  # The calls that have raised CacheFullError.

    cpdef bint fits(self, vector[int64_t] needed) except -1
    cdef int64_t units_needed(self, const vector[int64_t]& needed, size_t first_group) noexcept
    cdef int64_t num_free(self, int group) noexcept
    cdef void suppose_free(self, int group, int32_t block) noexcept
    cdef void stop_supposing(self) noexcept
    cpdef start_taking(self, int group, vector[int64_t] needed)
    cdef object refusal(
        self, const vector[int64_t]& needed, const vector[int64_t]& held, tuple seqs, batch
    )
