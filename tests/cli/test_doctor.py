import json
import resource
import subprocess
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import kvcuda as kv
from kvcuda.cli import _doctor, _machine, _nixl, _selftest
from kvcuda.cli._finding import observed
from kvcuda.cli._main import main

from ..helpers import run_python

BUS = "0000:3b:00.0"


def doctor(**env):
    """The exit status, and the findings of the machine and its first device by name."""
    result = run_python("-m", "kvcuda", "doctor", "--json", env=env)
    answer = json.loads(result.stdout)
    assert (result.returncode, result.stderr) == (0 if answer["ok"] else 1, "")
    assert all((c["status"] == "ok") == (c["remedy"] is None) for c in answer["checks"])
    return result.returncode, {check["check"]: check for check in reversed(answer["checks"])}


@pytest.fixture
def driver(request):
    return request.getfixturevalue("fake")


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """Writes the files of a made-up /sys, /proc and /dev."""
    monkeypatch.setattr(_machine, "ROOT", tmp_path)

    def write(folder, **files):
        (tmp_path / folder).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")

    return write


@pytest.fixture
def card():
    return SimpleNamespace(_backend=SimpleNamespace(bus_id=BUS))


def test_a_real_gpu_passes(gpu):
    status, found = doctor()
    assert status == 0, found
    assert found["gpu"]["facts"]["name"] == gpu.name
    assert found["gpu"]["facts"]["memory_bytes"] > 2**30
    assert found["ptx"]["facts"]["num_kernels"] == len(gpu._backend.kernels)
    assert {(found[n]["device"], found[n]["status"]) for n in _selftest.TESTS} == {(0, "ok")}
    assert 1e9 < found["link"]["facts"]["offload_bytes_per_s"] < 1e12


def test_with_no_gpu_it_says_so_and_tests_the_host(tmp_path):
    status, found = doctor(CUDA_VISIBLE_DEVICES="", KVCUDA_MEASURE_DIR=str(tmp_path))
    assert (status, found["driver"]["status"]) == (0, "warning")
    assert found["driver"]["detail"].startswith("no GPU")
    for name in *_selftest.TESTS, "link":
        assert (found[name]["device"], found[name]["status"]) == ("cpu", "ok")
    assert found["link"]["facts"]["retrieve_bytes_per_s"] > 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("faults", "check", "cause", "remedy"),
    [
        ({"FAKE_VERSION": "11080"}, "driver", "CUDA 11.8", "release 535"),
        ({"FAKE_MAJOR": "7"}, "ptx", "compute capability 7.5", "8.0 or later"),
        ({"FAKE_LOAD": "222"}, "ptx", "PTX 8.2", "libnvidia-ptxjitcompiler"),
    ],
)
def test_a_gpu_that_cannot_be_used_fails(driver, faults, check, cause, remedy):
    status, found = doctor(**driver, **faults)
    assert (status, found[check]["status"]) == (1, "failed")
    assert cause in found[check]["detail"]
    assert remedy in found[check]["remedy"]


def test_a_gpu_is_described_and_each_test_is_tried(driver):
    status, found = doctor(**driver, FAKE_MAP="801")  # It has no memory and no priorities either.
    assert found["driver"]["facts"]["cuda"] == "13.0"
    assert found["gpu"]["detail"].startswith("Fake, compute capability 9.5")
    assert [found[n]["status"] for n in ("ptx", "priorities", "uva")] == ["ok", *["warning"] * 2]
    assert status == 1
    assert all("Free some memory" in found[name]["remedy"] for name in (*_selftest.TESTS, "link"))


@pytest.mark.parametrize("name", _selftest.TESTS)
def test_each_self_test_passes_and_sees_one_wrong_bit(dev, name, monkeypatch):
    _selftest.TESTS[name](dev)
    compare = _selftest._compare

    def flip(what, found, expected):
        wrong = found.numpy()
        wrong.reshape(-1).view("uint8")[-1] ^= 1
        compare(what, kv.asarray(wrong, device=dev), expected)

    monkeypatch.setattr(_selftest, "_compare", flip)
    with pytest.raises(RuntimeError, match=r"^1 of the [\d,]+ bytes of .* are wrong"):
        _selftest.TESTS[name](dev)


