"""KV that is known to be bad or missing must not reach a peer's cache as valid."""

from dataclasses import replace

import pytest

import kvcuda as kv

from ..prefix.helpers import N
from ..prefix.server import FULL, STATE, window
from .helpers import PATIENCE, eventually
from .worker import Worker

GROUPS = FULL, window(6), STATE
TOKENS = list(range(100, 100 + 5 * N + 3))
SPOILERS = {
    "forget": lambda prefix: prefix.forget(TOKENS, 2 * N),
    "reset": lambda prefix: prefix.reset("tiny@2"),
}


@pytest.mark.parametrize("specs", [[FULL], GROUPS])
@pytest.mark.parametrize("call", SPOILERS)
def test_a_stale_sequence_and_its_fork_are_refused(workers, specs, call):
    p, d = workers(specs)
    source = p.run(p.admit(TOKENS))
    SPOILERS[call](p.prefix)
    for request in source, p.fork(source):
        with pytest.raises(ValueError, match=rf"cannot be sent.*{call}\(\)"):
            p.send(request, "d")
        request.seq.close()
    assert p.prefix.num_free_blocks == 16
    p.send(p.run(p.admit(TOKENS)), "d")
    d.recv(target := d.admit(TOKENS), "p")
    assert (d.poll(wait=True), target.seq.num_cached) == ([target], len(TOKENS))
    d.decode(target)


@pytest.mark.parametrize("call", SPOILERS)
def test_a_stale_sequence_outside_a_batch_is_refused(workers, call):
    p, _ = workers()
    with p.prefix.open(TOKENS, stream=p.stream) as seq:
        SPOILERS[call](p.prefix)
        with pytest.raises(ValueError, match="cannot be sent"):
            p.endpoint.send(seq, "d", request_id=1)


@pytest.mark.parametrize(
    ("tokens", "start", "options", "is_refused"),
    [
        (TOKENS, 5 * N, {}, True),
        (TOKENS[:-1], 5 * N + 1, {}, True),
        ([*TOKENS, 1, 2], 5 * N, {}, True),
        ([*TOKENS, 1, 2], len(TOKENS), {}, False),
        ([*TOKENS[:-1], 1], 5 * N, {}, False),
        ([1, *TOKENS[1:]], 5 * N, {}, False),
        (TOKENS, 5 * N, {"salt": "another tenant"}, False),
        (TOKENS, 5 * N, {"extras_at": {5 * N: "image"}}, False),
    ],
)
def test_forget_covers_a_partial_block_since_a_send_does(
    workers, tokens, start, options, is_refused
):
    p, _ = workers()
    source = p.run(p.admit(TOKENS))
    p.prefix.forget(tokens, start, **options)
    if is_refused:
        with pytest.raises(ValueError, match="cannot be sent"):
            p.send(source, "d")
    else:
        p.send(source, "d")


@pytest.mark.parametrize("specs", [[FULL], GROUPS])
@pytest.mark.parametrize("call", SPOILERS)
def test_a_running_send_fails_even_if_its_sequence_is_closed(workers, specs, call):
    p, d = workers(specs)
    sent = p.send(source := p.run(p.admit(TOKENS)), "d")
    source.seq.close()
    del source
    SPOILERS[call](p.prefix)
    received = d.recv(target := d.admit(TOKENS), "p")
    assert (d.poll(wait=True), target.seq.num_cached) == ([target], 0)
    eventually(sent.done)
    for session in sent, received:
        assert (session.error.status, f"{call}()" in str(session.error)) == ("failed", True)
    p.poll()
    assert p.prefix.num_free_blocks == 16


def test_a_running_send_fails_even_if_its_sequence_has_dropped_the_bad_tokens(workers):
    p, _ = workers()
    with p.prefix.open(TOKENS, stream=p.stream) as seq:
        sent = p.endpoint.send(seq, "d", request_id=1, timeout=5)
        seq.truncate(N)
        p.prefix.forget(TOKENS, 2 * N)
        with pytest.raises(kv.TransferError, match=r"forget\(\)"):
            sent.wait(PATIENCE)
        seq.publish(N)
    assert p.prefix.lookup(TOKENS) == N


