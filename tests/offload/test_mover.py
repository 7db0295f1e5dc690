import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

import kvcuda as kv
from kvcuda.core import _pinned
from kvcuda.offload import _host_cache
from kvcuda.offload._link import Lane
from kvcuda.offload._mover import queue_transfer
from kvcuda.testing import hold

from ..helpers import LAYOUTS, SPEC, assert_cache, assert_same, bits, cache_pair, put
from ..paged.helpers import caches, filled
from .helpers import OffloadMachine, bytes_in, fill, mover_for, pages


@given(caches(), st.sampled_from(LAYOUTS), st.data())
def test_blocks_come_back_equal_in_any_layout(dev, monkeypatch, made, layout, data):
    spec, num_blocks, options = made
    monkeypatch.setattr(_host_cache, "CHUNK_BYTES", data.draw(st.integers(1, 9)) * spec.block_bytes)
    source, before = filled(dev, spec, num_blocks, **options)
    target, model = cache_pair(dev, spec, 9, layout=layout)
    count = data.draw(st.integers(0, 9))
    blocks = data.draw(st.lists(st.integers(0, num_blocks - 1), min_size=count, max_size=count))
    parked, arrived = (data.draw(st.permutations(range(9)))[:count] for _ in range(2))
    staging = st.integers(1, 4 * spec.block_bytes)
    with kv.HostCache(spec, 9, device=dev) as host:
        kv.Mover(source, host, staging_bytes=data.draw(staging)).offload(blocks, parked)
        mover = kv.Mover(target, host, staging_bytes=data.draw(staging))
        transfer = mover.retrieve(np.array(parked), arrived, layerwise=data.draw(st.booleans()))
    assert transfer.done()
    for new, old in zip(pages(model, layout), pages(before, options["layout"]), strict=True):
        new[arrived] = old[blocks]
    assert_cache(target, model)
    assert_cache(source, before)


@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("step", [1, 2])
def test_more_blocks_than_one_slice(dev, s, layerwise, step):
    spec = kv.CacheSpec(40, 1, 8, 4, "float16")
    cache, model = filled(dev, spec, 2400)
    mover, blocks = mover_for(cache, 2400), np.random.default_rng(0).permutation(2400)
    mover.offload(blocks[:1200], range(0, 1200 * step, step), stream=s)
    mover.retrieve(range(0, 1200 * step, step), blocks[1200:], stream=s, layerwise=layerwise)
    model.copy_blocks(blocks[:1200], blocks[1200:])
    assert_cache(cache, model)


def test_a_host_block_is_layer_after_layer_k_then_v(dev):
    spec = kv.CacheSpec(2, 3, 4, 5, "float32", v_head_dim=2)
    cache, model = filled(dev, spec, 2, layout="HPND")
    host = kv.HostCache(spec, 2, device=dev)
    kv.Mover(cache, host).offload([1], [1]).wait()
    k0, k1, v0, v1 = (plane[1].tobytes() for plane in pages(model, "HPND"))
    assert host._chunks[0].array.tobytes() == bytes(spec.block_bytes) + k0 + v0 + k1 + v1


def test_any_mix_of_stores_transfers_and_held_streams(dev):
    run_state_machine_as_test(
        lambda: OffloadMachine(dev), settings=settings(stateful_step_count=20)
    )


def test_both_directions_from_two_threads_with_the_least_staging(dev, s):
    cache = kv.PagedCache(replace(SPEC, num_layers=2), 4, device=dev)
    mover = mover_for(cache, 201, staging_bytes=1)
    fill(cache, 0, 0xAA, s)
    fill(cache, 1, 0xBB, s)
    mover.offload([1], [200], stream=s).wait()

    def offload():
        stream = dev.stream()
        return [mover.offload([0], [i], stream=stream) for i in range(200)][-1].wait()

    def retrieve():
        stream = dev.stream()
        for _ in range(200):
            fill(cache, 2, 0, stream)
            stream.wait(mover.retrieve([200], [2], stream=stream))
            assert bytes_in(cache, 2) == {0xBB}

    with ThreadPoolExecutor(2) as pool:
        for job in pool.submit(offload), pool.submit(retrieve):
            job.result()
    assert (mover._host._chunks[0].array[: 200 * cache.spec.block_bytes] == 0xAA).all()


