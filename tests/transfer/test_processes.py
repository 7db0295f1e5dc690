"""Real processes on real NIXL, over loopback."""

import contextlib
import os
import random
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
from ..marks import long
from .helpers import MODEL, OK, PATIENCE, SECRET, TCP, eventually, staging_for
from .proxy import Proxy

BLOCKS = [9, 3, 12, 0, 7, 20, 5, 16]
SMALL = {"staging_bytes": staging_for(1)}  # A parcel is one block.

# A process takes seconds to open a GPU, so that is left out where it would add nothing.
on_host = pytest.mark.parametrize("dev", ["host"], indirect=True)


def on(*cases):
    return pytest.mark.parametrize(("dev", "ucx"), cases, indirect=True)


def assert_works(sender, receiver, request=99):
    sender.send(request, range(8), receiver.get("name"))
    receiver.recv(request, BLOCKS, sender.get("name"))
    assert receiver.finish(request) == sender.finish(request) == OK
    assert receiver.wrong_blocks() == []


def freeze_after_a_write(q, d):
    """Its parcels then lie in their slots, unannounced, while another sender writes."""
    q.connect(d.get("address"))
    q.freeze_after_write()
    q.send(2, [0], "d")
    d.recv(2, [1], "q")
    eventually(q.is_frozen)


def freeze_after_three_and_a_half_blocks(p, d, **options):
    p.connect(d.get("address"))
    assert_works(p, d, 98)  # The first write is slow, since it connects.
    p.freeze_before_write(3, 0.5)
    p.send(1, range(8), "d")
    d.recv(1, BLOCKS, "p", **options)
    eventually(p.is_frozen)


def test_two_processes_exchange_kv_both_ways(dev, remote, ucx):
    p, d = (remote(name, env=ucx) for name in "pd")
    assert p.get("staging") == ("pinned" if dev.ordinal is None else "device")
    assert d.connect(p.get("address")) == "p"
    p.send(1, [3, 1, 4, 0, 5, 9, 2, 6, 8, 7], "d")
    d.recv(1, range(10, 20), "p")
    p.recv(2, [20, 23], "d")
    d.send(2, [1, 0], "p")
    assert [each.finish(request) for each in (p, d) for request in (1, 2)] == [OK] * 4
    assert p.wrong_blocks() == d.wrong_blocks() == []
    assert p.get("staging_in_use") == d.get("staging_in_use") == 0
    assert p.exit_status() == d.exit_status() == 0


@pytest.mark.parametrize(
    ("dev", "ucx", "fate"),
    [
        ("host", "any", "goes silent"),
        long("host", "tcp", "goes silent"),
        ("host", "tcp", "dies"),
        ("gpu", "any", "dies"),
    ],
    indirect=["dev", "ucx"],
)
def test_a_sender_stops_after_three_and_a_half_blocks(remote, ucx, fate):
    p, d = (remote(name, env=ucx, **SMALL) for name in "pd")
    timeout, start = PATIENCE if fate == "dies" else 2, time.monotonic()
    freeze_after_three_and_a_half_blocks(p, d, timeout=timeout)
    if fate == "dies":
        p.kill()
    status, message, blocks = d.finish(1)
    assert time.monotonic() - start < PATIENCE / 2
    assert (status, blocks) == ("failed" if fate == "dies" else "timed out", tuple(BLOCKS[3:]))
    assert "'p'" in message
    d.imagine(1, BLOCKS, range(3 * MODEL.block_size))
    assert d.wrong_blocks() == []

    restarted = remote("p", env=ucx, **SMALL)
    restarted.connect(d.get("address"))
    assert_works(restarted, d)
    p.kill()
    d.settle()
    assert d.get("peers") == ["p"]


@on_host
def test_it_finishes_while_nobody_polls_and_the_deadline_passes(remote):
    p, d = remote("p"), remote("d")
    p.connect(d.get("address"))
    assert_works(p, d)
    p.send(1, range(8), "d")
    d.recv(1, BLOCKS, "p", timeout=2)
    time.sleep(2.1)
    assert d.session(1, "done")
    assert d.finish(1) == p.finish(1) == OK
    assert d.wrong_blocks() == []


@on(("host", "any"), long("host", "tcp"), ("gpu", "any"))
def test_a_resumed_sender_reaches_neither_the_blocks_nor_another_transfer(remote, ucx):
    p, d, q = (remote(name, env=ucx, **SMALL) for name in "pdq")
    freeze_after_three_and_a_half_blocks(p, d)
    d.session(1, "cancel")
    d.fill(BLOCKS, 0x77)
    time.sleep(1)  # Time alone frees nothing.
    assert d.get("staging_in_use")

    freeze_after_a_write(q, d)
    p.resume()
    assert "'d' gave up: cancelled" in p.finish(1).message
    p.settle()
    q.resume()
    assert d.finish(2) == OK
    d.settle()
    assert d.wrong_blocks() == []
    assert_works(p, d)


