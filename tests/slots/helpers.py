import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from .. import helpers
from ..helpers import assert_same

MIB = 1 << 20
SLOT_BYTES = 1000
PATIENCE = 5  # Seconds. Only a failing test waits this long.

bypassing = pytest.mark.filterwarnings("ignore:all .* slots of a SlotCache are busy")

eventually = partial(helpers.eventually, patience=PATIENCE)


def content(key, nbytes=SLOT_BYTES, version=0):
    rng = np.random.default_rng([version, *repr(key).encode()])
    return np.resize(np.frombuffer(rng.bytes(1009), np.uint8), nbytes)


class Source:
    """A `load` that notes its calls, and can be made to stall or fail halfway through a key."""

    def __init__(self):
        self.calls, self.errors, self.gates, self.version = [], {}, {}, 0

    def __call__(self, key, out):
        data, half = content(key, out.size, self.version), out.size // 2
        out[:half] = data[:half]
        gate = self.gates.get(key)
        self.calls.append(key)
        if gate is not None:
            assert gate.wait(PATIENCE), f"something waited for the load of {key!r}"
        if key in self.errors:
            raise self.errors[key](f"cannot load {key!r}")
        out[half:] = data[half:]

    @contextmanager
    def stalled(self, *keys):
        gate = threading.Event()
        self.gates |= dict.fromkeys(keys, gate)
        try:
            yield
        finally:
            gate.set()


def prefetched(cache, keys=()):
    cache.prefetch(keys)
    eventually(lambda: not cache._num_prefetchers)


def snapshot(lease, stream):
    return [array.copy(stream=stream) for array in lease.arrays]


def assert_holds(arrays, keys, version=0):
    for array, key in zip(arrays, keys, strict=True):
        assert_same(array, content(key, array.size, version))


def use(cache, keys, stream, version=0):
    """Check the keys' bytes in stream order, leave their slots idle, and return those."""
    with cache.lease(keys, stream=stream) as lease:
        copies = snapshot(lease, stream)
    stream.synchronize()
    assert_holds(copies, keys, version)
    return lease.slots


def assert_all_usable(cache, stream):
    fresh = [("fresh", number) for number in range(cache.num_slots)]
    slots = use(cache, fresh, stream)
    assert len(set(slots) - {-1}) == len(fresh)


def resident(cache, keys):
    return "".join(key for key in keys if key in cache)


def counts(cache):
    stats = cache.stats
    return stats.hits, stats.misses, stats.bypasses
