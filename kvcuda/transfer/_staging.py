"""An endpoint's staging, in slots, shared so that stuck peers cannot take it all."""

from __future__ import annotations

from collections.abc import Hashable

from ..core._ndarray import ndarray

NUM_SLOTS = 32
WINDOW = 8  # The most that one peer holds in one direction.
FIRST_ONLY = 14  # The last so many go only to those that hold none.
SENDING_ONLY = 2  # Or two endpoints could grant each other all, and have none left to send from.


class Staging:
    def __init__(self, memory: ndarray) -> None:
        self.slot_bytes = len(memory) // NUM_SLOTS
        self.slots = list(memory.reshape(NUM_SLOTS, -1))
        self._free = list(range(NUM_SLOTS))
        self._held: dict[tuple[Hashable, bool], int] = {}
        self._holders: dict[int, tuple[Hashable, bool]] = {}

    @property
    def bytes_in_use(self) -> int:
        return len(self._holders) * self.slot_bytes

    def take(self, peer: Hashable, *, sending: bool) -> int | None:
        held = self._held.get(holder := (peer, sending), 0)
        kept = FIRST_ONLY if held else 0 if sending else SENDING_ONLY
        if held >= WINDOW or len(self._free) <= kept:
            return None
        slot = self._free.pop()
        self._held[holder], self._holders[slot] = held + 1, holder
        return slot

    def give_back(self, slot: int) -> None:
        holder = self._holders.pop(slot)
        self._free.append(slot)
        self._held[holder] -= 1
        if not self._held[holder]:
            del self._held[holder]

    def close(self) -> None:
        self.slots.clear()
        self._holders.clear()
