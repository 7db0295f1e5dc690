"""What only packed tiers do. The other prefix suites run with packing too."""

import gc
import logging
import os
import random
import shutil
import threading
import weakref
import zlib
from fcntl import F_GETFL, fcntl
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.offload._link import Lane
from kvcuda.offload._packing import body_bytes, max_spill_bytes
from kvcuda.offload._spills import Spills
from kvcuda.stores import _host
from kvcuda.stores._disk import Disk
from kvcuda.stores._disk_files import BlockFiles
from kvcuda.stores._store import PACKED, RAW

from ..helpers import ROOT, canary
from ..stores.helpers import sql
from .helpers import (
    BF16,
    PATIENCE,
    SPEC,
    Engine,
    N,
    Request,
    block_files,
    numbered,
    prompt,
    stalled,
)

# Its pages are whole tiles, so it packs as a model's blocks do.
WIDE = kv.CacheSpec(num_layers=2, num_kv_heads=8, head_dim=256, block_size=N, dtype="bfloat16")
BODY, SPILL = body_bytes(BF16), max_spill_bytes(BF16)


@pytest.fixture(autouse=True)
def packing(monkeypatch, warned):
    monkeypatch.setattr(Engine, "packs", True)


@pytest.fixture
def short_of_memory(monkeypatch):
    """Call it, and no spill can be had, until it is called with False."""

    class Stingy:
        def __init__(self, *args):
            vars(self)["spills"] = Spills(*args)

        def __setattr__(self, name, value):
            setattr(self.spills, name, value)

        def __getattr__(self, name):
            return getattr(self.spills, name)

        def reserve(self, route):
            self.refuse(1)
            return self.spills.reserve(route)

        def replace(self, block, nbytes):
            self.refuse(nbytes)
            return self.spills.replace(block, nbytes)

        def refuse(self, nbytes):
            if nbytes and short[-1]:
                raise MemoryError("cannot pin")

    short = [False]
    monkeypatch.setattr("kvcuda.offload._host_cache.Spills", Stingy)
    return lambda now=True: short.append(now)


def encodings(folder):
    return [row[0] for row in sql(folder, "SELECT encoding FROM blocks ORDER BY number")]


def store(s, folder, tokens, packed=True, spec=BF16):
    with Engine(s, 16, disk=folder, packed=packed, spec=spec) as engine:
        return engine.serve(tokens)


def from_host(engine, tokens):
    engine.empty_device()
    return engine.load(tokens)


def assert_nothing_is_held(engine):
    prefix = engine.prefix
    engine.settle()
    engine.stream.device.synchronize()
    assert prefix.num_free_blocks == engine.cache.num_blocks
    tiers = prefix._tiers
    for host in engine.host, *tiers.writers[0]._scratch, *tiers.readers[0]._scratch.values():
        host.ledger.reap()
        assert host.ledger.num_idle() == host.ledger.size


# Capacity


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize(
    ("letter", "packed", "kept"),
    [("a", False, 40), ("a", True, 52), ("N", True, 48), ("A", True, 39)],
)
def test_what_fits_in_the_bytes_of_40_blocks(s, tmp_path, tier, letter, packed, kept):
    budget, tokens = 40 * WIDE.block_bytes, prompt(letter * 60)
    options = {"host_bytes": budget}
    if tier == "disk":
        options = {"host_bytes": 0, "disk": tmp_path, "disk_bytes": budget}
    cache = kv.PagedCache(WIDE, 61, device=s.device)
    with kv.PrefixCache(cache, model="m", packed=packed, max_wait=PATIENCE, **options) as prefix:
        for asked, expected in (tokens, 0), ([1] * 61 * N, 0), (tokens, kept * N):
            with prefix.open(asked, stream=s) as seq:
                assert seq.num_cached == expected
                Request(cache, seq, asked, "m", s, seq.num_cached).check().compute()
                seq.publish(len(asked) * (asked is tokens))
            s.synchronize()
            prefix.flush()
        held = sum(path.stat().st_size for path in block_files(tmp_path))
        assert 0.97 * budget < (held or prefix._tiers.groups[0].host._memory.nbytes) <= budget


