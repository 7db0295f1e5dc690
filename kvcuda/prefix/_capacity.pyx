"""Whether the GPU has room for a call's new blocks, and the error if it has not."""

from collections import Counter

cimport cython

from ..blocks._manager cimport BlockManager

from ..blocks._errors import CacheFullError


@cython.final
cdef class DeviceCapacity:
    """The room in a pool, or in separate caches. `needed` counts blocks by group.

    Every call needs the lock, and the block managers' `collect_released` must have run before it.
    """

    def __init__(self, managers, UnitAllocator allocator, int64_t unit_bytes):
        self.managers, self.allocator, self.unit_bytes = tuple(managers), allocator, unit_bytes
        self.num_supposed.resize(len(self.managers))

    cpdef bint fits(self, vector[int64_t] needed) except -1:
        if self.allocator is not None:
            return self.units_needed(needed, 0) <= self.allocator.num_idle_units()
        for group in range(needed.size()):
            if needed[group] > self.num_free(group):
                return False
        return True

    cdef int64_t units_needed(self, const vector[int64_t]& needed, size_t first_group) noexcept:
        cdef int64_t total = 0
        for group in range(first_group, needed.size()):
            total += self.allocator.units_needed(group, needed[group])
        return total

    cdef int64_t num_free(self, int group) noexcept:
        return (<BlockManager>self.managers[group]).num_available() + self.num_supposed[group]

    cdef void suppose_free(self, int group, int32_t block) noexcept:
        """Count a block that a step would give up as free, until `stop_supposing`."""
        if self.allocator is None:
            self.num_supposed[group] += 1
        else:
            self.allocator.count_in_use(group, block, -1)
            self.supposed.push_back(pair[int, int32_t](group, block))

    cdef void stop_supposing(self) noexcept:
        for entry in self.supposed:
            self.allocator.count_in_use(entry.first, entry.second, 1)
        self.supposed.clear()
        self.num_supposed.assign(self.num_supposed.size(), 0)

    cpdef start_taking(self, int group, vector[int64_t] needed):
        """Reserve the pool's units that later groups need, so that `group` cannot use them up."""
        if self.allocator is not None:
            self.allocator.reserved_units = self.units_needed(needed, group + 1)

    cdef object refusal(
        self, const vector[int64_t]& needed, const vector[int64_t]& held, tuple seqs, batch
    ):
        """The error for a Batch's call that does not fit, and whose `seqs` keep `held` blocks."""
        cdef int64_t wanted = 0, free = 0, size = 0, whole = 0
        cdef bint can_retry = True
        cdef BlockManager manager
        self.num_refusals += 1
        where = ""
        if self.allocator is not None:
            for group in range(needed.size()):
                whole += self.allocator.units_for(group, held[group] + needed[group])
            wanted, free = self.units_needed(needed, 0), self.allocator.num_idle_units()
            size = self.allocator.units.size()
            can_retry = whole <= size
        else:
            for group in reversed(range(needed.size())):
                manager = self.managers[group]
                can_retry &= held[group] + needed[group] <= manager.size
                if needed[group] > self.num_free(group):
                    wanted, free, size = needed[group], self.num_free(group), manager.size
                    where = f" in group {group}" if needed.size() > 1 else ""
        scale, unit = (self.unit_bytes, "byte") if self.unit_bytes else (1, "block")
        message = describe_shortage(wanted * scale, free * scale, size * scale, unit, where)
        if not can_retry:
            message += "; an empty cache would refuse too"
        elif self.allocator is not None and are_only_holders(seqs, self.managers):
            can_retry = False  # Blocks are never moved, so no wait would free a unit.
            message += "; the call's own sequences are spread over too many of the pool's units"
        elif batch._sessions:
            message += "; transfer sessions hold blocks until they have ended and poll() is called"
        return CacheFullError(
            message, needed=wanted * scale, free=free * scale, can_retry=can_retry
        )


def describe_shortage(needed, free, size, str unit, str where=""):
    """The start of a CacheFullError's message. `unit` is a noun in the singular."""
    return (
        f"{needed:,} more {unit}{' is' if needed == 1 else 's are'} needed{where}, and "
        f"{free:,} of {size:,} {'is' if free == 1 else 'are'} free"
    )


cdef bint are_only_holders(tuple seqs, tuple managers) except -1:
    """Whether nothing but these sequences holds a block, in any group."""
    cdef BlockManager manager
    cdef int64_t block
    for group, manager in enumerate(managers):
        holders = Counter([block for seq in seqs for block in seq._groups[group].refs.ids()])
        if len(holders) < manager.num_held:
            return False
        for block, count in holders.items():
            if count < manager.entries[block].holders:
                return False
    return True
