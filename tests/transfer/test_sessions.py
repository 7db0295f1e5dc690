"""Sessions between endpoints of one process."""

import csv
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import hold
from kvcuda.transfer import _session_state
from kvcuda.transfer._protocol import Verdict, Want, decode
from kvcuda.transfer._session_state import SessionState

from ..helpers import bits
from .helpers import (
    MODEL,
    MOMENT,
    OK,
    PATIENCE,
    Rank,
    staging_for,
    wait_for_scatter,
)


@pytest.mark.parametrize("first", ["send", "recv", "both, before connecting"])
def test_either_side_may_start_first(rank, first):
    p, d = rank("p"), rank("d")
    steps = [
        lambda: p.connect(d.get("address")),
        lambda: p.send(1, [9, 2, 4, 5, 0], "d"),
        lambda: d.recv(1, [3, 23, 1, 7, 0], "p"),
    ]
    for step in {"send": (0, 1, 2), "recv": (0, 2, 1)}.get(first, (1, 2, 0)):
        assert not any(session.done() for each in (p, d) for session in each.sessions.values())
        steps[step]()
        time.sleep(0.02)
    assert p.finish(1) == d.finish(1) == OK
    assert p.wrong_blocks() == d.wrong_blocks() == []
    assert (p.get("peers"), d.get("peers"), d.sessions[1].error) == (["d"], ["p"], None)


def test_many_threads_share_a_connection_and_the_least_staging(rank):
    least = staging_for(1 / MODEL.num_layers)
    a, b = (rank(name, num_blocks=160, staging_bytes=least) for name in "ab")
    with ThreadPoolExecutor(8) as pool:
        names = pool.map(lambda x, y: x.connect(y.get("address")), (a, b, a), (b, a, b))
        assert list(names) == ["b", "a", "b"]

        def run(request):
            source, target = (a, b) if request % 2 else (b, a)
            blocks = [2 * request, 2 * request + 1]
            source.send(request, blocks, target.get("name"))
            target.recv(request, blocks, source.get("name"))

        list(pool.map(run, range(80)))
    assert {each.finish(request) for each in (a, b) for request in range(80)} == {OK}
    assert a.wrong_blocks() == b.wrong_blocks() == []
    assert a.get("staging_in_use") == b.get("staging_in_use") == 0


def test_sessions_that_wait_for_staging_cost_nothing(pair, monkeypatch):
    (p, d), count, steps = pair, 1000, itertools.count()
    step = SessionState.step

    def counted(state):
        step(state)
        if state.args.direction == "recv" and not state.is_moving:
            next(steps)

    monkeypatch.setattr(SessionState, "step", counted)
    sessions = [p.endpoint.send([0], "d", request_id=i) for i in range(count)]
    sessions += [d.endpoint.recv([i % 24], "p", request_id=i) for i in range(count)]
    for session in sessions:
        session.wait(PATIENCE)
    assert next(steps) < 10 * count


def test_a_session_that_fits_the_window_takes_few_frames(rank, monkeypatch):
    """Each wakes the other engine, which beside Python costs a switch interval."""
    p, d = (rank(name, staging_bytes=staging_for(1)) for name in "pd")
    p.connect(d.get("address"))
    channel = d.endpoint._resources.channel
    monkeypatch.setattr(channel, "post", Mock(wraps=channel.post))
    d.recv(1, range(8), "p")
    p.send(1, range(8), "d")
    assert p.finish(1) == d.finish(1) == OK
    frames = [decode(call.args[1]) for call in channel.post.call_args_list]
    assert [list(map(type, frame)) for frame in frames] == [[Want], [Verdict]]


def test_a_send_starts_after_its_stream(pair, s):
    p, d = pair
    d.recv(1, [5], "p")
    p.imagine(1, [2])
    with hold(s):
        p.upload([2], s)
        session = p.endpoint.send([2], "d", request_id=1, stream=s)
        time.sleep(MOMENT)
        assert not session.done()
    assert d.finish(1) == OK
    assert d.wrong_blocks() == []


