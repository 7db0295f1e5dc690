"""A device's four lanes across the link, and the order between transfers that share a block.

All Movers of a device share the lanes: streams are few, since the GPU has few hardware queues.
"""

from __future__ import annotations

import threading
from collections import deque
from functools import cached_property
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device
from ..core._stream import Event
from ._pipeline import Pipeline
from ._route import Blocks

# Larger slices come nearer to the link's speed, and are quicker to queue. But an urgent retrieve
# waits for two slices of a bulk one.
SLICE_BYTES = 32 << 20
BULK_RETRIEVE_SLICE_BYTES = 3 << 20


class Tier(Protocol):
    @property
    def num_blocks(self) -> int: ...


class Ticket:
    """A transfer's place in the order. It has that before it has been queued."""

    def __init__(self) -> None:
        self.end: Event | None = None  # Stays None if nothing could be queued.
        self.queueing = threading.Lock()
        self.queueing.acquire()

    def wait_until_queued(self) -> Event | None:
        with self.queueing:
            return self.end


class Lane:
    """A pipeline and its transfers, which end in the order of their numbers."""

    def __init__(self, device: Device, index: int) -> None:
        self._device, self.index = device, index
        self.to_cache, self._urgent = bool(index & 2), bool(index & 1)
        is_bulk_retrieve = self.to_cache and not self._urgent
        self.slice_bytes = BULK_RETRIEVE_SLICE_BYTES if is_bulk_retrieve else SLICE_BYTES
        self.lock = threading.Lock()  # Held while a transfer is queued.
        self._tickets: deque[Ticket] = deque()
        self._count = 0

    @cached_property
    def pipeline(self) -> Pipeline:
        priority = self._device._read_priority("high" if self._urgent else "low")
        return Pipeline(self._device, self.to_cache, priority)

    def issue(self, ticket: Ticket) -> int:
        while self._tickets and ((end := self._tickets[0].end) is None or end._retired):
            self._tickets.popleft()
        self._tickets.append(ticket)
        self._count += 1
        return self._count

    def unfinished(self, number: int) -> list[Ticket]:
        back = self._count - number + 1
        return [self._tickets[-back]] if number and back <= len(self._tickets) else []


class Link:
    def __init__(self, device: Device) -> None:
        self.lock = threading.RLock()  # Never held across a call that may block.
        self.clock = device.stream("high")  # Always idle, so an event on it tells the GPU's time.
        self._lanes = [Lane(device, index) for index in range(4)]
        # For each block of a cache or a host cache, and each lane: the last transfer to touch it.
        # One more row has the last of all, since an empty transfer holds the memory too.
        self._last: WeakKeyDictionary[Tier, NDArray[np.int64]] = WeakKeyDictionary()

    def lane(self, to_cache: bool, urgent: bool) -> Lane:
        return self._lanes[2 * to_cache + urgent]

    def book(
        self,
        lane: Lane,
        ticket: Ticket,
        source: tuple[Tier, Blocks],
        target: tuple[Tier, Blocks],
    ) -> list[Ticket]:
        """Give a transfer its place, and return those that must end first. Needs both locks."""
        earlier = []
        number = lane.issue(ticket)
        for (tier, blocks), written in (source, False), (target, True):
            if tier not in self._last:
                self._last[tier] = np.zeros((tier.num_blocks + 1, len(self._lanes)), np.int64)
            self._last[tier][-1, lane.index] = number
            last = blocks.stamp(self._last[tier], lane.index, number)
            for other, latest in zip(self._lanes, last, strict=True):
                if written or other.to_cache != lane.to_cache:  # Two reads need no order.
                    earlier += other.unfinished(latest)
        return earlier

    def drain(self, tier: Tier) -> None:
        """Block until every transfer booked on a tier has ended."""
        with self.lock:
            last = self._last.get(tier, np.zeros((1, len(self._lanes)), np.int64))[-1]
            pairs = zip(self._lanes, last, strict=True)
            tickets = [ticket for lane, latest in pairs for ticket in lane.unfinished(int(latest))]
        for ticket in tickets:
            if end := ticket.wait_until_queued():
                end.synchronize()


_links: dict[Device, Link] = {}


def link_of(device: Device) -> Link:
    return _links.get(device) or _links.setdefault(device, Link(device))
