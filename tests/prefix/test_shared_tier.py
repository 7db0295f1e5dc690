"""The shared tier, on a store in a dict. `test_mooncake` has the real one."""

import json
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.stores import _shared, _shared_calls

from ..helpers import ROOT, eventually
from ..stores.dict_store import DictStore
from .helpers import BF16, PATIENCE, Engine, N, block_files, numbered, prompt, run_child, stuck
from .server import FULL, STATE, Server, window

pytestmark = pytest.mark.usefixtures("warned")

GROUPS = [FULL, window(6), STATE]


@pytest.fixture
def store():
    return DictStore()


@pytest.fixture
def small_batches(small_batches, monkeypatch):
    monkeypatch.setattr(_shared, "KEYS_PER_QUERY", 5)


def share(s, store, *prompts, **options):
    """Another replica serves them."""
    with Engine(s, shared=store, **options) as engine:
        for tokens in prompts:
            engine.serve(tokens)


def hits(engine):
    return *engine.hits, engine.prefix.stats.shared_tokens // N


def test_a_replica_hits_what_another_computed_and_keeps_it_in_the_faster_tiers(
    s, packs, store, tmp_path
):
    share(s, store, tokens := prompt("aNAb"))
    with Engine(s, host=8, disk=tmp_path, shared=store) as engine:
        assert (engine.lookup(tokens), engine.lookup(tokens, "another tenant")) == (4, 0)
        assert (engine.load(tokens), hits(engine)) == (4, (0, 0, 0, 4))
        engine.empty_device()
        assert (engine.load(tokens), hits(engine)) == (4, (0, 4, 0, 4))
    assert (len(block_files(tmp_path)), store.count("save"), store.count("load")) == (4, 4, 4)


@pytest.mark.parametrize("host_blocks", [0, 12, 50])
def test_a_prompt_far_longer_than_the_scratch(s, packs, store, small_batches, host_blocks):
    share(s, store, tokens := prompt("a" * 30 + "N"), blocks=32, host=host_blocks)
    assert {len(keys) for name, keys in store.calls if name == "save"} == {1, 2}
    with Engine(s, 32, host_blocks, shared=store) as engine:
        lifted = min(host_blocks, 31)
        assert engine.prefix.prefetch(tokens).result(PATIENCE) == lifted * N
        assert (engine.load(tokens), hits(engine)) == (31, (0, lifted, 0, 31 - lifted))


def test_replicas_that_pack_and_that_do_not_share_one_prompt(s, store):
    for length in range(1, 7):
        share(s, store, prompt("aANNbA"[:length]), spec=BF16, packed=length % 3 > 0)
    assert len(set(map(len, store.values.values()))) == 4
    for packed, lifted in (False, 0), (True, 2):
        with Engine(s, host=8, spec=BF16, packed=packed, shared=store) as engine:
            assert engine.prefix.prefetch(prompt("aANNbA")).result(PATIENCE) == lifted * N
            assert engine.load(prompt("aANNbA")) == 6


@pytest.mark.parametrize("kind", [Engine, Server])
def test_the_store_goes_on_where_the_faster_tiers_end(s, store, tmp_path, kind):
    with kind(s, shared=store) as other:
        other.serve(prompt("abcde"))
    with kind(s, disk=tmp_path) as other:
        other.serve(prompt("ab"))
    for key in list(store.values)[:2]:
        del store.values[key]
    with kind(s, disk=tmp_path, shared=store) as replica:
        assert (replica.load(prompt("abcde")), hits(replica)) == (5, (0, 0, 2, 3))
    assert (len(store.values), store.count("save")) == (5, 7)  # The hit filled the gap.


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("pool", [None, 20_000])
def test_groups(s, store, packed, pool):
    options = {"specs": GROUPS, "pool": pool, "packed": packed, "shared": store}
    with Server(s, **options) as server:
        server.serve(prompt("ab"))
        server.serve(prompt("abcd"))
    with Server(s, **options) as server:
        assert (server.serve(prompt("abcde")), hits(server)) == (4, (0, 0, 0, 4))
    for key in list(store.values):  # Whichever block is lost, the hit is one that all groups have.
        fewer = DictStore(store.values)
        del fewer.values[key]
        with Server(s, **options | {"shared": fewer}) as server:
            assert server.serve(prompt("abcde")) in (0, 2, 4, 5)


