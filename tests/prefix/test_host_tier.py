"""Blocks on their way to the host and back."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import CollectorRegistry

import kvcuda as kv
from kvcuda.offload._link import TransferQueue

from .helpers import SPEC, Engine, N, numbered, prompt, stalled


@pytest.fixture
def s(s, packs):
    return s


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


@pytest.mark.parametrize("direction", ["offload", "retrieve"])
def test_a_transfer_that_fails_loses_no_block(s, monkeypatch, direction):
    def fail(*_):
        raise MemoryError("no staging")

    with Engine(s, host=4) as engine:
        if direction == "retrieve":
            engine.serve(prompt("ab"))
            engine.empty_device()
        with monkeypatch.context() as patch:
            patch.setattr(TransferQueue, "_move", fail)
            assert engine.load(prompt("ab")) == 0
            if direction == "offload":
                engine.serve(prompt("ab"))
        s.device.synchronize()
        assert engine.prefix.num_free_blocks == 8
        if direction == "offload":
            engine.empty_device()
        assert (engine.serve(prompt("ab")), engine.hits[0]) == (2 * (direction == "retrieve"), 0)


def test_a_retrieve_that_fails_keeps_its_blocks_for_the_part_that_it_queued(dev, s, monkeypatch):
    real = TransferQueue._move

    def fail(*args):
        real(*args)
        raise MemoryError("no launch")

    with Engine(s, host=4) as engine:
        engine.serve(prompt("ab"))
        engine.empty_device()
        with stalled(dev, "retrieve"):
            monkeypatch.setattr(TransferQueue, "_move", fail)
            with engine.open(prompt("ab")) as request:
                assert (request.seq.num_cached, s.record().done()) == (0, False)
            assert engine.prefix.num_free_blocks == 5
        dev.synchronize()
        assert engine.prefix.num_free_blocks == 8
