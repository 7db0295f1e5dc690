import gc
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvcuda as kv
from kvcuda.core import _pinned
from kvcuda.slots import _loader, _tier
from kvcuda.testing import hold

from .helpers import assert_same, put, run_script

MIB = 1 << 20
SLOT_BYTES = 1000
PATIENCE = 5  # Seconds. Only a failing test waits this long.

bypassing = pytest.mark.filterwarnings("ignore:all .* slots of a SlotCache are busy")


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


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def prefetched(cache, keys=()):
    cache.prefetch(keys)
    until(lambda: not cache._num_prefetchers)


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


# Leases and eviction


@pytest.mark.parametrize("slot_bytes", [1, 257, 2 * MIB + 1])
def test_a_lease_gives_each_keys_bytes_in_key_order(dev, s, make, source, slot_bytes):
    cache, keys = make(3, slot_bytes), ["b", "a", "b", "c"]
    with cache.lease(keys, stream=s) as lease:
        for array in lease.arrays:
            assert (array.shape, array.dtype, array.device) == ((slot_bytes,), np.uint8, dev)
            assert (array.memory, array.ptr % 256) == ("device", 0)
        assert_holds(snapshot(lease, s), keys)
    assert lease.slots == [0, 1, 0, 2]
    assert use(cache, ["c", "a"], s) == [2, 1]
    assert sorted(source.calls) == ["a", "b", "c"]


@bypassing
@pytest.mark.parametrize("mapped", [True, False])
def test_the_address_table_has_every_key_cached_or_not(dev, s, make, request, mapped):
    if not mapped:
        request.getfixturevalue("unmapped")
    cache, tables = make(2), []
    with hold(s):
        for keys in ["a", "b", "c", "a"], ["b"], ["d", "b"], []:
            with cache.lease(keys, stream=s) as lease:
                assert lease.addresses is lease.addresses
                pointers = np.array([array.ptr for array in lease.arrays], np.uint64)
                tables.append((lease.addresses.copy(stream=s), pointers))
    for table, pointers in tables:
        assert_same(table, pointers)
    assert len(set(tables[0][1])) == 3


def test_the_least_recently_used_key_goes_first(s, make):
    cache = make(3)
    for keys, left in [
        ("abc", "abc"),
        ("a", "abc"),
        ("d", "acd"),
        ("ec", "cde"),  # A call's misses never evict its hits.
        ("f", "cef"),
        ("g", "cfg"),
        ("fgc", "cfg"),
        ("h", "cgh"),
    ]:
        use(cache, list(keys), s)
        assert resident(cache, "abcdefgh") == left


def test_keys_are_any_hashable(s, make, source):
    keys = [None, -1, -2, 2**80, "1", b"1", (1, ("x",)), frozenset([1]), np.nan, object(), Source]
    cache = make(len(keys))
    assert use(cache, keys, s) == use(cache, keys, s) == list(range(len(keys)))
    assert len(source.calls) == len(keys)
    assert_all_usable(cache, s)
    assert not any(key in cache for key in keys)


def test_keys_come_in_any_iterable(dev, s, make, source):
    cache, array = make(2), np.array([5, 6], np.int32)
    for keys in array, put(dev, array), (5, 6), range(5, 7), iter([5, 6]), {5: 0, 6: 0}:
        with cache.lease(keys, stream=s) as lease:
            assert_holds(snapshot(lease, s), [5, 6])
    assert [type(key) for key in source.calls] == [int, int]


@pytest.mark.parametrize("spell", [lambda s: None, lambda s: s.__cuda_stream__()[1]])
def test_the_default_stream_and_a_raw_handle(s, make, spell):
    with make(1).lease(["a"], stream=spell(s)) as lease:
        assert_holds(snapshot(lease, spell(s)), "a")


