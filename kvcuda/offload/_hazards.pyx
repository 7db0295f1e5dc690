"""The order between transfers of different queues that share a block.

A transfer waits only for those that write what it touches, or read what it writes. The link's lock
guards all of this state. A step that writes blocks through to the host books one transfer, so the
classes are typed.
"""

from collections import deque
from itertools import pairwise
from weakref import ref

cimport cython
from libc.stdint cimport int64_t

import numpy as np

from ..core._lock cimport Lock
from ..core._stream cimport Event
from ._descriptor cimport BlockIds


@cython.final
cdef class QueueEntry:
    """What later transfers wait for. It stands for a transfer before that has an end event."""

    cdef public Event end  # Stays None if nothing could be queued.
    cdef readonly Lock queueing  # Held from the booking until the transfer is queued.

    def __cinit__(self):
        self.queueing = Lock("transfer")

    def wait_until_queued(self):
        with self.queueing:
            return self.end


@cython.final
cdef class QueueOrder:
    """One queue's transfers, which are numbered from 1 and end in that order."""

    cdef bint to_cache
    cdef object entries  # The transfers from number `num_ended + 1` to `num_booked`.
    cdef int64_t num_booked
    cdef int64_t num_ended  # As far as is known without asking the device.

    def __cinit__(self, bint to_cache):
        self.to_cache, self.entries = to_cache, deque()

    cdef int forget_ended(self) except -1:
        cdef QueueEntry entry
        while self.num_ended < self.num_booked:
            entry = self.entries[0]
            if entry.queueing.locked() or not (entry.end is None or entry.end.retired):
                break
            self.entries.popleft()
            self.num_ended += 1
        return 0

    cdef list unfinished(self, int64_t number):
        """A list of that transfer's entry, or an empty list if it is known to have ended."""
        return [self.entries[number - self.num_ended - 1]] if number > self.num_ended else []


@cython.final
cdef class BlockAccesses:
    """For each block of a cache or a host cache, the number of one queue's last transfer on it.

    The numbers are written only once another queue asks, so a transfer on an idle link starts
    sooner. Until then a transfer and its blocks wait in `unstamped`.
    """

    cdef QueueOrder queue
    cdef int64_t last  # The last transfer of all. Even one of no blocks holds the memory.
    cdef object by_block, unstamped

    def __cinit__(self, QueueOrder queue not None, int64_t num_blocks):
        self.queue, self.by_block, self.unstamped = queue, np.zeros(num_blocks, np.int64), deque()

    cdef int add(self, int64_t number, BlockIds blocks) except -1:
        while self.unstamped and self.unstamped[0][0] <= self.queue.num_ended:
            self.unstamped.popleft()
        self.unstamped.append((number, blocks))
        self.last = number
        return 0

    cdef list unfinished(self, BlockIds blocks):
        """The last transfer on any of `blocks`, unless it has ended. The others end before it."""
        while self.unstamped:
            number, touched = self.unstamped.popleft()
            touched.stamp(self.by_block, number)
        return self.queue.unfinished(blocks.latest(self.by_block))

    cdef bint conflicts(self, QueueOrder other, bint written) noexcept:
        """Whether a transfer of the queue `other` may conflict with one of these accesses.

        It does if either writes. Memory that one direction reads is written by the other direction.
        """
        if self.queue is other or self.last <= self.queue.num_ended:
            return False
        return written or self.queue.to_cache != other.to_cache


@cython.final
cdef class HazardTracker:
    """Every queue's accesses to one cache or host cache.

    `spans` are the cache's ranges of addresses, as (low, high). Its *aliases* are the trackers of
    other caches that share some of those: a pool's other views, or another wrap of its arrays.
    """

    cdef list by_queue
    cdef list aliases  # Weak references. A WeakSet would run Python code.
    cdef list spans  # In order, and merged so that none overlap.
    cdef object __weakref__

    def __cinit__(self, list queues, int64_t num_blocks, spans):
        self.by_queue = [BlockAccesses(queue, num_blocks) for queue in queues]
        self.aliases, self.spans = [], []
        for low, high in sorted(spans):
            if self.spans and low <= self.spans[-1][1]:
                low, last_high = self.spans.pop()
                high = max(high, last_high)
            self.spans.append((low, high))

    def overlaps(self, HazardTracker other not None):
        ours, theirs = self.spans, other.spans
        if not (ours and theirs and ours[0][0] < theirs[-1][1] and theirs[0][0] < ours[-1][1]):
            return False
        # Neither list overlaps itself, so an overlap between neighbours is one between the lists.
        return any([low < high for (_, high), (low, _) in pairwise(sorted(ours + theirs))])

    def add_alias(self, HazardTracker other not None):
        self.aliases = [alias for alias in self.aliases if alias()] + [ref(other)]

    def unfinished(self):
        """Each queue's last transfer on this memory, unless it is known to have ended."""
        cdef BlockAccesses accesses
        entries = []
        for accesses in self.by_queue:
            entries += accesses.queue.unfinished(accesses.last)
        return entries


def book(QueueOrder queue not None, QueueEntry entry not None, source, target, bint follow_aliases):
    """Number a transfer, note its blocks, and return the transfers that must end before it.

    `source` and `target` are each a HazardTracker and BlockIds. The caller holds the queue's lock
    and the link's, and must release `entry.queueing` later. An alias numbers its blocks in its own
    way, so with `follow_aliases` every block of an alias counts as shared.
    """
    cdef HazardTracker tracker = source[0], alias
    cdef BlockAccesses accesses
    cdef BlockIds blocks
    cdef bint written
    earlier = []
    for accesses in tracker.by_queue:
        accesses.queue.forget_ended()
    entry.queueing.acquire()
    queue.entries.append(entry)
    queue.num_booked += 1
    for (tracker, blocks), written in (source, False), (target, True):
        for accesses in tracker.by_queue:
            if accesses.queue is queue:  # A queue keeps its own order.
                accesses.add(queue.num_booked, blocks)
            elif accesses.conflicts(queue, written):
                earlier += accesses.unfinished(blocks)
        for weak in tracker.aliases if follow_aliases else ():
            alias = weak()
            for accesses in alias.by_queue if alias is not None else ():
                if accesses.conflicts(queue, written):
                    earlier += accesses.queue.unfinished(accesses.last)
    return earlier
