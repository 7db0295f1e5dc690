"""A PrefixCache as a whole: reset, close, threads, graphs and bad arguments."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.offload._link import TransferQueue
from kvcuda.testing import hold

from .helpers import PATIENCE, SPEC, Engine, N, prompt


@pytest.fixture
def s(s, packs):
    return s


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


def test_a_driver_error_half_way_through_a_change_breaks_the_cache(s, monkeypatch):
    def fail(*_):
        raise RuntimeError("no launch")

    with Engine(s, host=4) as engine:
        monkeypatch.setattr(TransferQueue, "_move", fail)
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
