"""The CUDA Array Interface, and real arrays, streams and graphs of other libraries."""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import ReferenceCache, hold

from ..helpers import FP8, WIDE, assert_cache, assert_same, cache_pair, noise, put, rows

SPEC = kv.CacheSpec(1, 2, 64, 16, "float16")


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def interface_only(array, **changes):
    return SimpleNamespace(
        __cuda_array_interface__={**array.__cuda_array_interface__, **changes}, base=array
    )


def write_late(gpu, array, value, stream):
    """Queue a write behind a backlog. A consumer may wait on the host, so nothing can be held."""
    big = kv.empty(2**30, "uint8", device=gpu)
    for _ in range(20):
        big.copy_from(1, stream=stream)
    array.copy_from(value, stream=stream)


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


def test_the_interface_makes_the_producer_wait_for_our_read(gpu):
    array, target = put(gpu, [7] * 4), kv.zeros(4, "int64", device=gpu)
    producer, ours, later = gpu.stream(), gpu.stream(), put(gpu, [9] * 4)
    with hold(ours):
        target.copy_from(interface_only(array, stream=producer.handle), stream=ours)
        array.copy_from(later, stream=producer)
        time.sleep(0.02)
    assert (target.numpy().tolist(), array.numpy().tolist()) == ([7] * 4, [9] * 4)


def test_cupy_may_rewrite_its_rows_and_read_ours_right_after_a_call(gpu, cupy):
    cache, model = cache_pair(gpu, SPEC)
    (k, v), ours = rows(3, SPEC), gpu.stream()
    model.store(0, k, v, [5, 20, 63])
    with cupy.cuda.Stream(non_blocking=True) as theirs:
        given = [cupy.asarray(array) for array in (k, v, np.array([5, 20, 63]))]
        *out, seen = (cupy.asarray(np.zeros_like(k)) for _ in range(3))
        theirs.synchronize()
        with hold(ours):
            cache.store(0, *given, stream=ours)
            given[0].data.memset_async(0, k.nbytes, theirs)
            time.sleep(0.02)
        gpu.synchronize()
        with hold(ours):
            cache.gather(0, given[2], out=out, stream=ours)
            seen.data.copy_from_device_async(out[0].data, k.nbytes, theirs)
            time.sleep(0.02)
        assert_same(seen.get(), k)
    assert_cache(cache, model)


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
    write_late(gpu, array, [1, 2, 3], s)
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


def test_jax_and_kvcuda_wait_for_each_other(gpu):
    jax = pytest.importorskip("jax")
    array, s = kv.zeros(4, "int32", device=gpu), gpu.stream()
    count = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, x: x[::-1] + 1, x))
    big = jax.numpy.zeros(2**24, "int32")
    for _ in range(2):  # The first time, compiling and loading hide a missing wait.
        array.copy_from(0, stream=s)
        array.copy_from(kv.asarray(count(big), stream=s)[:4], stream=s)
        assert array.numpy().tolist() == [300] * 4
    write_late(gpu, array, 7, s)
    theirs = jax.numpy.from_dlpack(array)
    assert theirs.tolist() == [7] * 4
    assert theirs.unsafe_buffer_pointer() == array.ptr


# Each library, as the same few calls on arrays of bytes. `current` makes a stream the one that
# arrays are ordered on, and `copy` loads no kernel, since that would wait for a held stream.


def cupy_calls():
    cupy = pytest.importorskip("cupy")
    return SimpleNamespace(
        new_stream=lambda: cupy.cuda.Stream(non_blocking=True),
        borrow=cupy.cuda.Stream.from_external,
        current=lambda stream: stream,
        empty=lambda size, stream: cupy.empty(size, "uint8"),
        view=lambda ours, stream: cupy.from_dlpack(ours),
        address=lambda array: array.data.ptr,
        copy=lambda dst, src, stream: dst.data.copy_from_device_async(src.data, src.nbytes, stream),
    )


def torch_calls():
    torch = pytest.importorskip("torch")
    return SimpleNamespace(
        new_stream=torch.cuda.Stream,
        borrow=lambda ours: torch.cuda.ExternalStream(ours.handle),
        current=torch.cuda.stream,
        empty=lambda size, stream: torch.empty(size, dtype=torch.uint8, device="cuda"),
        view=lambda ours, stream: torch.from_dlpack(ours),
        address=lambda array: array.data_ptr(),
        copy=lambda dst, src, stream: dst.copy_(src),
    )


def numba_calls():
    cuda = pytest.importorskip("numba.cuda")
    return SimpleNamespace(
        new_stream=cuda.stream,
        borrow=lambda ours: cuda.external_stream(ours.handle),
        current=nullcontext,
        empty=lambda size, stream: cuda.device_array(size, "uint8", stream=stream),
        view=lambda ours, stream: cuda.as_cuda_array(ours),
        address=lambda array: array.__cuda_array_interface__["data"][0],
        copy=lambda dst, src, stream: dst.copy_to_device(src, stream=stream),
    )


