"""Being a good guest on a real driver."""

import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import pytest
from cuda.bindings import driver

import kvcuda as kv

from ..helpers import SPEC, assert_cache, assert_same, cache_pair, normal, put, rows


def call(function, *args):
    status, *results = function(*args)
    assert status == driver.CUresult.CUDA_SUCCESS
    return results[0] if results else None


@pytest.fixture
def context(gpu):
    primary = call(driver.cuDevicePrimaryCtxRetain, gpu.ordinal)
    call(driver.cuCtxPushCurrent, primary)
    yield primary
    call(driver.cuCtxPopCurrent)


def use_everything(gpu, after_each=lambda: None):
    s = gpu.stream()
    cache, table = kv.PagedCache(SPEC, 37, device=gpu), kv.BlockTable(2, 2, 16, device=gpu)
    after_each()
    table.append(0, [1])
    k, v = rows(1)
    cache.store(0, k, v, table.commit([0], [0], [1], stream=s).slot_mapping, stream=s)
    slots = put(gpu, [16])
    with gpu.capture(s) as graph:
        found = cache.gather(0, slots, stream=s)
    graph.replay(stream=s)
    assert found[0].numpy().tobytes() == k.tobytes()
    cache.check()
    with kv.HostCache(SPEC, 2, device=gpu) as host:
        mover = kv.Mover(cache, host)
        mover.offload([1], [0], stream=s)
        mover.retrieve([0], [2], stream=s, layerwise=True).wait()
    assert cache.keys[0][2, 0].numpy().tobytes() == k.tobytes()
    s.synchronize()
    after_each()
    del s, cache, table, graph, found
    gc.collect()
    gpu.trim()
    after_each()


@pytest.mark.parametrize("own_context", [False, True])
def test_a_new_thread_keeps_its_context(gpu, own_context):
    def work():
        if own_context:
            no_params = (None,) if driver.CUDA_VERSION >= 13000 else ()
            call(driver.cuCtxCreate, *no_params, 0, gpu.ordinal)
        before, seen = call(driver.cuCtxGetCurrent), []
        use_everything(gpu, lambda: seen.append(int(call(driver.cuCtxGetCurrent))))
        assert seen == [int(before)] * 3
        assert bool(int(before)) == own_context
        if own_context:
            call(driver.cuCtxDestroy, before)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@pytest.mark.parametrize("other_thread", [False, True])
@pytest.mark.parametrize("blocking", [False, True])
def test_a_global_capture_elsewhere_stays_valid(gpu, context, other_thread, blocking):
    array = kv.zeros(4, "uint8", device=gpu)
    theirs = call(driver.cuStreamCreate, 0 if blocking else 1)
    call(driver.cuStreamBeginCapture, theirs, driver.CUstreamCaptureMode(0))
    call(driver.cuMemsetD8Async, array.ptr, 9, 4, theirs)
    if other_thread:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(use_everything, gpu).result()
    else:
        use_everything(gpu)
    if blocking:
        with pytest.raises(RuntimeError, match="default stream cannot be used"):
            array.copy_from(1)
    graph = call(driver.cuGraphInstantiate, call(driver.cuStreamEndCapture, theirs), 0)
    call(driver.cuGraphLaunch, graph, theirs)
    call(driver.cuStreamSynchronize, theirs)
    assert array.numpy().tolist() == [9] * 4


# Both copy a word a thread from src to dst. `late` lets its consumer start, and copies only after
# a sleep. `early` copies before it waits for its producer, as FlashInfer's decode reads queries.
COPY_WORDS = """
  .reg .u32 i, word;
  .reg .u64 to, from;
  mov.u32 i, %tid.x;
  ld.param.u64 to, [dst];
  ld.param.u64 from, [src];
  mad.wide.u32 to, i, 4, to;
  mad.wide.u32 from, i, 4, from;
  ld.volatile.global.u32 word, [from];
  st.volatile.global.u32 [to], word;
"""
NEIGHBOURS = f"""
.version 8.2
.target sm_90
.address_size 64
.visible .entry late(.param .u64 dst, .param .u64 src) {{
  griddepcontrol.launch_dependents;
  nanosleep.u32 1000000;
  nanosleep.u32 1000000;
  {COPY_WORDS}
  ret;
}}
.visible .entry early(.param .u64 dst, .param .u64 src) {{
  {COPY_WORDS}
  griddepcontrol.wait;
  ret;
}}
"""