@pytest.mark.parametrize("policy", ["reuse", "lru"])
def test_the_host_stays_within_its_bytes_and_recovers_from_data_that_does_not_pack(s, policy):
    draw = random.Random(0)
    with Engine(s, 13, host=12, policy=policy) as engine:
        for _ in range(60):
            tokens = prompt(draw.choices("aAN", k=draw.randint(1, 6)))
            engine.serve(tokens)
            assert engine.host_bytes == 12 * BODY
            assert N * from_host(engine, tokens) == len(tokens) - 1
        engine.serve(numbered(0, 12))
        assert from_host(engine, numbered(0, 12)) == 12


def test_spills_are_brought_within_the_bytes_without_a_flush(s):
    with Engine(s, host=12) as engine:
        for number in range(20):
            engine.serve(prompt("AB"), salt=number, flush=False)
            engine.host.drain()
            with engine.open([1]) as request:
                request.extend([1] * N)
                request.publish()
            engine.host.drain()
            assert engine.host_bytes == 12 * BODY


@pytest.mark.parametrize("lengths", [range(1, 12), [3, 7]])
def test_a_chain_that_grows_past_the_host_keeps_its_start(s, lengths):
    with Engine(s, 16, host=8) as engine:
        for length in lengths:
            engine.serve(tokens := prompt("A" * length))
            assert from_host(engine, tokens) == min(length, 6)  # Three spills fill a block.


@pytest.mark.parametrize("policy", ["reuse", "lru"])
def test_spills_evict_older_blocks_and_not_their_own(s, policy):
    with Engine(s, host=8, policy=policy) as engine:
        for name in "abcde" * 4:
            engine.serve(prompt(name))
        with engine.open(prompt("ABC")) as request:
            request.publish()
        for name in "abcde":  # These are now the more recently used.
            engine.open(prompt(name)).seq.close()
        engine.settle()
        assert from_host(engine, prompt("ABC")) == 3


def keep_hot(engine, salts):
    for salt in salts:
        engine.open(prompt("N"), salt).seq.close()


@pytest.mark.parametrize("policy", ["reuse", "lru"])
def test_spills_that_outlive_their_neighbours_are_gathered(s, policy):
    with Engine(s, host=40, spec=WIDE, policy=policy) as engine:
        for hot in range(1, 13):  # One to a slab, which takes twelve of these spills.
            for salt in hot, *((hot, cold) for cold in range(11)):
                engine.serve(prompt("N"), salt)
                keep_hot(engine, range(1, hot + 1))
        for number in range(40):
            engine.serve(numbered(number, 1))
            keep_hot(engine, range(1, 13))
        assert len(engine.host.ledger) >= 37
        engine.empty_device()
        assert [engine.load(prompt("N"), hot) for hot in range(1, 13)] == [1] * 12


@pytest.mark.parametrize("policy", ["reuse", "lru"])
def test_all_slabs_but_one_are_half_full(s, policy):
    draw = random.Random(0)
    with Engine(s, host=30, policy=policy) as engine:
        tier = engine.host
        for _ in range(200):
            salt = int(draw.paretovariate(0.4))
            engine.serve(prompt(random.Random(salt).choices("aANN", k=2)), salt)
            live = {}
            for slot in range(30):
                for address, nbytes in [(a.ctypes.data, len(a)) for a in tier.pieces(slot)[1:]]:
                    slab = (address - tier.pieces(0)[0].ctypes.data) // BODY
                    live[slab] = live.get(slab, 0) + nbytes
            assert live.keys() <= set(range(30))
            assert sum(2 * nbytes < BODY for nbytes in live.values()) <= 1
            tier.ledger.reap()
            assert tier.ledger.num_idle() == 30 - len(live)
        assert engine.hits[1] > 20


def test_a_spill_is_not_moved_while_the_disk_is_given_it(s, tmp_path, monkeypatch):
    real, writing, resume = Disk.write, threading.Event(), threading.Event()

    def write(*args):
        writing.set()
        assert resume.wait(PATIENCE)
        return real(*args)

    with Engine(s, host=8, disk=tmp_path, policy="lru") as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "write", Mock(return_value=[0]))
            for name in "ABCDEF":
                engine.serve(prompt(name))
        monkeypatch.setattr(Disk, "write", write)
        engine.open(prompt("B")).seq.close()  # The writer now takes it from the host.
        assert writing.wait(PATIENCE)
        for name in "GHIJKLM":
            engine.serve(prompt(name), flush=False)
            engine.host.drain()
        resume.set()
    assert store(s, tmp_path, prompt("B")) == 1


