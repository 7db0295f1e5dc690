# cython: annotation_typing=False, binding=True
"""A device's four transfer queues, and the order between transfers that share a block.

There is a queue for each direction, urgent and bulk. All Movers of a device share the four, since
the GPU has few hardware queues. A queue runs its own transfers in order. Across queues, a transfer
waits only for those that write what it touches, or read what it writes.

A transfer is first *booked*, under the link's lock: it gets a number in its queue, and learns which
transfers it must wait for. It is then *queued* on the GPU under only its queue's lock, since that
may block. The queue's lock is taken first.

The whole process shares this state, so a KeyboardInterrupt must not leave it half changed. That is
why the module is compiled, and calls no Python code from a booking until the transfer is queued.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from weakref import WeakKeyDictionary, ref

import numpy as np

from ..core._device import Device, read_priority
from ..core._lock import Lock
from ..core._stream import Event, is_retired
from ._descriptor import BlockIds, CopyDescriptor
from ._pipeline import Pipeline

# Larger slices come nearer to the link's speed, and are quicker to queue. But an urgent retrieve
# waits for two slices of a bulk one.
SLICE_BYTES = 32 << 20
BULK_RETRIEVE_SLICE_BYTES = 3 << 20

# Consecutive layers that arrive together, with one event, and the most bytes in a slice of them.
Band = tuple[range, int]


class QueueEntry:
    """What later transfers wait for. It stands for a transfer before that has an end event."""

    def __init__(self) -> None:
        self.end: Event | None = None  # Stays None if nothing could be queued.
        self.queueing = Lock("transfer")  # Held from the booking until the transfer is queued.

    def wait_until_queued(self) -> Event | None:
        with self.queueing:
            return self.end


class TransferQueue:
    """A pipeline and its transfers, which are numbered from 1 and end in that order."""

    def __init__(self, device: Device, to_cache: bool, urgent: bool) -> None:
        self._device, self.to_cache, self._urgent = device, to_cache, urgent
        is_bulk_retrieve = to_cache and not urgent
        self.slice_bytes = BULK_RETRIEVE_SLICE_BYTES if is_bulk_retrieve else SLICE_BYTES
        self.lock = Lock("Mover")  # Held while a transfer is queued.
        self.entries: deque[QueueEntry] = deque()  # The transfers from number `num_ended + 1` on.
        self.num_ended = 0  # As far as is known without asking the device.
        self._pipeline: Pipeline | None = None

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline, which is made at its first use. The caller holds `lock`."""
        if self._pipeline is None:
            priority = read_priority(self._device, "high" if self._urgent else "low")
            self._pipeline = Pipeline(self._device, self.to_cache, priority)
        return self._pipeline

    def submit(
        self,
        desc: CopyDescriptor,
        entry: QueueEntry,
        after: list[Event],
        earlier: list[QueueEntry],
        bands: list[Band],
        timing: bool,
    ) -> tuple[Event | None, list[Event]]:
        """Queue a copy behind the events in `after` and the transfers in `earlier`.

        The caller holds `lock`, and has reserved staging. Returns the start event, or None without
        `timing`, and an end event for each layer. If this raises, part of the copy may be queued,
        and `entry.end` still completes after that part.
        """
        pipeline = self.pipeline
        try:
            after += filter(None, map(QueueEntry.wait_until_queued, earlier))
            start = pipeline.begin(desc, after, timing)
            ends = self._move(desc, bands, timing)
            entry.end = ends[-1]
        except BaseException:
            # Later transfers will wait for this entry in place of what it was to wait for.
            pipeline.begin(desc, after, timing=False)
            entry.end = pipeline.record_end(desc, timing=False)
            raise
        return start, ends

    def _move(self, desc: CopyDescriptor, bands: list[Band], timing: bool) -> list[Event]:
        ends: list[Event] = []
        for layers, most_bytes in bands:
            self.pipeline.queue_layers(desc, layers.start, layers.stop, most_bytes)
            is_last = layers == bands[-1][0]
            ends += [self.pipeline.record_end(desc, timing and is_last)] * len(layers)
        return ends

    def add(self, entry: QueueEntry) -> int:
        """Append a transfer, and return its number."""
        self.entries.append(entry)
        return self.num_ended + len(self.entries)

    def forget_ended(self) -> None:
        while self.entries:
            entry = self.entries[0]
            if entry.queueing.locked() or not (entry.end is None or is_retired(entry.end)):
                return
            self.entries.popleft()
            self.num_ended += 1

    def unfinished(self, number: int) -> list[QueueEntry]:
        """A list of that transfer's entry, or an empty list if it is known to have ended."""
        return [self.entries[number - self.num_ended - 1]] if number > self.num_ended else []


class BlockAccesses:
    """For each block of a cache or a host cache, the number of one queue's last transfer on it.

    The numbers are written only once another queue asks, so a transfer on an idle link starts
    sooner. Until then a transfer and its blocks wait in `_unstamped`.
    """

    def __init__(self, queue: TransferQueue, num_blocks: int) -> None:
        self.queue = queue
        self.last = 0  # The last transfer of all. Even one of no blocks holds the memory.
        self._by_block = np.zeros(num_blocks, np.int64)
        self._unstamped: deque[tuple[int, BlockIds]] = deque()

    def add(self, number: int, blocks: BlockIds) -> None:
        while self._unstamped and self._unstamped[0][0] <= self.queue.num_ended:
            self._unstamped.popleft()
        self._unstamped.append((number, blocks))
        self.last = number

    def unfinished(self, blocks: BlockIds) -> list[QueueEntry]:
        """The last transfer on any of `blocks`, unless it has ended. The others end before it."""
        while self._unstamped:
            number, touched = self._unstamped.popleft()
            touched.stamp(self._by_block, number)
        return self.queue.unfinished(blocks.latest(self._by_block))


