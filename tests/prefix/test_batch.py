"""A Batch's step: taking blocks, publishing, drafts, forks, and what it refuses."""

import gc
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.prefix import _step_update
from kvcuda.testing import hold

from .helpers import Engine, N, numbered, prompt, stalled
from .server import FULL, Server, histories


def test_a_step_has_what_a_model_needs(s):
    with Server(s) as server:
        server.serve(prompt("a"))
        first, second = server.open([*prompt("a"), 1]), server.open([5, 6, 7])
        assert (server.poll(), server.poll()) == ([first, second], [])
        assert isinstance(first.seq, kv.Sequence)
        assert (len(first.seq.blocks), second.seq.blocks, first.seq.stops) == (1, [], [])
        step = server.step([second, first], [0, N], [[5, 6, 7], [0, 1]], pad_rows=3, pad_tokens=7)
        assert step.positions.numpy().tolist() == [0, 1, 2, N, N + 1, 0, 0]
        assert step.query_starts.numpy().tolist() == [0, 3, 5, 5]
        assert step.seq_lens.numpy().tolist() == [3, N + 2, 0]
        assert step.block_table.numpy()[1, :2].tolist() == first.seq.blocks
        assert (step.groups, server.hits) == ((step,), (1, 0, 0))


def test_lists_may_be_empty(s):
    with Server(s) as server:
        batch = server.batch
        batch.extend([], [])
        assert (batch.poll(wait=True), batch.fit([], [], [])) == ([], 0)
        assert batch.commit([], [], [], pad_tokens=2).slot_mapping.numpy().tolist() == [-1, -1]
        assert server.serve([]) == 0


def test_a_block_is_published_by_the_start_that_passes_it_and_not_by_close(s):
    with Server(s) as server:
        request = server.run(server.admit(tokens := prompt("abc")), chunk=2 * N + 1)
        assert server.prefix.lookup(tokens) == 2 * N
        request.seq.close()
        assert server.load(tokens) == 2


def test_rejected_drafts_are_never_a_hit(s):
    known, drafts, others = list(range(14)), [20, 21, 22, 23], [30, 31, 32]
    with Server(s) as server:
        request = server.admit(known)
        server.step([request], [0], [known + drafts])
        server.extend(request, [20, 30])
        server.step([request], [15], [others])
        server.extend(request, others[1:])
        server.publish(request)
        assert (server.load([*known, 20, *others]), server.load(known + drafts)) == (4, 3)


def test_a_sequence_outside_a_batch_truncates_rejected_drafts(s):
    known, drafts, others = list(range(14)), [20, 21, 22, 23], [30, 31, 32]
    with Engine(s) as engine, engine.open(known) as request:
        request.publish().seq.extend(drafts, extras_at={1: "image", 3: "image"})
        request.tokens += drafts
        request.compute().seq.truncate(15)
        request.tokens[15:], request.num_computed = [], 15
        assert (request.seq.num_tokens, len(request.seq.blocks)) == (15, 4)
        with pytest.raises(ValueError, match="is 11, but the first 12 are published"):
            request.seq.truncate(11)
        request.extend(others)
        request.publish()
        engine.settle()
        assert (engine.load([*known, 20, *others]), engine.load(known + drafts)) == (4, 3)


def test_a_truncated_fork_copies_a_block_that_its_parent_has_published(s):
    with Engine(s) as engine:
        with engine.open(prompt("a")) as parent:
            child = parent.fork()
            parent.publish()
        engine.settle()
        child.seq.truncate(2)
        child.tokens[2:], child.num_computed = [], 2
        assert child.extend([1, 1]) == 0
        assert engine.load(prompt("a")) == 1


def test_positions_may_run_past_the_tokens_as_in_overlapped_scheduling(s):
    with Server(s) as server:
        request = server.admit([1, 2])
        for at, token in enumerate([1, 2, *range(10, 20)]):
            server.step([request], [at], [[token]])
        assert server.prefix.lookup([*request.fed, 0]) == 0
        server.extend(request, list(range(10, 17)))
        server.step([request], [12], [[20]])
        assert server.load(request.fed) == 2


