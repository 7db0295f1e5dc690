"""A connected endpoint, and the transfers that are open with it."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING, Any

from ._protocol import Hello, Message, ProtocolError, Verdict, Want, encode
from ._shard import Shard, Share
from ._transport import Route

if TYPE_CHECKING:
    from ._home import Home
    from ._receiving import ReceivingLeg
    from ._sending import SendingLeg

# After a connection breaks, bytes that had left the sender may still land for so long.
GRACE_SECONDS = 3.0
MAX_PEERS = 1024
MAX_REMEMBERED = 16384

_MUST_MATCH = "model", "dtype", "head_dim", "latent_dim", "v_head_dim", "num_kv_heads"


class Peer:
    def __init__(self, home: Home, hello: Hello, route: Route) -> None:
        ours = home.hello
        for field in _MUST_MATCH:
            if (theirs := getattr(hello, field)) != (wanted := getattr(ours, field)):
                raise ProtocolError(
                    f"{field} is {theirs!r} at {hello.name!r}, but {wanted!r} at {ours.name!r}"
                )
        if hello.name == ours.name:
            raise ProtocolError(f"both endpoints are named {ours.name!r}")
        for field in "name", "num_layers", "block_size", "slot_bytes":
            if not getattr(hello, field):
                raise ProtocolError(f"Hello.{field} is {getattr(hello, field)!r}")
        try:
            shard = Shard(
                hello.num_kv_heads,
                tp_rank=hello.tp_rank,
                tp_size=hello.tp_size,
                first_layer=hello.first_layer,
            )
        except ValueError as error:
            raise ProtocolError(f"the shard of {hello.name!r} is wrong: {error}") from None
        self._channel, self.hello, self.name = home.channel, hello, hello.name
        self.share = Share.of(shard, hello.num_layers)
        self.piece_tokens = math.gcd(hello.block_size, ours.block_size)
        self.routes = [route]  # Two, if each dialled the other. We send on the first.
        self.addresses: set[str] = set()  # At which we dialled it.
        self.dropped = False
        self.silent_from = math.inf  # When writes to or from it are given up for lost.

        self.serials = itertools.count()
        self.receiving: dict[int, ReceivingLeg] = {}
        self.sending: dict[int, SendingLeg] = {}
        # By request id: transfers that only one side has started, and those that it has ended too.
        self.offered: dict[str, SendingLeg] = {}
        self.wanted: dict[str, Want] = {}
        self.withdrawn: dict[str, str] = {}
        self.decided: dict[str, tuple[Want, Verdict]] = {}

    def post(self, message: Message) -> None:
        self._channel.post(self.routes[0], encode(message))


def remember(entries: dict[str, Any], key: str, entry: object) -> None:
    """For what has ended, and may never be asked about. The oldest is forgotten."""
    entries[key] = entry
    if len(entries) > MAX_REMEMBERED:
        del entries[next(iter(entries))]