class HazardTracker:
    """Every queue's accesses to one cache or host cache.

    `spans` are the cache's ranges of addresses, as (low, high). `aliases` are the trackers of other
    caches that share some of those addresses: a pool's other views, or another wrap of its arrays.
    """

    def __init__(
        self, queues: list[TransferQueue], num_blocks: int, spans: Iterable[tuple[int, int]]
    ) -> None:
        self.by_queue = [BlockAccesses(queue, num_blocks) for queue in queues]
        self.aliases: list[ref[HazardTracker]] = []  # A WeakSet would run Python code.
        self._spans: list[tuple[int, int]] = []  # In order, and merged so that none overlap.
        for low, high in sorted(spans):
            if self._spans and low <= self._spans[-1][1]:
                low, last_high = self._spans.pop()
                high = max(high, last_high)
            self._spans.append((low, high))

    def overlaps(self, other: HazardTracker) -> bool:
        ours, theirs = self._spans, other._spans
        if not (ours and theirs and ours[0][0] < theirs[-1][1] and theirs[0][0] < ours[-1][1]):
            return False
        # Neither list overlaps itself, so an overlap between neighbours is one between the lists.
        return any(low < high for (_, high), (low, _) in pairwise(sorted(ours + theirs)))

    def add_alias(self, other: HazardTracker) -> None:
        self.aliases = [alias for alias in self.aliases if alias()] + [ref(other)]


class Link:
    """One device's queues, and the hazard trackers of the memory that they copy."""

    def __init__(self, device: Device) -> None:
        self.lock = Lock("Mover", reentrant=True)  # Never held across a call that may block.
        self.clock = device.stream("high")  # Always idle, so an event on it tells the GPU's time.
        self._queues = [
            TransferQueue(device, to_cache, urgent)
            for to_cache in (False, True)
            for urgent in (False, True)
        ]
        self._trackers: WeakKeyDictionary[object, HazardTracker] = WeakKeyDictionary()

    def queue(self, to_cache: bool, urgent: bool) -> TransferQueue:
        return self._queues[2 * to_cache + urgent]

    def tracker(
        self, owner: object, num_blocks: int, spans: Iterable[tuple[int, int]] = ()
    ) -> HazardTracker:
        """The tracker of `owner`, a cache's Planes or a HostCache. All its Movers share it."""
        with self.lock:
            if owner not in self._trackers:
                tracker = HazardTracker(self._queues, num_blocks, spans)
                for other in filter(tracker.overlaps, list(self._trackers.values())):
                    tracker.add_alias(other)
                    other.add_alias(tracker)
                self._trackers[owner] = tracker
            return self._trackers[owner]

    def book(
        self,
        queue: TransferQueue,
        entry: QueueEntry,
        source: tuple[HazardTracker, BlockIds],
        target: tuple[HazardTracker, BlockIds],
        follow_aliases: bool,
    ) -> list[QueueEntry]:
        """Number a transfer, note its blocks, and return the transfers that must end before it.

        The caller holds the queue's lock and the link's, and must release `entry.queueing` later.
        An alias numbers its blocks in its own way, so with `follow_aliases` every block of an alias
        counts as shared.
        """
        earlier = []
        for each in self._queues:
            if each.entries:
                each.forget_ended()
        entry.queueing.acquire()
        number = queue.add(entry)
        for (tracker, blocks), written in (source, False), (target, True):
            for accesses in tracker.by_queue:
                if accesses.queue is queue:  # A queue keeps its own order.
                    accesses.add(number, blocks)
                elif accesses.last > accesses.queue.num_ended:
                    if _conflict(queue, written, accesses):
                        earlier += accesses.unfinished(blocks)
            for weak in tracker.aliases if follow_aliases else ():
                alias = weak()
                for accesses in alias.by_queue if alias else ():
                    if accesses.queue is not queue and _conflict(queue, written, accesses):
                        earlier += accesses.queue.unfinished(accesses.last)
        return earlier

    def drain(self, owner: object) -> None:
        """Block until every transfer booked on a host cache has ended."""
        with self.lock:
            by_queue = tracker.by_queue if (tracker := self._trackers.get(owner)) else []
            entries = [entry for each in by_queue for entry in each.queue.unfinished(each.last)]
        for entry in entries:
            if end := entry.wait_until_queued():
                end.synchronize()


def _conflict(queue: TransferQueue, written: bool, accesses: BlockAccesses) -> bool:
    """Whether a transfer in `queue` conflicts with another queue's `accesses` to the same memory.

    It does if either writes. Memory that one direction reads is written by the other direction.
    """
    return written or accesses.queue.to_cache != queue.to_cache


_links: dict[Device, Link] = {}


def link_of(device: Device) -> Link:
    return _links.get(device) or _links.setdefault(device, Link(device))