def test_a_tree_of_drafts_is_compacted_with_copy_slots(s):
    with Server(s) as server:
        request = server.admit([1, 2, 3])
        server.step([request], [0], [[1, 2, 3]])
        tree = server.batch.commit([request.seq], [3], [4]).slot_mapping  # Nodes 1 and 3 are right.
        request.fed += [8, 9]
        for layer in range(FULL.num_layers):
            k, v = server.planes(0, layer, histories(request.fed, request.weights)[3:])
            server.caches[0].store(layer, k, v, tree[1::2], stream=s)
        server.caches[0].copy_slots(tree[1::2], tree[:2], stream=s)
        server.extend(request, [8, 9, 4])
        server.run(request)
        assert server.load([1, 2, 3, 8, 0]) == 1


def test_twins_end_up_holding_one_copy(s):
    tokens = list(range(10 * N))
    with Server(s, blocks=24) as server:
        first, second = server.admit(tokens), server.admit(tokens)
        server.step([first, second], [0, 0], [tokens, tokens])
        assert server.prefix.num_free_blocks == 4
        server.step([first, second], [10 * N] * 2, [[], []])
        assert (first.seq.blocks, server.prefix.num_free_blocks) == (second.seq.blocks, 14)
        server.extend(second, [7] * 2 * N)
        server.publish(server.run(second))
        first.seq.close()
        server.serve(numbered(0, 11))
        assert server.load([*second.tokens, 0]) == 12


@pytest.mark.parametrize("evict_first", [False, True])
def test_a_twin_outside_a_batch_stays_a_hit_when_the_other_is_evicted(s, evict_first):
    tokens = list(range(10 * N))
    with Engine(s, 24) as engine:
        first, second = engine.open(tokens), engine.open(tokens)
        first.publish()
        second.publish()
        first.seq.close()
        engine.settle()
        if evict_first:
            engine.empty_device()
        second.extend([7] * 2 * N)
        second.publish()
        engine.settle()
        engine.empty_device()
        assert engine.load([*second.tokens, 0]) == 12


def test_forks_copy_a_shared_block_once_each_but_for_the_last(s):
    with Server(s, blocks=4) as server:
        parent = server.run(server.admit(prompt("a")))
        family = [parent, server.fork(parent), server.fork(parent)]
        assert (server.poll(), server.prefix.num_free_blocks) == ([], 2)
        shared = parent.seq.blocks
        server.step(family, [N + 1] * 3, [[1], [2], [3]])
        assert {request.seq.blocks[0] for request in family} == {shared[0]}
        assert (family[2].seq.blocks, server.prefix.num_free_blocks) == (shared, 0)


def test_a_fork_that_goes_back_copies_the_block_that_its_parent_has_published(s):
    with Server(s) as server:
        parent = server.admit([1, 2])
        server.step([parent], [0], [[1, 2, 3, 4, 5]])
        child = server.fork(parent)
        server.extend(parent, [3, 4, 5])
        server.publish(parent)
        parent.seq.close()
        server.extend(child, [9])
        server.step([child], [2], [[9]])
        assert server.load([1, 2, 3, 4, 5]) == 1


def test_a_fork_that_breaks_its_promise_publishes_nothing(s):
    with Server(s, host=8) as server:
        parent = server.admit([1, 2])
        server.step([parent], [0], [[1, 2, 3, 4, 5]])
        child = server.fork(parent)
        server.extend(parent, [3, 4, 5])
        server.extend(child, [8, 8, 8])
        for request in parent, child:
            request.seq.publish(5)
        assert (server.load([1, 2, 3, 4, 5]), server.load([1, 2, 8, 8, 8])) == (1, 0)


