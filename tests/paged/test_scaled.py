"""Pages with scales of their own: int8 and fp8 with one a token and head, and NVFP4."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.testing import ReferenceCache

from ..helpers import (
    LAYOUTS,
    NVFP4,
    SCALED,
    WIDE,
    arrays_of,
    assert_cache,
    assert_same,
    bits,
    cache_pair,
    canary,
    noise,
    normal,
    put,
)
from .helpers import caches_of, draw_ids, draw_rows

each_kind = pytest.mark.parametrize("kind", SCALED)
# The three kernels that store into scaled pages, by the rows that choose them.
each_kernel = pytest.mark.parametrize(
    ("row_dtype", "width"), [("bfloat16", 32), ("float32", 32), ("bfloat16", 272)]
)


def scaled_spec(kind, head_dim=32, heads=2, layers=1, **options):
    return kv.CacheSpec(layers, heads, head_dim, 4, **SCALED[kind], **options)


def zeroed_pair(dev, spec, num_blocks=4, **options):
    return cache_pair(dev, spec, num_blocks, fill=np.zeros, **options)


@given(caches_of(list(SCALED.values())), st.data())
def test_store_and_gather_equal_the_reference(dev, made, data):
    spec, num_blocks, options = made
    cache, model = cache_pair(dev, spec, num_blocks, **options)
    any_slot = st.integers(-1, num_blocks * spec.block_size - 1)
    layer = data.draw(st.integers(0, spec.num_layers - 1))
    slots = data.draw(st.lists(any_slot, unique=True, min_size=1, max_size=9))
    make, dtype = data.draw(st.sampled_from([normal, noise])), data.draw(st.sampled_from(WIDE))
    k, v = (
        make((len(slots) + 1, spec.num_kv_heads, width), dtype, seed) if width else None
        for seed, width in enumerate([spec.head_dim, spec.v_head_dim])
    )
    given_v = None if v is None else draw_rows(data, dev, v)
    cache.store(layer, draw_rows(data, dev, k), given_v, draw_ids(data, dev, slots))
    model.store(layer, k, v, slots)
    assert_cache(cache, model, any_nan=True)

    slots += data.draw(st.lists(any_slot, max_size=3))
    dtype = data.draw(st.sampled_from([None, *WIDE]))
    found = cache.gather(layer, draw_ids(data, dev, slots), dtype=dtype)
    for ours, theirs in zip(found, model.gather(layer, slots, dtype=dtype), strict=True):
        if theirs is None:
            assert ours is None
        else:
            assert_same(ours, theirs, any_nan=True)
    cache.check()


@each_kind
@pytest.mark.parametrize(("tokens", "heads"), [(620, 5), (1762, 7)])
def test_large_stores_equal_the_reference(dev, kind, tokens, heads):
    """A lane takes two heads in the smaller launch, and four in the larger."""
    cache, model = cache_pair(dev, scaled_spec(kind, 128, heads), tokens // 4 + 2)
    k, v = normal((2, tokens, heads, 128))
    slots = np.random.default_rng(0).permutation(tokens + 3)[:tokens]
    for each in cache, model:
        each.store(0, k, v, slots)
    assert_cache(cache, model)


@each_kind
def test_scales_of_every_size_divide_exactly(dev, kind):
    """The GPU divides in steps of its own. Each head has random bits, and ties for its scale."""
    tokens = 64 if dev.ordinal is None else 8192
    largest = np.abs(noise((tokens, 64, 1), "float32"))
    ties = np.array([1, *(np.arange(15) * 8 + 0.5) / 127, *(np.arange(16) + 0.5) / 24], "f")
    with np.errstate(invalid="ignore"):
        k = largest * ties
    options = {"k_scale": 2 ** np.linspace(-60, 60, 64)[None]} if kind == "nvfp4" else {}
    cache, model = zeroed_pair(dev, scaled_spec(kind, heads=64), tokens // 4, **options)
    for each in cache, model:
        each.store(0, k, -k, range(tokens))
    assert_cache(cache, model, any_nan=True)


@each_kernel
def test_int8_rounds_halves_away_from_zero(dev, row_dtype, width):
    cache, _ = zeroed_pair(dev, scaled_spec("int8", width, heads=1))
    k = np.zeros((1, 1, width), row_dtype)
    k[0, 0, :7] = [-254, 1, -1, 3, 5, -5, 0.75]
    cache.store(0, k, k, [0])
    assert cache.keys[0].numpy()[0, 0, 0, :8].tolist() == [-127, 1, -1, 2, 3, -3, 0, 0]
    assert cache.key_scales[0].numpy()[0, 0, 0] == 2


@each_kernel
def test_the_bytes_of_nvfp4(dev, row_dtype, width):
    """Ties go to the even code, and the even element to a byte's low four bits."""
    cache, _ = zeroed_pair(dev, scaled_spec("nvfp4", width, heads=1), k_scale=0.5)
    k = np.zeros((1, 1, width), row_dtype)
    k[0, 0, 16:28] = 2 * np.array([6, -0.5, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5.5, 1.5, -3])
    cache.store(0, k, k, [0])
    assert cache.keys[0].numpy()[0, 0, 0, 8:14].tobytes().hex(" ") == "97 20 42 64 f6 d3"
    assert cache.key_scales[0].numpy()[0, 0, 0, :2].tolist() == [0, 4]
    assert cache.value_scales[0].numpy()[0, 0, 0, :2].tolist() == [0, 2]