@on_host
def test_a_late_write_into_a_reused_slot_is_noticed_and_the_parcel_resent(remote):
    p, d, q = (remote(name, **SMALL) for name in "pdq")
    proxy = Proxy(d.get("address"))
    p.connect(proxy.address)
    assert_works(p, d)
    p.freeze_before_write(0)
    p.send(1, [0], "d")
    d.recv(1, [0], "p")
    eventually(p.is_frozen)
    proxy.reset()
    assert "lost 'p'" in d.finish(1).message
    d.settle()

    freeze_after_a_write(q, d)
    p.resume()
    assert p.finish(1).status == "failed"
    p.settle()
    q.resume()
    assert d.finish(2) == OK
    assert d.wrong_blocks() == []
    assert d.records(2)[0].link_bytes == 2 * MODEL.block_bytes


@on(("host", "any"), ("gpu", "any"))
def test_a_closed_receiver_outlives_a_resumed_sender(remote, ucx):
    nbytes = 64 << 20  # So much is unmapped when it is freed, and its addresses are reused.
    p, d = remote("p", env=ucx, **SMALL), remote("d", env=ucx, staging_bytes=nbytes)
    freeze_after_three_and_a_half_blocks(p, d)
    d.close()
    assert d.finish(1).status == "cancelled"
    d.take_fresh_memory(nbytes)
    p.resume()
    assert p.finish(1).status == "failed"
    p.settle()
    assert d.fresh_memory_is_intact()
    assert p.exit_status() == d.exit_status() == 0


def test_an_orderly_close_keeps_no_staging(rank, caplog):
    for _ in range(3):
        p, d = (rank(name, transport="nixl") for name in "pd")
        p.connect(d.get("address"))
        d.recv(1, BLOCKS, "p")
        p.close()
        d.close()
    assert "may still write" not in caplog.text


@on(long("host", "any"), ("host", "tcp"))
def test_a_paused_receiver_holds_back_success_and_nobody_else(remote, ucx):
    p, d, other = (remote(name, env=ucx, **SMALL) for name in ("p", "d", "other"))
    for each in d, other:
        p.connect(each.get("address"))
    for request in 1, 2:
        d.recv(request, range(8 * request, 8 * request + 8), "p")
    assert_works(p, other, 3)
    d.freeze()
    p.send(1, range(8, 16), "d")
    p.send(2, range(16, 24), "d", timeout=0.3)
    assert p.finish(2).status == "timed out"
    assert_works(p, other, 4)
    assert not p.session(1, "done")
    d.resume()
    assert p.finish(1) == d.finish(1) == OK
    assert "'p' gave up" in d.finish(2).message
    assert d.wrong_blocks() == []
    d.recv(5, [0], "p")
    d.session(5, "cancel", "no room")
    p.send(5, [0], "d")
    assert "'d' gave up: no room" in p.finish(5).message
    for each in p, d:
        each.settle()


@pytest.mark.parametrize(
    ("dev", "ucx", "dialler"),
    [long("host", "any", "p"), ("host", "tcp", "d"), ("gpu", "any", "p")],
    indirect=["dev", "ucx"],
)
def test_a_receiver_dies_during_a_write_and_comes_back(remote, ucx, dialler):
    p, d = (remote(name, env=ucx, **SMALL) for name in "pd")
    address = d.get("address")
    (p if dialler == "p" else d).connect((d if dialler == "p" else p).get("address"))
    p.freeze_before_write(3)
    p.send(1, range(8), "d")
    d.recv(1, BLOCKS, "p")
    eventually(p.is_frozen)
    d.kill()
    p.resume()
    assert p.finish(1).status == "failed"
    eventually(lambda: not p.get("peers"))
    d = remote("d", env=ucx, listen=address, **SMALL)
    assert p.connect(address) == "d"
    assert_works(p, d)
    p.settle()


@on_host
def test_a_receiver_may_exit_as_soon_as_it_has_the_kv(remote):
    p = remote("p")
    for request, diallers in enumerate(["p", "d", "pd"]):
        d = remote(f"d{request}")
        for dialler in diallers:
            (p if dialler == "p" else d).connect((d if dialler == "p" else p).get("address"))
        p.freeze_after_announcing()
        p.send(request, [0], f"d{request}")
        d.recv(request, [1], "p")
        assert d.finish(request) == OK
        d.close()
        eventually(p.is_frozen)
        p.resume()  # To find the verdict and the closed connection at once.
        assert p.finish(request) == OK


