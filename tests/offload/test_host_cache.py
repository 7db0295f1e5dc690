"""The pinned memory of a HostCache."""

import gc
import os
from unittest.mock import Mock

import pytest

import kvcuda as kv
from kvcuda.core import _pinned
from kvcuda.core._stream import is_retired
from kvcuda.offload import _host_cache
from kvcuda.testing import hold

from ..helpers import SPEC, assert_cache
from ..paged.helpers import filled
from .helpers import mover_for


def test_when_the_third_pin_fails_the_rest_are_unpinned(dev, monkeypatch, pinned):
    real, calls = _pinned.Pinning, iter(range(99))

    def flaky(pool, array):
        if next(calls) == 2:
            raise MemoryError("no more")
        return real(pool, array)

    monkeypatch.setattr(_host_cache, "CHUNK_BYTES", SPEC.block_bytes)
    monkeypatch.setattr(_pinned, "Pinning", flaky)
    with pytest.raises(MemoryError, match="no more"):
        kv.HostCache(SPEC, 5, device=dev)
    assert pinned() == 0


def test_memory_is_pinned_where_threads_may_not_choose_their_processors(dev, monkeypatch, pinned):
    denied = Mock(side_effect=PermissionError)
    monkeypatch.setattr(_pinned, "cpus_near", lambda _: {0})
    monkeypatch.setattr(os, "sched_setaffinity", denied)
    host = kv.HostCache(SPEC, 5, device=dev)
    assert denied.called
    assert pinned() == host.nbytes == 5 * SPEC.block_bytes


@pytest.mark.parametrize("blocks", [[0], []])
def test_closed_and_dropped_pools_give_their_memory_back(dev, s, pinned, blocks):
    cache = kv.PagedCache(SPEC, 4, device=dev)
    for _ in range(20):
        mover_for(cache).offload([0], [0], stream=s).wait()
        assert pinned() <= 4 * SPEC.block_bytes
    host = kv.HostCache(SPEC, 4, device=dev)
    transfer = kv.Mover(cache, host).offload(blocks, blocks, stream=s)
    host.close()
    assert (pinned(), host.nbytes, is_retired(transfer._layers[-1])) == (0, 0, True)


def test_a_dropped_pool_outlives_its_transfers(dev, s, pinned):
    cache, model = filled(dev)
    mover = mover_for(cache)
    with hold(s):
        mover.offload([0], [1], stream=s)
        mover.retrieve([1], [2], stream=s)
        del mover
        gc.collect()
        kv.HostCache(SPEC, 4, device=dev)
    model.copy_blocks([0], [2])
    assert_cache(cache, model)
    dev.synchronize()
    assert pinned() == 0
