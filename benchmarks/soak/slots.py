"""Leases on one SlotCache, while its keys are prefetched, pinned and cleared and it is resized."""

import gc
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

import kvcuda as kv

from .worker import Scene, Setting, Worker

NUM_SLOTS = 16
NUM_KEYS = 96
BROKEN_KEY = NUM_KEYS


class LoadError(Exception):
    pass


class Slots(Scene):
    required = ("hits", "misses", "host hits", "prefetches", "abandoned", "failed loads")

    def __init__(self, setting: Setting) -> None:
        nbytes = setting.spec.block_bytes * setting.scale // 8 + 3
        noise = np.random.default_rng(0).integers(256, size=nbytes + NUM_KEYS, dtype=np.uint8)
        self._weights = np.lib.stride_tricks.sliding_window_view(noise, nbytes)
        self._cache = kv.SlotCache(
            NUM_SLOTS,
            nbytes,
            partial(_load, self._weights),
            device=setting.device,
            host_slots=2 * NUM_SLOTS,
            max_bypasses=4,
            load_threads=2,
        )

    def step(self, worker: Worker) -> None:
        keys = list({worker.between(0, worker.pick(7, NUM_KEYS - 1)) for _ in range(5)})
        others = self._prefetch, self._pin, self._resize, self._fail
        try:
            (self._lease if worker.chance(0.6) else worker.pick(*others))(worker, keys)
        except kv.CacheFullError:
            worker.counts["refused as full"] += 1
            worker.settle()
            gc.collect()  # Abandoned leases hold slots until then.

    def close(self) -> Counter[str]:
        stats = self._cache.stats
        self._cache.close()
        counts = Counter(hits=stats.hits, misses=stats.misses, bypasses=stats.bypasses)
        return counts + Counter({"host hits": stats.host_hits, "prefetches": stats.prefetches})

    def _lease(self, worker: Worker, keys: list[int]) -> None:
        lease = self._cache.lease(keys, stream=worker.stream)
        for key, array in zip(keys, lease.arrays, strict=True):
            worker.expect(f"the lease of key {key}", array, self._weights[key])
        if worker.chance(0.15):
            worker.abandon(lease)
        else:
            lease.release()

    def _prefetch(self, worker: Worker, keys: list[int]) -> None:
        self._cache.prefetch([*keys, BROKEN_KEY])
        if worker.chance(0.2):
            self._cache.clear()
            worker.counts["cancelled prefetches"] += 1

    def _pin(self, worker: Worker, keys: list[int]) -> None:
        self._cache.pin(keys[:2])
        try:
            self._lease(worker, keys)
        finally:
            self._cache.unpin(keys[:2])

    def _resize(self, worker: Worker, keys: list[int]) -> None:
        tier: Literal["device", "host"] = "host" if worker.chance(0.3) else "device"
        if removed := self._cache.shrink(len(keys), tier=tier):
            self._cache.grow(removed, tier=tier)
            worker.counts["resizes"] += 1

    def _fail(self, worker: Worker, keys: list[int]) -> None:
        with suppress(LoadError):
            self._cache.lease([*keys, BROKEN_KEY], stream=worker.stream)
            raise RuntimeError("a key whose load fails was leased")
        worker.counts["failed loads"] += 1


def _load(weights: NDArray[np.uint8], key: int, out: NDArray[np.uint8]) -> None:
    if key == BROKEN_KEY:
        out[::2] = 0
        raise LoadError
    out[:] = weights[key]