def test_a_window_may_lie_partly_on_the_disk_and_partly_in_the_store(s, store, tmp_path):
    options = {"specs": [window(4 * N + 1)], "disk": tmp_path, "shared": store}
    with Server(s, **options) as server:
        server.serve(prompt("abcd"))
    for key in list(store.values)[::2]:
        del store.values[key]
    with Server(s, **options) as server:
        disk, keys = server.prefix._tiers.disk, server.admit(prompt("abcd")).seq._chain.keys
    with disk._index.changing() as tables:
        for key in keys[1::2]:
            tables.drop(tables.number(key))
    disk.close()
    for key in keys[::2]:
        store.values.pop(f"kvcuda/1/{key.hex()}", None)
    with Server(s, **options) as server:
        assert (server.load(prompt("abcd")), hits(server)) == (4, (0, 0, 2, 2))


def test_ranks_agree_on_the_shortest_hit(s, store):
    barrier, said = threading.Barrier(2, timeout=PATIENCE), [None, None]

    def run(rank):
        def agree(values):
            said[rank] = values
            barrier.wait()
            least = np.minimum(*said)
            barrier.wait()
            return least

        with Server(s.device.stream(), shared=store, shard=rank, agree=agree) as server:
            return server.serve(prompt("abcd"))

    for rank in range(2):
        with Server(s, shared=store, shard=rank) as server:
            server.serve(prompt("abcd"))
    del store.values[list(store.values)[6]]
    with ThreadPoolExecutor(2) as pool:
        assert [list(pool.map(run, range(2))) for _ in range(2)] == [[2, 2], [4, 4]]


def test_values_are_read_in_batches_straight_into_pinned_memory(s, store):
    share(s, store, prompt("abcd"))
    with Engine(s, shared=Mock(wraps=store)) as engine:
        tiers = engine.prefix._tiers
        assert engine.load(prompt("abcd")) == 4
        [call] = tiers.shared._store.load.call_args_list
        [chunk] = tiers.readers[0]._scratch[0][0]._memory._chunks
        assert [np.shares_memory(each, chunk.array) for each in call.args[1]] == [True] * 4


def test_a_decode_step_asks_about_its_own_blocks_however_long_the_sequence(s, store):
    with Engine(s, 110, shared=store) as engine, engine.open(numbered(0, 100)) as request:
        request.publish()
        engine.settle()
        store.calls.clear()
        request.extend([1] * N)
        request.publish()
        engine.settle()
        assert (store.count("contains"), store.count("save")) == (3, 1)
        store.values.clear()  # As a restart does.
        request.extend([1] * N)
        request.publish()
        engine.settle()
        assert len(store.values) == 102


# The format


def test_a_value_is_as_the_docs_say(s, store):
    share(s, store, prompt("a"))
    [(name, value)] = store.values.items()
    key, block = bytes.fromhex(name.removeprefix("kvcuda/1/")), value[:-52]
    trailer = key, len(block), zlib.crc32(key + block), 0, 1, b"KVCU"
    assert value[-52:] == struct.pack("<32sQIHH4s", *trailer)


@pytest.mark.parametrize("packed", [False, True])
def test_values_of_version_1_still_load(s, packed):
    """The first block is raw, and the others are packed: with no spill, and with one."""
    values = json.loads((ROOT / "tests/data/shared_v1.json").read_text())
    store = DictStore({name: bytes.fromhex(value) for name, value in values.items()})
    with Engine(s, spec=BF16, packed=packed, shared=store) as engine:
        assert engine.load(prompt("abN")) == 3


