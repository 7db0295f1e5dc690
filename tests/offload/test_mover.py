"""What a Mover moves, and what it refuses."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

import kvcuda as kv
from kvcuda.offload import _host_cache
from kvcuda.offload._link import TransferQueue

from ..helpers import LAYOUTS, SPEC, assert_cache, cache_pair, put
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
    mover, real = mover_for(cache), TransferQueue._move
    monkeypatch.setattr(TransferQueue, "_move", lambda *args: (real(*args), 1 / 0))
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
