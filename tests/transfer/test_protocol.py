"""A mock peer that breaks the protocol, or goes silent at a chosen point."""

import json
from types import SimpleNamespace

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from kvcuda.transfer import _connections, _protocol, _sending
from kvcuda.transfer._local import LocalChannel
from kvcuda.transfer._protocol import (
    MAX_MESSAGE_BYTES,
    Ask,
    Grant,
    Hello,
    ProtocolError,
    Refusal,
    Stop,
    Verdict,
    Want,
    Written,
    decode,
    encode,
)
from kvcuda.transfer._transport import Closed
from kvcuda.transfer._zmq import ZmqChannel

from .helpers import MODEL, OK, SECRET, eventually

BLOCK = MODEL.block_bytes
WANT = Want(0, "1", 0, 4, 0, 4, 0, 32, False, "")


class Mock:
    def __init__(self, target, name="mock", channel=None, **changes):
        self.channel, self.heard = channel or LocalChannel(), []
        self.route = self.channel.dial(self.channel.resolve(target.get("address")))
        self.hello = target.endpoint._home.hello._replace(name=name, instance=name, **changes)

    def say(self, *messages):
        for each in messages:
            self.channel.post(self.route, each if isinstance(each, bytes) else encode(each))

    def hear(self, kind):
        def found():
            for _, data in self.channel.poll(0.01):
                self.heard.append(data if isinstance(data, Closed) else decode(data))
            return [each for each in self.heard if isinstance(each, kind)]

        eventually(found)
        self.heard.remove(first := found()[0])
        return first

    def greet(self):
        self.say(self.hello)
        self.hear(Hello)
        return self


@pytest.fixture
def mock(stack):
    def make(*args, **options):
        made = Mock(*args, **options)
        stack.callback(made.channel.close)
        return made

    return make


def assert_serves(p, d):
    p.send(9, [0, 1], "d")
    d.recv(9, [20, 21], "p")
    assert p.finish(9) == d.finish(9) == OK
    assert d.wrong_blocks() == []


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\x80\x04junk", "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b" " * (MAX_MESSAGE_BYTES + 1), "262,145 bytes, over 262,144"),
        (b'[1, "Launch"]', "no known kind"),
        (b'[2, "Ask", 0, 1]', "protocol version 2"),
        (b'[1, "Ask", 0]', "1 fields, but must have 2"),
        (Ask(0, True), "Ask.parcels is not of type int"),
        (Ask(0, -1), "Ask.parcels is not from 0"),
        (Stop(0, "\x1b[2J", False), "Stop.reason is not up to 2,000 printable"),
        (Ask(0, 9), "more than the request has"),
        (Written(0, 0, 5, 0, 1, BLOCK, False), "out of range"),
        (Written(0, 1, 4, 0, 1, BLOCK, False), "out of order"),
        (Written(0, 0, 4, 0, 3, 3 * BLOCK, False), "out of range"),
        (Written(0, 0, 4, 1, 2, BLOCK, False), "out of order"),
        (Written(0, 0, 4, 0, 0, 0, False), "out of range"),
        (Written(0, 0, 4, 0, 1, BLOCK - 1, False), "a parcel is malformed"),
        (Written(0, 0, 4, 0, 1, 16, True), "a parcel is malformed"),
        (Written(0, 0, 4, 0, 1, 2**40, False), "more than a slot"),
        (WANT._replace(end_layer=2**62), "but this endpoint holds"),
        (WANT._replace(first_head=3, end_head=5), "but this endpoint holds"),
        (WANT._replace(first_token=5), "token 5 does not start a block"),
        (WANT._replace(first_token=48), "token 48 does not start a block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_by_name(pair, mock, message, cause):
    p, d = pair
    peer = mock(d).greet()
    d.recv(1, [1, 2], "mock")
    peer.say(Ask(peer.hear(Want).serial, 1))
    peer.hear(Grant)
    peer.say(message)
    assert cause in peer.hear(Refusal).reason
    assert cause in d.finish(1).message
    assert d.finish(1).blocks == (1, 2)
    assert_serves(p, d)
    assert d.get("staging_in_use")  # It may yet write.
    peer.say(Stop(0, "refused", True))
    d.settle()


def test_a_parcel_needs_a_grant_and_comes_once(pair, mock):
    _, d = pair
    first = Written(0, 0, 4, 0, 1, BLOCK, False)
    for grants, cause in (1, "no slot granted"), (2, "out of order"):
        peer = mock(d, f"mock{grants}").greet()
        d.recv(1, [1, 2], f"mock{grants}")
        peer.say(Ask(peer.hear(Want).serial, grants))
        for _ in range(grants):
            peer.hear(Grant)
        peer.say(first, first)
        assert cause in d.finish(1).message
        assert d.finish(1).blocks == (2,)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([Grant(0, 32)], "there are only 32"),
        ([Grant(0, 0), Grant(0, 1)], "not asked for"),
        ([Verdict(0, "1", "")], "reported success before all was sent"),
        ([WANT], "wanted twice"),
    ],
)
def test_a_bad_receiver_fails_the_send(pair, mock, messages, cause):
    p, d = pair
    peer = mock(p).greet()
    p.send(1, [1, 2], "mock")
    peer.say(WANT)
    assert peer.hear(Ask).parcels == 1
    peer.say(*messages)
    assert cause in p.finish(1).message
    p.settle()
    assert_serves(p, d)


