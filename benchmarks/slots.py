"""The cost of a lease, of a miss's bookkeeping, and of a miss's copy."""

from collections.abc import Callable
from itertools import count, cycle
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

import kvcuda as kv

from .timing import GIB, Burst, Link, Result, milliseconds, shared_stream, time_host

KEYS, CALLS = 8, 200
EXPERT_BYTES = 16 << 20
EMPTY_KERNEL = b".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }\0"


def load(key: int, out: NDArray[np.uint8]) -> None:
    out[:] = np.frombuffer(np.random.default_rng(key).bytes(out.size), np.uint8)


def require_loaded(cache: kv.SlotCache, keys: list[int]) -> None:
    expected = np.empty(cache.slot_bytes, np.uint8)
    with cache.lease(keys, stream=shared_stream()) as lease:
        for key, array in zip(keys, lease.arrays, strict=True):
            load(key, expected)
            if not np.array_equal(array.copy(stream=shared_stream()).numpy(), expected):
                raise AssertionError(f"the slot of key {key} does not hold what was loaded")


def checked(status: driver.CUresult, *results: Any) -> Any:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver returned {status}")
    return results[0] if results else None


def launch_burst() -> Burst:
    """The least that a launch costs from Python: an empty kernel with no arguments."""
    module = checked(*driver.cuModuleLoadData(EMPTY_KERNEL))
    kernel = checked(*driver.cuModuleGetFunction(module, b"empty"))
    arguments = kernel, 1, 1, 1, 32, 1, 1, 0, driver.CUstream(shared_stream().handle), 0, 0
    launch = driver.cuLaunchKernel
    checked(*launch(*arguments))

    def burst() -> None:
        for _ in range(CALLS):
            launch(*arguments)

    return burst


def lease_times() -> dict[str, float]:
    stream, rng = shared_stream(), np.random.default_rng(0)
    picks = [rng.permutation(256)[:KEYS].tolist() for _ in range(CALLS)]
    with kv.SlotCache(256, 4096, load, device=0) as cache:
        require_loaded(cache, list(range(256)))

        def lease() -> None:
            for keys in picks:
                with cache.lease(keys, stream=stream):
                    pass

        def lease_with_arrays() -> None:
            for keys in picks:
                with cache.lease(keys, stream=stream) as held:
                    _ = held.arrays

        launch = launch_burst()
        rivals: dict[str, Callable[[], Burst]] = {
            "launch": lambda: launch,
            "lease": lambda: lease,
            "lease_with_arrays": lambda: lease_with_arrays,
        }
        return time_host(rivals, CALLS, turns=101)


def misses(num_slots: int) -> Callable[[], Burst]:
    """Tiny slots and a `load` that does nothing, in a full cache that was used in random order."""
    stream, fresh = shared_stream(), count(num_slots)
    cache = kv.SlotCache(num_slots, 256, lambda key, out: None, device=0, load_threads=1)
    for order in np.arange(num_slots), np.random.default_rng(0).permutation(num_slots):
        for keys in order.reshape(-1, 100):
            cache.lease(keys, stream=stream).release()

    def burst() -> None:
        for _ in range(CALLS):
            cache.lease([next(fresh)], stream=stream).release()

    def prepare() -> Burst:
        if cache.stats.bypasses or cache.stats.hits != num_slots:
            raise AssertionError(f"these were meant to be misses: {cache.stats}")
        return burst

    return prepare


def link_times() -> dict[str, float]:
    """A GiB of experts a turn, 8 to a lease. The device has room for half of the host's."""
    stream, link, size = shared_stream(), Link(), GIB // EXPERT_BYTES
    halves = np.arange(2 * size).reshape(2, -1, KEYS).tolist()
    turns = cycle(halves)
    with kv.SlotCache(size, EXPERT_BYTES, load, device=0, host_slots=2 * size) as cache:

        def lease_half() -> None:
            for keys in next(turns):
                cache.lease(keys, stream=stream).release()

        milliseconds({"fill": lease_half}, turns=1)
        times = milliseconds({"link": lambda: link.copy(0, True), "kvcuda": lease_half}, turns=9)
        if (cache.stats.hits, cache.stats.host_hits) != (0, 10 * size):
            raise AssertionError(f"these were meant to be hits on the host: {cache.stats}")
        require_loaded(cache, halves[1][-1])
    return times


def measure() -> Result:
    shared_stream()
    lease = lease_times()
    miss = time_host({str(size): misses(size) for size in (1000, 100_000)}, CALLS, turns=21)
    link = link_times()
    figures = {
        "lease_of_launch": lease["lease_with_arrays"] / lease["launch"],
        "size_growth": miss["100000"] / miss["1000"],
        "miss_of_link": link["link"] / link["kvcuda"],
    }
    return figures, {"lease_us": lease, "miss_us_by_slots": miss, "gib_ms": link}
