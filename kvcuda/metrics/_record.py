"""The one record that every kind of transfer has."""

from __future__ import annotations

import time
from dataclasses import dataclass
from numbers import Real
from typing import Literal, Protocol

# No machine has been up this long, so a larger time is from time.time() and not time.monotonic().
EPOCH_SECONDS = 1e9


@dataclass(frozen=True)
class TransferRecord:
    """The measurements of one transfer.

    Times are None unless `status` is "ok". The GPU times a Mover's transfers, and the host a
    session's.

    `nbytes` is the size of the KV, and `link_bytes` what crossed the link: less if it was packed.
    """

    request_id: str | int | None
    direction: str
    peer: str
    nbytes: int
    status: Literal["pending", "ok", "failed", "cancelled", "timed out"] = "pending"
    delay_ms: float | None = None
    duration_ms: float | None = None
    link_bytes: int | None = None

    @property
    def bandwidth_gbps(self) -> float | None:
        """In gigabits a second; 0 if it took no measurable time."""
        if self.duration_ms is None:
            return None
        return self.nbytes * 8 / (self.duration_ms * 1e6) if self.duration_ms > 0 else 0.0


class Measured(Protocol):
    """A transfer in flight, which a Recorder polls until it has ended."""

    @property
    def record(self) -> TransferRecord:
        """The measurements so far. Never blocks."""

    def _seems_pending(self) -> bool:
        """Unlike `record`, this runs no work on the host device, so it hides no missing wait."""


def milliseconds_since(since: float | None) -> float:
    """The time since a caller's `since=`, from either of time.monotonic() and time.time()."""
    if since is None:
        return 0.0
    if not isinstance(since, Real):
        raise TypeError(f"since must be a time in seconds, not {type(since)}")
    now = time.time() if since > EPOCH_SECONDS else time.monotonic()
    if not 0 <= since <= now:
        raise ValueError(f"since is {since}, but must be a past time.monotonic() or time.time()")
    return float(now - since) * 1e3
