"""What a transfer waits for, and what it may pass."""

import threading
import time
from dataclasses import replace

import pytest

import kvcuda as kv
from kvcuda.offload._host_cache import body_of
from kvcuda.offload._mover import queue_transfer
from kvcuda.testing import hold

from ..helpers import SPEC, assert_same, bits, cache_pair
from ..paged.helpers import filled
from .helpers import bytes_in, fill, mover_for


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
    assert (set(body_of(host, 0)), bytes_in(second, block)) == ({0xAA}, {0})


@pytest.mark.parametrize("how", ["wrap", "pool"])
def test_an_offload_follows_a_retrieve_into_a_cache_that_shares_its_memory(dev, s, how):
    (first, second), block = sharing_memory(dev, how)
    host = kv.HostCache(SPEC, 2, device=dev)
    body_of(host, 0)[:] = 0xBB
    with hold(s):
        kv.Mover(second, host).retrieve([0], [block], stream=s)
        offloaded = kv.Mover(first, host).offload([1], [1])
    offloaded.wait()
    assert set(body_of(host, 1)) == {0xBB}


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