def test_a_spill_is_not_moved_before_it_has_arrived(dev, s):
    with Engine(s, host=8) as engine:
        with stalled(dev, "offload"):
            for names in "AB", "CN":
                engine.open(prompt(names)).publish().seq.close()
        engine.settle()
        assert [from_host(engine, prompt(names)) for names in ("AB", "CN")] == [2, 2]


def test_an_offload_that_fails_keeps_no_reservation(dev, s, monkeypatch):
    with Engine(s, host=4) as engine:
        monkeypatch.setattr(Lane, "_move", Mock(side_effect=MemoryError("no staging")))
        engine.serve(prompt("ab"))
        dev.synchronize()
        assert (engine.host_bytes, engine.load(prompt("ab"))) == (4 * BODY, 2)


def test_a_host_of_one_block_keeps_only_one_that_packs(s):
    with Engine(s, host=1) as engine:
        for name, kept in ("A", 0), ("a", 1):
            engine.serve(prompt(name))
            assert (from_host(engine, prompt(name)), engine.host_bytes) == (kept, BODY)


def test_a_queued_retrieve_keeps_its_spills_while_others_come_and_go(dev, s):
    other = dev.stream()
    with Engine(s, 12, host=8) as engine:
        engine.serve(prompt("AB"))
        engine.empty_device()
        with stalled(dev, "retrieve"):
            request = engine.open(prompt("AB"))
            for names in "CD", "EF", "GH":
                engine.open(prompt(names), stream=other).publish().seq.close()
                other.synchronize()
                engine.host._arriving[-1][1].synchronize()
        assert request.check().seq.num_cached == 2 * N


def test_a_spill_is_not_moved_while_the_disk_fills_it(s, tmp_path, monkeypatch):
    store(s, tmp_path, tokens := prompt("A"))
    real = BlockFiles.read

    def read(*args):
        engine.prefix.flush()
        real(*args)

    with Engine(s, host=4, disk=tmp_path) as engine:
        monkeypatch.setattr(BlockFiles, "read", read)
        assert engine.prefix.prefetch(tokens).result(PATIENCE) == N
        assert (engine.load(tokens), engine.hits) == (1, (0, 1, 0))


@pytest.mark.parametrize(("names", "kept"), [("aANb", 4), ("A" * 9, 6), ("a" * 7 + "A", 7)])
def test_a_prefetch_stays_within_the_bytes(s, tmp_path, names, kept):
    store(s, tmp_path, prompt(names))
    with Engine(s, 16, host=8, disk=tmp_path) as engine:
        assert engine.prefix.prefetch(prompt(names)).result(PATIENCE) == kept * N
        assert engine.host_bytes == 8 * BODY
        assert (engine.load(prompt(names)), engine.hits) == (
            len(names),
            (0, kept, len(names) - kept),
        )


