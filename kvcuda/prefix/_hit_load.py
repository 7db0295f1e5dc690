"""Filling blocks on the device from the host and the stores below it."""

from __future__ import annotations

import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..blocks._manager import BlockRefs
from ..core._lock import in_one_step
from ..core._stream import Event
from ..core._threads import Task
from ..stores._host import HostBlocks, NoRoom

if TYPE_CHECKING:
    from ..blocks._ref_scope import RefScope
    from ._groups import LayerGroup
    from ._tiers import CacheTiers

log = logging.getLogger("kvcuda.prefix")

T = TypeVar("T")


def pick(items: list[T], indices: Sequence[int]) -> list[T]:
    """The items at ascending `indices`. With no gap it slices, so that a long hit starts sooner."""
    if indices and indices[-1] - indices[0] < len(indices):
        return items[indices[0] : indices[-1] + 1]
    return [items[i] for i in indices]


class QueuedCopy(NamedTuple):
    """A queued transfer of `num_blocks` blocks, the first of which is the load's block `first`."""

    first: int
    num_blocks: int
    event: Event


class HitLoad:
    """Fills one group's `blocks[i]` with the block at `positions[i]` of the chain `chain_keys`.

    The copies start after `after`, and are queued for as long as `scope` lasts. Each block comes
    from the host if that has it, and otherwise from a store. A block is of use only if all before
    it arrive too. Call `read` and `start_reading` without the lock, and all other methods with it.
    """

    def __init__(
        self,
        tiers: CacheTiers,
        group: LayerGroup,
        chain_keys: list[bytes],
        positions: Sequence[int],
        blocks: list[int],
        after: list[Event],
        scope: RefScope,
    ) -> None:
        keys = pick(chain_keys, positions)
        self._tiers, self.group, self._keys, self._blocks = tiers, group, keys, blocks
        self._after, self._scope = list(dict.fromkeys(after)), scope
        self._on_host, early = group.host.manager.new_refs(), group.manager.fenced
        # The indices of the blocks that have yet to be queued, from the host and from the stores.
        self._from_host: list[int] = []
        self._to_read: list[int] = []
        at = 0
        while at < len(keys):
            miss = self._on_host.match(keys, at, early=early)
            self._from_host += range(at, miss)
            at = len(keys) if group.is_chain else min(miss + 1, len(keys))
            self._to_read += range(miss, at)
        self._next_readers = deque(tiers.readers)  # The stores that may have the next block.
        self._read_from: dict[str, list[int]] = {reader.store.tier: [] for reader in tiers.readers}
        self._trusted = {  # How many of the leading blocks each store may be asked for.
            reader: bisect_left(positions, reader.count_trusted(chain_keys))
            for reader in tiers.readers
        }
        self.copies: list[QueuedCopy] = []  # Only those that are not known to have ended.
        self._is_reading = False
        self.end = len(keys)  # The first block that will never arrive.
        if self._to_read and not tiers.readers:
            self.end = self._to_read[0]

    @property
    def num_queued(self) -> int:
        """How many of the leading blocks have their copy to the GPU queued."""
        heads = (waiting[0] for waiting in (self._from_host, self._to_read) if waiting)
        return min((self.end, *heads))

    @property
    def needs_stores(self) -> bool:
        return bool(self._next_readers and self._to_read)

    def count_arrived(self) -> int:
        self.copies = [copy for copy in self.copies if not copy.event.done()]
        return min((self.num_queued, *(copy.first for copy in self.copies)))

    def count_read(self, end: int) -> dict[str, int]:
        """How many of the first `end` blocks came from each store, by its tier."""
        return {tier: bisect_left(indices, end) for tier, indices in self._read_from.items()}

    def queue_from_host(self, most: int) -> int:
        """Queue up to `most` of the blocks that the host has, and return how many."""
        count = min(most, len(self._from_host)) if self._is_wanted(self._from_host) else 0
        if count and (lost := self._copy(self.group.host, self._on_host, count, self._from_host)):
            if self._next_readers and not self._is_reading:  # A store may have them too.
                self._to_read = sorted([*lost, *self._from_host, *self._to_read])
                self._from_host.clear()
            else:
                self.end = min(self.end, lost[0])
        return count

    def start_reading(self) -> None:
        """Like `read`, but in the background. Only the first call starts anything."""
        if self.needs_stores and not self._is_reading:
            start = partial(self._next_readers[0].loaders.start, Task(self._read_in_background))
            in_one_step(partial(setattr, self, "_is_reading", True), start)

    def read(self) -> None:
        """Block until the stores' blocks are queued, or one is absent or damaged in every store."""
        while self._next_readers:
            self._read_next_store()

    def _read_in_background(self) -> None:
        """Read each store on its own threads, so that a slow store delays no hit in another."""
        try:
            self._read_next_store()
        except Exception as error:  # Nobody reads the task's result.
            log.warning("a hit was cut short: %s", repr(error))
        if self._next_readers:
            self._next_readers[0].loaders.start(Task(self._read_in_background))

    def _read_next_store(self) -> None:
        """Read the next blocks from the next store, up to one that it lacks."""
        reader, num_wanted = self._next_readers.popleft(), len(self._to_read)

        def deliver(scratch: HostBlocks, batch: BlockRefs) -> bool:
            if self._is_wanted(self._to_read):
                self._read_from[reader.store.tier] += self._to_read[: len(batch)]
                lost = self._copy(scratch, batch, len(batch), self._to_read)
                self.end = min((self.end, *lost))
            batch.release()
            return self._is_wanted(self._to_read)

        try:
            indices = self._to_read[: bisect_left(self._to_read, self._trusted[reader])]
            if self._is_wanted(indices):
                reader.read(self.group.index, pick(self._keys, indices), deliver)
        finally:
            with self._tiers.lock:
                if not self._is_wanted(self._to_read):
                    self._next_readers.clear()
                elif len(self._to_read) < num_wanted:
                    # A store that lacked an earlier block may still have the next one.
                    self._next_readers = deque(r for r in self._tiers.readers if r is not reader)
                if self._to_read and not self._next_readers:
                    self.end = min(self.end, self._to_read[0])

    def cancel(self) -> None:
        """Queue nothing more. The blocks are not reused before the queued copies have ended."""
        self.end = 0
        self._on_host.release()

    def _is_wanted(self, waiting: list[int]) -> bool:
        """Whether the first block of `waiting` could still be part of the hit."""
        is_open = not (self._scope.ended or self._tiers.closed)
        return is_open and bool(waiting) and waiting[0] < self.end

    def _copy(
        self, host: HostBlocks, source: BlockRefs, count: int, waiting: list[int]
    ) -> list[int]:
        """Queue the first `count` blocks of `waiting`. Returns their indices if memory ran out."""
        self._tiers.lock.begin_change()
        indices, waiting[:count] = waiting[:count], []
        blocks, idle = pick(self._blocks, indices), self._tiers.idle_stream
        event = None
        try:
            event = host.load(source.split(0, count), blocks, idle, self._after)
            return []
        except NoRoom:
            return indices
        except BaseException:
            self.end = min(self.end, indices[0])
            raise
        finally:
            event = event or idle.record()  # After a failure, `idle` waits for what was queued.
            self.group.manager.guard(blocks, event)
            self.copies.append(QueuedCopy(indices[0], count, event))
