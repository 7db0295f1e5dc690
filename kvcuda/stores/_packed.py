"""A host tier of packed blocks that keeps no memory but its bodies, whatever the data.

Bodies are pinned once and fill the budget. So a spill is moved onto a *shelf*: the body of a block
that is taken for the purpose, and given back when its last spill has gone. Shelves that are under
half full are merged. The number of blocks that the tier holds thus follows how well they pack.
A retrieve gets a passing copy of the spill.

Queued work and views own the loose spills that they use, so one may be dropped under them. A view
does not own a place on a shelf, so nothing moves on a shelf while one of its blocks is held.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..blocks._ledger import Claim, Ledger
from ..core._stream import Event, Stream
from ..metrics._recorder import Recorder
from ..offload._host_cache import HostCache
from ..paged._base import BlockCache
from ._disk import Pieces
from ._host import HostStore


class Shelf:
    """The spills of some slots, end to end but for the gaps that removed ones leave."""

    def __init__(self, claim: Claim, body: NDArray[np.uint8]) -> None:
        self.claim, self._body, self.free = claim, body, body
        self.spills: dict[int, NDArray[np.uint8]] = {}  # In the order of their places.
        self._live_bytes = 0

    @property
    def is_sparse(self) -> bool:
        return 2 * self._live_bytes < len(self._body)

    def put(self, slot: int, spill: NDArray[np.uint8]) -> None:
        self.spills[slot], self.free = self.free[: len(spill)], self.free[len(spill) :]
        self.spills[slot][:] = spill
        self._live_bytes += len(spill)

    def remove(self, slot: int) -> None:
        self._live_bytes -= len(self.spills.pop(slot))

    def close_gaps(self) -> None:
        if self._live_bytes + len(self.free) < len(self._body):
            spills, self.spills, self.free, self._live_bytes = self.spills, {}, self._body, 0
            for slot, spill in spills.items():
                self.put(slot, spill)


class Arrival(NamedTuple):
    """Blocks that are filled once `event` has completed. `claim` keeps them until then."""

    slots: list[int]
    claim: Claim
    event: Event | None


class PackedStore(HostStore):
    def __init__(
        self, cache: BlockCache, memory: HostCache, ledger: Ledger, recorder: Recorder | None
    ) -> None:
        super().__init__(cache, memory, ledger, True, recorder)
        self._evicted = ledger.unnamed = []  # Another group that shares the memory may evict too.
        self._arriving: deque[Arrival] = deque()
        self._loose: dict[int, None] = {}  # Filled blocks whose spills await a shelf, in order.
        self._shelved: dict[int, Shelf] = {}
        self._sparse: dict[Shelf, None] = {}
        self._filling: Shelf | None = None  # Where the next spill goes, if it fits.

    def take(self, count: int) -> Claim:
        claim = self.ledger.claim()
        self._forget_evicted()
        # Evicting spills may free a shelf, and so another block.
        while more := min(count - len(claim), self.ledger.num_idle()):
            claim.take(more)
            self._forget(claim.slots(len(claim) - more))
            self._forget_evicted()
        return claim

    def pieces(self, slot: int) -> Pieces:
        pieces = super().pieces(slot)
        return [pieces[0], self._shelved[slot].spills[slot]] if slot in self._shelved else pieces

    def adopt(
        self, claim: Claim, count: int, keys: list[bytes], start: int, tags: array[int]
    ) -> None:
        self._drop_spills(claim.slots(count))
        slots = claim.slots(0, count)
        self._arriving.appendleft(Arrival(slots, self.ledger.claim(slots), None))
        super().adopt(claim, count, keys, start, tags)

    def save(
        self, blocks: list[int], target: Claim, stream: Stream, after: Sequence[Event]
    ) -> Event:
        slots = target.slots()
        kept = self.ledger.claim(slots)
        try:
            event = super().save(blocks, target, stream, after)
        except BaseException:
            self._drop_spills(slots)
            kept.release()
            raise
        self._arriving.append(Arrival(slots, kept, event))
        return event

    def load(
        self, source: Claim, blocks: list[int], stream: Stream, after: Sequence[Event]
    ) -> Event:
        shelved = [slot for slot in source.slots() if slot in self._shelved]
        try:
            try:
                for slot in shelved:
                    body, spill = self.pieces(slot)
                    self._memory._room(slot, len(body) + len(spill))[1][:] = spill
            except MemoryError as error:
                source.release()
                raise self._no_room(error) from error
            return super().load(source, blocks, stream, after)
        finally:
            self._drop_spills(shelved)

    def settle(self) -> None:
        arrived = []
        while self._arriving and ((event := self._arriving[0].event) is None or event.done()):
            slots, claim, _ = self._arriving.popleft()
            self._loose |= {slot: None for slot in slots if len(self.pieces(slot)) > 1}
            arrived.append(claim)
        self._shelve()  # Older blocks make room first, since the new ones are still claimed.
        for claim in arrived:
            claim.release()
        self._shelve()
        if self._loose and self._pins:  # The budget comes before running sequences' copies.
            self.unpin_all()
            self._shelve()

    def close(self) -> None:
        self._filling = None  # Shelves are views, which would keep the bodies' memory.
        self._sparse.clear()
        self._shelved.clear()
        super().close()

    def _forget_evicted(self) -> None:
        """Blocks that are still held, as after a reset, keep their spills until they are taken."""
        self.ledger.reap()
        evicted = [slot for slot in self._evicted if not self.ledger.is_in_use(slot)]
        self._evicted.clear()
        if evicted:
            self._forget(evicted)
            self.ledger.reap()

    def _shelve(self) -> None:
        """What finds no shelf, since every block is in use, stays loose until the next call."""
        self._forget_evicted()
        for slot in list(self._loose):
            if slot not in self._loose:  # It was evicted for a shelf.
                continue
            spill = self.pieces(slot)[1]
            if self._filling is None or len(self._filling.free) < len(spill):
                self._filling = self._roomy_shelf()
            if (shelf := self._filling) is None:
                break
            if slot in self._loose:
                self._put(shelf, slot, spill)
            else:
                self._review(shelf)
                self.ledger.reap()
        if len(self._sparse) > 1:
            self._merge_sparse()

    def _roomy_shelf(self) -> Shelf | None:
        """One that is at least half free, which is more than any spill takes."""
        if shelf := next(self._movable(), None):
            shelf.close_gaps()
            return shelf
        claim = self.take(1)
        return Shelf(claim, self.pieces(claim.slots()[0])[0]) if claim else None

    def _merge_sparse(self) -> None:
        """Any two fit on one, so this needs no block."""
        target = None
        for shelf in self._movable():
            if target is None or not target.is_sparse:
                target = shelf
                continue
            target.close_gaps()
            for slot, spill in list(shelf.spills.items()):
                self._put(target, slot, spill)
            self._filling = self._filling or target
        self.ledger.reap()

    def _movable(self) -> Iterator[Shelf]:
        """The sparse shelves of which the disk's writer can have no view."""
        for shelf in list(self._sparse):
            if not any(map(self.ledger.holders, shelf.spills)):
                yield shelf

    def _put(self, shelf: Shelf, slot: int, spill: NDArray[np.uint8]) -> None:
        shelf.put(slot, spill)
        self._forget([slot])
        self._shelved[slot] = shelf
        self._review(shelf)

    def _review(self, shelf: Shelf) -> None:
        """After its spills have changed."""
        if shelf.spills and shelf.is_sparse:
            self._sparse[shelf] = None
        else:
            self._sparse.pop(shelf, None)
        if not shelf.spills:
            shelf.claim.release()
            if shelf is self._filling:
                self._filling = None

    def _forget(self, slots: list[int]) -> None:
        self._drop_spills(slot for slot in slots if slot in self._loose)
        for slot in slots:
            self._loose.pop(slot, None)
            if shelf := self._shelved.pop(slot, None):
                shelf.remove(slot)
                self._review(shelf)

    def _drop_spills(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._memory._drop_spill(slot)
