"""kvcuda.jax, on JAX's CPU backend and on a GPU."""

from functools import partial

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import ReferenceCache

from .helpers import FP8, LAYOUTS, ROOT, assert_same, canary, rows, run_python, run_script

jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")
kvjax = pytest.importorskip("kvcuda.jax")

SPEC = kv.CacheSpec(1, 2, 64, 16, "bfloat16")


def jax_device(dev):
    try:
        return jax.devices("cpu" if dev.ordinal is None else "gpu")[0]
    except RuntimeError:
        pytest.skip("needs JAX's CUDA plugin")


@pytest.fixture
def backend(dev):
    with jax.default_device(jax_device(dev)):
        yield


def layer_pair(spec=SPEC, num_blocks=4, **options):
    """Every layer's K and V in JAX, and their reference, filled so that stray writes show."""
    model = ReferenceCache(spec, num_blocks, **options)
    for array in model.keys + model.values:
        array[...] = canary(array.shape, array.dtype)
    pairs = zip(model.keys, model.values, strict=True)
    return [tuple(jnp.array(part.copy()).copy() for part in pair) for pair in pairs], model


def assert_layers(layers, model):
    for (keys, values), *expected in zip(layers, model.keys, model.values, strict=True):
        assert_same(np.asarray(keys), expected[0])
        assert_same(np.asarray(values), expected[1])


def normal_rows(tokens, dtype="bfloat16", seed=0):
    return tuple(np.random.default_rng(seed).normal(0, 9, (2, tokens, 2, 64)).astype(dtype))


