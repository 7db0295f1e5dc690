"""What sessions ask of a transport: a channel for messages, and a wire for parcels.

Only the progress thread calls either, except for `Channel.wake`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..core._ndarray import ndarray

Route = Hashable  # One connection.


class Closed(NamedTuple):
    """A route's last arrival. Silence never causes it, since a silent peer may yet write."""

    cause: str


Arrival = tuple[Route, bytes | Closed]


class Channel(Protocol):
    """Delivers messages in order, between endpoints that have proved who they are."""

    address: str

    def resolve(self, address: str) -> str:
        """Check a user's address, on the user's thread, and return it as `dial` takes it."""

    def dial(self, address: str) -> Route: ...

    def hang_up(self, route: Route) -> None:
        """Close a route if we dialled it. Any other is left for its dialler to close."""

    def post(self, route: Route, data: bytes) -> None:
        """Never blocks. What a closed route cannot take is dropped."""

    def poll(self, seconds: float) -> list[Arrival]:
        """What has arrived, after waiting at most so long for that or for `wake`."""

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Write(Protocol):
    def done(self) -> bool:
        """Whether all of it has landed. Raises ConnectionError if it failed."""


class Wire(Protocol):
    """Writes from this endpoint's staging to a peer's, which its `card` describes."""

    staging: ndarray
    card: str

    def write(self, source: ndarray, card: str, offset: int) -> Write: ...

    def progress(self) -> None:
        """Let peers' writes land, where that takes work at this end."""

    def forget(self, card: str) -> None: ...

    def close(self) -> None: ...
