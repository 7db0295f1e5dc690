"""Sessions that take a Sequence: who holds which block, and what a Batch makes of a receive."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvcuda as kv
from kvcuda.testing import hold
from kvcuda.transfer import _engine, _session_state

from ..prefix.helpers import N
from ..prefix.server import FULL, STATE, window
from .helpers import PATIENCE, eventually
from .worker import Worker

GROUPS = FULL, window(6), STATE
TOKENS = list(range(100, 100 + 5 * N + 3))


def hand_over(p, d, tokens, **options):
    """Returns the receiver's request, and its bytes that crossed."""
    source, target = p.run(p.admit(tokens)), d.admit(tokens)
    sessions = p.send(source, "d", **options), d.recv(target, "p")
    source.seq.close()
    assert d.poll(wait=True) == [target]
    for session in sessions:
        session.wait(PATIENCE)
    assert target.seq.num_cached == len(tokens)
    return target, sessions[1].records[0].nbytes


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_any_model_goes_on_from_what_it_received(dev, data):
    windows = st.integers(1, 3 * N).map(window)
    specs = data.draw(st.lists(st.sampled_from([FULL, STATE]) | windows, min_size=1, max_size=3))
    pool = data.draw(st.sampled_from([None, 40 * sum(spec.block_bytes for spec in specs)]))
    options = {"specs": specs, "blocks": 40, "pool": pool, "host": data.draw(st.integers(0, 9))}
    with Worker(dev.stream(), "p", **options) as p, Worker(dev.stream(), "d", **options) as d:
        p.endpoint.connect(d.endpoint.address)
        for _ in range(3):
            tokens = list(range(data.draw(st.integers(1, 6 * N))))
            packed = specs != [STATE] * len(specs) and data.draw(st.booleans())
            target, _ = hand_over(p, d, tokens, packed=packed)
            d.decode(target, data.draw(st.integers(0, N + 1)))
            target.seq.close()
        for each in p, d:
            each.poll()
            assert not any(group.manager.num_held for group in collected(each))


def collected(server):
    server.prefix.num_free_blocks  # noqa: B018
    return server.prefix._tiers.groups


def test_a_receive_skips_its_hit_and_what_arrived_is_published(workers):
    p, d = workers()
    d.serve(TOKENS[: 2 * N + 1])
    target, nbytes = hand_over(p, d, TOKENS)
    assert nbytes == 4 * FULL.block_bytes
    d.decode(target, 1)
    assert d.load(TOKENS) == 5


def test_only_a_windows_live_blocks_and_one_state_cross(workers):
    p, d = workers(GROUPS)
    target, nbytes = hand_over(p, d, TOKENS)
    live = 6 - (len(TOKENS) - 5) // N
    assert nbytes == 6 * FULL.block_bytes + live * GROUPS[1].block_bytes + STATE.block_bytes
    assert target.seq.stops == []
    d.decode(d.fork(target))
    d.decode(target)


def test_a_sender_goes_on_while_its_session_waits(workers):
    p, d = workers(GROUPS)
    source, target = p.run(p.admit(TOKENS)), d.admit(TOKENS)
    sent = p.send(source, "d")
    p.decode(source, 3 * N)  # That rewrites the state and the last block, and moves the window on.
    source.seq.close()
    p.serve(list(range(8 * N)))
    d.recv(target, "p")
    assert d.poll(wait=True) == [target]
    sent.wait(PATIENCE)
    d.decode(target)


def test_layers_of_each_group_leave_as_they_are_published(workers):
    p, d = workers(GROUPS)
    source, target, commit = p.admit(TOKENS), d.admit(TOKENS), p.batch.commit
    received, sent = d.recv(target, "p"), []

    def commit_and_send(*args):
        step = commit(*args)
        sent.append(p.send(source, "d", layerwise=True))  # Before the step's KV and state exist.
        return step

    p.batch.commit = commit_and_send
    p.step([source], [0], [TOKENS])
    for group in 1, 0, 2:
        for layer in range(GROUPS[group].num_layers):
            assert not received._state.has_layer(group, layer)
            sent[0].publish(layer + 1, group=group)
            if group < 2:  # A state leaves whole.
                d.stream.wait(received.layer(layer, group=group))
    assert d.poll(wait=True) == [target]
    assert target.seq.num_cached == len(TOKENS)
    d.decode(target)


