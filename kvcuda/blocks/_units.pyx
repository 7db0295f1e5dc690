"""One memory for several groups of layers, lent to them a unit at a time.

A unit holds blocks of one group. It is *busy* while any of them is in use, and only an idle one can
pass to another group. Nothing is ever moved. So the allocator fills the fullest units first, which
lets the others drain. Cached blocks are evicted in the order of one policy over all groups, until
idle units grow scarce. From then on the cached blocks in busy units are evicted first.
"""

cimport cython
from libcpp.algorithm cimport sort

from ..core._stream cimport Event
from ._manager cimport pop
from ._policy cimport new_policy

cdef enum:
    SCARCE = 4  # Idle units are scarce when fewer than one unit in this many is idle.
    PATIENCE_UNITS = 4  # After evicting this many units' worth in vain, clear a whole unit.


@cython.final
cdef class UnitAllocator(Allocator):
    """Makes `managers`, one for each group of a paged `Units`."""

    def __init__(self, units, policy):
        cdef BlockManager manager
        cdef int64_t num_units = units.num_units, offset = 0
        self.unit_bytes = units.unit_bytes
        self.policy = new_policy(policy, num_units * max(units.blocks_per_unit))
        cdef UnitLink nowhere = UnitLink(-1, 0, -1, -1)
        self.units.resize(num_units, Unit(-1, 0, 0, False, [nowhere, nowhere]))
        for index in range(num_units):
            self.empty.push_front(index)
        self.shares.resize(len(units.blocks_per_unit))
        managers = []
        for group in range(self.shares.size()):
            share = &self.shares[group]
            share.first_block = units.first_block[group]
            share.per_unit = units.blocks_per_unit[group]
            share.num_in_use = share.num_busy_units = share.top[0] = share.top[1] = 0
            share.heads.resize(2, vector[int32_t](share.per_unit + 1, -1))
            share.free_blocks.resize(num_units * share.per_unit)
            manager = BlockManager(share.first_block + num_units * share.per_unit)
            manager.unused.clear()
            manager.size -= share.first_block
            manager.allocator, manager.group = self, group
            manager.policy, manager.policy_offset = self.policy, offset
            offset += manager.entries.size()
            managers.append(manager)
        self.policy.uses.resize(offset)
        self.managers = tuple(managers)

    cdef int64_t num_idle_units(self) noexcept:
        return self.units.size() - self.num_busy_units

    cdef int64_t available(self, int group) noexcept:
        share = &self.shares[group]
        return (share.num_busy_units + self.num_idle_units()) * share.per_unit - share.num_in_use

    cdef tuple census(self, int group):
        cdef int64_t free = self.empty.size() * self.shares[group].per_unit
        for index in range(self.units.size()):
            if self.units[index].owner == group:
                free += self.units[index].num_free
        return self.shares[group].num_in_use, free

    @cython.cdivision(True)
    cdef int64_t units_for(self, int group, int64_t count) noexcept:
        return (count + self.shares[group].per_unit - 1) // self.shares[group].per_unit

    cdef int64_t units_needed(self, int group, int64_t count) noexcept:
        """How many idle units the group needs to take `count` more blocks."""
        share = &self.shares[group]
        return max(self.units_for(group, share.num_in_use + count) - share.num_busy_units, 0)

    @cython.cdivision(True)
    cdef int32_t unit_of(self, int group, int32_t block) noexcept:
        return (block - self.shares[group].first_block) // self.shares[group].per_unit

    cdef void count_in_use(self, int group, int32_t block, int change) noexcept:
        index = self.unit_of(group, block)
        self.shares[group].num_in_use += change
        self.units[index].num_in_use += change
        if self.units[index].num_in_use == (change > 0):
            self.shares[group].num_busy_units += change
            self.num_busy_units += change
        self.mark_stale(index)

    cdef void free(self, int group, int32_t block) noexcept:
        index = self.unit_of(group, block)
        share, unit = &self.shares[group], &self.units[index]
        share.free_blocks[<int64_t>index * share.per_unit + unit.num_free] = block
        unit.num_free += 1
        if unit.num_free == share.per_unit:
            unit.num_free = 0
            self.empty.push_back(index)
        self.mark_stale(index)

    cdef int32_t take(self, int group, bint oldest) except -1:
        cdef BlockManager manager
        cdef int32_t victim, index
        cdef double evicted_units = 0
        if self.available(group) <= 0:
            raise RuntimeError("a block was taken from a full pool: a bug in kvcuda")
        while True:
            self.relist_stale()
            idle = self.num_idle_units()
            scarce = idle <= self.reserved_units or idle * SCARCE < <int64_t>self.units.size()
            spare = self.fullest(group, WITH_SPARE) if scarce else -1
            index = self.fullest(group, WITH_FREE)
            if index >= 0 and (self.units[index].num_in_use or spare < 0):
                return self.pop_free(group, index)
            if spare >= 0:
                self.evict_unit(spare)
            elif not self.empty.empty():
                self.lend(group, pop(self.empty, oldest))
            else:
                victim = self.policy.choose()
                for manager in reversed(self.managers):
                    if victim >= manager.policy_offset:
                        break
                victim -= manager.policy_offset
                manager.evict(victim)
                evicted_units += 1.0 / self.shares[manager.group].per_unit
                index = self.unit_of(manager.group, victim)
                if evicted_units > PATIENCE_UNITS and not self.units[index].num_in_use:
                    self.evict_unit(index)

    cdef int32_t pop_free(self, int group, int32_t index) noexcept:
        share = &self.shares[group]
        self.units[index].num_free -= 1
        self.mark_stale(index)
        return share.free_blocks[<int64_t>index * share.per_unit + self.units[index].num_free]

    cdef int evict_unit(self, int32_t index) except -1:
        """Evict a unit's blocks that are not in use, and the blocks that descend from them."""
        cdef BlockManager manager = self.managers[self.units[index].owner]
        share = &self.shares[manager.group]
        cdef int32_t block, first = share.first_block + index * share.per_unit
        for block in range(first, first + share.per_unit):
            if manager.entries[block].has_key and not manager.entries[block].references:
                manager.drop_family(block, True)
        return 0

    cdef int lend(self, int group, int32_t index) except -1:
        """Give the group an empty unit. Its blocks inherit the previous owner's fences."""
        cdef int32_t block
        cdef BlockManager manager = self.managers[group], giver
        share, unit = &self.shares[group], &self.units[index]
        cdef int32_t first = share.first_block + index * share.per_unit, count = share.per_unit
        for block in range(count):  # So that they are taken in the order of memory.
            share.free_blocks[<int64_t>index * count + block] = first + count - 1 - block
        cdef int previous = unit.owner
        unit.owner, unit.num_free = group, count
        self.mark_stale(index)
        if previous == group:
            return 0
        # Even in a unit that was never lent, a warm-up may have written another group's blocks.
        for block in range(first, first + count):
            manager.entries[block].foreign = True
        if previous < 0:
            return 0

        giver, share = self.managers[previous], &self.shares[previous]
        cdef dict inherited = {}
        for block in range(share.per_unit):
            for event in giver.fences[share.first_block + index * share.per_unit + block] or ():
                if not (<Event>event).retired:
                    inherited[event] = None
        for event in inherited:
            for block in range(first, first + count):
                manager.fence(block, event)
        return 0

    cdef void mark_stale(self, int32_t index) noexcept:
        """Sorting waits for the next `take`, since a sequence's end changes a unit many times."""
        if not self.units[index].stale:
            self.units[index].stale = True
            self.stale.push_back(index)

    cdef void relist_stale(self) noexcept:
        """Move the changed units to their lists, in the order of their indices.

        So a reference that came and went, such as the disk writer's, leaves no trace, and the lists
        are the same on every rank.
        """
        sort(self.stale.begin(), self.stale.end())
        for index in self.stale:
            unit = &self.units[index]
            unit.stale = False
            self.relist(index, WITH_FREE, unit.num_free)
            self.relist(index, WITH_SPARE, 0 < unit.num_in_use < self.shares[unit.owner].per_unit)
        self.stale.clear()

    cdef void relist(self, int32_t index, int kind, bint belongs) noexcept:
        unit = &self.units[index]
        place = &unit.places[kind]
        if place.group >= 0:
            if belongs and place.group == unit.owner and place.level == unit.num_in_use:
                return
            if place.after >= 0:
                self.units[place.after].places[kind].before = place.before
            if place.before >= 0:
                self.units[place.before].places[kind].after = place.after
            else:
                self.shares[place.group].heads[kind][place.level] = place.after
            place.group = -1
        if belongs:
            share = &self.shares[unit.owner]
            head = &share.heads[kind][unit.num_in_use]
            place[0] = UnitLink(unit.owner, unit.num_in_use, -1, head[0])
            if head[0] >= 0:
                self.units[head[0]].places[kind].before = index
            head[0] = index
            share.top[kind] = max(share.top[kind], unit.num_in_use)

    cdef int32_t fullest(self, int group, int kind) noexcept:
        """The group's unit of this kind with the most blocks in use, or -1."""
        heads, top = &self.shares[group].heads[kind], &self.shares[group].top[kind]
        while top[0] and heads[0][top[0]] < 0:
            top[0] -= 1
        return heads[0][top[0]]
