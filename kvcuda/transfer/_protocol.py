"""The control messages, as JSON arrays of bounded numbers and text.

Endpoints exchange `Hello`. Then each transfer between two of them goes:

    receiver: Want        Grant ...            Verdict
    sender:         Ask         Written ...

The receiver numbers the transfer, and the other messages carry that `serial`.
"""

from __future__ import annotations

import json
from typing import NamedTuple, get_args, get_type_hints

VERSION = 1
MAX_MESSAGE_BYTES = 256 << 10  # A Hello has the addresses of all the network devices.
MAX_NUMBER = 2**62
MAX_NAME = 256  # Characters, also of a model and a request id.
MAX_REASON = 2000
MAX_SESSIONS = 4096


class ProtocolError(Exception):
    """A peer sent what it must not, or is not one that we can work with."""


class Hello(NamedTuple):
    name: str
    instance: str  # Differs after a restart.
    model: str
    dtype: str  # The block format's encoding, which also names a window.
    head_dim: int
    v_head_dim: int
    latent_dim: int  # 0 unless it is MLA.
    num_kv_heads: int  # Of the whole model.
    tp_rank: int
    tp_size: int
    first_layer: int
    num_layers: int
    block_size: int
    slot_bytes: int
    card: str  # What the wire needs to write to its staging.


class Refusal(NamedTuple):
    """Ends a connection, or the attempt at one."""

    reason: str


class Want(NamedTuple):
    serial: int
    request: str
    first_layer: int
    end_layer: int
    first_head: int
    end_head: int
    first_token: int
    num_tokens: int
    layerwise: bool
    scales: str  # A digest, or empty if they are not known.


class Ask(NamedTuple):
    """So many more parcels are ready, and need slots."""

    serial: int
    parcels: int


class Grant(NamedTuple):
    serial: int
    slot: int


class Written(NamedTuple):
    """The oldest granted slot holds the next parcel. The numbers count within the Want."""

    serial: int
    first_layer: int
    end_layer: int
    first_piece: int
    end_piece: int
    nbytes: int
    packed: bool


class Verdict(NamedTuple):
    """The receiver has applied everything, or with a `reason` has given up."""

    serial: int
    request: str
    reason: str


class Stop(NamedTuple):
    """The sender has given up. Once it is `quiet`, all its writes have ended or been lost."""

    serial: int
    reason: str
    quiet: bool
    lost_write: bool = False  # It never saw one end, so that one might still land.


Message = Hello | Refusal | Want | Ask | Grant | Written | Verdict | Stop

_KINDS = {kind.__name__: (kind, get_type_hints(kind)) for kind in get_args(Message)}
_MAX_TEXT = {"reason": MAX_REASON, "card": MAX_MESSAGE_BYTES}


def encode(message: Message) -> bytes:
    return json.dumps([VERSION, type(message).__name__, *message]).encode()


def decode(data: bytes) -> Message:
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"a message has {len(data):,} bytes, over {MAX_MESSAGE_BYTES:,}")
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is malformed: it is not JSON") from None
    match parsed:
        case [int(version), *_] if version != VERSION:
            raise ProtocolError(f"protocol version {version!s:.20} met version {VERSION}")
        case [int(), str(name), *values] if name in _KINDS:
            kind, fields = _KINDS[name]
        case _:
            raise ProtocolError("a message is malformed: it is of no known kind")
    if len(values) != len(fields):
        raise ProtocolError(f"a {name} has {len(values)} fields, but must have {len(fields)}")
    for (field, wanted), value in zip(fields.items(), values, strict=True):
        if type(value) is not wanted:
            raise ProtocolError(f"{name}.{field} is not of type {wanted.__name__}")
        if wanted is int and not 0 <= value <= MAX_NUMBER:
            raise ProtocolError(f"{name}.{field} is not from 0 to {MAX_NUMBER}")
        if wanted is str and not is_text(value, most := _MAX_TEXT.get(field, MAX_NAME)):
            raise ProtocolError(f"{name}.{field} is not up to {most:,} printable characters")
    message: Message = kind(*values)
    return message


def is_text(text: str, most: int) -> bool:
    """Whether it is safe in a log line or a terminal."""
    return len(text) <= most and text.isprintable()


def as_reason(cause: object) -> str:
    return "".join(c if c.isprintable() else " " for c in str(cause)[:MAX_REASON]) or repr(cause)
