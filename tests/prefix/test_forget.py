"""`PrefixCache.forget`. A prompt is served with bad KV by running it under other weights."""

import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kvcuda.prefix import _forget
from kvcuda.stores import _disk_index, _writer
from kvcuda.stores._disk import INDEX_NAME, Disk

from ..helpers import eventually
from ..stores.dict_store import DictStore
from .helpers import PATIENCE, Engine, N, block_files, prompt, stuck
from .server import FULL, STATE, Server, window

pytestmark = pytest.mark.usefixtures("warned")


def serve_badly(engine, tokens, flush=True):
    """The blocks that are not hits get KV that no check accepts."""
    if isinstance(engine, Server):
        request = engine.admit(tokens)
        request.weights = "bad"
        engine.publish(engine.run(request))
        request.seq.close()
        engine.checks.clear()
    else:
        with engine.open(tokens) as request:
            request.weights = "bad"
            request.publish()
    engine.stream.synchronize()
    if flush:
        engine.prefix.flush()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [Engine, Server])
def test_it_drops_descendants_in_every_tier_and_spares_the_rest(s, tmp_path, kind, packed):
    options = {"blocks": 12, "host": 16, "disk": tmp_path, "packed": packed}
    with kind(s, **options) as engine, kind(s, **options) as other:
        engine.serve(prompt("abx"))
        engine.serve(prompt("abc"), "another tenant")
        serve_badly(engine, prompt("abcde"))
        serve_badly(engine, prompt("abcy"))
        engine.prefix.forget(prompt("abcd"), start=2 * N + 1)
        assert len(block_files(tmp_path)) == 6
        for each in engine, other:
            assert [each.load(prompt(names)) for names in ("abcde", "abcy", "abx")] == [2, 2, 3]
            assert each.load(prompt("abc"), "another tenant") == 3
        assert engine.serve(prompt("abc")) == 2
        engine.empty_device()
        assert [engine.serve(prompt(names)) for names in ("abcde", "abcy")] == [3, 3]
        engine.prefix.flush()
        assert other.load(prompt("abcde")) == 5
        other.prefix.flush()  # Or its earlier hit could write the blocks back after `forget`.
        engine.prefix.forget(prompt("abc"), salt="another tenant")
        assert engine.load(prompt("abc"), "another tenant") == 0


@pytest.mark.parametrize(
    "specs", [[FULL, window(6), STATE], [window(6), FULL], [window(6)], [STATE, window(6)]]
)
def test_windows_and_states_go_too(s, tmp_path, specs):
    options = {"specs": specs, "blocks": 24, "host": 24, "disk": tmp_path}
    with Server(s, **options) as server:
        for names in "ab", "xy":
            server.serve(prompt(names))
        serve_badly(server, prompt("abc"))
        serve_badly(server, prompt("abcdef"))
        server.prefix.forget(prompt("abc"), 2 * N)
        assert [server.serve(prompt(names)) for names in ("xy", "abcdef", "abcdef")] == [2, 2, 6]
    with Server(s, **options) as server:
        assert server.serve(prompt("abcdef")) == 6


def test_a_process_that_never_saw_the_descendants_drops_their_windows(s, tmp_path):
    options = {"specs": [FULL, window(6), STATE], "blocks": 12, "disk": tmp_path}
    with Server(s, **options) as server:
        serve_badly(server, prompt("abcd"))
    with Server(s, **options) as server:
        server.prefix.forget(prompt("a"))
    assert block_files(tmp_path) == []


@pytest.mark.parametrize("kind", [Engine, Server])
def test_a_shared_store_is_ignored_from_there_on_and_then_mended(s, kind):
    with kind(s, shared=(store := DictStore())) as engine:
        engine.serve(prompt("a"))
        serve_badly(engine, prompt("abcd"))
    with kind(s, host=8, shared=store) as engine:
        engine.prefix.forget(prompt("abc"), N)
        assert engine.prefix.prefetch(prompt("abcd")).result(PATIENCE) == N
        assert (engine.prefix.lookup(prompt("abcd")), engine.serve(prompt("abc"))) == (N, 1)
        assert engine.load(prompt("abcd")) == 3  # The store's fourth block is a descendant.
    with kind(s, shared=store) as engine:
        assert engine.load(prompt("abc")) == 3


@pytest.mark.parametrize("kind", [Engine, Server])
def test_open_sequences_keep_their_blocks_and_only_the_others_publish(s, kind):
    with kind(s, blocks=16, host=8) as engine:
        engine.serve(prompt("ab"))
        start = engine.open if kind is Engine else lambda t: engine.run(engine.admit(t))
        through, beside = start(prompt("abc")), start(prompt("axy"))
        fork = through.fork() if kind is Engine else engine.fork(through)
        engine.prefix.forget(prompt("ab"), N)
        engine.serve(prompt("pqrst"))
        for request in through, fork, beside:
            request.publish().check() if kind is Engine else engine.publish(request)
        s.synchronize()
        assert [engine.load(prompt(names)) for names in ("abc", "axy")] == [1, 3]


