"""`rotate_and_store`: norm, RoPE and store in one launch."""

import gc
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import (
    FP8,
    SCALED,
    WIDE,
    arrays_of,
    assert_cache,
    assert_same,
    cache_pair,
    noise,
    normal,
    put,
)
from .helpers import caches_of, draw_ids, draw_rows

PAGE_TYPES = [{"dtype": dtype} for dtype in WIDE + FP8] + list(SCALED.values())
POSITIONS = 50
SMALL = kv.CacheSpec(1, 2, 32, 4, "bfloat16")
# One for each kernel: the rows' own dtype, another, and a head that lanes cannot hold.
each_kernel = pytest.mark.parametrize(
    "spec", [SMALL, replace(SMALL, dtype="float32"), replace(SMALL, head_dim=6, v_head_dim=6)]
)


def angle_table(rotated):
    angles = np.arange(POSITIONS)[:, None] * 100.0 ** -np.linspace(0, 1, rotated // 2)
    return np.hstack([np.cos(angles), np.sin(angles)]).astype("float32")


def projections(tokens, spec, q_heads=3, dtype="bfloat16"):
    heads, widths = spec.num_kv_heads, [spec.head_dim, spec.head_dim, spec.v_head_dim]
    return [
        normal((tokens, count, width), dtype, seed) if width else None
        for seed, (count, width) in enumerate(zip([q_heads, heads, heads], widths, strict=True))
    ]


def assert_rotated(found, expected, rotated, interleaved=False):
    """Within 2 units in the last place of the pair's larger value, or 16 for float32."""
    found = found.numpy() if isinstance(found, kv.ndarray) else found
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    info, partner = ml_dtypes.finfo(found.dtype), np.arange(found.shape[-1])
    partner[:rotated] = (
        partner[:rotated] ^ 1 if interleaved else np.roll(partner[:rotated], rotated // 2)
    )
    size = np.abs(expected.astype(float))
    larger = np.maximum(np.maximum(size, size[..., partner]), float(info.smallest_normal))
    unit = 2 ** np.floor(np.log2(larger)) * float(info.eps)
    error = np.abs(found.astype(float) - expected.astype(float)) / unit
    assert error.max(initial=0) <= (16 if found.dtype == np.float32 else 2)


def check_against_the_reference(dev, made, q, k, v, slots, cos_sin, present, **rotation):
    """The rotation is near the reference's, and any page type holds a `store` of that very result.

    `present(array)` gives an argument the form in which the call gets it.
    """
    spec, num_blocks, options = made
    layer, positions = spec.num_layers - 1, np.arange(len(slots)) * 7 % POSITIONS
    tolerance = cos_sin.shape[1], rotation.get("interleaved", False)

    def run(cache):
        arguments = [None if x is None else present(x) for x in (q, k, v)]
        queries = kv.asarray(arguments[0], device=dev)
        where = present(np.array(slots, int)), present(positions), cos_sin
        cache.rotate_and_store(layer, queries, *arguments[1:], *where, **rotation)
        for argument, original in zip(arguments[1:], (k, v), strict=True):
            if original is not None:
                assert_same(argument, original)
        cache.check()
        return queries.numpy()

    unscaled = {name: value for name, value in options.items() if "scale" not in name}
    plain, model = cache_pair(
        dev, replace(spec, dtype=q.dtype, scales=None), num_blocks, **unscaled
    )
    found_q, expected_q = run(plain), q.copy()
    model.rotate_and_store(layer, expected_q, k, v, slots, positions, cos_sin, **rotation)
    assert_rotated(found_q, expected_q, *tolerance)
    for ours, theirs in zip(plain.keys, model.keys, strict=True):
        assert_rotated(ours, theirs, *tolerance)
    for ours, theirs in zip(plain.values, model.values, strict=True):
        assert_same(ours, theirs)

    cache, model = cache_pair(dev, spec, num_blocks, **options)
    assert_same(run(cache), found_q)
    model.store(layer, plain.gather(layer, slots)[0].numpy(), v, slots)
    assert_cache(cache, model)


@given(caches_of(PAGE_TYPES), st.data())
def test_every_form_equals_the_reference(dev, made, data):
    spec, num_blocks, _ = made
    any_slot = st.integers(-1, num_blocks * spec.block_size - 1)
    slots = data.draw(st.lists(any_slot, unique=True, min_size=1, max_size=6))
    dtype, width = data.draw(st.sampled_from(WIDE)), spec.head_dim
    tokens = len(slots) + data.draw(st.integers(0, 1))
    q, k, v = projections(tokens, spec, data.draw(st.integers(1, 5)), dtype)
    common = [r for r in (width, width // 2, width // 4) if r and r % 2 == 0]
    rotated = data.draw(st.sampled_from(common) | st.sampled_from(range(2, width + 1, 2)))
    rotation = {
        "interleaved": data.draw(st.booleans()),
        "eps": data.draw(st.sampled_from([0, 0.1])),
    }
    for seed, name in enumerate(["q_weight", "k_weight"]):
        if weight_dtype := data.draw(st.sampled_from([dtype, "float32", None])):
            rotation[name] = normal(width, weight_dtype, seed)

    def present(array):
        return (
            draw_ids(data, dev, array.tolist()) if array.ndim == 1 else draw_rows(data, dev, array)
        )

    cos_sin = angle_table(rotated)
    check_against_the_reference(dev, made, q, k, v, slots, cos_sin, present, **rotation)


@pytest.mark.parametrize("page_type", PAGE_TYPES, ids=lambda page: "-".join(page.values()))
@pytest.mark.parametrize(
    ("dtype", "width", "rotated", "interleaved"),
    [
        ("bfloat16", 128, 128, False),
        ("bfloat16", 256, 64, False),
        ("float16", 64, 64, True),
        ("float32", 96, 32, True),
    ],
)
def test_common_shapes_equal_the_reference(dev, page_type, dtype, width, rotated, interleaved):
    """All of these take the kernels that hold a head in registers."""
    spec = kv.CacheSpec(1, 3, width, 4, **page_type)
    weights = {"q_weight": normal(width, dtype), "k_weight": normal(width, "float32")}
    arguments = *projections(5, spec, 6, dtype), [9, -1, 0, 3, 4], angle_table(rotated), np.asarray
    check_against_the_reference(dev, (spec, 3, {}), *arguments, interleaved=interleaved, **weights)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("tokens", [250, 990])
def test_large_launches_equal_the_reference(dev, dtype, tokens):
    """A lane takes two heads in the smaller launch, and four in the larger."""
    spec, weight = kv.CacheSpec(1, 5, 128, 16, dtype), normal(128)
    options = {"k_scale": [[1, 2, 3, 4, 5]]} if dtype in FP8 else {}
    slots = np.random.default_rng(0).permutation(62 * 16)[:tokens]
    arguments = *projections(tokens, spec, 15), slots, angle_table(128), np.asarray
    check_against_the_reference(dev, (spec, 62, options), *arguments, k_weight=weight)


@pytest.mark.parametrize(
    ("dtype", "rotated", "interleaved"), [("bfloat16", 128, False), ("float16", 64, True)]
)
def test_a_launch_without_a_norm_equals_the_reference(dev, dtype, rotated, interleaved):
    """From this many tokens on, rope_raw.cu takes the launch."""
    spec, slots = kv.CacheSpec(1, 5, 128, 16, dtype), [*range(95, 10, -1), -1]
    arguments = *projections(len(slots), spec, 15, dtype), slots, angle_table(rotated), np.asarray
    check_against_the_reference(dev, (spec, 6, {}), *arguments, interleaved=interleaved)


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize(
    ("interleaved", "expected"), [(False, [-3, 2, 1, 4]), (True, [-2, 1, 3, 4])]
)
def test_which_elements_pair(dev, width, interleaved, expected):
    """The first pair makes a quarter turn, and the second none."""
    cache = kv.PagedCache(kv.CacheSpec(1, 1, width, 1, "float32"), 1, device=dev)
    row = np.arange(1, width + 1, dtype="float32").reshape(1, 1, width)
    q = put(dev, row)
    cache.rotate_and_store(0, q, row, row, [0], [0], [[0, 1, 1, 0]], interleaved=interleaved)
    for found in q, cache.keys[0]:
        assert found.numpy().ravel().tolist() == expected + list(range(5, width + 1))
    assert_same(cache.values[0][0], row)


def test_the_norm_of_a_head(dev):
    cache = kv.PagedCache(kv.CacheSpec(1, 1, 2, 1, "float32"), 1, device=dev)
    q, k = put(dev, np.array([[[1, 7]]], "f")), [[[0, 4]]]
    norm = {"q_weight": [10, -5], "k_weight": [1, 3], "eps": 0}
    cache.rotate_and_store(0, q, k, k, [0], [0], [[1, 0]], **norm)
    np.testing.assert_allclose(q.numpy().ravel(), [2, -7], rtol=1e-6)
    np.testing.assert_allclose(cache.keys[0].numpy().ravel(), [0, 3 * 2**0.5], rtol=1e-6)


@each_kernel
def test_what_is_not_rotated_keeps_its_bits(dev, spec):
    spec, rotated = replace(spec, dtype="bfloat16"), spec.head_dim // 8 * 4 or 2
    cache, (q, k, v) = kv.PagedCache(spec, 4, device=dev), noise((3, 16, 2, spec.head_dim))
    queries = put(dev, q)
    cache.rotate_and_store(0, queries, k, v, range(16), range(16), angle_table(rotated))
    keys, values = cache.gather(0, range(16))
    assert_same(queries[..., rotated:], q[..., rotated:])
    assert_same(keys[..., rotated:], k[..., rotated:])
    assert_same(values, v)


@each_kernel
@pytest.mark.parametrize(
    ("slot", "position", "message"),
    [
        (-1, 10**6, None),
        (12, -5, None),  # In the null block.
        (16, 0, "slot 16 was skipped"),
        (5, POSITIONS, f"position {POSITIONS} is outside cos_sin"),
        (5, -1, "position -1 is outside"),
        (5, 2**32, "position 4294967296 is outside"),
    ],
)
def test_a_skipped_row_keeps_its_q(dev, spec, slot, position, message):
    cache, model = cache_pair(dev, spec, null_block=3)
    (q, k, v), cos_sin = projections(3, spec), angle_table(spec.head_dim)
    queries, slots, positions = put(dev, q, np.array([1, slot, 2]), np.array([0, position, 0]))
    cache.rotate_and_store(0, queries, k, v, slots, positions, cos_sin)
    model.store(0, k, v, [1, -1, 2])
    assert_cache(cache, model)
    assert_same(queries, q)
    if message:
        with pytest.raises(IndexError, match=message):
            cache.check()
    cache.check()


@each_kernel
def test_a_nan_harms_no_other_head(dev, spec):
    found = []
    for value in 1, np.nan:
        cache, (q, k, v) = kv.PagedCache(spec, 1, device=dev), projections(2, spec)
        q[0, 1, 0] = k[0, 1, 0] = value
        q, weight = put(dev, q, normal(spec.head_dim))
        where = [0, 1], [3, 4], angle_table(spec.head_dim)
        cache.rotate_and_store(0, q, k, v, *where, q_weight=weight, k_weight=weight)
        found.append([q.numpy(), cache.keys[0].numpy()[0]])
    for usual, spoilt in zip(*found, strict=True):
        usual[0, 1] = np.nan
        assert_same(spoilt, usual, any_nan=True)


@pytest.mark.parametrize("page_type", [{"dtype": "bfloat16"}, *SCALED.values()])
def test_a_graph_replays_it_on_a_fused_array(dev, s, page_type):
    spec = kv.CacheSpec(1, 2, 64, 4, **page_type)
    cache, eager = (kv.PagedCache(spec, 4, device=dev) for _ in range(2))
    qkv, expected = (kv.zeros((3, 8, 64), "bfloat16", device=dev) for _ in range(2))
    slots, positions = (kv.zeros(3, "int32", device=dev) for _ in range(2))
    cos_sin, weight = put(dev, angle_table(64), normal(64))

    def call(target, fused):
        q, k, v = fused[:, :4], fused[:, 4:6], fused[:, 6:]
        target.rotate_and_store(0, q, k, v, slots, positions, cos_sin, k_weight=weight, stream=s)

    with dev.capture(s) as graph:
        call(cache, qkv)
    for step in range(2):
        for fused in qkv, expected:
            fused.copy_from(normal(qkv.shape, seed=step), stream=s)
        slots.copy_from(np.array([step, -1, 9 + step], "int32"), stream=s)
        positions.copy_from(np.array([step, 0, 30], "int32"), stream=s)
        graph.replay(stream=s)
        call(eager, expected)
        assert_same(qkv, expected.numpy())
        for ours, theirs in zip(arrays_of(cache), arrays_of(eager), strict=True):
            assert_same(ours, theirs.numpy())
    assert cache.keys[0].numpy()[2, 2].astype("f").any()


def test_it_neither_allocates_nor_waits(dev, s):
    cache = kv.PagedCache(SMALL, 1, device=dev)
    arguments = put(dev, *projections(2, SMALL), np.arange(2), np.arange(2), angle_table(32))
    dev.synchronize()
    allocations = dev._pool.num_driver_allocations
    with hold(s):
        cache.rotate_and_store(0, *arguments, stream=s)
        assert not s.record().done()
    assert dev._pool.num_driver_allocations == allocations


def test_operands_outlive_their_last_reference(dev, s):
    cache, weights = kv.PagedCache(SMALL, 1, device=dev), put(dev, normal(32), normal(32))
    arrays = put(dev, *projections(2, SMALL), np.arange(2), np.arange(2), angle_table(32))
    alive = [weakref.ref(array) for array in arrays + weights]
    with hold(s):
        cache.rotate_and_store(0, *arrays, q_weight=weights[0], k_weight=weights[1], stream=s)
        del arrays, weights
        gc.collect()
        assert all(each() is not None for each in alive)
    s.synchronize()
    assert all(each() is None for each in alive)


Q, K, V = projections(2, SMALL)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q[..., :16]}, ValueError, r"q has shape \(2, 3, 16\)"),
        ({"q": Q[:1]}, ValueError, "q has 1 rows, but there are 2 slots"),
        ({"q": Q.view("int16")}, TypeError, "q is int16"),
        ({"k": K.astype("f"), "v": V.astype("f")}, TypeError, "k is float32, but q is bfloat16"),
        ({"v": None}, TypeError, "v is None"),
        ({"slots": [3, 3]}, ValueError, "slots.* 3"),
        ({"positions": [0]}, ValueError, "positions has 1 entries"),
        ({"positions": [0, POSITIONS]}, ValueError, rf"positions\[1\] is {POSITIONS}"),
        ({"positions": [0.5, 1.5]}, TypeError, "must be an integer"),
        ({"cos_sin": angle_table(34)}, ValueError, "an even R from 2 to the head size 32"),
        ({"cos_sin": angle_table(8)[:, :7]}, ValueError, "an even R"),
        ({"cos_sin": angle_table(8)[0]}, ValueError, r"must be \(positions, R\)"),
        ({"cos_sin": angle_table(8).astype("f2")}, TypeError, "cos_sin is float16"),
        ({"q_weight": normal(16)}, ValueError, r"q_weight has shape \(16,\)"),
        ({"k_weight": normal(32, "float16")}, TypeError, "k_weight is float16"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": np.nan}, ValueError, "eps is nan"),
        ({"eps": None}, TypeError, "eps must be a number"),
        ({"interleaved": "neox"}, TypeError, "interleaved is 'neox'"),
        ({"layer": 1}, ValueError, "layer is 1"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(dev, change, error, message):
    cache, model = cache_pair(dev, SMALL)
    good = {"layer": 0, "q": Q, "k": K, "v": V, "slots": [0, 1], "positions": [1, 2]}
    arguments = good | {"cos_sin": angle_table(32)} | change
    q = put(dev, arguments["q"])
    with pytest.raises(error, match=message):
        cache.rotate_and_store(**arguments | {"q": q})
    assert_cache(cache, model)
    assert_same(q, arguments["q"])


def test_q_must_be_the_callers_own_array(dev):
    cache, where = kv.PagedCache(SMALL, 1, device=dev), ([0, 1], [0, 1], angle_table(32))
    with pytest.raises(TypeError, match="q must be"):
        cache.rotate_and_store(0, K.tolist(), K, V, *where)
    k = put(dev, K)
    with pytest.raises(ValueError, match="q and k share memory"):
        cache.rotate_and_store(0, k, k, V, *where)


@pytest.mark.parametrize(
    ("spec", "error", "message"),
    [
        (kv.CacheSpec(1, 1, 576, 4, "bfloat16", latent_dim=512), ValueError, "no MLA cache"),
        (replace(SMALL, dtype="uint8"), TypeError, "rows are opaque"),
        (replace(SMALL, head_dim=33), ValueError, "an even head_dim"),
        (replace(SMALL, v_head_dim=514), ValueError, "heads of up to 512"),
    ],
)
def test_caches_that_it_refuses(dev, spec, error, message):
    with pytest.raises(error, match=message):
        kv.PagedCache(spec, 1, device=dev).rotate_and_store(0, Q, K, V, [0], [0], angle_table(2))


@pytest.mark.usefixtures("whole_gpu")
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "int8", "scales": "token"}])
def test_a_cache_over_4_gib(dev, s, options):
    spec = kv.CacheSpec(1, 8, 128, 16, v_head_dim=8, **options)
    last = 2**32 // (8 * 128 * spec.dtype.itemsize)  # The first slot past 4 GiB.
    q, k, v = projections(3, spec)
    cos_sin, positions = put(dev, angle_table(128), np.arange(3))
    found = []
    for blocks, slots in (1, [0, 1, 2]), (last // 16 + 1, [last // 2, last - 1, last]):
        cache = kv.PagedCache(spec, blocks, device=dev)
        cache.rotate_and_store(0, put(dev, q), k, v, slots, positions, cos_sin, stream=s)
        found.append(cache.gather(0, slots, stream=s))
    for small, large in zip(*found, strict=True):
        assert_same(large, small.numpy())
    assert not cache.keys[0][0].view("uint8").numpy().any()  # Where 32-bit offsets would land.
    del cache
    dev.trim()
