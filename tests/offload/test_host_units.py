"""Host caches of several groups over one pinned memory."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.offload import _host_cache, is_packable, least_host_bytes, shared_host_caches
from kvcuda.offload._host_cache import body_of
from kvcuda.paged._units import Units, host_units

from ..helpers import SPEC
from ..paged.helpers import STATE, assert_planes, fill_planes
from ..paged.pools import MODELS, fills, groups


def cache_for(spec, num_blocks, dev):
    kind = kv.StateCache if isinstance(spec, kv.StateSpec) else kv.PagedCache
    return kind(spec, num_blocks, device=dev)


@given(groups(), st.sampled_from([1, 1.4, 3, 20]), st.data())
def test_groups_in_different_units_keep_their_blocks(dev, monkeypatch, specs, scale, data):
    packed = [is_packable(spec) and data.draw(st.booleans()) for spec in specs]
    least = least_host_bytes(specs, packed)
    monkeypatch.setattr(_host_cache, "CHUNK_BYTES", data.draw(st.integers(1, 3 * least)))
    hosts, units = shared_host_caches(specs, int(least * scale), dev, packed)
    assert sum(chunk.array.nbytes for chunk in hosts[0]._chunks) == units.nbytes <= least * scale
    assert units.first_block == (0,) * len(specs)
    owners = [unit % len(specs) for unit in data.draw(st.permutations(range(units.num_units)))]
    parked = []
    for group, host in enumerate(hosts):
        count = units.blocks_per_unit[group]
        assert (host.spec, host.packed) == (specs[group], packed[group])
        assert host.num_blocks == units.num_units * count
        # Each unit's last block, and its first two.
        blocks = [b for b in range(host.num_blocks) if owners[b // count] == group]
        blocks = [b for b in blocks if (b + 1) % count < 3]
        cache = cache_for(specs[group], len(blocks), dev)
        planes = fill_planes(cache)
        kv.Mover(cache, host).offload(range(len(blocks)), blocks).wait()
        parked.append((host, blocks, planes))
    for host, blocks, planes in parked:
        if not host.packed:
            assert body_of(host, blocks[-1]).tobytes() == b"".join(p[-1].tobytes() for p in planes)
        cache, layerwise = cache_for(host.spec, len(blocks), dev), data.draw(st.booleans())
        kv.Mover(cache, host).retrieve(blocks, range(len(blocks)), layerwise=layerwise).wait()
        assert_planes(cache, planes)
        host.close()


@given(groups())
def test_the_least_size(specs):
    packed = [False] * len(specs)
    least = least_host_bytes(specs, packed)
    assert shared_host_caches(specs, least, "cpu", packed)[1].num_units == len(specs)
    with pytest.raises(ValueError, match=f"one block of each group, which takes {least:,}"):
        shared_host_caches(specs, least - 1, "cpu", packed)


def test_one_group_is_a_plain_host_cache(dev):
    spec = replace(SPEC, head_dim=127)
    (host,), units = shared_host_caches([spec], 5 * spec.block_bytes + 9999, dev, [False])
    assert units == Units(5, spec.block_bytes, (1,), (0,))
    assert (host.num_blocks, host.nbytes) == (5, 5 * spec.block_bytes)


@pytest.mark.parametrize("name", MODELS)
def test_real_models_fill_units_that_the_disk_can_read_into(name):
    units = host_units([spec.block_bytes for spec in MODELS[name]], 64 << 30)
    assert min(fills(units, MODELS[name])) >= 0.97
    assert units.unit_bytes % 4096 == 0


def test_a_units_blocks_are_back_to_back(dev):
    hosts, units = shared_host_caches([SPEC, STATE], 4 * SPEC.block_bytes, dev, [False, False])
    count = units.blocks_per_unit[1]
    starts = [body_of(hosts[1], block).ctypes.data for block in range(count, 2 * count)]
    assert starts[0] == body_of(hosts[0], 1).ctypes.data
    assert set(np.diff(starts)) == {STATE.block_bytes}


def test_the_memory_goes_back_when_the_last_is_closed(dev, pinned):
    hosts, units = shared_host_caches([SPEC, STATE], 2**20, dev, [True, False])
    hosts[0].close()
    assert pinned() == units.nbytes == hosts[1].nbytes
    hosts[1].close()
    assert pinned() == 0
    with pytest.raises(TypeError, match="needs a bfloat16 cache"):
        shared_host_caches([SPEC, STATE], 2**20, dev, [True, True])
