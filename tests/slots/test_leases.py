import gc
import time
import warnings

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import assert_same, put
from .helpers import (
    MIB,
    SLOT_BYTES,
    Source,
    assert_all_usable,
    assert_holds,
    bypassing,
    counts,
    eventually,
    prefetched,
    resident,
    snapshot,
    use,
)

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
    caller = use.__code__.co_filename
    assert [(each.category, each.filename) for each in caught] == [(RuntimeWarning, caller)]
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
        with pytest.raises(
            kv.CacheFullError, match=f"max_bypasses is {bound}, with {bound} in use"
        ):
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
        eventually(lambda: "bad" in source.calls)
        cache.pin(["a"])
    assert isinstance(failing.exception(), OSError)
    cache.clear()
    assert "a" in cache


def test_clear_spares_a_pin_that_is_still_loading(s, make, source, spawn):
    cache = make(1)
    with source.stalled("a"):
        pinning = spawn(cache.pin, ["a"])
        eventually(lambda: source.calls)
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
        eventually(lambda: source.calls)
        source.version = 1
        cache.clear()
    prefetched(cache)
    assert source.calls == ["a"]
    use(cache, ["a"], s, version=1)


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


# Bad input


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
