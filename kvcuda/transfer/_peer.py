"""A connected endpoint: what it holds, and the messages that wait to go to it."""

from __future__ import annotations

from ._protocol import Hello, Layout, Message, ProtocolError, encode
from ._shard import Shard, Share
from ._transport import Channel, Route

_MUST_MATCH = "dtype", "head_dim", "latent_dim", "v_head_dim", "num_kv_heads"


class Outbox:
    """Collects a turn's messages, so that those for one peer leave in one frame."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._by_route = channel, dict[Route, list[Message]]()

    def post(self, route: Route, message: Message) -> None:
        self._by_route.setdefault(route, []).append(message)

    def flush(self) -> None:
        by_route, self._by_route = self._by_route, {}
        for route, messages in by_route.items():
            for frame in encode(messages):
                self._channel.post(route, frame)


class Peer:
    def __init__(self, ours: Hello, hello: Hello, route: Route, outbox: Outbox) -> None:
        _require_match(ours, hello)
        self.hello, self.name, self._outbox = hello, hello.name, outbox
        self.shares = [_read_share(hello, layout) for layout in hello.groups]
        self.routes = [route]  # Two, if each dialled the other. We send on the first.
        self.addresses: set[str] = set()  # The addresses at which we dialled the peer.
        self.is_dropped = False  # Its sessions have failed, but its writes may still land.
        self.is_cut_off = False  # Its connection has closed, so nothing more will be heard.
        self.has_said_goodbye = False

    def post(self, message: Message) -> None:
        self._outbox.post(self.routes[0], message)


def _require_match(ours: Hello, theirs: Hello) -> None:
    def require(what: str, wanted: object, found: object) -> None:
        if found != wanted:
            raise ProtocolError(
                f"{what} is {found!r:.300} at {theirs.name!r}, but {wanted!r:.300} at {ours.name!r}"
            )

    require("model", ours.model, theirs.model)
    require("the number of groups", len(ours.groups), len(theirs.groups))
    for number, (own, other) in enumerate(zip(ours.groups, theirs.groups, strict=True)):
        group = f"group {number}'s " if len(ours.groups) > 1 else ""
        if not (own.head_dim or other.head_dim):
            require("a state needs equal shards, and tp_size", own.tp_size, other.tp_size)
        for field in _MUST_MATCH:
            require(group + field, getattr(own, field), getattr(other, field))
    if theirs.name == ours.name:
        raise ProtocolError(f"both endpoints are named {ours.name!r}")
    _require_fields(theirs, "name", "buffer_bytes")


def _require_fields(message: Hello | Layout, *fields: str) -> None:
    for field in fields:
        if not getattr(message, field):
            raise ProtocolError(f"{type(message).__name__}.{field} is {getattr(message, field)!r}")


def _read_share(hello: Hello, layout: Layout) -> Share:
    _require_fields(layout, "num_layers", "block_size")
    try:
        shard = Shard(
            layout.num_kv_heads,
            tp_rank=layout.tp_rank,
            tp_size=layout.tp_size,
            first_layer=layout.first_layer,
        )
    except ValueError as error:
        raise ProtocolError(f"the shard of {hello.name!r} is wrong: {error}") from None
    return Share.of(shard, layout.num_layers)
