"""Choosing which block to evict, among the candidates that a manager offers."""

cimport cython
from cython.operator cimport dereference
from libc.stdlib cimport calloc, free

from ._reuse_model cimport (
    FREQUENCIES,
    FREQUENCY,
    MAX_LABELS,
    SIZES,
    ReuseModel,
    bucket_of,
    leading_zeros,
)

POLICIES = ("reuse", "lru")
LABEL_LIMIT = MAX_LABELS  # For Python.

cdef enum:
    WAYS = 8  # The ghosts in one set. There is one set for each block.
    COHORT_MASK = 1023  # Above the number of any cohort.

cdef double DECAY = 0.957  # Applied at each turnover of the cache, so counts halve in 16.


cdef EvictionPolicy new_policy(name, int64_t capacity):
    if not isinstance(name, str) or name not in POLICIES:
        raise ValueError(f'policy must be "reuse" or "lru", not {name!r}')
    return EvictionPolicy() if name == "lru" else ReusePolicy(capacity)


cdef class EvictionPolicy:
    """Least recently used. A block's `Use` may change only while it is not a candidate."""

    def __cinit__(self):
        self.candidates.resize(1)
        self.labels, self.unsorted = {}, -1

    cdef int number_of(self, label) except -1:
        """The number that stands for a runtime's label."""
        if label is None:
            return 0
        if not isinstance(label, str):
            raise TypeError(f"label must be a string or None, not {type(label)}")
        if label not in self.labels and len(self.labels) == MAX_LABELS:
            raise ValueError(
                f"label is {label!r}, but the cache has met its limit of {MAX_LABELS} labels: "
                + ", ".join(map(repr, self.labels))
            )
        return self.labels.setdefault(label, len(self.labels) + 1)

    cdef void admit(self, int32_t block, uint64_t tag) noexcept:
        """The block has a new key."""
        self.refresh(block)

    cdef void reuse(self, int32_t block) noexcept:
        """The block's key was a hit."""
        self.refresh(block)

    cdef void refresh(self, int32_t block) noexcept:
        """The block was in use until now."""
        self.stamps += 1
        self.uses[block].stamp, self.uses[block].time = self.stamps, self.now

    cdef bint is_new(self, int32_t block) noexcept:
        """Whether the block's key has never been hit."""
        return False

    cdef void end_use(self, int32_t block, Ending ending, bint is_first) noexcept:
        """A request that used the block has been closed. Called for its blocks in order."""
        self.refresh(block)

    cdef void offer(self, int32_t block) noexcept:
        """Make the block a candidate for eviction, until `withdraw`."""
        if self.unsorted >= 0:
            self.insert_unsorted()
        self.uses[block].is_candidate, self.unsorted = True, block

    cdef void withdraw(self, int32_t block) noexcept:
        use = &self.uses[block]
        if block == self.unsorted:
            self.unsorted = -1
        elif use.is_candidate:
            self.candidates[use.cohort].erase(pair[int64_t, int32_t](use.stamp, block))
        use.is_candidate = False

    cdef void insert_unsorted(self) noexcept:
        cdef int32_t block = self.unsorted
        if block >= 0:
            candidates, stamp = &self.candidates[self.uses[block].cohort], self.uses[block].stamp
            # The position is only a hint, which is right for the newest stamp.
            candidates.insert(candidates.end(), pair[int64_t, int32_t](stamp, block))
            self.unsorted = -1

    cdef int32_t choose(self) noexcept:
        """The candidate to evict. There must be one."""
        self.insert_unsorted()
        return dereference(self.candidates[0].begin()).second

    cdef void remember(self, int32_t block, uint64_t tag, int32_t parent) noexcept:
        """The block's key was evicted. `parent` is a block, or -1."""

    cdef void disregard(self, int32_t block) noexcept:
        """The block's key is dropped as useless, so it must not count as one that never returns."""

    cdef void prefetch(self, uint64_t tag) noexcept:
        """Warm the processor's cache for a key that may be admitted or evicted soon."""


cdef struct Ghost:  # An evicted key, remembered so that its return can be counted.
    uint32_t fingerprint  # Bits of the key's tag, a 1, then its cohort. 0 if the way is empty.
    uint32_t time


