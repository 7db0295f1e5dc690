"""`store` and `gather`: results, bad input, and the lifetime of operands."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.testing import ReferenceCache, hold

from ..helpers import (
    LAYOUTS,
    SPEC,
    WIDE,
    assert_cache,
    assert_same,
    cache_pair,
    canary,
    noise,
    put,
    rows,
)
from ..marks import long
from .helpers import PACKINGS, caches, draw_ids, draw_rows


@given(caches(), st.data())
def test_store_and_gather_equal_the_reference(dev, made, data):
    spec, num_blocks, options = made
    cache, model = cache_pair(dev, spec, num_blocks, **options)
    s = dev.stream()
    any_slot = st.integers(-1, num_blocks * spec.block_size - 1)
    any_dtype = st.sampled_from([spec.dtype, *map(np.dtype, WIDE)])
    converted = False
    for seed in range(2):
        layer = data.draw(st.integers(0, spec.num_layers - 1))
        slots, dtype = data.draw(st.lists(any_slot, unique=True)), data.draw(any_dtype)
        k, v = rows(len(slots) + data.draw(st.integers(0, 2)), spec, dtype, seed)
        given_k, given_v = draw_rows(data, dev, k), draw_rows(data, dev, v)
        cache.store(layer, given_k, given_v, draw_ids(data, dev, slots), stream=s)
        model.store(layer, k, v, slots)
        converted |= dtype != spec.dtype

        slots, dtype = data.draw(st.lists(any_slot)), data.draw(any_dtype)
        found = cache.gather(layer, draw_ids(data, dev, slots), dtype=dtype, stream=s)
        for ours, theirs in zip(found, model.gather(layer, slots, dtype=dtype), strict=True):
            assert_same(ours, theirs, any_nan=converted or dtype != spec.dtype)
    assert_cache(cache, model, any_nan=converted)
    cache.check()


@pytest.mark.usefixtures("whole_gpu")
@pytest.mark.parametrize("layout", ["NHD", long("HND"), long("HPND")])
def test_a_cache_over_4_gib(dev, s, layout):
    blocks, slots = 131_073, [1_048_575, 1_048_576, 2_097_151, 2_097_152]
    spec = replace(SPEC, v_head_dim=8)
    cache = kv.PagedCache(spec, blocks, device=dev, layout=layout)
    assert cache.keys[0].nbytes > 2**32
    for seed, index_type in enumerate(["int32", "int64"]):
        k, v = rows(4, spec, seed=seed)
        given = put(dev, np.array(slots, index_type))
        cache.store(0, k, v, given, stream=s)
        for ours, theirs in zip(cache.gather(0, given, stream=s), (k, v), strict=True):
            assert_same(ours, theirs)
    cache.copy_blocks([131_072], [131_070], stream=s)
    assert_same(cache.gather(0, [131_070 * 16], stream=s)[0], k[3:])
    for layer, stored in (cache.keys[0], k), (cache.values[0], v):
        words, step = layer.reshape(-1).view("uint64"), 2**24
        changed = sum(
            np.count_nonzero(words[i:][:step].numpy()) for i in range(0, len(words), step)
        )
        assert changed == 5 * stored[0].nbytes // 8
    del cache, layer, words
    dev.trim()


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("slots", "null_block"), [([21, -1, 23, -1], None), ([21, 0, 23, 0], 0)])
def test_padding_changes_nothing(dev, s, slots, null_block, on_device):
    cache, model = cache_pair(dev, null_block=null_block)
    k, v = rows(4)
    k[1::2] = v[1::2] = np.nan
    cache.store(0, k, v, put(dev, slots) if on_device else slots, stream=s)
    model.keys[0][1, [5, 7]], model.values[0][1, [5, 7]] = k[::2], v[::2]
    assert_cache(cache, model)
    cache.check()


def test_extra_rows_are_left_and_no_tokens_is_nothing(dev, s):
    cache, model = cache_pair(dev)
    k, v = rows(8)
    cache.store(0, k, v, [0, 1, 2, 3, 4], stream=s)
    for nothing in [], np.array([]), kv.empty(0, "int32", device=dev):
        cache.store(0, k, v, nothing, stream=s)
        cache.store(0, k[:0], v[:0], nothing, stream=s)
        assert cache.gather(0, nothing, stream=s)[0].shape == (0, 8, 128)
    model.keys[0][0, :5], model.values[0][0, :5] = k[:5], v[:5]
    assert_cache(cache, model)


@pytest.mark.parametrize(
    ("bad", "dtype"),
    [(64, "i4"), (-2, "i4"), (64, "i8"), (2**32 + 5, "i8"), (2**32 - 1, "i8"), (5 - 2**63, "i8")],
)
def test_a_slot_out_of_range_is_refused_or_skipped(dev, s, bad, dtype):
    cache, model = cache_pair(dev)
    k, v = rows(2)
    for slots in [7, bad], np.array([7, bad], dtype):
        with pytest.raises(ValueError, match=rf"slots\[1\] is {bad}.* 63"):
            cache.store(0, k, v, slots, stream=s)
    assert_cache(cache, model)

    cache.store(0, k, v, put(dev, slots), stream=s)
    with pytest.raises(IndexError, match=f"slot {bad} "):
        cache.check()
    cache.check()
    model.store(0, k, v, [7])
    assert_cache(cache, model)

    found = cache.gather(0, put(dev, slots), stream=s)
    assert_same(found[0], model.gather(0, [7, -1])[0])
    with pytest.raises(IndexError):
        cache.check()


@pytest.mark.parametrize("head_dim", [1, 7, 46, 72, 80, 576])
def test_vector_width_follows_every_pointer(dev, s, head_dim):
    spec, slots = replace(SPEC, num_kv_heads=2, head_dim=head_dim, v_head_dim=head_dim), [40, 3, 17]
    k, v = rows(3, spec)
    model = ReferenceCache(spec, 4)
    model.keys[0][...] = model.values[0][...] = canary((), spec.dtype)
    blank = model.keys[0].copy()
    model.store(0, k, v, slots)

    def framed(array, offset):
        edge = canary(8, array.dtype)
        return np.concatenate([edge[: offset // 2], array.ravel(), edge])

    for shifted, offset in [(i, offset) for i in range(6) for offset in (2, 4, 8)]:
        before = [k, v, blank, blank, blank[0, :3], blank[0, :3]]
        offsets = [offset * (i == shifted) for i in range(6)]
        frames = [put(dev, framed(*pair)) for pair in zip(before, offsets, strict=True)]
        views = [
            frame[at // 2 : -8].reshape(array.shape)
            for frame, at, array in zip(frames, offsets, before, strict=True)
        ]
        cache = kv.PagedCache.wrap([views[2]], [views[3]])
        cache.store(0, views[0], views[1], slots, stream=s)
        cache.gather(0, slots, out=views[4:], stream=s)
        after = [k, v, model.keys[0], model.values[0], k, v]
        for frame, array, at in zip(frames, after, offsets, strict=True):
            assert_same(frame, framed(array, at))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packing", PACKINGS)
def test_fused_rows_into_a_wrapped_cache(dev, s, packing, layout):
    shape_of, split = PACKINGS[packing]
    # Pages, tokens and heads are all 16, so only the declared layout tells them apart.
    expected = canary(shape_of(16, 16, 16, 32), "bfloat16")
    memory = put(dev, expected)
    cache = kv.PagedCache.wrap(*([part] for part in split(memory)), layout=layout)
    qkv, wide = noise((5, 96 * 32)), noise((5, 16, 64), seed=1)
    k, v = qkv[:, 64 * 32 : 80 * 32].reshape(5, 16, 32), wide[..., 32:]
    given_k, given_v = put(dev, qkv)[:, 64 * 32 : 80 * 32].reshape(5, 16, 32), put(dev, wide)
    slots = put(dev, [250, 1, 18, 33, 100])
    allocations = dev._pool.num_driver_allocations, dev._pool.spare_bytes
    cache.store(0, given_k, given_v[..., 32:], slots, stream=s)
    assert dev._pool.num_driver_allocations == allocations[0]
    assert dev._pool.spare_bytes >= allocations[1], "a hidden copy took memory"
    cache.copy_blocks([15], [4], stream=s)

    to_pnhd = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "HPND": (1, 2, 0, 3)}[layout]
    for part, new in zip(split(expected), (k, v), strict=True):
        part = part.transpose(to_pnhd)
        part[np.divmod(slots.numpy(), 16)] = new
        part[4] = part[15]
    assert_same(memory, expected)


def test_mla_keeps_one_row_from_two_parts(dev, s):
    spec = kv.CacheSpec(2, 1, 576, 16, "bfloat16", latent_dim=512)
    cache = kv.PagedCache(spec, 4, device=dev)
    latent, rotary = noise((3, 512)), noise((3, 64), seed=1)
    cache.store(1, latent, rotary, [16, 17, 18], stream=s)
    assert_same(cache.keys[1][1, :3, 0], np.hstack([latent, rotary]))
    assert_same(cache.values[1][1, :3, 0], latent)
    assert sum(layer.nbytes for layer in cache.keys) == 4 * spec.block_bytes
    wrapped = kv.PagedCache.wrap(cache.keys, None, latent_dim=512)
    assert wrapped.spec == spec
    assert_same(wrapped.gather(1, [16, 17, 18], stream=s)[1][:, 0], rotary)


K, V = rows(2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, K[:, :, :64], V, [0, 1]), ValueError, r"k has shape \(2, 8, 64\).*\(tokens, 8, 128\)"),
        ((0, K, V[:, :4], [0, 1]), ValueError, r"v has shape \(2, 4, 128\)"),
        ((0, K.reshape(2, -1), V, [0, 1]), ValueError, r"k has shape \(2, 1024\)"),
        ((0, K, V, [0, 1, 2]), ValueError, "k has 2 rows, but there are 3 slots"),
        ((0, K, V, [1, 1]), ValueError, "slots has 1 more than once"),
        ((0, K, V, [[0, 1]]), TypeError, r"slots\[0\] must be an integer"),
        ((0, K, V, np.zeros((1, 2), int)), ValueError, "one dimension"),
        ((0, K, V, [0.0, 1.0]), TypeError, r"slots\[0\] must be an integer"),
        ((0, K, V, np.array([True, False])), TypeError, "must be an integer"),
        ((0, K, V, np.array([0, 2**64 - 1], "u8")), ValueError, "18446744073709551615"),
        ((0, K, V, None), TypeError, "slots must be"),
        ((0, None, V, [0, 1]), TypeError, "k must be"),
        ((1, K, V, [0, 1]), ValueError, "layer is 1, but must be from 0 to 0"),
        ((-1, K, V, [0, 1]), ValueError, "layer is -1"),
        ((0, K.view("i2"), V.view("i2"), [0, 1]), TypeError, "k is int16.*bfloat16"),
        ((0, K, V.view("f2"), [0, 1]), TypeError, "v is float16, but k is bfloat16"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(dev, s, arguments, error, message):
    cache, model = cache_pair(dev)
    with pytest.raises(error, match=message):
        cache.store(*arguments, stream=s)
    assert_cache(cache, model)


def test_bad_arrays_on_the_device(dev, s):
    cache, model = cache_pair(dev)
    k, v = put(dev, K, V)
    with pytest.raises(ValueError, match="v has a stride of 2 elements along a head"):
        cache.store(0, k, put(dev, noise((2, 8, 256)))[..., ::2], [0, 1], stream=s)
    with pytest.raises(TypeError, match="slots on the device is int16"):
        cache.store(0, k, v, put(dev, np.array([0, 1], "i2")), stream=s)
    with pytest.raises(TypeError, match=r"out\[0\] must be an array on"):
        cache.gather(0, [0, 1], out=(K.copy(), v), stream=s)
    with pytest.raises(TypeError, match="out must be a pair"):
        cache.gather(0, [0, 1], out=k, stream=s)
    with pytest.raises(ValueError, match="share memory"):
        cache.gather(0, [0], out=(k, k[1:]), stream=s)
    with pytest.raises(TypeError, match="is bfloat16, but dtype is float32"):
        cache.gather(0, [0, 1], out=(k, v), dtype="float32", stream=s)
    assert_cache(cache, model)
    assert_same(k, K)


def test_work_cannot_mix_devices(gpu, host):
    cache = kv.PagedCache(SPEC, 4, device=gpu)
    with pytest.raises(
        ValueError, match=r'k is on Device\("cpu"\), but the work is on Device\(0\)'
    ):
        cache.store(0, put(host, K), V, [0, 1])
    with pytest.raises(ValueError, match="stream is on"):
        cache.store(0, K, V, [0, 1], stream=host.stream())


def test_host_data_is_copied_before_the_call_returns(dev, s):
    cache, model = cache_pair(dev)
    with hold(s):
        for i in range(20):
            (k, v), slots = rows(2, seed=i), np.array([2 * i, 2 * i + 1])
            cache.store(0, k, v, slots, stream=s)
            model.store(0, k, v, slots)
            k[...] = v[...] = slots[...] = 0
    assert_cache(cache, model)


def test_operands_outlive_their_last_reference(dev, s):
    cache, model = cache_pair(dev)
    k, v, slots = put(dev, K, V, [3, 9])
    alive = weakref.ref(k)
    with hold(s):
        cache.store(0, k, v, slots, stream=s)
        del k, v, slots
        gc.collect()
        usurpers = put(dev, *rows(2, seed=1), [4, 5])
        assert alive() is not None
    s.synchronize()
    assert alive() is None
    model.store(0, K, V, [3, 9])
    assert_cache(cache, model)
    assert len(usurpers) == 3


def test_a_dropped_cache_outlives_its_work(dev, s):
    cache, model = cache_pair(dev)
    with hold(s):
        k, _ = cache.gather(0, [5], stream=s)
        del cache
        fresh = kv.PagedCache(SPEC, 4, device=dev)
    assert_same(k, model.gather(0, [5])[0])
    assert not fresh.keys[0].numpy().any()


def test_steps_neither_allocate_nor_wait(dev, s):
    cache, table = kv.PagedCache(SPEC, 4, device=dev), kv.BlockTable(2, 4, 16, device=dev)
    table.append(0, [1, 2])
    k, v, *out = put(dev, K, V, K, V)

    def steps():
        with hold(s):
            for start in range(30):
                step = table.commit([0], [start], [2], stream=s)
                cache.store(0, k, v, step.slot_mapping, stream=s)
                assert cache.gather(0, [start, 3], out=out, stream=s)[0] is out[0]
        s.synchronize()

    steps()
    allocations = dev._pool.num_driver_allocations
    steps()
    assert dev._pool.num_driver_allocations == allocations