def test_a_transfer_starts_after_what_its_stream_has_queued(dev, s):
    cache, _ = cache_pair(dev)
    mover = mover_for(cache)
    with hold(s):
        fill(cache, 0, 0xCC, s)
        stored = mover.offload([0], [3], stream=s)
        time.sleep(0.02)
        assert not stored.done()
    stored.wait()
    with hold(s):
        fill(cache, 1, 0, s)
        retrieved = mover.retrieve([3], [1], stream=s)
        time.sleep(0.02)
        assert not retrieved.done()
    s.synchronize()
    assert bytes_in(cache, 1) == {0xCC}


@pytest.mark.parametrize("staging_bytes", [1, 2**20])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_tiers_transfer_starts_after_its_events_only(dev, s, tmp_path, recorded, staging_bytes):
    cache, other = kv.PagedCache(replace(SPEC, num_layers=3), 4, device=dev), dev.stream()
    recorder = kv.Recorder(tmp_path) if recorded else None
    mover = mover_for(cache, staging_bytes=staging_bytes, recorder=recorder)
    with hold(s):
        with hold(other):
            fill(cache, 0, 0xCC, other)
            stored = queue_transfer(mover, False, [0], [3], s, [other.record()], "low")
            retrieved = queue_transfer(mover, True, [1], [3], s, [], "high")
            time.sleep(0.02)
            assert not stored.done()
            assert not retrieved.done()
        retrieved.synchronize()
    assert bytes_in(cache, 1) == {0xCC}
    if recorder:
        recorder.flush()
        names = sorted(path.name for path in tmp_path.iterdir())
        assert names == ["rank_0_offload.csv", "rank_0_retrieve.csv"]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (("offload", 0, 1), ("retrieve", 1, 2), [1, 2, 1, 0, 1]),
        (("retrieve", 1, 2), ("offload", 0, 1), [1, 2, 0, 0, 1]),
        (("offload", 0, 1), ("offload", 1, 1), [1, 2, 3, 0, 2]),
        (("offload", 0, 1), ("retrieve", 0, 0), [0, 2, 3, 0, 1]),
        (("retrieve", 0, 0), ("offload", 0, 1), [0, 2, 3, 0, 0]),
    ],
)
def test_the_order_of_calls_decides(dev, s, first, second, expected):
    cache = kv.PagedCache(SPEC, 5, device=dev)
    mover = mover_for(cache)
    for block in range(3):
        fill(cache, block, block + 1, s)
    s.synchronize()
    with hold(s):
        slow = getattr(mover, first[0])([first[1]], [first[2]], stream=s, priority="low")
        urgent = getattr(mover, second[0])([second[1]], [second[2]], priority="high")
        time.sleep(0.02)
        assert not urgent.done()
    urgent.wait()
    assert slow.done()
    mover.retrieve([0, 1], [3, 4])
    assert [bytes_in(cache, block) for block in range(5)] == [{byte} for byte in expected]


def sharing_memory(dev, how):
    """Two caches, and the second's id for the bytes that are the first's block 1."""
    if how == "pool":
        return kv.CachePool([SPEC, SPEC], 2 * SPEC.block_bytes, device=dev).caches, 1
    cache = kv.PagedCache(SPEC, 2, device=dev)
    return (cache, kv.PagedCache.wrap([cache.keys[0][1:]], [cache.values[0][1:]])), 0


@pytest.mark.parametrize("how", ["wrap", "pool"])
@pytest.mark.parametrize("dropped", [False, True])
def test_the_order_of_calls_decides_between_caches_that_share_memory(dev, s, how, dropped):
    (first, second), block = sharing_memory(dev, how)
    host = kv.HostCache(SPEC, 2, device=dev)
    fill(first, 1, 0xAA, s)
    s.synchronize()
    with hold(s):
        kv.Mover(first, host).offload([1], [0], stream=s)
        if dropped:
            del first
        overwritten = kv.Mover(second, host).retrieve([1], [block])
        time.sleep(0.02)
        assert not overwritten.done()
    overwritten.wait()
    assert (set(host._body(0)), bytes_in(second, block)) == ({0xAA}, {0})


