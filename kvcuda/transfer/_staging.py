"""An endpoint's staging, in slots, shared so that stuck peers cannot take it all."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable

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
        self._waiting: dict[Hashable, OrderedDict[Callable[[], None], None]] = {}

    @property
    def bytes_in_use(self) -> int:
        return len(self._holders) * self.slot_bytes

    def _has_room(self, peer: Hashable, sending: bool) -> bool:
        held = self._held.get((peer, sending), 0)
        kept = FIRST_ONLY if held else 0 if sending else SENDING_ONLY
        return held < WINDOW and len(self._free) > kept

    def take(self, peer: Hashable, *, sending: bool) -> int | None:
        if not self._has_room(peer, sending):
            return None
        slot, holder = self._free.pop(), (peer, sending)
        self._held[holder], self._holders[slot] = self._held.get(holder, 0) + 1, holder
        return slot

    def wait(self, peer: Hashable, wake: Callable[[], None]) -> None:
        """Join the line of receives from a peer. There may be thousands, too many to poll."""
        self._waiting.setdefault(peer, OrderedDict())[wake] = None

    def stop_waiting(self, peer: Hashable, wake: Callable[[], None]) -> None:
        if line := self._waiting.get(peer):
            line.pop(wake, None)
            if not line:
                del self._waiting[peer]

    def wake_waiting(self) -> bool:
        """Wake the first in each line that has room, and return whether there was one."""
        peers = [peer for peer in self._waiting if self._has_room(peer, sending=False)]
        for peer in peers:
            self.stop_waiting(peer, wake := next(iter(self._waiting[peer])))
            wake()
        return bool(peers)

    def give_back(self, slot: int, *, doubtful: bool = False) -> None:
        """A slot is `doubtful` without proof that its writer has stopped. It is taken last."""
        holder = self._holders.pop(slot)
        self._free.insert(0 if doubtful else NUM_SLOTS, slot)
        self._held[holder] -= 1
        if not self._held[holder]:
            del self._held[holder]

    def close(self) -> None:
        self.slots.clear()
        self._holders.clear()
        self._waiting.clear()
