import threading
import weakref

import pytest

import kvcuda as kv
from kvcuda.core import _pinned
from kvcuda.slots import _tier
from kvcuda.testing import hold

from ..helpers import run_script
from .helpers import (
    MIB,
    SLOT_BYTES,
    assert_all_usable,
    assert_holds,
    bypassing,
    eventually,
    resident,
    snapshot,
    use,
)

# Memory


@bypassing
@pytest.mark.parametrize("tier", ["device", "host"])
def test_shrink_returns_memory_and_grow_takes_it(s, make, taken, tier):
    cache = make(4, 2 * MIB, host_slots=4)
    use(cache, list("abcd"), s)

    def expect(count):
        slots = (count, 4) if tier == "device" else (4, count)
        assert (cache.num_slots, cache.host_slots) == slots
        assert taken() == (cache.nbytes, cache.host_nbytes) == tuple(2 * MIB * n for n in slots)

    expect(4)
    assert cache.shrink(3, tier=tier) == 3
    expect(1)
    assert cache.shrink(99, tier=tier) == 1
    expect(0)
    assert use(cache, ["e"], s) == [-1 if tier == "device" else 0]
    assert cache.shrink(0, tier=tier) == 0
    cache.grow(6, tier=tier)
    expect(6)
    assert_all_usable(cache, s)


@pytest.mark.parametrize("slot_bytes", [SLOT_BYTES, 2 * MIB])
def test_shrink_takes_empty_slots_and_then_the_coldest(s, make, slot_bytes):
    cache = make(4, slot_bytes)
    use(cache, list("abc"), s)
    use(cache, ["a"], s)
    left = [cache.shrink(1) and resident(cache, "abc") for _ in range(4)]
    assert left == ["abc", "ac", "a", ""]


def test_small_shrinks_add_up_to_memory(s, make, taken):
    cache = make(8, MIB)  # Two to a slab.
    use(cache, range(8), s)
    for _ in range(4):
        assert cache.shrink(1) == 1
        use(cache, [next(key for key in range(8) if key in cache)], s)
    assert taken()[0] == 4 * MIB


def test_shrink_prefers_memory_that_no_lease_shares(dev, s, make, taken):
    cache = make(4, MIB)
    with hold(s):
        with cache.lease(["a"], stream=s) as lease:
            copies = snapshot(lease, s)
        use(cache, list("bcd"), dev.stream())
        assert (cache.shrink(2), taken()[0], resident(cache, "abcd")) == (2, 2 * MIB, "ab")
        cache.grow(3)
    assert_holds(copies, "a")
    s.synchronize()
    assert_all_usable(cache, s)


def test_shrinking_the_host_tier_does_not_wait_for_queued_work(dev, s, make, taken):
    cache = make(1, 2 * MIB, host_slots=2)
    with hold(s):
        assert cache.shrink(2, tier="host") == 2
    dev.synchronize()
    assert taken() == (2 * MIB, 0)


def test_an_array_that_outlives_its_slot_is_still_memory(s, make, taken):
    cache = make(1)
    with cache.lease(["a"], stream=s) as lease:
        (array,) = lease.arrays
    s.synchronize()
    assert (cache.shrink(1), taken()[0]) == (1, 2 * MIB)
    assert_holds([array], "a")
    del array
    assert taken()[0] == 0


@pytest.mark.parametrize(
    ("tier", "module", "name"), [("device", _tier, "Pages"), ("host", _pinned, "Pinning")]
)
def test_a_grow_that_fails_adds_nothing(s, make, taken, monkeypatch, tier, module, name):
    cache = make(1, 2 * MIB, host_slots=1)
    with pytest.raises(MemoryError, match="bytes"):
        cache.grow(2**24, tier=tier)
    real, calls = getattr(module, name), iter(range(99))

    def flaky(*args):
        if next(calls) == 2:
            raise MemoryError("no more")
        return real(*args)

    monkeypatch.setattr(module, name, flaky)
    with pytest.raises(MemoryError, match="no more"):
        cache.grow(4, tier=tier)
    assert (cache.num_slots, cache.host_slots, *taken()) == (1, 1, 2 * MIB, 2 * MIB)
    cache.grow(2, tier=tier)
    assert_all_usable(cache, s)


# Closing


@bypassing
def test_close_gives_everything_back(s, make, taken):
    threads = set(threading.enumerate())
    with make(2, 2 * MIB, host_slots=1) as cache:
        cache.pin(["a"])
        use(cache, list("abc"), s)
        stats = cache.stats
    assert taken() == (0, 0)
    assert (cache.nbytes, cache.host_nbytes, cache.stats, "a" in cache) == (0, 0, stats, False)
    assert set(threading.enumerate()) <= threads


def test_a_failed_loads_traceback_does_not_keep_a_closed_caches_slots(s, make, source, taken):
    source.errors["bad"] = OSError
    with make(2, 2 * MIB, host_slots=2) as cache, pytest.raises(OSError, match="cannot load") as _:
        cache.lease(["bad"], stream=s)
    assert taken() == (0, 2 * MIB)  # The `out` of that load.


def test_a_closed_cache_refuses_work(make):
    cache = make(1)
    cache.pin(["a"])
    cache.close()
    for call in cache.lease, cache.prefetch, cache.pin:
        with pytest.raises(ValueError, match="closed"):
            call(["a"])
    for call in cache.clear, lambda: cache.shrink(1), lambda: cache.grow(1):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_close_waits_for_a_prefetch_and_drops_the_rest(make, source, spawn):
    cache = make(2, load_threads=1)
    with source.stalled("a"):
        cache.prefetch(["a", "b"])
        eventually(lambda: source.calls)
        closing = spawn(cache.close)
        eventually(lambda: cache._closed)
        assert not closing.done()
    closing.result()
    assert source.calls == ["a"]


def test_calls_that_are_loading_when_the_cache_closes(s, make, source, spawn):
    cache = make(2)
    with source.stalled("a", "b"):
        user, pinning = spawn(use, cache, ["a"], s), spawn(cache.pin, ["b"])
        eventually(lambda: len(source.calls) == 2)
        cache.close()
    assert user.result() in ([0], [1])
    assert "closed" in str(pinning.exception())


@pytest.mark.parametrize("closed", [False, True])
def test_a_lease_outlives_its_cache(dev, s, source, taken, closed):
    cache = kv.SlotCache(1, SLOT_BYTES, source, device=dev)
    lease, alive = cache.lease(["a"], stream=s), weakref.ref(cache)
    if closed:
        cache.close()
    del cache
    assert alive() is None
    assert_holds(snapshot(lease, s), "a")
    s.synchronize()
    with hold(s):
        lease.release()
        dev._timeline.sweep()
        assert taken()[0] == 2 * MIB
    dev.synchronize()
    assert taken() == (0, 0)


def test_exit_with_leases_and_prefetches_pending(dev):
    script = f"""
        import time, kvcuda as kv
        def load(key, out):
            time.sleep(0.01)
        cache = kv.SlotCache(32, 1000, load, device=kv.{dev!r}, host_slots=2)
        lease = cache.lease([0, 1])
        cache.prefetch(range(2, 30))
        print(lease.slots)
    """
    assert run_script(script) == "[0, 1]"