@pytest.mark.parametrize("how", ["wrap", "pool"])
def test_an_offload_follows_a_retrieve_into_a_cache_that_shares_its_memory(dev, s, how):
    (first, second), block = sharing_memory(dev, how)
    host = kv.HostCache(SPEC, 2, device=dev)
    host._body(0)[:] = 0xBB
    with hold(s):
        kv.Mover(second, host).retrieve([0], [block], stream=s)
        offloaded = kv.Mover(first, host).offload([1], [1])
    offloaded.wait()
    assert set(host._body(1)) == {0xBB}


def test_caches_apart_and_the_tiers_transfers_do_not_wait_for_each_other(dev, s):
    arrays = kv.zeros((6, 2, 16, 8, 128), SPEC.dtype, device=dev)
    first, between, alias = (
        mover_for(kv.PagedCache.wrap([arrays[k]], [arrays[v]])) for k, v in [(0, 3), (1, 4), (2, 3)]
    )
    other = dev.stream()
    with hold(s):
        first.offload([0], [0], stream=s)
        between.retrieve([0], [0], stream=other).wait(timeout=5)
        queue_transfer(alias, True, [1], [0], other, [], "high").synchronize()


def test_an_urgent_retrieve_passes_bulk_work_which_still_finishes(dev, s):
    cache, _ = cache_pair(dev)
    mover, other = mover_for(cache), dev.stream()
    mover.offload([0], [0], stream=s).wait()
    with hold(s):
        bulk = [
            mover.retrieve([0], [1], stream=s, priority="low"),
            mover.offload([3], [1], stream=s),
        ]
        mover.retrieve([0], [2], stream=other).wait(timeout=5)
        with pytest.raises(TimeoutError, match=r"retrieve had not ended in 0\.01 s"):
            bulk[0].wait(timeout=0.01)
    for transfer in bulk:
        transfer.wait(timeout=5)


def test_a_full_bulk_queue_does_not_block_an_urgent_call(host):
    cache, s = kv.PagedCache(kv.CacheSpec(1, 1, 8, 1, "float16"), 3000, device=host), host.stream()
    mover, ids = mover_for(cache, 3000, staging_bytes=1), range(1, 3000)
    bulk = threading.Thread(target=lambda: mover.retrieve(ids, ids, stream=s, priority="low"))
    with hold(s):
        bulk.start()
        bulk.join(0.2)
        assert bulk.is_alive()
        mover.retrieve([0], [0]).wait()
    bulk.join()


def test_layer_0_is_usable_while_later_layers_are_on_their_way(dev, s):
    cache, model = filled(dev, replace(SPEC, num_layers=4), 4)
    mover = mover_for(cache)
    mover.offload([0, 1], [0, 1], stream=s)
    transfer = mover.retrieve([0, 1], [2, 3], stream=s, layerwise=True)
    model.copy_blocks([0, 1], [2, 3])
    for layer in range(4):
        s.wait(transfer.layer(layer))
        assert_same(cache.values[layer].copy(stream=s), model.values[layer])
        if dev.ordinal is None and layer < 3:  # Only the host device is sure to be this lazy.
            assert (bits(cache.keys[3].copy())[2] != bits(model.keys[3])[2]).any()
    with pytest.raises(ValueError, match="layer is 4"):
        transfer.layer(4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.offload([1, 2], [3, 3]), ValueError, "host_blocks has 3 more than once"),
        (lambda m: m.retrieve([1, 2], [3, 3]), ValueError, "blocks has 3 more than once"),
        (lambda m: m.offload([1, 4], [0, 1]), ValueError, r"blocks\[1\] is 4"),
        (lambda m: m.retrieve([0, -1], [1, 2]), ValueError, r"host_blocks\[1\] is -1"),
        (lambda m: m.retrieve([0], [1, 2]), ValueError, "blocks has 2 ids, but host_blocks has 1"),
        (lambda m: m.retrieve([0, 1], [1, 0]), ValueError, "the null block"),
        (lambda m: m.retrieve([0], [1], priority="now"), ValueError, "priority must be"),
        (lambda m: m.retrieve([0], [1], since=time.monotonic() + 9), ValueError, "must be a past"),
        (lambda m: m.retrieve([0], [1], since=np.nan), ValueError, "since is nan"),
        (lambda m: m.retrieve([0], [1], request_id=[]), TypeError, "request_id must be"),
        (lambda m: m.offload(put(m._cache.device, [1]), [1]), TypeError, "must be a list"),
    ],
)
def test_bad_input_raises_before_anything_moves(dev, call, error, message):
    cache, model = cache_pair(dev, null_block=0)
    mover = mover_for(cache)
    with pytest.raises(error, match=message):
        call(mover)
    dev.synchronize()
    assert_cache(cache, model)
    assert not mover._host._chunks[0].array.any()