@pytest.fixture
def launch(gpu, context):
    """Queues a kernel of NEIGHBOURS. `early` is launched as a dependent of the kernel before it."""
    major = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    if call(driver.cuDeviceGetAttribute, major, gpu.ordinal) < 9:
        pytest.skip("needs sm_90")
    module = call(driver.cuModuleLoadData, NEIGHBOURS.encode())
    kernels = {x: call(driver.cuModuleGetFunction, module, x.encode()) for x in ("late", "early")}

    def launch(name, dst, src, stream):
        dependent, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
        ids = driver.CUlaunchAttributeID
        dependent.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = int(name == "early")
        config.gridDimX = config.gridDimY = config.gridDimZ = 1
        config.blockDimX, config.blockDimY, config.blockDimZ = src.nbytes // 4, 1, 1
        config.hStream, config.attrs, config.numAttrs = stream.handle, [dependent], 1
        arguments = (dst.ptr, src.ptr), (ctypes.c_void_p, ctypes.c_void_p)
        call(driver.cuLaunchKernelEx, config, kernels[name], arguments, 0)

    return launch


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_a_store_sees_what_an_early_triggering_producer_writes_late(gpu, launch, dtype):
    spec, s = kv.CacheSpec(1, 1, 64, 16, dtype), gpu.stream()
    k, slots, scale = rows(2, spec, "bfloat16")[0], np.array([40, 7]), np.full(4, 3, "f4")
    final = put(gpu, np.frombuffer(k.tobytes() + slots.tobytes() + scale.tobytes(), np.uint8))
    shared = kv.zeros(final.shape, np.uint8, device=gpu)
    fp8 = spec.dtype.itemsize == 1
    _, model = cache_pair(gpu, spec, fill=np.zeros, k_scale=3 if fp8 else 1)
    cache = kv.PagedCache(spec, 4, device=gpu, k_scale=shared[272:276].view("f4") if fp8 else 1)
    given = shared[:256].view("bfloat16").reshape(k.shape)

    launch("late", shared, final, s)
    cache.store(0, given, given, shared[256:272].view("int64"), stream=s)
    model.store(0, k, k, slots)
    assert_cache(cache, model, any_nan=True)
    cache.check()


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 32), ("float32", 32), ("bfloat16", 4)])
def test_a_rotation_sees_what_an_early_triggering_producer_writes_late(gpu, launch, dtype, width):
    spec, s = kv.CacheSpec(1, 1, width, 16, dtype), gpu.stream()
    ids, angles = np.array([40, 1]), normal((2, width), "f4")
    inputs = [normal((3, 1, 1, width)), ids, angles, normal(width)]
    final = put(gpu, np.frombuffer(b"".join(x.tobytes() for x in inputs).ljust(768), np.uint8))

    def rotate(memory):
        ends = np.cumsum([x.nbytes for x in inputs])
        qkv, ids, cos_sin, weight = (
            memory[end - x.nbytes : end].view(x.dtype).reshape(x.shape)
            for x, end in zip(inputs, ends, strict=True)
        )
        cache.rotate_and_store(0, *qkv, ids[:1], ids[1:], cos_sin, k_weight=weight, stream=s)
        return [x.numpy() for x in (qkv, cache.keys[0], cache.values[0])]

    cache, shared = kv.PagedCache(spec, 4, device=gpu), kv.zeros(768, np.uint8, device=gpu)
    gpu.synchronize()
    launch("late", shared, final, s)
    for found, expected in zip(rotate(shared), rotate(final), strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("operation", ["store", "gather"])
def test_the_next_kernel_may_read_our_producers_output_before_its_wait(gpu, launch, operation):
    cache, s = kv.PagedCache(SPEC, 4, device=gpu), gpu.stream()
    k, v, slots, final = put(gpu, *rows(16), np.arange(16), np.full(32, 7, "int32"))
    ours = {
        "store": lambda: cache.store(0, k, v, slots, stream=s),
        "gather": lambda: cache.gather(0, slots, out=(k, v), stream=s),
    }

    def read_early(between):
        produced, seen = (kv.zeros(32, "int32", device=gpu) for _ in range(2))
        with gpu.capture(s) as graph:  # A graph has no events between its kernels.
            launch("late", produced, final, s)
            between()
            launch("early", seen, produced, s)
        graph.replay(stream=s)
        s.synchronize()
        return seen.numpy().tolist()

    assert read_early(lambda: None) == [0] * 32, "the reader is not early, so this shows nothing"
    assert read_early(ours[operation]) == [7] * 32


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 64), ("float32", 64), ("bfloat16", 4)])
def test_the_next_kernel_may_read_the_rotated_queries_before_its_wait(gpu, launch, dtype, width):
    cache, s = kv.PagedCache(kv.CacheSpec(1, 1, width, 16, dtype), 1, device=gpu), gpu.stream()
    original, k, ids = put(gpu, normal((4, 4, width)), normal((4, 1, width)), np.arange(4))
    cos_sin, q = put(gpu, normal((4, width), "f4"), np.zeros(original.shape, "bfloat16"))
    seen = kv.zeros(q.shape, q.dtype, device=gpu)
    with gpu.capture(s) as graph:
        q.copy_from(original, stream=s)
        cache.rotate_and_store(0, q, k, k, ids, ids, cos_sin, stream=s)
        launch("early", seen, q, s)
    for _ in range(100):
        graph.replay(stream=s)
        s.synchronize()
        assert_same(seen, q.numpy())


def sm_90_kernels():
    """The PTX of each kernel, by name."""
    texts = [path.read_text() for path in (files("kvcuda") / "ptx" / "sm_90").iterdir()]
    return {entry.split("(")[0]: entry for text in texts for entry in text.split(".entry ")[1:]}


@pytest.mark.parametrize("operation", ["store", "rotate", "gather", "commit"])
def test_no_global_access_comes_before_the_wait(operation):
    kernels = [ptx for name, ptx in sm_90_kernels().items() if name.startswith(operation)]
    assert kernels
    for ptx in kernels:
        before, _ = ptx.split("griddepcontrol.wait;")
        assert not re.search(r"\b(ld|ldu|st|atom|red|prefetch)\.(?!param)", before)
        assert "ld.global.nc" not in ptx


def test_no_kernel_lets_the_next_start_before_its_wait():
    triggering = {name: ptx for name, ptx in sm_90_kernels().items() if "launch_dependents" in ptx}
    assert triggering
    for name, ptx in triggering.items():
        before, _ = ptx.split("launch_dependents", 1)
        assert "griddepcontrol.wait;" in before, name


def test_no_kernel_that_rewrites_the_queries_lets_the_next_start_early():
    """FlashInfer's decode reads them before its wait, and would get them unrotated."""
    kernels = sm_90_kernels()
    rotating = [name for name in kernels if name.startswith(("rotate", "store_elements"))]
    assert "store_elements" in rotating
    assert [name for name in rotating if "launch_dependents" in kernels[name]] == []
