"""One group's transfer with one peer: what sending and receiving have in common."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from ..core._stream import Event
from ..offload._parcel import CacheSection, PieceList
from ._peer import Peer
from ._resources import EndpointResources
from ._session_args import Failure, SessionArgs
from ._session_kv import SessionKV
from ._shard import NOTHING, Share

# After a transfer has queued its last parcel, the engine keeps the GIL for up to so long to see it
# end. That costs other threads about as much as another turn would, and saves a switch interval.
LINGER_SECONDS = 300e-6


class OwningSession(Protocol):
    """What a transfer needs of its `SessionState`."""

    resources: EndpointResources
    args: SessionArgs
    kv: SessionKV
    layers_ready: list[int]  # By group: how many of its first layers may be touched.
    lingers_until: float

    def wake(self) -> None:
        """Have its transfers stepped in this turn."""

    def fail(self, cause: object, status: Failure = "failed") -> None: ...


class ParcelExtent(NamedTuple):
    """What one parcel holds, counted within the transfer."""

    number: int
    layers: range
    pieces: range


class PeerTransfer(ABC):
    """It outlives its session for as long as a write may be in flight."""

    peer: Peer  # Once it is attached.
    pieces: PieceList  # Once it has a share.

    def __init__(self, session: OwningSession, name: str, index: int) -> None:
        self.session, self.name, self.index, self.staging = (
            session,
            name,
            index,
            session.resources.staging,
        )
        self.group, self.part = session.resources.groups[index], session.kv.parts[index]
        self.attached = False
        self.share = NOTHING  # Stays so if there is nothing to move.
        self.started: float | None = None
        self.succeeded: float | None = None
        self.reason = ""  # Why it was given up.
        self.nbytes = self.link_bytes = 0

    @property
    def piece_tokens(self) -> int:
        """Pieces are the longest runs of tokens that lie within a block at both ends."""
        return math.gcd(self.group.layout.block_size, self.peer.hello.groups[self.index].block_size)

    def _lay_out(self, share: Share, first_token: int) -> None:
        kv, group, part = self.session.kv, self.group, self.part
        if share == NOTHING or first_token >= kv.num_tokens:
            return
        own = share.within(group.share)
        if snapshot := kv.snapshots.get(self.index):
            self.pieces = PieceList(CacheSection(snapshot.planes, own.heads, 1), [0], 0, 1)
        elif group.is_state:
            self.pieces = PieceList(group.section(own.heads, 1), part.blocks, 0, 1)
        else:
            start, stop = first_token - part.first_token, kv.num_tokens - part.first_token
            section = group.section(own.heads, self.piece_tokens)
            self.pieces = PieceList(section, part.blocks, start, stop)
        self.share, self._own_layers = share, own.layers
        self.nbytes = len(share.layers) * len(self.pieces) * self.pieces.section.layer_bytes

    def _in_cache(self, layers: range) -> range:
        return self._own_layers[layers.start : layers.stop]

    @property
    def _buffer_bytes(self) -> int:
        return min(self.staging.buffer_bytes, self.peer.hello.buffer_bytes)

    def _note_start(self) -> None:
        self.started = self.started or time.monotonic()

    def _linger(self) -> None:
        if self.session.resources.memory == "device":
            self.session.lingers_until = time.monotonic() + LINGER_SECONDS

    @property
    def is_certain(self) -> bool:
        """Whether it needs nothing more from the peer."""
        return self.succeeded is not None

    def fail(self, cause: object, status: Failure = "failed") -> None:
        """Fail the session, unless that makes no difference to this transfer any more."""
        if not self.is_certain:
            self.session.fail(cause, status)

    @property
    @abstractmethod
    def holdup(self) -> str:
        """What keeps it from moving parcels, if this end can tell."""

    @property
    @abstractmethod
    def is_moving(self) -> bool:
        """Whether a parcel is under way, so that something will happen soon."""

    @abstractmethod
    def block_work(self) -> Iterator[Event]:
        """The events of its queued work on the blocks that has not been seen to end."""

    def awaited(self) -> Iterator[Event]:
        """The events after which `step` has more to do."""
        return self.block_work()

    @abstractmethod
    def step(self) -> None:
        """Do all that can be done without waiting."""

    @abstractmethod
    def stop(self, reason: str) -> None:
        """Queue no more work, and tell the peer."""


def seed_of(first_seed: int, parcel: ParcelExtent) -> int:
    return (first_seed + parcel.number) % 2**32