@each_kind
@each_kernel
def test_a_row_of_zeros_infinities_or_nans_harms_no_other(dev, kind, row_dtype, width):
    cache, model = cache_pair(dev, scaled_spec(kind, width))
    clean, _ = cache_pair(dev, cache.spec)
    v = normal((4, 2, width), row_dtype)
    k = v.copy()
    k[0, 0], k[1, 0, 3], k[2, 0, 3] = 0, -np.inf, np.nan
    for each, keys in (cache, k), (model, k), (clean, v):
        each.store(0, keys, v, range(4))
    assert_cache(cache, model, any_nan=True)

    (found, values), (usual, _) = (
        [x.numpy() for x in c.gather(0, range(4))] for c in (cache, clean)
    )
    assert_same(values, usual)
    assert_same(found[:, 1], usual[:, 1])
    assert_same(found[3], usual[3])
    assert not found[0, 0].any()
    if kind == "nvfp4":
        assert found[1, 0, 3] == -6 * 448
        assert np.isnan(found[2, 0, :16]).all()
        assert_same(found[1:3, 0, 16:], usual[1:3, 0, 16:])
    else:
        assert np.isnan(found[1:3, 0]).all()


@pytest.mark.parametrize(
    ("kind", "head_bytes", "error"), [("int8", 132, 0.007), ("fp8", 132, 0.027), ("nvfp4", 72, 0.1)]
)
def test_size_and_error(dev, kind, head_bytes, error):
    cache = kv.PagedCache(scaled_spec(kind, 128, layers=3), 4, device=dev)
    assert cache.spec.block_bytes == 3 * 2 * 4 * 2 * head_bytes
    assert sum(array.nbytes for array in arrays_of(cache)) == 4 * cache.spec.block_bytes
    k = normal((16, 2, 128), "float32")
    cache.store(2, k, k, range(16))
    found = cache.gather(2, range(16))[0].numpy()
    assert 0.8 * error < np.linalg.norm(found - k) / np.linalg.norm(k) < error


@each_kind
@each_kernel
@pytest.mark.parametrize("bad", [-2, 16, 2**32])
def test_a_slot_out_of_range_is_refused_or_skipped(dev, kind, row_dtype, width, bad):
    cache, model = cache_pair(dev, scaled_spec(kind, width))
    k = normal((3, 2, width), row_dtype)
    with pytest.raises(ValueError, match=str(bad)):
        cache.store(0, k, k, [1, bad, 2])
    slots = put(dev, np.array([1, bad, 2]))
    cache.store(0, k, k, slots)
    with pytest.raises(IndexError, match=f"slot {bad} was skipped"):
        cache.check()
    model.store(0, k, k, [1, -1, 2])
    assert_cache(cache, model)
    assert_same(cache.gather(0, slots)[1], model.gather(0, [1, -1, 2])[1])
    with pytest.raises(IndexError, match=f"slot {bad} was skipped"):
        cache.check()


