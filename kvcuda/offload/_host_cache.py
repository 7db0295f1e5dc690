"""A pool of blocks in pinned host memory."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import threading
from itertools import takewhile
from pathlib import Path
from typing import Self

import numpy as np

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._memory import Pinning
from ..paged._spec import MAX_INDEX, CacheSpec
from ._link import link_of

CHUNK_BYTES = 128 << 20  # Pinned one by one, so that pinning overlaps the faulting in of others.
THREADS = 16


class HostCache:
    """Room for `num_blocks` blocks of a spec, for any cache layout. It starts as zeros.

    A block is in one piece: layer after layer, K then V, each [tokens, heads, head size].
    """

    def __init__(self, spec: CacheSpec, num_blocks: int, *, device: DeviceLike) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a CacheSpec, not {type(spec)}")
        self._spec, self._device = spec, Device(device)
        self._num_blocks = read_int(num_blocks, "num_blocks", 1, MAX_INDEX)
        self._chunk_blocks = max(1, CHUNK_BYTES // spec.block_bytes)
        self._device._pool.unpin_dropped()
        needed, available = self._num_blocks * spec.block_bytes, _available_bytes()
        if needed > available:
            raise MemoryError(
                f"{self._num_blocks:,} blocks need {needed:,} bytes of host memory, and "
                f"{available:,} are available"
            )
        self._chunks: tuple[Pinning, ...] = self._pin_all()

    def _pin_all(self) -> tuple[Pinning, ...]:
        pool, cpus = self._device._pool, _cpus_near(self._device)
        chunks: dict[int, Pinning] = {}

        errors: list[Exception] = []
        firsts = range(0, self._num_blocks, self._chunk_blocks)
        unclaimed = iter(firsts)

        def pin() -> None:
            try:
                if cpus:  # A page lands on the NUMA node of the thread that first touches it.
                    os.sched_setaffinity(0, cpus)
                for first in takewhile(lambda _: not errors, unclaimed):
                    count = min(self._chunk_blocks, self._num_blocks - first)
                    chunks[first] = Pinning(pool, _fresh_memory(count * self._spec.block_bytes))
            except Exception as error:
                errors.append(error)

        count = min(THREADS, len(firsts), len(cpus or os.sched_getaffinity(0)))
        threads = [threading.Thread(target=pin) for _ in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if errors:
            chunks.clear()
            pool.unpin_dropped()
            raise errors[0]
        return tuple(chunks.pop(first) for first in firsts)

    def close(self) -> None:
        """Wait for this pool's transfers, and give back its memory, which waits for the GPU."""
        link = link_of(self._device)
        with link.lock:
            self._chunks = ()
        link.drain(self)
        self._device._pool.unpin_dropped()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"HostCache({self.spec}, num_blocks={self.num_blocks}, device={self.device})"

    @property
    def spec(self) -> CacheSpec:
        return self._spec

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    @property
    def device(self) -> Device:
        return self._device

    @property
    def nbytes(self) -> int:
        """The pinned memory that it holds: none once it is closed."""
        return sum(chunk.array.nbytes for chunk in self._chunks)


def _fresh_memory(nbytes: int) -> np.typing.NDArray[np.uint8]:
    """Faulting in huge pages from several threads is much quicker than the driver's allocator."""
    mapping = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may have none.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(mapping, np.uint8)
    array[:: mmap.PAGESIZE] = 0
    return array


def _available_bytes() -> int:
    """Linux would grant more, and then kill the process for touching it."""
    (kib,) = re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    limits = [int(kib) * 1024]
    with contextlib.suppress(OSError, ValueError):  # A container's limit, if there is one.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def _cpus_near(device: Device) -> set[int]:
    """The processors on the GPU's NUMA node that we may use, if any are known."""
    try:
        mask = Path(f"/sys/bus/pci/devices/{device._backend.bus_id}/local_cpus").read_text()
    except OSError:
        return set()
    bits = int(mask.replace(",", ""), 16)
    return {cpu for cpu in os.sched_getaffinity(0) if bits >> cpu & 1}