def addresses(layers):
    return [array.unsafe_buffer_pointer() for array in jax.tree.leaves(layers)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_donated_cache_is_written_in_place(backend, layout):
    spec = kv.CacheSpec(1, 2, 64, 16, "bfloat16", v_head_dim=32)
    [layer], model = layer_pair(spec, layout=layout, null_block=0)
    store = jax.jit(partial(kvjax.store, layout=layout, null_block=0), donate_argnums=(0, 1))
    before = addresses(layer)
    for seed, slots in enumerate([[63, -1, 16, 3], [17, 63, 40, -1]]):
        given = *rows(5, spec, seed=seed), np.array(slots)
        layer = store(*layer, *given)
        model.store(0, *given)
    kvjax.check(layer)
    assert addresses(layer) == before
    assert_layers([layer], model)


def test_xla_makes_no_copy_of_a_donated_cache(backend):
    layer = jax.ShapeDtypeStruct((4096, 16, 2, 64), "bfloat16")
    lowered = jax.jit(kvjax.store, donate_argnums=(0, 1)).lower(
        layer, layer, *rows(2, SPEC), [1, 2]
    )
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * layer.size * 2
    assert memory.temp_size_in_bytes < layer.size


@pytest.mark.parametrize("transform", [jax.jit, lambda call: call], ids=["jit", "eager"])
def test_a_cache_that_is_not_donated_is_left_as_it_was(backend, transform):
    [layer], model = layer_pair()
    stored = transform(kvjax.store)(*layer, *rows(2, SPEC), np.array([5, 20]))
    jax.block_until_ready(stored)
    assert_layers([layer], model)
    model.store(0, *rows(2, SPEC), [5, 20])
    assert_layers([stored], model)


def test_a_wrapper_reads_the_cache_between_steps(dev, backend):
    [layer], _ = layer_pair()
    store, before = jax.jit(kvjax.store, donate_argnums=(0, 1)), addresses(layer)
    for seed in range(3):
        k, v = rows(2, SPEC, seed=seed)
        layer = store(*layer, k, v, np.array([5, 20]))
        capsules = ([array.block_until_ready().__dlpack__()] for array in layer)
        assert_same(kv.PagedCache.wrap(*capsules).gather(0, [5, 20])[1], v)
        dev.synchronize()
    assert addresses(layer) == before


def test_no_slots(backend):
    [layer], model = layer_pair()
    assert_layers([kvjax.store(*layer, *rows(0, SPEC), [])], model)


def test_stores_are_in_order_with_the_rest_of_a_step(backend):
    """Each layer's rows are computed from what the last one stored, and the host never waits."""
    spec = kv.CacheSpec(8, 2, 64, 16, "float32")
    layers, model = layer_pair(spec)

    @partial(jax.jit, donate_argnums=0)
    def step(layers, x, slots):
        stored = []
        for layer in layers:
            keys, values = kvjax.store(*layer, x + 1, -x, slots)
            x = keys.reshape(-1, 2, 64)[slots]
            stored.append((keys, values))
        return stored, x

    x = expected = np.arange(3 * 2 * 64, dtype="f").reshape(3, 2, 64)
    before, known = addresses(layers), len(kvjax._wrapped)
    for seed in range(100):
        slots = np.random.default_rng(seed).permutation(64)[:3]
        layers, x = step(layers, x, slots)
        for layer in range(8):
            model.store(layer, expected + 1, -expected, slots)
            expected = expected + 1
    assert addresses(layers) == before
    assert_layers(layers, model)
    assert len(kvjax._wrapped) <= known + 8


def test_a_store_in_a_scan(backend):
    [layer], model = layer_pair()
    k, v = normal_rows(20)
    steps = k[:, None], v[:, None], np.arange(20)[:, None] * 3
    layer, _ = jax.lax.scan(lambda layer, step: (kvjax.store(*layer, *step), None), layer, steps)
    model.store(0, k, v, range(0, 60, 3))
    assert_layers([layer], model)


def test_one_buffer_serves_caches_of_different_formats(backend):
    [layer], _ = layer_pair(kv.CacheSpec(1, 2, 64, 2, "bfloat16"), 2)
    before = addresses(layer)
    for layout, null_block in ("NHD", None), ("HND", None), ("HND", 1), ("HPND", 1):
        options = {"layout": layout, "null_block": null_block}
        model = ReferenceCache(kv.CacheSpec(1, 2, 64, 2, "bfloat16"), 2, **options)
        model.keys[0][...], model.values[0][...] = (np.asarray(part.copy()) for part in layer)
        given = (
            *normal_rows(2, seed=[len(layout), null_block or 0, ord(layout[0])]),
            np.array([1, 2]),
        )
        layer = jax.jit(partial(kvjax.store, **options), donate_argnums=(0, 1))(*layer, *given)
        model.store(0, *given)
        assert_layers([[part.copy() for part in layer]], model)
    assert addresses(layer) == before


@pytest.mark.parametrize("dtype", FP8)
def test_fp8_scales_may_be_constant_or_traced(backend, dtype):
    spec = kv.CacheSpec(1, 2, 64, 16, dtype)

    @partial(jax.jit, donate_argnums=0)
    def step(layer, k, v, scale):
        return kvjax.store(*layer, k, v, [7, 33], k_scale=0.01, v_scale=scale * 2)

    [layer], _ = layer_pair(spec)
    for scale in np.float32([[0.5, 3], [2, 0.125]]):
        layer = step(layer, *normal_rows(2), scale)
        _, model = layer_pair(spec, k_scale=0.01, v_scale=[scale * 2])
        model.store(0, *normal_rows(2), [7, 33])
        assert_layers([layer], model)
    layer = step(layer, *normal_rows(2, seed=1), np.zeros(2, "f"))
    with pytest.raises(ValueError, match=r"a scale on the device was 0\.0"):
        kvjax.check(layer)
    assert_layers([layer], model)


@pytest.mark.parametrize("bad", [64, -2])
def test_a_bad_slot_is_skipped_and_reported_once(backend, bad):
    [layer], model = layer_pair()
    layer = kvjax.store(*layer, *rows(2, SPEC), [bad, 9])
    with pytest.raises(IndexError, match="the cache has slots 0 to 63"):
        kvjax.check(layer)
    kvjax.check(layer)
    model.store(0, *rows(2, SPEC), [-1, 9])
    assert_layers([layer], model)


def test_layers_at_ever_new_addresses_take_bounded_memory_and_keep_their_faults(
    backend, monkeypatch
):
    monkeypatch.setattr(kvjax, "_MAX_WRAPPED", 3)
    [layer], _ = layer_pair(kv.CacheSpec(1, 2, 64, 16, "float8_e5m2"))
    results = [kvjax.store(*layer, *normal_rows(2), [64, 1], v_scale=jnp.zeros(()))]
    results += [kvjax.store(*layer, *normal_rows(1), [slot]) for slot in range(10)]
    jax.block_until_ready(results)
    assert len(kvjax._wrapped) <= 3
    with pytest.raises(IndexError, match="slot 64"):
        kvjax.check(results)
    with pytest.raises(ValueError, match="a scale on the device"):
        kvjax.check(results)
    kvjax.check(results)


def test_a_wrapper_that_a_graph_uses_is_never_dropped(host, monkeypatch):
    monkeypatch.setattr(kvjax, "_MAX_WRAPPED", 0)
    monkeypatch.setattr(kvjax, "_captured", {})
    stream = host.stream()
    with host.capture(stream):
        assert kvjax._is_capturing(host, stream)
    assert not kvjax._is_capturing(host, stream)
    with jax.default_device(jax_device(host)):
        [layer], _ = layer_pair()
        with monkeypatch.context() as patch:
            patch.setattr(kvjax, "_is_capturing", lambda *_: True)
            first = jax.block_until_ready(kvjax.store(*layer, *rows(1, SPEC), [64]))
        second = jax.block_until_ready(kvjax.store(*layer, *rows(1, SPEC), [1]))
    assert (len(kvjax._captured), len(kvjax._wrapped), len(kvjax._faults)) == (1, 0, 0)
    with pytest.raises(IndexError, match="slot 64"):
        kvjax.check([first, second])


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, dtype)


