"""Packed host caches: the format, the memory of spills, and damaged blocks."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

import kvcuda as kv
from kvcuda.core import _pinned
from kvcuda.offload import _host_cache
from kvcuda.offload._host_cache import segments_to_fill, stored_segments
from kvcuda.offload._link import TransferQueue
from kvcuda.offload._packing import body_bytes, max_spill_bytes
from kvcuda.testing import hold

from ..helpers import LAYOUTS, SPEC, assert_cache, bits, cache_pair, noise, put
from .helpers import OffloadMachine, fills, pages, specs
from .packed_format import read_stored

TWO_LAYERS = replace(SPEC, num_layers=2)


def normal(shape, dtype="bfloat16", seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def seeded(fill):
    seeds = count()
    return lambda shape, dtype: fill(shape, dtype, next(seeds))


def in_host_order(model, spec, layout, block):
    planes, layers = pages(model, layout), spec.num_layers
    order = [
        i + part * layers for i in range(layers) for part in range(1 if spec.latent_dim else 2)
    ]
    return np.concatenate([bits(planes[i][block]).ravel() for i in order])


def stored(host, block):
    return b"".join(piece.tobytes() for piece in stored_segments(host, block))


def restore(host, block, data):
    for piece in segments_to_fill(host, block, len(data)):
        piece[:], data = np.frombuffer(data[: len(piece)], np.uint8), data[len(piece) :]


def packed_mover(cache, num_blocks=4, **options):
    host = kv.HostCache(cache.spec, num_blocks, device=cache.device, packed=True)
    return kv.Mover(cache, host, **options), host


@given(specs(), fills(), st.sampled_from(LAYOUTS), st.sampled_from(LAYOUTS), st.data())
def test_any_bits_come_back_and_numpy_reads_them(dev, monkeypatch, spec, fill, first, second, data):
    monkeypatch.setattr(_host_cache, "CHUNK_BYTES", data.draw(st.integers(1, 4)) * spec.block_bytes)
    source, before = cache_pair(dev, spec, 3, fill, layout=first)
    target, model = cache_pair(dev, spec, 5, layout=second)
    blocks = data.draw(st.lists(st.integers(0, 2), max_size=4))
    parked, arrived = (data.draw(st.permutations(range(5)))[: len(blocks)] for _ in range(2))
    staging = st.integers(1, 3 * spec.block_bytes)
    mover, host = packed_mover(source, 5, staging_bytes=data.draw(staging))
    out = mover.offload(blocks, parked)
    if data.draw(st.booleans()):
        out.wait()
    mover = kv.Mover(target, host, staging_bytes=data.draw(staging))
    back = mover.retrieve(parked, arrived, layerwise=data.draw(st.booleans()))
    back.wait()
    for new, old in zip(pages(model, second), pages(before, first), strict=True):
        new[arrived] = old[blocks]
    assert_cache(target, model)
    assert_cache(source, before)
    forms = [stored(host, block) for block in parked]
    for block, form in zip(blocks, forms, strict=True):
        expected = in_host_order(before, spec, first, block)
        np.testing.assert_array_equal(read_stored(spec, form), expected)
    for record in out.record, back.record:
        assert record.nbytes == len(blocks) * spec.block_bytes
        assert record.link_bytes == sum(map(len, forms))


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_bit_pattern(dev, shuffled):
    patterns = np.arange(2**16, dtype=np.uint16)
    patterns = np.random.default_rng(0).permutation(patterns) if shuffled else patterns
    cache, model = cache_pair(
        dev, SPEC, 8, lambda shape, dtype: np.resize(patterns, shape).view(dtype)
    )
    mover, _ = packed_mover(cache)
    for plane in cache.keys + cache.values:
        mover.offload(range(4), range(4)).wait()
        plane[:4].copy_from(1.0)
        mover.retrieve(range(4), range(4)).wait()
    assert_cache(cache, model)


@pytest.mark.parametrize(("exceptions", "spilled"), [(0, 0), (60, 0), (61, 2048)])
def test_a_tile_is_raw_only_once_its_list_is_full(dev, exceptions, spilled):
    cache, model = cache_pair(dev, SPEC, 2, lambda shape, dtype: np.full(shape, 1.5, dtype))
    page = model.keys[0][0].reshape(-1)
    page[100:200], page[4000:4096] = 2.0**-14, 0  # Neither is an exception.
    page[1000 : 1000 + 7 * exceptions : 7] = -(2.0**-15)
    cache.keys[0].copy_from(model.keys[0])
    mover, host = packed_mover(cache)
    mover.offload([0], [0]).wait()
    assert len(stored(host, 0)) == 8 * 6272 + spilled
    mover.retrieve([0], [1]).wait()
    model.copy_blocks([0], [1])
    assert_cache(cache, model)


def test_a_new_pool_is_zeros_and_an_unwritten_tail_packs(dev):
    cache, model = cache_pair(dev, SPEC, 2, seeded(normal))
    for ours, theirs in zip(cache.keys + cache.values, model.keys + model.values, strict=True):
        theirs[0, 3:] = 0
        ours.copy_from(theirs)
        theirs[1] = 0
    mover, host = packed_mover(cache)
    mover.retrieve([3], [1])
    mover.offload([0], [0]).wait()
    assert len(stored_segments(host, 0)) == 1
    mover.retrieve([0], [0]).wait()
    assert_cache(cache, model)


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_a_wrapped_cache_that_is_not_aligned(dev, offset):
    before = normal(offset + 2 * 3 * 16 * 4 * 72)
    before[5::700] = 1e-9
    memory = put(dev, before)
    k, v = memory[offset:].reshape(3, 16, 4, 2, 72).transpose(3, 0, 1, 2, 4)
    mover, _ = packed_mover(kv.PagedCache.wrap([k], [v]))
    mover.offload([0], [1])
    mover.retrieve([1], [2]).wait()
    blocks = before[offset:].reshape(3, -1)
    blocks[2] = blocks[0]
    np.testing.assert_array_equal(bits(memory), bits(before))


@pytest.mark.parametrize("layerwise", [False, True])
def test_more_blocks_than_one_slice(dev, s, layerwise):
    cache, model = cache_pair(dev, kv.CacheSpec(3, 1, 8, 4, "bfloat16"), 2400, seeded(noise))
    (mover, _), blocks = packed_mover(cache, 1200), np.random.default_rng(0).permutation(2400)
    mover.offload(blocks[:1200], range(1200)[::-1], stream=s)
    mover.retrieve(range(1200)[::-1], blocks[1200:], stream=s, layerwise=layerwise)
    model.copy_blocks(blocks[:1200], blocks[1200:])
    assert_cache(cache, model)


def test_room_is_reserved_for_the_worst_case_and_given_back(dev, s):
    good, bad = (cache_pair(dev, TWO_LAYERS, 4, seeded(fill))[0] for fill in (normal, noise))
    (mover, host), raw = packed_mover(good), 4 * TWO_LAYERS.block_bytes
    assert host.packed
    assert raw / host.nbytes == 64 / 49
    bodies = host.nbytes
    with hold(s):
        transfer = mover.offload(range(4), range(4), stream=s)
        assert host.nbytes == bodies + raw // 4
    transfer.wait()
    assert host.nbytes == transfer.record.link_bytes == bodies
    kv.Mover(bad, host).offload([0, 1], [1, 2]).wait()
    assert host.nbytes == bodies + raw // 8
    good.values[1][0, :4].copy_from(bad.values[1][0, :4])  # One tile.
    mover.offload([0, 1], [1, 2]).wait()
    assert host.nbytes == bodies + raw // 16  # A slab.
    host.close()
    assert host.nbytes == dev._pool.spare_bytes == 0


def one_raw_tile_each(dev, num_blocks):
    cache, model = cache_pair(dev, TWO_LAYERS, num_blocks, seeded(normal))
    model.values[1][:, :4] = noise(model.values[1][:, :4].shape)
    cache.values[1].copy_from(model.values[1])
    return cache, model


def test_small_spills_share_a_slab(dev):
    cache, model = one_raw_tile_each(dev, 12)
    mover, host = packed_mover(cache, 6)
    mover.offload(range(6), range(6)).wait()
    assert host.nbytes == 6 * body_bytes(TWO_LAYERS) + max_spill_bytes(TWO_LAYERS)
    mover.retrieve(range(6), range(6, 12)).wait()
    model.copy_blocks(range(6), range(6, 12))
    assert_cache(cache, model)


@pytest.mark.parametrize("reader", ["retrieve", "view"])
def test_the_gaps_in_a_slab_stay_while_it_is_read(dev, s, reader):
    cache, model = one_raw_tile_each(dev, 8)
    (mover, host), other = packed_mover(cache), dev.stream()
    mover.offload([0, 1], [0, 1]).wait()
    before = stored(host, 1)
    with hold(s):
        reading = (
            mover.retrieve([1], [7], stream=s) if reader == "retrieve" else stored_segments(host, 1)
        )
        mover.offload([2, 3], [0, 2], stream=other).wait()  # The first spill leaves a gap.
    if reader == "view":
        assert b"".join(piece.tobytes() for piece in reading) == before
    else:
        reading.wait()
        model.copy_blocks([1], [7])
        assert_cache(cache, model)
    del reading
    assert host.nbytes == 4 * body_bytes(TWO_LAYERS) + max_spill_bytes(TWO_LAYERS)
    assert stored(host, 1) == before


def test_reservations_are_reused_without_the_driver(dev, s):
    mover, _ = packed_mover(cache_pair(dev, TWO_LAYERS, 4, seeded(normal))[0])
    for turn in range(6):
        if turn == 2:
            allocations = dev._pool.num_driver_allocations
        mover.offload(range(4), range(4), stream=s).wait()
        dev.synchronize()
    assert dev._pool.num_driver_allocations == allocations


def test_spills_of_every_size_leave_little_spare_memory(dev):
    cache, _ = cache_pair(dev, replace(SPEC, num_layers=8), 8, seeded(normal))
    (mover, _), wild = packed_mover(cache, 8), put(dev, noise((8, 4, 8, 128)))
    mover.offload(range(8), range(8)).wait()  # Staging grows.
    gc.collect()
    dev.trim()
    for plane in cache.keys + cache.values:
        for first in range(0, 16, 4):
            plane[:, first : first + 4].copy_from(wild)
            mover.offload(range(8), range(8)).wait()
    assert dev._pool.spare_bytes <= (2 * 8 * 2 + 8) * 2**16  # Two slabs a block, and some tables.


def test_handles_that_have_ended_keep_no_memory(dev):
    mover, _ = packed_mover(cache_pair(dev, SPEC, 1, seeded(normal))[0])
    allocations, handles = dev._pool.num_driver_allocations, []
    for _ in range(50):
        handles.append(mover.offload([0], [0]))
        handles[-1].wait()
    assert dev._pool.num_driver_allocations - allocations < 10
    assert {handle.record.link_bytes for handle in handles} == {body_bytes(SPEC)}


def test_no_room_for_the_worst_case_changes_nothing(dev, monkeypatch):
    cache, model = cache_pair(dev, SPEC, 2, seeded(noise))
    mover, host = packed_mover(cache, 5000)
    mover.offload([0], [7]).wait()
    dev.trim()
    kv.empty(100 << 20, "uint8", device=dev, memory="pinned")  # Spare, but of no use to it.
    held = host.nbytes
    with monkeypatch.context() as patch:
        patch.setattr(_pinned, "available_bytes", lambda: 2**20)
        with pytest.raises(MemoryError, match="5,000 blocks, in case they do not pack, need"):
            mover.offload([1] * 5000, range(5000))
    assert host.nbytes == held
    dev.trim()
    mover.retrieve([7], [1]).wait()
    model.copy_blocks([0], [1])
    assert_cache(cache, model)


def test_a_queued_retrieve_keeps_the_spill_that_it_was_given(dev, s):
    cache, model = cache_pair(dev, SPEC, 4, seeded(noise))
    mover, host = packed_mover(cache)
    other = packed_mover(cache)[0]
    mover.offload([0], [0]).wait()
    with hold(s):
        transfer = mover.retrieve([0], [3], stream=s)
        mover.offload([1], [0], priority="high", stream=dev.stream())
        del mover, host
        gc.collect()
        other.offload([2] * 4, range(4), stream=dev.stream()).wait()  # Takes any spare spill.
    transfer.wait()
    model.copy_blocks([0], [3])
    assert_cache(cache, model)
    assert transfer.record.link_bytes == body_bytes(SPEC) + max_spill_bytes(SPEC)


def test_a_failed_offload_keeps_the_pool_usable(dev, monkeypatch):
    cache, model = cache_pair(dev, SPEC, 2, seeded(normal))
    (mover, host), real = packed_mover(cache), TransferQueue._move
    with monkeypatch.context() as patch:
        patch.setattr(TransferQueue, "_move", lambda *args: (real(*args), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            mover.offload([1], [0])
    mover.offload([0], [0])
    mover.retrieve([0], [1]).wait()
    model.copy_blocks([0], [1])
    assert_cache(cache, model)
    assert host.nbytes == 4 * body_bytes(SPEC)


def test_threads_share_a_pool(dev):
    spec = kv.CacheSpec(2, 2, 64, 16, "bfloat16")
    cache, model = cache_pair(dev, spec, 12, seeded(normal))
    for plane in model.keys:
        plane[0::3] = noise(plane[0::3].shape)  # Half of each of these blocks spills.
    for ours, theirs in zip(cache.keys, model.keys, strict=True):
        ours.copy_from(theirs)
    dev.synchronize()
    mover, host = packed_mover(cache)

    def work(i):
        stream = dev.stream()
        for turn in range(40):
            mover.offload([3 * i + turn % 2], [i], stream=stream)
            stream.wait(mover.retrieve([i], [3 * i + 2], stream=stream))
            got = cache.keys[1][3 * i + 2].copy(stream=stream)
            np.testing.assert_array_equal(bits(got), bits(model.keys[1][3 * i + turn % 2]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert host.nbytes == 4 * body_bytes(spec)


class PackedMachine(OffloadMachine):
    PACKED = True


def test_any_mix_of_stores_transfers_and_held_streams(dev):
    examples = settings().max_examples * 2 // 5
    run_state_machine_as_test(
        lambda: PackedMachine(dev), settings=settings(stateful_step_count=20, max_examples=examples)
    )


@given(specs(), st.data())
def test_no_content_of_a_block_reaches_outside_its_own(dev, spec, data):
    cache, model = cache_pair(dev, spec, 3)
    mover, host = packed_mover(cache)
    size = body_bytes(spec) + data.draw(st.integers(0, max_spill_bytes(spec)))
    word = data.draw(
        st.sampled_from([b"\xff", b"\0\1\0\0", b"\7\0\xff\xff", b"\x7f\1\0\0\3\0\0\0"])
    )
    content = data.draw(st.sampled_from([(word * size)[:size], noise(size, "uint8").tobytes()]))
    restore(host, 3, content)
    mover.retrieve([3], [1]).wait()
    for ours, theirs in zip(cache.keys + cache.values, model.keys + model.values, strict=True):
        theirs[1] = ours.numpy()[1]
    assert_cache(cache, model)


def test_a_spill_is_never_read_past_its_end(dev):
    spec = kv.CacheSpec(1, 1, 64, 1, "bfloat16", latent_dim=1)
    cache = kv.PagedCache(spec, 1, device=dev)
    mover, host = packed_mover(cache)
    restore(host, 0, b"\0\1\0\0\4\0\0\0" + bytes(body_bytes(spec) - 8) + b"\xff" * 32)
    whole = stored(host, 0)
    host._spills.drop([0])  # The next spill gets that memory, so more 0xFF lies past its end.
    restore(host, 0, whole[:-10])
    mover.retrieve([0], [0]).wait()
    assert bits(cache.keys[0]).ravel().tolist() == [0x7800] * 32 + [0] * 32
    with pytest.raises(ValueError, match="a block has 112 to 144 bytes, not 145"):
        segments_to_fill(host, 0, 145)


def test_a_list_of_exceptions_is_never_read_past_its_end(dev):
    spec = kv.CacheSpec(1, 1, 64, 1, "bfloat16", latent_dim=1)
    cache = kv.PagedCache(spec, 1, device=dev)
    mover, host = packed_mover(cache)
    # As entries, the codes would give value 1 the exponent 0x11.
    restore(host, 0, b"\x80\0\xff\xff" + bytes(4) + b"\xff" * 8 + b"\x11\0" * 16 + bytes(64))
    mover.retrieve([0], [0]).wait()
    assert bits(cache.keys[0]).ravel().tolist() == [0x3F80, 0x3F80, 0x4000, 0x4000] * 16


def test_a_block_of_version_1_still_unpacks(dev):
    """Its K is a tile with exceptions, and its V a raw one."""
    spec = kv.CacheSpec(1, 2, 40, 8, "bfloat16")
    folder = Path(__file__).parents[1] / "data" / "packed_v1"
    cache = kv.PagedCache(spec, 1, device=dev)
    mover, host = packed_mover(cache)
    restore(host, 0, (folder / "packed.bin").read_bytes())
    mover.retrieve([0], [0]).wait()
    unpacked = cache.keys[0].numpy().tobytes() + cache.values[0].numpy().tobytes()
    assert unpacked == (folder / "plain.bin").read_bytes()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float8_e4m3fn"])
def test_other_dtypes_are_refused(dev, dtype):
    with pytest.raises(TypeError, match=f"needs a bfloat16 cache, but this one is {dtype}"):
        kv.HostCache(replace(SPEC, dtype=dtype), 1, device=dev, packed=True)


def test_other_refusals(unmapped):
    with pytest.raises(RuntimeError, match="needs mapped host memory"):
        kv.HostCache(SPEC, 1, device=unmapped, packed=True)
    with pytest.raises(ValueError, match="up to 268,435,456 bytes a layer"):
        kv.HostCache(replace(SPEC, block_size=2**17), 1, device=unmapped, packed=True)
