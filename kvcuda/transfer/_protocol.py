"""The control messages. A frame is a JSON array: the version, and then any number of messages.

Endpoints exchange `Hello`. Then the transfer of one group between two of them goes:

    receiver: Want        Grant ...  Resend ...  Verdict
    sender:         Ask ...  Written ...

The receiver numbers the transfer, and the other messages carry that `serial`. Sets of staging
buffers are bit masks.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args, get_type_hints

VERSION = 2
MAX_FRAME_BYTES = 256 << 10  # A Hello has the addresses of all the network devices.
MAX_NUMBER = 2**62 - 1  # Also a mask, for checksums and digests.
MAX_NAME = 256  # Characters, also of a model and a request id.
MAX_REASON = 2000
MAX_SESSIONS = 4096
MAX_PEERS = 1024


class ProtocolError(Exception):
    """A peer has broken the protocol, or its model or format does not match ours."""


class Layout(NamedTuple):
    """One group's blocks at an endpoint. A state counts as one head on each rank."""

    dtype: str  # The block format's encoding, which also names a window, scales or a state.
    head_dim: int
    v_head_dim: int
    latent_dim: int  # 0 unless it is MLA.
    num_kv_heads: int  # Of the whole model.
    tp_rank: int
    tp_size: int
    first_layer: int
    num_layers: int
    block_size: int


class Hello(NamedTuple):
    name: str
    instance: str  # Differs after a restart.
    model: str
    groups: list[Layout]
    buffer_bytes: int
    wire_address: str  # What a peer's wire needs to write to this endpoint's staging.


class Refusal(NamedTuple):
    """Ends a connection, or the attempt at one."""

    reason: str


class Goodbye(NamedTuple):
    """The endpoint has closed, and every write that it has not reported lost has ended."""


class Want(NamedTuple):
    """A receive has begun, and needs these layers, heads and tokens of one group."""

    serial: int
    request: str
    group: int
    first_layer: int
    end_layer: int
    first_head: int
    end_head: int
    first_token: int
    num_tokens: int
    layerwise: bool
    scales: str  # A digest of the static scales, or empty if they are not known.
    prompt: int  # A digest of the tokens, or 0 if they are not known.
    seed: int  # Parcel n's checksum starts from seed + n.
    buffer_mask: int  # Granted ahead, so that the first parcels need no Ask.


class Ask(NamedTuple):
    """The send has begun, and `parcels` more parcels are ready for buffers."""

    serial: int
    parcels: int


class Grant(NamedTuple):
    """The sender may write one parcel to each of these staging buffers."""

    serial: int
    buffer_mask: int


class Written(NamedTuple):
    """A granted buffer holds the parcel of that number. Layers and pieces count within the Want."""

    serial: int
    buffer_id: int
    number: int
    first_layer: int
    end_layer: int
    first_piece: int
    end_piece: int
    nbytes: int
    packed: bool
    checksum: int


class Resend(NamedTuple):
    """The parcel of this number failed its checksum."""

    serial: int
    number: int


class Verdict(NamedTuple):
    """The receiver has applied everything, or with a `reason` has given up."""

    serial: int
    reason: str
    alone: bool = False  # The receive needed nothing, and has stopped waiting for a send.


class Stop(NamedTuple):
    """The sender has given up. It says so at once, and again when its writes have ended."""

    serial: int
    reason: str
    writes_ended: bool
    lost_write: bool = False  # A write was never seen to end, so it might still land.


Message = Hello | Refusal | Goodbye | Want | Ask | Grant | Written | Resend | Verdict | Stop

_KINDS = {kind.__name__: kind for kind in get_args(Message)}
_FIELDS = {kind: get_type_hints(kind) for kind in (*_KINDS.values(), Layout)}
_MAX_TEXT = {"reason": MAX_REASON, "wire_address": MAX_FRAME_BYTES, "dtype": MAX_FRAME_BYTES}


def encode(messages: Iterable[Message]) -> Iterator[bytes]:
    """Put the messages in as few frames as MAX_FRAME_BYTES allows."""
    frame = empty = f"[{VERSION}"
    for message in messages:
        text = json.dumps((type(message).__name__, *message))
        if frame != empty and len(frame) + len(text) + 2 > MAX_FRAME_BYTES:
            yield f"{frame}]".encode()
            frame = empty
        frame += f",{text}"
    if frame != empty:
        yield f"{frame}]".encode()


def decode(frame: bytes) -> list[Message]:
    if len(frame) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a message has {len(frame):,} bytes, over {MAX_FRAME_BYTES:,}")
    try:
        parsed = json.loads(frame)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is malformed: it is not JSON") from None
    match parsed:
        case [int(version), *_] if version != VERSION:
            raise ProtocolError(f"protocol version {version!s:.20} met version {VERSION}")
        case [int(), *messages]:
            return list(map(_read_message, messages))
    raise ProtocolError("a message is malformed: it has no version")


def _read_message(parsed: object) -> Message:
    match parsed:
        case [str(name), *values] if name in _KINDS:
            message: Message = _read_fields(_KINDS[name], values)
            return message
    raise ProtocolError("a message is malformed: it is of no known kind")


def _read_fields(kind: type, values: object) -> Any:
    name, fields = kind.__name__, _FIELDS[kind]
    if not isinstance(values, list) or len(values) != len(fields):
        raise ProtocolError(f"a {name} must be a list of {len(fields)} fields")
    for i, (field, wanted) in enumerate(fields.items()):
        if field == "groups" and type(values[i]) is list:
            values[i] = [_read_fields(Layout, each) for each in values[i]]
        elif type(value := values[i]) is not wanted:
            raise ProtocolError(f"{name}.{field} is not of type {wanted.__name__}")
        elif wanted is int and not 0 <= value <= MAX_NUMBER:
            raise ProtocolError(f"{name}.{field} is not from 0 to {MAX_NUMBER}")
        elif wanted is str and not is_text(value, most := _MAX_TEXT.get(field, MAX_NAME)):
            raise ProtocolError(f"{name}.{field} is not up to {most:,} printable characters")
    return kind(*values)


def is_text(text: str, most: int) -> bool:
    """Whether the text is short enough, and safe in a log line or a terminal."""
    return len(text) <= most and text.isprintable()


def as_reason(cause: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(cause)[:MAX_REASON]) or repr(cause)
