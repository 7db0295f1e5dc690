"""Getting a key's bytes into a slot on the device, by way of pinned memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..blocks._manager import BlockRefs
from ..core._device import Device
from ..core._lock import Lock
from ..core._stream import Stream
from ..metrics._trace import span
from ._tier import SlotTier

LoadFunction = Callable[[Any, NDArray[np.uint8]], object]


class HeldSlot(NamedTuple):
    """One slot, and the reference to it."""

    tier: SlotTier
    refs: BlockRefs

    @property
    def slot(self) -> int:
        return self.refs.ids()[0]


@cache
def _copy_stream(device: Device) -> tuple[Stream, threading.Lock]:
    """The stream for the copies of all a device's caches, and the lock that prefetches take.

    Copies run in order whatever their priority. So a prefetch holds the lock until its copy has
    ended, and a miss has at most one prefetch ahead of it. The stream waits for no other.
    """
    return device.stream("high"), threading.Lock()


class Loader:
    """The host side of a SlotCache: its host tier, and staging for when that has no idle slot."""

    def __init__(
        self,
        device: Device,
        slot_bytes: int,
        load: LoadFunction,
        lock: Lock,
        num_staging: int,
    ) -> None:
        self.lock = lock
        self.stream, self.prefetch_lock = _copy_stream(device)
        self.host, self.staging = (
            SlotTier(device, slot_bytes, lock, on_host=True) for _ in range(2)
        )
        self.host_hits = 0
        self._load, self._num_staging = load, num_staging
        self._num_clears = 0

    def find(self, key: Hashable) -> HeldSlot | None:
        """The key's slot in the host tier. Needs the lock."""
        if key not in self.host.manager:
            return None
        refs = self.host.manager.new_refs()
        refs.match([key])
        refs.count_hits()
        self.host_hits += 1
        return HeldSlot(self.host, refs)

    def clear(self) -> None:
        """Forget the host tier's keys, and the keys being read into it. Needs the lock."""
        self._num_clears += 1
        self.host.manager.clear()

    def read(self, key: Hashable) -> HeldSlot:
        """Call the user's `load` on a pinned slot."""
        held, num_clears = self._take(), self._num_clears
        try:
            with span("slots.load"):
                self._load(key, held.tier.numpy(held.slot))
        except BaseException:
            held.refs.release()  # Or the traceback would keep the slot busy.
            raise
        with self.lock:
            if held.tier is self.host and num_clears == self._num_clears:
                held.refs.ready = True  # There is nothing left to wait for.
                held.refs.set_keys([key])
        return held

    def _take(self) -> HeldSlot:
        """A host slot or a staging buffer. With `num_staging` busy, it waits for a copy if any."""
        while True:
            with self.lock:
                for tier in self.host, self.staging:
                    tier.manager.collect_released()
                    if tier.manager.num_available():
                        refs = tier.manager.new_refs()
                        refs.take(1)
                        return HeldSlot(tier, refs)
                copy = self.staging.manager.oldest_event()
                if copy is None or self.staging.size < self._num_staging:
                    self.staging.grow(1)
                    continue
            copy.synchronize()