@pytest.mark.parametrize("host", [0, 8])
def test_writes_that_wait_are_not_made(s, tmp_path, monkeypatch, host):
    monkeypatch.setattr(_writer, "GATHER_SECONDS", PATIENCE)
    store = DictStore()
    with Engine(s, host=host, disk=tmp_path, shared=store) as engine:
        engine.serve(prompt("a"), flush=False)
        serve_badly(engine, prompt("abc"), flush=False)
        engine.prefix.forget(prompt("ab"), N)
        assert (len(block_files(tmp_path)), engine.serve(prompt("ab"))) == (1, 1)
        assert (len(store.values), engine.prefix.stats.dropped_writes) == (2, 0)
    with Engine(s, shared=store) as other:
        assert other.load(prompt("abc")) == 2


def test_a_write_under_way_is_undone(s, tmp_path):
    with Engine(s, disk=tmp_path) as engine, ThreadPoolExecutor(1) as pool:
        with stuck(os, "pwritev") as entered:
            serve_badly(engine, prompt("ab"), flush=False)
            assert entered.wait(PATIENCE)
            forgetting = pool.submit(engine.prefix.forget, prompt("a"))
            time.sleep(0.1)
        forgetting.result()
    assert block_files(tmp_path) == []


def test_a_save_under_way_is_saved_over(s):
    with Engine(s, shared=(store := DictStore())) as engine:
        with stuck(store, "save") as entered:
            serve_badly(engine, prompt("ab"), flush=False)
            assert entered.wait(PATIENCE)
            engine.prefix.forget(prompt("ab"))
        engine.prefix.flush()
        assert engine.serve(prompt("ab")) == 0
    with Engine(s, shared=store) as other:
        assert other.load(prompt("ab")) == 2


def test_nothing_is_read_from_the_disk_while_it_is_being_cleared(s, tmp_path):
    with Engine(s, disk=tmp_path) as engine, ThreadPoolExecutor(1) as pool:
        serve_badly(engine, prompt("ab"))
        with stuck(Disk, "forget") as entered:
            forgetting = pool.submit(engine.prefix.forget, prompt("a"))
            assert entered.wait(PATIENCE)
            assert (engine.lookup(prompt("ab")), engine.load(prompt("ab"))) == (0, 0)
        forgetting.result()


@pytest.mark.parametrize("read", ["open", "prefetch", "poll"])
def test_a_read_under_way_does_not_bring_them_back(s, read):
    kind = Server if read == "poll" else Engine
    with kind(s, shared=(store := DictStore())) as engine:
        serve_badly(engine, tokens := prompt("ab"))
    with kind(s, host=4, shared=store) as engine, ThreadPoolExecutor(1) as pool:
        with stuck(store, "load") as entered:
            if read == "poll":
                request = engine.open(tokens)
                eventually(lambda: engine.poll() or entered.is_set())
            elif read == "open":
                future = pool.submit(lambda: engine.open(tokens).publish().seq.close())
            else:
                future = engine.prefix.prefetch(tokens)
            assert entered.wait(PATIENCE)
            engine.prefix.forget(tokens)
        if read == "poll":
            assert (engine.poll(wait=True), request.seq.num_cached) == ([request], 0)
        else:
            future.result(PATIENCE)
        s.synchronize()
        assert engine.load(tokens) == 0


def test_a_disk_that_cannot_be_changed_is_an_error_and_is_ignored(s, tmp_path, monkeypatch):
    monkeypatch.setattr(_disk_index, "WRITE_WAIT_SECONDS", 0.01)
    with Engine(s, disk=tmp_path) as engine:
        serve_badly(engine, prompt("ab"))
        with closing(sqlite3.connect(tmp_path / INDEX_NAME, isolation_level=None)) as db:
            db.execute("BEGIN IMMEDIATE")
            with pytest.raises(OSError, match=r"cannot drop blocks.*locked"):
                engine.prefix.forget(prompt("ab"))
        assert engine.load(prompt("ab")) == 0
        engine.prefix.forget(prompt("ab"))
    assert block_files(tmp_path) == []


def test_bad_arguments_and_the_limit_change_nothing(s, monkeypatch):
    monkeypatch.setattr(_forget, "MAX_FORGOTTEN", 1)
    with Engine(s, shared=DictStore()) as engine:
        engine.serve(tokens := prompt("ab"))
        for start, error in (-1, ValueError), (len(tokens) + 1, ValueError), ("salt", TypeError):
            with pytest.raises(error, match="start"):
                engine.prefix.forget(tokens, start)
        engine.prefix.forget(tokens, len(tokens))
        engine.prefix.forget(prompt("never seen"))
        with pytest.raises(RuntimeError, match="have been forgotten"):
            engine.prefix.forget(tokens)
        assert engine.load(tokens) == 2
    with pytest.raises(ValueError, match="closed"):
        engine.prefix.forget(tokens)