def test_a_published_block_is_a_hit_at_once_for_a_stream_that_then_waits(dev, s):
    with Server(s) as server:
        other = server.beside(dev.stream())
        with hold(s):
            server.serve(prompt("ab"))
            assert other.load(prompt("ab")) == 2
            assert not other.stream.record().done()


def test_blocks_that_queued_work_uses_are_taken_at_once_and_the_stream_waits(dev, s):
    with Server(s, blocks=3, host=3) as server:
        other = server.beside(dev.stream())
        with stalled(dev, "offload"):
            server.serve(prompt("ab"))
            assert server.prefix.num_free_blocks == 3
            other.run(other.admit(prompt("xy"))).seq.close()
            assert not other.stream.record().done()
        assert (server.load(prompt("ab")), server.hits) == (2, (0, 2, 0))


def test_a_closed_sequences_last_step_is_not_overwritten_from_another_stream(dev, s):
    with Server(s, blocks=3) as server:
        other = server.beside(dev.stream())
        with hold(s):
            server.run(server.admit(prompt("ab"))).seq.close()
            other.run(other.admit(prompt("xy")))
            assert not other.stream.record().done()


def test_a_full_cache_says_what_it_lacks_and_changes_nothing(s):
    with Server(s) as server:
        server.serve(prompt("a"))
        big, small, huge = map(server.admit, (numbered(0, 5), numbered(1, 2), numbered(2, 62)))
        seqs, counts = [big.seq, small.seq, huge.seq], [6 * N, 3 * N, 63 * N]
        assert server.batch.fit(seqs, [0] * 3, counts) == 1
        for chosen, expected in (slice(2, 3), (63, 8, False)), (slice(2), (9, 8, False)):
            with pytest.raises(kv.CacheFullError) as caught:
                server.batch.commit(seqs[chosen], [0] * len(seqs[chosen]), counts[chosen])
            assert (caught.value.needed, caught.value.free, caught.value.can_retry) == expected
        assert server.prefix.lookup(prompt("a")) == N
        server.run(big)
        with pytest.raises(
            kv.CacheFullError, match="3 more blocks are needed, and 2 of 8"
        ) as caught:
            server.run(small)
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.needed, error.free, error.can_retry, small.seq.blocks) == (3, 2, True, [])
        big.seq.close()
        server.run(small)


def test_open_outside_a_batch_tells_too_long_from_try_later(s):
    with Engine(s) as engine, engine.open(numbered(0, 5)):
        for blocks, can_retry in (63, False), (3, True):
            with pytest.raises(kv.CacheFullError) as caught:
                engine.open([1] * blocks * N)
            error = caught.value
            assert (error.needed, error.free, error.can_retry) == (blocks, 2, can_retry)


def test_the_blocks_of_rejected_drafts_make_room_in_the_same_step(s):
    with Server(s, blocks=3) as server:
        drafter, other = server.admit([1]), server.admit([2])
        server.step([drafter], [0], [[1] * 3 * N])
        server.step([other, drafter], [0, 1], [[2] * 2 * N, [3]])


def test_fit_stops_at_max_tokens(s):
    with Server(s, max_tokens=6) as server:
        seqs = [server.admit([i] * N).seq for i in range(2)]
        assert server.batch.fit(seqs, [0, 0], [N, N]) == 1
        with pytest.raises(ValueError, match="over max_tokens=6"):
            server.batch.commit(seqs, [0, 0], [N, N])


