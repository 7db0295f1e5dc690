"""An endpoint's staging buffers, shared so that stuck peers cannot take them all."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from ..core._ndarray import ndarray
from ..offload._parcel import ParcelBuffer

NUM_BUFFERS = 32
# The most buffers that one holder has. More would be a little faster on the fastest links, but a
# single frozen peer could then leave each of the other peers only one buffer.
MAX_HELD = 8
# The last free buffers go only to peers that hold none, so that slow peers cannot starve the rest.
RESERVED_FOR_NEW = 15
# Without these, two endpoints could grant each other every buffer, and have none to send from.
RESERVED_FOR_SENDS = 2


class StagingHolder(NamedTuple):
    """One direction of one peer: what the limit on buffers is counted for."""

    peer: Hashable
    is_sending: bool


# Holds the buffers that are granted before a sender asks. They count against no peer, since a
# session that is not ready would otherwise hold up the peer's others.
AHEAD = StagingHolder(None, False)


def as_mask(buffer_ids: Iterable[int]) -> int:
    return sum(1 << buffer_id for buffer_id in buffer_ids)


def from_mask(mask: int) -> list[int]:
    return [buffer_id for buffer_id in range(mask.bit_length()) if mask >> buffer_id & 1]


class Staging:
    """Lends equal buffers of `memory`, each of which holds one parcel."""

    def __init__(self, memory: ndarray) -> None:
        self.buffer_bytes = len(memory) // NUM_BUFFERS
        self.buffers = list(map(ParcelBuffer, memory.reshape(NUM_BUFFERS, -1)))
        self.is_exposed = False  # Whether a buffer was taken back from a peer that may yet write.
        self._free = list(range(NUM_BUFFERS))
        self._held: dict[StagingHolder, int] = {}
        self._holders: dict[int, StagingHolder] = {}
        self._waiting: dict[StagingHolder, OrderedDict[Callable[[], None], None]] = {}

    @property
    def bytes_in_use(self) -> int:
        return len(self._holders) * self.buffer_bytes

    def _has_room(self, holder: StagingHolder) -> bool:
        held = self._held.get(holder, 0)
        if held or holder is AHEAD:
            reserved = RESERVED_FOR_NEW
        else:
            reserved = 0 if holder.is_sending else RESERVED_FOR_SENDS
        return held < MAX_HELD and len(self._free) > reserved

    def take(self, holder: StagingHolder, most: int) -> list[int]:
        taken: list[int] = []
        while len(taken) < most and self._has_room(holder):
            taken.append(buffer_id := self._free.pop())
            self._held[holder], self._holders[buffer_id] = self._held.get(holder, 0) + 1, holder
        return taken

    def wait(self, holder: StagingHolder, wake: Callable[[], None]) -> None:
        """Queue a session for the holder's next buffer. Thousands may wait, too many to poll."""
        self._waiting.setdefault(holder, OrderedDict())[wake] = None

    def stop_waiting(self, holder: StagingHolder, wake: Callable[[], None]) -> None:
        if line := self._waiting.get(holder):
            line.pop(wake, None)
            if not line:
                del self._waiting[holder]

    def wake_waiting(self) -> None:
        """Wake the first waiting session of each holder that could take a buffer."""
        for holder in list(filter(self._has_room, self._waiting)):
            self.stop_waiting(holder, wake := next(iter(self._waiting[holder])))
            wake()

    def give_back(self, buffer_id: int) -> None:
        holder = self._holders.pop(buffer_id)
        self._free.append(buffer_id)
        self._held[holder] -= 1
        if not self._held[holder]:
            del self._held[holder]

    def close(self) -> None:
        self.buffers.clear()
        self._holders.clear()
        self._waiting.clear()
