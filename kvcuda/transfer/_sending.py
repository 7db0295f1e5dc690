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
class _Flight:
    """A parcel, from when its gather is queued until it has landed."""

    parcel: ParcelExtent
    own_buffer: int
    their_buffer: int
    write: WireWrite | None = None


def share_of(want: Want) -> Share:
    share = Share(range(want.first_layer, want.end_layer), range(want.first_head, want.end_head))
    return share if all(share) else NOTHING


class SendingTransfer(PeerTransfer):
    def __init__(self, session: OwningSession, name: str, index: int) -> None:
        super().__init__(session, name, index)
        self.want: Want | None = None  # Once it is matched with a receive.
        self._packed = session.args.packed and self.group.is_packable
        self._layers_cut, self._has_left = 0, False
        self._parcels: list[ParcelExtent] = []  # By number.
        self._unsent: deque[ParcelExtent] = deque()
        self._grants: deque[int] = deque()
        self._flights: deque[_Flight] = deque()
        self._has_lost_write = False

    def attach(self, peer: Peer, on_leave: Callable[[SendingTransfer], None]) -> None:
        self.peer, self.attached, self._on_leave = peer, True, on_leave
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
                f"{self.name!r} expects {want.num_tokens} tokens, but {kv.num_tokens} were sent"
            )
        if len({want.prompt, kv.prompt} - {0}) > 1:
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

    def hear(self, verdict: Verdict) -> None:
        if verdict.reason:
            self.session.fail(f"{self.name!r} gave up: {verdict.reason}")
        elif verdict.alone and not (self.want and self.want.prompt and self.session.kv.prompt):
            self.session.fail(
                f"{self.name!r} needed nothing, and its recv had ended; without the tokens, this "
                "send cannot be told from a new request with the same id"
            )
        elif self._layers_cut < len(self.share.layers) or self._unsent or self._flights:
            self.session.fail(f"{self.name!r} reported success before all was sent")
        elif not self.reason:
            self.succeeded = time.monotonic()
            self._leave()
            self.session.wake()

    def stop(self, reason: str) -> None:
        self.reason = reason
        if self.want:
            self.staging.stop_waiting(self._holder, self.session.wake)
            self.peer.post(Stop(self.want.serial, reason, quiet=False))
        elif self.attached:
            self._leave()

    @property
    def holdup(self) -> str:
        return "" if self.want else "has no matching recv"

    @property
    def is_moving(self) -> bool:
        return bool(self._flights)

    def block_work(self) -> Iterator[Event]:
        events = (self.staging.buffers[flight.own_buffer].event for flight in self._flights)
        return (event for event in events if not event.done())

    def awaited(self) -> Iterator[Event]:
        """A write follows its gather, but a session that has failed waits only for the gather."""
        for flight in self._flights:
            gathered, write = self.staging.buffers[flight.own_buffer].event, flight.write
            awaits_gather = not is_retired(gathered) if self.reason else not write
            if awaits_gather:
                yield gathered
            elif write and write.event:
                yield write.event

    def step(self) -> None:
        if not self.want or self._has_left:
            return
        self._land(self.want)
        if not self.reason:
            self._cut(self.want)
            self._gather(self.want)
            for flight in self._flights:
                if self._packed and not flight.write and not self._write(flight):
                    break
        if self.reason:
            self._wind_down(self.want)

    def _cut(self, want: Want) -> None:
        """Cut the layers that have become ready into bands, and each band into parcels."""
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
            self._flights.append(flight := _Flight(parcel, taken[0], self._grants.popleft()))
            if not self._packed:
                self._write(flight)
            if not self._unsent and self._layers_cut == len(self.share.layers):
                self._linger()

    def _write(self, flight: _Flight) -> bool:
        """Hand a parcel to the wire. A packed one must wait until its size is known."""
        buffer, hello = self.staging.buffers[flight.own_buffer], self.peer.hello
        if self.reason or (self._packed and not buffer.event.done()):
            return False
        offset = flight.their_buffer * hello.buffer_bytes
        try:
            with span("transfer.write"):
                flight.write = self.session.resources.wire.write(
                    buffer.memory, buffer.nbytes, buffer.event, hello.card, offset
                )
        except ConnectionError as error:
            self.session.fail(f"writing to {self.name!r} failed: {error}")
        return bool(flight.write)

    def _land(self, want: Want) -> None:
        """Announce the leading parcels that have landed, and free their buffers."""
        while self._flights:
            flight = self._flights[0]
            buffer, write, parcel = (
                self.staging.buffers[flight.own_buffer],
                flight.write,
                flight.parcel,
            )
            if not ((write.done() if write else self.reason) and buffer.event.done()):
                return
            if write and write.is_lost:
                self._has_lost_write = True
                self.session.fail(f"writing to {self.name!r} failed: NIXL could not write")
            elif not self.reason:
                extent = (
                    parcel.layers.start,
                    parcel.layers.stop,
                    parcel.pieces.start,
                    parcel.pieces.stop,
                )
                payload = buffer.nbytes, self._packed, buffer.checksum & MAX_NUMBER
                self.peer.post(
                    Written(want.serial, flight.their_buffer, parcel.number, *extent, *payload)
                )
                self.link_bytes += buffer.nbytes
            self.staging.give_back(self._flights.popleft().own_buffer)

    def _wind_down(self, want: Want) -> None:
        for flight in self._flights:
            if flight.write:
                flight.write.cancel(self.peer.is_cut_off or self._has_lost_write)
        self._land(want)
        if self._flights:
            return
        if self._has_lost_write:
            self.session.resources.wire.forget(self.peer.hello.card)
        self.peer.post(Stop(want.serial, self.reason, True, self._has_lost_write))
        self._leave()

    def _leave(self) -> None:
        self._has_left = True
        self._on_leave(self)