FP8_LAYER = dict.fromkeys(["keys", "values"], shaped(4, 16, 2, 64, dtype="float8_e5m2"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"layout": "DNH"}, ValueError, "layout must be one of"),
        ({"keys": np.zeros((4, 16, 2, 64))}, TypeError, "keys must be one layer's JAX array"),
        ({"keys": shaped(64, 2, 64)}, ValueError, r"a layer is \[P, N, H, D\]"),
        ({"values": shaped(5, 16, 2, 64)}, ValueError, "values has shape"),
        ({"values": shaped(4, 16, 2, 64, dtype="f")}, TypeError, "values is float32"),
        (dict.fromkeys(["keys", "values"], shaped(4, 16, 2, 64, dtype="i1")), TypeError, "scales"),
        ({"null_block": 4}, ValueError, "null_block"),
        ({"k": shaped(2, 3, 64)}, ValueError, r"needs \(tokens, 2, 64\)"),
        ({"v": shaped(1, 2, 64)}, ValueError, "v has 1 rows, but there are 2 slots"),
        ({"k": shaped(2, 2, 64, dtype="int32")}, TypeError, "k is int32"),
        ({"v": shaped(2, 2, 64, dtype="f")}, TypeError, "v is float32, but k is bfloat16"),
        ({"slots": [[1, 2]]}, ValueError, "slots has shape"),
        ({"slots": [1.0, 2.0]}, TypeError, "slots is float32"),
        ({"slots": kv.asarray([1, 2], device="cpu")}, TypeError, "slots is a kvcuda array"),
        ({"k": kv.zeros((2, 2, 64), "bfloat16", device="cpu")}, TypeError, "k is a kvcuda array"),
        ({**FP8_LAYER, "v_scale": kv.asarray([1.0, 2.0], device="cpu")}, TypeError, "a kvcuda"),
        ({"slots": np.array([1, 2**32 + 5])}, ValueError, "slots has 4294967301"),
        ({"slots": [1, -(2**70)]}, ValueError, "but a slot is from -1"),
        ({"k_scale": 2}, ValueError, "only fp8 has scales"),
        ({**FP8_LAYER, "v_scale": 0}, ValueError, "v_scale is 0"),
        ({**FP8_LAYER, "k_scale": [1, 2, 3]}, ValueError, r"k_scale has shape \(3,\)"),
    ],
)
def test_bad_arguments_raise_while_tracing(changes, error, message):
    layer, row = shaped(4, 16, 2, 64), shaped(2, 2, 64)
    given = {"keys": layer, "values": layer, "k": row, "v": row, "slots": [1, 2]} | changes
    traced = {name: x for name, x in given.items() if isinstance(x, jax.ShapeDtypeStruct)}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda traced: kvjax.store(**given | traced), traced)


def test_a_store_may_be_the_first_use_of_kvcuda(dev):
    script = f"""
        import sys, kvcuda
        assert "jax" not in sys.modules
        import jax, jax.numpy as jnp, kvcuda.jax

        def step(layer, x):
            for slot in range(8):
                layer = kvcuda.jax.store(*layer, x + slot, x, [slot])
            return layer

        with jax.default_device(jax.devices({jax_device(dev).platform!r})[0]):
            layer = jnp.zeros((2, 4, 1, 4)), jnp.zeros((2, 4, 1, 4))
            keys, _ = jax.jit(step, donate_argnums=0)(layer, jnp.ones((1, 1, 4)))
        print(keys[..., 0].ravel().astype(int))
    """
    assert run_script(script) == "[1 2 3 4 5 6 7 8]"


def test_each_device_of_a_shard_map_stores_its_own_heads():
    script = """
        import jax, jax.numpy as jnp, kvcuda.jax

        mesh = jax.make_mesh((2,), ("heads",), axis_types=(jax.sharding.AxisType.Auto,))
        pages, rows = jax.P(None, None, "heads"), jax.P(None, "heads")
        specs = {"in_specs": (pages, pages, rows, rows, jax.P()), "out_specs": (pages, pages)}
        store = jax.jit(jax.shard_map(kvcuda.jax.store, mesh=mesh, **specs))
        layer, k = jnp.zeros((1, 2, 2, 1)), jnp.array([[[3.0], [4.0]]])
        print(store(layer, layer, k, k, jnp.array([1]))[0].ravel())
    """
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert run_script(script, env=env) == "[0. 0. 3. 4.]"


def test_the_example(dev):
    platforms = "cpu" if jax_device(dev).platform == "cpu" else "cuda"
    result = run_python(ROOT / "examples/jax_attention.py", env={"JAX_PLATFORMS": platforms})
    assert result.returncode == 0, result.stderr
    device, in_place, error = (line.split(": ")[1] for line in result.stdout.splitlines())
    assert (device, in_place) == (f"{dev} ({dev.name})", "True")
    assert float(error) < 0.04


def test_a_pools_views_and_conversion_into_opaque_rows_are_refused(host):
    cache, (k, v) = kv.CachePool([SPEC], 4 * SPEC.block_bytes, device=host).caches[0], rows(1, SPEC)
    with pytest.raises(TypeError, match="keys is a view with gaps, such as a CachePool's"):
        kvjax.store(cache.keys[0], cache.values[0], k, v, [0])
    opaque = jnp.zeros(cache.keys[0].shape, "uint8")
    with pytest.raises(TypeError, match="a uint8 cache converts nothing"):
        kvjax.store(opaque, opaque, k, k, [0])
