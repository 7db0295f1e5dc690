cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from ._manager cimport Allocator, BlockManager
from ._policy cimport EvictionPolicy


# A group keeps two kinds of its units in linked lists, one for each count of blocks in use.
cdef enum:
    WITH_FREE  # Units that have a free block.
    WITH_SPARE  # Busy units that have a free or cached block.


cdef struct UnitLink:
    int32_t group, level  # The unit's list: `level` counts blocks in use. Group -1 is no list.
    int32_t before, after  # Its neighbours there, or -1.


cdef struct Unit:
    int32_t owner  # The group that has it, or had it last. -1 before its first use.
    int32_t num_in_use  # Blocks with a reference.
    int32_t num_free  # Blocks with neither a key nor a reference. 0 while no group has it.
    bint stale  # It has changed since it was put in its lists.
    UnitLink places[2]  # By kind of list.


cdef cppclass GroupUnits:
    int32_t first_block, per_unit
    int64_t num_in_use, num_busy_units
    vector[int32_t] free_blocks  # A stack for each unit, `per_unit` apart.
    vector[vector[int32_t]] heads  # By kind of list and blocks in use: a list's first unit, or -1.
    int32_t top[2]  # By kind of list: no list above this level has a unit.


@cython.final
cdef class UnitAllocator(Allocator):
    cdef readonly tuple managers
    cdef EvictionPolicy policy
    cdef vector[Unit] units
    cdef vector[GroupUnits] shares  # By group.
    cdef deque[int32_t] empty  # Units that no group has, in the order they were freed.
    cdef vector[int32_t] stale  # Units that `relist_stale` must sort again.
    cdef readonly int64_t unit_bytes
    cdef int64_t num_busy_units
    cdef int64_t reserved_units  # Idle units that later groups need in the same step.

    cdef int64_t num_idle_units(self) noexcept
    cdef int64_t units_needed(self, int group, int64_t count) noexcept
    cdef int64_t units_for(self, int group, int64_t count) noexcept
    cdef int32_t unit_of(self, int group, int32_t block) noexcept
    cdef void mark_stale(self, int32_t index) noexcept
    cdef void relist_stale(self) noexcept
    cdef void relist(self, int32_t index, int kind, bint belongs) noexcept
    cdef int32_t fullest(self, int group, int kind) noexcept
    cdef int32_t pop_free(self, int group, int32_t index) noexcept
    cdef int lend(self, int group, int32_t index) except -1
    cdef int evict_unit(self, int32_t index) except -1
