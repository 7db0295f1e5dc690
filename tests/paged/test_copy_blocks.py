"""`copy_blocks`: whole blocks, within one cache."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv

from ..helpers import LAYOUTS, assert_cache, put
from .helpers import caches, draw_ids, filled


@given(caches(), st.data())
def test_equals_the_reference(dev, made, data):
    spec, num_blocks, options = made
    cache, model = filled(dev, spec, num_blocks, **options)
    blocks = data.draw(st.permutations(range(num_blocks)))
    cut = data.draw(st.integers(0, num_blocks))
    dst = [*blocks[:cut], -1]
    src = [data.draw(st.sampled_from([*blocks[cut:], -1])) for _ in dst]
    cache.copy_blocks(draw_ids(data, dev, src), draw_ids(data, dev, dst), stream=dev.stream())
    model.copy_blocks(src, dst)
    assert_cache(cache, model)
    cache.check()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pages_larger_than_a_thread_block(dev, s, layout):
    spec = kv.CacheSpec(2, 8, 128, 50, "bfloat16", v_head_dim=64)
    cache, model = filled(dev, spec, 4, layout=layout)
    cache.copy_blocks([3, 3, 1], [0, 2, 1], stream=s)
    model.copy_blocks([3, 3], [0, 2])
    assert_cache(cache, model)


def test_skipped_pairs_conflict_with_nothing(dev, s):
    cache, model = filled(dev, null_block=0)
    cache.copy_blocks([-1, -1, 1, 2], [3, 3, 2, 0], stream=s)
    model.copy_blocks([1], [2])
    assert_cache(cache, model)


@pytest.mark.parametrize(
    ("src", "dst", "message"),
    [
        ([0, 1], [2], "src has 2 blocks, but dst has 1"),
        ([0, 1], [2, 2], "dst has 2 more than once"),
        ([0, 1], [1, 2], "block 1 is in both src and dst"),
        ([0, 1], [1, 0], "is in both src and dst"),
        ([0, 4], [1, 2], r"src\[1\] is 4"),
        ([0], [2**32 + 1], r"dst\[0\] is 4294967297"),
    ],
)
def test_bad_pairs_raise_before_anything_moves(dev, s, src, dst, message):
    cache, model = filled(dev)
    with pytest.raises(ValueError, match=message):
        cache.copy_blocks(src, dst, stream=s)
    assert_cache(cache, model)


@pytest.mark.parametrize(("src", "dst"), [([0, 4], [1, 2]), ([0, 3], [1, 2**32 + 2])])
def test_bad_ids_on_the_device_are_skipped(dev, s, src, dst):
    cache, model = filled(dev)
    cache.copy_blocks(*put(dev, src, dst), stream=s)
    with pytest.raises(IndexError, match=f"block {max(src + dst)} was skipped"):
        cache.check()
    model.copy_blocks([0], [1])
    assert_cache(cache, model)
