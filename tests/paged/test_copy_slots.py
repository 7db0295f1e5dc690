"""`copy_slots`: single tokens, as if every source were read first."""

import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.testing import ReferenceCache, hold

from ..helpers import LAYOUTS, assert_cache, assert_same, noise, put
from .helpers import PACKINGS, caches, draw_ids, filled

SMALL = kv.CacheSpec(2, 3, 8, 16, "bfloat16", v_head_dim=16)
MOST_IN_SHARED_MEMORY = 3072


def test_the_reference_reads_every_source_first():
    model = ReferenceCache(kv.CacheSpec(1, 1, 1, 2, "float32"), 4, null_block=0)
    model.keys[0].flat = model.values[0].flat = range(8)
    model.copy_slots([2, 3, 4, 7, -1, 6, 0], [3, 4, 2, 1, 5, -1, 7])
    for part in model.keys[0], model.values[0]:
        assert part.ravel().tolist() == [0, 1, 4, 2, 3, 5, 6, 0]


@given(caches(), st.data())
def test_equals_the_reference(dev, made, data):
    spec, num_blocks, options = made
    cache, model = filled(dev, spec, num_blocks, **options)
    any_slot = st.integers(-1, num_blocks * spec.block_size - 1)
    dst = data.draw(st.lists(any_slot, unique=True))
    independent = st.lists(any_slot, min_size=len(dst), max_size=len(dst))
    src = data.draw(st.permutations(dst) | independent)
    cache.copy_slots(draw_ids(data, dev, src), draw_ids(data, dev, dst), stream=dev.stream())
    model.copy_slots(src, dst)
    assert_cache(cache, model)
    cache.check()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [2, 33, 385, 1537, MOST_IN_SHARED_MEMORY, 3073])
def test_a_cycle_of_any_length_equals_the_reference(dev, s, layout, count):
    cache, model = filled(dev, SMALL, 200, layout=layout)
    src = np.random.default_rng(count).permutation(200 * 16)[:count]
    cache.copy_slots(src, np.roll(src, 1), stream=s)
    model.copy_slots(src, np.roll(src, 1))
    assert_cache(cache, model)


@pytest.mark.parametrize(("count", "head_dim"), [(70_000, 16), (2**20 + 1, 1)])
def test_a_long_shift_equals_the_reference(dev, s, count, head_dim):
    """With the most pairs, the buffer has room for fewer thread blocks than there are tasks."""
    spec = kv.CacheSpec(1, 2, head_dim, 16, "float16")
    cache, model = filled(dev, spec, count // 16 + 1)
    cache.copy_slots(*put(dev, np.arange(count), np.arange(count) + 1), stream=s)
    model.copy_slots(np.arange(count), np.arange(count) + 1)
    assert_cache(cache, model)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_wrapped_cache_with_gaps(dev, s, packing):
    shape_of, split = PACKINGS[packing]
    expected = noise(shape_of(4, 16, 2, 32))
    memory = put(dev, expected)
    cache = kv.PagedCache.wrap(*([part] for part in split(memory)))
    src, dst = [63, 17, 5], [17, 5, 40]
    cache.copy_slots(src, dst, stream=s)
    for part in split(expected):
        part[np.divmod(dst, 16)] = part[np.divmod(src, 16)]
    assert_same(memory, expected)


@pytest.mark.parametrize("on_device", [False, True])
def test_skipped_pairs_conflict_with_nothing(dev, s, on_device):
    cache, model = filled(dev, null_block=0)
    pairs = [-1, -1, 20, 21, 22, 23, 3], [30, 30, 30, 5, 5, -1, 40]
    cache.copy_slots(*(put(dev, *pairs) if on_device else pairs), stream=s)
    cache.copy_slots([], [], stream=s)
    model.copy_slots([20, 3], [30, 40])
    assert_cache(cache, model)
    cache.check()


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        ([0, 1], [2], "src has 2 slots, but dst has 1"),
        ([0, 1], [2, 2], "dst has 2 more than once"),
        ([2, 1], [2, 2], "dst has 2 more than once"),
        ([0, 64], [1, 2], r"src\[1\] is 64"),
        ([0, 1], [1, -2], r"dst\[1\] is -2"),
        ([0], [2**32 + 1], r"dst\[0\] is 4294967297"),
    ],
)
def test_bad_pairs_raise_before_anything_moves(dev, s, src, dst, message):
    cache, model = filled(dev)
    with pytest.raises(ValueError, match=message):
        cache.copy_slots(src, dst, stream=s)
    assert_cache(cache, model)


@pytest.mark.parametrize("bad", [64, -2, 2**32 + 2])
@pytest.mark.parametrize("side", [0, 1])
def test_bad_slots_on_the_device_are_skipped(dev, s, side, bad):
    cache, model = filled(dev)
    pairs = np.array([[0, 3], [1, 2]])
    pairs[side, 1] = bad
    cache.copy_slots(*put(dev, *pairs), stream=s)
    with pytest.raises(IndexError, match=f"slot {bad} was skipped"):
        cache.check()
    model.copy_slots([0], [1])
    assert_cache(cache, model)


@pytest.mark.parametrize("count", [8, MOST_IN_SHARED_MEMORY + 1])
def test_a_replay_reads_new_slots(dev, s, count):
    cache, model = filled(dev, SMALL, 200)
    src, dst = put(dev, np.full(count, -1), np.full(count, -1))
    with dev.capture(s) as graph:
        cache.copy_slots(src, dst, stream=s)
        with pytest.raises(RuntimeError, match="dst is on the host"):
            cache.copy_slots(src, range(count), stream=s)
    for shift in 1, 3:
        pairs = np.arange(count) + shift, np.arange(count)
        src.copy_from(pairs[0], stream=s)
        dst.copy_from(pairs[1], stream=s)
        graph.replay(stream=s)
        model.copy_slots(*pairs)
        assert_cache(cache, model)


def test_the_runtimes_graph_keeps_the_temporary_buffer(gpu):
    cupy = pytest.importorskip("cupy")
    cache, model = filled(gpu, SMALL, 200)
    pairs = np.arange(3199) + 1, np.arange(3199)
    src, dst = put(gpu, *pairs)
    stream = cupy.cuda.Stream(non_blocking=True)
    gc.collect()
    gpu.trim()
    stream.begin_capture()
    cache.copy_slots(src, dst, stream=stream)
    graph = stream.end_capture()
    assert gpu._pool.spare_bytes == 0
    graph.launch(stream)
    stream.synchronize()
    model.copy_slots(*pairs)
    assert_cache(cache, model)


@pytest.mark.parametrize("count", [8, MOST_IN_SHARED_MEMORY + 1])
def test_steps_neither_allocate_nor_wait(dev, s, count):
    cache, model = filled(dev, SMALL, 200)
    pairs = np.arange(count) + 1, np.arange(count)

    def steps():
        with hold(s):
            for _ in range(5):
                cache.copy_slots(*pairs, stream=s)
                model.copy_slots(*pairs)
        s.synchronize()

    steps()
    allocations = dev._pool.num_driver_allocations
    steps()
    assert dev._pool.num_driver_allocations == allocations
    assert_cache(cache, model)
