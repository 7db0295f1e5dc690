"""Caches of opaque uint8 rows, and caches with no V."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv

from ..helpers import LAYOUTS, assert_cache, assert_same, noise, put
from .helpers import draw_ids, draw_rows, filled

INDEX = kv.CacheSpec(2, 1, 132, 16, "uint8", v_head_dim=0)


@st.composite
def specs(draw):
    dtype = draw(st.sampled_from(["uint8", "uint8", "bfloat16", "float8_e4m3fn"]))
    return kv.CacheSpec(
        draw(st.integers(1, 2)),
        draw(st.integers(1, 3)),
        draw(st.sampled_from([1, 6, 16, 132])),
        draw(st.sampled_from([1, 4, 16])),
        dtype,
        v_head_dim=draw(st.sampled_from([0, 5, 32])) if dtype == "uint8" else 0,
    )


@given(specs(), st.sampled_from(LAYOUTS), st.data())
def test_every_call_equals_the_reference(dev, spec, layout, data):
    scale = {"k_scale": 0.5} if spec.dtype.name == "float8_e4m3fn" else {}
    cache, model = filled(dev, spec, 4, layout=layout, **scale)
    assert len(cache.values) == len(model.values) == (spec.num_layers if spec.v_head_dim else 0)
    dtype = spec.dtype if spec.dtype == np.uint8 else data.draw(st.sampled_from([spec.dtype, "f"]))
    converts, layer = dtype != spec.dtype, spec.num_layers - 1
    any_slot = st.integers(-1, 4 * spec.block_size - 1)

    slots = data.draw(st.lists(any_slot, unique=True))
    k, v = (
        noise((len(slots), spec.num_kv_heads, width), dtype, width) if width else None
        for width in (spec.head_dim, spec.v_head_dim)
    )
    given_v = None if v is None else draw_rows(data, dev, v)
    cache.store(layer, draw_rows(data, dev, k), given_v, draw_ids(data, dev, slots))
    model.store(layer, k, v, slots)
    sources = data.draw(st.lists(any_slot, min_size=len(slots), max_size=len(slots)))
    for each in cache, model:
        each.copy_slots(sources, slots[::-1])
        each.copy_blocks([1], [0])
    mover = kv.Mover(cache, kv.HostCache(spec, 1, device=dev))
    mover.offload([2], [0])
    mover.retrieve([0], [3]).wait()
    model.copy_blocks([2], [3])

    assert_cache(cache, model, any_nan=converts)
    found, expected = (each.gather(layer, slots, dtype=dtype) for each in (cache, model))
    assert_same(found[0], expected[0], any_nan=converts)
    if spec.v_head_dim:
        assert_same(found[1], expected[1])
    else:
        assert found[1] is expected[1] is None
    cache.check()


def test_a_wrapped_cache_with_no_v(dev, s):
    cache = kv.PagedCache(INDEX, 2, device=dev)
    wrapped = kv.PagedCache.wrap(cache.keys, None)
    assert (wrapped.spec, wrapped.values, INDEX.block_bytes) == (INDEX, (), 2 * 16 * 132)
    k, out = noise((2, 132), "uint8"), kv.empty((2, 132), "uint8", device=dev)
    wrapped.store(1, k.tolist(), None, [3, 20], stream=s)
    assert cache.gather(1, [3, 20], out=(out, None), stream=s) == (out, None)
    assert_same(out, k)


def test_rows_with_no_v_cross_a_session(dev):
    source, model = filled(dev, INDEX, 2)
    target = kv.PagedCache(kv.CacheSpec(2, 1, 132, 4, "uint8", v_head_dim=0), 8, device=dev)
    with kv.Endpoint(source, "p", model="m") as p, kv.Endpoint(target, "d", model="m") as d:
        p.connect(d.address)
        p.send([0, 1], "d", request_id=1)
        d.recv(range(8), "p", request_id=1).wait()
    assert_same(target.keys[1], model.keys[1].reshape(8, 4, 1, 132))


def test_what_such_caches_refuse(dev):
    cache, model = filled(dev, INDEX, 2)
    k, wide = put(dev, noise((1, 1, 132), "uint8"), noise((1, 1, 132), "float16"))
    with pytest.raises(TypeError, match="k is float16, but a uint8 cache converts nothing"):
        cache.store(0, wide, None, [0])
    with pytest.raises(TypeError, match="dtype is float32, but a uint8 cache converts nothing"):
        cache.gather(0, [0], dtype="float32")
    with pytest.raises(TypeError, match="v must be None, since this cache has no V"):
        cache.store(0, k, k, [0])
    with pytest.raises(TypeError, match=r"out\[1\] must be None"):
        cache.gather(0, [0], out=(k, k))
    assert_cache(cache, model)

    with_v = kv.PagedCache(kv.CacheSpec(1, 1, 132, 16, "float16"), 1, device=dev)
    with pytest.raises(TypeError, match="v is None, but this cache has a V"):
        with_v.store(0, wide, None, [0])
    with pytest.raises(TypeError, match="k is uint8, but a float16 cache takes its own dtype"):
        with_v.store(0, k, k, [0])
    with pytest.raises(
        ValueError, match="only fp8 and NVFP4 have static scales, and this is uint8"
    ):
        kv.PagedCache(INDEX, 1, device=dev, k_scale=2)
    with pytest.raises(ValueError, match="a cache with no V has one row"):
        kv.PagedCache(
            kv.CacheSpec(1, 1, 8, 1, "float8_e5m2", v_head_dim=0), 1, device=dev, v_scale=2
        )
