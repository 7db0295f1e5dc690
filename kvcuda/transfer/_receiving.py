"""The receiver's side of a transfer: grant slots, check what was written, and unpack it.

A peer writes only to staging. So giving up needs no help from it: nothing more is unpacked, and
its granted slots are kept from reuse until its writes have ended.
"""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

from ..metrics._trace import span
from ..offload._parcel import unpack
from ._leg import Leg, Queued
from ._peer import Peer
from ._protocol import Ask, Grant, ProtocolError, Stop, Verdict, Want, Written
from ._shard import Share

if TYPE_CHECKING:
    from ._job import Job


class ReceivingLeg(Leg):
    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        self.grants: deque[int] = deque()
        self._asked = 0
        # Parcels come band by band of layers, and in each band in order of tokens.
        self._band, self._next_piece = range(0), 0
        self._layers_queued = 0

    def attach(self, peer: Peer, share: Share) -> None:
        request = self.job.request
        self.peer = peer
        self._lay_out(share, request.num_cached)
        self._serial, self.attached = next(peer.serials), True
        peer.receiving[self._serial] = self
        layers, heads = self.share
        extent = layers.start, layers.stop, heads.start, heads.stop
        tokens = request.num_cached, request.num_tokens
        scales = self.home.digest_scales(self.share)
        peer.post(Want(self._serial, request.key, *extent, *tokens, request.layerwise, scales))

    def hear(self, message: Ask | Written | Stop) -> None:
        self.job.wake()
        match message:
            case Stop():
                if not self.is_certain:
                    self.job.fail(f"{self.name!r} gave up: {message.reason}")
                if message.quiet:
                    self._reclaim(doubtful=message.lost_write)
            case Ask() if not self.reason:
                self._asked += message.parcels
                if self._asked > len(self.pieces) * len(self.share.layers):
                    raise ProtocolError(f"{self._asked:,} parcels are more than the request has")
            case Written() if not self.reason:
                self._unpack(message)

    def _unpack(self, written: Written) -> None:
        band = range(written.first_layer, written.end_layer)
        first, end, staging = written.first_piece, written.end_piece, self.home.staging
        if not self.grants:
            raise ProtocolError("a parcel was written with no slot granted")
        if not (
            self._layers_queued == band.start < band.stop <= len(self.share.layers)
            and self._next_piece == first < end <= len(self.pieces)
            and (not first or band == self._band)
        ):
            raise ProtocolError(f"a parcel is out of order or out of range: {written}")
        if written.nbytes > staging.slot_bytes:
            raise ProtocolError(f"a parcel has {written.nbytes:,} bytes, more than a slot")
        buffer = staging.slots[self.grants[0]][: written.nbytes]
        try:
            with span("transfer.unpack"):
                parcel = unpack(
                    self.section, self.pieces[first:end], buffer, layers=band, packed=written.packed
                )
        except (TypeError, ValueError) as error:
            raise ProtocolError(f"a parcel is malformed: {error}") from None
        except (MemoryError, RuntimeError) as error:
            self.job.fail(error)
            return
        self.queued.append(Queued(parcel, self.grants.popleft()))
        self.link_bytes += written.nbytes
        self.job.last_unpack = parcel.event
        self._band, self._next_piece = band, end % len(self.pieces)
        if not self._next_piece:
            self._layers_queued = band.stop
            self.job.notify()

    def has_queued(self, layer: int) -> bool:
        """Whether the device has all that this peer sends of a layer, by the model's number."""
        return self.attached and layer not in self.share.layers[self._layers_queued :]

    def valid_tokens(self) -> int:
        """How many of the request's first tokens lack nothing from this peer."""
        request = self.job.request
        if self.is_certain:
            return request.num_tokens
        if self._band and self._band.stop == len(self.share.layers):
            return request.num_cached + self._next_piece * self.peer.piece_tokens
        return request.num_cached

    @property
    def is_certain(self) -> bool:
        return self.attached and self._layers_queued == len(self.share.layers)

    def give_up(self, reason: str) -> None:
        self.reason, self._asked = reason, 0
        if self.attached:
            self.home.staging.stop_waiting(self.peer, self.job.wake)
            self.peer.post(Verdict(self._serial, self.job.request.key, reason))

    @property
    def holdup(self) -> str:
        if self._asked and not self.is_moving:
            return "waits for a staging slot here"
        return "" if self.started else "has no matching send, or nothing ready"

    @property
    def is_busy(self) -> bool:
        return self.is_moving

    @property
    def is_moving(self) -> bool:
        return bool(self.grants or self.queued)

    def step(self) -> bool:
        if not self.attached or self._serial not in self.peer.receiving:
            return False
        staging, moved = self.home.staging, False
        while self.queued and self.queued[0].parcel.event.done():
            staging.give_back(self.queued.popleft().slot)
            moved = True
        if self.is_certain:
            self._asked = 0
            if not (self.queued or self.reason or self.succeeded):
                self.succeeded, moved = time.monotonic(), True
                self.peer.post(Verdict(self._serial, self.job.request.key, ""))
        while self._asked and self.job.layers_ready:
            if (slot := staging.take(self.peer, sending=False)) is None:
                staging.wait(self.peer, self.job.wake)
                break
            self._note_start()
            self.grants.append(slot)
            self._asked, moved = self._asked - 1, True
            self.peer.post(Grant(self._serial, slot))
        if time.monotonic() >= self.peer.silent_from:
            self._reclaim(doubtful=True)
        if (self.reason or self.succeeded) and not self.is_busy:
            del self.peer.receiving[self._serial]
        return moved

    def _reclaim(self, *, doubtful: bool) -> None:
        while self.grants:
            self.home.staging.give_back(self.grants.pop(), doubtful=doubtful)