@each_kernel
def test_a_bad_static_scale_is_skipped(dev, row_dtype, width):
    spec, k = scaled_spec("nvfp4", width), normal((1, 2, width), row_dtype)
    cache = kv.PagedCache(spec, 1, device=dev, v_scale=put(dev, np.array([[1, 0]], "f4")))
    model = ReferenceCache(spec, 1)
    for each in cache, model:
        each.store(0, k, k, [0])
    for array in arrays_of(model):
        array[:, :, 1] = 0
    assert_cache(cache, model)
    with pytest.raises(ValueError, match=r"a scale on the device was 0\.0"):
        cache.check()


@each_kind
def test_gather_fills_unaligned_rows(dev, kind):
    cache, model = zeroed_pair(dev, scaled_spec(kind))
    k, v = normal((2, 3, 2, 32))
    for each in cache, model:
        each.store(0, k, v, [5, 0, 9])
    expected = canary((2, 2, 2, 35), "float16")
    out = put(dev, expected)
    cache.gather(0, [9, 5], out=(out[0, ..., 1:33], out[1, ..., 1:33]))
    expected[..., 1:33] = model.gather(0, [9, 5], dtype="float16")
    assert_same(out, expected)


@each_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_wrapped_cache_has_the_same_spec_and_pages(dev, kind, layout):
    cache, model = cache_pair(dev, scaled_spec(kind, v_head_dim=16, layers=2), layout=layout)
    scales = {"key_scales": cache.key_scales, "value_scales": cache.value_scales}
    wrapped = kv.PagedCache.wrap(cache.keys, cache.values, layout=layout, **scales)
    assert wrapped.spec == cache.spec
    k, v = normal((2, 2, 32)), normal((2, 2, 16))
    for each in wrapped, model:
        each.store(1, k, v, [13, 2])
    assert_cache(cache, model)


def test_a_cache_without_scales_is_wrapped_the_same_way(dev):
    cache = kv.PagedCache(kv.CacheSpec(1, 1, 16, 4, "uint8"), 1, device=dev)
    scales = {"key_scales": cache.key_scales, "value_scales": cache.value_scales}
    assert kv.PagedCache.wrap(cache.keys, cache.values, **scales).spec == cache.spec


def test_scales_may_lie_within_the_pages(dev):
    """As in vLLM, which keeps each head's scale behind its values."""
    memory = kv.zeros((2, 4, 4, 2, 36), "int8", device=dev)
    values, scales = memory[..., :32], memory.view("float32")[..., 8]
    cache = kv.PagedCache.wrap(
        [values[0]], [values[1]], key_scales=[scales[0]], value_scales=[scales[1]]
    )
    model, (k, v) = ReferenceCache(cache.spec, 4), normal((2, 3, 2, 32))
    for each in cache, model:
        each.store(0, k, v, [0, 7, 6])
        each.copy_blocks([1], [3])
        each.copy_slots([0, 7], [7, 8])
    assert_cache(cache, model)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dtype": "int8"}, TypeError, 'needs scales="token"'),
        ({"dtype": "bfloat16", "scales": "token"}, ValueError, "for int8 and float8_e4m3fn"),
        ({"dtype": NVFP4, "scales": "token"}, ValueError, "for int8 and float8_e4m3fn"),
        ({"dtype": "int8", "scales": "head"}, ValueError, "scales is 'head'"),
        ({"dtype": NVFP4, "head_dim": 72}, ValueError, "head_dim is 72.*multiple of 16"),
        ({"dtype": NVFP4, "v_head_dim": 8}, ValueError, "v_head_dim is 8.*multiple of 16"),
        ({**SCALED["int8"], "head_dim": 513}, ValueError, "takes up to 512"),
        ({**SCALED["fp8"], "latent_dim": 32}, ValueError, "MLA cannot have"),
    ],
)
def test_a_spec_that_a_page_cannot_hold(arguments, error, message):
    sizes = {"num_layers": 1, "num_kv_heads": 1, "head_dim": 64, "block_size": 16}
    with pytest.raises(error, match=message):
        kv.CacheSpec(**sizes | arguments)


