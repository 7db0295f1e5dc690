"""The blocks of a Sequence: shared, forked, published and given back."""

import gc
from contextlib import ExitStack

import pytest

import kvcuda as kv
from kvcuda.testing import hold

from .helpers import SPEC, Engine, N, kv_of, numbered, prompt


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