def test_a_send_fails_if_forget_comes_while_it_is_starting(workers, monkeypatch):
    p, _ = workers()
    start = p.endpoint._engine.start

    def forget_and_start(state):
        p.prefix.forget(TOKENS)
        start(state)

    monkeypatch.setattr(p.endpoint._engine, "start", forget_and_start)
    sent = p.send(p.run(p.admit(TOKENS)), "d", timeout=5)
    with pytest.raises(kv.TransferError, match=r"forget\(\)"):
        sent.wait(PATIENCE)


def test_forget_spares_sends_of_other_prompts_and_of_the_tokens_before_it(workers):
    p, d = workers()
    other = TOKENS[::-1]
    sends = [
        p.send(p.run(p.admit(TOKENS)), "d", request_id=0, num_tokens=2 * N),
        p.send(p.run(p.admit(other)), "d", request_id=1),
    ]
    p.prefix.forget(TOKENS, 2 * N)
    for request_id, tokens in enumerate([TOKENS[: 2 * N], other]):
        d.recv(target := d.admit(tokens), "p", request_id=request_id)
        assert (d.poll(wait=True), target.seq.num_cached) == ([target], len(tokens))
        sends[request_id].wait(PATIENCE)


@pytest.mark.parametrize("has_arrived", [False, True])
def test_a_receive_adds_nothing_to_a_sequence_that_is_forgotten_meanwhile(workers, has_arrived):
    p, d = workers()
    received = d.recv(target := d.admit(TOKENS), "p")
    if not has_arrived:
        d.prefix.forget(TOKENS)
    p.send(p.run(p.admit(TOKENS)), "d")
    received.wait(PATIENCE)
    if has_arrived:
        d.prefix.forget(TOKENS)
    assert (d.poll(), target.seq.num_cached, d.prefix.num_free_blocks) == ([target], 0, 16)
    d.decode(d.run(target))


def test_what_is_received_across_a_reset_is_not_published(workers):
    p, d = workers()
    d.recv(target := d.admit(TOKENS), "p")
    d.prefix.reset()
    p.send(p.run(p.admit(TOKENS)), "d")
    assert (d.poll(wait=True), target.seq.num_cached) == ([target], len(TOKENS))
    d.decode(target)
    assert d.prefix.lookup(TOKENS) == 0


def test_a_window_that_has_moved_on_names_the_least_num_tokens(workers):
    p, _ = workers([window(9), window(6)])
    source = p.run(p.admit(TOKENS), chunk=N)
    with pytest.raises(ValueError, match="must be at least 20"):
        p.send(source, "d", num_tokens=19)
    p.send(source, "d", num_tokens=20)


def test_a_received_window_is_not_sent_on_from_tokens_that_never_arrived(dev, stack):
    """A sender with small blocks fills only the end of the receiver's first block."""
    p, d = (
        stack.enter_context(Worker(dev.stream(), name, [replace(window(6), block_size=size)]))
        for name, size in (("p", N), ("d", 4 * N))
    )
    p.endpoint.connect(d.endpoint.address)
    p.send(p.run(p.admit(tokens := list(range(27)))), "d")
    d.recv(target := d.admit(tokens), "p")  # Tokens 20 to 26 arrive, in the block from 16 on.
    assert d.poll(wait=True) == [target]
    with pytest.raises(ValueError, match="must be at least 27"):
        d.send(target, "p", num_tokens=21)
    d.send(target, "p")


def test_a_full_cache_names_the_sessions_that_hold_blocks(workers):
    p, _ = workers(blocks=6)
    request = p.admit([1])
    sent = p.send(source := p.run(p.admit(TOKENS)), "d")
    source.seq.close()
    message = "^1 more block is needed, and 0 of 6 are free; transfer sessions hold blocks until"
    with pytest.raises(kv.CacheFullError, match=message):
        p.prefix.open([1], stream=p.stream)
    sent.cancel()
    with pytest.raises(kv.CacheFullError, match=message + r".* poll\(\)") as caught:
        p.run(request)
    assert caught.value.can_retry
    p.poll()
    p.run(request)
