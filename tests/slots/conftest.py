import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcuda as kv

from .helpers import (
    SLOT_BYTES,
    Source,
)


@pytest.fixture
def source():
    return Source()


@pytest.fixture
def make(dev, source):
    dev.synchronize()  # It frees what earlier tests dropped, which must not happen under a hold.
    caches = []

    def make(num_slots, slot_bytes=SLOT_BYTES, load=source, **options):
        caches.append(kv.SlotCache(num_slots, slot_bytes, load, device=dev, **options))
        return caches[-1]

    yield make
    for cache in caches:
        cache.close()


@pytest.fixture
def spawn(make):
    """Runs a call on another thread, which ends before the caches close."""
    with ThreadPoolExecutor(8) as threads:
        yield threads.submit


@pytest.fixture
def taken(dev):
    """Device and pinned bytes, counted from now. Nothing is collected meanwhile."""
    gc.collect()
    dev.synchronize()
    dev.synchronize()  # For what the first one let go.
    pool = dev._pool
    paged, pinned = pool.paged_bytes, pool.pinned_bytes
    gc.disable()
    yield lambda: (pool.paged_bytes - paged, pool.pinned_bytes - pinned)
    gc.enable()
