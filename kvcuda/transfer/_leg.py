"""One session's transfer with one peer: what sending and receiving have in common."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..metrics._record import TransferRecord
from ._shard import NOTHING, Share

if TYPE_CHECKING:
    from ..offload._parcel import Parcel
    from ._job import Job
    from ._peer import Peer


class Queued(NamedTuple):
    """A pack or an unpack that the device has been given."""

    parcel: Parcel
    slot: int


class Leg(ABC):
    """It outlives its session for as long as a write may be in flight."""

    peer: Peer  # Once it is attached.

    def __init__(self, job: Job, name: str) -> None:
        self.job, self.name, self.home = job, name, job.home
        self.attached = False
        self.share = NOTHING  # Stays so if there is nothing to move.
        self.pieces: NDArray[np.int64] = np.empty(0, np.int64)
        self.queued: deque[Queued] = deque()
        self.started: float | None = None
        self.succeeded: float | None = None
        self.reason = ""  # Why it was given up.
        self.nbytes = self.link_bytes = 0

    def _lay_out(self, share: Share, first_token: int) -> None:
        """Pieces are the largest runs of tokens that lie within a block at both ends."""
        request, spec, size = self.job.request, self.home.cache.spec, self.peer.piece_tokens
        numbers = np.arange(first_token // size, -(-request.num_tokens // size))
        if share == NOTHING or not len(numbers):
            return
        per_block = spec.block_size // size
        self.share, self.section = share, self.home.section(share, size)
        self.pieces = request.blocks[numbers // per_block] * per_block + numbers % per_block
        self.nbytes = len(numbers) * self.section.format.block_bytes

    def record(self) -> TransferRecord:
        request = self.job.request
        what = request.request_id, request.direction, self.name, self.nbytes
        if self.succeeded is None:
            return TransferRecord(*what, self.job.status, link_bytes=self.link_bytes)
        started = self.started or self.succeeded
        delay_ms, duration_ms = (started - request.since) * 1e3, (self.succeeded - started) * 1e3
        return TransferRecord(*what, "ok", delay_ms, duration_ms, link_bytes=self.link_bytes)

    def _note_start(self) -> None:
        self.started = self.started or time.monotonic()

    @property
    def is_certain(self) -> bool:
        """Whether it will succeed, whatever the peer does now."""
        return self.succeeded is not None

    @property
    @abstractmethod
    def holdup(self) -> str:
        """What keeps it from moving parcels, if this end can tell."""

    @property
    @abstractmethod
    def is_busy(self) -> bool:
        """Whether it waits for something that no message will announce."""

    @property
    @abstractmethod
    def is_moving(self) -> bool:
        """Whether a parcel is under way, so that something will happen soon."""

    @abstractmethod
    def attach(self, peer: Peer, share: Share) -> None: ...

    @abstractmethod
    def step(self) -> bool:
        """Do what can be done without waiting, and return whether there was anything."""

    @abstractmethod
    def give_up(self, reason: str) -> None:
        """Queue no more work, and tell the peer."""