def cuda_core_calls():
    core = pytest.importorskip("cuda.core")
    views = pytest.importorskip("cuda.core.utils").StridedMemoryView
    device = core.Device(0)
    device.set_current()

    def view(ours, stream):
        found = views.from_dlpack(ours, stream_ptr=int(stream.handle))
        return core.Buffer.from_handle(found.ptr, found.shape[0], owner=found)

    return SimpleNamespace(
        new_stream=device.create_stream,
        borrow=device.create_stream,
        current=nullcontext,
        empty=lambda size, stream: device.allocate(size, stream=stream),
        view=view,
        address=lambda array: int(array.handle),
        copy=lambda dst, src, stream: dst.copy_from(src, stream=stream),
    )


@pytest.fixture(params=[cupy_calls, torch_calls, numba_calls, cuda_core_calls])
def library(gpu, request):
    calls = request.param()
    calls.names_its_stream = request.param is not cuda_core_calls
    return calls


def test_we_read_their_array_after_their_stream(gpu, library):
    theirs, data = library.new_stream(), noise(256, "uint8")
    ours = gpu.stream() if library.names_its_stream else theirs
    target = kv.zeros(256, "uint8", device=gpu)
    with library.current(theirs):
        array = library.empty(256, theirs)
        source, zeros = (library.view(x, theirs) for x in put(gpu, data, data * 0))
        library.copy(array, zeros, theirs)
        gpu.synchronize()
        with hold(gpu.borrow_stream(theirs)):
            library.copy(array, source, theirs)
            imported = kv.asarray(array, stream=ours)
            target.copy_from(imported.view("uint8"), stream=ours)
            time.sleep(0.02)
    assert_same(target, data)
    assert imported.ptr == library.address(array)


def test_they_read_our_array_after_our_stream(gpu, library):
    theirs, (source, target) = library.new_stream(), put(gpu, *np.zeros((2, 256), "uint8"))
    with library.current(theirs):
        out = library.view(target, theirs)
        library.copy(out, library.view(source, theirs), theirs)  # A first call may be slow.
        gpu.synchronize()
        write_late(gpu, source, 7, gpu.stream())
        view = library.view(source, theirs)
        library.copy(out, view, theirs)
    gpu.synchronize()
    assert target.numpy().tolist() == [7] * 256
    assert library.address(view) == source.ptr


@pytest.mark.parametrize("owner", ["ours", "theirs"])
def test_both_queue_work_on_one_stream(gpu, library, owner):
    stream = gpu.stream() if owner == "ours" else library.new_stream()
    theirs = library.borrow(stream) if owner == "ours" else stream
    arrays = first, _, _, last = put(gpu, *np.zeros((4, 256), "uint8"))
    first.copy_from(7)
    gpu.synchronize()
    with library.current(theirs):
        second, third = (library.view(array, theirs) for array in arrays[1:3])
        with hold(gpu.borrow_stream(stream)):
            arrays[1].copy_from(first, stream=stream)
            library.copy(third, second, theirs)
            last.copy_from(arrays[2], stream=stream)
            time.sleep(0.02)
    assert last.numpy().tolist() == [7] * 256


@pytest.mark.parametrize("dtype", WIDE + FP8)
def test_a_torch_graph_stores_into_a_torch_cache(gpu, dtype):
    torch = pytest.importorskip("torch")
    spec = kv.CacheSpec(1, 2, 64, 16, dtype)
    model, (k, v) = ReferenceCache(spec, 4), rows(2, spec)
    fused, slots = map(torch.from_dlpack, put(gpu, np.stack([k, v], axis=1), np.array([5, 63])))
    assert fused.dtype == getattr(torch, dtype)
    memory = torch.zeros((4, 2, 16, 2, 64), dtype=fused.dtype, device="cuda")
    cache = kv.PagedCache.wrap([memory[:, 0]], [memory[:, 1]])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.store(0, fused[:, 0], fused[:, 1], slots, stream=torch.cuda.current_stream())
    assert_cache(cache, model)
    graph.replay()
    torch.cuda.synchronize()
    model.store(0, k, v, [5, 63])
    assert_cache(cache, model)


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_a_numba_kernel_takes_our_arrays(gpu, monkeypatch):
    cuda = pytest.importorskip("numba.cuda")
    # The compiler of numba-cuda 0.30 needs this name, which NumPy 2.5 lacks.
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)

    @cuda.jit
    def double(array):
        array[cuda.blockIdx.x, cuda.threadIdx.x] *= 2

    array, s = put(gpu, np.arange(6).reshape(2, 3)), gpu.stream()
    double[2, 2, cuda.external_stream(s.handle)](array[:, 1:])
    s.synchronize()
    assert array.numpy().tolist() == [[0, 2, 4], [3, 8, 10]]