@pytest.mark.parametrize("warm", [False, True])
def test_slots_released_on_a_held_stream_are_left_alone(dev, s, make, source, warm):
    cache, other = make(2, 2 * MIB), dev.stream()
    if warm:
        use(cache, ["a", "b"], s)
    with hold(s), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with cache.lease(["a", "b"], stream=s) as lease:
            copies = snapshot(lease, s)
        assert use(cache, ["c"], other) == [-1]
        prefetched(cache, ["d"])
        assert cache.shrink(2) == 0
        assert resident(cache, "abcd") == "ab"
        cache.clear()
        assert cache.shrink(2) == 0
        assert use(cache, ["a", "e"], other) == [-1, -1]
    assert_holds(copies, "ab")
    assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, __file__)]
    assert "d" not in source.calls
    s.synchronize()
    assert_all_usable(cache, s)


@bypassing
def test_a_slot_is_busy_until_the_last_of_its_streams_has_passed(dev, s, make):
    cache, other = make(1), dev.stream()
    with hold(s):
        with cache.lease(["a"], stream=s) as lease:
            copies = snapshot(lease, s)
        assert use(cache, ["a"], other) == [0]
        assert use(cache, ["b"], other) == [-1]
    s.synchronize()
    assert use(cache, ["b"], other) == [0]
    assert_holds(copies, "a")


def test_a_held_stream_does_not_hold_back_other_slots(dev, s, make):
    cache, other = make(2), dev.stream()
    with hold(s):
        cache.lease(["a"], stream=s).release()
        assert [use(cache, [key], other) for key in "bcd"] == [[1]] * 3


@bypassing
def test_releasing_again_does_not_free_the_next_occupant(s, make):
    cache = make(1)
    old = cache.lease(["a"], stream=s)
    old.release()
    old.release()
    s.synchronize()
    with cache.lease(["b"], stream=s) as new:
        old.release()
        del old
        s.synchronize()
        assert (new.slots, use(cache, ["c"], s)) == ([0], [-1])
        assert_holds(snapshot(new, s), "b")
    s.synchronize()
    assert_all_usable(cache, s)


def test_a_released_lease_gives_only_its_slots(s, make):
    with pytest.raises(ZeroDivisionError), make(1).lease(["a"], stream=s) as lease:
        _ = 1 / 0
    for call in lambda: lease.arrays, lambda: lease.addresses, lease.__enter__:
        with pytest.raises(ValueError, match="has been released"):
            call()
    assert repr(lease) == "Lease(slots=[0], released=True)"


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_abandoned_leases_cost_no_slot(s, make, in_a_cycle):
    cache = make(2, max_bypasses=0)
    for key in range(3 if in_a_cycle else 100):
        garbage = [cache.lease([key, ~key], stream=s)]
        if in_a_cycle:
            garbage.append(garbage)
        del garbage
        if in_a_cycle:
            gc.collect()
        s.synchronize()
    assert_all_usable(cache, s)


@bypassing
def test_an_abandoned_lease_lasts_for_its_arrays_and_its_queued_work(dev, s, make):
    cache, other = make(1), dev.stream()
    (array,) = cache.lease(["a"], stream=s).arrays
    s.synchronize()
    assert use(cache, ["b"], other) == [-1]
    assert_holds([array], "a")
    with hold(s):
        del array  # Another library's kernel might be queued on s.
        assert use(cache, ["b"], other) == [-1]
    s.synchronize()
    assert use(cache, ["b"], other) == [0]


# Bypasses


@bypassing
@pytest.mark.parametrize(("options", "bound"), [({}, 16), ({"max_bypasses": 3}, 3)])
def test_past_the_bound_a_lease_raises_and_the_cache_stays_usable(dev, s, make, options, bound):
    cache, copies = make(1, **options), []
    with hold(s):
        for key in range(1 + bound):
            with cache.lease([key], stream=s) as lease:
                copies += snapshot(lease, s)
        with pytest.raises(kv.CacheFullError, match=f"{bound} are in use.*max_bypasses is {bound}"):
            cache.lease([0, "more"], stream=s)
        assert counts(cache) == (0, 1, bound)
        assert use(cache, [0], dev.stream()) == [0]
    assert_holds(copies, range(1 + bound))
    s.synchronize()
    assert use(cache, range(50, 51 + bound), s) == [0] + [-1] * bound


