"""Making and wrapping a PagedCache, and what a spec refuses."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import kvcuda as kv

from ..helpers import SPEC, bits, put


@pytest.mark.parametrize(
    ("layout", "shape"), [("NHD", (5, 3, 2)), ("HND", (5, 2, 3)), ("HPND", (2, 5, 3))]
)
def test_layers_are_compact_aligned_and_zeroed(dev, layout, shape):
    spec = kv.CacheSpec(3, 2, 7, 3, ml_dtypes.bfloat16, v_head_dim=9)
    kv.PagedCache(spec, 5, device=dev).keys[0].copy_from(1)  # Leaves dirty memory for the next.
    dev.synchronize()
    cache = kv.PagedCache(spec, 5, device=dev, layout=layout)
    for layers, width in (cache.keys, 7), (cache.values, 9):
        assert len(layers) == 3
        for layer in layers:
            assert layer.shape == (*shape, width)
            assert layer.strides == layer.numpy().strides
            assert layer.ptr % 256 == 0
            assert not bits(layer).any()
    wrapped = kv.PagedCache.wrap(cache.keys, cache.values, layout=layout)
    assert (wrapped.spec, wrapped.num_blocks, wrapped.device) == (spec, 5, dev)


def test_specs_are_values():
    assert len({SPEC, kv.CacheSpec(np.int64(1), 8, 128, 16, ml_dtypes.bfloat16)}) == 1
    assert SPEC.window is None
    assert replace(SPEC, window=8) != SPEC
    assert SPEC.block_bytes == 2 * 16 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_layers": 0}, ValueError, "num_layers is 0"),
        ({"head_dim": 1.5}, TypeError, "head_dim must be an integer"),
        ({"block_size": True}, TypeError, "block_size must be an integer"),
        ({"dtype": "int8"}, TypeError, "dtype is int8"),
        ({"dtype": "bf16"}, TypeError, "dtype is 'bf16'.*bfloat16"),
        ({"latent_dim": 128}, ValueError, "latent_dim is 128"),
        ({"latent_dim": 64}, ValueError, "v_head_dim is 128"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"block_size": 2**20}, ValueError, "bytes a layer"),
    ],
)
def test_a_bad_spec(change, error, message):
    with pytest.raises(error, match=message):
        replace(SPEC, **change)


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("bfloat16", {"num_blocks": 0}, "num_blocks is 0"),
        ("bfloat16", {"num_blocks": 2**27}, "num_blocks is 134217728"),
        ("bfloat16", {"layout": "NDH"}, "layout must be one of NHD, HND, HPND"),
        ("bfloat16", {"null_block": 4}, "null_block is 4"),
        ("float8_e5m2", {"k_scale": [[1], [1, 2]]}, "k_scale must be a number or one array"),
        ("bfloat16", {"k_scale": 2}, "only fp8 and NVFP4 have static scales"),
        ("float8_e5m2", {"k_scale": np.ones(8)}, r"k_scale has shape \(8,\).*\(1, 8\)"),
    ],
)
def test_a_bad_cache(dev, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        kv.PagedCache(replace(SPEC, dtype=dtype), **{"num_blocks": 4, **options}, device=dev)


def test_wrap_refuses_what_it_could_not_write_safely(dev):
    def layer(shape=(4, 16, 2, 8), dtype="float16"):
        return kv.zeros(shape, dtype, device=dev)

    same = layer()
    for keys, values, error, message in [
        ([], [], ValueError, "keys must hold one array a layer"),
        ([layer()], [layer()[..., :0]], ValueError, "the head size of values is 0"),
        ([layer()], [layer(), layer()], ValueError, "values has 2 layers"),
        ([layer()], [layer((5, 16, 2, 8))], ValueError, r"values\[0\] has shape \(5, 16, 2, 8\)"),
        ([layer()], [layer(dtype="bfloat16")], TypeError, r"values\[0\] is bfloat16"),
        ([layer((4, 16, 16))], [layer()], ValueError, r"a layer is \[P, N, H, D\]"),
        ([layer((4, 16, 2, 16))[..., ::2]], [layer()], ValueError, "stride of 2 elements"),
        ([same], [same], ValueError, "share memory"),
        ([same[:3]], [same[1:]], ValueError, r"keys\[0\] and values\[0\] share memory"),
        ([layer().numpy()], [layer()], TypeError, "would be copied"),
    ]:
        with pytest.raises(error, match=message):
            kv.PagedCache.wrap(keys, values)
    with pytest.raises(TypeError, match="k_scale on the device is float64"):
        kv.PagedCache(replace(SPEC, dtype="float8_e5m2"), 1, device=dev, k_scale=put(dev, [1.0]))
