"""Filling blocks on the device from the host and the disk."""

from __future__ import annotations

import logging
from concurrent.futures import Future
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..blocks._ledger import Claim
from ..core._stream import Event
from ..stores._host import HostStore, NoRoom

if TYPE_CHECKING:
    from ..blocks._tenure import Tenure
    from ._groups import Group
    from ._tiers import Tiers

log = logging.getLogger("kvcuda.prefix")

T = TypeVar("T")


def pick(items: list[T], indices: list[int]) -> list[T]:
    """`indices` rise, and mostly without a gap. A slice then lets a long hit start sooner."""
    if indices[-1] - indices[0] < len(indices):
        return items[indices[0] : indices[-1] + 1]
    return [items[i] for i in indices]


class Copy(NamedTuple):
    """A queued transfer of `num_blocks` blocks, the first of which is the load's block `first`."""

    first: int
    num_blocks: int
    event: Event


class Load:
    """Fills one group's `blocks[i]` with `keys[i]`, after `after`, for as long as `tenure` lasts.

    Each block comes from the host if that has it. Only the leading blocks that arrive are of use.
    The two calls that read from the disk take the lock, and the others need it.
    """

    def __init__(
        self,
        tiers: Tiers,
        group: Group,
        keys: list[bytes],
        blocks: list[int],
        after: list[Event],
        tenure: Tenure,
    ) -> None:
        self._tiers, self.group, self._keys, self._blocks = tiers, group, keys, blocks
        self._after, self._tenure = list(dict.fromkeys(after)), tenure
        self._on_host, early = group.host.ledger.claim(), group.ledger.fenced
        self._from_host: list[int] = []  # What has yet to be queued, by index.
        self._from_disk: list[int] = []
        at = 0
        while at < len(keys):
            miss = self._on_host.match(keys, at, early=early)
            self._from_host += range(at, miss)
            at = len(keys) if group.is_chain else min(miss + 1, len(keys))
            self._from_disk += range(miss, at)
        self.on_disk = list(self._from_disk)
        self.copies: list[Copy] = []  # Those not yet seen to have ended.
        self._is_reading = False
        self.end = len(keys)  # The first block that will never arrive.
        if self._from_disk and not tiers.reader:
            self.end = self._from_disk[0]

    @property
    def num_queued(self) -> int:
        heads = (waiting[0] for waiting in (self._from_host, self._from_disk) if waiting)
        return min((self.end, *heads))

    def count_arrived(self) -> int:
        self.copies = [copy for copy in self.copies if not copy.event.done()]
        return min((self.num_queued, *(copy.first for copy in self.copies)))

    def queue_from_host(self, most: int) -> int:
        """Queue up to `most` of the blocks that the host has, and return how many."""
        count = min(most, len(self._from_host)) if self._is_wanted(self._from_host) else 0
        if count and (lost := self._copy(self.group.host, self._on_host, count, self._from_host)):
            if self._tiers.reader and not self._is_reading:  # The disk may have them too.
                self._from_disk = sorted([*lost, *self._from_host, *self._from_disk])
                self.on_disk = list(self._from_disk)
                self._from_host.clear()
            else:
                self.end = min(self.end, lost[0])
        return count

    def start_reading(self) -> None:
        """Run `read_from_disk` in the background, once."""
        if self._tiers.reader and self._from_disk and not self._is_reading:
            self._is_reading = True
            self._tiers.reader.start_load(self.read_from_disk).add_done_callback(_log_failure)

    def read_from_disk(self) -> None:
        """Block until the others are queued, or one proves absent or damaged."""

        def deliver(scratch: HostStore, batch: Claim) -> bool:
            if self._is_wanted(self._from_disk):
                lost = self._copy(scratch, batch, len(batch), self._from_disk)
                self.end = min((self.end, *lost))
            batch.release()
            return self._is_wanted(self._from_disk)

        try:
            if self._tiers.reader and self._is_wanted(self._from_disk):
                keys = pick(self._keys, self._from_disk)
                self._tiers.reader.read(self.group.index, keys, deliver)
        finally:
            with self._tiers.lock:
                if self._from_disk:
                    self.end = min(self.end, self._from_disk[0])

    def cancel(self) -> None:
        """Queue nothing more. The blocks are guarded against what has been queued."""
        self.end = 0
        self._on_host.release()

    def _is_wanted(self, waiting: list[int]) -> bool:
        is_open = not (self._tenure.ended or self._tiers.closed)
        return is_open and bool(waiting) and waiting[0] < self.end

    def _copy(self, store: HostStore, source: Claim, count: int, waiting: list[int]) -> list[int]:
        """Queue the first `count` of `waiting`. Returns them if there was no memory to do so."""
        indices, waiting[:count] = waiting[:count], []
        blocks, idle = pick(self._blocks, indices), self._tiers.idle_stream
        event = None
        try:
            event = store.load(source.split(0, count), blocks, idle, self._after)
            return []
        except NoRoom:
            return indices
        except BaseException:
            self.end = min(self.end, indices[0])
            raise
        finally:
            event = event or idle.record()  # After a failure, `idle` waits for what was queued.
            self.group.ledger.guard(blocks, event)
            self.copies.append(Copy(indices[0], count, event))


def _log_failure(reading: Future[None]) -> None:
    if error := reading.exception():
        log.warning("a hit on the disk was cut short: %s", repr(error))
