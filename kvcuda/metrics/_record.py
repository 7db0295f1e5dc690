"""The one record that every kind of transfer has."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class TransferRecord:
    """Times are from GPU events. They are None unless the status is "ok".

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
    @property
    def record(self) -> TransferRecord:
        """Never blocks."""

    def _seems_pending(self) -> bool:
        """Unlike `record`, it leaves the host device's work for as late as it can be."""
