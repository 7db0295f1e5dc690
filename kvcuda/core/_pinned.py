"""Pinning large amounts of host memory quickly, near the GPU."""

from __future__ import annotations

import contextlib
import mmap
import os
from itertools import takewhile
from pathlib import Path
from threading import get_ident
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ._host_memory import available_bytes
from ._memory import Pinning
from ._threads import Task, Workers

if TYPE_CHECKING:
    from ._device import Device

THREADS = 16


def pin_fresh(device: Device, sizes: list[int]) -> list[Pinning]:
    """Allocate and pin zeroed chunks of these sizes, in parallel. On an error, none is kept."""
    pool, cpus, caller = device._pool, cpus_near(device), get_ident()
    chunks: dict[int, Pinning] = {}
    errors: list[Exception] = []
    remaining = enumerate(sizes)

    def pin() -> None:
        try:
            # A page lands on the NUMA node of the thread that first touches it. If no worker
            # could start, this runs on the caller's thread, whose affinity must not change.
            if cpus and get_ident() != caller:
                with contextlib.suppress(OSError):  # A sandbox may forbid it, at a cost in speed.
                    os.sched_setaffinity(0, cpus)
            for index, nbytes in takewhile(lambda _: not errors, remaining):
                chunks[index] = Pinning(pool, _fresh_memory(nbytes))
        except Exception as error:
            errors.append(error)

    count = min(THREADS, len(sizes), len(cpus or os.sched_getaffinity(0)))
    workers = Workers(count, "kvcuda-pin")
    for task in [workers.start(Task(pin)) for _ in range(count)]:
        task.result()
    workers.close()
    if errors:
        chunks.clear()
        pool.unpin_dropped()
        raise errors[0]
    return [chunks.pop(index) for index in range(len(sizes))]


def require_host_room(nbytes: int, what: str) -> None:
    """Raise MemoryError now, since Linux would grant too much and kill the process later."""
    if nbytes > (available := available_bytes()):
        raise MemoryError(
            f"{what} need {nbytes:,} bytes of host memory, and {available:,} are available"
        )


def _fresh_memory(nbytes: int) -> NDArray[np.uint8]:
    """Faulting in huge pages from several threads is much quicker than the driver's allocator."""
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Linux may be built without huge pages.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(mapping, np.uint8)
    array[:: mmap.PAGESIZE] = 0  # Fault every page in, on this thread.
    return array


def cpus_near(device: Device) -> set[int]:
    """The processors on the GPU's NUMA node that we may use, if any are known."""
    try:
        mask = Path(f"/sys/bus/pci/devices/{device._backend.bus_id}/local_cpus").read_text()
    except OSError:
        return set()
    bits = int(mask.replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if bits >> cpu & 1}
