# cython: annotation_typing=False, binding=True
"""A device's four transfer queues, and the order between transfers that share a block.

All Movers of a device share them: streams are few, since the GPU has few hardware queues.
No interrupt may damage what the whole process shares, so this module is compiled, and calls no
Python code from a transfer's booking until it has been queued.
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
from ._pipeline import Pipeline
from ._descriptor import BlockIds, CopyDescriptor

# Larger slices come nearer to the link's speed, and are quicker to queue. But an urgent retrieve
# waits for two slices of a bulk one.
SLICE_BYTES = 32 << 20
BULK_RETRIEVE_SLICE_BYTES = 3 << 20

Band = tuple[range, int]  # Layers that get an event of their own, and the most bytes in a slice.


class QueueEntry:
    """A transfer's place in the order. It has that before it has been queued."""

    def __init__(self) -> None:
        self.end: Event | None = None  # Stays None if nothing could be queued.
        self.queueing = Lock("transfer")  # Held from its booking until it has been queued.

    def wait_until_queued(self) -> Event | None:
        with self.queueing:
            return self.end


class TransferQueue:
    """A pipeline and its transfers, which end in the order of their numbers."""

    def __init__(self, device: Device, index: int) -> None:
        self._device = device
        self.to_cache, self._urgent = bool(index & 2), bool(index & 1)
        is_bulk_retrieve = self.to_cache and not self._urgent
        self.slice_bytes = BULK_RETRIEVE_SLICE_BYTES if is_bulk_retrieve else SLICE_BYTES
        self.lock = Lock("Mover")  # Held while a transfer is queued.
        self.entries: deque[QueueEntry] = deque()  # From number `num_ended + 1` on.
        self.num_ended = 0  # As far as is known without asking the device.
        self._pipeline: Pipeline | None = None

    @property
    def pipeline(self) -> Pipeline:
        """Made at its first use. Needs the lock."""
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
        """Queue a copy behind those events and transfers. Needs the lock, and reserved staging.

        Returns its start, if it is timed, and each layer's end. If it raises, part of the copy may
        be queued, and the entry's `end` still follows all of that.
        """
        pipeline = self.pipeline
        try:
            after += filter(None, map(QueueEntry.wait_until_queued, earlier))
            start = pipeline.begin(desc, after, timing)
            ends = self._move(desc, bands, timing)
            entry.end = ends[-1]
        except BaseException:
            pipeline.begin(desc, after, timing=False)
            entry.end = pipeline.reach(desc, timing=False)
            raise
        return start, ends

    def _move(self, desc: CopyDescriptor, bands: list[Band], timing: bool) -> list[Event]:
        ends: list[Event] = []
        for layers, most_bytes in bands:
            self.pipeline.move(desc, layers.start, layers.stop, most_bytes)
            ends += [self.pipeline.reach(desc, timing and layers == bands[-1][0])] * len(layers)
        return ends

    def issue(self, entry: QueueEntry) -> int:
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
        return [self.entries[number - self.num_ended - 1]] if number > self.num_ended else []


class BlockAccesses:
    """The last of one queue's transfers to touch each block of a cache or a host cache.

    Blocks are stamped only once another queue asks, so a transfer on an idle link starts sooner.
    """

    def __init__(self, queue: TransferQueue, num_blocks: int) -> None:
        self.queue, self.last = queue, 0  # An empty transfer counts there, as it holds the memory.
        self._by_block = np.zeros(num_blocks, np.int64)
        self._unstamped: deque[tuple[int, BlockIds]] = deque()

    def add(self, number: int, blocks: BlockIds) -> None:
        while self._unstamped and self._unstamped[0][0] <= self.queue.num_ended:
            self._unstamped.popleft()
        self._unstamped.append((number, blocks))
        self.last = number

    def unfinished(self, blocks: BlockIds) -> list[QueueEntry]:
        while self._unstamped:
            number, touched = self._unstamped.popleft()
            touched.stamp(self._by_block, number)
        return self.queue.unfinished(blocks.latest(self._by_block))


class HazardTracker:
    """Every queue's transfers on the memory of one cache or host cache.

    `spans` are the ranges of addresses that hold it, as (low, high). Its `aliases` are the other
    caches that have some of those addresses: a pool's other views, or another wrap of its arrays.
    """

    def __init__(
        self, queues: list[TransferQueue], num_blocks: int, spans: Iterable[tuple[int, int]]
    ) -> None:
        self.by_queue = [BlockAccesses(queue, num_blocks) for queue in queues]
        self.aliases: list[ref[HazardTracker]] = []  # A WeakSet would run Python code.
        self._spans: list[tuple[int, int]] = []  # In order, and merged so that none overlap.
        for low, high in sorted(spans):
            if self._spans and low <= self._spans[-1][1]:
                low, reach = self._spans.pop()
                high = max(high, reach)
            self._spans.append((low, high))

    def overlaps(self, other: HazardTracker) -> bool:
        ours, theirs = self._spans, other._spans
        if not (ours and theirs and ours[0][0] < theirs[-1][1] and theirs[0][0] < ours[-1][1]):
            return False
        return any(low < high for (_, high), (low, _) in pairwise(sorted(ours + theirs)))

    def add_alias(self, other: HazardTracker) -> None:
        self.aliases = [alias for alias in self.aliases if alias()] + [ref(other)]


class Link:
    def __init__(self, device: Device) -> None:
        self.lock = Lock("Mover", reentrant=True)  # Never held across a call that may block.
        self.clock = device.stream("high")  # Always idle, so an event on it tells the GPU's time.
        self._queues = [TransferQueue(device, index) for index in range(4)]
        self._trackers: WeakKeyDictionary[object, HazardTracker] = WeakKeyDictionary()

    def queue(self, to_cache: bool, urgent: bool) -> TransferQueue:
        return self._queues[2 * to_cache + urgent]

    def tracker(
        self, owner: object, num_blocks: int, spans: Iterable[tuple[int, int]] = ()
    ) -> HazardTracker:
        """The one tracker of some memory, which lasts as long as its `owner`."""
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
        """Give a transfer its place, and return those that must end first. Needs both locks.

        The caller releases the entry's `queueing`.
        An alias numbers its blocks in its own way, so all of them count as shared.
        """
        earlier = []
        for each in self._queues:
            if each.entries:
                each.forget_ended()
        entry.queueing.acquire()
        number = queue.issue(entry)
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
    """Two reads need no order. Transfers in the other direction write what this one reads."""
    return written or accesses.queue.to_cache != queue.to_cache


_links: dict[Device, Link] = {}


def link_of(device: Device) -> Link:
    return _links.get(device) or _links.setdefault(device, Link(device))
