import gc

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import SPEC, put


def test_dropping_never_waits_for_the_device(dev, s):
    with dev.capture(s) as graph:
        pass
    things = [kv.zeros(2**20, "uint8", device=dev, memory=kind) for kind in ("device", "mapped")]
    things += [kv.PagedCache(SPEC, 4, device=dev), kv.BlockTable(4, 4, 16, device=dev)]
    things += [dev.stream(), s.record(), graph]
    dev.trim()
    with hold(s, timeout=5):
        del things, graph
        gc.collect()
        assert dev._pool.spare_bytes >= 2**21


def test_free_and_total_memory_say_what_can_be_allocated(dev):
    array = kv.zeros(2**26, "uint8", device=dev)
    assert 0 < dev.free_bytes <= dev.total_bytes
    assert dev.total_bytes > array.nbytes
    with pytest.raises(MemoryError, match="is out of memory"):
        dev._pool.require_room(dev.total_bytes + 1)


def test_dropped_memory_is_reused_unless_it_was_exported(dev):
    def allocations_for(use):
        use(kv.empty(123_456, "uint8", device=dev))
        before = dev._pool.num_driver_allocations
        kv.empty(123_456, "uint8", device=dev)
        return dev._pool.num_driver_allocations - before

    assert allocations_for(lambda array: None) == 0
    assert allocations_for(lambda array: array[5:].__dlpack__()) == 1
    assert allocations_for(lambda array: array.ptr) == 1


def test_host_memory_that_numpy_has_had_is_not_reused(dev):
    address = np.asarray(kv.empty(777, "uint8", device=dev, memory="pinned")).ctypes.data
    assert kv.empty(777, "uint8", device=dev, memory="pinned").ptr != address


def test_spare_memory_is_bounded_and_can_be_returned(dev):
    for size in range(100, 120):
        kv.empty(size * 2**21, "uint8", device=dev)
        dev.synchronize()
        assert dev._pool.spare_bytes <= 256 * 2**20
    dev.trim()
    assert dev._pool.spare_bytes == 0


def test_finished_work_is_let_go_without_a_synchronize(gpu):
    source, stream = put(gpu, [1] * 1000), gpu.stream()
    before = gpu._pool.num_driver_allocations
    for _ in range(20_000):
        source.copy(stream=stream)
    assert gpu._pool.num_driver_allocations - before < 2000


def test_out_of_memory_says_how_much(dev):
    with pytest.raises(MemoryError, match=r"562,949,953,421,312 bytes are needed, and [\d,]+ are"):
        kv.empty(2**49, "uint8", device=dev)
    assert put(dev, [1]).numpy() == 1