def test_the_disk_gets_whole_blocks_from_the_host_tier(s, tmp_path):
    with Engine(s, host=8, disk=tmp_path) as engine:
        engine.serve(tokens := prompt("AbN"))
        shutil.rmtree(tmp_path)
        assert (from_host(engine, tokens), engine.hits) == (3, (0, 3, 0))
    sizes = [path.stat().st_size - BODY for path in block_files(tmp_path)]
    assert (sizes, store(s, tmp_path, tokens)) == ([SPILL, 0, SPILL // 4], 3)


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("names", ["ab", "N", "ABCDN"])
def test_close_gives_back_the_memory_of_spills(dev, s, tmp_path, names, flush):
    gc.collect()
    dev.trim()
    start = dev._pool.pinned_bytes
    with Engine(s, host=12, disk=tmp_path) as engine:
        engine.serve(prompt(names))
        assert from_host(engine, prompt(names)) == len(names)
        engine.serve(prompt(names), "again", flush)
        memory = weakref.ref(engine.host._memory._chunks[0].array)
    assert dev._pool.pinned_bytes <= start
    assert memory() is None  # Unpinned memory stays mapped while anything has a view of it.


# No memory for spills


def test_no_room_to_reserve_costs_only_the_write_through(s, tmp_path, short_of_memory, caplog):
    with Engine(s, host=4, disk=tmp_path) as engine:
        short_of_memory()
        assert [engine.serve(prompt("ab")) for _ in range(2)] == [0, 2]
        assert (engine.prefix.stats.dropped_writes, block_files(tmp_path)) == (2, [])
        assert from_host(engine, prompt("ab")) == 0
        assert_nothing_is_held(engine)
        assert caplog.text.count("while memory is short: cannot pin") == 2  # The tier, the scratch.
        short_of_memory(False)
        engine.serve(prompt("ab"))
        assert (from_host(engine, prompt("ab")), len(block_files(tmp_path))) == (2, 2)


def test_a_hit_on_the_host_needs_no_room_for_its_spill(s, short_of_memory):
    with Engine(s, host=4) as engine:
        engine.serve(tokens := prompt("aBc"))
        short_of_memory()
        assert from_host(engine, tokens) == 3


def test_no_room_for_a_spill_from_the_disk_is_a_miss_that_loses_nothing(
    s, tmp_path, short_of_memory
):
    with Engine(s, disk=tmp_path) as engine:
        engine.serve(tokens := prompt("aBc"))
        short_of_memory()
        assert from_host(engine, tokens) == 1
        assert engine.prefix.num_free_blocks == 8
        short_of_memory(False)
        assert from_host(engine, tokens) == 3


@pytest.mark.parametrize(("host_blocks", "packed"), [(4, True), (0, True), (0, False)])
def test_no_room_for_the_table_of_a_hit_is_a_miss_that_loses_nothing(
    s, tmp_path, monkeypatch, host_blocks, packed
):
    store(s, tmp_path, tokens := prompt("aBc"))
    with Engine(s, host=host_blocks, disk=tmp_path, spec=BF16, packed=packed) as engine:
        assert engine.load(tokens) == 3
        with monkeypatch.context() as patch:
            patch.setattr("kvcuda.offload._mover.Spillway", Mock(side_effect=MemoryError("no pin")))
            assert from_host(engine, tokens) == 0
        assert engine.prefix.num_free_blocks == 8
        assert engine.host_bytes == host_blocks * BODY
        assert from_host(engine, tokens) == 3
        assert engine.hits == ((0, 3, 3) if host_blocks else (0, 0, 6))


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_hit_that_runs_out_of_memory_half_way_is_computed_after_what_it_queued(
    dev, s, tmp_path, monkeypatch, tier
):
    real = Lane._move

    def fail(*args):
        real(*args)
        raise MemoryError("cannot pin")

    with Engine(s, **{"host": 4} if tier == "host" else {"disk": tmp_path}) as engine:
        engine.serve(prompt("aB"))
        engine.empty_device()
        with stalled(dev, "retrieve"), monkeypatch.context() as patch:
            patch.setattr(Lane, "_move", fail)
            request = engine.open(prompt("aB"))
            assert (request.seq.num_cached, s.record().done()) == (0, False)
        request.compute().check().seq.close()
        dev.synchronize()
        assert engine.prefix.num_free_blocks == 8


# Folders of both encodings


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("batch", [2, 256])
def test_a_chain_of_both_encodings_is_a_hit_for_either(s, tmp_path, monkeypatch, packed, batch):
    monkeypatch.setattr(_host, "MAX_BATCH_BLOCKS", batch)
    names, known = "aBcNeFghIjk", 0
    for end, writes_packed in (3, packed), (4, not packed), (5, packed), (11, not packed):
        assert store(s, tmp_path, prompt(names[:end]), writes_packed) == known
        known = end
    assert encodings(tmp_path) == [packed] * 3 + [not packed, packed] + [not packed] * 6
    with Engine(s, 12, 16, tmp_path, spec=BF16, packed=packed) as engine:
        assert engine.prefix.prefetch(prompt(names)).result(PATIENCE) == 3 * N
        assert (engine.load(prompt(names)), engine.hits) == (11, (0, 3, 8))
        assert (from_host(engine, prompt(names)), engine.hits) == (11, (0, 14, 8))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("alike", [0, 3])
def test_a_prefetch_evicts_only_for_the_blocks_that_it_reads(s, tmp_path, packed, alike):
    store(s, tmp_path, prompt("abcdefgh"[:alike]), packed)
    store(s, tmp_path, tokens := prompt("abcdefgh"), not packed)
    with Engine(s, 16, 8, tmp_path, spec=BF16, packed=packed) as engine:
        engine.serve(resident := prompt("stuvwxyz"))
        for _ in range(2):
            assert engine.prefix.prefetch(tokens).result(PATIENCE) == alike * N
        assert (from_host(engine, resident), engine.hits) == (8, (0, 8 - alike, alike))


def test_the_other_scratch_is_pinned_only_for_a_hit_and_given_back(dev, s, tmp_path, monkeypatch):
    store(s, tmp_path, prompt("ab"), packed=False)
    dev.trim()
    start = dev._pool.pinned_bytes
    with Engine(s, disk=tmp_path) as engine:
        opened = dev._pool.pinned_bytes
        engine.serve(prompt("x"))
        with monkeypatch.context() as patch:
            patch.setattr("kvcuda.core._pinned.available_bytes", lambda: 0)
            assert (engine.load(prompt("ab")), dev._pool.pinned_bytes) == (0, opened)
        assert engine.load(prompt("ab")) == 2
        assert dev._pool.pinned_bytes > opened
    assert dev._pool.pinned_bytes <= start


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["prefix_v1_bfloat16", "prefix_v2"])
def test_committed_folders_stay_readable(s, tmp_path, caplog, name, packed):
    folder = shutil.copytree(ROOT / "tests" / "data" / name, tmp_path / "copy")
    with caplog.at_level(logging.INFO, "kvcuda.prefix"):
        engine = Engine(s, disk=folder, spec=BF16, packed=packed)
    assert f"opened PrefixCache({engine.cache}" in caplog.text
    assert ("migrated" in caplog.text) == ("v1" in name)
    assert encodings(folder) == [RAW] + [RAW if "v1" in name else PACKED] * 3
    with engine:
        assert (engine.load(prompt("abCN")), engine.hits) == (4, (0, 0, 4))


def test_steps_log_nothing(s, tmp_path, caplog):
    with Engine(s, host=4, disk=tmp_path) as engine, caplog.at_level(1, "kvcuda.prefix"):
        engine.serve(prompt("aB"))
        assert from_host(engine, prompt("aB")) == 2
    assert not [record for record in caplog.records if record.name == "kvcuda.prefix"]


def test_packed_files_are_read_past_the_page_cache(s, tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the file system refuses O_DIRECT")
    spec, real, direct = kv.CacheSpec(3, 8, 256, N, "bfloat16"), os.preadv, []
    store(s, tmp_path, prompt("aBN"), spec=spec)
    assert all(path.stat().st_size % 4096 for path in block_files(tmp_path))

    def preadv(fd, *args):
        direct.append(bool(fcntl(fd, F_GETFL) & os.O_DIRECT))
        return real(fd, *args)

    monkeypatch.setattr(os, "preadv", preadv)
    assert (store(s, tmp_path, prompt("aBN"), spec=spec), direct) == (3, [True] * 3)


# Damage


def rewrite(folder, index, content, encoding=PACKED):
    """Replaces a block, with a row and a checksum that suit it."""
    path = block_files(folder)[index]
    path.write_bytes(content)
    [(key,)] = sql(folder, "SELECT key FROM blocks WHERE number = ?", number := int(path.stem, 16))
    row = len(content), encoding, zlib.crc32(key + content, encoding), number
    sql(folder, "UPDATE blocks SET size = ?, encoding = ?, crc = ? WHERE number = ?", *row)


def relabel(change):
    query = f"UPDATE blocks SET {change} WHERE number = ?"
    return lambda folder, path: sql(folder, query, int(path.stem, 16))


DAMAGE = {
    "no spill": lambda folder, path: os.truncate(path, BODY),
    "longer spill": lambda folder, path: os.truncate(path, BODY + SPILL),
    "changed spill": lambda folder, path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)),
    "called raw": relabel(f"encoding = {RAW}"),
    "unknown encoding": relabel("encoding = 7"),
    "encoding of text": relabel("encoding = 'packed'"),
    "size of a body": relabel(f"size = {BODY}"),
    "negative size": relabel("size = -1"),
    "size of text": relabel("size = 'large'"),
    "under a body": lambda folder, path: rewrite(folder, 1, bytes(BODY - 1)),
    "over the most": lambda folder, path: rewrite(folder, 1, bytes(BODY + SPILL + 1)),
    "short raw": lambda folder, path: rewrite(folder, 1, bytes(BODY), RAW),
}
QUICK_DAMAGE = {("changed spill", True), ("over the most", True), ("called raw", False)}