cdef inline int size_class(int64_t num_new) noexcept:
    """The SIZE feature: 1 for no new blocks, and one more for each factor of four."""
    return min(2 + (63 - leading_zeros(num_new)) // 2, SIZES - 1) if num_new else 1


@cython.final
cdef class ReusePolicy(EvictionPolicy):
    """Evicts the block that promises the fewest hits for the time it would be kept.

    It tells `model` when a key falls idle and when the key comes back, resident or not. From that
    the model learns the hits to expect by cohort and age, so nobody sets a priority. Time is
    counted in keys admitted.
    """

    cdef ReuseModel model
    cdef uint32_t capacity, last_fit, last_decay
    cdef Ghost* ghosts  # `capacity` sets of WAYS.
    cdef int32_t run_cohort, run_length  # A run: consecutive blocks of a request in one cohort.
    # A request's chain is evicted a block at a time, but needs only one search. So this is the last
    # victim's parent, if the two were last used together and no request has ended since, or -1.
    cdef int32_t next_victim
    cdef int64_t next_stamp

    def __cinit__(self, int64_t capacity):
        self.model, self.capacity = ReuseModel(), max(capacity, 1)
        self.candidates.resize(FREQUENCIES)
        self.next_victim = -1
        self.ghosts = <Ghost*>calloc(self.capacity, WAYS * sizeof(Ghost))
        if not self.ghosts:
            raise MemoryError(f"there is no memory to index {capacity:,} blocks")

    def __dealloc__(self):
        free(self.ghosts)

    cdef inline Ghost* locate(self, uint64_t tag, uint32_t* fingerprint) noexcept:
        """Returns the set of ghosts that a key belongs in, and sets its fingerprint there."""
        cdef uint64_t mixed = (tag ^ tag >> 32) * 0x9E3779B97F4A7C15ULL
        fingerprint[0] = <uint32_t>mixed | COHORT_MASK + 1
        fingerprint[0] &= ~<uint32_t>COHORT_MASK
        return self.ghosts + ((mixed >> 32) * self.capacity >> 32) * WAYS

    cdef inline int frequency_of(self, int32_t block) noexcept:
        return self.model.cohorts[self.uses[block].cohort].features[<int>FREQUENCY]

    cdef void admit(self, int32_t block, uint64_t tag) noexcept:
        cdef uint32_t fingerprint = 0
        ghosts, use = self.locate(tag, &fingerprint), &self.uses[block]
        self.tick()
        for way in range(WAYS):
            if ghosts[way].fingerprint & ~<uint32_t>COHORT_MASK == fingerprint:
                use.cohort, use.time = ghosts[way].fingerprint & COHORT_MASK, ghosts[way].time
                use.is_counted, ghosts[way].fingerprint = True, 0
                self.reuse(block)
                return
        use.cohort, use.is_counted = 0, False
        self.refresh(block)

    cdef void reuse(self, int32_t block) noexcept:
        """A key that has been in use all along was never at risk, so that hit teaches nothing."""
        use = &self.uses[block]
        if use.is_counted:
            self.model.count_return(use.cohort, self.now - use.time)
        use.cohort, use.is_counted = min(self.frequency_of(block) + 1, FREQUENCIES - 1), False
        self.refresh(block)

    cdef bint is_new(self, int32_t block) noexcept:
        return self.frequency_of(block) == 0

    cdef void end_use(self, int32_t block, Ending ending, bint is_first) noexcept:
        cdef int size = size_class(ending.num_new)
        cohort = self.model.cohort(self.frequency_of(block), size, ending.label)
        self.candidates.resize(self.model.cohorts.size())
        self.disregard(block)
        self.uses[block].cohort, self.next_victim = cohort, -1
        self.count(block)
        self.refresh(block)
        if is_first or cohort != self.run_cohort:
            self.run_cohort, self.run_length = cohort, 0
        self.run_length += 1
        self.model.run_keys += 1
        self.model.run_squares += 2 * self.run_length - 1

    cdef inline void count(self, int32_t block) noexcept:
        """Count the block's key, once, among those of its cohort that may return."""
        use = &self.uses[block]
        if not use.is_counted:
            use.is_counted = True
            self.model.cohorts[use.cohort].entered += 1

    cdef void disregard(self, int32_t block) noexcept:
        use = &self.uses[block]
        if use.is_counted:
            cohort = &self.model.cohorts[use.cohort]
            use.is_counted, cohort.entered = False, max(cohort.entered - 1, 0.0)

    cdef void offer(self, int32_t block) noexcept:
        self.count(block)
        EvictionPolicy.offer(self, block)

    cdef int32_t choose(self) noexcept:
        """Of each cohort's oldest and newest candidate, the one of least density, then the older.

        The newest has the least density when returns come late, as in a loop larger than the cache.
        """
        cdef int32_t block = self.next_victim, chosen = -1
        if block >= 0 and self.uses[block].is_candidate:
            if self.uses[block].stamp == self.next_stamp:
                return block
        self.insert_unsorted()
        cdef double density, least = 0
        for cohort in range(self.candidates.size()):
            candidates = &self.candidates[cohort]
            if candidates.empty():
                continue
            oldest, newest = dereference(candidates.begin()), dereference(candidates.rbegin())
            for block in oldest.second, newest.second:
                age = bucket_of(self.now - self.uses[block].time)
                density = self.model.cohorts[cohort].density[age]
                if chosen < 0 or density < least or (
                    density == least and self.uses[block].stamp < self.uses[chosen].stamp
                ):
                    chosen, least = block, density
        return chosen

    cdef void remember(self, int32_t block, uint64_t tag, int32_t parent) noexcept:
        cdef uint32_t fingerprint = 0
        ghosts = self.locate(tag, &fingerprint)
        oldest = ghosts
        for way in range(1, WAYS):
            if oldest.fingerprint and (
                not ghosts[way].fingerprint or self.now - ghosts[way].time > self.now - oldest.time
            ):
                oldest = ghosts + way
        use, self.next_victim = &self.uses[block], -1
        oldest.fingerprint, oldest.time = fingerprint | use.cohort, use.time
        if parent >= 0 and self.uses[parent].cohort == use.cohort:
            if self.uses[parent].time == use.time:
                self.next_victim, self.next_stamp = parent, self.uses[parent].stamp

    cdef void prefetch(self, uint64_t tag) noexcept:
        cdef uint32_t fingerprint = 0
        ghosts = self.locate(tag, &fingerprint)
        prefetch_line(ghosts)
        prefetch_line(ghosts + WAYS - 1)

    cdef void tick(self) noexcept:
        """Advance the clock. A fit costs time for each cohort, so more cohorts make fits rarer."""
        self.now += 1
        cdef uint32_t least = max(64, 2 * <int>self.candidates.size())
        if self.now - self.last_fit >= max(self.capacity // 4, least):
            self.last_fit = self.now
            self.model.fit()
        if self.now - self.last_decay >= self.capacity:
            self.last_decay = self.now
            self.model.decay(DECAY)
