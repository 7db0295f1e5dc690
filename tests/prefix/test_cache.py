"""Sequences, and the tiers in memory."""

import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

import kvcuda as kv
from kvcuda.offload._link import Lane
from kvcuda.testing import hold

from .helpers import PATIENCE, SPEC, Engine, N, kv_of, numbered, prompt, stalled

POLICIES = ["reuse", "lru"]


@pytest.fixture
def s(s, packs):
    return s


def test_sequences_share_whole_blocks_and_no_others(s):
    with Engine(s) as engine, engine.open([*prompt("ab"), 1]) as first:
        first.publish()
        engine.settle()
        with engine.open([*prompt("ab"), 2]) as second, engine.open(prompt("ax")) as third:
            assert (second.seq.num_cached, third.seq.num_cached) == (2 * N, N)
            assert second.seq.blocks[:2] == first.seq.blocks[:2]
            assert third.seq.blocks[0] == first.seq.blocks[0]
            assert len({*first.seq.blocks, *second.seq.blocks, *third.seq.blocks}) == 6
            assert engine.prefix.num_free_blocks == 2
            for request in second.compute(), third.compute(), first:
                request.check()


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_the_last_token_is_left_to_compute(s, tmp_path, tier):
    options = {"device": {}, "host": {"host": 4}, "disk": {"disk": tmp_path}}[tier]
    with Engine(s, **options) as engine:
        engine.serve(tokens := prompt("abc"))
        for length, cached in (0, 0), (1, 0), (N, 0), (N + 1, N), (3 * N, 2 * N):
            if tier != "device":
                engine.empty_device()
            assert engine.prefix.lookup(tokens[:length]) == cached
            with engine.open(tokens[:length]) as request:
                seq = request.check().publish().seq
                assert (seq.num_cached, seq.num_tokens) == (cached, length)
                assert len(seq.blocks) == -(-length // N)
            engine.settle()
        assert engine.load(tokens) == 3


@pytest.mark.parametrize("null_block", [0, 2, 4])
def test_the_null_block_is_never_handed_out(s, null_block):
    with Engine(s, 5, host=8, null_block=null_block) as engine:
        assert engine.prefix.num_free_blocks == 4
        for number in 0, 1, 0:
            with engine.open(numbered(number, 3)) as request:
                assert {*request.check().publish().seq.blocks} == {*range(5)} - {null_block}
                with pytest.raises(kv.CacheFullError):
                    request.seq.extend([1] * N)
            engine.settle()


def test_extend_adds_blocks_whose_tokens_the_next_turn_finds(s):
    with Engine(s) as engine:
        with engine.open([1, 2, 3]) as request:
            start = request.seq.blocks
            firsts = [request.extend(more) for more in ([], [4], [5], [6] * 8, [7])]
            assert firsts == [1, 1, 1, 2, 4]
            assert (request.seq.blocks[:1], len(request.seq.blocks)) == (start, 4)
            assert (request.seq.num_cached, request.seq.num_tokens) == (0, 14)
            for count, found in (2 * N - 1, 1), (N, 1), (14, 3):
                request.seq.publish(count)
                engine.settle()
                assert engine.lookup(request.tokens) == found
        assert engine.load([*request.tokens, 8, 9]) == 3


def test_a_block_table_follows_a_sequence_and_its_fork(dev, s):
    table, tokens = kv.BlockTable(2, 4, N, device=dev), [*prompt("a"), 1]

    def step(row, seq, history, start):
        slots = table.commit([row], [start], [len(history) - start], stream=s).slot_mapping
        rows = kv_of(engine.cache.spec, history, ("tiny@1", None))[start:]
        for layer in range(SPEC.num_layers):
            k, v = rows[:, layer, 0].copy(), rows[:, layer, 1].copy()
            engine.cache.store(layer, k, v, slots, stream=s)
        seq.publish(len(history))

    with Engine(s) as engine, engine.prefix.open(tokens, stream=s) as parent:
        table.append(0, parent.blocks)
        step(0, parent, tokens, 0)
        with parent.fork() as child:
            table.append(1, child.blocks)
            for row, seq in enumerate((parent, child)):
                first = seq.extend([row] * 3)
                table.truncate(row, first)
                table.append(row, seq.blocks[first:])
                step(row, seq, tokens + [row] * 3, len(tokens))
        engine.settle()
        assert [engine.load(tokens + [row] * 3) for row in range(2)] == [2, 2]


def test_forks_copy_the_last_block_when_they_write_to_it(s):
    with Engine(s) as engine:
        parent = engine.open(prompt("a"))
        shared, family = parent.seq.blocks, [parent, parent.fork(), parent.fork()]
        assert engine.prefix.num_free_blocks == 6
        assert (family[1].extend([]), family[1].seq.blocks) == (2, shared)
        assert [request.extend([i + 1]) for i, request in enumerate(family)] == [1, 1, 2]
        assert {request.seq.blocks[0] for request in family} == {shared[0]}
        assert len({request.seq.blocks[1] for request in family}) == 3
        assert family[2].seq.blocks == shared  # The last one to hold it has nothing to copy.
        for request in family:
            request.check().seq.close()
        engine.settle()
        assert engine.prefix.num_free_blocks == 8


def test_a_block_is_kept_for_its_copy_when_the_other_fork_closes_meanwhile(s, monkeypatch):
    with Engine(s, 2) as engine, ExitStack() as held:
        parent, real = engine.open([1]), engine.cache.copy_blocks
        child = parent.fork()

        def copy_blocks(*args, **options):
            parent.seq.close()  # As another thread might.
            s.synchronize()
            held.enter_context(hold(s))
            real(*args, **options)

        monkeypatch.setattr(engine.cache, "copy_blocks", copy_blocks)
        child.seq.extend([2])
        assert engine.prefix.num_free_blocks == 0
        held.close()
        child.check()
        engine.settle()
        assert engine.prefix.num_free_blocks == 1


def test_a_fork_at_the_end_of_a_block_copies_nothing_and_outlives_its_parent(s):
    with Engine(s, 3) as engine:
        with engine.open([1] * N) as parent:
            child = parent.fork()
            assert (parent.extend([2]), child.extend([3])) == (1, 1)
        engine.settle()
        engine.empty_device()
        assert engine.prefix.num_free_blocks == 1
        child.check()


@pytest.mark.parametrize("host_blocks", [0, 8])
def test_a_block_is_a_hit_only_once_its_kv_is_there(dev, s, host_blocks):
    other = dev.stream()
    with Engine(s, host=host_blocks) as engine:
        with hold(s), engine.open(prompt("ab")) as request:
            request.publish()
            assert engine.lookup(prompt("ab")) == 0
            with engine.open(prompt("ab"), stream=other) as early:
                assert early.seq.num_cached == 0
                assert not {*early.seq.blocks} & {*request.seq.blocks}
        engine.settle()
        assert engine.load(prompt("ab")) == 2


def test_a_request_that_ends_before_it_publishes_leaves_a_miss(s, tmp_path):
    with Engine(s, host=8, disk=tmp_path) as engine:
        with engine.open(prompt("abc")) as request:
            request.compute().seq.publish(N)
        engine.settle()
        assert engine.load(prompt("abc")) == 1


def test_two_requests_that_compute_one_prompt_leave_one_copy(s):
    with Engine(s, 8, host=3) as engine:
        with engine.open(prompt("ab")) as short, engine.open(prompt("abc")) as long:
            short.publish()
            long.publish()
        engine.settle()
        assert engine.prefix.num_free_blocks == 8
        assert engine.load(prompt("abc")) == 3
        engine.empty_device()
        assert (engine.load(prompt("abc")), engine.hits) == (3, (3, 3, 0))


def test_a_sequence_can_fill_the_cache_after_another_computed_the_same_blocks(s):
    with Engine(s, 8) as engine:
        with engine.open(prompt("abc")) as long:
            engine.serve(prompt("ab"))
            long.publish()
            engine.settle()
            assert engine.prefix.num_free_blocks == 4
            long.extend([1] * (5 * N - 1))
            long.check().publish()
        engine.settle()
        assert engine.load(long.tokens) == 7


def test_a_closed_sequence_keeps_its_blocks_until_its_stream_gets_there(s):
    with Engine(s, 3, max_wait=0) as engine:
        with hold(s):
            engine.open(prompt("ab")).compute().seq.close()
            assert engine.prefix.num_free_blocks == 0
            with pytest.raises(kv.CacheFullError, match="3 will be once queued work has run"):
                engine.open([1])
        engine.settle()
        assert engine.prefix.num_free_blocks == 3


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_block_is_not_rewritten_while_its_offload_is_queued(dev, s, tmp_path, tier):
    options = {"host": 2} if tier == "host" else {"disk": tmp_path}
    with Engine(s, 3, max_wait=0, **options) as engine:
        with stalled(dev, "offload"):
            engine.open(prompt("ab")).publish().seq.close()
            assert engine.prefix.num_free_blocks <= 1
            with pytest.raises(kv.CacheFullError):
                engine.open(prompt("x"))
        engine.settle()
        engine.empty_device()
        assert (engine.load(prompt("ab")), engine.hits[0]) == (2, 0)


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_every_stream_waits_for_blocks_that_are_still_arriving(dev, s, tmp_path, tier):
    options, other = {"host": 2} if tier == "host" else {"disk": tmp_path}, dev.stream()
    with Engine(s, **options) as engine:
        engine.serve(prompt("ab"))
        engine.empty_device()
        with stalled(dev, "retrieve"):
            requests = [engine.open(prompt("ab"), stream=stream) for stream in (s, other)]
            checks = [request.gather() for request in requests]
            assert not any(stream.record().done() for stream in (s, other))
        assert (engine.hits[0], sum(engine.hits)) == (2, 4)
        for check in checks:
            check()


def test_a_host_block_is_not_evicted_while_it_is_being_retrieved(dev, s):
    other = dev.stream()
    with Engine(s, host=2) as engine:
        engine.serve(prompt("ab"))
        engine.empty_device()
        with stalled(dev, "retrieve"):
            request = engine.open(prompt("ab"))
            engine.open(prompt("xy"), stream=other).publish().seq.close()
        other.synchronize()
        request.check().seq.close()
        engine.settle()
        engine.empty_device()
        assert (engine.load(prompt("ab")), engine.load(prompt("xy"))) == (2, 0)


def test_flush_waits_for_the_copy_to_the_host(dev, s):
    with Engine(s, host=2) as engine, ThreadPoolExecutor(1) as pool:
        with stalled(dev, "offload"):
            engine.serve(prompt("ab"), flush=False)
            flushed = pool.submit(engine.prefix.flush)
            time.sleep(0.05)
            assert not flushed.done()
        flushed.result()


def test_a_prompt_is_put_together_from_all_three_tiers(s, tmp_path):
    with Engine(s, 6, host=3, disk=tmp_path) as engine:
        engine.serve(tokens := prompt("abcde"))
        engine.load(numbered(0, 4))
        assert engine.load(tokens) == 5
        assert engine.prefix.stats == kv.PrefixStats(N, 2 * N, 2 * N, 9 * N + 3, 0)
        assert (engine.load(tokens), engine.hits) == (5, (6, 2, 2))


def test_hits_by_tier_reach_prometheus(s, tmp_path):
    recorder, registry = kv.Recorder(rank=3), CollectorRegistry()
    registry.register(recorder.collector())
    with Engine(s, 7, host=3, disk=tmp_path, recorder=recorder) as engine:
        engine.serve(tokens := prompt("abcdef"))
        engine.load(numbered(0, 5))
        engine.load(tokens)
        engine.lookup(tokens)
    counts = [
        registry.get_sample_value("kvcuda_prefix_tokens_total", {"rank": "3", "tier": tier})
        for tier in ("device", "host", "disk", "missed")
    ]
    assert counts == [N, 2 * N, 3 * N, 11 * N + 3]
    labels = {"rank": "3", "direction": "retrieve", "peer": "host", "status": "ok"}
    assert registry.get_sample_value("kvcuda_transfer_bytes_total", labels) == 5 * SPEC.block_bytes


def test_a_full_cache_raises_at_once_and_changes_nothing(s):
    with Engine(s, 6, policy="lru") as engine:
        engine.serve(prompt("a"))
        engine.serve(prompt("b"))
        parent = engine.open(numbered(0, 3))
        child, began = parent.fork(), time.monotonic()

        def state():
            seq, prefix = child.seq, engine.prefix
            found = [engine.lookup(prompt(name)) for name in "ab"]
            return seq.blocks, seq.num_tokens, prefix.num_free_blocks, prefix.stats, found

        before = state()
        for call, message in [
            (lambda: engine.open(prompt("xy")), "3 more blocks are needed, and 2 of 6 are free$"),
            (lambda: engine.open(prompt("ax")), "2 more blocks are needed, and 1 of 6"),
            (lambda: engine.open(numbered(1, 99)), "100 more"),
            (lambda: child.seq.extend([1] * 2 * N), "3 more"),  # One is for the copy.
        ]:
            with pytest.raises(kv.CacheFullError, match=message):
                call()
            assert state() == before
        assert time.monotonic() - began < PATIENCE
        child.extend([2] * (N - 1))
        child.check().publish()
        engine.settle()
        assert [engine.lookup(prompt(name)) for name in "ab"] == [0, 1]
        assert engine.load([*child.tokens, 3]) == 4


def test_blocks_that_only_wait_for_queued_work_are_waited_for(dev, s):
    other = dev.stream()
    with Engine(s, 3) as engine, ThreadPoolExecutor(1) as pool:
        with hold(s):
            engine.open(prompt("ab")).compute().seq.close()
            waiting = pool.submit(engine.open, prompt("xy"), stream=other)
            time.sleep(0.05)
            assert (engine.lookup(prompt("xy")), waiting.done()) == (0, False)
        waiting.result().compute().check()


def test_that_wait_ends_after_max_wait(s):
    with Engine(s, 3, max_wait=0.05) as engine, hold(s):
        engine.open(prompt("ab")).seq.close()
        began = time.monotonic()
        with pytest.raises(kv.CacheFullError):
            engine.open([1])
        assert time.monotonic() - began >= 0.05


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
@pytest.mark.parametrize("opened", [False, True])
def test_an_open_protects_a_block_from_eviction_and_a_lookup_does_not(
    s, tmp_path, policy, tier, opened
):
    options = {"device": {}, "host": {"host": 2}, "disk": {"disk": tmp_path, "disk_blocks": 2}}
    with Engine(s, 3, policy=policy, **options[tier]) as engine:
        engine.serve(prompt("a"))
        engine.serve(prompt("b"))
        before = engine.prefix.stats, engine.prefix.num_free_blocks
        assert [engine.lookup(prompt("a")) for _ in range(3)] == [1] * 3
        assert (engine.prefix.stats, engine.prefix.num_free_blocks) == before
        if opened:
            engine.load(prompt("a"))
        engine.serve(prompt("c"))
        if tier != "device":
            engine.empty_device()
        assert [engine.lookup(prompt(name)) for name in "abc"] == [opened, not opened, 1]


@pytest.mark.parametrize("model", [None, "tiny@2"])
def test_reset_forgets_every_block_and_silences_open_sequences(s, model):
    with Engine(s, 12, host=12) as engine:
        engine.serve(prompt("ab"))
        old = engine.open(prompt("abc"))
        with hold(s):
            engine.open(prompt("x")).publish().seq.close()
            engine.reset(model)
        with old.publish(), old.fork() as fork:
            fork.extend([1] * N)
            fork.publish()
            engine.settle()
            assert [engine.lookup(prompt(names)) for names in ("abc", "x")] == [0, 0]
            engine.empty_device()
            old.check()
        engine.settle()
        assert engine.prefix.num_free_blocks == 12
        assert [engine.serve(prompt("abc")) for _ in range(2)] == [0, 3]


def test_the_host_keeps_the_start_of_a_prompt_within_its_bytes(dev, s):
    gc.collect()
    cache = kv.PagedCache(SPEC, 8, device=dev)
    dev.synchronize()
    before = dev._pool.pinned_bytes
    with kv.PrefixCache(cache, model="tiny@1", host_bytes=4 * SPEC.block_bytes - 1) as prefix:
        assert dev._pool.pinned_bytes - before == 3 * SPEC.block_bytes
        for tokens, count in (prompt("abcde"), 5 * N), ([1] * 8 * N, 0):
            with prefix.open(tokens, stream=s) as seq:
                seq.publish(count)
            s.synchronize()
            prefix.flush()
        assert prefix.lookup(prompt("abcde")) == 3 * N
    assert dev._pool.pinned_bytes == before


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_no_block_is_kept_without_its_parent(s, tmp_path, policy, tier):
    """A lookup reaches a block only through its parent, and they reach all that a tier holds."""
    options = {"device": {}, "host": {"host": 9}, "disk": {"disk": tmp_path, "disk_blocks": 9}}
    draw, seen = random.Random(0), set()
    with Engine(s, 10, policy=policy, **options[tier]) as engine:
        for _ in range(40):
            names = "".join(draw.choices("abc", [4, 2, 1], k=draw.randint(1, 5)))
            engine.serve(prompt(names))
            seen |= {names[:end] for end in range(1, len(names) + 1)}
        if tier != "device":
            engine.empty_device()
        assert sum(engine.lookup(prompt(names)) == len(names) for names in seen) == 9


@pytest.mark.parametrize("tier", ["device", "host"])
def test_reuse_beats_lru_when_most_prompts_never_return(host, tier):
    """The prompts that do return come too far apart for LRU, so it is mostly after eviction."""
    sizes, hits = {"device": (100, 0), "host": (5, 100)}[tier], {}
    for policy in POLICIES:
        draw, s = random.Random(0), host.stream()
        with Engine(s, *sizes, policy=policy) as engine:
            for number in range(20, 1500):
                tokens = numbered(draw.randrange(20) if draw.random() < 0.25 else number, 4)
                with engine.prefix.open(tokens, stream=s) as seq:
                    seq.publish(len(tokens))
            hits[policy] = sum(engine.hits)
    assert hits["reuse"] > 2 * hits["lru"] > 0


def test_an_abandoned_sequence_ends_when_its_stream_gets_there(s):
    with Engine(s) as engine:
        with hold(s):
            engine.open(prompt("a")).publish()
            cycle = [engine.open(prompt("xy")).fork()]
            cycle.append(cycle)
            del cycle
            gc.collect()
            assert engine.prefix.num_free_blocks == 3
        engine.settle()
        assert (engine.prefix.num_free_blocks, engine.load(prompt("a"))) == (8, 1)


def test_a_second_close_does_not_free_the_next_owners_blocks(s):
    with Engine(s, 3) as engine:
        with engine.open(prompt("ab")) as old:
            pass
        with engine.open(prompt("xy")):
            old.seq.close()
            engine.settle()
            assert engine.prefix.num_free_blocks == 0


def test_a_cache_has_one_open_prefix_cache(host):
    cache = kv.PagedCache(SPEC, 4, device=host)
    first = kv.PrefixCache(cache, model="tiny@1")
    with pytest.raises(ValueError, match="close it first"):
        kv.PrefixCache(cache, model="tiny@1")
    first.close()
    second = kv.PrefixCache(cache, model="tiny@1")
    with pytest.raises(ValueError, match="there are no tokens"):
        second.open([], extras_at={0: "image"})
    assert second.num_free_blocks == 4


def test_calls_after_close(s):
    engine = Engine(s, host=4)
    prefix, seq, ended = engine.prefix, engine.open(prompt("a")).seq, engine.open([1]).seq
    ended.close()
    for call in lambda: ended.extend([1]), lambda: ended.publish(0), ended.fork, ended.__enter__:
        with pytest.raises(ValueError, match="the sequence is closed"):
            call()
    prefix.close()
    prefix.close()
    for call in prefix.open, prefix.lookup, prefix.prefetch, seq.extend:
        with pytest.raises(ValueError, match="the PrefixCache is closed"):
            call([1])
    for call in prefix.reset, prefix.flush, seq.fork, lambda: seq.publish(N):
        with pytest.raises(ValueError, match="the PrefixCache is closed"):
            call()
    seq.close()
    assert prefix.stats.missed_tokens == N + 2


def test_several_threads_with_a_stream_each(dev, s, tmp_path):
    together, streams = threading.Barrier(3), [dev.stream() for _ in range(3)]

    def work(seed):
        draw, checks, total = random.Random(seed), [], 0
        together.wait(PATIENCE)
        for _ in range(25):
            tokens = prompt(draw.choices("aBN", k=draw.randint(1, 3)))
            engine.prefix.prefetch(tokens)
            with engine.open(tokens, stream=streams[seed]) as request, request.fork() as fork:
                fork.extend([seed] * (N - 1))
                checks += request.publish().gather(), fork.publish().gather()
            total += len(tokens)
        streams[seed].synchronize()
        for check in checks:
            check()
        return total

    with Engine(s, 24, host=12, disk=tmp_path, disk_blocks=40) as engine:
        with ThreadPoolExecutor(3) as pool:
            total = sum(pool.map(work, range(3)))
        engine.settle()
        assert 0 < sum(engine.hits) * N == total - engine.prefix.stats.missed_tokens
        assert engine.prefix.num_free_blocks == 24


def test_under_capture_nothing_changes_and_the_capture_stays_valid(dev, s):
    with Engine(s, host=4) as engine:
        parent = engine.open(prompt("a"))
        child = parent.fork()
        engine.settle()
        seq, blocks = child.seq, child.seq.blocks
        with dev.capture(s):
            for call in (
                lambda: engine.open([1]),
                lambda: seq.publish(N),
                lambda: seq.extend([1]),
                seq.fork,
            ):
                with pytest.raises(RuntimeError, match="cannot be captured"):
                    call()
            assert (seq.blocks, seq.num_tokens) == (blocks, N + 1)
            parent.seq.close()
            seq.close()
        assert engine.lookup(prompt("a")) == 0
        engine.settle()
        assert engine.prefix.num_free_blocks == 8


@pytest.mark.parametrize("direction", ["offload", "retrieve"])
def test_a_transfer_that_fails_loses_no_block(s, monkeypatch, direction):
    def fail(*_):
        raise MemoryError("no staging")

    with Engine(s, host=4) as engine:
        if direction == "retrieve":
            engine.serve(prompt("ab"))
            engine.empty_device()
        with monkeypatch.context() as patch:
            patch.setattr(Lane, "_move", fail)
            assert engine.load(prompt("ab")) == 0
            if direction == "offload":
                engine.serve(prompt("ab"))
        s.device.synchronize()
        assert engine.prefix.num_free_blocks == 8
        if direction == "offload":
            engine.empty_device()
        assert (engine.serve(prompt("ab")), engine.hits[0]) == (2 * (direction == "retrieve"), 0)


def test_a_retrieve_that_fails_keeps_its_blocks_for_the_part_that_it_queued(dev, s, monkeypatch):
    real = Lane._move

    def fail(*args):
        real(*args)
        raise MemoryError("no launch")

    with Engine(s, host=4) as engine:
        engine.serve(prompt("ab"))
        engine.empty_device()
        with stalled(dev, "retrieve"):
            monkeypatch.setattr(Lane, "_move", fail)
            with engine.open(prompt("ab")) as request:
                assert (request.seq.num_cached, s.record().done()) == (0, False)
            assert engine.prefix.num_free_blocks == 5
        dev.synchronize()
        assert engine.prefix.num_free_blocks == 8


def test_a_driver_error_half_way_through_a_change_breaks_the_cache(s, monkeypatch):
    def fail(*_):
        raise RuntimeError("no launch")

    with Engine(s, host=4) as engine:
        monkeypatch.setattr(Lane, "_move", fail)
        with pytest.raises(RuntimeError, match="no launch"):
            engine.serve(prompt("ab"))
        with pytest.raises(RuntimeError, match="PrefixCache is broken"):
            engine.lookup(prompt("ab"))
        assert engine.prefix.stats.missed_tokens == len(prompt("ab"))
    kv.PrefixCache(engine.cache, model="tiny@1").close()


def looped():
    items = []
    items.append({"items": items})
    return items


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tokens": [1, 2**32]}, ValueError, r"tokens\[1\] is 4294967296"),
        ({"tokens": np.array([1, 2**32])}, ValueError, r"tokens\[1\] is 4294967296"),
        ({"tokens": np.array([2**31], np.uint32)}, ValueError, r"tokens\[0\] is 2147483648"),
        ({"tokens": [-1]}, ValueError, r"tokens\[0\] is -1"),
        ({"tokens": [1.0]}, TypeError, r"tokens\[0\] must be an integer"),
        ({"tokens": "text"}, TypeError, "tokens must be a list"),
        ({"tokens": np.ones((1, 4), int)}, ValueError, r"tokens has shape \(1, 4\)"),
        ({"salt": object()}, TypeError, "salt may hold"),
        ({"extras": [{1}]}, TypeError, "extras may hold"),
        ({"extras": looped()}, ValueError, "extras is nested over 16 deep"),
        ({"extras_at": [1]}, TypeError, "extras_at must be a dict"),
        ({"extras_at": {N + 1: "x"}}, ValueError, "an index in extras_at is 5"),
        ({"extras_at": {0: {1}}}, TypeError, "extras_at may hold"),
    ],
)
def test_a_bad_prompt_changes_nothing(host, options, error, message):
    engine = Engine(host.stream())
    prefix, seq = engine.prefix, engine.open([1]).seq
    calls = [prefix.open, prefix.lookup, prefix.prefetch]
    for call in calls if {"salt", "extras"} & {*options} else [*calls, seq.extend]:
        with pytest.raises(error, match=message):
            call(**{"tokens": prompt("a"), **options})
    assert (seq.num_tokens, prefix.num_free_blocks, prefix.stats.missed_tokens) == (1, 7, 1)