def test_a_closed_sequences_blocks_are_not_reused_under_its_recv(workers):
    p, d = workers(blocks=12)
    source, target = p.run(p.admit(TOKENS)), d.admit(TOKENS)
    received = d.recv(target, "p")
    target.seq.close()
    other = list(range(6 * N))
    d.serve(other)
    assert d.poll(wait=True) == []
    assert d.prefix.num_free_blocks == 6
    p.send(source, "d").wait(PATIENCE)
    received.wait(PATIENCE)
    assert d.prefix.num_free_blocks == 6  # Only `poll` may change that, or ranks would differ.
    assert d.poll() == []
    assert d.prefix.num_free_blocks == 12
    assert d.load(other) == 5


def test_a_closed_prefix_cache_keeps_its_blocks_until_its_sessions_end(workers):
    _, d = workers()
    received = d.recv(d.admit(TOKENS), "p")
    d.prefix.close()
    with pytest.raises(ValueError, match="a transfer session still uses"):
        kv.PrefixCache(d.caches, model="m")
    received.cancel()
    kv.PrefixCache(d.caches, model="m").close()


def stop_after(worker, parcels):
    """Make its sends fail after so many parcels have been announced."""
    wire, made = worker.endpoint._resources.wire, []
    real = wire.write

    def write(*args):
        if len(made) == parcels:
            for connection in worker.endpoint._engine.connections.by_name.values():
                for transfer in connection.outgoing.transfers.values():
                    transfer._announce_landed(transfer.want)
            raise ConnectionError("the link is down")
        made.append(real(*args))
        made[-1].event.synchronize()
        return made[-1]

    wire.write = write


@pytest.mark.parametrize(("specs", "blocks"), [([FULL], 4), (GROUPS, 1)])
def test_a_failed_receive_is_a_shorter_hit(workers, specs, blocks):
    big = [replace(FULL, head_dim=64, v_head_dim=64), *specs[1:]]
    p, d = workers(big, staging_bytes=32 * big[0].block_bytes)
    d.serve(TOKENS[: N + 1])
    source, target = p.run(p.admit(TOKENS)), d.admit(TOKENS)
    stop_after(p, 3)
    received = d.recv(target, "p")
    p.send(source, "d")
    assert d.poll(wait=True) == [target]
    assert "the link is down; once poll returns the sequence" in str(received.error)
    assert target.seq.num_cached == blocks * N
    d.decode(d.run(target))


class Collective:
    """`agree` for ranks that are threads."""

    def __init__(self, size):
        self.barrier, self.values, self.calls = threading.Barrier(size), [None] * size, 0

    def of(self, rank):
        def agree(values):
            self.values[rank], self.calls = values, self.calls + 1
            self.barrier.wait(PATIENCE)
            agreed = np.min(self.values, axis=0)
            self.barrier.wait(PATIENCE)
            return agreed

        return agree