def test_what_a_failed_retrieve_queued_comes_before_the_callers_next_work(dev, s, monkeypatch):
    cache, _ = cache_pair(dev)
    mover, real = mover_for(cache), Lane._move
    monkeypatch.setattr(Lane, "_move", lambda *args: (real(*args), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        mover.retrieve([0], [1], stream=s)
    fill(cache, 1, 7, s)
    s.synchronize()
    assert bytes_in(cache, 1) == {7}


def test_what_a_mover_refuses(dev, s):
    cache = kv.PagedCache(SPEC, 4, device=dev)
    with pytest.raises(ValueError, match=r"host is for .*float16.* but cache is for .*bfloat16"):
        kv.Mover(cache, kv.HostCache(replace(SPEC, dtype="float16"), 1, device=dev))
    with pytest.raises(MemoryError, match="bytes of host memory"):
        kv.HostCache(SPEC, 2**31 - 1, device=dev)
    mover = mover_for(cache)
    with dev.capture(s), pytest.raises(RuntimeError, match="a transfer cannot be captured"):
        mover.offload([0], [0], stream=s)
    mover._host.close()
    with pytest.raises(ValueError, match="closed"):
        mover.offload([0], [0])


def test_staging_does_not_grow_with_a_transfer(dev):
    cache = kv.PagedCache(SPEC, 1024, device=dev)
    mover = mover_for(cache, 1024)
    mover.offload(range(600), range(600)).wait()
    before = dev._pool.num_driver_allocations
    mover.offload(range(1024), range(1024)).wait()
    assert dev._pool.num_driver_allocations == before


def test_when_the_third_pin_fails_the_rest_are_unpinned(dev, monkeypatch, pinned):
    real, calls = _pinned.Pinning, iter(range(99))

    def flaky(pool, array):
        if next(calls) == 2:
            raise MemoryError("no more")
        return real(pool, array)

    monkeypatch.setattr(_host_cache, "CHUNK_BYTES", SPEC.block_bytes)
    monkeypatch.setattr(_pinned, "Pinning", flaky)
    with pytest.raises(MemoryError, match="no more"):
        kv.HostCache(SPEC, 5, device=dev)
    assert pinned() == 0


@pytest.mark.parametrize("blocks", [[0], []])
def test_closed_and_dropped_pools_give_their_memory_back(dev, s, pinned, blocks):
    cache = kv.PagedCache(SPEC, 4, device=dev)
    for _ in range(20):
        mover_for(cache).offload([0], [0], stream=s).wait()
        assert pinned() <= 4 * SPEC.block_bytes
    host = kv.HostCache(SPEC, 4, device=dev)
    transfer = kv.Mover(cache, host).offload(blocks, blocks, stream=s)
    host.close()
    assert (pinned(), host.nbytes, transfer._layers[-1]._retired) == (0, 0, True)


def test_a_dropped_pool_outlives_its_transfers(dev, s, pinned):
    cache, model = filled(dev)
    mover = mover_for(cache)
    with hold(s):
        mover.offload([0], [1], stream=s)
        mover.retrieve([1], [2], stream=s)
        del mover
        gc.collect()
        kv.HostCache(SPEC, 4, device=dev)
    model.copy_blocks([0], [2])
    assert_cache(cache, model)
    dev.synchronize()
    assert pinned() == 0