def test_other_bad_arguments(s):
    with Engine(s) as engine, engine.open(prompt("a")) as request:
        for count, error in (N + 2, ValueError), (-1, ValueError), (4.0, TypeError):
            with pytest.raises(error, match="num_tokens"):
                request.seq.publish(count)
        with pytest.raises(TypeError, match="stream must be"):
            engine.prefix.open([1], stream="s")
        with pytest.raises(TypeError, match="model must be a string"):
            engine.prefix.reset(2)
        request.seq.blocks.clear()
        request.publish()
        engine.settle()
        assert (engine.prefix.num_free_blocks, engine.load(prompt("a"))) == (6, 1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache": SPEC}, TypeError, "cache must be a PagedCache"),
        ({"model": ""}, ValueError, "model is empty"),
        ({"model": None}, TypeError, "model must be a string"),
        ({"shard": object()}, TypeError, "shard may hold"),
        ({"host_bytes": 511}, ValueError, "host_bytes is 511, but one block takes 512"),
        ({"host_bytes": -1}, ValueError, "host_bytes is -1"),
        ({"host_bytes": 1e9}, TypeError, "host_bytes must be an integer"),
        ({"disk": True}, TypeError, "disk must be a folder's path"),
        ({"disk": ""}, ValueError, "disk is empty"),
        ({"disk": "here", "disk_bytes": 511}, ValueError, "disk_bytes is 511"),
        ({"disk": __file__}, OSError, "cannot store blocks in"),
        ({"packed": True, "disk": "here"}, TypeError, "needs a bfloat16 cache.*float16"),
        ({"policy": "arc"}, ValueError, "policy must be"),
        ({"max_wait": -1}, ValueError, "max_wait is -1"),
        ({"max_wait": np.nan}, ValueError, "max_wait is nan"),
        ({"max_wait": None}, TypeError, "max_wait must be a number"),
        ({"recorder": "folder"}, TypeError, "recorder must be a Recorder"),
        ({"rank": -1}, ValueError, "rank is -1"),
    ],
)
def test_what_the_constructor_refuses(host, tmp_path, monkeypatch, options, error, message):
    monkeypatch.chdir(tmp_path)
    good = {"cache": kv.PagedCache(SPEC, 4, device=host), "model": "tiny@1", "host_bytes": 0}
    with pytest.raises(error, match=message):
        kv.PrefixCache(**{**good, **options})
    assert not list(tmp_path.iterdir())
