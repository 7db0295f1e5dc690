"""Short runs of each part of kvcuda on a device. A wrong byte is a RuntimeError."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device
from ..core._ndarray import asarray, ndarray
from ..metrics._recorder import Recorder
from ..offload._host_cache import HostCache
from ..offload._mover import Mover
from ..offload._transfer import Transfer
from ..paged._cache import PagedCache
from ..paged._spec import CacheSpec
from ..paged._table import BlockTable
from ..slots._cache import SlotCache
from ..testing import ReferenceCache, ReferenceTable

SPEC = CacheSpec(num_layers=2, num_kv_heads=4, head_dim=64, block_size=16, dtype="bfloat16")
SLOTS = np.random.default_rng(0).permutation(4 * SPEC.block_size)  # All of blocks 0 to 3.
LINK_SPEC = CacheSpec(num_layers=32, num_kv_heads=8, head_dim=128, block_size=16, dtype="float16")
LINK_BYTES = 128 << 20
LINK_TRIES = 3
TIMEOUT_SECONDS = 60


class LinkSpeed(NamedTuple):
    """In gigabytes a second."""

    pin: float
    offload: float
    retrieve: float


def store_and_gather(dev: Device) -> None:
    s, (k, v) = dev.stream(), _rows()
    for dtype in "bfloat16", "float8_e4m3fn":
        spec = CacheSpec(1, SPEC.num_kv_heads, SPEC.head_dim, SPEC.block_size, dtype)
        cache, model = PagedCache(spec, 8, device=dev), ReferenceCache(spec, 8)
        cache.store(0, asarray(k, device=dev), asarray(v, device=dev), SLOTS, stream=s)
        cache.copy_blocks([1], [6], stream=s)
        model.store(0, k, v, SLOTS)
        model.copy_blocks([1], [6])
        _compare(f"the {dtype} keys", cache.keys[0], model.keys[0])
        found = cache.gather(0, SLOTS, stream=s)[1]
        _compare(f"the gathered {dtype} values", found, model.gather(0, SLOTS)[1])


def block_table(dev: Device) -> None:
    table = BlockTable(max_rows=4, max_blocks=8, block_size=16, device=dev)
    model = ReferenceTable(4, 8, 16)
    for row, blocks in (0, [7, 2, 4]), (3, [5]):
        table.append(row, blocks)
        model.append(row, blocks)
    batch = [3, 0], [0, 10], [3, 30]
    step, expected = table.commit(*batch, stream=dev.stream()), model.commit(*batch)
    _compare("the block table", step.block_table, expected.block_table)
    _compare("the slots", step.slot_mapping, expected.slot_mapping)


def graph(dev: Device) -> None:
    s, (k, v), cache = dev.stream(), _rows(), PagedCache(SPEC, 4, device=dev)
    operands = [asarray(array, device=dev) for array in (k, v, SLOTS)]
    with dev.capture(s) as captured:
        cache.store(1, *operands, stream=s)
    captured.replay(stream=s)
    s.synchronize()
    _compare("the replayed keys", cache.gather(1, SLOTS, stream=s)[0], k)


def offload(dev: Device) -> None:
    s, (k, v), cache = dev.stream(), _rows(), PagedCache(SPEC, 8, device=dev)
    cache.store(1, asarray(k, device=dev), asarray(v, device=dev), SLOTS, stream=s)
    host = HostCache(SPEC, 4, device=dev)
    mover = _mover(cache, host)
    mover.offload([0, 1, 2, 3], [2, 0, 3, 1], stream=s)
    mover.retrieve([2, 0, 3, 1], [4, 5, 6, 7], stream=s).wait(TIMEOUT_SECONDS)
    host.close()  # Not after an error, since closing would wait for a stuck transfer.
    found = cache.gather(1, SLOTS + len(SLOTS), stream=s)
    _compare("the retrieved keys", found[0], k)
    _compare("the retrieved values", found[1], v)


def slots(dev: Device) -> None:
    s = dev.stream()
    with SlotCache(2, 4096, lambda key, out: out.fill(key), device=dev) as cache:
        for key in 1, 2, 3:
            with cache.lease([key], stream=s) as lease:
                s.synchronize()
                _compare("the leased slot", lease.arrays[0], np.full(4096, key, np.uint8))
            s.synchronize()


TESTS: dict[str, Callable[[Device], None]] = {
    "store and gather": store_and_gather,
    "block table": block_table,
    "graph": graph,
    "offload": offload,
    "slots": slots,
}


def measure_link(dev: Device) -> LinkSpeed:
    """The best of a few transfers each way, since an idle link starts at a lower speed."""
    blocks = np.arange(LINK_BYTES // LINK_SPEC.block_bytes)
    s, cache = dev.stream(), PagedCache(LINK_SPEC, len(blocks), device=dev)
    start = time.perf_counter()
    host = HostCache(LINK_SPEC, len(blocks), device=dev)
    pin = LINK_BYTES / (time.perf_counter() - start) / 1e9
    mover = _mover(cache, host)
    out = max(_speed(mover.offload(blocks, blocks, stream=s)) for _ in range(LINK_TRIES))
    back = max(_speed(mover.retrieve(blocks, blocks, stream=s)) for _ in range(LINK_TRIES))
    host.close()
    return LinkSpeed(pin, out, back)


def _speed(transfer: Transfer) -> float:
    transfer.wait(TIMEOUT_SECONDS)
    if not (gigabits := transfer.record.bandwidth_gbps):
        raise RuntimeError(f"the device did not time a transfer: {transfer.record}")
    return gigabits / 8


def _mover(cache: PagedCache, host: HostCache) -> Mover:
    # A recorder with no folder keeps the tests' transfers out of KVCUDA_MEASURE_DIR's files.
    return Mover(cache, host, recorder=Recorder())


def _rows() -> NDArray[Any]:
    shape = 2, len(SLOTS), SPEC.num_kv_heads, SPEC.head_dim
    return np.random.default_rng(1).standard_normal(shape).astype(SPEC.dtype)


def _compare(what: str, found: ndarray, expected: NDArray[Any]) -> None:
    ours, theirs = (np.frombuffer(array.tobytes(), np.uint8) for array in (found.numpy(), expected))
    if wrong := np.count_nonzero(ours != theirs):
        raise RuntimeError(f"{wrong:,} of the {theirs.size:,} bytes of {what} are wrong")