def test_a_receive_starts_after_its_stream_and_holds_up_no_other(pair, s):
    p, d = pair
    with hold(s, PATIENCE):
        d.upload([5], s)  # The block's last user is still writing.
        for request in 1, 2:
            d.recv(request, [4 + request], "p", stream=s if request == 1 else d.stream)
            p.send(request, [request], "d")
        assert d.finish(2) == OK
        assert not p.sessions[1].done()
    assert d.finish(1) == OK
    assert d.wrong_blocks() == []


def test_layers_cross_as_they_are_published(pair, s):
    p, d = pair
    p.send(1, range(10), "d", layerwise=True)
    d.recv(1, range(10, 20), "p")
    for layer in range(MODEL.num_layers):
        time.sleep(0.03)
        assert (bits(d.cache.keys[layer]) == 0xA5A5).all()
        p.sessions[1].publish(layer + 1, stream=p.stream)
        s.wait(d.sessions[1].layer(layer))
        found = d.cache.values[layer][10:20].copy(stream=s)
        np.testing.assert_array_equal(bits(found), bits(p.twin[1][layer, :10]))
    assert p.finish(1) == d.finish(1) == OK
    assert d.wrong_blocks() == []


def test_a_stream_waits_for_the_checksums_and_so_does_the_sender(pair, s, unpacking):
    p, d = pair
    p.send(1, [0, 1], "d")
    p.stream.synchronize()
    with ThreadPoolExecutor(2) as pool, unpacking:
        d.recv(1, [2, 3], "p", timeout=1)
        waits = [pool.submit(s.wait, each) for each in (d.sessions[1], d.sessions[1].layer(0))]
        wait_for_scatter(d, 1)
        time.sleep(1 + MOMENT)  # All has arrived, so the deadline no longer counts.
        assert not any(each.done() for each in (*waits, p.sessions[1], d.sessions[1]))
    assert p.finish(1) == d.finish(1) == OK
    assert d.wrong_blocks() == []


def test_cancel_returns_only_once_nothing_more_can_be_written(pair, s, unpacking):
    p, d = pair
    p.send(1, [0, 1], "d", layerwise=True)
    d.recv(1, [2, 3], "p")
    p.stream.synchronize()
    with ThreadPoolExecutor(1) as pool, unpacking:
        p.sessions[1].publish(1, stream=p.stream)
        wait_for_scatter(d, 1)
        cancelled = pool.submit(d.sessions[1].cancel)
        time.sleep(MOMENT)
        assert not cancelled.done()
    assert d.finish(1) == (
        "cancelled",
        "recv of request 1: cancelled; recompute its last 2 blocks",
        (2, 3),
    )
    for awaited in d.sessions[1], d.sessions[1].layer(0):
        with pytest.raises(kv.TransferError, match="cancelled"):
            s.wait(awaited)


@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("who", ["sender", "receiver"])
def test_a_rejection_reaches_the_other_side(pair, who, started):
    p, d = pair
    starts = {
        p: lambda: p.send(1, [0, 1, 2], "d", layerwise=True),
        d: lambda: d.recv(1, [5, 6, 7], "p", num_cached=16),
    }
    quitter, other = pair if who == "sender" else pair[::-1]
    starts[quitter]()
    if started:
        starts.pop(other)()
    time.sleep(0.02)
    quitter.sessions[1].cancel("no room\nfor it")
    starts.get(other, list)()
    assert quitter.finish(1).status == "cancelled"
    assert other.finish(1).status == "failed"
    assert f"{quitter.get('name')!r} gave up: no room for it" in other.finish(1).message
    assert (p.finish(1).blocks, d.finish(1).blocks) == ((), (6, 7))
    d.recv(1, [8], "p")  # Both have seen it end, so its id is free again.
    p.send(1, [3], "d")
    assert p.finish(1) == d.finish(1) == OK
    assert d.wrong_blocks() == []


