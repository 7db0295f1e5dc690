"""A call to `send` or `recv`, once its arguments have been checked."""

from __future__ import annotations

from typing import Literal, NamedTuple

Direction = Literal["send", "recv"]
Failure = Literal["failed", "cancelled", "timed out"]


class SessionArgs(NamedTuple):
    """`since` and `deadline` are on the clock of `time.monotonic()`."""

    direction: Direction
    request_id: str | int
    peers: tuple[str, ...]
    layerwise: bool
    packed: bool
    since: float
    timeout: float
    deadline: float

    @property
    def key(self) -> str:
        return str(self.request_id)
