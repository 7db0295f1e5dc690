import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np

import kvcuda as kv
from kvcuda.testing import ReferenceCache

ROOT = Path(__file__).parent.parent
LAYOUTS = ["NHD", "HND", "HPND"]
WIDE = ["float32", "float16", "bfloat16"]
FP8 = ["float8_e4m3fn", "float8_e5m2"]
NVFP4 = "float4_e2m1fn"
# Pages with scales of their own, as arguments of a CacheSpec.
SCALED = {
    "int8": {"dtype": "int8", "scales": "token"},
    "fp8": {"dtype": "float8_e4m3fn", "scales": "token"},
    "nvfp4": {"dtype": NVFP4},
}
SPEC = kv.CacheSpec(num_layers=1, num_kv_heads=8, head_dim=128, block_size=16, dtype="bfloat16")


def bits(array):
    array = array.numpy() if isinstance(array, kv.ndarray) else np.asarray(array)
    return array.view(f"u{array.itemsize}")


def assert_same(actual, expected, any_nan=False):
    """Bit for bit, except that with `any_nan` one NaN is as good as another."""
    actual = actual.numpy() if isinstance(actual, kv.ndarray) else actual
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if any_nan:
        with np.errstate(invalid="ignore"):
            both = np.isnan(actual.astype("f")) & np.isnan(expected.astype("f"))
        actual, expected = actual[~both], expected[~both]
    np.testing.assert_array_equal(bits(actual), bits(expected))


def noise(shape, dtype="bfloat16", seed=0):
    """Random bits: NaN payloads, infinities and subnormals included."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(raw, dtype).reshape(shape).copy()


def normal(shape, dtype="bfloat16", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def rows(tokens, spec=SPEC, dtype=None, seed=0):
    v_width = spec.head_dim - spec.latent_dim if spec.latent_dim else spec.v_head_dim
    return tuple(
        noise((tokens, spec.num_kv_heads, width), dtype or spec.dtype, (seed, part))
        for part, width in enumerate((spec.latent_dim or spec.head_dim, v_width))
    )


def canary(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(int(np.prod(shape)) * dtype.itemsize, 0xA5, np.uint8).view(dtype).reshape(shape)


def put(dev, *arrays):
    uploaded = [kv.asarray(array, device=dev) for array in arrays]
    return uploaded[0] if len(arrays) == 1 else uploaded


def arrays_of(cache):
    return [*cache.keys, *cache.values, *cache.key_scales, *cache.value_scales]


def cache_pair(dev, spec=SPEC, num_blocks=4, fill=canary, **options):
    """A cache and its reference, filled so that stray writes show."""
    cache = kv.PagedCache(spec, num_blocks, device=dev, **options)
    model = ReferenceCache(spec, num_blocks, **options)
    for ours, theirs in zip(arrays_of(cache), arrays_of(model), strict=True):
        theirs[...] = fill(theirs.shape, theirs.dtype)
        ours.copy_from(theirs)
    dev.synchronize()
    return cache, model


def assert_cache(cache, model, any_nan=False):
    for ours, theirs in zip(arrays_of(cache), arrays_of(model), strict=True):
        assert_same(ours, theirs, any_nan)


def eventually(condition, patience=20):
    """Wait for `condition()` to be true, and fail after `patience` seconds."""
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.001)


def run_python(*args, env=(), path=""):
    """Run Python on this same kvcuda, wherever that is installed."""
    path = [str(Path(kv.__file__).parent.parent), str(path), os.environ.get("PYTHONPATH")]
    env = {**os.environ, "PYTHONPATH": ":".join(filter(None, path)), **dict(env)}
    command = [sys.executable, "-P", *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def run_script(script, **options):
    result = run_python("-c", textwrap.dedent(script), **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
