import hashlib
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.prefix._keys import encode
from kvcuda.prefix._token_chain import NewTokens, TokenChain, digest_of

from ..helpers import LAYOUTS
from .helpers import SPEC, Engine, N, prompt, run_child

STORED = Path(__file__).parents[1] / "data" / "prefix_v1"
FP8 = replace(SPEC, dtype="float8_e4m3fn", v_head_dim=SPEC.head_dim)
TOKENS = [1, 2, 3, 4, 5, 6, 7, 2**31 - 1, 9]
CONTEXT = {"salt": "tenant", "extras": {"adapter": ("a", -17), "gain": 0.5}, "extras_at": {5: b"i"}}
COMMITTED = [
    "255317b63caf14e34057a702623314309b36f209e420f229d86902cd3259d2de",
    "554abf246db9ac19a9e1f60325628d79b46dcd337855270bac863a1e38fe5cf0",
]


def keys_of(tokens, **context):
    cache = kv.PagedCache(SPEC, 4, device="cpu")
    with kv.PrefixCache(cache, model="tiny@1", shard=(1, 2)).open(tokens, **context) as seq:
        return [key.hex() for key in seq._chain.keys]


def publish(prefix, s, tokens, **context):
    with prefix.open(tokens, stream=s, **context) as seq:
        seq.publish(len(tokens))
    s.synchronize()


@pytest.mark.parametrize(
    "tokens",
    [
        TOKENS,
        tuple(TOKENS),
        list(np.array(TOKENS)),
        *(np.array(TOKENS, dtype) for dtype in ("int32", "int64", "uint32", "uint64", ">i4")),
        np.repeat(TOKENS, 2)[::2],
        np.array(TOKENS[::-1], np.int32)[::-1],
    ],
)
def test_tokens_in_any_form_give_the_committed_keys(tokens):
    assert keys_of(tokens, **CONTEXT) == COMMITTED


@pytest.mark.parametrize("seed", ["1", "2"])
def test_keys_are_the_same_in_other_processes(seed):
    script = f"""
        prefix = kv.PrefixCache(kv.PagedCache(SPEC, 4, device="cpu"), model="tiny@1", shard=(1, 2))
        print(*(key.hex() for key in prefix.open({TOKENS}, **{CONTEXT})._chain.keys))
    """
    result = run_child(script, env={"PYTHONHASHSEED": seed})
    assert result.stdout.split() == COMMITTED, result.stderr


def test_the_documented_derivation_gives_the_committed_keys():
    def tag(letter, *parts):
        return letter + struct.pack("<Q", sum(map(len, parts))) + b"".join(parts)

    def digest(*parts):
        return hashlib.sha256(b"".join(parts)).digest()

    one, two, four, eight = (tag(b"i", b"%d" % number) for number in (1, 2, 4, 8))
    scales = tag(b"l", *[tag(b"b", struct.pack("<4f", 1, 1, 1, 1))] * 2)
    sizes = two, two, eight, eight, tag(b"n"), four
    fields = tag(b"l", tag(b"s", b"kvcuda-keys-1"), *sizes, tag(b"s", b"float16"), scales)
    model = digest(digest(fields, tag(b"l", one, two)), tag(b"s", b"tiny@1"))
    adapter = tag(b"l", tag(b"s", b"adapter"), tag(b"l", tag(b"s", b"a"), tag(b"i", b"-11")))
    gain = tag(b"l", tag(b"s", b"gain"), tag(b"f", struct.pack("<d", 0.5)))
    root = digest(model, tag(b"s", b"tenant"), tag(b"m", *sorted([adapter, gain])))
    first = digest(root, struct.pack("<4i", *TOKENS[:4]))
    second = digest(first, struct.pack("<5i", *TOKENS[4:8], 1), tag(b"b", b"i"))
    assert [first.hex(), second.hex()] == COMMITTED


def test_a_folder_of_version_1_still_opens(s, tmp_path):
    """An Engine served both prompts into it. If this fails, users' folders have become misses."""
    folder = shutil.copytree(STORED, tmp_path / "copy")
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("abc")) == 3
        assert engine.load(prompt("ab"), "tenant") == 2
        assert engine.hits == (0, 0, 5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"salt": "x"}, {"extras": "x"}),
        ({"salt": "x"}, {"salt": "y"}),
        ({"salt": "x"}, {"salt": b"x"}),
        ({"salt": ""}, {}),
        ({"salt": 0}, {}),
        ({"salt": 1}, {"salt": "1"}),
        ({"salt": 1}, {"salt": 1.0}),
        ({"salt": 2**64}, {"salt": 0}),
        ({"salt": "ab", "extras": "c"}, {"salt": "a", "extras": "bc"}),
        ({"extras": ("ab", "c")}, {"extras": ("a", "bc")}),
        ({"extras": (("a",), "b")}, {"extras": (("a", "b"),)}),
        ({"extras": {"a": "b"}}, {"extras": [("a", "b")]}),
        ({"extras": "x"}, {"extras_at": {0: "x"}}),
        ({"extras_at": {0: "x"}}, {"extras_at": {1: "x"}}),
        ({"extras_at": {0: None}}, {}),
    ],
)
def test_contexts_that_differ_share_nothing(host, ours, theirs):
    prefix = Engine(s := host.stream()).prefix
    publish(prefix, s, TOKENS, **ours)
    assert (prefix.lookup(TOKENS, **ours), prefix.lookup(TOKENS, **theirs)) == (2 * N, 0)


