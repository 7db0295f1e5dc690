"""An endpoint that is misused, closed, dropped or broken."""

import gc
import math
import threading
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.transfer import _engine

from ..helpers import run_script
from .helpers import (
    BUFFERS,
    MODEL,
    MOMENT,
    OK,
    PATIENCE,
    SECRET,
    eventually,
    wait_for_scatter,
)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"blocks": [24]}, ValueError, r"blocks\[0\] is 24"),
        ({"blocks": [1, 1]}, ValueError, "blocks"),
        ({"blocks": [0]}, ValueError, "null block"),
        ({"blocks": "12"}, TypeError, "blocks must be"),
        ({"peers": []}, ValueError, "peers has 0"),
        ({"peers": ["p", "p"]}, ValueError, "must differ"),
        ({"peers": "d"}, ValueError, "must differ"),
        ({"peers": 3}, TypeError, "peers must be"),
        ({"request_id": None}, TypeError, "request_id must be"),
        ({"request_id": "a\nb"}, ValueError, "printable"),
        ({"request_id": "9"}, ValueError, "has a recv open with 'p'"),
        ({"num_tokens": 33}, ValueError, "num_tokens is 33"),
        ({"num_cached": 8}, ValueError, "whole blocks"),
        ({"timeout": math.nan}, ValueError, "timeout is nan"),
        ({"timeout": "1"}, TypeError, "timeout must be"),
        ({"since": -1}, ValueError, "since is -1"),
        ({"stream": "s"}, TypeError, "stream must be"),
    ],
)
def test_bad_calls_change_nothing(rank, options, error, message):
    p, d = rank("p"), rank("d", cache_options={"null_block": 0})
    p.connect(d.get("address"))
    d.recv(9, [9], "p")
    with pytest.raises(error, match=message):
        d.endpoint.recv(**{"blocks": [1, 2], "peers": "p", "request_id": 1, **options})
    d.recv(1, [1, 2], "p")
    p.send(1, [3, 4], "d")
    assert d.finish(1) == OK
    assert d.wrong_blocks() == []


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cache": None}, TypeError, "cache must be"),
        ({"name": ""}, ValueError, "name is ''"),
        ({"model": None}, TypeError, "model must be"),
        ({"shard": kv.Shard(4, tp_size=2)}, ValueError, "holds 2 heads, but the cache has 4"),
        ({"transport": "rdma"}, ValueError, "transport must be"),
        ({"staging": "host"}, ValueError, "staging must be"),
        ({"staging_bytes": 8192 * BUFFERS - 1}, ValueError, "staging_bytes is"),
        ({"secret": SECRET}, ValueError, 'for transport="nixl"'),
        ({"transport": "nixl"}, TypeError, "needs a secret"),
        ({"transport": "nixl", "secret": "short"}, ValueError, "secret has 5 bytes"),
        ({"transport": "nixl", "secret": SECRET, "listen": "localhost"}, ValueError, "host:port"),
    ],
)
def test_bad_endpoints(host, options, error, message):
    cache = kv.PagedCache(MODEL, 1, device=host)
    with pytest.raises(error, match=message):
        kv.Endpoint(**{"cache": cache, "name": "a", "model": "m", **options})


