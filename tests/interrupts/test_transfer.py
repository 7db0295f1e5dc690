"""An endpoint never breaks. A session whose call raises has not started, or has been cancelled."""

import gc
from contextlib import closing, suppress
from functools import partial

import pytest

import kvcuda as kv

from ..prefix.helpers import PATIENCE, Engine, prompt
from ..prefix.server import FULL, STATE, Server
from .sweep import World, eventually, sweep

TOKENS = prompt("ab")


class Pair(World):
    may_break = False

    def __init__(self, s):
        self.s, self.engines = s, [Engine(s), Engine(s)]
        self.a, self.b = self.ends = [
            kv.Endpoint(engine.cache, name, model="tiny")
            for engine, name in zip(self.engines, "ab", strict=True)
        ]
        self.a.connect(self.b.address)
        self.source, self.target = (
            self.engines[0].open(TOKENS).compute(),
            self.engines[1].open(TOKENS),
        )
        self.sessions = []

    def send(self, request_id=0, **options):
        self.sessions.append(self.a.send(self.source.seq, "b", request_id=request_id, **options))
        return self.sessions[-1]

    def recv(self, request_id=0):
        self.sessions.append(self.b.recv(self.target.seq, "a", request_id=request_id))
        return self.sessions[-1]

    def use(self):
        for session in self.sessions:
            session.cancel()
        assert not any(end._engine._sessions or end._engine._open_keys for end in self.ends)
        for session in self.send(1), self.recv(1):
            session.wait(PATIENCE)
        self.target.num_computed = len(TOKENS)
        self.target.check()
        for engine, request in zip(self.engines, (self.source, self.target), strict=True):
            request.seq.close()
            engine.settle()
            eventually(lambda e=engine: e.prefix.num_free_blocks == 8 or gc.collect() < 0)
            assert not engine.prefix._tiers.sessions

    def close(self):
        for each in *self.ends, *(engine.prefix for engine in self.engines):
            each.close()


def send(w):
    w.recv()
    return w.send


def recv(w):
    w.send()
    return w.recv


def publish(w):
    sending, receiving = w.send(layerwise=True), w.recv()

    def call():
        try:
            sending.publish(2)
        finally:
            sending.publish(2)
            receiving.wait(PATIENCE)

    return call


def wait_and_cancel(w):
    session = w.recv()

    def call():
        with suppress(TimeoutError):
            session.wait(0.001)
        session.cancel()
        return session.error, session.records

    return call


def make_connect_and_close(w):
    def call():
        with kv.Endpoint(w.engines[0].cache, "c", model="tiny") as third:
            third.connect(w.b.address)

    return call


@pytest.mark.parametrize("scenario", [send, recv, publish, wait_and_cancel, make_connect_and_close])
def test_every_line(s, most, scenario):
    assert sweep(partial(Pair, s), scenario, most)["usable"]


@pytest.mark.parametrize("call", ["close", "connect", "wait", "cancel"])
def test_a_signal_handler_that_waits_for_the_endpoint_in_mid_call_is_refused(s, call):
    with closing(Pair(s)) as pair:
        handler = getattr(pair.a if call in ("close", "connect") else pair.send(), call)
        args = [pair.b.address] * (call == "connect")
        with pair.a._engine._lock, pytest.raises(RuntimeError, match="within one of its own calls"):
            handler(*args)
        pair.use()


class Batches(World):
    """`source` has run on one server, and `target` has the same prompt on the other."""

    def __init__(self, s):
        self.servers = [Server(s, (FULL, STATE)) for _ in range(2)]
        self.a, self.b = self.ends = [
            kv.Endpoint(server.caches, name, model="tiny")
            for server, name in zip(self.servers, "ab", strict=True)
        ]
        self.a.connect(self.b.address)
        self.source, self.target = (server.admit(TOKENS) for server in self.servers)
        self.servers[0].step([self.source], [0], [TOKENS[:-1]])
        self.options = {"request_id": 0, "num_tokens": len(TOKENS) - 1}
        self.sessions = [self.a.send(self.source.seq, "b", **self.options)]

    def probe(self):
        self.servers[1].batch.fit([], [], [])

    def use(self):
        server, target = self.servers[1], self.target
        for session in self.sessions:
            session.cancel()
        server.batch.poll(wait=True)
        target.start, target.fed = target.seq.num_cached, TOKENS[: target.seq.num_cached]
        server.step([target], [target.start], [TOKENS[target.start :]])
        server.check()
        target.seq.close()
        eventually(lambda: server.prefix.num_free_blocks == 8 or gc.collect() < 0)

    def close(self):
        for each in *self.ends, *(server.prefix for server in self.servers):
            each.close()


def recv_and_poll(w):
    def call():
        w.sessions.append(w.b.recv(w.target.seq, "a", **w.options))
        w.sessions[-1].wait(PATIENCE)
        w.servers[1].batch.poll()

    return call


def test_every_line_of_a_recv_into_a_batch(s, most):
    assert sweep(partial(Batches, s), recv_and_poll, most)["usable"]