def test_a_failed_test_is_printed_with_its_remedy_and_the_rest_still_run(monkeypatch, capsys):
    monkeypatch.setattr(_doctor, "check_driver", lambda: (observed("driver", "none"), 0))
    monkeypatch.setattr(_doctor, "check_nixl", lambda: observed("nixl", "none"))
    monkeypatch.setattr(_selftest, "LINK_BYTES", 4 << 20)
    monkeypatch.setattr(kv.PagedCache, "copy_blocks", lambda *_, stream: None)
    with pytest.raises(SystemExit, match="1"):
        main(["doctor"])
    text = " ".join(capsys.readouterr().out.split())
    assert "failed cpu store and gather" in text
    assert "of the bfloat16 keys are wrong remedy: Reinstall" in text
    assert "ok cpu offload" in text
    assert "failed: 1 " in text


@pytest.mark.parametrize(
    ("width", "speed", "words", "remedy"),
    [
        (16, 52, "PCIe 32 GT/s x16", None),
        (16, 20, "PCIe 32 GT/s x16", "under half"),
        (4, 13, "PCIe 32 GT/s x4", "has 16 lanes"),
        (1, 300, None, None),
        ("Unknown", 20, None, None),
    ],
)
def test_the_link_is_held_against_pcie(linux, card, width, speed, words, remedy):
    files = {"current_link_speed": "32.0 GT/s PCIe", "max_link_width": 16}
    linux(f"sys/bus/pci/devices/{BUS}", current_link_width=width, **files)
    found = _machine.judge_link(card, speed)
    assert found[0] == words
    assert remedy in found[1] if remedy else found[1] is None


@pytest.mark.parametrize(
    ("node", "cpus", "remedy"), [(1, {8, 9}, None), (1, set(), "node 1"), (-1, {0}, "numactl")]
)
def test_numa(linux, card, monkeypatch, node, cpus, remedy):
    linux("sys/devices/system/node", node0="", node1="", online="0-1")
    linux(f"sys/bus/pci/devices/{BUS}", numa_node=node)
    monkeypatch.setattr(_machine, "cpus_near", lambda _: cpus)
    found = _machine.check_numa(card)
    assert found.facts == {"node": None if node < 0 else node, "num_nodes": 2}
    assert remedy in found.remedy if remedy else found.status == "ok"


def test_a_low_memlock_limit_matters_only_with_rdma(linux, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    assert _machine.check_pinning().status == "ok"
    linux("dev/infiniband", uverbs0="")
    assert "ulimit -l unlimited" in _machine.check_pinning().remedy
    monkeypatch.setattr(resource, "getrlimit", lambda _: (resource.RLIM_INFINITY,) * 2)
    assert _machine.check_pinning().status == "ok"
    linux("sys/kernel/mm/transparent_hugepage", enabled="always madvise [never]")
    assert "huge pages" in _machine.check_pinning().remedy


@pytest.mark.parametrize("module", ["x86_64 Kernel Module ", "Open Kernel Module for x86_64 "])
def test_the_drivers_release(linux, module):
    assert _machine.driver_release() is None
    linux("proc/driver/nvidia", version=f"NVRM version: NVIDIA UNIX {module} 580.65.06  Sun Jul 27")
    assert _machine.driver_release() == "580.65.06"


def test_a_real_nixl_is_found_whatever_else_prints(tmp_path, monkeypatch):
    if not (find_spec("nixl_cu13") and find_spec("zmq")):
        pytest.skip("needs NIXL and pyzmq")
    (tmp_path / "sitecustomize.py").write_text("import atexit; atexit.register(print, 'UCX WARN')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    found = _nixl.check_nixl()
    assert found.status == "ok", found
    assert found.facts["package"] == "nixl_cu13"


@pytest.mark.parametrize(
    ("code", "seconds", "detail"),
    [
        ("", 30, "undefined symbol"),
        ("_exit(7);", 30, "status 7"),
        ("_exit(0);", 30, "status 0"),
        ("sleep(60);", 0.5, "did not start in 0.5 s"),
    ],
)
def test_a_broken_nixl_is_a_warning(tmp_path, monkeypatch, code, seconds, detail):
    (tmp_path / "nixl_cu13").mkdir()
    (tmp_path / "nixl_cu13/__init__.py").touch()
    (folder := tmp_path / ".nixl_cu13.mesonpy.libs").mkdir()
    source = f"#include <unistd.h>\n__attribute__((constructor)) void start() {{ {code} }}"
    command = "c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "libnixl_capi.so"
    subprocess.run(command, input=source, text=True, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_nixl, "TIMEOUT_SECONDS", seconds)
    found = _nixl.check_nixl()
    assert found.status == "warning"
    assert detail in found.detail
