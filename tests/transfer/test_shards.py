"""Different shapes on each side, against NumPy."""

import contextlib
import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcuda as kv

from ..helpers import LAYOUTS
from .helpers import BUFFERS, MODEL, OK, Rank

SIZES = [1, 2, 4, 8]


def exchange(senders, receivers, tokens, cached=0, seed=0, layerwise=False, packed=False):
    """Every rank names all of the other side. Each receiver must get each of its bytes once."""
    rng = np.random.default_rng(seed)
    names = [[each.get("name") for each in side] for side in (senders, receivers)]
    for sender, receiver in itertools.product(senders, receivers):
        sender.connect(receiver.get("address"))
    for each in rng.permutation(senders + receivers):
        size = each.spec.block_size
        blocks = rng.permutation(each.cache.num_blocks)[: -(-tokens // size)]
        if each in senders:
            each.send(7, blocks, names[1], num_tokens=tokens, packed=packed)
            continue
        piece = math.gcd(size, senders[0].spec.block_size)
        arriving = range(cached, -(-tokens // piece) * piece)
        each.recv(7, blocks, names[0], num_tokens=tokens, num_cached=cached, layerwise=layerwise)
        each.imagine(7, each.incoming.pop(7), range(cached, tokens))
        for twin, token in itertools.product(each.twin, arriving[tokens - cached :]):
            twin[:, blocks[token // size], token % size] = 0  # The rest of the last piece.
    for each in senders + receivers:
        assert each.finish(7) == OK
        assert each.wrong_blocks() == []
    for each in receivers:
        records, spec = each.sessions[7].records, each.cache.spec
        total = spec.block_bytes * len(arriving) // spec.block_size
        assert sum(record.nbytes for record in records) == total
        assert packed or sum(record.link_bytes for record in records) == total


@st.composite
def sides(draw, model):
    cuts = draw(st.sets(st.integers(1, model.num_layers), max_size=2)) | {0, model.num_layers}
    spec = replace(model, block_size=draw(st.sampled_from([1, 2, 4, 6, 8])))
    size = draw(st.sampled_from(SIZES[:3]))
    least = spec.block_bytes // spec.num_layers + 256
    options = {
        "layout": draw(st.sampled_from(LAYOUTS)),
        "staging_bytes": BUFFERS * least * draw(st.sampled_from([2, 3, 20])),
        "num_blocks": 24 // spec.block_size + 2,
    }
    return spec, [
        {"tp": (rank, size), "layers": range(*ends), **options}
        for ends in itertools.pairwise(sorted(cuts))
        for rank in range(size)
    ]


@st.composite
def models(draw):
    layers, width = draw(st.integers(1, 5)), draw(st.sampled_from([3, 8, 20]))
    dtype = draw(st.sampled_from(["float32", "bfloat16", "float8_e5m2"]))
    if draw(st.integers(0, 3)) == 0:
        return kv.CacheSpec(layers, 1, width, 1, dtype, latent_dim=width - 2)
    heads, v_width = draw(st.sampled_from(SIZES)), draw(st.sampled_from([width, 16]))
    return kv.CacheSpec(layers, heads, width, 1, dtype, v_head_dim=v_width)


@settings(max_examples=settings().max_examples // 2)
@given(model=models(), data=st.data())
def test_any_shapes_equal_numpy(dev, model, data):
    with contextlib.ExitStack() as stack:
        ranks = []
        for prefix in "pd":
            spec, places = data.draw(sides(model))
            ranks.append([])
            for number, options in enumerate(places):
                ranks[-1].append(Rank(dev, f"{prefix}{number}", spec, **options))
                stack.callback(ranks[-1][-1].close)
        tokens = 24 - data.draw(st.integers(0, 24))
        cached = data.draw(st.integers(0, tokens // spec.block_size)) * spec.block_size
        exchange(*ranks, tokens, cached, data.draw(st.integers(0, 99)), data.draw(st.booleans()))


@pytest.mark.parametrize("heads", SIZES)
def test_every_pair_of_tensor_parallel_sizes(rank, heads):
    spec = kv.CacheSpec(1, heads, 8, 4, "bfloat16")
    for sizes in itertools.product(SIZES, SIZES):
        senders, receivers = (
            [rank(f"{prefix}{i}", spec, tp=(i, size), num_blocks=3) for i in range(size)]
            for prefix, size in zip("pd", sizes, strict=True)
        )
        exchange(senders, receivers, 8)
        for each in senders + receivers:
            each.close()


def test_ranks_beyond_the_heads_hold_copies():
    assert [list(kv.Shard(2, tp_rank=i, tp_size=4).heads) for i in range(4)] == [[0], [0], [1], [1]]
    with pytest.raises(ValueError, match="8 KV heads cannot be shared evenly among 3 ranks"):
        kv.Shard(8, tp_size=3)
    with pytest.raises(ValueError, match="tp_rank is 2"):
        kv.Shard(8, tp_rank=2, tp_size=2)


def test_mla_copies_share_the_sending(rank):
    spec = kv.CacheSpec(3, 1, 576, 4, "bfloat16", latent_dim=512)
    senders, receivers = ([rank(f"{x}{i}", spec, tp=(i, 2)) for i in range(2)] for x in "pd")
    exchange(senders, receivers, 10)
    sent = [[bool(record.nbytes) for record in each.sessions[7].records] for each in senders]
    assert sent == [[True, False], [False, True]]


@pytest.mark.parametrize("layerwise", [False, True])
def test_packed_noise_is_resharded_exactly(rank, layerwise):
    senders = [rank("p", layout="HND")]
    receivers = [rank(f"d{i}", replace(MODEL, block_size=32), tp=(i, 2)) for i in range(2)]
    exchange(senders, receivers, 200, 32, layerwise=layerwise, packed=True)


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([{"tp": (0, 2)}], "none of the peers holds head 2 of layer 0"),
        ([{"layers": range(3)}], "none of the peers holds head 0 of layer 3"),
        ([{}, {"tp": (1, 2)}], "both hold head 2 of layer 0"),
    ],
)
def test_senders_must_hold_everything_once(rank, places, message):
    d, senders = rank("d"), [rank(f"p{i}", **place) for i, place in enumerate(places)]
    d.recv(1, [4, 5], [d.connect(each.get("address")) for each in senders])
    for each in senders:
        each.send(1, [0, 1], "d")
    assert d.finish(1).blocks == (4, 5)
    for each in d, *senders:
        assert message in each.finish(1).message
    assert d.wrong_blocks() == []


def test_peers_must_have_the_same_window(rank):
    windowed = replace(MODEL, window=128)
    receiver = rank("d", windowed)
    assert rank("p", windowed).connect(receiver.get("address")) == "d"
    for name, window in ("full", None), ("wider", 256):
        with pytest.raises(ConnectionError, match="'bfloat16 with a window of 128' at 'd'"):
            rank(name, replace(MODEL, window=window)).connect(receiver.get("address"))
