"""Host memory is taken only within the limits of the process's cgroups."""

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.core import _host_memory

from ..helpers import SPEC

MIB = 2**20
V1_UNLIMITED = 2**63 - 4096


def v2(folder, limit, used, cached=0, high="max"):
    stat = f"anon 1\nfile {used * MIB}\nactive_file {cached * MIB // 2}\n"
    return {
        f"sys/fs/cgroup/{folder}/memory.{name}": value * MIB if isinstance(value, int) else value
        for name, value in {
            "max": limit,
            "high": high,
            "current": used,
            "stat": f"{stat}inactive_file {cached * MIB // 2}",
        }.items()
    }


def v1(folder, limit, used, cached=0, above=None):
    limit = limit * MIB if limit else V1_UNLIMITED
    stat = f"inactive_file 0\nhierarchical_memory_limit {above * MIB if above else limit}\n"
    stat += f"total_active_file {cached * MIB // 2}\ntotal_inactive_file {cached * MIB // 2}"
    files = {"limit_in_bytes": limit, "usage_in_bytes": used * MIB, "stat": stat}
    return {f"sys/fs/cgroup/memory/{folder}/memory.{name}": text for name, text in files.items()}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One of 1,000 MiB, of which 800 are available."""

    def machine(membership, files):
        meminfo = "MemTotal:  1024000 kB\nMemAvailable:  819200 kB\nHugePages_Total:  0"
        for name, text in {
            "proc/meminfo": meminfo,
            "proc/self/cgroup": membership,
            **files,
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(_host_memory, "ROOT", tmp_path)

    return machine


CASES = {
    "no cgroups": ("", {}, 800, 1000),
    "v2": ("0::/", v2("", 100, 90), 10, 100),
    "v2 with page cache": ("0::/", v2("", 100, 90, cached=60), 70, 100),
    "v2 over its limit": ("0::/", v2("", 100, 101), 0, 100),
    "v2 throttled": ("0::/", v2("", "max", 90, high=120), 30, 120),
    "v2 unlimited": ("0::/a", v2("a", "max", 900), 800, 1000),
    "v2 above the machine": ("0::/", v2("", 5000, 90), 800, 1000),
    "v2 nested": ("0::/a:b/c", v2("a:b", 500, 90) | v2("a:b/c", 100, 80), 20, 100),
    "v2 with a greedy sibling": ("0::/a/b", v2("a", 500, 495) | v2("a/b", 100, 10), 5, 100),
    "v2 outside its namespace": ("0::/../a", v2("", 100, 90), 10, 100),
    "v1": ("4:memory:/a\n1:cpu:/b\n0::/", v1("a", 100, 90) | v1("b", 1, 1), 10, 100),
    "v1 with page cache": ("4:cpu,memory:/a", v1("a", 100, 90, cached=60), 70, 100),
    "v1 unlimited": ("4:memory:/", v1("", None, 900), 800, 1000),
    "v1 in Docker": ("4:memory:/docker/f00", v1("", 100, 90), 10, 100),
    "v1 nested in Docker": ("4:memory:/docker/f00/a", v1("", 500, 90) | v1("a", 100, 80), 20, 100),
    "v1 under a hidden limit": ("4:memory:/pod/a", v1("", None, 90, above=100), 10, 100),
}


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_limit_counts(host, machine, case):
    membership, files, free, total = CASES[case]
    machine(membership, files)
    assert (host.free_bytes, host.total_bytes) == (free * MIB, total * MIB)


@pytest.mark.parametrize("case", ["v2", "v2 nested", "v1"])
def test_every_large_use_of_host_memory_is_refused_in_a_full_container(dev, machine, case):
    machine(*CASES[case][:2])
    calls = [
        lambda: kv.HostCache(SPEC, 50 * MIB // SPEC.block_bytes, device=dev),
        lambda: kv.SlotCache(1, MIB, np.copyto, device=dev, host_slots=50),
        lambda: kv.empty(70 * MIB, "uint8", device=dev, memory="pinned"),
        lambda: kv.PagedCache(SPEC, 70 * MIB // SPEC.block_bytes, device="cpu"),
    ]
    dev.trim()
    kv.Device("cpu").trim()
    for call in calls:
        with pytest.raises(MemoryError, match=f"{CASES[case][2] * MIB:,} are"):
            call()
    assert kv.HostCache(SPEC, 8 * MIB // SPEC.block_bytes, device=dev).nbytes == 8 * MIB