SCALARS = st.none() | st.integers(-17, 17) | st.text("1a", max_size=2) | st.binary(max_size=2)


@given(st.lists(st.recursive(SCALARS, lambda items: st.lists(items, max_size=3)), max_size=20))
def test_no_two_values_share_an_encoding(values):
    assert len({encode(value, "salt") for value in values}) == len(set(map(repr, values)))


def test_digests_are_hashlibs_at_every_length():
    content = np.random.default_rng(0).bytes(5000)
    for size in (*range(300), 5000):
        assert digest_of(content[:size]) == hashlib.sha256(content[:size]).digest()


def test_numpys_numbers_are_pythons():
    ours = [np.int8(3), np.True_, np.float16(0.5), np.float32(0.5), np.float64(0.5)]
    assert encode(ours, "extras") == encode([3, True, 0.5, 0.5, 0.5], "extras")


def test_the_order_of_a_dict_does_not_matter():
    one = keys_of(TOKENS, extras={"a": 1, "b": 2}, extras_at={1: "x", 2: "y"})
    assert one == keys_of(TOKENS, extras={"b": 2, "a": 1}, extras_at={2: "y", 1: "x"})


def test_a_block_after_another_parent_is_another_block(s):
    with Engine(s) as engine:
        engine.serve(prompt("ax"))
        engine.serve(prompt("b"))
        assert [engine.load(prompt(names)) for names in ("ax", "bx", "x")] == [2, 1, 0]


def test_an_image_parts_prompts_from_its_block_on(host):
    prefix, tokens = Engine(s := host.stream()).prefix, prompt("abc")
    publish(prefix, s, tokens, extras_at={N + 1: b"cat"})
    found = [prefix.lookup(tokens, extras_at={N + 1: image}) for image in (b"cat", b"dog")]
    assert found == [3 * N, N]


@given(st.lists(st.lists(st.tuples(st.integers(0, 3), st.none() | st.text("ab")), max_size=9)))
def test_keys_do_not_depend_on_how_the_tokens_arrived(pieces):
    def add(chain, pairs):
        extras_at = {i: extra for i, (_, extra) in enumerate(pairs) if extra is not None}
        chain.add(NewTokens([token for token, _ in pairs], extras_at))

    whole, grown = (TokenChain(bytes(32), N, None, None) for _ in range(2))
    add(whole, [pair for piece in pieces for pair in piece])
    for piece in pieces:
        before = grown.num_tokens
        add(grown, [(9, "rejected")] * len(piece))
        grown.truncate(before)
        add(grown, piece)
    assert grown.tags == whole.tags
    assert (grown.keys, len(grown.keys)) == (whole.keys, sum(map(len, pieces)) // N)


def found_in(folder, s, spec=FP8, model="tiny@1", shard=(0, 2), **scales):
    cache = kv.PagedCache(spec, 8, device=s.device, **{"k_scale": 2.0, **scales})
    with kv.PrefixCache(cache, model=model, shard=shard, host_bytes=0, disk=folder) as prefix:
        publish(prefix, s, TOKENS)
        return prefix.stats.disk_tokens


def test_a_shard_stands_for_its_fields(s, tmp_path):
    assert not found_in(tmp_path, s, shard=kv.Shard(8, tp_rank=1, tp_size=2, first_layer=3))
    assert found_in(tmp_path, s, shard=(8, 1, 2, 3))


def test_a_folder_reopened_for_anything_else_is_a_miss(s, tmp_path):
    changes = [
        {},
        {"model": "tiny@2"},
        {"shard": (1, 2)},
        {"shard": None},
        {"shard": kv.Shard(4, tp_rank=0, tp_size=2)},
        {"shard": kv.Shard(4, tp_rank=1, tp_size=2)},
        {"spec": replace(FP8, dtype="float8_e5m2")},
        {"spec": replace(FP8, num_kv_heads=4, head_dim=4, v_head_dim=4)},  # The same bytes a block.
        {"spec": replace(FP8, num_kv_heads=4, num_layers=1)},
        {"spec": replace(FP8, head_dim=4, v_head_dim=12)},
        {"spec": replace(FP8, head_dim=16, latent_dim=8)},
        {"spec": replace(FP8, head_dim=16)},
        {"spec": replace(FP8, block_size=2)},
        {"k_scale": 3.0},
        {"k_scale": 1.0, "v_scale": 2.0},
        {"v_scale": 2.0},
        {"k_scale": np.array([2.0, 3.0])},
        {"k_scale": np.array([[2.0, 3.0], [2.0, 3.0]])},
    ]
    assert [found_in(tmp_path, s, **change) for change in changes] == [0] * len(changes)
    assert found_in(tmp_path, s) == 2 * N
    assert found_in(tmp_path, s, k_scale=np.full((2, 2), 2.0)) == 2 * N


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_a_scale_that_can_change_is_refused(dev, name):
    cache = kv.PagedCache(FP8, 4, device=dev, **{name: kv.asarray(np.ones(2, "f"), device=dev)})
    with pytest.raises(ValueError, match=f"{name} is an array on the device"):
        kv.PrefixCache(cache, model="tiny@1")


def test_every_layout_shares_one_folder(s, tmp_path):
    for known, layout in enumerate([*LAYOUTS, LAYOUTS[0]]):
        with Engine(s, disk=tmp_path, layout=layout) as engine:
            assert engine.serve(prompt("abcd"[: known + 1])) == known
