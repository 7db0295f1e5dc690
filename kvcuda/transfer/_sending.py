"""The sender's side of a transfer: match it to a Want, cut it into parcels, pack and write them."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

from ..metrics._trace import span
from ..offload._parcel import pack
from ._leg import Leg, Queued
from ._peer import GRACE_SECONDS, Peer, remember
from ._protocol import MAX_SESSIONS, Ask, Grant, ProtocolError, Stop, Verdict, Want, Written
from ._shard import NOTHING, Share
from ._staging import NUM_SLOTS
from ._transport import Write

if TYPE_CHECKING:
    from ._job import Job

MAX_WRITES = 2  # With more, the wire finishes them in a batch, and both ends wait meanwhile.


class _Cut(NamedTuple):
    layers: range
    pieces: range


class _Flight(NamedTuple):
    write: Write
    slot: int
    written: Written


class SendingLeg(Leg):
    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        self._want: Want | None = None
        self._layers_cut = 0
        self._cuts: deque[_Cut] = deque()  # Asked for, and not yet written.
        self._grants: deque[int] = deque()  # For the first of those.
        self._flights: deque[_Flight] = deque()
        self._quiet_from = 0.0  # Set if a write is lost, since it may yet land in part.

    def attach(self, peer: Peer, share: Share) -> None:
        self.peer, self.attached = peer, True
        key = self.job.request.key
        peer.withdrawn.pop(key, None)
        if want := peer.wanted.pop(key, None):
            self.begin(want)
        elif decided := peer.decided.pop(key, None):
            self.begin(decided[0])
            self.hear(decided[1])
        else:
            peer.offered[key] = self

    def begin(self, want: Want) -> None:
        self._want, self.peer.sending[want.serial] = want, self
        share, ours = _share_of(want), self.job.request.num_tokens
        if want.num_tokens != ours:
            self.job.fail(f"{self.name!r} expects {want.num_tokens} tokens, but {ours} were sent")
        elif len({want.scales, self.home.digest_scales(share)} - {""}) > 1:
            self.job.fail(f"the static scales differ from those of {self.name!r}")
        else:
            try:
                self._lay_out(share, want.first_token)
            except Exception as error:
                self.job.fail(error)
        self.job.wake()

    def take_grant(self, slot: int) -> None:
        if slot >= NUM_SLOTS:
            raise ProtocolError(f"slot {slot} was granted, but there are only {NUM_SLOTS}")
        if len(self._grants) == len(self._cuts):
            raise ProtocolError("a slot was granted that was not asked for")
        self._grants.append(slot)
        self.job.wake()

    def hear(self, verdict: Verdict) -> None:
        if verdict.reason:
            self.job.fail(f"{self.name!r} gave up: {verdict.reason}")
        elif not self.reason:
            if self._layers_cut < len(self.share.layers) or self._cuts or self._flights:
                self.job.fail(f"{self.name!r} reported success before all was sent")
                return
            self.succeeded = time.monotonic()
            del self.peer.sending[verdict.serial]
            self.job.wake()

    def give_up(self, reason: str) -> None:
        self.reason, key = reason, self.job.request.key
        if self._want:
            self.peer.post(Stop(self._want.serial, reason, quiet=False))
        elif self.attached:
            del self.peer.offered[key]
            remember(self.peer.withdrawn, key, reason)

    @property
    def holdup(self) -> str:
        return "" if self._want else "has no matching recv"

    @property
    def is_busy(self) -> bool:
        if self.reason:
            return bool(self._want)
        return bool(self._grants or self._flights)

    @property
    def is_moving(self) -> bool:
        return bool(self.queued or self._flights)

    def step(self) -> bool:
        if not self._want:
            return False
        if self.reason:
            return self._wind_down(self._want)
        moved = self._ask(self._want) | self._announce()
        moved |= not self.reason and self._write(self._want)
        return (not self.reason and self._pack()) or moved

    def _ask(self, want: Want) -> bool:
        """Cut the layers that have become ready into bands, and each band into parcels."""
        first = self.share.layers.start - self.home.share.layers.start
        ready, before = min(self.job.layers_ready - first, len(self.share.layers)), len(self._cuts)
        if ready <= self._layers_cut:
            return False
        pieces = range(len(self.pieces))
        least = len(pieces) if want.layerwise or self.job.request.layerwise else 1
        room = min(self.home.staging.slot_bytes, self.peer.hello.slot_bytes)
        piece_bytes = self.section.capacity(1, self.job.request.packed, range(1))
        while self._layers_cut < ready:
            layers = range(self._layers_cut, ready)
            band = layers[: max(1, room // (least * piece_bytes))]
            if not (size := room // (len(band) * piece_bytes)):
                self.job.fail("one layer of a block does not fit a slot; raise staging_bytes")
                return True
            self._cuts += (_Cut(band, pieces[start : start + size]) for start in pieces[::size])
            self._layers_cut = band.stop
        self.peer.post(Ask(want.serial, len(self._cuts) - before))
        return True

    def _pack(self) -> bool:
        """One parcel a step, so that the first are on the wire while the next are queued."""
        staging = self.home.staging
        if len(self.queued) == len(self._grants):
            return False
        if (slot := staging.take(self.peer, sending=True)) is None:
            return False
        self._note_start()
        layers, pieces = self._cuts[len(self.queued)]
        ids, packed = self.pieces[pieces.start : pieces.stop], self.job.request.packed
        try:
            with span("transfer.pack"):
                parcel = pack(self.section, ids, staging.slots[slot], layers=layers, packed=packed)
            self.queued.append(Queued(parcel, slot))
        except Exception as error:
            staging.give_back(slot)
            self.job.fail(error)
        return True

    def _write(self, want: Want) -> bool:
        before = len(self.queued)
        while len(self._flights) < MAX_WRITES and self.queued:
            parcel, slot = self.queued[0]
            if not parcel.event.done():
                break
            source = self.home.staging.slots[slot][: parcel.nbytes]
            offset = self._grants[0] * self.peer.hello.slot_bytes
            try:
                with span("transfer.write"):
                    write = self.home.wire.write(source, self.peer.hello.card, offset)
            except ConnectionError as error:
                self._lose_write(error)
                break
            self.queued.popleft()
            self._grants.popleft()
            layers, pieces = self._cuts.popleft()
            extent = layers.start, layers.stop, pieces.start, pieces.stop
            written = Written(want.serial, *extent, parcel.nbytes, self.job.request.packed)
            self._flights.append(_Flight(write, slot, written))
        return len(self.queued) < before

    def _announce(self) -> bool:
        before = len(self._flights)
        while self._flights and self._has_ended(self._flights[0].write):
            _, slot, written = self._flights.popleft()
            self.home.staging.give_back(slot)
            if not self.reason:
                self.link_bytes += written.nbytes
                self.peer.post(written)
        return len(self._flights) < before

    def _has_ended(self, write: Write) -> bool:
        try:
            if write.done():
                return True
        except ConnectionError as error:
            self._lose_write(error)
            return True
        if is_lost := time.monotonic() >= self.peer.silent_from:
            self._quiet_from = self.peer.silent_from
        return is_lost

    def _lose_write(self, error: ConnectionError) -> None:
        self._quiet_from = time.monotonic() + GRACE_SECONDS
        self.job.fail(f"writing to {self.name!r} failed: {error}")

    def _wind_down(self, want: Want) -> bool:
        moved = self._announce()
        while self.queued and self.queued[0].parcel.event.done():
            self.home.staging.give_back(self.queued.popleft().slot)
            moved = True
        if self.queued or self._flights or time.monotonic() < self._quiet_from:
            return moved
        self.peer.post(
            Stop(want.serial, self.reason, quiet=True, lost_write=bool(self._quiet_from))
        )
        del self.peer.sending[want.serial]
        self._want = None
        return True


def _share_of(want: Want) -> Share:
    share = Share(range(want.first_layer, want.end_layer), range(want.first_head, want.end_head))
    return share if all(share) else NOTHING


def hear_receiver(peer: Peer, held: Share, message: Want | Grant | Verdict) -> None:
    """A message for a transfer that we have ended has crossed our Stop, and is dropped."""
    leg = peer.sending.get(message.serial)
    match message:
        case Want():
            if leg or message.request in peer.wanted:
                raise ProtocolError(f"request {message.request!r} is wanted twice at once")
            _hear_want(peer, held, message)
        case Grant() if leg and not leg.reason:
            leg.take_grant(message.slot)
        case Verdict() if leg:
            leg.hear(message)
        case Verdict() if (want := peer.wanted.get(message.request)) and (
            want.serial == message.serial
        ):
            remember(peer.decided, want.request, (peer.wanted.pop(want.request), message))


def _hear_want(peer: Peer, held: Share, want: Want) -> None:
    if (share := _share_of(want)).overlap(held) != share:
        raise ProtocolError(f"{share} is wanted, but this endpoint holds {held}")
    if want.first_token % peer.piece_tokens or want.first_token > want.num_tokens:
        raise ProtocolError(f"token {want.first_token} does not start a block of the request")
    if len(peer.wanted) >= MAX_SESSIONS:
        raise ProtocolError(f"over {MAX_SESSIONS:,} requests are wanted at once")
    peer.decided.pop(want.request, None)
    if leg := peer.offered.pop(want.request, None):
        leg.begin(want)
    elif reason := peer.withdrawn.pop(want.request, None):
        peer.post(Stop(want.serial, reason, quiet=True))
    else:
        peer.wanted[want.request] = want