def test_a_full_hit_that_ended_alone_is_not_taken_for_a_later_request(pair, monkeypatch):
    monkeypatch.setattr(_session_state, "ALONE_SECONDS", 0.05)
    p, d = pair
    d.endpoint.recv([5, 6], "p", request_id=1, num_cached=32).wait(PATIENCE)
    time.sleep(MOMENT)
    p.send(1, [0, 1], "d")
    assert "cannot be told from a new request" in p.finish(1).message
    d.recv(1, [7, 8], "p")
    p.send(1, [0, 1], "d")
    assert p.finish(1) == d.finish(1) == OK
    assert d.wrong_blocks() == []


@pytest.mark.parametrize("packed", [False, True])
def test_no_byte_past_the_last_token_leaves_the_sender(pair, packed):
    p, d = pair
    p.imagine(1, [0, 1], range(20))  # The rest still holds an earlier request's 0xA5.
    p.upload([0, 1])
    for each in pair:
        each.endpoint._resources.wire.staging.copy_from(np.uint8([0]), stream=p.stream)
    d.fill(range(24), 0)
    d.imagine(1, [5, 6], range(20))
    d.endpoint.recv([5, 6], "p", request_id=1, num_tokens=20, stream=p.stream)
    options = {"num_tokens": 20, "stream": p.stream, "packed": packed}
    p.endpoint.send([0, 1], "d", request_id=1, **options).wait(PATIENCE)
    assert d.wrong_blocks() == []
    assert b"\xa5" * 8 not in d.endpoint._resources.wire.staging.numpy().tobytes()


def test_waiting_for_a_busy_stream_takes_little_of_a_core(pair, s):
    p, d = pair
    with hold(s, PATIENCE):
        d.recv(1, [1], "p", stream=s)
        p.endpoint.send([0], "d", request_id=1, stream=s)
        time.sleep(MOMENT)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.05
    assert d.finish(1) == OK


def test_a_deadline_names_who_is_missing(pair):
    _, d = pair
    d.recv(1, [1], "p", timeout=0.05)
    d.recv(2, [2], ["p", "q"], timeout=0.05)
    d.recv(3, [3], "p", timeout=None)
    assert d.finish(1).status == d.finish(2).status == "timed out"
    assert "not finished with 'p' after 0.05 s" in d.finish(1).message
    assert "not connected to 'q'" in d.finish(2).message
    assert d.finish(2).blocks == (2,)
    with pytest.raises(TimeoutError):
        d.sessions[3].wait(0.01)
    assert not d.sessions[3].done()


def test_a_deadline_names_what_it_was_waiting_for(pair, s):
    p, d = pair
    d.recv(1, [1], "p")
    p.send(1, [1], "d", layerwise=True, timeout=1)
    p.sessions[1].publish(3, stream=p.stream)
    p.send(2, [2], "d", timeout=1)
    d.recv(3, [3], "p", timeout=1)
    assert "3 of 4 layers were published" in p.finish(1).message
    assert "no matching recv" in p.finish(2).message
    assert "no matching send" in d.finish(3).message
    with hold(s, PATIENCE):
        d.recv(4, [4], "p", stream=s, timeout=0.05)
        assert "its stream is still busy" in d.finish(4).message


def test_one_peers_failure_ends_the_session_for_all(rank):
    p, receivers = rank("p"), [rank(f"d{i}", tp=(i, 2)) for i in range(2)]
    p.send(1, [0], [p.connect(each.get("address")) for each in receivers], layerwise=True)
    receivers[0].recv(1, [4], "p")
    receivers[1].close()
    assert "lost 'd1'" in p.finish(1).message
    assert "'p' gave up: lost 'd1'" in receivers[0].finish(1).message