def test_misused_sessions(pair, rank, dev, s, monkeypatch):
    p, d = pair
    p.send(1, [0], "d", layerwise=True)
    d.recv(2, [0], "p")
    p.sessions[1].publish(2, stream=s)
    for call, message in [
        (lambda: p.sessions[1].publish(1), "num_layers is 1"),
        (lambda: p.sessions[1].layer(0), "for a receive"),
        (lambda: d.sessions[2].publish(1), "for a send"),
        (lambda: d.sessions[2].layer(4), "layer is 4"),
        (lambda: d.connect("127.0.0.1:1"), 'transport="nixl"'),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises((TypeError, ValueError), match="bfloat16"):
        rank("f", replace(MODEL, dtype="float32")).send(1, [0], "d", packed=True)
    with dev.capture(s), pytest.raises(RuntimeError, match="cannot be captured"):
        d.recv(3, [1], "p", stream=s)
    monkeypatch.setattr(_engine, "MAX_SESSIONS", 1)
    with pytest.raises(RuntimeError, match="1 sessions open"):
        d.recv(3, [1], "p")


def test_closing_ends_sessions_on_both_sides(pair):
    p, d = pair
    p.send(1, [0], "d")
    d.recv(2, [1], "p")
    address = d.get("address")
    d.close()
    assert d.sessions[2].done()
    assert d.finish(2).status == "cancelled"
    assert "lost 'd'" in p.finish(1).message
    p.send(4, [0], "d", timeout=None)
    assert "lost 'd'" in p.finish(4).message
    with pytest.raises(ValueError, match="closed"):
        d.recv(3, [1], "p")
    with pytest.raises(ConnectionError, match="no endpoint is open there"):
        p.connect(address)


def test_a_dropped_endpoint_closes_once_its_sessions_end(pair, dev):
    _, d = pair
    threads = set(threading.enumerate())
    endpoint = kv.Endpoint(kv.PagedCache(MODEL, 1, device=dev), "q", model="test@1")
    (thread,) = set(threading.enumerate()) - threads
    session = endpoint.send([0], endpoint.connect(d.get("address")), request_id=1)
    del endpoint
    gc.collect()
    d.recv(1, [0], "q")
    session.wait(PATIENCE)
    eventually(lambda: not thread.is_alive() and d.get("peers") == ["p"])


def test_a_failed_device_ends_every_session(pair):
    p, d = pair
    d.recv(1, [1, 2], "p")
    p.send(2, [0], "d")

    d.endpoint._engine.tell(Mock(side_effect=RuntimeError("the device is gone")))
    assert d.finish(1).blocks == (1, 2)
    assert "the device is gone" in d.finish(1).message
    assert "lost 'd'" in p.finish(2).message


def test_a_failed_endpoint_frees_no_block_that_is_being_written(pair, unpacking):
    p, d = pair
    p.send(1, [0, 1], "d")
    p.stream.synchronize()
    with unpacking:
        d.recv(1, [2, 3], "p")
        wait_for_scatter(d, 1)
        d.endpoint._engine.tell(Mock(side_effect=RuntimeError))
        time.sleep(MOMENT)
        assert not d.sessions[1].done()
    assert d.finish(1).blocks == (2, 3)


@pytest.mark.parametrize("first", ["send", "recv"])
def test_a_send_that_cannot_be_laid_out_fails_alone(pair, monkeypatch, first):
    p, d = pair
    steps = [lambda: p.send(1, [0], "d"), lambda: d.recv(1, [1], "p")]
    with monkeypatch.context() as patch:
        patch.setattr(
            p.endpoint._resources.groups[0], "section", Mock(side_effect=RuntimeError("no luck"))
        )
        for step in steps if first == "send" else steps[::-1]:
            step()
            time.sleep(0.02)
        assert "'p' gave up: no luck" in d.finish(1).message
    p.send(2, [0], "d")
    d.recv(2, [1], "p")
    assert p.finish(2) == OK


def test_the_local_transport_imports_nothing_and_a_fork_is_told():
    script = """
        import os, sys, warnings, kvcuda as kv
        warnings.simplefilter("ignore")
        cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 4, "float32"), 2, device="cpu")
        endpoint = kv.Endpoint(cache, "a", model="m")
        session = endpoint.recv([0], "b", request_id=1)
        print([name for name in sys.modules if name.startswith(("zmq", "nixl"))], flush=True)
        if not os.fork():
            try:
                session.wait()
            except RuntimeError as error:
                sys.exit(print(error))
        os.wait()
    """
    assert run_script(script).splitlines() == [
        "[]",
        "an Endpoint cannot be used after a fork; make one in the child",
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_a_small_cache_gets_little_staging_and_it_suffices(dev, packed):
    spec = kv.CacheSpec(1, 2, 64, 16, "bfloat16")
    ours, theirs = (kv.PagedCache(spec, 2, device=dev) for _ in range(2))
    bits = np.random.default_rng(0).integers(0, 2**16, ours.keys[0].shape, np.uint16)
    ours.keys[0].view("uint16").copy_from(bits)
    with kv.Endpoint(ours, "p", model="m") as p, kv.Endpoint(theirs, "d", model="m") as d:
        assert p._resources.staging.buffer_bytes == 2 * spec.block_bytes
        p.connect(d.address)
        d.recv([0, 1], "p", request_id=1)
        p.send([0, 1], "d", request_id=1, packed=packed).wait()
    np.testing.assert_array_equal(theirs.keys[0].view("uint16").numpy(), bits)
