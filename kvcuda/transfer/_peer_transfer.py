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

# After a transfer has queued its last parcel, the engine spins for up to this long to see it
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
        """Have the engine step the session's transfers in this turn."""

    def fail(self, cause: object, status: Failure = "failed") -> None: ...


class ParcelExtent(NamedTuple):
    """What one parcel holds, counted within the transfer."""

    number: int
    layers: range
    pieces: range


class PeerTransfer(ABC):
    """A transfer outlives its session for as long as one of its writes may be in flight."""

    peer: Peer  # Set by `attach`.
    pieces: PieceList  # Set by `_lay_out`, unless there is nothing to move.

    def __init__(self, session: OwningSession, name: str, index: int) -> None:
        """`name` is the peer's, and `index` the group's."""
        self.session, self.name, self.index = session, name, index
        self.staging = session.resources.staging
        self.group, self.part = session.resources.groups[index], session.kv.parts[index]
        self.attached = False
        self.share = NOTHING  # The layers and heads to move.
        self.started: float | None = None  # This and `succeeded` are from `time.monotonic()`.
        self.succeeded: float | None = None
        self.reason = ""  # Why the transfer was given up, or empty.
        self.nbytes = self.link_bytes = 0

    @property
    def piece_tokens(self) -> int:
        """Pieces are the longest runs of tokens that lie within a block at both ends."""
        return math.gcd(self.group.layout.block_size, self.peer.hello.groups[self.index].block_size)

    def _lay_out(self, share: Share, first_token: int) -> None:
        """Find where in the cache the share's KV lies, from `first_token` on."""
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
    def is_done_with_peer(self) -> bool:
        """Whether the transfer can succeed even if the peer is lost now."""
        return self.succeeded is not None

    def fail(self, cause: object, status: Failure = "failed") -> None:
        """Fail the session, unless this transfer is done with its peer."""
        if not self.is_done_with_peer:
            self.session.fail(cause, status)

    @property
    @abstractmethod
    def holdup(self) -> str:
        """For a timeout's message: why no parcel moves, if this end can tell."""

    @property
    @abstractmethod
    def is_moving(self) -> bool:
        """Whether a parcel is under way, so that something will happen soon."""

    @abstractmethod
    def block_work(self) -> Iterator[Event]:
        """The events of the gathers or scatters that may still be using the blocks."""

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
