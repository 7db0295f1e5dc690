"""The NIXL transport: whom it lets in, and what it takes from its process."""

import os
import resource
import socket
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path

import pytest

from kvcuda.transfer import _nixl
from kvcuda.transfer._protocol import MAX_PEERS

from ..helpers import run_python, run_script
from .helpers import MODEL, OK, SECRET
from .processes import assert_works, on_host, open_files


@on_host
def test_strangers_are_refused_and_the_endpoint_keeps_serving(remote):
    d, p = remote("d"), remote("p")
    p.connect(d.get("address"))
    d.recv(1, [1], "p")
    for spec, options, message in [
        (MODEL, {"secret": SECRET + "!"}, "the secrets differ"),
        (MODEL, {"model": "test@2"}, "model is 'test@2' at 'x', but 'test@1' at 'd'"),
        (replace(MODEL, dtype="float16"), {}, "dtype is 'float16' at 'x', but 'bfloat16' at 'd'"),
    ]:
        with pytest.raises(ConnectionError, match=message):
            remote("x", spec, **options).connect(d.get("address"))
    host, port = d.get("address").split(":")
    with socket.create_connection((host, int(port))) as stray:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
    p.send(1, [0], "d")
    assert d.finish(1) == OK
    assert d.get("peers") == ["p"]


@on_host
def test_connecting_waits_for_a_listener(remote, rank):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"localhost:{reserved.getsockname()[1]}"
        p = rank("p", transport="nixl")
        with pytest.raises(TimeoutError, match="had answered in"):
            p.connect(address, timeout=0.1)
        with pytest.raises(OSError, match=r"cannot listen on localhost.*in use"):
            rank("d", transport="nixl", listen=address)
    with ThreadPoolExecutor(1) as pool:
        name = pool.submit(p.connect, address)
        remote("d", listen=address)
        assert name.result() == "d"


@on_host
@pytest.mark.parametrize("env", [{}, {"UCX_NET_DEVICES": "mlx5_0:1,eth0"}])
def test_by_default_it_listens_on_loopback_alone_and_rests(remote, env):
    p, d = remote("p", env=env), remote("d", env=env)
    p.connect(d.get("address"))
    assert_works(p, d)
    pid = d.process.pid
    ours = dict(open_files(pid))
    rows = [
        line.split()
        for table in Path(f"/proc/{pid}/net").glob("tcp*")
        for line in table.read_text().splitlines()[1:]
    ]
    hosts = [
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours
    ]
    assert len(hosts) >= 2  # ZeroMQ's and UCX's.
    assert set(hosts) <= {"0100007F", "00000000000000000000000001000000"}

    def ticks():
        return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split(")")[-1].split()[11:13]))

    before = ticks()
    time.sleep(1)
    assert ticks() - before < 0.05 * os.sysconf("SC_CLK_TCK")


def test_staging_is_pinned_where_nixl_cannot_register_the_device(dev, remote):
    env = {"UCX_MODULES": "^cuda"}
    p, d = remote("p", env=env), remote("d", env=env)
    with pytest.raises(RuntimeError, match="could not register device memory"):
        d.open(dev, "other", staging="device")
    assert d.get("staging") == "pinned"
    p.connect(d.get("address"))
    assert_works(p, d)


@on_host
def test_the_fallback_to_pinned_staging_without_a_gpu(rank, monkeypatch):
    """NIXL refuses the host device's memory as a GPU's."""
    monkeypatch.setattr(_nixl, "_memories_to_try", lambda *_: ["device", "pinned"])
    p, d = (rank(name, transport="nixl") for name in "pd")
    assert d.get("staging") == "pinned"
    p.connect(d.get("address"))
    assert_works(p, d)


def test_nixl_leaves_torch_and_logging_alone():
    script = f"""
        import logging, sys, kvcuda as kv
        sys.modules["torch"] = None
        cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 4, "float32"), 2, device="cpu")
        a, b = (kv.Endpoint(cache, n, model="m", transport="nixl", secret={SECRET!r}) for n in "ab")
        b.recv([1], "a", request_id=1)
        a.send([0], a.connect(b.address), request_id=1).wait()
        a.send([0], "b", request_id=2)
        print(logging.raiseExceptions, logging.getLogger("nixl").handlers)
    """
    assert run_script(script) == "True []"


def test_nixl_leaves_signals_and_the_environment_alone():
    script = f"""
        import os, signal, kvcuda as kv

        def handled():
            status = dict(line.split(":", 1) for line in open("/proc/self/status"))
            return int(status["SigCgt"], 16) % 2**31  # glibc uses later signals for its threads.

        signal.signal(signal.SIGHUP, lambda *_: print("reloading"))
        before = handled(), dict(os.environ)
        cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 4, "float32"), 2, device="cpu")
        with kv.Endpoint(cache, "a", model="m", transport="nixl", secret={SECRET!r}):
            signal.raise_signal(signal.SIGHUP)
            print(before == (handled(), dict(os.environ)))
    """
    assert run_script(script, env={"UCX_NET_DEVICES": "eth0"}).split() == ["reloading", "True"]


@pytest.mark.skipif(not find_library("ibverbs"), reason="needs libibverbs1")
def test_a_process_exits_cleanly_beside_the_systems_rdma_libraries():
    script = f"""
        import kvcuda as kv
        cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 4, "float32"), 2, device="cpu")
        kv.Endpoint(cache, "a", model="m", transport="nixl", secret={SECRET!r}).close()
    """
    assert run_python("-c", textwrap.dedent(script)).returncode == 0


def test_the_most_peers_can_be_dialled():
    script = f"""
        import resource, time
        from kvcuda.transfer._doorbell import Doorbell
        from kvcuda.transfer._zmq import ZmqChannel

        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        secret = {SECRET.encode()!r}
        dialler, listener = (ZmqChannel("127.0.0.1:0", secret, Doorbell()) for _ in "ab")
        for number in range({MAX_PEERS}):
            dialler.post(dialler.dial(dialler.resolve(listener.address)), b"%d" % number)
        heard, deadline = set(), time.monotonic() + 60
        while len(heard) < {MAX_PEERS} and time.monotonic() < deadline:
            heard |= {{data for _, data in listener.poll(0.1)}}
        print(len(heard))
        dialler.close()
        listener.close()
    """
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 6 * MAX_PEERS:
        pytest.skip("needs a higher limit of open files")
    assert run_script(script) == str(MAX_PEERS)