@pytest.mark.parametrize(
    ("damage", "packed"),
    [
        case if case in QUICK_DAMAGE else pytest.param(*case, marks=pytest.mark.long)
        for case in product(DAMAGE, [False, True])
    ],
)
def test_a_damaged_packed_block_is_a_miss(s, tmp_path, warned, damage, packed):
    store(s, tmp_path, tokens := prompt("ANc"))
    DAMAGE[damage](tmp_path, block_files(tmp_path)[1])
    with Engine(s, host=4, disk=tmp_path, spec=BF16, packed=packed) as engine:
        engine.prefix.prefetch(tokens).result(PATIENCE)
        assert (engine.load(tokens), engine.lookup(tokens)) == (1, 1)
        assert "damaged block" in str(warned.pop().message)
        assert engine.host_bytes == 4 * engine.block_bytes
        engine.serve(tokens)
    assert store(s, tmp_path, tokens) == 3


@pytest.mark.parametrize("spec", [SPEC, BF16])
def test_a_raw_block_that_is_called_packed_is_a_miss(s, tmp_path, warned, spec):
    assert BODY <= BF16.block_bytes <= BODY + SPILL  # So its size does not give it away.
    store(s, tmp_path, prompt("abc"), packed=False, spec=spec)
    relabel(f"encoding = {PACKED}")(tmp_path, block_files(tmp_path)[1])
    assert store(s, tmp_path, prompt("abc"), packed=False, spec=spec) == 1
    assert "damaged block" in str(warned.pop().message)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("spec", [BF16, WIDE], ids=["small", "wide"])