def test_a_lease_that_is_refused_evicts_nothing(s, make, source):
    cache = make(2, max_bypasses=0)
    use(cache, ["a", "b"], s)
    with pytest.raises(kv.CacheFullError) as kept:
        cache.lease(["a", "c", "d"], stream=s)
    assert (resident(cache, "abcd"), len(source.calls)) == ("ab", 2)
    assert_all_usable(cache, s)
    assert isinstance(kept.value, RuntimeError)


@bypassing
def test_temporary_buffers_are_reused_but_cache_nothing(s, make, source):
    cache = make(1, 2 * MIB)
    cache.pin(["a"])
    assert [use(cache, ["b"], s) for _ in range(5)] == [[-1]] * 5
    assert (source.calls.count("b"), cache.nbytes) == (5, 4 * MIB)
    assert (cache.shrink(0), cache.nbytes) == (0, 2 * MIB)


def test_a_warning_filter_does_not_fail_the_lease(s, make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        assert use(make(1), ["a", "b"], s) == [0, -1]
    assert len(caught) == 1


@bypassing
def test_each_key_of_a_lease_is_counted_once(s, make):
    cache = make(2)
    assert cache.stats == kv.SlotStats(0, 0, 0, 0, 0, 0.0)
    for keys, expected in [
        ("aa", (1, 1, 0)),
        ("a", (2, 1, 0)),
        ("abc", (3, 2, 1)),
        ("abcc", (5, 2, 3)),
        ("", (5, 2, 3)),
    ]:
        use(cache, list(keys), s)
        assert counts(cache) == expected


def test_wait_seconds_is_the_time_in_loads(s, make):
    cache = make(1, load=lambda key, out: time.sleep(0.02))
    cache.lease(["a"], stream=s).release()
    s.synchronize()
    waited = cache.stats.wait_seconds
    cache.lease(["a"], stream=s).release()
    assert cache.stats.wait_seconds == waited >= 0.02


# Loads


def test_the_loads_of_one_lease_overlap(s, make, source):
    everyone = threading.Barrier(4, timeout=PATIENCE)
    cache = make(4, load=lambda key, out: (everyone.wait(), source(key, out)), load_threads=3)
    assert use(cache, list("abcd"), s) == [0, 1, 2, 3]


def test_a_slow_load_holds_up_no_other_key(dev, s, make, source, spawn):
    cache = make(3)
    with source.stalled("slow"):
        slow = spawn(use, cache, ["slow"], dev.stream())
        until(lambda: source.calls)
        assert [use(cache, [key], s) for key in "aabc"] == [[1], [1], [2], [1]]
    assert slow.result() == [0]


def test_two_threads_that_miss_on_one_key_share_a_load(dev, make, source, spawn):
    cache = make(2)
    with source.stalled("a"):
        users = [spawn(use, cache, ["a"], dev.stream()) for _ in range(2)]
        until(lambda: counts(cache) == (1, 1, 0))
        assert not any(user.done() for user in users)
    assert [user.result() for user in users] == [[0], [0]]
    assert source.calls == ["a"]


@pytest.mark.parametrize("first", ["lease", "prefetch", "pin"])
def test_a_second_stream_waits_for_a_copy_that_is_still_queued(dev, s, make, source, first):
    cache, other = make(1), dev.stream()
    use(cache, ["old"], s)
    with hold(cache._loader.stream):
        getattr(cache, first)(["a"], **{"stream": s} if first == "lease" else {})
        until(lambda: "a" in cache)
        with cache.lease(["a"], stream=other) as lease:
            copies = snapshot(lease, other)
        assert not other.record().done()
    assert_holds(copies, "a")
    assert source.calls == ["old", "a"]


@bypassing
def test_a_loading_slot_is_left_alone(s, make, source):
    cache = make(1, 2 * MIB)
    with source.stalled("a"):
        cache.prefetch(["a"])
        until(lambda: source.calls)
        assert (use(cache, ["b"], s), cache.shrink(1)) == ([-1], 0)
        cache.clear()
        assert (use(cache, ["b"], s), cache.shrink(1)) == ([-1], 0)
    prefetched(cache)
    assert "a" not in cache
    assert_all_usable(cache, s)


@pytest.mark.parametrize("host_slots", [0, 1])
def test_pinned_memory_is_not_rewritten_before_its_copy_has_run(s, make, host_slots):
    cache = make(3, host_slots=host_slots)
    with hold(cache._loader.stream):
        leases = [cache.lease([key], stream=s) for key in "abc"]
        assert cache.shrink(9, tier="host") == 0
    assert_holds([snapshot(lease, s)[0] for lease in leases], "abc")


def test_staging_is_bounded_when_copies_fall_behind(s, make, source, spawn):
    cache = make(6, 2 * MIB, load_threads=1)
    with hold(cache._loader.stream):
        leases = spawn(lambda: [cache.lease([key], stream=s) for key in range(6)])
        until(lambda: len(source.calls) == 3)
        time.sleep(0.05)
        assert len(source.calls) == 3
    assert_holds([snapshot(lease, s)[0] for lease in leases.result()], range(6))
    assert cache.host_nbytes == 3 * 2 * MIB


@bypassing
@pytest.mark.parametrize("host_slots", [0, 2])
def test_100_loads_that_raise_cost_no_slot(s, make, source, host_slots):
    cache, kept = make(2, host_slots=host_slots, max_bypasses=1), []
    source.errors = dict.fromkeys(range(100), OSError)
    for key in range(100):
        keys = [[key], ["a", key], [key, "a"], ["a", "b", key]][key % 4]
        with pytest.raises(OSError, match=f"cannot load {key}") as error:
            cache.lease(keys, stream=s)
        kept.append(error)  # With every frame of its traceback.
        assert key not in cache
        cache._loader.stream.synchronize()
    source.errors = {}
    assert use(cache, [97, 98, 99], s).count(-1) == 1
    assert_all_usable(cache, s)
    assert cache.shrink(9, tier="host") == host_slots


def test_an_error_reaches_everyone_who_waits_for_that_load(dev, s, make, source, spawn):
    cache = make(1)
    source.errors["a"] = KeyError
    with source.stalled("a"):
        cache.prefetch(["a"])
        until(lambda: source.calls)
        users = [spawn(use, cache, ["a"], dev.stream()) for _ in range(2)]
        until(lambda: cache.stats.hits == 2)
    assert [type(user.exception()) for user in users] == [KeyError, KeyError]
    source.errors.clear()
    assert use(cache, ["a"], s) == [0]


def test_a_failed_lease_leaves_none_of_its_loads_running(s, make, source, spawn):
    cache = make(2)
    source.errors["bad"] = OSError
    with source.stalled("slow"):
        with source.stalled("bad"):
            user = spawn(use, cache, ["bad", "slow"], s)
            until(lambda: len(source.calls) == 2)
        with pytest.raises(TimeoutError):
            user.exception(0.05)
    assert isinstance(user.exception(), OSError)
    assert (use(cache, ["slow"], s), len(source.calls)) == ([1], 2)


@pytest.mark.parametrize("call", ["lease", "pin"])
@pytest.mark.parametrize("inside", ["load", "the cache"])
def test_an_interrupt_costs_no_slot(s, make, source, monkeypatch, call, inside):
    cache, real = make(2, max_bypasses=0), _loader.Load.run

    def run(load):
        if inside == "the cache" and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        real(load)

    def recovered():
        with suppress(kv.CacheFullError):
            return sorted(use(cache, ["c", "d"], s)) == [0, 1]

    if inside == "load":
        source.errors["a"] = KeyboardInterrupt
    with monkeypatch.context() as patch:
        patch.setattr(_loader.Load, "run", run)
        with pytest.raises(KeyboardInterrupt):
            getattr(cache, call)(["a", "b"])
    until(recovered)
    assert resident(cache, "abcd") == "cd"


# Prefetch


def test_prefetch_returns_at_once_and_turns_misses_into_hits(s, make, source):
    cache = make(3)
    with source.stalled("a", "b"):
        cache.prefetch(["a", "b", "a"])
        until(lambda: len(source.calls) == 2)  # They overlap.
    prefetched(cache, ["a"])
    use(cache, ["a", "b"], s)
    assert replace(cache.stats, wait_seconds=0) == kv.SlotStats(2, 0, 0, 2, 0, 0)
    assert len(source.calls) == 2


@pytest.mark.parametrize("load_threads", [1, 2])
def test_a_miss_overtakes_prefetches(s, make, source, load_threads):
    cache = make(8, load_threads=load_threads)
    with source.stalled("a"):
        cache.prefetch(list("abcd"))
        until(lambda: source.calls)
        use(cache, ["x", "c"], s)
        assert sorted(source.calls) == ["a", "c", "x"]
    prefetched(cache)
    assert source.calls[3:] == ["b", "d"]


def test_a_miss_has_at_most_one_prefetched_copy_ahead_of_it(s, make, source, monkeypatch):
    cache, queued, real = make(5), [], _tier.Tier.array

    def array(tier, slot):
        if not tier.on_host:
            queued.append(slot)
        return real(tier, slot)

    monkeypatch.setattr(_tier.Tier, "array", array)
    with hold(cache._loader.stream):
        cache.prefetch(list("abcd"))
        until(lambda: len(source.calls) == 4 and queued)
        time.sleep(0.05)
        with cache.lease(["x"], stream=s) as lease:
            assert queued[1:] == lease.slots
    use(cache, list("abcdx"), s)


def test_prefetch_keeps_the_keys_that_it_finds(s, make):
    cache = make(3)
    use(cache, list("abc"), s)
    prefetched(cache, ["d", "a"])
    assert resident(cache, "abcd") == "acd"


@pytest.mark.parametrize(("pins", "left"), [("", "apb"), ("p", "apb"), ("pq", "apq")])
def test_a_long_prefetch_does_not_evict_its_own_first_keys(make, source, pins, left):
    cache = make(3, load_threads=1)
    cache.pin(list(pins))
    prefetched(cache, list("apbcd"))
    assert (resident(cache, "apbcdq"), len(source.calls)) == (left, 3)


def test_a_backlog_of_prefetches_drops_its_oldest(make, source):
    cache = make(2, load_threads=1)
    with source.stalled(0):
        cache.prefetch([0])
        until(lambda: source.calls)
        for key in range(1, 50):
            cache.prefetch([key])
    prefetched(cache)
    assert source.calls == [0, 48, 49]


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_prefetching_goes_on_after_a_load_that_raises(s, make, source, error):
    cache = make(2, load_threads=1)
    source.errors["a"] = error
    prefetched(cache, ["a"])
    prefetched(cache, ["b"])
    assert resident(cache, "ab") == "b"
    assert_all_usable(cache, s)


# Pins and clear


def test_a_pinned_key_survives_everything_until_it_is_unpinned(s, make, source):
    cache = make(2)
    cache.pin(["a"])
    cache.pin(["a", "a"])
    assert [use(cache, [key], s) for key in "bc"] == [[1], [1]]
    prefetched(cache, ["d", "e"])
    cache.clear()
    assert (cache.shrink(2), use(cache, ["a"], s), source.calls.count("a")) == (1, [0], 1)
    cache.unpin(["a", "never pinned"])
    assert "a" in cache
    assert_all_usable(cache, s)


def test_unpinning_does_not_end_a_lease(s, make):
    cache = make(1, max_bypasses=0)
    cache.pin(["a"])
    with cache.lease(["a"], stream=s) as lease:
        cache.unpin(["a"])
        s.synchronize()
        with pytest.raises(kv.CacheFullError):
            cache.lease(["b"], stream=s)
        assert_holds(snapshot(lease, s), "a")


def test_a_pin_that_fails_adds_no_pin_and_takes_none_away(make, source):
    cache = make(3)
    cache.pin(["a"])
    with pytest.raises(kv.CacheFullError, match="1 of the keys to pin"):
        cache.pin(list("abcd"))
    source.errors["c"] = OSError
    with pytest.raises(OSError, match="cannot load 'c'"):
        cache.pin(list("abc"))
    cache.clear()
    assert resident(cache, "abcd") == "a"


def test_a_pin_that_fails_leaves_another_threads_pin_of_the_same_key(make, source, spawn):
    cache = make(2)
    source.errors["bad"] = OSError
    with source.stalled("bad"):
        failing = spawn(cache.pin, ["a", "bad"])
        until(lambda: "bad" in source.calls)
        cache.pin(["a"])
    assert isinstance(failing.exception(), OSError)
    cache.clear()
    assert "a" in cache


def test_clear_spares_a_pin_that_is_still_loading(s, make, source, spawn):
    cache = make(1)
    with source.stalled("a"):
        pinning = spawn(cache.pin, ["a"])
        until(lambda: source.calls)
        cache.clear()
    pinning.result()
    assert (use(cache, ["a"], s), source.calls, cache.shrink(1)) == ([0], ["a"], 0)


def test_after_clear_a_key_is_loaded_anew_and_a_lease_keeps_the_old_bytes(s, make, source):
    cache = make(2, host_slots=2)
    with cache.lease(["a"], stream=s) as old:
        source.version = 1
        cache.clear()
        assert use(cache, ["a"], s, version=1) == [1]
        assert_holds(snapshot(old, s), "a")


def test_clear_discards_prefetches_both_queued_and_loading(s, make, source):
    cache = make(2, host_slots=2, load_threads=1)
    with source.stalled("a"):
        cache.prefetch(["a", "b"])
        until(lambda: source.calls)
        source.version = 1
        cache.clear()
    prefetched(cache)
    assert source.calls == ["a"]
    use(cache, ["a"], s, version=1)


# The host tier


def test_the_host_tier_spares_loads_and_evicts_the_least_recently_used(s, make, source):
    cache = make(1, host_slots=3)
    for key in "abcadacb":
        use(cache, [key], s)
    assert "".join(source.calls) == "abcdb"
    prefetched(cache, ["a"])
    assert (cache.stats.host_hits, len(source.calls), "a" in cache) == (4, 5, True)


@bypassing
def test_a_host_slot_is_leased_while_it_is_copied(s, make, source):
    cache = make(1, host_slots=1)
    use(cache, ["a"], s)
    cache.shrink(1)
    with hold(cache._loader.stream):
        leases = [cache.lease([key], stream=s) for key in "ab"]
        cache.clear()
        leases.append(cache.lease(["c"], stream=s))
        assert cache.shrink(1, tier="host") == 0
    assert_holds([snapshot(lease, s)[0] for lease in leases], "abc")
    assert (source.calls, cache.stats.host_hits) == (["a", "b", "c"], 1)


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
        until(lambda: source.calls)
        closing = spawn(cache.close)
        until(lambda: cache._closed)
        assert not closing.done()
    closing.result()
    assert source.calls == ["a"]


def test_calls_that_are_loading_when_the_cache_closes(s, make, source, spawn):
    cache = make(2)
    with source.stalled("a", "b"):
        user, pinning = spawn(use, cache, ["a"], s), spawn(cache.pin, ["b"])
        until(lambda: len(source.calls) == 2)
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


# Graphs


def test_a_lease_is_refused_under_capture_which_stays_valid(dev, s, make):
    cache, out = make(2), kv.zeros(SLOT_BYTES, "uint8", device=dev)
    with cache.lease(["a"], stream=s) as lease:
        with dev.capture(s) as graph:
            for key in "ab":
                with pytest.raises(RuntimeError, match="a lease cannot be captured"):
                    cache.lease([key], stream=s)
            with pytest.raises(RuntimeError, match="addresses cannot be captured"):
                _ = lease.addresses
            out.copy_from(lease.arrays[0], stream=s)
        graph.replay(stream=s)
    assert_holds([out], "a")
    assert (counts(cache), "b" in cache) == ((0, 1, 0), False)


@bypassing
@pytest.mark.parametrize("abandoned", [False, True])
def test_a_lease_that_ends_during_a_capture_lasts_until_after_it(dev, s, make, abandoned):
    cache, other = make(1), dev.stream()
    lease = cache.lease(["a"], stream=s)
    s.synchronize()
    with dev.capture(s):
        if not abandoned:
            lease.release()
        del lease
        assert use(cache, ["b"], other) == [-1]
    with hold(s):
        assert use(cache, ["b"], other) == [-1]
    s.synchronize()
    assert use(cache, ["b"], other) == [0]


# Safetensors and bad input


def test_a_safetensors_source_as_the_load(s, make, tmp_path):
    path = tmp_path / "experts.safetensors"
    tensors = {
        "up": np.arange(15, dtype="f4").reshape(3, 5),
        "down": np.arange(7, dtype="f2"),
        "huge": np.ones(999, "f4"),
    }
    save_file(tensors, path)
    source, key = kv.SafetensorsSource(path), ("up", "down")
    cache = make(1, source.nbytes(key), source)
    with pytest.raises(ValueError, match=r"'huge' .* does not fit"):
        cache.lease(["huge"], stream=s)
    with pytest.raises(KeyError, match="no tensor 'gate'"):
        cache.lease(["gate"], stream=s)
    with cache.lease([key], stream=s) as lease:
        for name, view in zip(key, source.views(key, lease.arrays[0]), strict=True):
            assert_same(view.copy(stream=s), tensors[name])
    s.synchronize()
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"experts\.safetensors is truncated.*'down'"):
        cache.lease(["down"], stream=s)
    assert (lease.slots, cache.shrink(1)) == ([0], 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_slots": 0}, ValueError, "num_slots is 0"),
        ({"num_slots": 1.5}, TypeError, "num_slots"),
        ({"slot_bytes": 0}, ValueError, "slot_bytes is 0"),
        ({"slot_bytes": 2**40}, MemoryError, "out of memory"),
        ({"load": None}, TypeError, "load must be a function"),
        ({"host_slots": -1}, ValueError, "host_slots is -1"),
        ({"max_bypasses": -1}, ValueError, "max_bypasses is -1"),
        ({"load_threads": 0}, ValueError, "load_threads is 0"),
    ],
)
def test_bad_constructor_arguments(make, options, error, message):
    with pytest.raises(error, match=message):
        make(**{"num_slots": 1} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: c.lease("ab"), TypeError, "keys must be a list of keys, not 'ab'"),
        (lambda c: c.lease(np.int64(3)), TypeError, "keys must be a list"),
        (lambda c: c.lease(["a", []]), TypeError, "unhashable"),
        (lambda c: c.lease(["a", "c", []]), TypeError, "unhashable"),
        (lambda c: c.lease(np.zeros((2, 2), int)), TypeError, "unhashable"),
        (lambda c: c.lease(["c"], stream="s"), TypeError, "stream must be"),
        (lambda c: c.prefetch(["a", "c", []]), TypeError, "unhashable"),
        (lambda c: c.prefetch(None), TypeError, "keys must be a list"),
        (lambda c: c.pin(["a", "c", []]), TypeError, "unhashable"),
        (lambda c: c.unpin(b"a"), TypeError, "keys must be a list"),
        (lambda c: c.shrink(-1), ValueError, "count is -1"),
        (lambda c: c.shrink(1, tier="disk"), ValueError, "tier must be"),
        (lambda c: c.grow(0.5), TypeError, "count"),
        (lambda c: c.grow(2**26), ValueError, "at most 67,108,864 slots"),
        (lambda c: kv.Lease(), TypeError, "leases come from"),
    ],
)
def test_bad_input_changes_nothing(s, make, call, error, message):
    cache = make(2)
    use(cache, ["a", "b"], s)
    with pytest.raises(error) as kept:
        call(cache)
    assert (resident(cache, "abc"), counts(cache), cache.num_slots) == ("ab", (0, 2, 0), 2)
    assert_all_usable(cache, s)
    assert kept.match(message)