def test_bad_calls_change_nothing(dev, s):
    with Server(s, rows=4, width=4) as server:
        batch, good = server.batch, server.run(server.admit(prompt("a")), chunk=2).seq
        closed, foreign = server.admit([1]).seq, server.beside(dev.stream()).admit([1]).seq
        closed.close()
        unready, alone = batch.open([1]), server.prefix.open([1], stream=s)

        def state():
            return good.blocks, good.num_tokens, server.prefix.num_free_blocks

        before = state()
        for bad, error, message in [
            (good, ValueError, r"seqs\[1\] is listed twice"),
            (closed, ValueError, r"seqs\[1\] is closed"),
            (foreign, ValueError, "not of this batch"),
            (alone, ValueError, "not of this batch"),
            (unready, ValueError, "not ready"),
            (None, TypeError, "must be a Sequence"),
        ]:
            with pytest.raises(error, match=message):
                batch.extend([good, bad], [1, 1])
            for call in batch.fit, batch.commit:
                with pytest.raises(error, match=message):
                    call([good, bad], [5, 0], [N, 1])
        for call, message in [
            (lambda: batch.commit([good], [3], [1]), r"starts\[0\] is 3, but must be from 4 to 5"),
            (lambda: batch.commit([good], [6], [1]), r"starts\[0\] is 6"),
            (lambda: batch.commit([good], [5], [12]), "max_blocks=4 blocks hold 16"),
            (lambda: batch.commit([good], [5], [-1]), r"counts\[0\] is -1"),
            (lambda: batch.commit([good], [5, 5], [1]), "equally long"),
            (lambda: batch.commit([good], [5], [N], pad_rows=0), "pad_rows is 0"),
            (lambda: batch.commit([good], [5], [N], pad_tokens=3), "pad_tokens is 3"),
            (lambda: batch.extend([good], [1, 2]), "2 entries, but seqs has 1; .* counts="),
            (lambda: batch.extend([good], [1], counts=[2]), "counts add up to 2"),
            (lambda: batch.extend([good], [1], counts=[1, 0]), "counts has 2 entries"),
            (lambda: batch.extend([good], [-1]), r"tokens\[0\] is -1"),
            (lambda: batch.open([1] * 17), "max_blocks=4 blocks hold 16"),
            (lambda: batch.open([1], timeout=-1), "timeout is -1"),
            (lambda: good.publish(6), "num_tokens is 6, but must be from 4 to 5: only 5 .*commit"),
            (lambda: good.publish(3), "num_tokens is 3, but must be from 4 to 5: .* already final"),
            (lambda: good.truncate(5), "smaller start"),
            (unready.fork, "not ready"),
            (lambda: unready.publish(0), "not ready"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        assert state() == before
        forks = [good.fork(), good.fork()]
        for call in good.fork, lambda: batch.open([1]):
            with pytest.raises(ValueError, match="all max_rows=4 rows are taken"):
                call()
        batch.commit(forks, np.array([5, 4]), np.array([1, 1], np.int32))
    for call in batch.poll, lambda: batch.open([1]), lambda: batch.commit([], [], []), good.fork:
        with pytest.raises(ValueError, match="the PrefixCache is closed"):
            call()
    good.close()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prefix": FULL}, TypeError, "prefix must be a PrefixCache"),
        ({"max_rows": 0}, ValueError, "max_rows is 0"),
        ({"max_blocks": 2**30}, ValueError, "max_blocks is"),
        ({"max_tokens": 0}, ValueError, "max_tokens is 0"),
        ({"agree": 1}, TypeError, "agree must be a function"),
        ({"stream": "s"}, TypeError, "stream must be"),
    ],
)
def test_what_the_constructor_refuses(host, options, error, message):
    prefix = kv.PrefixCache(kv.PagedCache(FULL, 4, device=host), model="tiny@1")
    with pytest.raises(error, match=message):
        kv.Batch(**{"prefix": prefix, "max_rows": 2, "max_blocks": 4, **options})


def test_a_dropped_sequence_gives_back_its_row_and_its_blocks(s):
    with Server(s, rows=1, host=8) as server:
        for number in range(3):
            cycle = [server.run(server.admit(numbered(number, 5)), chunk=N)]
            cycle.append(cycle)
            del cycle
            gc.collect()
            assert server.prefix.num_free_blocks == 8


