"""Real processes on real NIXL, over loopback."""

import contextlib
import os
import random
import time
from dataclasses import replace

import pytest

from ..marks import long
from .helpers import MODEL, OK, PATIENCE, TCP, eventually, staging_for
from .processes import BLOCKS, assert_works, on_host, open_files
from .proxy import Proxy

SMALL = {"staging_bytes": staging_for(1)}  # A parcel is one block.


def on(*cases):
    return pytest.mark.parametrize(("dev", "ucx"), cases, indirect=True)


def freeze_after_a_write(q, d):
    """Its parcels then lie in their buffers, unannounced, while another sender writes."""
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
def test_a_late_write_into_a_reused_buffer_is_noticed_and_the_parcel_resent(remote):
    p, d, q = (remote(name, **SMALL) for name in "pdq")
    proxy = Proxy(d.get("address"))
    p.connect(proxy.address)
    assert_works(p, d)
    p.freeze_before_write(0, must_land=True)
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


def count_own_files(pid):
    """UCX may keep a dead peer's socket. Unlike Python's and ZeroMQ's, those lack this flag."""
    return sum(bool(flags & os.O_CLOEXEC) for _, flags in open_files(pid))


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
