"""What only packed tiers do. The other prefix suites run with packing too."""

import gc
import random
import shutil
import threading
import weakref
from unittest.mock import Mock

import pytest

import kvcuda as kv
from kvcuda.offload._link import TransferQueue
from kvcuda.offload._spills import Spills
from kvcuda.stores._disk import Disk
from kvcuda.stores._disk_files import BlockFiles

from .helpers import (
    BF16,
    PATIENCE,
    Engine,
    N,
    Request,
    block_files,
    numbered,
    prompt,
    stalled,
)
from .packed import BODY, SPILL, WIDE, from_host, store

pytestmark = pytest.mark.usefixtures("packing")


@pytest.fixture
def short_of_memory(monkeypatch):
    """A function that makes every spill's allocation fail, until it is called with False."""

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


def assert_nothing_is_held(engine):
    prefix = engine.prefix
    engine.settle()
    engine.stream.device.synchronize()
    assert prefix.num_free_blocks == engine.cache.num_blocks
    tiers = prefix._tiers
    for host in engine.host, *tiers.writers[0]._scratch, *tiers.readers[0]._scratch.values():
        host.manager.collect_released()
        assert host.manager.num_idle() == host.manager.size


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
        assert len(engine.host.manager) >= 37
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
            for block in range(30):
                for address, nbytes in [(a.ctypes.data, len(a)) for a in tier.segments(block)[1:]]:
                    slab = (address - tier.segments(0)[0].ctypes.data) // BODY
                    live[slab] = live.get(slab, 0) + nbytes
            assert live.keys() <= set(range(30))
            assert sum(2 * nbytes < BODY for nbytes in live.values()) <= 1
            tier.manager.collect_released()
            assert tier.manager.num_idle() == 30 - len(live)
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
        monkeypatch.setattr(TransferQueue, "_move", Mock(side_effect=MemoryError("no staging")))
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
            patch.setattr(
                "kvcuda.offload._mover.SpillTable", Mock(side_effect=MemoryError("no pin"))
            )
            assert from_host(engine, tokens) == 0
        assert engine.prefix.num_free_blocks == 8
        assert engine.host_bytes == host_blocks * BODY
        assert from_host(engine, tokens) == 3
        assert engine.hits == ((0, 3, 3) if host_blocks else (0, 0, 6))


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_hit_that_runs_out_of_memory_half_way_is_computed_after_what_it_queued(
    dev, s, tmp_path, monkeypatch, tier
):
    real = TransferQueue._move

    def fail(*args):
        real(*args)
        raise MemoryError("cannot pin")

    with Engine(s, **{"host": 4} if tier == "host" else {"disk": tmp_path}) as engine:
        engine.serve(prompt("aB"))
        engine.empty_device()
        with stalled(dev, "retrieve"), monkeypatch.context() as patch:
            patch.setattr(TransferQueue, "_move", fail)
            request = engine.open(prompt("aB"))
            assert (request.seq.num_cached, s.record().done()) == (0, False)
        request.compute().check().seq.close()
        dev.synchronize()
        assert engine.prefix.num_free_blocks == 8


def test_steps_log_nothing(s, tmp_path, caplog):
    with Engine(s, host=4, disk=tmp_path) as engine, caplog.at_level(1, "kvcuda.prefix"):
        engine.serve(prompt("aB"))
        assert from_host(engine, prompt("aB")) == 2
    assert not [record for record in caplog.records if record.name == "kvcuda.prefix"]


def test_packing_needs_mapped_memory(unmapped, tmp_path):
    cache = kv.PagedCache(BF16, 4, device=unmapped)
    with pytest.raises(RuntimeError, match="needs mapped host memory"):
        kv.PrefixCache(cache, model="tiny@1", host_bytes=0, disk=tmp_path / "kv", packed=True)
    assert not list(tmp_path.iterdir())