def test_ranks_agree_on_what_arrived_and_when_blocks_are_free(dev, stack):
    spec, group = replace(FULL, head_dim=64, v_head_dim=64), Collective(2)
    options = {"specs": [spec], "staging_bytes": 32 * spec.block_bytes}
    ps = [stack.enter_context(Worker(dev.stream(), f"p{i}", **options)) for i in range(2)]
    ds = [
        stack.enter_context(Worker(dev.stream(), f"d{i}", agree=group.of(i), **options))
        for i in range(2)
    ]
    threads = stack.enter_context(ThreadPoolExecutor(2))

    def poll(wait=False):
        polled = threads.map(lambda d: d.poll(wait), ds)
        return [[request.seq.num_cached for request in ready] for ready in polled]

    targets = [d.admit(TOKENS) for d in ds]
    sessions = [
        d.recv(target, f"p{i}") for i, (d, target) in enumerate(zip(ds, targets, strict=True))
    ]
    stop_after(ps[1], 2)
    for i, (p, d) in enumerate(zip(ps, ds, strict=True)):
        assert poll() == [[], []]
        p.send(p.run(p.admit(TOKENS)), p.endpoint.connect(d.endpoint.address))
        eventually(sessions[i].done)
    assert [session.error is None for session in sessions] == [True, False]
    assert poll() == [[2 * N], [2 * N]]
    assert [d.prefix.num_free_blocks for d in ds] == [14, 14]
    calls = group.calls
    assert (poll(), group.calls) == ([[], []], calls)
    for d, target in zip(ds, targets, strict=True):
        d.decode(d.run(target))


def test_poll_keeps_the_order_opened_and_waits_for_no_send(workers):
    p, d = workers()
    source, target = p.run(p.admit(TOKENS)), d.admit(TOKENS)
    p.send(source, "d")
    assert p.poll(wait=True) == []
    later = d.open([1, 2])
    d.recv(target, "p").wait(PATIENCE)
    assert d.poll() == [target, later]


