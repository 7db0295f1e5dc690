"""The soak passes, and fails when a fault is planted in kvcuda."""

import json
import textwrap

import pytest

from ..helpers import ROOT, run_python, run_script


def soak(*args, plant="", device="cpu"):
    script = [
        "import ctypes, itertools, os, runpy, threading, time, numpy as np, kvcuda as kv",
        textwrap.dedent(plant),
        "runpy.run_module('benchmarks.soak', run_name='__main__')",
    ]
    options = ["--device", device, "--seed", 1, "--json", *args]
    return run_python("-c", "\n".join(script), *options, path=ROOT)


def failures(*args, **options):
    result = soak(*args, **options)
    assert result.returncode == 1, result.stderr
    return json.loads(result.stdout)["failures"]


@pytest.fixture
def device(dev, whole_gpu):
    return "cpu" if dev.ordinal is None else dev.ordinal


def test_it_passes(device):
    result = soak("--steps", 4, device=device)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert all(counts["bytes compared"] for counts in report["counts"].values())
    assert any("GPU memory" in name for name in report["gauges"]) == (device != "cpu")


FLIP_A_STORED_BIT = """
    store, calls = kv.PagedCache.store, itertools.count()
    def faulty(self, layer, k, v, slots, stream):
        if next(calls) % 7 == 6:
            v.view("u2")[-1, -1, -1] ^= 1
        store(self, layer, k, v, slots, stream=stream)
    kv.PagedCache.store = faulty
"""
FLIP_A_LOADED_BIT = """
    SlotCache = kv.SlotCache
    def faulty(num_slots, nbytes, load, **options):
        def flip(key, out):
            load(key, out)
            out[-1] ^= key == 3
        return SlotCache(num_slots, nbytes, flip, **options)
    kv.SlotCache = faulty
"""
LOSE_A_LOADED_STATE = """
    from kvcuda.stores._host import HostBlocks
    load = HostBlocks.load
    def faulty(self, source, blocks, *args):
        if isinstance(self.cache, kv.StateCache):
            source, blocks = source.split(0, 0), []
        return load(self, source, blocks, *args)
    HostBlocks.load = faulty
"""
FORGET_A_WAIT = "kv.Transfer.layer = lambda self, layer: self._called"
MISPLACE_A_SEND = """
    send = kv.Endpoint.send
    kv.Endpoint.send = lambda self, blocks, *a, **k: send(self, np.roll(blocks, 1), *a, **k)
"""
SEND_A_STALE_STATE = """
    from kvcuda.transfer import _endpoint, _session
    _endpoint.copy_states = _session.copy_states = lambda *_: []
"""


@pytest.mark.parametrize(
    ("scene", "plant", "message"),
    [
        ("offload", FORGET_A_WAIT, "retrieved blocks"),
        ("prefix", FLIP_A_STORED_BIT, "values differ"),
        ("groups", LOSE_A_LOADED_STATE, "live states"),
        ("slots", FLIP_A_LOADED_BIT, "the lease of key 3: 1 of"),
        ("transfer", MISPLACE_A_SEND, "received blocks"),
        ("sessions", SEND_A_STALE_STATE, "the live state"),
    ],
    ids=["offload", "prefix", "groups", "slots", "transfer", "sessions"],
)
def test_a_wrong_byte_fails(scene, plant, message):
    first, *_ = failures("--seconds", 60, "--only", scene, plant=plant)
    assert "WrongBytesError" in first
    assert message in first


def test_a_hang_fails_with_stacks_even_if_it_holds_the_gil():
    plant = """
        def stuck_for_good(*args, **options):
            ctypes.PyDLL(None).pause()
        kv.Mover.retrieve = stuck_for_good
    """
    result = soak("--steps", 20, "--only", "offload", "--patience", 1.5, plant=plant)
    assert result.returncode == 1
    assert "Timeout" in result.stderr
    assert "stuck_for_good" in result.stderr


def test_a_wrong_byte_is_told_even_if_no_report_follows():
    plant = f"{FORGET_A_WAIT}; kv.HostCache.close = lambda self: os._exit(3)"
    result = soak("--seconds", 60, "--only", "offload", plant=plant)
    assert (result.returncode, result.stdout) == (3, "")
    assert "WrongBytesError: retrieved blocks" in result.stderr


def test_each_leak_fails(device):
    plant = """
        synchronize, kept = kv.Device.synchronize, []
        def leaky(dev):
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
            kept.append(os.dup(0))
            kept.append([object() for _ in range(3000)])
            kept.append(kv.HostCache(kv.CacheSpec(1, 8, 128, 16, "bfloat16"), 128, device=dev))
            kept.append(kv.SlotCache(1, 8 << 20, print, device=dev))
            synchronize(dev)
        kv.Device.synchronize = leaky
    """
    found = failures("--steps", 2, "--only", "offload", plant=plant, device=device)
    grown = {failure.partition(" grew")[0].partition(",")[0] for failure in found}
    expected = {"slot slabs", "pinned memory", "resident memory", "Python objects"}
    assert grown >= expected | {"descriptors", "threads"}
    assert any(name.startswith("GPU memory") for name in grown) == (device != "cpu")


def test_a_slow_run_ends_on_time_and_fails_as_too_short():
    plant = """
        store = kv.PagedCache.store
        kv.PagedCache.store = lambda *a, **k: time.sleep(0.05) or store(*a, **k)
    """
    assert "rounds" in failures("--seconds", 0.5, "--only", "transfer", plant=plant)[-1]


def test_a_run_that_never_hits_the_disk_fails():
    plant = "from kvcuda.stores._disk import Disk; Disk.find = lambda *_: []"
    (failure,) = failures("--steps", 3, "--only", "prefix", plant=plant)
    assert "prefix had no disk tokens" in failure


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["7, 500\n9, 100", "7, 574\n9, 900", "7, 502\n9, 1"], "GPU memory, MiB 502"),
        (["7, [N/A]", "7, [N/A]", "1234"], "GPU memory of all processes, MiB 1234"),
    ],
)
def test_the_gpu_gauge_finds_its_process_among_others(answers, expected):
    script = f"""
        import subprocess, kvcuda as kv
        from benchmarks.soak.gauges import gpu_gauge
        answers = {answers!r}
        subprocess.check_output = lambda *_, **__: answers.pop(0)
        gauge = gpu_gauge(kv.Device("cpu"))
        print(gauge.name, gauge.read())
    """
    assert run_script(script, path=ROOT) == expected