def test_a_malformed_block_with_a_valid_checksum_changes_only_itself(
    dev, s, tmp_path, spec, prefetch
):
    rng, body, most = np.random.default_rng(0), body_bytes(spec), max_spill_bytes(spec)
    store(s, tmp_path, tokens := prompt("aB"), spec=spec)
    real = block_files(tmp_path)[1].read_bytes()
    contents = [real[:body], real[: body + 1], b"\xff" * body, b"\xff" * (body + most)]
    contents += [rng.bytes(body + spill) for spill in (0, 3, most // 2, most)]
    shape = spec.num_layers, 2, 2 * 4 + 1, N, spec.num_kv_heads, spec.head_dim
    for content in contents:
        rewrite(tmp_path, 1, content)
        memory = kv.asarray(before := canary(shape, spec.dtype), device=dev)
        keys, values = ([memory[i, part, 1::2] for i in range(shape[0])] for part in range(2))
        cache = kv.PagedCache.wrap(keys, values, layout="NHD")  # A guard lies around each page.
        options = {"host_bytes": 8 * spec.block_bytes, "disk": tmp_path, "packed": True}
        with kv.PrefixCache(cache, model="tiny@1", **options) as prefix:
            if prefetch:
                assert prefix.prefetch(tokens).result(PATIENCE) == 2 * N
            with prefix.open(tokens, stream=s) as seq:
                assert seq.num_cached == 2 * N
                Request(cache, seq, tokens, ("tiny@1", None), s, N).check()
                filled = [1 + 2 * block for block in seq.blocks[:2]]
        changed = (memory.numpy().view("u2") != before.view("u2")).any(axis=(0, 1, 3, 4, 5))
        assert np.flatnonzero(changed).tolist() == sorted(filled)


def test_packing_needs_mapped_memory(unmapped, tmp_path):
    cache = kv.PagedCache(BF16, 4, device=unmapped)
    with pytest.raises(RuntimeError, match="needs mapped host memory"):
        kv.PrefixCache(cache, model="tiny@1", host_bytes=0, disk=tmp_path / "kv", packed=True)
    assert not list(tmp_path.iterdir())
