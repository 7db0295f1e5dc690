"""The CUDA Array Interface, and real arrays, streams and graphs of other libraries."""

import time
from types import SimpleNamespace

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import ReferenceCache, hold

from .helpers import assert_cache, assert_same, cache_pair, noise, put, rows

SPEC = kv.CacheSpec(1, 2, 64, 16, "float16")


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def interface_only(array, **changes):
    return SimpleNamespace(
        __cuda_array_interface__={**array.__cuda_array_interface__, **changes}, base=array
    )


def test_the_host_device_has_no_cuda_array_interface(host):
    assert not hasattr(put(host, [1]), "__cuda_array_interface__")
    with pytest.raises(ValueError, match="x is on a GPU"):
        kv.asarray(SimpleNamespace(__cuda_array_interface__={}), device=host)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int64", "uint8"])
@pytest.mark.parametrize("memory", ["device", "mapped"])
def test_interface_round_trip(gpu, dtype, memory):
    model = noise((4, 6), dtype)
    array = kv.asarray(model, device=gpu, memory=memory)
    for key in np.s_[:], np.s_[1:, ::-2], np.s_[:0]:
        assert_same(kv.asarray(interface_only(array[key])), model[key])
    assert kv.asarray(interface_only(array)).ptr == array.ptr
    assert kv.asarray(interface_only(array, data=(array.ptr, True))).readonly


def test_bad_interfaces(gpu):
    array, pageable = put(gpu, [1, 2]), np.zeros(2, int)
    for changes, error, message in [
        ({"data": (pageable.ctypes.data, False)}, ValueError, "not memory that a GPU can reach"),
        ({"strides": (3,)}, ValueError, "multiples of 8 bytes"),
        ({"mask": array}, ValueError, "masked"),
        ({"typestr": ">i8"}, TypeError, "typestr"),
        ({"typestr": "|V1"}, TypeError, "typestr"),
    ]:
        with pytest.raises(error, match=message):
            kv.asarray(interface_only(array, **changes), device=gpu)


@pytest.mark.parametrize("side", ["import", "export"])
def test_the_interface_carries_stream_order(gpu, side):
    array, target = kv.zeros(4, "int32", device=gpu), kv.zeros(4, "int32", device=gpu)
    producer = gpu.stream()
    named = interface_only(array, stream=producer.handle)
    assert array.__cuda_array_interface__["stream"] is None
    with hold(producer):
        array.copy_from(7, stream=producer)
        target.copy_from(named if side == "import" else interface_only(array), stream=gpu.stream())
        time.sleep(0.02)
    assert target.numpy().tolist() == [7] * 4


def test_cupy_arrays_and_streams_go_straight_in(gpu, cupy):
    theirs, ours = cupy.cuda.Stream(non_blocking=True), gpu.stream()
    k, v = rows(3, SPEC)
    model = ReferenceCache(SPEC, 4)
    model.store(0, k, v, [5, 20, 63])
    with theirs:
        memory = cupy.zeros((4, 2, 16, 2, 64), "float16")
        cache = kv.PagedCache.wrap([memory[:, 0]], [memory[:, 1]])
        real = [cupy.asarray(array) for array in (k, v, np.array([5, 20, 63]))]
        late, out = [array * 0 for array in real], [cupy.empty_like(real[0]) for _ in "kv"]
        theirs.synchronize()
        with hold(gpu.borrow_stream(theirs)):
            for target, source in zip(late, real, strict=True):
                target.data.copy_from_device_async(source.data, source.nbytes)
            cache.store(0, *late, stream=ours)
            del late
            time.sleep(0.02)
        gpu.borrow_stream(theirs).wait(ours)
        cache.gather(0, real[2], out=out, stream=theirs)
        assert_same(out[1].get(), v)
    assert_cache(cache, model)


@pytest.mark.parametrize("convert", ["from_dlpack", "asarray"])
def test_cupy_reads_our_arrays_in_stream_order(gpu, cupy, convert):
    array, s = kv.zeros((2, 3), "int32", device=gpu), gpu.stream()
    big = kv.empty(2**30, "uint8", device=gpu)
    for _ in range(20):
        big.copy_from(1, stream=s)  # CuPy may wait on the host, so the stream cannot be held.
    array.copy_from([1, 2, 3], stream=s)
    with cupy.cuda.Stream(non_blocking=True):
        theirs = getattr(cupy, convert)(array[:, 1:])
        assert theirs.get().tolist() == [[2, 3], [2, 3]]
    assert theirs.data.ptr == array.ptr + 4


def test_a_cupy_graph_captures_a_store(gpu, cupy):
    cache, model = cache_pair(gpu, SPEC)
    k, v = rows(2, SPEC)
    given = [cupy.asarray(array) for array in (k, v, np.array([1, 2]))]
    theirs = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    theirs.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
    cache.store(0, *given, stream=theirs)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        cache.store(0, *given[:2], [1, 2], stream=theirs)
    graph = theirs.end_capture()
    assert_cache(cache, model)
    graph.launch(theirs)
    theirs.synchronize()
    model.store(0, k, v, [1, 2])
    assert_cache(cache, model)


def test_jax_arrays_are_inputs_and_take_ours(gpu):
    jax = pytest.importorskip("jax")
    cache, model = cache_pair(gpu)
    k, v = (np.random.default_rng(i).normal(size=(2, 8, 128)).astype("bfloat16") for i in (0, 1))
    s = gpu.stream()
    cache.store(0, *map(jax.numpy.asarray, (k, v, np.array([3, 4]))), stream=s)
    model.store(0, k, v, [3, 4])
    assert_same(np.asarray(jax.dlpack.from_dlpack(cache.keys[0])), model.keys[0])