def test_bad_input_is_named_and_changes_nothing(dev):
    cache, model = cache_pair(dev, scaled_spec("fp8"))
    codes, wrap = noise((1, 2, 32), "float8_e4m3fn"), kv.PagedCache.wrap
    with pytest.raises(TypeError, match="k is float8_e4m3fn, but must be float32"):
        cache.store(0, codes, codes, [0])
    with pytest.raises(TypeError, match="dtype is float8_e4m3fn, but must be float32"):
        cache.gather(0, [0], dtype="float8_e4m3fn")
    with pytest.raises(ValueError, match=r"k_scale is given.*scaled by token"):
        kv.PagedCache(cache.spec, 1, device=dev, k_scale=2)
    with pytest.raises(ValueError, match="value_scales must be given"):
        wrap(cache.keys, cache.values, key_scales=cache.key_scales)
    with pytest.raises(TypeError, match="int8, which needs key_scales"):
        wrap([cache.keys[0].view("int8")], None)
    with pytest.raises(ValueError, match=r"key_scales\[0\] has shape \(3, 4, 2\)"):
        wrap(cache.keys, None, key_scales=[cache.key_scales[0][1:]])
    with pytest.raises(TypeError, match=r"key_scales\[0\] is int32, but must be float32"):
        wrap(cache.keys, None, key_scales=[cache.key_scales[0].view("int32")])
    assert_cache(cache, model)


def run_prompt(cache, prefix, tokens, rows=None):
    """Open `tokens`, and store `rows` if given. Return the hit's length, and every token's K."""
    size = cache.spec.block_size
    with prefix.open(tokens) as seq:
        slots = (np.array(seq.blocks)[:, None] * size + np.arange(size)).ravel()[: len(tokens)]
        if rows is not None:
            cache.store(0, rows, rows, slots)
            seq.publish(len(tokens))
        return seq.num_cached, cache.gather(0, slots)[0].numpy()


@each_kind
def test_scales_come_back_from_the_host_and_the_disk(dev, kind, tmp_path):
    @contextmanager
    def server(spec):
        cache = kv.PagedCache(spec, 3, device=dev)
        with kv.PrefixCache(cache, model="m", host_bytes=2**20, disk=tmp_path) as prefix:
            yield partial(run_prompt, cache, prefix)

    spec, tokens = scaled_spec(kind), list(range(9))
    rows = normal((9, 2, 32), "float32") * np.arange(1, 10, dtype="f")[:, None, None]
    with server(spec) as serve:
        _, stored = serve(tokens, rows)
        serve([7] * 12, normal((12, 2, 32)))
        hit, found = serve(tokens)
        assert hit == 8
        assert_same(found[:8], stored[:8])
    with server(spec) as serve:
        hit, found = serve(tokens)
        assert hit == 8
        assert_same(found[:8], stored[:8])
    other = replace(spec, dtype="float8_e4m3fn", scales=None if kind == "fp8" else "token")
    with server(other) as serve:
        assert serve(tokens)[0] == 0


@each_kind
def test_a_scaled_group_shares_a_pool(dev, kind):
    specs = [scaled_spec(kind, layers=2), kv.CacheSpec(1, 2, 32, 4, "bfloat16", window=8)]
    pool = kv.CachePool(specs, 2**16, device=dev)
    batch = kv.Batch(kv.PrefixCache(pool, model="m"), 1, 8)
    seq, (k, v) = batch.open(list(range(20))), normal((2, 20, 2, 32))
    batch.poll(wait=True)
    step = batch.commit([seq], [0], [20])
    written = [
        (cache, layer, group.slot_mapping)
        for cache, group in zip(pool.caches, step.groups, strict=True)
        for layer in range(cache.spec.num_layers)
    ]
    for cache, layer, slots in written:
        cache.store(layer, k, v, slots)
    for cache, layer, slots in written:
        model = ReferenceCache(cache.spec, 5)
        model.store(0, k, v, range(20))
        for ours, theirs in zip(
            cache.gather(layer, slots), model.gather(0, range(20)), strict=True
        ):
            assert_same(ours, theirs)
    assert bits(pool.caches[0].key_scales[1]).any()
