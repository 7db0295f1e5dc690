"""Conversion between float formats in `store` and `gather`, and fp8's static scales."""

from dataclasses import replace

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import ReferenceCache

from ..helpers import FP8, SPEC, WIDE, assert_cache, assert_same, bits, cache_pair, noise, put, rows

E4M3 = replace(SPEC, dtype="float8_e4m3fn")


@pytest.fixture(scope="module", params=["host", "gpu", "gpu-sm_80", "gpu-sm_89"])
def dev(request):
    """Conversion is where the architectures' PTX differs, so a GPU runs the older ones too."""
    if request.param == "host":
        return kv.Device("cpu")
    gpu = request.getfixturevalue("gpu")
    if request.param == "gpu":
        return gpu
    try:
        return kv.Device._over(type(gpu._backend)(gpu.ordinal, int(request.param[-2:])))
    except RuntimeError as error:
        if "INVALID_PTX" not in str(error):
            raise
        pytest.skip(f"{gpu.name} is too old for that PTX")


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("width", [9, 12])
def test_e4m3_divides_rounds_to_even_and_saturates(dev, s, dtype, width):
    values = np.resize([2, 4, 34, 38, 896, 2000, np.inf, -20000, np.nan], (1, 1, width))
    cache = kv.PagedCache(kv.CacheSpec(1, 1, width, 1, "float8_e4m3fn"), 1, device=dev, k_scale=2)
    k = put(dev, values.astype(dtype))
    cache.store(0, k, k, [0], stream=s)
    assert bits(cache.keys[0]).tobytes()[:9].hex(" ") == "38 40 58 5a 7e 7e 7e fe 7f"
    assert_same(k, values.astype(dtype))


def test_e5m2_saturates_infinity(dev, s):
    cache = kv.PagedCache(kv.CacheSpec(1, 1, 4, 1, "float8_e5m2"), 1, device=dev)
    k = np.array([[[np.inf, -np.inf, 1e9, -0.0]]], "float32")
    cache.store(0, k, k, [0], stream=s)
    assert bits(cache.keys[0]).tobytes().hex(" ") == "7b fb 7b 80"


def hard_values(dtype, scales):
    """Every value of a narrow dtype. For float32, those next to each rounding boundary."""
    dtype = np.dtype(dtype)
    if dtype.itemsize < 4:
        every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
        return np.tile(every, (len(scales), 1))
    grid = (np.arange(2**14, dtype="u4") << 18).view("f4")
    with np.errstate(all="ignore"):
        centres = (grid * scales[:, None]).view("u4")
    near = [centres + np.uint32(step % 2**32) for step in (-1, 0, 1, 0x1000, 0x8000, 0x18000)]
    return np.hstack([*near, noise(centres.shape, "u4")]).view("f4")


@pytest.mark.parametrize("row_dtype", WIDE)
@pytest.mark.parametrize("cache_dtype", WIDE + FP8)
def test_every_value_converts_as_numpy_does(dev, s, row_dtype, cache_dtype):
    scales, options = np.ones(1, "f4"), {}
    if cache_dtype in FP8:
        odd = np.exp(np.random.default_rng(0).normal(0, 4, 24))
        scales = np.array([1, 3, 0.1, 448, 2 - 2**-23, 2.0**-60, 2.0**60, *odd], "f4")
        options = {"k_scale": scales[None], "v_scale": scales[None, ::-1]}
    k = hard_values(row_dtype, scales)[None]
    spec = kv.CacheSpec(1, len(scales), k.shape[-1], 1, cache_dtype)
    cache, model = cache_pair(dev, spec, 1, **options)
    cache.store(0, k, k[:, ::-1], [0], stream=s)
    model.store(0, k, k[:, ::-1], [0])
    assert_cache(cache, model, any_nan=True)

    stored = hard_values(cache_dtype, scales)[None]
    spec = kv.CacheSpec(1, len(scales), stored.shape[-1], 1, cache_dtype)
    cache, model = cache_pair(dev, spec, 1, fill=lambda *_: stored, **options)
    found = cache.gather(0, [0], dtype=row_dtype, stream=s)
    for ours, theirs in zip(found, model.gather(0, [0], dtype=row_dtype), strict=True):
        assert_same(ours, theirs, any_nan=True)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, 1e-30, 1e300])
def test_a_bad_scale_raises(dev, s, scale):
    for given in scale, [[1, 1, 1, scale, 1, 1, 1, 1]]:
        with pytest.raises(ValueError, match="v_scale is"):
            kv.PagedCache(E4M3, 4, device=dev, v_scale=given)

    with np.errstate(over="ignore"):
        on_device = put(dev, np.array([scale], "f4"))
    cache = kv.PagedCache(E4M3, 4, device=dev, v_scale=on_device)
    cache.store(0, *rows(2, dtype="bfloat16"), [0, 1], stream=s)
    with pytest.raises(ValueError, match="a scale on the device was"):
        cache.check()
    assert_cache(cache, ReferenceCache(E4M3, 4))
    assert not bits(cache.gather(0, [0], dtype="float32", stream=s)[1]).any()
    with pytest.raises(ValueError, match="a scale on the device was"):
        cache.check()


def test_a_replay_reads_the_scale_anew(dev, s):
    scale, slots = put(dev, np.ones(1, "f4"), [0])
    cache = kv.PagedCache(E4M3, 1, device=dev, k_scale=scale)
    k = put(dev, np.full((1, 8, 128), 8, "bfloat16"))
    with dev.capture(s) as graph:
        cache.store(0, k, k, slots, stream=s)
    for value in 2, 4:
        scale.copy_from(value, stream=s)
        graph.replay(stream=s)
        assert (cache.keys[0].numpy()[0, 0].astype("f") == 8 / value).all()


def test_fp8_is_never_reinterpreted(dev, s):
    for spec in E4M3, SPEC:
        cache, model = cache_pair(dev, spec)
        with pytest.raises(TypeError, match=f"k is float8_e5m2, but a {spec.dtype} cache"):
            cache.store(0, *rows(1, dtype="float8_e5m2"), [0], stream=s)
        with pytest.raises(TypeError, match="dtype is float8_e5m2"):
            cache.gather(0, [0], dtype="float8_e5m2", stream=s)
        assert_cache(cache, model)
