"""What this process holds, and whether that stays flat."""

import ctypes
import gc
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import kvcuda as kv

MIB = 1 << 20
PROBE_MIB = 74
MIN_SAMPLES = 7  # The fewest whose two ends have none in common.
M_ARENA_MAX = -8

libc = ctypes.CDLL(None)


@dataclass
class Gauge:
    name: str
    bound: float  # The most that it may grow after the warm-up.
    read: Callable[[], float]
    samples: list[float] = field(default_factory=list)

    def ends(self) -> tuple[float, float]:
        """Its level after the first quarter of the run, and at the end: medians of three."""
        warm = self.samples[len(self.samples) // 4 :]
        return median(warm[:3]), median(warm[-3:])


def use_one_malloc_arena() -> None:
    """malloc_trim leaves the free tops of other arenas resident, which would look like a leak.

    Call it before a GPU opens. That starts many threads, and glibc then fixes its own limit.
    """
    libc.mallopt(M_ARENA_MAX, 1)


def make_gauges(device: kv.Device) -> list[Gauge]:
    pool = device._pool
    return [
        *([] if device.ordinal is None else [gpu_gauge(device)]),
        Gauge("slot slabs, MiB", 8, lambda: pool.paged_bytes / MIB),
        Gauge("pinned memory, MiB", 16, lambda: pool.pinned_bytes / MIB),
        Gauge("resident memory, MiB", 32, _resident_mib),
        Gauge("Python objects", 10_000, sys.getallocatedblocks),
        Gauge("descriptors", 2, lambda: len(os.listdir("/proc/self/fd"))),
        Gauge("threads", 4, _count_threads),
    ]


def sample(gauges: list[Gauge], device: kv.Device) -> None:
    """First the allocators give back what they only keep for reuse, so the bounds can be tight."""
    gc.collect()
    device.synchronize()
    device.trim()
    libc.malloc_trim(0)
    for gauge in gauges:
        gauge.samples.append(round(gauge.read(), 1))


def _resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / MIB


def _count_threads() -> int:
    """A pool starts its threads at need, up to a limit, so it counts as one."""
    later = [t for t in threading.enumerate() if re.fullmatch(r"kvcuda-.*_[1-9]\d*", t.name)]
    return len(os.listdir("/proc/self/task")) - len(later)


def gpu_gauge(device: kv.Device) -> Gauge:
    """The driver's figure. In a container our pid is not the driver's, so a probe finds it."""

    def ask(query: str) -> list[str]:
        options = [f"--id={device._backend.bus_id}", "--format=csv,noheader,nounits"]
        return subprocess.check_output(["nvidia-smi", query, *options], text=True).splitlines()

    def by_process() -> Counter[str]:
        used: Counter[str] = Counter()
        for line in ask("--query-compute-apps=pid,used_memory"):
            pid, _, mib = line.partition(", ")
            used[pid] += int(mib) if mib.isdecimal() else 0
        return used

    before = by_process()
    probe = kv.empty(PROBE_MIB * MIB, "uint8", device=device)
    grown = by_process() - before
    del probe
    match [pid for pid, mib in grown.items() if 0 <= mib - PROBE_MIB <= 2]:
        case [pid]:
            return Gauge("GPU memory, MiB", 32, lambda: by_process()[pid])
    return Gauge(
        "GPU memory of all processes, MiB", 32, lambda: int(*ask("--query-gpu=memory.used"))
    )
