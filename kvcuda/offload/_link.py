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

    @property
    def has_ended(self) -> bool:
        """As far as is known without asking the device."""
        return not self.queueing.locked() and (self.end is None or self.end._retired)

    def wait_until_queued(self) -> Event | None:
        with self.queueing:
            return self.end


class Lane:
    """A pipeline and its transfers, which end in the order of their numbers."""

    def __init__(self, device: Device, index: int) -> None:
        self._device = device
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
        self._tickets.append(ticket)
        self._count += 1
        return self._count

    def forget_ended(self) -> None:
        while self._tickets and self._tickets[0].has_ended:
            self._tickets.popleft()

    def unfinished(self, number: int) -> list[Ticket]:
        back = self._count - number + 1
        return [self._tickets[-back]] if number and back <= len(self._tickets) else []


class Touches:
    """The last of one lane's transfers to touch each block of a cache or a host cache.

    Blocks are stamped only once another lane asks, so a transfer on an idle link starts sooner.
    """

    def __init__(self, lane: Lane, num_blocks: int) -> None:
        self.lane, self.last = lane, 0  # An empty transfer counts there, as it holds the memory.
        self._by_block = np.zeros(num_blocks, np.int64)
        self._unstamped: deque[tuple[int, Blocks]] = deque()

    def add(self, number: int, blocks: Blocks) -> None:
        while self._unstamped and not self.lane.unfinished(self._unstamped[0][0]):
            self._unstamped.popleft()
        self._unstamped.append((number, blocks))
        self.last = number

    def unfinished(self, blocks: Blocks) -> list[Ticket]:
        if not self.lane.unfinished(self.last):
            return []
        while self._unstamped:
            number, touched = self._unstamped.popleft()
            touched.stamp(self._by_block, number)
        return self.lane.unfinished(blocks.latest(self._by_block))


class Link:
    def __init__(self, device: Device) -> None:
        self.lock = threading.RLock()  # Never held across a call that may block.
        self.clock = device.stream("high")  # Always idle, so an event on it tells the GPU's time.
        self._lanes = [Lane(device, index) for index in range(4)]
        self._touches: WeakKeyDictionary[Tier, list[Touches]] = WeakKeyDictionary()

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
        for each in self._lanes:
            each.forget_ended()
        number = lane.issue(ticket)
        for (tier, blocks), written in (source, False), (target, True):
            if tier not in self._touches:
                self._touches[tier] = [Touches(each, tier.num_blocks) for each in self._lanes]
            for touches in self._touches[tier]:
                if touches.lane is lane:  # A lane keeps its own order.
                    touches.add(number, blocks)
                elif written or touches.lane.to_cache != lane.to_cache:  # Two reads need none.
                    earlier += touches.unfinished(blocks)
        return earlier

    def drain(self, tier: Tier) -> None:
        """Block until every transfer booked on a tier has ended."""
        with self.lock:
            by_lane = self._touches.get(tier, [])
            tickets = [ticket for each in by_lane for ticket in each.lane.unfinished(each.last)]
        for ticket in tickets:
            if end := ticket.wait_until_queued():
                end.synchronize()


_links: dict[Device, Link] = {}


def link_of(device: Device) -> Link:
    return _links.get(device) or _links.setdefault(device, Link(device))
