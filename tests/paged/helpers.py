"""Strategies for specs and operands, and caches full of noise."""

from itertools import count

import numpy as np
from hypothesis import strategies as st

import kvcuda as kv

from ..helpers import FP8, LAYOUTS, NVFP4, WIDE, assert_same, cache_pair, noise, put

STATE = kv.StateSpec(3, {"conv": ((3, 8), "bfloat16"), "ssm": ((2, 4, 4), "float32")})
QWEN3_NEXT = kv.StateSpec(36, {"conv": ((3, 8192), "bfloat16"), "ssm": ((32, 128, 128), "float32")})


@st.composite
def caches(draw):
    head_dim = draw(st.sampled_from([2, 3, 8, 12, 16, 40, 64]))
    width = st.sampled_from([1, 4, 8, 16, 24])
    kind = draw(st.sampled_from(["plain", "widths", "mla"]))
    spec = kv.CacheSpec(
        draw(st.integers(1, 3)),
        draw(st.integers(1, 5)),
        head_dim,
        draw(st.sampled_from([1, 3, 4, 16])),
        draw(st.sampled_from(WIDE + FP8)),
        v_head_dim=draw(width) if kind == "widths" else None,
        latent_dim=min(draw(width), head_dim - 1) if kind == "mla" else None,
    )
    num_blocks = draw(st.integers(1, 7))
    options = {
        "layout": draw(st.sampled_from(LAYOUTS)),
        "null_block": draw(st.none() | st.integers(0, num_blocks - 1)),
    }
    if spec.dtype.itemsize == 1:
        shapes = [(), (spec.num_layers,), (spec.num_layers, spec.num_kv_heads)]
        rng = np.random.default_rng(draw(st.integers(0, 99)))
        for name in ["k_scale"] if kind == "mla" else ["k_scale", "v_scale"]:
            options[name] = np.exp(rng.normal(0, 3, draw(st.sampled_from(shapes))))
    return spec, num_blocks, options


def draw_ids(data, dev, ids):
    form = data.draw(st.sampled_from(["list", "numpy", "device", "strided"]))
    array = np.array(ids, data.draw(st.sampled_from(["int32", "int64"])))
    if form == "strided":
        return put(dev, np.repeat(array[::-1], 3))[::-3]
    return ids if form == "list" else array if form == "numpy" else put(dev, array)


def draw_rows(data, dev, array):
    """The same rows, as they are or as a view with gaps on every axis."""
    if data.draw(st.booleans()):
        return put(dev, array) if data.draw(st.booleans()) else array
    gap = data.draw(st.sampled_from([1, 2, 8]))
    wide = np.pad(array.view(f"u{array.itemsize}"), [(0, 0), (0, 1), (gap, gap)]).view(array.dtype)
    return put(dev, wide.transpose(1, 0, 2)).transpose(1, 0, 2)[:, :-1, gap:-gap]


PACKINGS = {
    "[2, P, ...]": (lambda p, a, b, d: (2, p, a, b, d), lambda x: (x[0], x[1])),
    "[P, 2, ...]": (lambda p, a, b, d: (p, 2, a, b, d), lambda x: (x[:, 0], x[:, 1])),
    "last axis": (lambda p, a, b, d: (p, a, b, 2 * d), lambda x: (x[..., :32], x[..., 32:])),
    "reversed": (lambda p, a, b, d: (2, p, a, b, d), lambda x: (x[0, ::-1], x[1, :, ::-1, ::-1])),
}


def filled(dev, *arguments, **options):
    seeds = count()
    return cache_pair(dev, *arguments, fill=lambda *like: noise(*like, next(seeds)), **options)


def head_dims(dtype):
    odd = [] if dtype == NVFP4 else [2, 6, 8, 24, 250]
    return st.sampled_from([*odd, 16, 48, 64, 96, 128, 256, 272, 512])


def draw_static_scales(draw, spec):
    shapes = [(), (spec.num_layers,), (spec.num_layers, spec.num_kv_heads)]
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return {
        name: np.exp(rng.normal(0, 2, draw(st.sampled_from(shapes))))
        for name in (["k_scale", "v_scale"] if spec.v_head_dim else ["k_scale"])
    }


@st.composite
def caches_of(draw, page_types):
    """A spec of one of `page_types`, a number of blocks, and PagedCache's options."""
    page_type = draw(st.sampled_from(page_types))
    widths = head_dims(page_type["dtype"])
    spec = kv.CacheSpec(
        draw(st.integers(1, 2)),
        draw(st.sampled_from([1, 2, 3, 5])),
        draw(widths),
        draw(st.sampled_from([1, 3, 16])),
        v_head_dim=draw(st.none() | st.none() | widths | st.just(0)),
        **page_type,
    )
    num_blocks = draw(st.integers(1, 5))
    options = {
        "layout": draw(st.sampled_from(LAYOUTS)),
        "null_block": draw(st.none() | st.integers(0, num_blocks - 1)),
    }
    if spec.dtype.itemsize == 1 and not spec.scales:
        options |= draw_static_scales(draw, spec)
    return spec, num_blocks, options


def fill_planes(cache):
    """Fill a cache with noise, and return that for each plane as [blocks, *shape]."""
    planes = [noise(view.shape, view.dtype, seed) for seed, view in enumerate(cache._planes.views)]
    for view, plane in zip(cache._planes.views, planes, strict=True):
        view.copy_from(plane)
    cache.device.synchronize()
    return planes


def assert_planes(cache, planes):
    for view, plane in zip(cache._planes.views, planes, strict=True):
        assert_same(view, plane)


@st.composite
def state_specs(draw):
    shapes = st.lists(st.sampled_from([1, 2, 3, 8]), max_size=4)
    dtypes = st.sampled_from(["float32", "bfloat16", "int64", "uint8", "float8_e4m3fn"])
    arrays = st.dictionaries(st.sampled_from("abc"), st.tuples(shapes, dtypes), min_size=1)
    return kv.StateSpec(draw(st.integers(1, 3)), draw(arrays))
