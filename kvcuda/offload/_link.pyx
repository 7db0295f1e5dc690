# cython: annotation_typing=False, binding=True
"""A device's four transfer queues.

There is a queue for each direction, urgent and bulk. All Movers of a device share the four, since
the GPU has few hardware queues. A queue runs its own transfers in order. Across queues, a transfer
waits only for those that `_hazards` finds.

A transfer is first *booked*, under the link's lock: it gets a number in its queue, and learns which
transfers it must wait for. It is then *queued* on the GPU under only its queue's lock, since that
may block. The queue's lock is taken first.

The whole process shares this state, so a KeyboardInterrupt must not leave it half changed. That is
why the module is compiled, and calls no Python code from a booking until the transfer is queued.
"""

from __future__ import annotations

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from ..core._device import Device, read_priority
from ..core._lock import Lock
from ..core._stream import Event
from ._descriptor import CopyDescriptor
from ._hazards import HazardTracker, QueueEntry, QueueOrder
from ._pipeline import Pipeline

# Larger slices come nearer to the link's speed, and are quicker to queue. But an urgent retrieve
# waits for two slices of a bulk one.
SLICE_BYTES = 32 << 20
BULK_RETRIEVE_SLICE_BYTES = 3 << 20

# Consecutive layers that arrive together, with one event, and the most bytes in a slice of them.
Band = tuple[range, int]


class TransferQueue:
    """A pipeline, and the `order` of the transfers that are queued on it."""

    def __init__(self, device: Device, to_cache: bool, urgent: bool) -> None:
        self._device, self.to_cache, self._urgent = device, to_cache, urgent
        is_bulk_retrieve = to_cache and not urgent
        self.slice_bytes = BULK_RETRIEVE_SLICE_BYTES if is_bulk_retrieve else SLICE_BYTES
        self.lock = Lock("Mover")  # Held while a transfer is queued.
        self.order = QueueOrder(to_cache)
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
                tracker = HazardTracker([queue.order for queue in self._queues], num_blocks, spans)
                for other in filter(tracker.overlaps, list(self._trackers.values())):
                    tracker.add_alias(other)
                    other.add_alias(tracker)
                self._trackers[owner] = tracker
            return self._trackers[owner]

    def drain(self, owner: object) -> None:
        """Block until every transfer booked on a host cache has ended."""
        with self.lock:
            entries = tracker.unfinished() if (tracker := self._trackers.get(owner)) else []
        for entry in entries:
            if end := entry.wait_until_queued():
                end.synchronize()


_links: dict[Device, Link] = {}


def link_of(device: Device) -> Link:
    return _links.get(device) or _links.setdefault(device, Link(device))
