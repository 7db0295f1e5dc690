"""Making and ending connections, and taking each message to its transfer."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from ._home import Home
from ._peer import GRACE_SECONDS, MAX_PEERS, Peer, remember
from ._protocol import (
    Ask,
    Grant,
    Hello,
    Message,
    ProtocolError,
    Refusal,
    Stop,
    Verdict,
    Want,
    Written,
    as_reason,
    decode,
    encode,
)
from ._sending import hear_receiver
from ._transport import Closed, Route

log = logging.getLogger("kvcuda.transfer")


class _Attempt(NamedTuple):
    address: str
    answer: Future[str]


class Connections:
    def __init__(self, home: Home, on_change: Callable[[], None]) -> None:
        self._home, self._channel, self._on_change = home, home.channel, on_change
        self.peers: dict[str, Peer] = {}
        self.lost: dict[str, str] = {}  # Why, by name, until that name connects again.
        self.leaving: list[Peer] = []  # Dropped, but a write may still be in flight.
        self._by_route: dict[Route, Peer] = {}
        self._dialling: dict[Route, _Attempt] = {}

    def dial(self, address: str, answer: Future[str]) -> None:
        for peer in self.peers.values():
            if address in peer.addresses:
                answer.set_result(peer.name)
                return
        try:
            route = self._channel.dial(address)
        except Exception as error:
            answer.set_exception(ConnectionError(error))
            return
        self._dialling[route] = _Attempt(address, answer)
        self._channel.post(route, encode(self._home.hello))

    def stop_dialling(self, answer: Future[str], error: Exception) -> None:
        for route, attempt in list(self._dialling.items()):
            if attempt.answer is answer:
                self._channel.hang_up(route)
                self._dialling.pop(route).answer.set_exception(error)

    def handle(self, route: Route, arrival: bytes | Closed) -> None:
        if isinstance(arrival, Closed):
            self._end(route, arrival.cause)
            if peer := self._by_route.pop(route, None):
                peer.silent_from = min(peer.silent_from, time.monotonic() + GRACE_SECONDS)
            return
        peer = self._by_route.get(route)
        try:
            match message := decode(arrival):
                case Refusal():
                    self._end(route, f"it refused: {message.reason}")
                case Hello() if not peer:
                    self._greet(route, message)
                case _ if not peer:
                    raise ProtocolError(f"a {type(message).__name__} came before any Hello")
                case _ if not peer.dropped or isinstance(message, Stop):
                    self._deliver(peer, message)
        except ProtocolError as error:
            if not (peer and peer.dropped):
                log.warning("%r refuses a peer: %s", self._home.hello.name, error)
                if not peer:
                    self._channel.post(route, encode(Refusal(as_reason(error))))
                self._end(route, str(error))

    def _deliver(self, peer: Peer, message: Message) -> None:
        match message:
            case Want() | Grant() | Verdict():
                hear_receiver(peer, self._home.share, message)
            case Ask() | Written() | Stop():
                if leg := peer.receiving.get(message.serial):
                    leg.hear(message)
            case _:
                raise ProtocolError("a second Hello came on one connection")

    def _greet(self, route: Route, hello: Hello) -> None:
        peer, known = Peer(self._home, hello, route), self.peers.get(hello.name)
        if not known and len(self.peers) >= MAX_PEERS:
            raise ProtocolError(f"{self._home.hello.name!r} has {MAX_PEERS:,} peers, the limit")
        attempt = self._dialling.pop(route, None)
        if not attempt:
            self._channel.post(route, encode(self._home.hello))
        if known and known.hello.instance == hello.instance:
            peer = known
            peer.routes.append(route)
        elif known:
            self._drop(known, f"another endpoint named {hello.name!r} has connected")
        self.peers[peer.name] = self._by_route[route] = peer
        self.lost.pop(peer.name, None)
        log.info("%r is connected to %r", self._home.hello.name, peer.name)
        self._on_change()
        if attempt:
            peer.addresses.add(attempt.address)
            attempt.answer.set_result(peer.name)

    def _end(self, route: Route, cause: str) -> None:
        if attempt := self._dialling.get(route):
            self.stop_dialling(attempt.answer, ConnectionError(cause))
        elif peer := self._by_route.get(route):
            self._drop(peer, cause)

    def _drop(self, peer: Peer, cause: str) -> None:
        if peer.dropped:
            return
        log.info("%r has lost %r: %s", self._home.hello.name, peer.name, cause)
        peer.dropped = True
        for route in peer.routes:  # It may know of only one, if it has lost the other.
            self._channel.post(route, encode(Refusal(as_reason(cause))))
        self.leaving.append(self.peers.pop(peer.name))
        remember(self.lost, peer.name, f"lost {peer.name!r}: {cause}")
        self._on_change()

    def sweep(self) -> None:
        """Hang up on a dropped peer only once its writes and ours have ended."""
        for peer in [peer for peer in self.leaving if not (peer.receiving or peer.sending)]:
            self.leaving.remove(peer)
            for route in peer.routes:
                self._channel.hang_up(route)
                self._by_route.pop(route, None)
            if all(peer.hello.card != other.hello.card for other in self._by_route.values()):
                self._home.wire.forget(peer.hello.card)

    def close(self, error: Exception) -> None:
        for attempt in list(self._dialling.values()):
            self.stop_dialling(attempt.answer, error)
        for held in self.peers, self.leaving, self._by_route:
            held.clear()
