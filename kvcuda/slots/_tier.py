"""Slots in one kind of memory, which is taken and given back a slab at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..blocks._manager import MAX_BLOCKS as MAX_SLOTS
from ..core._device import Device, memory_pool_of
from ..core._lock import Lock
from ..core._memory import PAGE_BYTES, Pages, Pinning
from ..core._pinned import pin_fresh, require_host_room
from ._storage import SlotStorage

ALIGNMENT = 256
# Smaller slabs let `shrink` return more exactly what it was asked for, but take longer to make.
NUM_SLABS, SLAB_BYTES = 256, 16 << 20
WASTE = 1 / 32  # The share of a slab that may be left over after its last slot.


@dataclass(eq=False)
class SlotSlab:
    """One allocation. `active` has the slots that belong to the tier. With none, it is freed."""

    slots: range
    nbytes: int
    active: set[int]


class SlotTier(SlotStorage):
    """Slots on the device or in pinned memory. The cache's lock guards the tier."""

    def __init__(self, device: Device, slot_bytes: int, lock: Lock, on_host: bool) -> None:
        super().__init__(memory_pool_of(device), slot_bytes, on_host)
        self.size = 0
        self._device, self._lock = device, lock
        self._stride_bytes = slot_bytes + -slot_bytes % ALIGNMENT
        self._slabs: list[SlotSlab] = []

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs if slab.active)

    def grow(self, count: int) -> None:
        """Add `count` slots, or raise and add none."""
        if self.size + count > MAX_SLOTS:
            raise ValueError(f"a tier has at most {MAX_SLOTS:,} slots, not {self.size + count:,}")
        slabs = [slab for slab in self._slabs if 0 < len(slab.active) < len(slab.slots)]
        wanted = count - sum(len(slab.slots) - len(slab.active) for slab in slabs)
        filled = self._get_memory(wanted) if wanted > 0 else []
        self._lock.begin_change()
        for slab, memory in filled:
            self.assign(slab.slots, self._stride_bytes, memory)
            if not self._slabs or slab.slots.start >= self._slabs[-1].slots.stop:
                self._slabs.append(slab)
            slabs.append(slab)
        added: list[int] = []
        for slab in slabs:
            spare = [slot for slot in slab.slots if slot not in slab.active][: count - len(added)]
            slab.active.update(spare)
            added += spare
        self.manager.add(added)
        self.size += count
        self._lock.end_change()

    def shrink(self, count: int) -> int:
        """Remove up to `count` idle slots, a slab at a time, and return how many."""
        recency = {slot: order for order, slot in enumerate(self.manager.retirable())}

        def shrink_order(slab: SlotSlab) -> tuple[bool, bool, float]:
            """Slabs with no busy slot go first, then part-empty ones, then the least recently used.

            Only an empty slab gives memory back, and a part-empty one is the nearest to that.
            """
            newest = max(recency.get(slot, math.inf) for slot in slab.active)
            return newest == math.inf, len(slab.active) == len(slab.slots), newest

        slabs = sorted((slab for slab in self._slabs if slab.active), key=shrink_order)
        removed: list[int] = []
        self._lock.begin_change()
        for slab in slabs:
            idle = sorted(recency.keys() & slab.active, key=recency.__getitem__)
            del idle[count - len(removed) :]
            slab.active.difference_update(idle)
            removed += idle
        self.manager.retire(removed)
        self.size -= len(removed)
        for slab in slabs:
            if not slab.active:
                self.assign(slab.slots, 0, None)
        return len(removed)

    def _get_memory(self, count: int) -> list[tuple[SlotSlab, Pinning | Pages]]:
        """Emptied slabs, and then new ones, with memory for `count` slots. Changes no state."""
        if self.on_host:
            require_host_room(count * self._stride_bytes, f"{count:,} slots")
        else:
            memory_pool_of(self._device).require_room(count * self._stride_bytes)
        emptied = (slab for slab in self._slabs if not slab.active)
        usual_bytes, slabs = self._slab_bytes(count), []
        end = self._slabs[-1].slots.stop if self._slabs else 0
        while count > 0:
            if (slab := next(emptied, None)) is None:
                nbytes = min(usual_bytes, _whole_pages(count * self._stride_bytes))
                slab = SlotSlab(
                    range(end, end := end + nbytes // self._stride_bytes), nbytes, set()
                )
            slabs.append(slab)
            count -= len(slab.slots)
        return list(zip(slabs, self._allocate([slab.nbytes for slab in slabs]), strict=True))

    def _slab_bytes(self, count: int) -> int:
        stride = self._stride_bytes
        nbytes = _whole_pages(max(stride, min(count * stride // NUM_SLABS, SLAB_BYTES)))
        while nbytes % stride > nbytes * WASTE:
            nbytes += PAGE_BYTES
        return nbytes

    def _allocate(self, sizes: list[int]) -> Sequence[Pinning | Pages]:
        if self.on_host:
            return pin_fresh(self._device, sizes)
        return [Pages(memory_pool_of(self._device), nbytes) for nbytes in sizes]


def _whole_pages(nbytes: int) -> int:
    return nbytes + -nbytes % PAGE_BYTES
