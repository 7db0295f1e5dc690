"""What sessions ask of a transport: a channel for messages, and a wire for parcels.

Once they are open, only the engine's thread calls either. A transport should give the GIL up only
in `Channel.poll`: beside a thread that runs Python, getting the GIL back takes a switch interval.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..core._ndarray import ndarray
    from ..core._stream import Event

Route = Hashable  # One connection.


class Closed(NamedTuple):
    """A route's last delivery. Silence never causes it, since a silent peer may yet write."""

    cause: str


Delivery = tuple[Route, bytes | Closed]


class Channel(Protocol):
    """Delivers frames in order, between endpoints that have proved who they are."""

    address: str
    is_loopback: bool  # Whether the channel reaches only this machine.

    def resolve(self, address: str) -> str:
        """Check a user's address, on the user's thread, and return it as `dial` takes it."""

    def dial(self, address: str) -> Route: ...

    def hang_up(self, route: Route) -> None:
        """Close a route if we dialled it. Any other is left for its dialler to close."""

    def post(self, route: Route, data: bytes) -> None:
        """Never blocks. What a closed route cannot take is dropped."""

    def poll(self, seconds: float) -> list[Delivery]:
        """Wait up to `seconds` for a frame or the engine's doorbell, and return what arrived."""

    def close(self) -> None: ...


class WireWrite(Protocol):
    @property
    def event(self) -> Event | None:
        """The event that marks the write's end, or None if the wire rings the doorbell then."""

    @property
    def is_lost(self) -> bool:
        """Whether the write has failed, so that some of its bytes may land at any time."""

    def done(self) -> bool:
        """Whether it has landed, was lost, or was cancelled before it started."""

    def cancel(self, even_if_started: bool) -> None: ...


class Wire(Protocol):
    """Writes from this endpoint's staging to a peer's, which the peer's `wire_address` locates."""

    staging: ndarray
    wire_address: str

    def write(
        self, source: ndarray, nbytes: int, after: Event, wire_address: str, offset: int
    ) -> WireWrite:
        """Start a write once `after` has completed. Raises ConnectionError if none can start."""

    def forget(self, wire_address: str) -> None:
        """Drop the connection to a peer, so that the next write to it makes a new one."""

    def close(self, is_exposed: bool) -> None:
        """The staging `is_exposed` if a peer has never said that its writes to it have ended."""
