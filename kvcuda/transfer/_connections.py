"""Making and ending connections, and taking each message to its transfer."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import NamedTuple

from ..core._threads import Promise
from ._outgoing import Outgoing, remember
from ._peer import Outbox, Peer
from ._protocol import (
    MAX_PEERS,
    Ask,
    Goodbye,
    Grant,
    Hello,
    Message,
    ProtocolError,
    Refusal,
    Resend,
    Stop,
    Verdict,
    Want,
    Written,
    as_reason,
    decode,
)
from ._receiving import ReceivingTransfer
from ._resources import EndpointResources
from ._transport import Closed, Route

log = logging.getLogger("kvcuda.transfer")


class Connection(NamedTuple):
    """A peer, and the transfers that are open with it."""

    peer: Peer
    outgoing: Outgoing
    incoming: dict[int, ReceivingTransfer]  # By serial.

    @property
    def is_idle(self) -> bool:
        return not (self.incoming or self.outgoing.transfers)


class _Attempt(NamedTuple):
    """A call to `connect` that waits for the peer's Hello."""

    address: str
    answer: Promise[str]


class Connections:
    def __init__(self, resources: EndpointResources, on_change: Callable[[], None]) -> None:
        self._resources, self._channel, self._on_change = resources, resources.channel, on_change
        self.outbox = Outbox(resources.channel)
        self.by_name: dict[str, Connection] = {}
        self.lost: dict[str, str] = {}  # By name: why a peer was lost, until it connects again.
        self.leaving: list[Connection] = []  # Dropped, but a write may still be in flight.
        self._by_route: dict[Route, Connection] = {}
        self._dialling: dict[Route, _Attempt] = {}

    @property
    def are_idle(self) -> bool:
        return all(each.is_idle for each in (*self.by_name.values(), *self.leaving))

    def dial(self, address: str, answer: Promise[str]) -> None:
        for name, connection in self.by_name.items():
            if address in connection.peer.addresses:
                answer.set_result(name)
                return
        try:
            route = self._channel.dial(address)
        except Exception as error:
            answer.set_exception(ConnectionError(error))
            return
        self._dialling[route] = _Attempt(address, answer)
        self.outbox.post(route, self._resources.hello)

    def stop_dialling(self, answer: Promise[str], error: Exception) -> None:
        for route, attempt in list(self._dialling.items()):
            if attempt.answer is answer:
                self._channel.hang_up(route)
                self._dialling.pop(route).answer.set_exception(error)

    def handle(self, route: Route, delivery: bytes | Closed) -> None:
        if isinstance(delivery, Closed):
            self._cut_off(route, delivery.cause)
            return
        try:
            messages = decode(delivery)
        except ProtocolError as error:
            self._refuse(route, error)
            return
        for message in messages:
            try:
                self._deliver(route, message)
            except ProtocolError as error:
                self._refuse(route, error)

    def _deliver(self, route: Route, message: Message) -> None:
        connection = self._by_route.get(route)
        if isinstance(message, Refusal):
            self._end(route, f"it refused: {message.reason}")
        elif connection is None:
            if not isinstance(message, Hello):
                raise ProtocolError(f"a {type(message).__name__} came before any Hello")
            self._greet(route, message)
        elif isinstance(message, Goodbye):
            connection.peer.has_said_goodbye = True
            self._cut_off(route, "it was closed")
        elif connection.peer.is_dropped and not isinstance(message, Want | Stop):
            return  # From a dropped peer, only a Want or a Stop counts, to settle its buffers.
        elif isinstance(message, Ask | Written | Stop):
            if transfer := connection.incoming.get(message.serial):
                transfer.handle(message)
        elif isinstance(message, Want | Grant | Resend | Verdict):
            connection.outgoing.handle(message)
        else:
            raise ProtocolError("a second Hello came on one connection")

    def _refuse(self, route: Route, error: ProtocolError) -> None:
        connection = self._by_route.get(route)
        if not (connection and connection.peer.is_dropped):
            log.warning("%r refuses a peer: %s", self._resources.hello.name, error)
            if not connection:
                self.outbox.post(route, Refusal(as_reason(error)))
                self.outbox.flush()
            self._end(route, str(error))

    def _greet(self, route: Route, hello: Hello) -> None:
        peer = Peer(self._resources.hello, hello, route, self.outbox)
        known = self.by_name.get(hello.name)
        if not known and len(self.by_name) >= MAX_PEERS:
            raise ProtocolError(
                f"{self._resources.hello.name!r} has {MAX_PEERS:,} peers, the limit"
            )
        attempt = self._dialling.pop(route, None)
        if not attempt:
            self.outbox.post(route, self._resources.hello)
        connection = Connection(peer, Outgoing(self._resources, peer), {})
        if known and known.peer.hello.instance == hello.instance:
            connection = known
            known.peer.routes.append(route)
        elif known:
            self._drop(known, f"another endpoint named {hello.name!r} has connected")
        self.by_name[hello.name] = self._by_route[route] = connection
        self.lost.pop(hello.name, None)
        log.info("%r is connected to %r", self._resources.hello.name, hello.name)
        self._on_change()
        if attempt:
            connection.peer.addresses.add(attempt.address)
            attempt.answer.set_result(hello.name)

    def _end(self, route: Route, cause: str) -> None:
        if attempt := self._dialling.get(route):
            self.stop_dialling(attempt.answer, ConnectionError(cause))
        elif connection := self._by_route.get(route):
            self._drop(connection, cause)

    def _cut_off(self, route: Route, cause: str) -> None:
        """The route has closed, so the peer's transfers must stop waiting for its messages."""
        self._end(route, cause)
        if connection := self._by_route.pop(route, None):
            connection.peer.is_cut_off = True
            for transfer in *connection.incoming.values(), *connection.outgoing.transfers.values():
                transfer.session.wake()

    def _drop(self, connection: Connection, cause: str) -> None:
        """Fail the peer's sessions, but keep listening to it until the writes both ways end."""
        if (peer := connection.peer).is_dropped:
            return
        log.info("%r has lost %r: %s", self._resources.hello.name, peer.name, cause)
        peer.is_dropped = True
        for route in peer.routes:  # Tell it on every route, since it may have lost one of two.
            self.outbox.post(route, Refusal(as_reason(cause)))
        connection.outgoing.refuse(as_reason(cause))
        self.leaving.append(self.by_name.pop(peer.name))
        remember(self.lost, peer.name, f"lost {peer.name!r}: {cause}")
        self._on_change()

    def sweep(self) -> None:
        """Hang up on a dropped peer only once its writes and ours have ended."""
        for connection in [each for each in self.leaving if each.is_idle]:
            self.leaving.remove(connection)
            wire_address = connection.peer.hello.wire_address
            for route in connection.peer.routes:
                self._channel.hang_up(route)
                self._by_route.pop(route, None)
            if all(
                wire_address != other.peer.hello.wire_address for other in self._by_route.values()
            ):
                self._resources.wire.forget(wire_address)

    def close(self, error: Exception) -> None:
        for attempt in list(self._dialling.values()):
            self.stop_dialling(attempt.answer, error)
        for connection in *self.by_name.values(), *self.leaving:
            self._resources.staging.is_exposed |= any(
                transfer.grants for transfer in connection.incoming.values()
            )
            if not connection.outgoing.transfers:
                connection.peer.post(Goodbye())
        self.outbox.flush()
        for held in self.by_name, self.leaving, self._by_route:
            held.clear()
