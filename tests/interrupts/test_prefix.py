import gc
import os
import shutil
import threading
from contextlib import suppress
from functools import partial

import pytest

import kvcuda as kv

from ..prefix.helpers import PATIENCE, Engine, N, prompt, stuck
from ..prefix.server import FULL, STATE, Server, window
from ..stores.dict_store import DictStore
from .sweep import World, eventually, sweep

HOT, WARM, NEW = prompt("aN"), prompt("bA"), prompt("cBO")


class Cached(World):
    """The device has HOT, and only slower tiers have WARM. `new` is computed but not published."""

    def __init__(self, s, folder, tiers):
        shutil.rmtree(folder, ignore_errors=True)
        self.options = {
            "host": 0 if tiers in ("disk", "shared") else 8,
            "packed": "packed" in tiers,
            "disk": folder if "disk" in tiers else None,
            "shared": DictStore() if "shared" in tiers else None,
        }
        self.engine = engine = Engine(s, 12, **self.options)
        self.prefix = engine.prefix
        engine.serve(WARM)
        engine.empty_device()
        engine.serve(HOT)
        self.new = engine.open(NEW).compute()
        self.requests = [self.new]

    def state(self):
        if self.prefix._tiers.closed:
            return None
        self.engine.settle()
        seq = self.new.seq
        size = None if seq._scope.ended else (seq.num_tokens, len(seq.blocks))
        return [self.prefix.lookup(tokens) for tokens in (HOT, WARM, NEW)], size

    def probe(self):
        with suppress(ValueError):  # It is closed.
            self.prefix.lookup(HOT)

    def use(self):
        if self.prefix._tiers.closed:
            return
        engine = self.engine
        for request in self.requests:
            if not request.seq._scope.ended:
                request.check()
            request.seq.close()
        eventually(self.has_every_block)
        engine.empty_device()
        for tokens in HOT, WARM, NEW:
            engine.load(tokens)

    def has_every_block(self):
        self.engine.settle()
        return self.prefix.num_free_blocks == 12 or gc.collect() < 0

    def close(self):
        self.new.seq.close()
        self.prefix.close()
        assert self.engine.host_bytes == 0
        if self.options["disk"] or self.options["shared"]:
            with Engine(self.engine.stream, **self.options) as fresh:
                for tokens in HOT, WARM, NEW:
                    fresh.load(tokens)


def open_warm(w):
    return lambda: w.prefix.open(WARM, stream=w.engine.stream).close()


def publish(w):
    return partial(w.new.seq.publish, len(NEW))


def extend_a_fork(w):
    w.requests.append(w.new.fork())
    return partial(w.new.seq.extend, [1] * N)


def fork(w):
    return lambda: w.new.seq.fork().close()


def truncate(w):
    w.new.num_computed = 1
    return partial(w.new.seq.truncate, 1)


def close_a_sequence(w):
    w.new.publish()
    return w.new.seq.close


def look(w):
    return lambda: (w.prefix.lookup(WARM), w.prefix.prefetch(WARM), w.prefix.stats)


def forget(w):
    return partial(w.prefix.forget, HOT, N)


def reset(w):
    return w.prefix.reset


def flush_and_close(w):
    w.new.publish()
    return lambda: (w.prefix.flush(), w.prefix.close())


def make(w):
    cache = kv.PagedCache(w.engine.cache.spec, 2, device=w.engine.stream.device)
    return lambda: kv.PrefixCache(cache, model="other", host_bytes=1 << 12).close()


@pytest.mark.parametrize(
    ("scenario", "tiers", "may_break"),
    [
        (open_warm, "packed", True),
        (open_warm, "disk", True),
        (open_warm, "shared", True),
        (publish, "packed disk", True),
        (publish, "shared", True),
        (extend_a_fork, "host", True),
        (reset, "packed", True),
        (fork, "host", False),
        (truncate, "host", False),
        (close_a_sequence, "host", False),
        (look, "disk", False),
        (forget, "host disk", False),
        (flush_and_close, "packed disk", False),
        (make, "host", False),
    ],
)
def test_every_line_without_a_batch(s, most, tmp_path, scenario, tiers, may_break):
    if "disk" in tiers:  # Such a world takes long to make.
        most //= 2
    outcomes = sweep(partial(Cached, s, tmp_path / "disk", tiers), scenario, most)
    assert may_break or not outcomes["broken"]


