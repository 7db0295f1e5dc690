"""Parcels: re-sharding through a flat buffer, and the checksum."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.offload._parcel import CacheSection, ParcelBuffer, PieceList

from ..helpers import LAYOUTS, assert_cache, cache_pair, noise, put
from .helpers import fills, pages, specs


def runs(data, limit):
    start = data.draw(st.integers(0, limit - 1))
    return range(start, data.draw(st.integers(start + 1, limit)))


def whole(cache, tokens=None):
    return CacheSection(
        cache._planes, range(cache.spec.num_kv_heads), tokens or cache.spec.block_size
    )


@given(specs(), fills(), st.booleans(), st.sampled_from(["device", "pinned"]), st.data())
def test_a_section_arrives_in_a_cache_of_another_shape(dev, spec, fill, packed, memory, data):
    layers, heads = runs(data, spec.num_layers), runs(data, spec.num_kv_heads)
    size = data.draw(st.sampled_from([2, 6, 16]))
    other = replace(spec, num_layers=len(layers), num_kv_heads=len(heads), block_size=size)
    first, second = (data.draw(st.sampled_from(LAYOUTS)) for _ in range(2))
    source, before = cache_pair(dev, spec, 3, fill, layout=first)
    target, model = cache_pair(dev, other, 5, layout=second)
    piece = int(np.gcd(size, spec.block_size))
    src, dst = data.draw(st.permutations(range(3))), data.draw(st.permutations(range(5)))
    stop = data.draw(st.integers(1, min(3 * spec.block_size, 5 * size)))
    sent = PieceList(CacheSection(source._planes, heads, piece), src, 0, stop)
    received, span = PieceList(whole(target, piece), dst, 0, stop), runs(data, len(sent))
    _, room = sent.section.sizes(len(layers), len(span), packed)
    buffer = ParcelBuffer(kv.zeros(room + 16, "uint8", device=dev, memory=memory))

    buffer.gather(sent, span, layers, 7, packed)
    buffer.event.synchronize()
    nbytes, checksum = buffer.nbytes, buffer.checksum
    assert not buffer.memory.numpy()[nbytes:].any()
    buffer.scatter(received, span, range(len(layers)), 7, packed, nbytes)
    buffer.event.synchronize()
    assert buffer.checksum == checksum

    old, new = pages(before, first), pages(model, second)
    for (index, layer), part in itertools.product(enumerate(layers), range(2)):
        for token in range(span.start * piece, span.stop * piece):
            block, at = divmod(token, spec.block_size)
            rows = old[part * spec.num_layers + layer][src[block], at, heads.start : heads.stop]
            rows = rows if token < stop else np.zeros_like(rows)
            new[part * len(layers) + index][dst[token // size], token % size] = rows
    assert_cache(target, model)


@pytest.mark.parametrize("can_map", [True, False])
@pytest.mark.parametrize("width", [132, 33])
def test_the_checksum_sees_every_kind_of_damage(dev, monkeypatch, width, can_map):
    """Rows of 132 bytes get vectors that span tokens, and those of 33 single bytes."""
    monkeypatch.setattr(dev._backend, "can_map", can_map)
    cache = kv.PagedCache(kv.CacheSpec(2, 1, width, 4, "uint8", v_head_dim=0), 3, device=dev)
    for layer, keys in enumerate(cache.keys):
        keys.copy_from(noise(keys.shape, "uint8", layer) | 1)
    dev.synchronize()
    pieces, place = PieceList(whole(cache), [2, 0], 0, 7), (range(2), range(2))
    buffer = ParcelBuffer(kv.zeros(16 * width, "uint8", device=dev))
    buffer.gather(pieces, *place, 0, False)
    buffer.event.synchronize()
    sent, checksum = buffer.memory.numpy().reshape(2, 2, 4, width), buffer.checksum
    assert sent[:, :, :3].all()
    assert not sent[1, :, 3].any()

    def sum_of(content, seed=0):
        buffer.memory.copy_from(np.ascontiguousarray(content).ravel())
        dev.synchronize()
        buffer.scatter(pieces, *place, seed, False, content.size)
        buffer.event.synchronize()
        return buffer.checksum

    damaged = [sent[::-1], sent[:, ::-1], sent[..., ::-1], sent[:, :, [1, 0, 2, 3]], sent * 0]
    for bit in range(0, 32 * width, 37):
        damaged.append(flipped := sent.copy())
        flipped[0, 1].reshape(-1)[bit // 8] ^= 1 << bit % 8
    sums = [sum_of(sent), sum_of(sent, seed=1), *map(sum_of, damaged)]
    assert sums[0] == checksum
    assert len(set(sums)) == len(sums)


@given(specs(), st.data())
def test_a_damaged_parcel_changes_only_its_own_pieces(dev, spec, data):
    cache, model = cache_pair(dev, spec, 5)
    pieces = PieceList(whole(cache), [3, 1], 0, 2 * spec.block_size)
    size = data.draw(st.integers(*pieces.section.sizes(spec.num_layers, 2, True)))
    buffer = ParcelBuffer(put(dev, noise(size, "uint8", data.draw(st.integers(0, 99)))))
    buffer.scatter(pieces, range(2), range(spec.num_layers), 0, True, size)
    buffer.event.synchronize()
    for ours, theirs in zip(cache.keys + cache.values, model.keys + model.values, strict=True):
        theirs[[1, 3]] = ours.numpy()[[1, 3]]
    assert_cache(cache, model)


def test_lengths_and_ids_are_checked(dev):
    cache, model = cache_pair(dev)
    pieces = PieceList(whole(cache, 8), [0], 0, 16)
    buffer = ParcelBuffer(kv.zeros(40000, "uint8", device=dev))
    with pytest.raises(ValueError, match="take 65,536 to 65,536 bytes, not 65,536 in a buffer of"):
        buffer.gather(pieces, range(2), range(1), 0, False)
    with pytest.raises(ValueError, match="take 25,088 to 33,280 bytes, not 40,000"):
        buffer.scatter(pieces, range(1), range(1), 0, True, 40000)
    with pytest.raises(ValueError, match="span is range"):
        buffer.gather(pieces, range(2, 3), range(1), 0, False)
    with pytest.raises(ValueError, match=r"blocks\[0\] is 4"):
        PieceList(pieces.section, [4], 0, 16)
    with pytest.raises(ValueError, match="no pieces from token 0 to 17"):
        PieceList(pieces.section, [0], 0, 17)
    with pytest.raises(ValueError, match="must divide 16"):
        whole(cache, 3)
    with pytest.raises(ValueError, match="heads is range"):
        CacheSection(cache._planes, range(4, 9), 16)
    assert_cache(cache, model)
