"""Who holds which slot, and under what key. Every tier of every cache has one of these ledgers.

A slot is taken, evicted or retired only while it has no reference. A claim takes references before
any work is queued, and is released with an event. They are given up when a later call finds that
event complete. Until its release the claim *holds* them too, so slots that are not held are idle,
or will be once the device has caught up.

Keys may form chains. A child refers to its parent while it is referenced itself, and only a slot
without children is evicted. So a chain is never broken, and every idle slot can be had.

The cache's lock guards its ledgers. `Claim.release` and `Claim.refresh` need none, so that a
destructor may call them at any time.
"""

from collections import deque

cimport cython
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair

from ._policy cimport new_policy

MAX_SLOTS = 1 << 26


class CacheFullError(RuntimeError):
    """Too much of a cache is in use for a call to be served. Nothing has changed."""


@cython.final
cdef class Ledger:
    """It starts with the slots below `num_slots`."""

    def __init__(self, int64_t num_slots=0, policy="lru"):
        self.policy = new_policy(policy, num_slots)
        self.index, self.keys, self.fillers, self.released, self.waiting = {}, [], [], [], {}
        self.add(range(num_slots))

    def __len__(self):
        return len(self.index)

    def __contains__(self, key):
        return key in self.index

    @property
    def available(self):
        """How many slots a claim could take."""
        return self.unused.size() + self.num_idle if self.waiting else self.size - self.num_held

    def holders(self, int32_t slot):
        return self.entries.at(slot).holders

    def depth(self, list keys, Py_ssize_t count):
        """How many of a chain's first `count` keys are here, filled or not."""
        cdef Py_ssize_t low = 0, middle
        while low < count:
            middle = (low + count) // 2
            if keys[middle] in self.index:
                low = middle + 1
            else:
                count = middle
        return low

    def claim(self, slots=()):
        """A claim on these slots, which another claim must hold."""
        claim = self.new_claim()
        for slot in slots:
            if not self.entries.at(slot).references:
                raise RuntimeError(f"slot {slot} is not held, so it cannot be shared")
            claim.add(slot)
        return claim

    cdef Claim new_claim(self):
        cdef Claim claim = Claim.__new__(Claim)
        claim.ledger, claim.arrivals = self, []
        return claim

    cpdef reap(self, bint poll=True):
        """Give up the references of finished claims. Without `poll`, the device is not asked."""
        cdef Claim claim
        for slot in self.dropped:
            self.hold(slot, -1)
            self.unrefer(slot)
        self.dropped.clear()
        if self.released:
            released, self.released = self.released, []
            for claim in released:
                for slot in claim.held:
                    self.hold(slot, -1)
                if claim.until is None:
                    self.settle(claim)
                elif (queue := self.waiting.get(claim.until.stream)) is not None:
                    queue.append(claim)
                else:
                    self.waiting[claim.until.stream] = deque([claim])
        cdef bint emptied = False
        for queue in self.waiting.values():
            while queue and has_ended(queue[0], poll):
                self.settle(queue.popleft())
            emptied |= not queue
        if emptied:
            self.waiting = {stream: queue for stream, queue in self.waiting.items() if queue}

    def oldest_event(self):
        """An event that `reap` is waiting for, or None."""
        return (<Claim>next(iter(self.waiting.values()))[0]).until if self.waiting else None

    def forget(self, key, int32_t slot):
        """Take a key with no children from a slot, if it is there. The bytes stay."""
        if self.index.get(key) == slot:
            self.unname(slot)

    def clear(self, keep=()):
        """Forget all keys but those, which have no parents."""
        cdef int32_t slot
        for key in list(self.index):
            slot = self.index.get(key, -1)
            if slot < 0 or key in keep:
                continue
            while slot >= 0 and not self.entries[slot].children:
                parent = self.entries[slot].parent
                self.unname(slot)
                slot = parent

    def add(self, slots):
        """Bring new or retired slots into use. They are taken in the order given."""
        cdef Py_ssize_t size = max(len(self.keys), max(slots, default=-1) + 1)
        blanks = [None] * (size - len(self.keys))
        self.entries.resize(size, Entry(0, 0, -1, 0, False))
        self.policy.uses.resize(size)
        self.keys += blanks
        self.fillers += blanks
        for slot in reversed(slots):
            self.unused.push_back(slot)
        self.size += len(slots)

    def retirable(self):
        """The slots with no reference: those with no key, then by their last use."""
        cdef vector[pair[int64_t, int32_t]] idle
        for slot in range(self.entries.size()):
            if self.entries[slot].named and not self.entries[slot].references:
                idle.push_back(pair[int64_t, int32_t](self.policy.uses[slot].stamp, slot))
        sort(idle.begin(), idle.end())
        return [slot for slot in self.unused] + [entry.second for entry in idle]

    def retire(self, slots):
        """Take slots out of use. They have no references and no children."""
        doomed = set(slots)
        for slot in doomed:
            if self.entries.at(slot).named:
                self.evict(slot)
        self.unused = [kept for kept in self.unused if kept not in doomed]
        self.size -= len(doomed)

    cdef void hold(self, int32_t slot, int32_t change) noexcept:
        self.entries[slot].holders += change
        if self.entries[slot].holders == (change > 0):
            self.num_held += change

    cdef void refer(self, int32_t slot) noexcept:
        while slot >= 0:
            entry = &self.entries[slot]
            entry.references += 1
            if entry.references > 1 or not entry.named:
                return
            self.num_idle -= 1
            if not entry.children:
                self.policy.withdraw(slot)
            slot = entry.parent

    cdef void unrefer(self, int32_t slot) noexcept:
        while slot >= 0:
            entry = &self.entries[slot]
            entry.references -= 1
            if entry.references:
                return
            if not entry.named:
                self.unused.push_back(slot)
                return
            self.num_idle += 1
            if not entry.children:
                self.policy.offer(slot)
            slot = entry.parent

    cdef int settle(self, Claim claim) except -1:
        for slot in claim.held:
            if self.fillers[slot] is claim:
                self.fillers[slot] = None
            self.unrefer(slot)
        return 0

    cdef int cut_loose(self) except -1:
        """Forget the chains that a held slot continues from a parent that is not held.

        Two sequences that computed the same block have a slot each, and only one has the key. The
        other's later blocks must not keep that slot for ever.
        """
        cdef int32_t slot, parent, count = self.entries.size()
        cdef vector[int32_t] first_child = vector[int32_t](count, -1), sibling = first_child, doomed
        cdef size_t i
        for slot in range(count):
            if (parent := self.entries[slot].parent) >= 0:
                sibling[slot], first_child[parent] = first_child[parent], slot
        for top in range(count):
            parent = self.entries[top].parent
            if parent < 0 or self.entries[parent].holders or not self.entries[top].holders:
                continue
            doomed.assign(1, top)
            i = 0
            while i < doomed.size():
                slot = first_child[doomed[i]]
                while slot >= 0:
                    if self.entries[slot].named:
                        doomed.push_back(slot)
                    slot = sibling[slot]
                i += 1
            for i in reversed(range(doomed.size())):
                self.unname(doomed[i])
        return 0

    cdef int evict(self, int32_t slot) except -1:
        self.policy.remember(slot, hash(self.keys[slot]))
        return self.unname(slot)

    cdef int unname(self, int32_t slot) except -1:
        key = self.keys[slot]  # Its destructor waits until all is in order.
        del self.index[key]
        self.keys[slot] = self.fillers[slot] = None
        entry = &self.entries[slot]
        cdef int32_t parent = entry.parent
        entry.named, entry.parent = False, -1
        if not entry.references:
            self.policy.withdraw(slot)
            self.num_idle -= 1
            self.unused.push_back(slot)
        if parent >= 0:
            self.entries[parent].children -= 1
            if entry.references:
                self.unrefer(parent)
            elif not (self.entries[parent].children or self.entries[parent].references):
                self.policy.offer(parent)
        return 0