def test_resharding_between_processes(remote):
    senders = [remote(f"p{i}", layers=layers) for i, layers in enumerate([range(1), range(1, 4)])]
    wide = replace(MODEL, block_size=32)
    receivers = [
        remote(f"d{i}", wide, tp=(i, 2), layout="HPND", staging=staging)
        for i, staging in enumerate(["auto", "pinned"])
    ]
    for each in receivers:
        each.recv(1, BLOCKS[:4], [each.connect(sender.get("address")) for sender in senders])
    for each, packed in zip(senders, (False, True), strict=True):
        each.send(1, BLOCKS, ["d0", "d1"], packed=packed)
    for each in senders + receivers:
        assert each.finish(1) == OK
        assert each.wrong_blocks() == []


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


def open_files(pid):
    """The target and flags of each descriptor."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            flags = Path(f"/proc/{pid}/fdinfo/{path.name}").read_text().split()[3]
            yield os.readlink(path), int(flags, 8)


def count_own_files(pid):
    """UCX may keep a dead peer's socket. Unlike Python's and ZeroMQ's, those lack this flag."""
    return sum(bool(flags & os.O_CLOEXEC) for _, flags in open_files(pid))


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
        from kvcuda.transfer._bell import Bell
        from kvcuda.transfer._zmq import ZmqChannel

        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        dialler, listener = (ZmqChannel("127.0.0.1:0", {SECRET.encode()!r}, Bell()) for _ in "ab")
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


@on_host
@pytest.mark.parametrize("sessions", [40, long(200)])
def test_sessions_with_peers_killed_at_random(remote, sessions):
    """A survivor sends and receives, with peers that die at any point of their transfers."""
    rng, names = random.Random(6), ["a", "b"]

    def start(name):
        env = TCP if name == "a" else {}
        return remote(name, env=env, num_blocks=64, staging_bytes=staging_for(0.5))

    survivor, peers, outcomes = start("survivor"), {}, []
    files = count_own_files(survivor.process.pid)
    for first in range(0, sessions, 20):
        for name in set(names) - set(peers):
            peers[name] = start(name)
            ends = rng.sample([survivor, peers[name]], 2)
            ends[0].connect(ends[1].get("address"))
            # UCX connects at the first write, and can abort if a peer dies in just that moment.
            for sender, receiver in ends, ends[::-1]:
                sender.send(sessions, [0], receiver.get("name"))
                receiver.recv(sessions, [1], sender.get("name"))
                assert receiver.finish(sessions) == sender.finish(sessions) == OK
        victim, free, plans = rng.choice(names), rng.sample(range(64), 64), []
        peers[victim].die_at_message(rng.randrange(8))
        survivor.fill(free, 0xA5)
        for request in range(first, first + 20):
            name, outgoing = rng.choice(names), rng.random() < 0.5
            blocks = [free.pop() for _ in range(rng.randint(1, 3))]
            plans.append((request, name, outgoing, blocks))
            getattr(survivor, "send" if outgoing else "recv")(request, blocks, name)
        for request, name, outgoing, blocks in plans:
            with contextlib.suppress(*[EOFError, OSError] * (name == victim)):
                getattr(peers[name], "recv" if outgoing else "send")(request, blocks, "survivor")
        unsure = set()
        for request, name, outgoing, blocks in plans:
            outcomes.append(outcome := survivor.finish(request))
            if name != victim:
                assert outcome == peers[name].finish(request) == OK
            elif outcome != OK:
                assert outcome.status == "failed"
                good = len(blocks) - len(outcome.blocks)
                assert list(outcome.blocks) == ([] if outgoing else blocks[good:])
                survivor.imagine(request, blocks, range(good * MODEL.block_size))
                unsure |= set(outcome.blocks)
        peers.pop(victim).kill()
        assert set(survivor.wrong_blocks()) <= unsure
        assert all(each.wrong_blocks() == [] for each in peers.values())
        eventually(lambda: survivor.get("peers") == list(peers))
    assert len(outcomes) - outcomes.count(OK) >= sessions // 10
    for each in peers.values():
        each.kill()
    survivor.settle()
    eventually(lambda: survivor.leftovers() == 0)
    eventually(lambda: count_own_files(survivor.process.pid) <= files)
    assert survivor.exit_status() == 0