def test_another_thread_may_close_a_sequence_during_its_commit(s, monkeypatch):
    with Server(s, host=8) as server, ThreadPoolExecutor(1) as pool:
        parent = server.run(server.admit(prompt("a")))
        family, real = [parent.seq, parent.seq.fork()], _step_update.copy_or_zero

        def copy_or_zero(*args):
            pool.submit(family[0].close).result()
            real(*args)

        monkeypatch.setattr(_step_update, "copy_or_zero", copy_or_zero)
        server.batch.commit(family, [N + 1] * 2, [1] * 2)
        with pytest.raises(ValueError, match=r"seqs\[0\] is closed"):
            server.batch.commit(family, [N + 1] * 2, [1] * 2)
        family[1].close()
        assert (server.prefix.num_free_blocks, server.load(prompt("a"))) == (8, 1)


def test_a_commit_that_waits_for_a_full_queue_holds_up_no_other_thread(s):
    with Server(s) as server, ThreadPoolExecutor(1) as pool, hold(s):
        stuck = pool.submit(lambda: [server.batch.commit([], [], []) for _ in range(300)])
        time.sleep(0.2)
        assert (server.prefix.lookup(prompt("a")), stuck.done()) == (0, False)


def test_under_capture_nothing_changes_and_the_capture_stays_valid(dev, s):
    with Server(s) as server:
        request, batch = server.run(server.admit(prompt("a"))), server.batch
        seq = request.seq
        with dev.capture(s):
            for call in (
                lambda: batch.commit([seq], [N + 1], [N]),
                lambda: batch.open([1]),
                lambda: seq.publish(N),
                batch.poll,
                seq.fork,
            ):
                with pytest.raises(RuntimeError, match="cannot be captured"):
                    call()
            assert len(seq.blocks) == 2
            seq.close()
        assert server.prefix.num_free_blocks == 8


def test_a_per_thread_stream_is_refused_on_another_thread(dev):
    with Server(dev.borrow_stream(2)) as server, ThreadPoolExecutor(1) as pool:
        seq = server.run(server.admit(prompt("a"))).seq
        for call in lambda: seq.publish(N), lambda: server.batch.commit([seq], [N], [1]):
            with pytest.raises(RuntimeError, match="another thread"):
                pool.submit(call).result()
        assert server.prefix.lookup(prompt("a")) == 0


def test_a_publish_from_another_thread_is_a_miss_until_the_per_thread_stream_has_run(dev):
    s = dev.borrow_stream(2)
    with Engine(s) as engine, ThreadPoolExecutor(1) as pool:
        with hold(s):
            request = engine.open(prompt("ab")).compute()
            pool.submit(request.seq.publish, 2 * N).result()
            time.sleep(0.02)
            assert engine.lookup(prompt("ab")) == 0
        dev.synchronize()
        assert engine.load(prompt("ab")) == 2


def test_reset_silences_running_sequences_and_takes_the_hits_of_waiting_ones(s):
    with Server(s, host=8) as server:
        server.serve(prompt("ab"))
        running, waiting = server.admit(prompt("abc")), server.open(prompt("ab"))
        server.prefix.reset()
        assert (server.poll(), waiting.seq.num_cached) == ([waiting], 0)
        for request in running, waiting:
            server.publish(server.run(request))
        assert server.prefix.lookup(prompt("ab")) == 0


def test_a_step_makes_one_transfer_to_the_host(s, tmp_path):
    recorder, seen = kv.Recorder(), []
    recorder._watch = seen.append
    with Server(s, blocks=40, host=40, disk=tmp_path, recorder=recorder) as server:
        requests = [server.admit([number]) for number in range(8)]
        for at in range(3 * N + 1):
            server.step(requests, [at] * 8, [request.tokens[-1:] for request in requests])
            server.batch.extend([request.seq for request in requests], [at] * 8)
            for request in requests:
                request.tokens.append(at)
        server.prefix.flush()
        assert [each.record.nbytes for each in seen] == [8 * FULL.block_bytes] * 3
