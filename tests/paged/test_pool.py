"""How a CachePool cuts its memory, and the caches that are views of it."""

import gc
import re
import weakref
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.paged._base import pool_of
from kvcuda.paged._copies import copy_or_zero
from kvcuda.paged._pool import _choose_units
from kvcuda.testing import ReferenceCache

from ..helpers import LAYOUTS, assert_cache, assert_same, bits, noise, put, rows
from .helpers import QWEN3_NEXT, STATE, assert_planes, fill_planes
from .pools import MODELS, fills, groups, model

FULL = kv.CacheSpec(2, 2, 8, 4, "bfloat16")
LOCAL = replace(FULL, num_layers=5, window=6)
FP8 = replace(FULL, dtype="float8_e4m3fn")


def least_bytes(specs):
    with pytest.raises(ValueError, match="too few for one block of each group") as refusal:
        kv.CachePool(specs, 0, device="cpu")
    return int(re.search(r"takes ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def memory_of(pool):
    return pool.caches[0]._pool_memory._bytes


@given(groups(), st.sampled_from(LAYOUTS), st.sampled_from([1, 1.3, 4, 30]), st.data())
def test_a_block_lies_within_its_unit_and_apart_from_its_neighbours(
    dev, specs, layout, scale, data
):
    nbytes = int(least_bytes(specs) * scale)
    pool = kv.CachePool(specs, nbytes, device=dev, layout=layout)
    units, memory, s = pool._units, memory_of(pool), dev.stream()
    head = pool.nbytes - units.num_units * units.unit_bytes
    has_window = any(getattr(spec, "window", None) for spec in specs)
    assert nbytes - units.unit_bytes < pool.nbytes == memory.nbytes <= nbytes
    assert units.num_units >= len(specs)
    assert not memory.numpy().any()
    for group, (cache, spec) in enumerate(zip(pool.caches, specs, strict=True)):
        first, count = units.first_block[group], units.blocks_per_unit[group]
        assert first == (has_window and isinstance(spec, kv.CacheSpec))
        assert (cache.spec, cache.null_block) == (spec, 0 if first else None)
        assert cache.num_blocks == first + units.num_units * count
        views = cache._planes.views
        assert all(view.ptr % 16 == 0 for view in views)

        # The unit's blocks do not overlap if setting them changes as many bytes as they have.
        unit = data.draw(st.integers(0, units.num_units - 1))
        blocks = range(first + unit * count, first + (unit + 1) * count)
        for view in views:
            part = view[blocks.start : blocks.stop]
            part.copy_from(np.frombuffer(b"\xff" * view.dtype.itemsize, view.dtype), stream=s)
        changed = np.flatnonzero(memory.numpy())
        assert len(changed) == count * spec.block_bytes
        assert set((changed - head) // units.unit_bytes) == {unit}
        copy_or_zero(cache._planes, [-1] * count, blocks, s)
        assert not memory.numpy().any()

        memory[head:].copy_from(0xFF, stream=s)
        assert not any(bits(view[:first]).any() for view in views)
        memory.copy_from(0, stream=s)


@given(groups())
def test_the_least_size_that_the_error_names_is_the_least(specs):
    least = least_bytes(specs)
    assert kv.CachePool(specs, least, device="cpu").nbytes == least
    with pytest.raises(ValueError, match=f"which takes {least:,}"):
        kv.CachePool(specs, least - 1, device="cpu")


@pytest.mark.parametrize("name", MODELS)
def test_real_models_fill_small_aligned_units(name):
    specs = MODELS[name]
    units, largest = _choose_units(specs, 20 << 30), max(spec.block_bytes for spec in specs)
    assert min(fills(units, specs)) >= 0.97
    assert units.unit_bytes // largest == {"Gemma 3": 3, "DeepSeek V3.2": 2}.get(name, 1)
    assert all(units.unit_bytes % (256 * count) == 0 for count in units.blocks_per_unit)


@given(st.lists(st.tuples(st.integers(1, 80), st.integers(1, 16)), min_size=1, max_size=3))
def test_a_large_pool_fills_its_units_well(shapes):
    specs = model(*((layers, heads, 128, None) for layers, heads in shapes))
    assert min(fills(_choose_units(specs, 60 << 30), specs)) >= 0.97


def test_a_small_pool_has_more_units_that_are_filled_less_well():
    specs = MODELS["Gemma 3"]
    units = _choose_units(specs, 20 * specs[1].block_bytes)
    assert (units.blocks_per_unit, units.num_units) == ((5, 1), 18)
    assert _choose_units((FULL, FULL), 3 * FULL.block_bytes).num_units == 3


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_takes_every_call_of_a_cache(dev, s, layout):
    scale = {"k_scale": [0.5, 2.0]}
    pool = kv.CachePool(
        [STATE, LOCAL, FP8], 30_000, device=dev, layout=layout, k_scale={2: scale["k_scale"]}
    )
    for cache, options in (pool.caches[1], {}), (pool.caches[2], scale):
        memory_of(pool).copy_from(0, stream=s)
        reference = ReferenceCache(
            cache.spec, cache.num_blocks, layout=layout, null_block=0, **options
        )
        last = cache.num_blocks * 4 - 1
        slots, (k, v) = [last, 1, 5, -1, 10], rows(5, cache.spec, "bfloat16")
        for each, stream in (cache, {"stream": s}), (reference, {}):
            each.store(1, k, v, slots, **stream)
            each.copy_slots([5, last, 10], [6, 5, 2], **stream)
            each.copy_blocks([1, 2], [3, 0], **stream)
        mover = kv.Mover(cache, kv.HostCache(cache.spec, 1, device=dev))
        mover.offload([cache.num_blocks - 1], [0], stream=s)
        s.wait(mover.retrieve([0], [4]))
        reference.copy_blocks([cache.num_blocks - 1], [4])
        assert_cache(cache, reference, any_nan=True)
        assert_same(cache.gather(1, slots, stream=s)[1], reference.gather(1, slots)[1], True)
        wrapped = kv.PagedCache.wrap(cache.keys, cache.values, layout=layout)
        assert_cache(wrapped, reference, any_nan=True)


def test_states_in_a_pool_are_copied_and_offloaded(dev, s):
    cache = kv.CachePool([FULL, STATE], 20_000, device=dev, layout="HPND").caches[1]
    assert cache.arrays["ssm"][2].shape == (cache.num_slots, 2, 4, 4)
    planes, mover = fill_planes(cache), kv.Mover(cache, kv.HostCache(STATE, 1, device=dev))
    copy_or_zero(cache._planes, [3], [0], s)
    mover.offload([0], [0], stream=s)
    mover.retrieve([0], [5]).wait()
    for plane in planes:
        plane[[0, 5]] = plane[3]
    assert_planes(cache, planes)


@pytest.mark.long
def test_a_pool_over_4_gib(dev, s):
    pool = kv.CachePool([*MODELS["Gemma 3"], QWEN3_NEXT], 2**32 + 2**29, device=dev)
    for cache in pool.caches[:2]:
        layer, last = cache.spec.num_layers - 1, cache.num_blocks - 1
        assert cache.keys[0][last].ptr - cache.keys[0].ptr > 2**32
        k, v = rows(2, cache.spec)
        cache.store(layer, k, v, put(dev, [last * 16, last * 16 + 15]), stream=s)
        cache.copy_slots([last * 16 + 15], [last * 16 + 1], stream=s)
        cache.copy_blocks([last], [1], stream=s)
        copy_or_zero(cache._planes, [1], [last - 1], s)
        assert_same(cache.gather(layer, [last * 16 - 16, last * 16 - 15], stream=s)[1], v)
        assert_same(cache.keys[layer][last - 1, :2], k)
    states, state = pool.caches[2], noise((32, 128, 128), "float32")
    states.arrays["ssm"][35][-1].copy_from(state, stream=s)
    copy_or_zero(states._planes, [states.num_slots - 1], [states.num_slots - 2], s)
    assert_same(states.arrays["ssm"][35][-2], state)
    del pool, cache, states
    s.synchronize()
    dev.trim()


def test_caches_know_their_pool_and_nothing_waits_for_the_collector(dev):
    assert pool_of(kv.PagedCache(FULL, 1, device=dev)) is None
    gc.disable()
    try:
        pool = kv.CachePool([FULL, STATE], 20_000, device=dev)
        assert all(pool_of(cache) is pool for cache in pool.caches)
        kept, units, memory = pool.caches[1], pool._units, weakref.ref(memory_of(pool))
        del pool
        again = pool_of(kept)
        assert (again.caches[1], again._units, memory_of(again)) == (kept, units, memory())
        assert pool_of(again.caches[0]) is again
        del kept, again
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("specs", "options", "error", "message"),
    [
        ([], {}, ValueError, "specs has 0 groups"),
        ([FULL] * 17, {}, ValueError, "specs has 17 groups, but must have 1 to 16"),
        (FULL, {}, TypeError, "specs must be a list"),
        ([FULL, 3], {}, TypeError, r"specs\[1\] must be a CacheSpec or a StateSpec"),
        (
            [FULL, STATE, replace(FULL, block_size=8)],
            {},
            ValueError,
            r"share one block_size, but it is 4 in specs\[0\], 8 in specs\[2\]",
        ),
        ([FULL, FULL], {"nbytes": 1023}, ValueError, "1,023 bytes are too few .* takes 1,024"),
        ([FULL], {"nbytes": 2**40}, ValueError, r"would give specs\[0\] .* slots, over"),
        ([FULL], {"nbytes": 1e6}, TypeError, "nbytes must be an integer"),
        ([QWEN3_NEXT], {"nbytes": 2**49}, MemoryError, "out of memory"),
        ([STATE], {"layout": "NDH"}, ValueError, "layout must be one of"),
        ([FP8, FULL], {"k_scale": 0.5}, TypeError, "k_scale must be a list or a dict by group"),
        ([FP8, FULL], {"k_scale": [0.5]}, ValueError, "k_scale has 1 entries, for 2 groups"),
        ([FP8, STATE], {"v_scale": [2, 2]}, ValueError, r"v_scale\[1\] is given, but only fp8"),
        ([FP8], {"k_scale": {1: 2}}, ValueError, "a group in k_scale is 1"),
        ([FP8], {"k_scale": [0]}, ValueError, "k_scale is 0"),
    ],
)
def test_a_bad_pool(dev, specs, options, error, message):
    with pytest.raises(error, match=message):
        kv.CachePool(specs, **{"nbytes": 20_000, **options}, device=dev)
