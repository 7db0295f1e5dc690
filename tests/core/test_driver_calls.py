"""What kvcuda asks of the driver, as a fake one sees it: that may be old, or have two GPUs."""

import textwrap

import pytest

from ..helpers import run_script

SETUP = """
    import sys, types, numpy as np, kvcuda as kv
    dev = kv.Device(GPU)
    ours, theirs = dev.stream(), dev.stream()
    cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 16, "float32"), 1, device=dev)
    k, v, q = (kv.zeros((1, 1, 8), "float32", device=dev) for _ in "kvq")
    slots, angles = kv.zeros(1, "int64", device=dev), kv.zeros((1, 8), "float32", device=dev)
"""
LENDERS = {
    "interface": """
        def lend(a):
            interface = {**a.__cuda_array_interface__, "stream": theirs.handle}
            return types.SimpleNamespace(__cuda_array_interface__=interface)
    """,
    "cupy": """
        class Array:
            def __init__(self, a):
                self.shape, self.strides, self.dtype = a.shape, a.strides, a.dtype
                self.data = types.SimpleNamespace(ptr=a.ptr, device_id=0)
                self.__dlpack_device__ = a.__dlpack_device__
        current = lambda gpu: types.SimpleNamespace(ptr=theirs.handle)
        cuda = types.SimpleNamespace(get_current_stream=current)
        sys.modules["cupy"] = types.SimpleNamespace(ndarray=Array, cuda=cuda)
        lend = type("Subclass", (Array,), {})
    """,
}


@pytest.fixture
def run(fake):
    def run(*parts, gpu=0, **settings):
        script = "\n".join(map(textwrap.dedent, (f"GPU = {gpu}", SETUP, *parts)))
        settings["MEMORY"] = 1
        return run_script(script, env=fake | {f"FAKE_{k}": str(v) for k, v in settings.items()})

    return run


@pytest.fixture
def trace(run):
    def trace(prepare, call, **settings):
        """The driver calls of `call`, each as (verb, stream, event or number of attributes)."""
        begin = "print('begin', ours.handle, theirs.handle, flush=True)"
        output = run(prepare, begin, call, TRACE=1, QUERY=600, **settings)  # Nothing completes.
        handles, *lines = (line.split() for line in output.partition("begin")[2].splitlines())
        names = dict(zip(handles, ("ours", "theirs"), strict=True))
        return [(verb, names.get(stream), int(last)) for verb, stream, last in lines]

    return trace


@pytest.mark.parametrize(("version", "captured"), [(12020, 0), (12030, 1)])
def test_a_graph_has_dependent_launches_only_from_cuda_12_3(trace, version, captured):
    calls = """
        def launch():
            cache.store(0, k, v, slots, stream=ours)
            cache.rotate_and_store(0, q, k, v, slots, slots, angles, stream=ours)
            cache.gather(0, slots, out=(k, v), stream=ours)
        with dev.capture(ours):
            launch()
        launch()
    """
    found = trace("", calls, VERSION=version)
    assert [count for verb, _, count in found if verb == "launch"] == [captured] * 3 + [1] * 3


@pytest.mark.parametrize("lender", LENDERS)
@pytest.mark.parametrize(
    "call",
    [
        "cache.store(0, lend(k), lend(v), lend(slots), stream=ours)",
        "cache.rotate_and_store(0, lend(q), k, v, slots, slots, angles, stream=ours)",
        "cache.gather(0, slots, out=(k, lend(v)), stream=ours)",
        "k.copy_from(lend(v), stream=ours)",
    ],
)
def test_a_producer_on_another_stream_waits_for_our_work(trace, lender, call):
    found = trace(LENDERS[lender], call)
    assert found[:2] == [("record", "theirs", found[0][2]), ("wait", "ours", found[0][2])]
    assert found[-2:] == [("record", "ours", found[-1][2]), ("wait", "theirs", found[-1][2])]
    assert [step[:2] for step in found].count(("wait", "theirs")) == 1


def test_a_producer_on_the_stream_of_the_call_costs_no_driver_call(trace):
    found = trace(LENDERS["cupy"], "cache.store(0, lend(k), lend(v), lend(slots), stream=theirs)")
    assert [step[:2] for step in found] == [("launch", "theirs"), ("record", "theirs")]


def test_an_import_that_is_kept_leaves_its_producer_alone(trace):
    calls = """
        cache.store(0, kv.asarray(lend(k), stream=ours), v, slots, stream=ours)
        wrapped = kv.PagedCache.wrap([lend(k[None])], [lend(v[None])], stream=ours)
        wrapped.store(0, q, q, slots, stream=ours)
    """
    found = [step[:2] for step in trace(LENDERS["cupy"], calls)]
    assert found.count(("launch", "ours")) == 2
    assert ("wait", "theirs") not in found


@pytest.mark.parametrize("goes_by", ["context", "torch"])
def test_a_producer_that_exports_only_from_the_current_gpu(run, goes_by):
    script = f"""
        import contextlib
        from cuda.bindings import driver
        remembered = [0]

        @contextlib.contextmanager
        def device(gpu):
            remembered.append(gpu)
            yield
            remembered.pop()

        def current():
            return {{"context": int(driver.cuCtxGetDevice()[1]), "torch": remembered[-1]}}

        class Tensor:
            def __init__(self, array):
                self.array, self.__dlpack_device__ = array, array.__dlpack_device__

            def __dlpack__(self, **options):
                if current()[{goes_by!r}] != 1:
                    raise BufferError("another GPU is current")
                return self.array.__dlpack__(**options)

        if {goes_by == "torch"}:
            cuda = types.SimpleNamespace(device=device)
            sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, cuda=cuda)
        driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        cache.store(0, Tensor(k), Tensor(v), Tensor(slots), stream=ours)
        cache.gather(0, slots, out=(Tensor(k), Tensor(v)), stream=ours)
        wrapped = kv.PagedCache.wrap([Tensor(k[None])], [Tensor(v[None])])
        print(wrapped.device, kv.asarray(Tensor(k)).ptr == k.ptr, *current().values())
    """
    assert run(script, gpu=1, GPUS=2) == "Device(1) True 0 0"