def test_a_parcel_announced_after_giving_up_is_not_unpacked(pair, mock):
    _, d = pair
    peer = mock(d).greet()
    d.recv(1, [1, 2], "mock")
    peer.say(Ask(peer.hear(Want).serial, 1))
    peer.hear(Grant)
    d.sessions[1].cancel()
    d.fill([1, 2], 0x77)
    peer.say(Written(0, 0, 4, 0, 2, 2 * BLOCK, False), Stop(0, "too late", True))
    d.settle()
    assert d.wrong_blocks() == []


def hold_slots(d, peer, request, count):
    d.recv(request, range(16), peer.hello.name)
    peer.say(Ask(peer.hear(Want).serial, 16))
    return {peer.hear(Grant).slot for _ in range(count)}


@pytest.mark.parametrize("fate", ["its connection closes", "a write fails"])
def test_slots_that_a_write_may_yet_reach_are_granted_last(pair, mock, monkeypatch, fate):
    monkeypatch.setattr(_connections, "GRACE_SECONDS", 0)
    _, d = pair
    doubtful = hold_slots(d, peer := mock(d).greet(), 1, 8)
    if fate == "a write fails":
        peer.say(Stop(0, fate, quiet=True, lost_write=True))
    else:
        peer.channel.hang_up(peer.route)
    d.settle()
    for request, count in enumerate([8, 8, 2, 1, 1, 1, 1, 1, 1], 2):
        assert not doubtful & hold_slots(d, mock(d, f"mock{request}").greet(), request, count)
    assert doubtful > hold_slots(d, mock(d, "tenth").greet(), 99, 1)


@pytest.mark.parametrize("fate", ["fails", "never ends"])
def test_a_sender_admits_to_a_write_that_it_lost(pair, mock, monkeypatch, fate):
    for module in _connections, _sending:
        monkeypatch.setattr(module, "GRACE_SECONDS", 0)
    p, _ = pair
    peer, second = mock(p).greet(), mock(p).greet()

    def write(*_):
        if fate == "fails":
            raise ConnectionError("no route")
        second.channel.hang_up(second.route)
        return SimpleNamespace(done=bool)

    monkeypatch.setattr(p.endpoint._home.wire, "write", write)
    p.send(1, [1, 2], "mock")
    peer.say(WANT)
    peer.hear(Ask)
    peer.say(Grant(0, 0))
    assert not peer.hear(Stop).quiet
    assert peer.hear(Stop)[2:] == (True, True)


def test_a_dropped_peer_is_told_on_each_connection(pair, mock):
    """One that dials again before its loss is noticed must not think that it is connected."""
    _, d = pair
    old, new = mock(d).greet(), mock(d).greet()
    old.channel.hang_up(old.route)
    assert "the connection closed" in new.hear(Refusal).reason