def test_bad_calls_change_nothing(workers):
    p, d = workers(GROUPS, blocks=8)
    source, target, waiting = p.run(p.admit(TOKENS)), d.admit(TOKENS), d.open(TOKENS)
    free = [group.manager.num_available() for group in collected(d)]
    for call, error, message in [
        (lambda: d.recv(waiting, "p"), ValueError, "not ready"),
        (lambda: d.recv(source, "p"), ValueError, "not in this endpoint's cache"),
        (lambda: d.recv(target, "p", num_tokens=99), ValueError, "num_tokens is 99"),
        (lambda: d.recv(target, "p", num_cached=N), ValueError, "the sequence's is 0"),
        (lambda: d.recv(target, "p", stream="s"), TypeError, "stream must be"),
        (lambda: d.endpoint.recv([0], "p", request_id=1), TypeError, "must be a Sequence"),
        (lambda: d.send(target, "p", num_tokens=1), ValueError, "must be from 0 to 0"),
        (lambda: p.send(source, "d", num_tokens=len(TOKENS) - 1), ValueError, "the state is that"),
        (lambda: p.recv(source, "d"), ValueError, "has only its hit"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert [group.manager.num_available() for group in collected(d)] == free
    d.recv(target, "p")
    with pytest.raises(ValueError, match="not ready"):
        d.run(target)
    assert d.poll() == [waiting]
    with pytest.raises(kv.CacheFullError, match="6 more blocks are needed in group 0"):
        d.recv(waiting, "p", request_id=2)
    p.send(source, "d")
    assert d.poll(wait=True) == [target]
    d.decode(target, 1)


@pytest.mark.parametrize("specs", [[FULL], GROUPS])
def test_a_rejected_drafts_kv_is_never_sent(workers, specs):
    p, d = workers(specs)
    source = p.admit(TOKENS)
    p.step([source], [0], [[*TOKENS, 1, 2, 3]])
    p.extend(source, [1, 9])  # The second draft was wrong, so 9 has no KV.
    with pytest.raises(ValueError, match=f"must be from 0 to {len(TOKENS)}"):
        p.send(source, "d", num_tokens=len(TOKENS) + 2)
    p.publish(source)
    p.send(source, "d")
    d.recv(target := d.admit(source.tokens), "p", num_tokens=len(TOKENS) + 1)
    assert (d.poll(wait=True), target.seq.num_cached) == ([target], len(TOKENS) + 1)
    d.decode(d.run(target))


def test_a_state_that_has_gone_on_is_not_published(workers):
    p, _ = workers(GROUPS)
    sent = p.send(source := p.run(p.admit(TOKENS)), "d", layerwise=True)
    p.decode(source, 1)
    with pytest.raises(ValueError, match="the state is that after"):
        sent.publish(STATE.num_layers, group=2)


def test_a_session_has_ended_by_the_time_that_poll_says_so(workers, monkeypatch):
    monkeypatch.setattr(_engine.log, "log", lambda *_: time.sleep(0.05))
    _, d = workers()
    received = d.recv(target := d.admit(TOKENS), "p", timeout=0.01)
    assert d.poll(wait=True) == [target]
    assert received.error.status == "timed out"
    d.recv(target, "p")


@pytest.mark.parametrize("place", [{"tp_rank": 1, "tp_size": 2}, {"first_layer": 3}])
def test_an_endpoint_that_lacks_the_caches_shard_is_refused(workers, stack, place):
    shard = kv.Shard(FULL.num_kv_heads * place.get("tp_size", 1), **place)
    p, d = workers(shard=shard)
    source, target = p.run(p.admit(TOKENS)), d.admit(TOKENS)
    for call, seq, peer in (p.endpoint.send, source.seq, "d"), (d.endpoint.recv, target.seq, "p"):
        with pytest.raises(ValueError, match="give the Endpoint that shard"):
            call(seq, peer, request_id=1)
    assert d.prefix.num_free_blocks == 16
    for worker, name in (p, "p"), (d, "d"):
        worker.endpoint.close()
        worker.endpoint = kv.Endpoint(worker.caches, name, model="m", shard=shard)
    p.endpoint.connect(d.endpoint.address)
    p.send(source, "d"), d.recv(target, "p")
    assert d.poll(wait=True) == [target]
    assert target.seq.num_cached == len(TOKENS)


def test_an_endpoint_of_another_pipeline_stage_is_refused(workers):
    p, _ = workers(shard=kv.Shard(FULL.num_kv_heads, first_layer=3))
    source, later = p.run(p.admit(TOKENS)), kv.Shard(FULL.num_kv_heads, first_layer=6)
    with (
        kv.Endpoint(p.caches, "later", model="m", shard=later) as endpoint,
        pytest.raises(ValueError, match="give the Endpoint that shard"),
    ):
        endpoint.send(source.seq, "d", request_id=1)


def test_a_stage_with_several_groups_may_count_each_groups_layers(workers):
    p, _ = workers(GROUPS, shard=kv.Shard(FULL.num_kv_heads, first_layer=6))
    shards = [kv.Shard(FULL.num_kv_heads, first_layer=first) for first in (1, 2, 3)]
    with kv.Endpoint(p.caches, "stage", model="m", shard=shards) as endpoint:
        assert not endpoint.send(p.run(p.admit(TOKENS)).seq, "d", request_id=1).done()


def test_a_head_that_all_ranks_hold_needs_no_shard_at_the_endpoint(workers):
    p, d = workers([replace(FULL, num_kv_heads=1)], shard=kv.Shard(1, tp_rank=1, tp_size=2))
    d.decode(hand_over(p, d, TOKENS)[0])


def test_a_window_that_has_moved_on_cannot_be_sent(workers):
    p, _ = workers([window(6)])
    source = p.run(p.admit(TOKENS), chunk=N)
    with pytest.raises(ValueError, match="the window has moved past"):
        p.send(source, "d", num_tokens=N)


@pytest.mark.parametrize(
    "other", [{"tokens": TOKENS[::-1]}, {"extras": "adapter"}, {"extras_at": {22: "image"}}]
)
def test_the_kv_of_another_prompt_is_refused(workers, other):
    p, d = workers()
    source = p.open(**{"tokens": TOKENS, **other})
    p.poll()
    p.send(p.run(source), "d")
    received = d.recv(target := d.admit(TOKENS), "p")
    assert (d.poll(wait=True), target.seq.num_cached) == ([target], 0)
    assert "expects the KV of other tokens" in str(received.error)


def test_a_send_that_comes_after_a_full_hit_has_ended_is_known_by_its_tokens(workers, monkeypatch):
    monkeypatch.setattr(_session_state, "ALONE_SECONDS", 0.01)
    p, d = workers(GROUPS)
    tokens = TOKENS[: 2 * N + 1]
    d.serve(tokens)
    received = d.recv(target := d.admit(tokens), "p", num_tokens=2 * N)
    assert (d.poll(wait=True), received.error, target.seq.num_cached) == ([target], None, 2 * N)
    time.sleep(0.05)
    p.send(p.run(p.admit(tokens[:-1])), "d").wait(PATIENCE)
    d.decode(d.run(target))


@pytest.fixture
def plain(dev, stack):
    """Two prefix caches with no Batch, and their endpoints."""
    ends = []
    for name in "pd":
        cache = kv.PagedCache(FULL, 12, device=dev)
        prefix = stack.enter_context(kv.PrefixCache(cache, model="m"))
        ends.append((cache, prefix, stack.enter_context(kv.Endpoint(cache, name, model="m"))))
    ends[0][2].connect(ends[1][2].address)
    return ends


def fill(cache, seq, value, stream, start=0):
    at = np.arange(start, seq.num_tokens)
    rows = np.full((len(at), 1, FULL.head_dim), value, FULL.dtype)
    for layer in range(FULL.num_layers):
        cache.store(layer, rows, rows, np.array(seq.blocks)[at // N] * N + at % N, stream=stream)


def read(cache, seq, stream):
    at = np.arange(seq.num_tokens)
    _, values = cache.gather(1, np.array(seq.blocks)[at // N] * N + at % N, stream=stream)
    return values.numpy()[:, 0, 0].tolist()


def test_a_sequence_outside_a_batch_sends_and_receives(plain, dev, s):
    (ours, prefill, p), (theirs, decode, d) = plain
    with decode.open(TOKENS[: N + 1], stream=s) as first:
        fill(theirs, first, 1, s)
        first.publish(N)
    s.synchronize()
    target, other = decode.open(TOKENS, stream=s), dev.stream()
    received = d.recv(target, "p", request_id=1)
    blocks = target.blocks
    target.extend([7])  # Its last block is the session's too, and must not be copied for that.
    assert target.blocks == blocks
    for call in (
        target.fork,
        lambda: target.truncate(N + 1),
        lambda: target.publish(2 * N),
        lambda: d.send(target, "p", request_id=2),
    ):
        with pytest.raises(ValueError, match="a recv is still writing"):
            call()
    with hold(other, PATIENCE), prefill.open(TOKENS, stream=other) as source:
        fill(ours, source, 2, other)
        sent = p.send(source, "d", request_id=1, stream=s)
        time.sleep(0.05)
        assert not sent.done()
    s.wait(received)
    fill(theirs, target, 3, s, len(TOKENS))
    assert read(theirs, target, s) == [1] * N + [2] * (len(TOKENS) - N) + [3]
    target.publish(len(TOKENS))
    with target.fork(), pytest.raises(ValueError, match="a fork or a send shares"):
        d.recv(target, "p", request_id=3)
    sent.wait(PATIENCE)
    eventually(lambda: prefill.num_free_blocks == 12)


def test_anothers_kv_survives_the_recv_of_a_closed_sequence(plain, s):
    (ours, prefill, p), (theirs, decode, d) = plain
    with decode.open(TOKENS, stream=s) as target:
        received = d.recv(target, "p", request_id=1)
    s.synchronize()
    with decode.open(range(6 * N), stream=s) as other, prefill.open(TOKENS, stream=s) as source:
        fill(theirs, other, 5, s)
        other.publish(6 * N)
        fill(ours, source, 2, s)
        p.send(source, "d", request_id=1).wait(PATIENCE)
        received.wait(PATIENCE)
        assert read(theirs, other, s) == [5] * 6 * N
        assert decode.num_free_blocks == 6
