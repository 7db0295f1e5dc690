import threading
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import kvcuda as kv
from kvcuda.slots import _tier
from kvcuda.testing import hold

from ..helpers import assert_same
from ..stores.helpers import refusing_threads
from .helpers import (
    MIB,
    PATIENCE,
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

# Loads


def test_the_loads_of_one_lease_overlap(s, make, source):
    everyone = threading.Barrier(4, timeout=PATIENCE)
    cache = make(4, load=lambda key, out: (everyone.wait(), source(key, out)), load_threads=3)
    assert use(cache, list("abcd"), s) == [0, 1, 2, 3]


def test_a_slow_load_holds_up_no_other_key(dev, s, make, source, spawn):
    cache = make(3)
    with source.stalled("slow"):
        slow = spawn(use, cache, ["slow"], dev.stream())
        eventually(lambda: source.calls)
        assert [use(cache, [key], s) for key in "aabc"] == [[1], [1], [2], [1]]
    assert slow.result() == [0]


def test_two_threads_that_miss_on_one_key_share_a_load(dev, make, source, spawn):
    cache = make(2)
    with source.stalled("a"):
        users = [spawn(use, cache, ["a"], dev.stream()) for _ in range(2)]
        eventually(lambda: counts(cache) == (1, 1, 0))
        assert not any(user.done() for user in users)
    assert [user.result() for user in users] == [[0], [0]]
    assert source.calls == ["a"]


@pytest.mark.parametrize("first", ["lease", "prefetch", "pin"])
def test_a_second_stream_waits_for_a_copy_that_is_still_queued(dev, s, make, source, first):
    cache, other = make(1), dev.stream()
    use(cache, ["old"], s)
    with hold(cache._loader.stream):
        getattr(cache, first)(["a"], **{"stream": s} if first == "lease" else {})
        eventually(lambda: "a" in cache)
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
        eventually(lambda: source.calls)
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
        eventually(lambda: len(source.calls) == 3)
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
        eventually(lambda: source.calls)
        users = [spawn(use, cache, ["a"], dev.stream()) for _ in range(2)]
        eventually(lambda: cache.stats.hits == 2)
    assert [type(user.exception()) for user in users] == [KeyError, KeyError]
    source.errors.clear()
    assert use(cache, ["a"], s) == [0]


def test_a_failed_lease_leaves_none_of_its_loads_running(s, make, source, spawn):
    cache = make(2)
    source.errors["bad"] = OSError
    with source.stalled("slow"):
        with source.stalled("bad"):
            user = spawn(use, cache, ["bad", "slow"], s)
            eventually(lambda: len(source.calls) == 2)
        with pytest.raises(TimeoutError):
            user.exception(0.05)
    assert isinstance(user.exception(), OSError)
    assert (use(cache, ["slow"], s), len(source.calls)) == ([1], 2)


@pytest.mark.parametrize("call", ["lease", "pin"])
def test_an_interrupt_in_a_load_costs_no_slot(s, make, source, call):
    cache, source.errors["a"] = make(2, max_bypasses=0), KeyboardInterrupt

    def recovered():
        with suppress(kv.CacheFullError):
            return sorted(use(cache, ["c", "d"], s)) == [0, 1]

    with pytest.raises(KeyboardInterrupt):
        getattr(cache, call)(["a", "b"])
    eventually(recovered)
    assert resident(cache, "abcd") == "cd"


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


# Prefetch


def test_prefetch_returns_at_once_and_turns_misses_into_hits(s, make, source):
    cache = make(3)
    with source.stalled("a", "b"):
        cache.prefetch(["a", "b", "a"])
        eventually(lambda: len(source.calls) == 2)  # They overlap.
    prefetched(cache, ["a"])
    use(cache, ["a", "b"], s)
    assert replace(cache.stats, wait_seconds=0) == kv.SlotStats(2, 0, 0, 2, 0, 0)
    assert len(source.calls) == 2


@pytest.mark.parametrize("load_threads", [1, 2])
def test_a_miss_overtakes_prefetches(s, make, source, load_threads):
    cache = make(8, load_threads=load_threads)
    with source.stalled("a"):
        cache.prefetch(list("abcd"))
        eventually(lambda: source.calls)
        use(cache, ["x", "c"], s)
        assert sorted(source.calls) == ["a", "c", "x"]
    prefetched(cache)
    assert source.calls[3:] == ["b", "d"]


def test_a_miss_has_at_most_one_prefetched_copy_ahead_of_it(s, make, source, monkeypatch):
    cache, queued, real = make(5), [], _tier.SlotTier.array

    def array(tier, slot):
        if not tier.on_host:
            queued.append(slot)
        return real(tier, slot)

    monkeypatch.setattr(_tier.SlotTier, "array", array)
    with hold(cache._loader.stream):
        cache.prefetch(list("abcd"))
        eventually(lambda: len(source.calls) == 4 and queued)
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
        eventually(lambda: source.calls)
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


def test_prefetching_resumes_after_no_thread_could_be_started(make):
    cache = make(4, load_threads=2)
    with refusing_threads():
        cache.prefetch(["a"])
    cache.prefetch(["b"])
    eventually(lambda: "b" in cache)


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