def test_receives_that_end_while_staging_is_full_are_forgotten(pair, mock):
    _, d = pair
    hold_slots(d, peer := mock(d).greet(), 1, 8)
    hold_slots(d, peer, 2, 0)
    (line,) = d.endpoint._home.staging._waiting.values()
    eventually(lambda: len(line) == 2)
    for request in 1, 2:
        d.sessions[request].cancel()
    assert not d.endpoint._home.staging._waiting
    d.recv(3, [0], "mock", timeout=1)
    peer.say(Ask(peer.hear(Want).serial, 1))
    assert "'mock' waits for a staging slot" in d.finish(3).message
    peer.say(Stop(0, "cancelled", True))


def test_wants_are_bounded(pair, mock):
    peer = mock(pair[0]).greet()
    peer.say(*(WANT._replace(serial=i, request=str(i)) for i in range(_protocol.MAX_SESSIONS + 1)))
    assert "over 4,096 requests" in peer.hear(Refusal).reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "d"}, "both endpoints are named 'd'"),
        ({"head_dim": 64}, "head_dim is 64 at 'mock', but 32 at 'd'"),
        ({"num_kv_heads": 8}, "num_kv_heads is 8"),
        ({"tp_size": 3}, "among 3 ranks"),
        ({"block_size": 0}, "Hello.block_size is 0"),
        ({"num_layers": 2**62, "first_layer": 2**62}, "first_layer is"),
    ],
)
def test_a_bad_hello_learns_no_address(pair, mock, changes, cause):
    p, d = pair
    peer = mock(d, **changes)
    peer.say(peer.hello, Ask(0, 1))
    assert cause in peer.hear(Refusal).reason
    assert "before any Hello" in peer.hear(Refusal).reason
    assert peer.heard == []
    assert_serves(p, d)


def test_fourteen_silent_senders_starve_nobody(pair, mock):
    p, d = pair
    silent = [mock(d, f"mock{i}").greet() for i in range(14)]
    for request, peer in enumerate(silent, 10):
        d.recv(request, range(16), peer.hello.name)
        peer.say(Ask(peer.hear(Want).serial, 16))
        peer.hear(Grant)
        d.sessions[request].cancel()
    assert_serves(p, d)
    for request in 30, 31, 32:  # These do stop it receiving, but not sending.
        silent.append(peer := mock(d, f"mock{request}").greet())
        d.recv(request, [0], peer.hello.name)
        peer.say(Ask(peer.hear(Want).serial, 1))
    eventually(lambda: d.get("staging_in_use") >= 30 * 4 * BLOCK)
    d.send(1, [0], "p")
    p.recv(1, [5], "d")
    assert p.finish(1) == OK
    for peer in silent:
        peer.say(Stop(0, "cancelled", True))
    d.settle()


def test_over_zeromq_large_messages_and_other_keys_are_refused(rank, mock):
    p, d = (rank(name, transport="nixl") for name in "pd")
    p.connect(d.get("address"))

    def channel():
        return ZmqChannel("127.0.0.1:0", SECRET.encode())

    peer = mock(d, channel=channel())
    peer.say(b"x" * (MAX_MESSAGE_BYTES + 1))
    assert "over 262,144" in peer.hear(Refusal).reason
    peer.say(b"x" * (8 * MAX_MESSAGE_BYTES))
    peer.hear(Closed)

    # One that has only the public half of the key.
    other = channel()
    opened = other._open

    def open_with_other_keys(*args):
        made = opened(*args)
        made.curve_publickey, made.curve_secretkey = zmq.curve_keypair()
        return made

    other._open = open_with_other_keys
    peer = mock(d, channel=other)
    peer.say(peer.hello)
    assert "handshake failed" in peer.hear(Closed).cause
    assert peer.heard == []

    peer = mock(p, channel=channel(), card="pinned 0 4096 bm9uc2Vuc2U=").greet()
    p.send(1, [1, 2], "mock")
    peer.say(WANT)
    peer.hear(Ask)
    peer.say(Grant(0, 0))
    assert "NIXL could not write" in p.finish(1).message
    assert_serves(p, d)


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@given(st.sampled_from(sorted(_protocol._KINDS)), st.lists(VALUES, max_size=4))
def test_decoding_gives_what_was_sent_or_a_refusal(kind, values):
    data = json.dumps([1, kind, *values]).encode()
    try:
        message = decode(data)
    except ProtocolError:
        return
    assert encode(message) == data
    assert all(type(value) in (int, str, bool) for value in message)