def test_the_sides_must_agree_on_tokens_and_scales(rank):
    spec = replace(MODEL, dtype="float8_e4m3fn")
    scales = np.arange(1, 17).reshape(4, 4)
    p = rank("p", spec, cache_options={"k_scale": scales})
    for request, (k_scale, blocks, message) in enumerate(
        [
            (scales[:, 2:], [0, 1], ""),
            (scales[:, :2], [0, 1], "the static scales differ"),
            (scales[:, 2:], [0], "expects 16 tokens, but 32 were sent"),
        ]
    ):
        d = rank(f"d{request}", spec, tp=(1, 2), cache_options={"k_scale": k_scale})
        p.send(request, [0, 1], p.connect(d.get("address")))
        d.recv(request, blocks, "p")
        for each in p, d:
            assert each.finish(request).status == ("failed" if message else "ok")
            assert message in each.finish(request).message
        assert d.wrong_blocks() == []


def test_packing_sends_fewer_bytes(rank):
    spec = replace(MODEL, head_dim=128, v_head_dim=128)
    p, d = rank("p", spec), rank("d", spec)
    for ours, theirs in zip(p.twin, d.twin, strict=True):
        ours[:, :9] = theirs[:, 9:18] = np.random.default_rng(0).normal(size=ours[:, :9].shape)
    p.upload(range(9))
    peer = p.connect(d.get("address"))
    sent = p.endpoint.send(range(9), peer, request_id=1, stream=p.stream, packed=True)
    received = d.endpoint.recv(range(9, 18), "p", request_id=1)
    for session in sent, received:
        session.wait(PATIENCE)
        (record,) = session.records
        assert record.nbytes == 9 * spec.block_bytes
        assert 1.25 < record.nbytes / record.link_bytes < 1.34
    assert d.wrong_blocks() == []


def test_a_packed_block_that_fits_no_buffer_fails_its_session(rank):
    p, d = (rank(name, staging_bytes=staging_for(1 / MODEL.num_layers)) for name in "pd")
    p.send(1, [0], p.connect(d.get("address")), packed=True)
    d.recv(1, [0], "p")
    assert "raise staging_bytes" in d.finish(1).message


def test_a_gpu_and_the_host_device_exchange_kv(gpu, host, stack):
    a, b = Rank(gpu, "a"), Rank(host, "b")
    stack.enter_context(a.endpoint)
    stack.enter_context(b.endpoint)
    a.connect(b.get("address"))
    for request, (source, target) in enumerate([(a, b), (b, a)]):
        source.send(request, [request], target.get("name"))
        target.recv(request, [9], source.get("name"))
        assert target.finish(request) == OK
        assert target.wrong_blocks() == []


def test_each_peer_gets_one_record(rank, tmp_path, monkeypatch):
    monkeypatch.setenv("KVCUDA_MEASURE_DIR", str(tmp_path))
    p, receivers = rank("p"), [rank(f"d{i}", tp=(i, 2), rank=i + 1) for i in range(2)]
    names = [p.connect(each.get("address")) for each in receivers]
    p.send(1, [0, 1], names, since=time.monotonic() - 5)
    assert [record.status for record in p.sessions[1].records] == ["pending"] * 2
    for each in receivers:
        each.recv(1, [2, 3], "p")
    assert [each.finish(1) for each in (p, *receivers)] == [OK] * 3
    p.endpoint.send([0], "d0", request_id="=x").cancel()
    receivers[1].recv(3, [0], "p", timeout=0)
    receivers[1].finish(3)
    p.sessions[1].cancel()
    for each in p, *receivers:
        each.close()
        each.get("recorder").flush()

    def read(name):
        with open(tmp_path / name) as file:
            return list(csv.DictReader(file))

    def summary(name):
        return [(row["RequestID"], row["Peer"], row["Status"]) for row in read(name)]

    assert summary("rank_0_send.csv") == [
        ("1", "d0", "ok"),
        ("1", "d1", "ok"),
        ("'=x", "d0", "cancelled"),
    ]
    assert summary("rank_1_recv.csv") == [("1", "p", "ok")]
    assert summary("rank_2_recv.csv") == [("1", "p", "ok"), ("3", "p", "timed out")]
    first = read("rank_0_send.csv")[0]
    assert int(first["Bytes"]) == MODEL.block_bytes
    assert 5000 <= float(first["Delay(ms)"]) < 5000 + PATIENCE * 1e3
    assert float(first["Duration(ms)"]) > 0