def test_a_signal_handler_that_closes_the_cache_in_mid_call_is_refused(s, monkeypatch):
    with Engine(s) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(engine.prefix._tiers, "collect_released", engine.prefix.close)
            with pytest.raises(RuntimeError, match="from within one of its own calls"):
                engine.lookup(HOT)
        assert engine.serve(HOT) == 0


def test_the_callback_of_a_prefetch_may_close_the_cache(s, tmp_path):
    with Engine(s, disk=tmp_path) as engine:
        engine.serve(WARM)
    engine, closed = Engine(s, host=4, disk=tmp_path), threading.Event()
    with stuck(os, "preadv"):
        future = engine.prefix.prefetch(WARM)
        future.add_done_callback(lambda _: (engine.prefix.close(), closed.set()))
    assert closed.wait(PATIENCE)


class Batched(World):
    """Three groups in a pool. Only slower tiers have WARM, and `new` has run but not published."""

    def __init__(self, s, stored):
        specs, self.store = (FULL, window(N + 1), STATE), DictStore() if stored else None
        self.make = partial(Server, s, specs, pool=1 << 15, packed=True, shared=self.store)
        self.server = server = self.make(host=0 if stored else 16)
        self.prefix, self.batch = server.prefix, server.batch
        self.num_blocks = self.prefix.num_free_blocks
        server.serve(WARM)
        server.empty_device()
        self.new = server.admit(NEW)
        server.step([self.new], [0], [NEW[:-1]])
        self.opened, self.returned = [], []

    def state(self):
        self.prefix.flush()
        return [self.prefix.lookup(tokens) for tokens in (WARM, NEW)]

    def probe(self):
        self.batch.fit([], [], [])

    def use(self):
        returned = self.returned + self.batch.poll(wait=True)
        assert [seq for seq in returned if seq in self.opened] == self.opened
        for seq in *returned, self.new.seq:
            seq.close()
        eventually(lambda: self.prefix.num_free_blocks == self.num_blocks or gc.collect() < 0)
        for tokens in WARM, NEW:
            self.server.load(tokens)
        self.server.check()
        assert len([self.batch.open([1]) for _ in range(self.batch.max_rows)]) == 8

    def close(self):
        self.new.seq.close()
        self.prefix.close()
        if self.store:
            with self.make() as fresh:
                for tokens in WARM, NEW:
                    fresh.load(tokens)


def batch_open(w):
    return lambda: w.opened.append(w.batch.open(WARM))


def poll(w):
    batch_open(w)()
    return lambda: w.returned.extend(w.batch.poll(wait=True))


def commit(w):
    return partial(w.batch.commit, [w.new.seq], [3 * N], [1])


def batch_publish(w):
    return partial(w.new.seq.publish, 3 * N)


def fork_and_close(w):
    return lambda: (w.new.seq.fork().close(), w.batch.poll(), kv.Batch(w.prefix, 1, 1))


@pytest.mark.parametrize(
    ("scenario", "stored"),
    [(batch_open, 1), (poll, 0), (poll, 1), (commit, 1), (batch_publish, 0), (fork_and_close, 0)],
)
def test_every_line_in_a_batch(s, most, scenario, stored):
    sweep(partial(Batched, s, stored), scenario, most)


def test_a_poll_that_only_waits_never_breaks(s, most):
    class Stuck(Batched):
        may_break = False

        def state(self):
            return None

        def use(self):
            self.go.set()
            super().use()

    def poll_while_loading(w):
        w.go, entered = threading.Event(), threading.Event()
        w.store.faults["load"] = lambda: (entered.set(), w.go.wait(10))
        batch_open(w)()
        eventually(lambda: not w.batch.poll() and entered.is_set())
        return w.batch.poll

    assert sweep(partial(Stuck, s, True), poll_while_loading, most)["usable"]
