"""A mock peer that breaks the protocol, or goes silent at a chosen point."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from kvcuda.testing import hold
from kvcuda.transfer import _protocol
from kvcuda.transfer._doorbell import Doorbell
from kvcuda.transfer._local import LocalChannel
from kvcuda.transfer._protocol import (
    MAX_FRAME_BYTES,
    Ask,
    Grant,
    Hello,
    ProtocolError,
    Refusal,
    Resend,
    Stop,
    Verdict,
    Want,
    Written,
    decode,
    encode,
)
from kvcuda.transfer._staging import from_mask
from kvcuda.transfer._transport import Closed
from kvcuda.transfer._zmq import ZmqChannel

from .helpers import MODEL, OK, SECRET, eventually

BLOCK = MODEL.block_bytes
WANT = Want(0, "1", 0, 0, 4, 0, 4, 0, 32, False, "", 0, 0, 0)
FIRST = Written(0, 0, 0, 0, 4, 0, 1, BLOCK, False, 0)  # Zeros have the checksum 0.


class Mock:
    def __init__(self, target, name="mock", channel=None, **changes):
        self.channel, self.heard = channel or LocalChannel(Doorbell()), []
        self.route = self.channel.dial(self.channel.resolve(target.get("address")))
        self.target, hello = target, target.endpoint._resources.hello
        own = {
            field: changes.pop(field) for field in ("wire_address", "groups") if field in changes
        }
        groups = [hello.groups[0]._replace(**changes)]
        self.hello = hello._replace(name=name, instance=name, **{"groups": groups, **own})

    def say(self, *messages):
        for each in messages:
            self.channel.post(self.route, each if isinstance(each, bytes) else next(encode([each])))

    def hear(self, kind):
        def found():
            for _, data in self.channel.poll(0.01):
                self.heard += [data] if isinstance(data, Closed) else decode(data)
            return [each for each in self.heard if isinstance(each, kind)]

        eventually(found)
        self.heard.remove(first := found()[0])
        return first

    def greet(self):
        self.say(self.hello)
        self.hear(Hello)
        return self

    def start(self, request, blocks, parcels, **options):
        """Have the target receive from us. Returns its Want, and the buffers granted ahead."""
        self.target.recv(request, blocks, self.hello.name, **options)
        self.want = self.hear(Want)
        self.say(Ask(self.want.serial, parcels))
        return from_mask(self.want.buffer_mask)

    def write(self, buffer_id, byte=0, **changes):
        self.target.endpoint._resources.staging.buffers[buffer_id].memory.copy_from(
            np.uint8([byte])
        )
        self.target.cache.device.synchronize()
        self.say(FIRST._replace(serial=self.want.serial, buffer_id=buffer_id, **changes))

    def stop(self):
        self.say(Stop(self.want.serial, "cancelled", True))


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
        (b" " * (MAX_FRAME_BYTES + 1), "262,145 bytes, over 262,144"),
        (b'[2, ["Launch"]]', "no known kind"),
        (b'[1, "Ask", 0, 1]', "protocol version 1 met version 2"),
        (b'[3, ["Ask", 0, 1]]', "protocol version 3 met version 2"),
        (b'[2, ["Ask", 0]]', "a list of 2 fields"),
        (Ask(0, True), "Ask.parcels is not of type int"),
        (Ask(0, -1), "Ask.parcels is not from 0"),
        (Stop(0, "\x1b[2J", False), "Stop.reason is not up to 2,000 printable"),
        (Ask(0, 9), "more than the request has"),
        (FIRST._replace(end_layer=5), "out of range"),
        (FIRST._replace(first_layer=1), "out of order"),
        (FIRST._replace(number=1), "out of order"),
        (FIRST._replace(end_piece=3, nbytes=3 * BLOCK), "out of range"),
        (FIRST._replace(first_piece=1, end_piece=2), "out of order"),
        (FIRST._replace(end_piece=0, nbytes=0), "out of range"),
        (FIRST._replace(nbytes=BLOCK - 1), "a parcel is malformed"),
        (FIRST._replace(nbytes=16, packed=True), "a parcel is malformed"),
        (FIRST._replace(nbytes=2**40), "more than a buffer"),
        (WANT._replace(group=1), "group 1 is wanted"),
        (WANT._replace(end_layer=2**61), "but this endpoint holds"),
        (WANT._replace(first_head=3, end_head=5), "but this endpoint holds"),
        (WANT._replace(first_token=5), "token 5 does not start a block"),
        (WANT._replace(first_token=48), "token 48 does not start a block"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_by_name(pair, mock, message, cause):
    p, d = pair
    peer = mock(d).greet()
    (buffer_id,) = peer.start(1, [1, 2], 1)
    if isinstance(message, Ask | Written):
        message = message._replace(serial=peer.want.serial)
    peer.say(message._replace(buffer_id=buffer_id) if isinstance(message, Written) else message)
    assert cause in peer.hear(Refusal).reason
    assert cause in d.finish(1).message
    assert d.finish(1).blocks == (1, 2)
    assert_serves(p, d)
    assert d.get("staging_in_use")  # It may yet write.
    peer.stop()
    d.settle()


@pytest.mark.parametrize(("parcels", "cause"), [(1, "no buffer granted"), (2, "out of order")])
def test_a_parcel_needs_a_grant_and_comes_once(pair, mock, parcels, cause):
    _, d = pair
    peer = mock(d).greet()
    buffer_ids = peer.start(1, [1, 2], parcels)
    buffer_ids += from_mask(peer.hear(Grant).buffer_mask) if parcels > 1 else buffer_ids
    peer.write(buffer_ids[0])
    eventually(lambda: d.sessions[1]._state.valid_tokens())
    peer.write(buffer_ids[1])
    assert cause in d.finish(1).message
    assert d.finish(1).blocks == (2,)


def test_nothing_is_valid_until_its_checksum_matches(pair, mock, s):
    _, d = pair
    peer, second = mock(d).greet(), {"number": 1, "first_piece": 1, "end_piece": 2}
    buffer_ids = [*peer.start(1, [1, 2], 2), *from_mask(peer.hear(Grant).buffer_mask)]
    peer.write(buffer_ids[0], byte=1)
    peer.write(buffer_ids[1], **second)
    assert peer.hear(Resend).number == 0
    (buffer_id,) = from_mask(peer.hear(Grant).buffer_mask)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(s.wait, d.sessions[1].layer(0))
        time.sleep(0.1)
        is_early = waiting.done() or d.sessions[1].done()
        peer.write(buffer_id)
    assert not is_early
    assert peer.hear(Verdict).reason == ""
    assert not any(layer[1:3].view("uint16").numpy().any() for layer in d.cache.keys)


def test_a_parcel_that_stays_damaged_fails_the_session_from_there_on(pair, mock):
    _, d = pair
    peer = mock(d).greet()
    (buffer_id,) = peer.start(1, [1, 2, 3], 1)
    peer.write(buffer_id)
    peer.say(Ask(peer.want.serial, 1))
    for _ in range(4):
        (buffer_id,) = from_mask(peer.hear(Grant).buffer_mask)
        peer.write(buffer_id, byte=1, number=1, first_piece=1, end_piece=3, nbytes=2 * BLOCK)
    assert "failed its checksum 4 times" in d.finish(1).message
    assert d.finish(1).blocks == (2, 3)


def test_a_damaged_last_parcel_fails_a_session_whose_sender_has_left(pair, mock, s):
    _, d = pair
    peer = mock(d).greet()
    with hold(s):
        (buffer_id,) = peer.start(1, [1], 1, stream=s)
        peer.say(FIRST._replace(serial=peer.want.serial, buffer_id=buffer_id, checksum=1))
        peer.channel.hang_up(peer.route)
        eventually(lambda: "mock" not in d.get("peers"))
    assert d.finish(1)[::2] == ("failed", (1,))


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([Grant(0, 1 << 32)], "than the 32 that there are"),
        ([Resend(0, 0)], "wanted again before it was sent"),
        ([Resend(0, 1)], "wanted again before it was sent"),
        ([Verdict(0, "")], "reported success before all was sent"),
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
    (buffer_id,) = peer.start(1, [1, 2], 1)
    d.sessions[1].cancel()
    d.fill([1, 2], 0x77)
    peer.write(buffer_id)
    peer.stop()
    d.settle()
    assert d.wrong_blocks() == []


def hold_buffers(peer, request):
    """All that it can get, which is 4 ahead while those last, and its window."""
    peer.start(request, range(16), 16)
    peer.hear(Grant)


@pytest.mark.parametrize("fate", ["fails", "never ends"])
def test_a_sender_admits_to_a_write_that_it_lost(pair, mock, monkeypatch, fate):
    p, _ = pair
    peer, second = mock(p).greet(), mock(p).greet()

    def write(source, nbytes, after, *_):
        def cancel(even_if_started):
            made.is_lost |= even_if_started

        after.synchronize()  # A real write fails only once it has started.
        made = SimpleNamespace(event=None, is_lost=fate == "fails", cancel=cancel)
        made.done = lambda: made.is_lost
        if fate == "never ends":
            second.channel.hang_up(second.route)
        p.endpoint._resources.bell.ring()
        return made

    monkeypatch.setattr(p.endpoint._resources.wire, "write", write)
    p.send(1, [1, 2], "mock")
    peer.say(WANT._replace(buffer_mask=1))
    assert not peer.hear(Stop).writes_ended
    assert peer.hear(Stop)[2:] == (True, True)


def test_a_dropped_peer_is_told_on_each_connection(pair, mock):
    """One that dials again before its loss is noticed must not think that it is connected."""
    _, d = pair
    old, new = mock(d).greet(), mock(d).greet()
    old.channel.hang_up(old.route)
    assert "the connection closed" in new.hear(Refusal).reason


def test_receives_that_end_while_staging_is_full_are_forgotten(pair, mock):
    _, d = pair
    hold_buffers(peer := mock(d).greet(), 1)
    serials = [peer.want.serial]
    peer.start(2, range(16), 16)
    serials.append(peer.want.serial)
    (line,) = d.endpoint._resources.staging._waiting.values()
    eventually(lambda: len(line) == 2)
    for request in 1, 2:
        d.sessions[request].cancel()
    assert not d.endpoint._resources.staging._waiting
    peer.start(3, [0], 1, timeout=1)
    assert "'mock' waits for a staging buffer" in d.finish(3).message
    peer.say(*(Stop(serial, "cancelled", True) for serial in serials))
    d.settle()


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
        ({"block_size": 0}, "Layout.block_size is 0"),
        ({"groups": []}, "the number of groups is 0"),
        ({"groups": [[1]]}, "a Layout must be a list of 10 fields"),
        ({"num_layers": 2**61, "first_layer": 2**61}, "first_layer is"),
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
        hold_buffers(peer, request)
        d.sessions[request].cancel()
    assert_serves(p, d)
    for request in 30, 31, 32:  # These do stop it receiving, but not sending.
        silent.append(peer := mock(d, f"mock{request}").greet())
        peer.start(request, [0], 1)
    eventually(lambda: d.get("staging_in_use") >= 30 * 4 * BLOCK)
    d.send(1, [0], "p")
    p.recv(1, [5], "d")
    assert p.finish(1) == OK
    for peer in silent:
        peer.stop()
    d.settle()


def test_over_zeromq_large_messages_and_other_keys_are_refused(rank, mock):
    p, d = (rank(name, transport="nixl") for name in "pd")
    p.connect(d.get("address"))

    def channel():
        return ZmqChannel("127.0.0.1:0", SECRET.encode(), Doorbell())

    peer = mock(d, channel=channel())
    peer.say(b"x" * (MAX_FRAME_BYTES + 1))
    assert "over 262,144" in peer.hear(Refusal).reason
    peer.say(b"x" * (8 * MAX_FRAME_BYTES))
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

    peer = mock(p, channel=channel(), wire_address="pinned 0 4096 bm9uc2Vuc2U=").greet()
    p.send(1, [1, 2], "mock")
    peer.say(WANT._replace(buffer_mask=1))
    assert "NIXL could not write" in p.finish(1).message
    assert_serves(p, d)


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@given(st.sampled_from(sorted(_protocol._KINDS)), st.lists(VALUES, max_size=4))
def test_decoding_gives_what_was_sent_or_a_refusal(kind, values):
    data = json.dumps([2, [kind, *values]]).encode()
    try:
        (message,) = decode(data)
    except ProtocolError:
        return
    assert json.loads(*encode([message])) == json.loads(data)
    assert all(type(value) in (int, str, bool) for value in message)


def test_many_messages_share_frames_within_the_limit():
    messages = [Stop(serial, "\u20ac" * 2000, True) for serial in range(100)]
    frames = list(encode(messages))
    assert len(frames) == 5
    assert [message for frame in frames for message in decode(frame)] == messages