cdef inline bint has_ended(Claim claim, bint poll) except -1:
    return claim.until.retired or poll and claim.until.done()


@cython.final
@cython.no_gc_clear
cdef class Claim:
    """References to slots, in order. One that is just dropped gives them up at once.

    A claim that names slots is their filler until it has ended. Meanwhile they are misses, unless
    it has an `arrival`, which is what a reader must wait for. `match` lists those in `arrivals`.
    """

    def __dealloc__(self):
        if self.ledger is not None:
            for slot in self.held:
                self.ledger.dropped.push_back(slot)

    def __len__(self):
        return self.held.size()

    cdef Ledger owner(self):
        if self.ledger is None:
            raise RuntimeError("the claim has been released")
        return self.ledger

    cdef void add(self, int32_t slot) noexcept:
        self.held.push_back(slot)
        self.ledger.refer(slot)
        self.ledger.hold(slot, 1)

    def slots(self, Py_ssize_t start=0, stop=None):
        cdef Py_ssize_t end = self.held.size() if stop is None else stop
        return [self.held.at(i) for i in range(start, end)]

    cpdef Py_ssize_t match(self, list keys, Py_ssize_t start=0, stop=None) except -1:
        """Add the slots of `keys[start:stop]`, up to the first miss, and return its position."""
        ledger = self.owner()
        cdef Py_ssize_t i, end = len(keys) if stop is None else stop
        cdef int32_t slot
        for i in range(start, end):
            slot = ledger.index.get(keys[i], -1)
            if slot < 0:
                return i
            if (filler := ledger.fillers[slot]) is not None:
                if (arrival := (<Claim>filler).arrival) is None:
                    return i
                if not self.arrivals or self.arrivals[-1] is not arrival:
                    self.arrivals.append(arrival)
            self.add(slot)
        return max(start, end)

    def anchor(self, key):
        """Add the slots of a key and of its ancestors, filled or not."""
        cdef int32_t slot = self.owner().index[key]
        while slot >= 0:
            self.add(slot)
            slot = self.ledger.entries[slot].parent

    def take(self, int64_t count):
        """Add slots that have no key, evicting if there are too few."""
        ledger = self.owner()
        if count > ledger.available:
            raise CacheFullError(f"{count:,} slots are needed, and {ledger.available:,} are idle")
        if count > <int64_t>ledger.unused.size() + ledger.num_idle:
            ledger.cut_loose()
        for _ in range(count):
            if ledger.unused.empty():
                ledger.evict(ledger.policy.choose())
            self.add(ledger.unused.back())
            ledger.unused.pop_back()

    def split(self, Py_ssize_t position):
        """Move the slot at a position into a claim of its own."""
        cdef Claim other = self.owner().new_claim()
        other.held.push_back(self.held.at(position))
        self.held.erase(self.held.begin() + position)
        return other

    def name(self, list keys, Py_ssize_t start=0):
        """Give the slots the keys of a chain from `start` on. Keys that are here already stay."""
        ledger = self.owner()
        cdef int32_t parent = ledger.index.get(keys[start - 1], -1) if start else -1
        cdef int32_t slot
        cdef Py_ssize_t i
        if start and parent < 0:
            return
        for i in range(len(self)):
            key, slot = keys[start + i], self.held[i]
            if ledger.entries[slot].named and ledger.keys[slot] != key:
                raise RuntimeError(f"slot {slot} has another key")
            if key not in ledger.index:
                ledger.index[key], ledger.keys[slot], ledger.fillers[slot] = slot, key, self
                ledger.entries[slot].named, ledger.entries[slot].parent = True, parent
                ledger.policy.admit(slot, hash(key))
                if parent >= 0:
                    ledger.refer(parent)
                    ledger.entries[parent].children += 1
            parent = ledger.index[key]

    cpdef count_hits(self):
        """Tell the policy that the keys of these slots were asked for."""
        ledger = self.owner()
        for slot in self.held:
            if ledger.entries[slot].named:
                ledger.policy.reuse(slot)

    def refresh(self):
        """Tell the policy that they were in use until now."""
        if self.ledger is not None:
            for slot in self.held:
                self.ledger.policy.refresh(slot)

    cpdef release(self, Event event=None):
        """Give up the references once `event` has completed. A second release does nothing."""
        ledger, self.ledger = self.ledger, None
        if ledger is not None:
            self.until = event
            ledger.released.append(self)
