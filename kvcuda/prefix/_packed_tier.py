"""A host tier of packed blocks that keeps no memory but its bodies, whatever the data.

Bodies are pinned once and fill the budget. So a spill is moved onto a *shelf*: the body of a block
that is taken for the purpose, and given back when its last spill has gone. The number of blocks
that the tier holds thus follows how well they pack. A retrieve gets a passing copy of the spill.

Queued work and views own the spills that they use, so one may be dropped under them.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core._stream import Event, Stream
from ..metrics._recorder import Recorder
from ..paged._cache import PagedCache
from ..slots._ledger import Claim
from ._disk import Pieces
from ._host_blocks import HostBlocks


class Shelf:
    """It holds its block for as long as anything refers to it."""

    def __init__(self, claim: Claim, body: NDArray[np.uint8]) -> None:
        self._claim, self.free = claim, body

    def put(self, spill: NDArray[np.uint8]) -> NDArray[np.uint8]:
        place, self.free = self.free[: len(spill)], self.free[len(spill) :]
        place[:] = spill
        return place


class Arrival(NamedTuple):
    """Blocks that are filled once `event` has completed. `claim` has them and their ancestors."""

    slots: list[int]
    claim: Claim
    event: Event | None


class PackedTier(HostBlocks):
    def __init__(
        self, cache: PagedCache, num_blocks: int, policy: str, recorder: Recorder | None
    ) -> None:
        super().__init__(cache, num_blocks, policy, recorder, packed=True)
        self._arriving: deque[Arrival] = deque()
        self._loose: dict[int, None] = {}  # Filled blocks whose spills await a shelf, in order.
        self._shelved: dict[int, tuple[Shelf, NDArray[np.uint8]]] = {}
        self._last_shelf: Callable[[], Shelf | None] = lambda: None

    def take(self, count: int) -> Claim:
        claim = self.ledger.claim()
        # Evicting spills may free a shelf, and so another block.
        while more := min(count - len(claim), self.ledger.available):
            claim.take(more)
            self._forget(claim.slots(len(claim) - more))
            self.ledger.reap()
        return claim

    def pieces(self, slot: int) -> Pieces:
        pieces = super().pieces(slot)
        return [pieces[0], self._shelved[slot][1]] if slot in self._shelved else pieces

    def adopt(self, claim: Claim, count: int, keys: list[bytes], start: int) -> None:
        self._drop_spills(claim.slots(count))
        slots = claim.slots(0, count)
        self._arriving.appendleft(Arrival(slots, self._keep(slots, keys, start), None))
        super().adopt(claim, count, keys, start)

    def offload(
        self, source: Claim, target: Claim, stream: Stream, keys: list[bytes] | None, start: int
    ) -> Event:
        slots = target.slots()
        kept = self._keep(slots, keys, start)
        try:
            event = super().offload(source, target, stream, keys, start)
        except BaseException:
            self._drop_spills(slots)
            kept.release()
            raise
        self._arriving.append(Arrival(slots, kept, event))
        return event

    def retrieve(
        self, source: Claim, target: Claim, stream: Stream, keys: list[bytes], start: int
    ) -> Event:
        shelved = [slot for slot in source.slots() if slot in self._shelved]
        try:
            with self._reserving():
                for slot in shelved:
                    body, spill = self.pieces(slot)
                    self._host._room(slot, len(body) + len(spill))[1][:] = spill
            return super().retrieve(source, target, stream, keys, start)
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

    def _keep(self, slots: list[int], keys: list[bytes] | None, start: int) -> Claim:
        claim = self.ledger.claim(slots)
        if keys and start and keys[start - 1] in self.ledger:
            claim.anchor(keys[start - 1])
        return claim

    def _shelve(self) -> None:
        """What finds no shelf, since every block is in use, stays loose until the next call."""
        self.ledger.reap()
        for slot in list(self._loose):
            if slot not in self._loose:  # It was evicted for a shelf.
                continue
            spill, shelf = self.pieces(slot)[1], self._last_shelf()
            if shelf is None or len(shelf.free) < len(spill):
                if not (claim := self.take(1)):
                    return
                shelf = Shelf(claim, self.pieces(claim.slots()[0])[0])
                self._last_shelf = weakref.ref(shelf)
            if slot in self._loose:
                self._forget([slot])
                self._shelved[slot] = shelf, shelf.put(spill)

    def _forget(self, slots: list[int]) -> None:
        self._drop_spills(slot for slot in slots if slot in self._loose)
        for slot in slots:
            self._loose.pop(slot, None)
            self._shelved.pop(slot, None)

    def _drop_spills(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._host._drop_spill(slot)
