"""What sessions ask of a transport: a channel for messages, and a wire for parcels.

Once they are open, only the engine's thread calls either. It should give the GIL up only in
`Channel.poll`, since each time costs a switch interval beside a thread that runs Python.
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
    is_loopback: bool  # Whether it keeps to this machine.

    def resolve(self, address: str) -> str:
        """Check a user's address, on the user's thread, and return it as `dial` takes it."""

    def dial(self, address: str) -> Route: ...

    def hang_up(self, route: Route) -> None:
        """Close a route if we dialled it. Any other is left for its dialler to close."""

    def post(self, route: Route, data: bytes) -> None:
        """Never blocks. What a closed route cannot take is dropped."""

    def poll(self, seconds: float) -> list[Delivery]:
        """What has arrived, after waiting at most so long for that or for the engine's bell."""

    def close(self) -> None: ...


class WireWrite(Protocol):
    @property
    def event(self) -> Event | None:
        """What it ends with, unless the wire rings the engine's bell by itself."""

    @property
    def is_lost(self) -> bool:
        """Whether it has failed, so that some of it may land at any time."""

    def done(self) -> bool:
        """Whether it has landed, was lost, or was cancelled before it started."""

    def cancel(self, even_if_started: bool) -> None: ...


class Wire(Protocol):
    """Writes from this endpoint's staging to a peer's, which its `card` describes."""

    staging: ndarray
    card: str

    def write(
        self, source: ndarray, nbytes: int, after: Event, card: str, offset: int
    ) -> WireWrite:
        """It starts once `after` has completed. Raises ConnectionError if it never can."""

    def forget(self, card: str) -> None:
        """Drop that connection, so that the next write makes a new one."""

    def close(self, is_exposed: bool) -> None:
        """The staging `is_exposed` if a peer has never said that its writes to it have ended."""
