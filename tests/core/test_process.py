"""Importing, forking, exiting, and machines on which CUDA does not work."""

import ctypes.util
import shutil
from pathlib import Path

import pytest

import kvcuda as kv

from ..helpers import run_python, run_script


def last_error(script, **options):
    result = run_python("-c", script, **options)
    assert result.returncode == 1
    return result.stderr.splitlines()[-1]


def test_import_loads_neither_the_driver_nor_torch(fake):
    script = """
        import sys, kvcuda as kv
        kv.zeros(1, "int8", device="cpu")
        print("libcuda.so" in open("/proc/self/maps").read(), "torch" in sys.modules)
    """
    assert run_script(script, env=fake) == "False False"


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(Path(kv.__file__).parent, tmp_path / "kvcuda", ignore=ignored)
    error = last_error("import kvcuda", env={"PYTHONPATH": str(tmp_path)})
    assert "pip install -e ." in error
    assert str(tmp_path) in error


def test_a_missing_dependency_is_named():
    error = last_error("import sys; sys.modules['ml_dtypes'] = None; import kvcuda")
    assert error.endswith("kvcuda needs ml_dtypes: pip install ml_dtypes")


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_no_driver():
    with pytest.raises(RuntimeError, match=r'No NVIDIA driver.*release 535.*Device\("cpu"\)'):
        kv.Device(0)
    assert kv.Device("auto") is kv.Device("cpu")


@pytest.mark.parametrize(
    ("device", "faults", "parts"),
    [
        (0, {"FAKE_INIT": "100", "CUDA_VISIBLE_DEVICES": ""}, ["no GPU", "DEVICES is ''"]),
        (0, {"FAKE_INIT": "34"}, ["stub", "release 535"]),
        ("auto", {"FAKE_VERSION": "11080"}, ["CUDA 11.8", "release 535 (CUDA 12.2)"]),
        ("auto", {"FAKE_MAJOR": "7"}, ["(Fake) has compute capability 7.5", "needs 8.0"]),
        (0, {"FAKE_LOAD": "222"}, ["PTX 8.2", "release 535", "222"]),
        (3, {}, ["GPU 3", "only 1"]),
    ],
)
def test_errors_name_what_was_found_and_what_is_needed(fake, device, faults, parts):
    error = last_error(f"import kvcuda; kvcuda.Device({device!r})", env=fake | faults)
    assert all(part in error for part in parts), error


def test_a_gpu_opens_after_the_main_thread_has_returned(fake):
    script = """
        import threading
        import kvcuda

        def serve():
            threading.main_thread().join()
            print(kvcuda.Device(0).name)

        threading.Thread(target=serve).start()
    """
    assert run_script(script, env=fake) == "Fake"


def test_auto_takes_the_host_when_the_driver_has_no_gpu(fake):
    script = "import kvcuda; print(kvcuda.Device('auto'))"
    assert run_script(script, env=fake | {"FAKE_INIT": "100"}) == 'Device("cpu")'


@pytest.mark.parametrize("faults", [{}, {"FAKE_MAP": "801"}, {"FAKE_MAP_OFFSET": "4096"}])
def test_mapping_is_probed(fake, faults):
    script = "import kvcuda; print(kvcuda.Device(0)._backend.can_map)"
    assert run_script(script, env=fake | faults) == str(not faults)


FORK = """
    import gc, os, sys, kvcuda as kv
    def use():
        return kv.Device(0).stream(), kv.zeros(4, "int8", device=0, memory="pinned")
    held = use() if {used} else None
    calls = [use] + ([held[0].record, held[1].numpy, held[1].copy] if held else [])
    if os.fork() == 0:
        for call in calls:
            try:
                call()
                print("worked")
            except RuntimeError as error:
                print("spawn" in str(error))
        del held, calls, call
        gc.collect()
        sys.exit(0)
    assert os.wait()[1] == 0
    use()
"""


@pytest.mark.parametrize("driver", ["fake", "gpu"])
@pytest.mark.parametrize(("used", "expected"), [(False, ["worked"]), (True, ["True"] * 4)])
def test_fork(request, driver, used, expected):
    found = request.getfixturevalue(driver)
    env = found if driver == "fake" else {}
    assert run_script(FORK.format(used=used), env=env).split() == expected


def test_exit_with_work_pending(dev):
    script = f"""
        import threading, numpy as np, kvcuda as kv
        dev = kv.{dev!r}
        s = dev.stream()
        cache = kv.PagedCache(kv.CacheSpec(1, 8, 128, 16, "float32"), 512, device=dev)
        k = kv.zeros((8192, 8, 128), "float32", device=dev)
        slots = kv.asarray(np.arange(8192), device=dev)
        with dev.capture(s) as graph:
            for _ in range(100):
                cache.store(0, k, k, slots, stream=s)
        for _ in range(50):
            graph.replay(stream=s)
        kv.BlockTable(1, 1, 1, device=dev).commit([], [], [], stream=s)
        exported = k.__dlpack__(stream=-1), s.record()
        cycle = [cache, graph, s, exported]
        cycle.append(cycle)
        print("queued")
    """
    result = run_python("-c", "if 1:" + script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "queued\n", "")
