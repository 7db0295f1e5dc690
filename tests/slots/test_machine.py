import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import kvcuda as kv
from kvcuda.testing import hold

from .helpers import (
    Source,
    assert_all_usable,
    assert_holds,
    bypassing,
    content,
    prefetched,
    snapshot,
)

pytestmark = bypassing

BAD = 7  # Its load always raises, with half of its bytes written.


class SlotMachine(RuleBasedStateMachine):
    """Leases are read by copies on their streams, which may be held until long after the release.

    Each `clear` changes what `load` writes, so a key that wrongly survives one shows too.
    """

    keys = st.lists(st.integers(0, BAD), min_size=1, max_size=3)
    stream = st.integers(0, 2)
    tier = st.sampled_from(["device", "host"])

    def __init__(self, dev, streams):
        super().__init__()
        self.dev, self.streams, self.holds = dev, streams, {}
        self.source, self.leases, self.reads = Source(), [], []
        self.pins, self.versions = set(), {}  # Of the keys that were pinned at the last clear.
        self.source.errors[BAD] = OSError

    @initialize(slots=st.integers(1, 3), host=st.integers(0, 3), threads=st.integers(1, 4))
    def create(self, slots, host, threads):
        options = {"host_slots": host, "load_threads": threads, "max_bypasses": 4}
        self.cache = kv.SlotCache(slots, 1000, self.source, device=self.dev, **options)
        self.sizes = {"device": slots, "host": host}

    @rule(keys=keys, stream=stream, stall=st.booleans(), keep=st.booleans())
    def lease(self, keys, stream, stall, keep):
        if stall and stream not in self.holds:
            self.holds[stream] = ExitStack()
            self.holds[stream].enter_context(hold(self.streams[stream]))
        try:
            lease = self.cache.lease(keys, stream=self.streams[stream])
        except kv.CacheFullError:
            return
        except OSError:
            assert BAD in keys
            return
        assert BAD not in keys
        assert all(
            slot >= 0 for key, slot in zip(keys, lease.slots, strict=True) if key in self.pins
        )
        self.leases.append((lease, stream, keys, [self.versions_of(key) for key in keys]))
        self.read(self.leases[-1])
        if not keep:
            self.leases.pop()[0].release()

    def versions_of(self, key):
        """A key that was pinned at a clear keeps its bytes, but only while it has its slot."""
        return {self.source.version, *self.versions.get(key, ())}

    def read(self, entry):
        lease, stream, keys, versions = entry
        copies = snapshot(lease, self.streams[stream])
        self.reads += zip(copies, keys, versions, strict=True)

    @rule(index=st.integers(0, 9), releases=st.integers(0, 2))
    def end(self, index, releases):
        if not self.leases:  # Not a precondition: what hypothesis draws must not rest on timing.
            return
        entry = self.leases.pop(index % len(self.leases))
        self.read(entry)
        for _ in range(releases):  # With none, it is abandoned.
            entry[0].release()

    @rule(stream=stream)
    def catch_up(self, stream):
        self.holds.pop(stream, ExitStack()).close()
        self.streams[stream].synchronize()

    @rule(keys=keys, wait=st.booleans())
    def prefetch(self, keys, wait):
        self.cache.prefetch(keys)
        if wait:
            prefetched(self.cache)

    @rule(keys=keys, pin=st.booleans())
    def pin_or_unpin(self, keys, pin):
        if pin:
            with suppress(kv.CacheFullError, OSError):
                self.cache.pin(keys)
                self.pins.update(keys)
        else:
            self.cache.unpin(keys)
            self.pins.difference_update(keys)

    @rule(tier=tier, change=st.integers(-4, 2))
    def resize(self, tier, change):
        if change < 0:
            removed = self.cache.shrink(-change, tier=tier)
            assert 0 <= removed <= -change
            self.sizes[tier] -= removed
        else:
            self.cache.grow(change, tier=tier)
            self.sizes[tier] += change

    @rule()
    def clear(self):
        self.versions = {key: self.versions_of(key) for key in self.pins}
        self.source.version += 1
        self.cache.clear()
        assert {key for key in range(BAD + 1) if key in self.cache} == self.pins

    @invariant()
    def sizes_and_pins_hold(self):
        assert self.sizes == {"device": self.cache.num_slots, "host": self.cache.host_slots}
        assert all(key in self.cache for key in self.pins)

    def teardown(self):
        for stack in self.holds.values():
            stack.close()
        if not hasattr(self, "cache"):
            return
        with self.cache:
            while self.leases:
                self.end(0, 1)
            for copy, key, versions in self.reads:
                right = [content(key, version=version).tobytes() for version in versions]
                assert copy.numpy().tobytes() in right
            self.cache.unpin(self.pins)
            prefetched(self.cache)
            self.dev.synchronize()
            self.cache.shrink(0)  # By now every abandoned lease has queued its end.
            self.dev.synchronize()
            assert {tier: self.cache.shrink(999, tier=tier) for tier in self.sizes} == self.sizes
            assert (self.cache.nbytes, self.cache.host_nbytes) == (0, 0)


def test_a_leased_slots_bytes_never_change(dev):
    streams, examples = [dev.stream() for _ in range(3)], settings().max_examples
    run_state_machine_as_test(
        lambda: SlotMachine(dev, streams),
        settings=settings(
            max_examples=examples // (1 if dev.ordinal is None else 3), stateful_step_count=40
        ),
    )


def test_eight_threads(dev, s):
    source, start = Source(), threading.Barrier(8)
    source.errors[BAD] = OSError
    cache = kv.SlotCache(8, 4096, source, device=dev, host_slots=6, max_bypasses=128)

    def work(seed):
        rng, stream, reads, num_keys = random.Random(seed), dev.stream(), [], 0
        start.wait()
        for _ in range(120):
            keys, tier = rng.choices(range(20), k=rng.randint(1, 3)), rng.choice(["device", "host"])
            match rng.randrange(16):
                case 0 | 1:
                    cache.prefetch(keys)
                case 2:
                    cache.grow(cache.shrink(2, tier=tier), tier=tier)
                case 3:
                    cache.clear()
                case 4:
                    with suppress(kv.CacheFullError, OSError):
                        cache.pin(keys)
                    cache.unpin(keys)
                case _:
                    num_keys += len(keys)
                    with suppress(OSError), cache.lease(keys, stream=stream) as lease:
                        reads.append((snapshot(lease, stream), keys))
                    if len(reads) % 2:  # Or the temporary buffers could run out.
                        stream.synchronize()
        stream.synchronize()
        return reads, num_keys

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as threads:
            results = list(threads.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    with cache:
        for reads, _ in results:
            for copies, keys in reads:
                assert BAD not in keys
                assert_holds(copies, keys)
        stats = cache.stats
        assert stats.hits + stats.misses + stats.bypasses == sum(count for _, count in results)
        assert min(stats.hits, stats.misses, stats.host_hits) > 0
        prefetched(cache)
        dev.synchronize()
        assert_all_usable(cache, s)
        assert (cache.shrink(99), cache.shrink(99, tier="host")) == (8, 6)
