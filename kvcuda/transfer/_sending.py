"""The sender's side of a transfer: cut it into parcels, then gather, write and announce them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..core._stream import Event, is_retired
from ..metrics._trace import span
from ._peer import Peer
from ._peer_transfer import OwningSession, ParcelExtent, PeerTransfer, seed_of
from ._protocol import MAX_NUMBER, Ask, ProtocolError, Stop, Verdict, Want, Written
from ._shard import NOTHING, Share
from ._staging import NUM_BUFFERS, StagingHolder, from_mask
from ._transport import WireWrite


@dataclass(slots=True)
class _ParcelInFlight:
    """A parcel, from when its gather is queued until it has landed."""

    parcel: ParcelExtent
    own_buffer: int
    their_buffer: int
    write: WireWrite | None = None


def share_of(want: Want) -> Share:
    share = Share(range(want.first_layer, want.end_layer), range(want.first_head, want.end_head))
    return share if all(share) else NOTHING


class SendingTransfer(PeerTransfer):
    """Each parcel needs two staging buffers: our own to gather into, and one of the peer's."""

    def __init__(self, session: OwningSession, name: str, index: int) -> None:
        super().__init__(session, name, index)
        self.want: Want | None = None  # Set once the send is matched with a receive.
        self._packed = session.args.packed and self.group.is_packable
        self._layers_cut, self._is_detached = 0, False
        self._parcels: list[ParcelExtent] = []  # By number.
        self._unsent: deque[ParcelExtent] = deque()
        self._grants: deque[int] = deque()  # The peer's buffers that we may write to.
        self._in_flight: deque[_ParcelInFlight] = deque()
        self._has_lost_write = False

    def attach(self, peer: Peer, on_detach: Callable[[SendingTransfer], None]) -> None:
        self.peer, self.attached, self._on_detach = peer, True, on_detach
        self._holder = StagingHolder(peer, is_sending=True)

    def begin(self, want: Want) -> None:
        self.want = want
        self.session.wake()
        try:
            self._require_match(want)
            self._lay_out(share_of(want), want.first_token)
            self.take_grants(want.buffer_mask)
        except Exception as error:
            self.session.fail(error)
            return
        if self.share == NOTHING:
            self.peer.post(Ask(want.serial, 0))

    def _require_match(self, want: Want) -> None:
        kv, share = self.session.kv, share_of(want)
        if want.num_tokens != kv.num_tokens:
            raise ValueError(
                f"{self.name!r} expects {want.num_tokens} tokens, but {kv.num_tokens} were sent; "
                "send and recv need the same num_tokens"
            )
        if want.prompt and kv.prompt and want.prompt != kv.prompt:
            raise ValueError(f"{self.name!r} expects the KV of other tokens or extras")
        if share == NOTHING:
            return
        if len({want.scales, self.group.digest_scales(share)} - {""}) > 1:
            raise ValueError(f"the static scales differ from those of {self.name!r}")
        if want.first_token < self.part.live_token:
            raise ValueError(
                f"{self.name!r} expects tokens from {want.first_token}, but the window has left "
                f"those before {self.part.live_token}"
            )

    def take_grants(self, mask: int) -> None:
        if mask >> NUM_BUFFERS or len(self._grants) + mask.bit_count() > NUM_BUFFERS:
            raise ProtocolError(f"more buffers were granted than the {NUM_BUFFERS} that there are")
        self._grants += from_mask(mask)
        self.session.wake()

    def resend(self, number: int) -> None:
        if number >= len(self._parcels) or self._parcels[number] in self._unsent:
            raise ProtocolError(f"parcel {number} is wanted again before it was sent")
        self._unsent.appendleft(self._parcels[number])
        self.session.wake()

    def handle(self, verdict: Verdict) -> None:
        if verdict.reason:
            self.session.fail(f"{self.name!r} gave up: {verdict.reason}")
        elif verdict.alone and not (self.want and self.want.prompt and self.session.kv.prompt):
            self.session.fail(
                f"{self.name!r} needed nothing, and its recv had ended; without the tokens, this "
                "send cannot be told from a new request with the same id"
            )
        elif self._layers_cut < len(self.share.layers) or self._unsent or self._in_flight:
            self.session.fail(f"{self.name!r} reported success before all was sent")
        elif not self.reason:
            self.succeeded = time.monotonic()
            self._detach()
            self.session.wake()

    def stop(self, reason: str) -> None:
        self.reason = reason
        if self.want:
            self.staging.stop_waiting(self._holder, self.session.wake)
            self.peer.post(Stop(self.want.serial, reason, writes_ended=False))
        elif self.attached:
            self._detach()

    @property
    def holdup(self) -> str:
        return "" if self.want else "has no matching recv"

    @property
    def is_moving(self) -> bool:
        return bool(self._in_flight)

    def block_work(self) -> Iterator[Event]:
        events = (self.staging.buffers[flight.own_buffer].event for flight in self._in_flight)
        return (event for event in events if not event.done())

    def awaited(self) -> Iterator[Event]:
        """For each parcel, the end of its write, or of its gather if the engine must act on that.

        A packed parcel's write needs the size from its gather. And a session that has failed can
        end as soon as its gathers have stopped reading its blocks.
        """
        for flight in self._in_flight:
            gathered, write = self.staging.buffers[flight.own_buffer].event, flight.write
            awaits_gather = not is_retired(gathered) if self.reason else not write
            if awaits_gather:
                yield gathered
            elif write and write.event:
                yield write.event

    def step(self) -> None:
        if not self.want or self._is_detached:
            return
        self._announce_landed(self.want)
        if not self.reason:
            self._cut(self.want)
            self._gather(self.want)
            for flight in self._in_flight:  # Packed parcels wait here for their size, in order.
                if self._packed and not flight.write and not self._write(flight):
                    break
        if self.reason:
            self._wind_down(self.want)

    def _cut(self, want: Want) -> None:
        """Cut the layers that have become ready into bands, and each band into parcels.

        A band has as many layers as fit a buffer with `least` pieces. A layer-wise transfer keeps
        all pieces together where it can, so that its first layers are whole soonest.
        """
        first, before = self.share.layers.start - self.group.share.layers.start, len(self._parcels)
        published, total = self.session.layers_ready[self.index], self.group.layout.num_layers
        ready = min(published - first, len(self.share.layers))
        if ready <= self._layers_cut or (self.group.is_state and published < total):
            return  # A state is copied once, with its last layer.
        pieces, room = range(len(self.pieces)), self._buffer_bytes
        least = len(pieces) if want.layerwise or self.session.args.layerwise else 1
        _, piece_bytes = self.pieces.section.sizes(1, 1, self._packed)
        while self._layers_cut < ready:
            band = range(self._layers_cut, ready)[: max(1, room // (least * piece_bytes))]
            if not (size := room // (len(band) * piece_bytes)):
                self.session.fail("one layer of a block does not fit a buffer; raise staging_bytes")
                return
            for start in pieces[::size]:
                self._parcels.append(
                    ParcelExtent(len(self._parcels), band, pieces[start : start + size])
                )
            self._layers_cut = band.stop
        self._unsent += self._parcels[before:]
        self.peer.post(Ask(want.serial, len(self._parcels) - before))

    def _gather(self, want: Want) -> None:
        while self._unsent and self._grants and not self.reason:
            if not (taken := self.staging.take(self._holder, 1)):
                self.staging.wait(self._holder, self.session.wake)
                return
            self._note_start()
            parcel, buffer = self._unsent.popleft(), self.staging.buffers[taken[0]]
            layers, seed = self._in_cache(parcel.layers), seed_of(want.seed, parcel)
            try:
                with span("transfer.pack"):
                    buffer.gather(self.pieces, parcel.pieces, layers, seed, self._packed)
            except Exception as error:
                self.staging.give_back(taken[0])
                self.session.fail(error)
                return
            self._in_flight.append(
                flight := _ParcelInFlight(parcel, taken[0], self._grants.popleft())
            )
            if not self._packed:
                self._write(flight)
            if not self._unsent and self._layers_cut == len(self.share.layers):
                self._linger()

    def _write(self, flight: _ParcelInFlight) -> bool:
        """Hand a parcel to the wire. A packed one must wait until its size is known."""
        buffer, hello = self.staging.buffers[flight.own_buffer], self.peer.hello
        if self.reason or (self._packed and not buffer.event.done()):
            return False
        offset = flight.their_buffer * hello.buffer_bytes
        try:
            with span("transfer.write"):
                flight.write = self.session.resources.wire.write(
                    buffer.memory, buffer.nbytes, buffer.event, hello.wire_address, offset
                )
        except ConnectionError as error:
            self.session.fail(f"writing to {self.name!r} failed: {error}")
        return bool(flight.write)

    def _announce_landed(self, want: Want) -> None:
        """Announce the leading parcels that have landed, and free their buffers."""
        while self._in_flight:
            flight = self._in_flight[0]
            buffer, write = self.staging.buffers[flight.own_buffer], flight.write
            has_write_ended = write.done() if write else bool(self.reason)
            if not (has_write_ended and buffer.event.done()):
                return
            if write and write.is_lost:
                self._has_lost_write = True
                self.session.fail(f"writing to {self.name!r} failed: NIXL could not write")
            elif not self.reason:
                number, layers, pieces = flight.parcel
                extent = layers.start, layers.stop, pieces.start, pieces.stop
                payload = buffer.nbytes, self._packed, buffer.checksum & MAX_NUMBER
                self.peer.post(Written(want.serial, flight.their_buffer, number, *extent, *payload))
                self.link_bytes += buffer.nbytes
            self.staging.give_back(self._in_flight.popleft().own_buffer)

    def _wind_down(self, want: Want) -> None:
        """After a failure, end the writes, and then tell the peer that its buffers are free."""
        for flight in self._in_flight:
            if flight.write:
                flight.write.cancel(self.peer.is_cut_off or self._has_lost_write)
        self._announce_landed(want)
        if self._in_flight:
            return
        if self._has_lost_write:
            self.session.resources.wire.forget(self.peer.hello.wire_address)
        self.peer.post(
            Stop(want.serial, self.reason, writes_ended=True, lost_write=self._has_lost_write)
        )
        self._detach()

    def _detach(self) -> None:
        self._is_detached = True
        self._on_detach(self)