# Faults


def with_trailer(value, **changes):
    """With a checksum that fits."""
    key, size, _, encoding, version, magic = struct.unpack("<32sQIHH4s", value[-52:])
    block = changes.pop("block", value[:-52])
    fields = {"size": len(block), "encoding": encoding, "version": version} | changes
    size, encoding, version = fields.values()
    crc = zlib.crc32(key + block, encoding)
    return block + struct.pack("<32sQIHH4s", key, size, crc, encoding, version, magic)


DAMAGE = {
    "flipped": lambda value, _: bytes([value[0] ^ 1]) + value[1:],
    "cut short": lambda value, _: value[:-1],
    "lacks its start": lambda value, _: value[1:],
    "empty": lambda *_: b"",
    "zeroed": lambda value, _: bytes(len(value)),
    "another key's": lambda _, other: other,
    "another block's bytes": lambda value, other: other[:-52] + value[-52:],
    "a later version": lambda value, _: with_trailer(value, version=2),
    "an unknown encoding": lambda value, _: with_trailer(value, encoding=7),
    "too small a block": lambda value, _: with_trailer(value, block=value[:32]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_wrong_value_is_a_miss_and_is_replaced(s, packs, store, warned, damage):
    share(s, store, tokens := prompt("abcd"))
    _, _, third, fourth = store.values
    store.values[third] = DAMAGE[damage](store.values[third], store.values[fourth])
    with Engine(s, shared=store) as engine:
        assert (engine.serve(tokens), engine.prefix.stats.shared_errors) == (2, 1)
        assert "a value is damaged" in str(warned.pop().message)
    with Engine(s, shared=store) as engine:
        assert (engine.load(tokens), store.count("save")) == (4, 5)


def test_a_value_that_goes_between_contains_and_load_is_only_a_miss(s, store):
    share(s, store, prompt("abcd"))
    store.faults["load"] = lambda: store.values.pop(list(store.values)[1])
    with Engine(s, shared=store) as engine:
        assert (engine.load(prompt("abcd")), engine.prefix.stats.shared_errors) == (1, 0)


@pytest.mark.parametrize("kind", [Engine, Server])
@pytest.mark.parametrize(
    ("method", "fault"),
    [
        ("contains", {"side_effect": ConnectionError}),
        ("contains", {"return_value": None}),
        ("contains", {"return_value": [True]}),
        ("load", {"side_effect": SystemExit}),
        ("load", {"return_value": ["many"] * 2}),
        ("load", {"return_value": [1 << 40] * 2}),
        ("load", {"return_value": [300] * 3}),
    ],
)
def test_a_store_that_fails_costs_a_miss_and_is_used_again(
    s, store, warned, monkeypatch, kind, method, fault
):
    with kind(s, shared=store) as other:
        other.serve(prompt("ab"))
    with kind(s, shared=store) as replica:
        with monkeypatch.context() as patch:
            patch.setattr(store, method, Mock(**fault))
            assert [replica.load(prompt("ab")) for _ in range(20)] == [0] * 20
        assert replica.prefix.stats.shared_errors >= 20
        assert replica.load(prompt("ab")) == 2
    assert "the shared store" in str(warned.pop().message)


def test_a_full_store_drops_writes_and_spares_the_disk(s, store, warned, tmp_path):
    with Engine(s, disk=tmp_path, shared=store) as engine:
        store.faults["save"] = Mock(side_effect=OSError("it is full"))
        engine.serve(prompt("ab"))
        engine.serve(prompt("x"))
        stats = engine.prefix.stats
        assert (stats.dropped_writes, stats.dropped_shared_writes, stats.shared_errors) == (3, 3, 2)
        assert (len(block_files(tmp_path)), "it is full" in str(warned.pop().message)) == (3, True)
        store.faults.clear()
        engine.load(prompt("ab"))
        assert (len(store.values), engine.prefix.stats.dropped_writes) == (2, 1)


@pytest.mark.parametrize("method", ["contains", "load"])
def test_a_stuck_store_delays_one_request_and_is_used_again(s, store, warned, method):
    share(s, store, prompt("ab"))
    with Engine(s, shared=store, shared_timeout=0.2) as engine:
        with stuck(store, method):
            assert engine.load(prompt("ab")) == 0
            store.calls.clear()
            assert (engine.load(prompt("ab")), engine.serve(prompt("x")), store.calls) == (0, 0, [])
            assert "did not answer in 0.2 s" in str(warned.pop().message)
        eventually(lambda: engine.lookup(prompt("ab")))
        assert (engine.load(prompt("ab")), engine.prefix.stats.shared_errors) == (2, 1)


def test_a_store_that_fails_slowly_is_probed_until_it_is_back(s, store, warned, monkeypatch):
    monkeypatch.setattr(_shared_calls, "SLOW_FAILURE_SECONDS", 0.01)
    monkeypatch.setattr(_shared_calls, "PROBE_SECONDS", 0.01)
    share(s, store, prompt("ab"))
    store.faults["contains"] = lambda: time.sleep(0.02) or 1 / 0
    with Engine(s, shared=store) as engine:
        assert [engine.load(prompt("ab")) for _ in range(5)] == [0] * 5
        store.calls.clear()
        eventually(lambda: len(store.calls) > 2)
        store.faults.clear()
        eventually(lambda: engine.lookup(prompt("ab")))
        assert engine.prefix.stats.shared_errors == 1
    warned.pop()


def test_a_load_that_was_given_up_cannot_write_into_a_later_hit(
    s, store, warned, small_batches, monkeypatch
):
    monkeypatch.setattr(_shared_calls, "LOST_SECONDS", 0.01)
    monkeypatch.setattr(_shared_calls, "PROBE_SECONDS", 0.01)
    share(s, store, prompt("ab"), prompt("uvwxyz"))
    free, abandoned, real = threading.Event(), [], store.load

    def load(keys, buffers):
        if not abandoned:
            abandoned.extend(buffers)
            assert free.wait(PATIENCE)
        else:
            assert not any(np.shares_memory(a, b) for a in abandoned for b in buffers)
        return real(keys, buffers)

    store.load = load
    with Engine(s, shared=store, shared_timeout=0.3) as engine:
        assert engine.load(prompt("ab")) == 0
        eventually(lambda: engine.lookup(prompt("ab")))
        for _ in range(3):
            assert engine.load(prompt("uvwxyz")) == 6
            engine.empty_device()
    free.set()  # Closing did not wait for it.
    warned.pop()


def test_loads_that_keep_all_the_scratch_make_misses_and_no_hang(
    s, store, warned, small_batches, monkeypatch
):
    monkeypatch.setattr(_shared_calls, "LOST_SECONDS", 0.01)
    share(s, store, tokens := numbered(0, 8), blocks=9)
    with Engine(s, 9, shared=store, shared_timeout=0.1) as engine:
        with stuck(store, "load"):
            for _ in range(2):
                eventually(lambda: engine.lookup(tokens))
                assert engine.load(tokens) == 0
        eventually(lambda: engine.load(tokens) == 8)
    warned.pop()


@pytest.mark.parametrize("method", ["contains", "load", "save"])
def test_a_stuck_store_holds_up_neither_a_step_nor_the_disk(s, store, tmp_path, method):
    with Server(s, shared=store) as other:
        other.serve(prompt("ab"))
    with Server(s, disk=tmp_path) as other:
        other.serve(prompt("xy"))
    options = {"host": 8, "disk": tmp_path, "shared": store, "shared_timeout": PATIENCE}
    with Server(s, blocks=16, **options) as server, stuck(store, method) as entered:
        server.serve([1, 2, 3, 4])
        late = server.open(prompt("ab"), timeout=0.3)
        assert server.poll(wait=True) == [late]
        assert late.seq.num_cached == (2 * N if method == "save" else 0)
        assert (server.load(prompt("xy")), entered.wait(PATIENCE)) == (2, True)
        eventually(lambda: len(block_files(tmp_path)) >= 3)


def test_flush_and_close_wait_for_a_slow_save_but_not_for_ever(s, store, warned):
    store.faults["save"] = lambda: time.sleep(0.1)
    with Engine(s, shared=store) as engine:
        engine.serve(prompt("a"))
        assert len(store.values) == 1
        engine.serve(prompt("b"), flush=False)
    assert len(store.values) == 2
    with stuck(store, "save"), Engine(s, shared=store, shared_timeout=0.05) as engine:
        engine.serve(prompt("c"), flush=False)
    assert (engine.prefix.stats.dropped_writes, "0.2 s" in str(warned.pop().message)) == (1, True)


def test_a_process_exits_while_its_store_hangs():
    script = """
        import threading
        from tests.stores.dict_store import DictStore
        store = DictStore()
        store.faults["save"] = threading.Event().wait
        engine = Engine(s, shared=store, shared_timeout=0.05)
        engine.serve(prompt("ab"), flush=False)
    """
    result = run_child(script)
    assert (result.returncode, result.stderr.count("RuntimeWarning")) == (0, 1), result.stderr


def test_bad_arguments(s, store):
    with pytest.raises(TypeError, match=r"MooncakeStore.* has no method contains, load, save"):
        Engine(s, shared="127.0.0.1:50051")
    with pytest.raises(ValueError, match="shared_timeout is -1"):
        Engine(s, shared=store, shared_timeout=-1)
    with Engine(s, shared=store) as engine, pytest.raises(ValueError, match="a new model name"):
        engine.reset()


def test_a_store_implies_a_host_tier(s, store):
    cache = kv.PagedCache(kv.CacheSpec(4, 8, 128, 16, "bfloat16"), 2, device=s.device)
    with kv.PrefixCache(cache, model="m", shared=store) as prefix:
        assert prefix.stats.blocks[1].free * cache.spec.block_bytes == 256 << 20


def test_a_value_that_is_listed_but_never_loads_is_saved_over(s, store):
    """Mooncake treats a value so if it is longer than its buffer."""
    share(s, store, tokens := prompt("abc"))
    store.values[list(store.values)[1]] = None
    with Engine(s, shared=store) as engine:
        assert (engine.serve(tokens), engine.prefix.stats.shared_errors) == (1, 0)
    with Engine(s, shared=store) as engine:
        assert engine.load(tokens) == 3


def test_a_store_that_is_a_container_is_not_named_by_its_contents(s):
    class Values(dict):
        contains = load = save = Mock(side_effect=OSError)

    warns = pytest.warns(RuntimeWarning, match="the shared store Values: OSError")
    with Engine(s, shared=Values(key=b"a tenant's KV")) as engine, warns:
        engine.lookup(prompt("a"))


def test_a_miss_is_an_error_while_lost_loads_have_all_the_scratch(
    s, store, small_batches, monkeypatch, warned
):
    monkeypatch.setattr(_shared_calls, "LOST_SECONDS", 0.01)
    share(s, store, tokens := prompt("abcdefgh"), blocks=9)
    with Engine(s, 9, shared=store, shared_timeout=0.5) as engine, stuck(store, "load"):
        assert engine.load(tokens) == 0
        eventually(lambda: engine.lookup(tokens) == 8)
        before = engine.prefix.stats.shared_errors
        assert (engine.load(tokens), engine.prefix.stats.shared_errors) == (0, before + 1)
    assert "did not answer" in str(warned.pop().message)
