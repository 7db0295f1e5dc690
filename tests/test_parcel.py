import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.offload._packing import body_bytes
from kvcuda.offload._parcel import Section, pack, unpack

from .helpers import LAYOUTS, SPEC, assert_cache, cache_pair, noise, put
from .test_offload import pages
from .test_packing import fills, specs


def runs(data, limit):
    start = data.draw(st.integers(0, limit - 1))
    return range(start, data.draw(st.integers(start + 1, limit)))


@given(specs(), fills(), st.booleans(), st.sampled_from(["device", "pinned"]), st.data())
def test_a_section_arrives_in_a_cache_of_another_shape(dev, spec, fill, packed, memory, data):
    layers, heads = runs(data, spec.num_layers), runs(data, spec.num_kv_heads)
    size = data.draw(st.sampled_from([2, 6, 16]))
    other = kv.CacheSpec(
        len(layers),
        len(heads),
        spec.head_dim,
        size,
        spec.dtype,
        v_head_dim=spec.v_head_dim,
        latent_dim=spec.latent_dim,
    )
    first, second = (data.draw(st.sampled_from(LAYOUTS)) for _ in range(2))
    source, before = cache_pair(dev, spec, 3, fill, layout=first)
    target, model = cache_pair(dev, other, 5, layout=second)
    tokens = int(np.gcd(size, spec.block_size))
    sent = Section(source, layers, heads, tokens)
    received = Section(target, range(len(layers)), range(len(heads)), tokens)
    src = data.draw(st.lists(st.integers(0, sent.num_pieces - 1), max_size=5))
    dst = data.draw(st.permutations(range(received.num_pieces)))[: len(src)]
    options = {"layers": runs(data, len(layers)), "packed": packed}
    room = sent.capacity(len(src), packed, options["layers"])
    buffer = kv.zeros(room + 16, "uint8", device=dev, memory=memory)

    parcel = pack(sent, src, buffer, **options)
    parcel.event.synchronize()
    assert not buffer.numpy()[parcel.nbytes :].any()
    unpack(received, dst, buffer[: parcel.nbytes], **options).event.synchronize()

    old, new = pages(before, first), pages(model, second)
    for layer in options["layers"]:
        for part in range(2):
            src_plane = old[part * spec.num_layers + layers[layer]]
            for i, j in zip(src, dst, strict=True):
                (p, n), (q, m) = divmod(i * tokens, spec.block_size), divmod(j * tokens, size)
                rows = src_plane[p, n : n + tokens, heads.start : heads.stop]
                new[part * len(layers) + layer][q, m : m + tokens] = rows
    assert_cache(target, model)


@given(specs(), st.data())
def test_a_damaged_parcel_changes_only_its_own_pieces(dev, spec, data):
    cache, model = cache_pair(dev, spec, 5)
    section = Section(cache, range(spec.num_layers), range(spec.num_kv_heads), spec.block_size)
    size = data.draw(st.integers(2 * body_bytes(spec), section.capacity(2, packed=True)))
    content = noise(size, "uint8", data.draw(st.integers(0, 99)))
    unpack(section, [3, 1], put(dev, content), packed=True).event.synchronize()
    for ours, theirs in zip(cache.keys + cache.values, model.keys + model.values, strict=True):
        theirs[[1, 3]] = ours.numpy()[[1, 3]]
    assert_cache(cache, model)


def test_lengths_and_ids_are_checked(dev):
    cache, model = cache_pair(dev)
    section = Section(cache, range(1), range(8), 8)
    buffer = kv.zeros(40000, "uint8", device=dev)
    with pytest.raises(ValueError, match="take 65,536 to 65,536 bytes, not 40,000"):
        pack(section, [0, 1], buffer)
    with pytest.raises(ValueError, match="take 25,088 to 33,280 bytes, not 40,000"):
        unpack(section, [0], buffer, packed=True)
    with pytest.raises(ValueError, match="pieces"):
        unpack(section, [8], buffer[: SPEC.block_bytes // 2])
    with pytest.raises(ValueError, match="must divide 16"):
        Section(cache, range(1), range(8), 3)
    with pytest.raises(ValueError, match="heads is range"):
        Section(cache, range(1), range(4, 9), 16)
    assert_cache(cache, model)
