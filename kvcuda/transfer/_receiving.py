"""The receiver's side of a transfer: grant buffers, scatter what was written, and verify it.

A sender writes only to staging, so the receiver can give up without the sender's help: it scatters
nothing more, and takes its buffers back once the sender has stopped or the connection has closed.
A write that lands later still damages another parcel, which fails its checksum and is sent again.
"""

from __future__ import annotations

import itertools
import logging
import random
import time
from collections import Counter, deque
from collections.abc import Iterator

from ..core._stream import Event
from ..metrics._trace import span
from ._peer import Peer
from ._peer_transfer import OwningSession, ParcelExtent, PeerTransfer, seed_of
from ._protocol import MAX_NUMBER, Ask, Grant, ProtocolError, Resend, Stop, Verdict, Want, Written
from ._session_args import Failure
from ._shard import Share
from ._staging import AHEAD, StagingHolder, as_mask

MAX_RESENDS = 3  # Of one parcel.

log = logging.getLogger("kvcuda.transfer")

_serials = itertools.count()
_seeds = random.Random()  # Its own generator, since the user may have seeded the global one.


class ReceivingTransfer(PeerTransfer):
    def __init__(self, session: OwningSession, name: str, index: int) -> None:
        super().__init__(session, name, index)
        self.grants: set[int] = set()  # The buffers that the peer may write to.
        self.first_token = self.part.first_token
        self._has_been_asked = False
        self._num_asked = self._num_granted = self._num_written = 0
        # Parcels that wait for the user's stream.
        self._landed: deque[tuple[ParcelExtent, Written]] = deque()
        self._scattering: deque[tuple[ParcelExtent, Written]] = deque()
        # Parcels come band by band of layers, and in each band in order of tokens.
        self._last_written = self._last_valid = ParcelExtent(-1, range(0), range(0))
        # By number: good parcels that came after a damaged one, and the damaged ones.
        self._verified: dict[int, ParcelExtent] = {}
        self._damaged: dict[int, ParcelExtent] = {}
        self._resends = Counter[int]()
        # A failure that came after the last parcel. It counts only if a parcel proves damaged.
        self._late_failure: tuple[object, Failure] | None = None

    def attach(self, peer: Peer, transfers: dict[int, ReceivingTransfer], share: Share) -> None:
        """Send the Want. `transfers` lists this one by serial until all its buffers are back."""
        args, kv, self.peer = self.session.args, self.session.kv, peer
        # A window's sender may have dropped all its blocks before the one that has `live_token`.
        their_size = peer.hello.groups[self.index].block_size
        if self.part.live_token > self.first_token:
            self.first_token = max(
                self.first_token, self.part.live_token // their_size * their_size
            )
        self._lay_out(share, self.first_token)
        self._serial, self._seed = next(_serials), _seeds.getrandbits(32)
        self._holder, self.attached = StagingHolder(peer, is_sending=False), True
        self._transfers, transfers[self._serial] = transfers, self
        layers, heads = self.share
        extent = layers.start, layers.stop, heads.start, heads.stop
        tokens = self.first_token, kv.num_tokens
        scales = self.group.digest_scales(self.share) if self.nbytes else ""
        ahead = 0 if self.reason else self._grant(AHEAD, -(-self.nbytes // self._buffer_bytes))
        what = self._serial, args.key, self.index, *extent, *tokens, args.layerwise
        peer.post(Want(*what, scales, kv.prompt, self._seed, ahead))

    def handle(self, message: Ask | Written | Stop) -> None:
        self.session.wake()
        match message:
            case Stop():
                self.fail(f"{self.name!r} gave up: {message.reason}")
                if message.writes_ended:
                    self._reclaim(is_exposed=message.lost_write)
            case Ask():
                self._has_been_asked = True
                self._num_asked += message.parcels
                most = self.nbytes and len(self.pieces) * len(self.share.layers)
                if self._num_asked - self._resends.total() > most:
                    raise ProtocolError(
                        f"{self._num_asked:,} parcels are more than the request has"
                    )
                if self.grants:
                    self._note_start()
            case Written() if not self.reason:
                parcel = self._read_parcel(message)
                self.grants.remove(message.buffer_id)
                self._num_written += 1
                self._landed.append((parcel, message))
                self._scatter_landed()  # At once: a Stop in the same frame would discard it.

    def _read_parcel(self, written: Written) -> ParcelExtent:
        band = range(written.first_layer, written.end_layer)
        parcel = ParcelExtent(written.number, band, range(written.first_piece, written.end_piece))
        if written.buffer_id not in self.grants:
            raise ProtocolError("a parcel was written with no buffer granted")
        is_resent = self._damaged.get(parcel.number) == parcel
        if not (is_resent or self._is_next(parcel)):
            raise ProtocolError(f"a parcel is out of order or out of range: {written}")
        if written.nbytes > self.staging.buffer_bytes:
            raise ProtocolError(f"a parcel has {written.nbytes:,} bytes, more than a buffer")
        least, most = self.pieces.section.sizes(len(band), len(parcel.pieces), written.packed)
        if not least <= written.nbytes <= most or written.packed > self.group.is_packable:
            raise ProtocolError(f"a parcel is malformed: {written}")
        if is_resent:
            del self._damaged[parcel.number]
        else:
            self._last_written = parcel
        return parcel

    def _is_next(self, parcel: ParcelExtent) -> bool:
        """Whether the parcel continues the last one's band of layers, or starts the next band."""
        last = self._last_written
        first = last.pieces.stop % len(self.pieces)
        return (
            parcel.number == last.number + 1
            and self._layers_of(last)
            == parcel.layers.start
            < parcel.layers.stop
            <= len(self.share.layers)
            and first == parcel.pieces.start < parcel.pieces.stop <= len(self.pieces)
            and (not first or parcel.layers == last.layers)
        )

    def _layers_of(self, last: ParcelExtent) -> int:
        """How many layers are complete once the parcels up to `last` have arrived."""
        is_whole = not last.pieces or last.pieces.stop == len(self.pieces)
        return last.layers.stop if is_whole else last.layers.start

    def has_layer(self, layer: int) -> bool:
        """Whether this peer's share of `layer`, numbered as in the whole model, is verified."""
        return self.attached and layer not in self.share.layers[self._layers_of(self._last_valid) :]

    def valid_tokens(self) -> int:
        """How many of the request's first tokens lack nothing from this peer."""
        kv, last = self.session.kv, self._last_valid
        if self._layers_of(last) == len(self.share.layers):
            return kv.num_tokens
        if last.layers.stop == len(self.share.layers) and self.part.is_chain:
            return self.first_token + last.pieces.stop * self.piece_tokens
        return kv.num_cached

    @property
    def is_done_with_peer(self) -> bool:
        has_all = self.attached and self._layers_of(self._last_written) == len(self.share.layers)
        return has_all and not self._damaged

    def fail(self, cause: object, status: Failure = "failed") -> None:
        super().fail(cause, status)
        self._late_failure = self._late_failure or (cause, status)
        self.session.wake()

    def stop(self, reason: str) -> None:
        self.reason = reason
        while self._landed:
            self.staging.give_back(self._landed.pop()[1].buffer_id)
        if self.attached:
            self.staging.stop_waiting(self._holder, self.session.wake)
            self.peer.post(Verdict(self._serial, reason))

    @property
    def holdup(self) -> str:
        if self._num_asked > self._num_granted and not self.is_moving:
            return "waits for a staging buffer here"
        return "" if self._num_asked else "has no matching send, or nothing ready"

    @property
    def is_moving(self) -> bool:
        return bool(self._scattering or (self.grants and self._num_asked > self._num_written))

    def block_work(self) -> Iterator[Event]:
        return (self.staging.buffers[written.buffer_id].event for _, written in self._scattering)

    def step(self) -> None:
        if not self.attached or self._serial not in self._transfers:
            return
        self._verify()
        self._scatter_landed()
        if self.session.layers_ready[self.index] and not (self.reason or self.is_done_with_peer):
            self._grant_asked()
        if self.is_done_with_peer and not (self.reason or self._landed or self._scattering):
            self._succeed()
        if self.peer.is_cut_off:
            self._reclaim(is_exposed=not self.peer.has_said_goodbye)
        if (self.reason or self.succeeded) and not (self.grants or self._scattering):
            del self._transfers[self._serial]

    def _grant(self, holder: StagingHolder, most: int) -> int:
        buffer_ids = self.staging.take(holder, most)
        self.grants.update(buffer_ids)
        self._num_granted += len(buffer_ids)
        return as_mask(buffer_ids)

    def _grant_asked(self) -> None:
        if mask := self._grant(self._holder, self._num_asked - self._num_granted):
            self._note_start()
            self.peer.post(Grant(self._serial, mask))
        if self._num_asked > self._num_granted:
            self.staging.wait(self._holder, self.session.wake)

    def _scatter_landed(self) -> None:
        while self._landed and self.session.layers_ready[self.index]:
            self._scatter(*self._landed.popleft())

    def _scatter(self, parcel: ParcelExtent, written: Written) -> None:
        layers, seed = self._in_cache(parcel.layers), seed_of(self._seed, parcel)
        try:
            with span("transfer.unpack"):
                self.staging.buffers[written.buffer_id].scatter(
                    self.pieces, parcel.pieces, layers, seed, written.packed, written.nbytes
                )
        except Exception as error:
            self.staging.give_back(written.buffer_id)
            self._damaged[parcel.number] = parcel
            self.session.fail(error)
            return
        self._scattering.append((parcel, written))
        self.link_bytes += written.nbytes
        if self.is_done_with_peer and not self._landed:
            self._linger()

    def _verify(self) -> None:
        while self._scattering:
            parcel, written = self._scattering[0]
            if not (buffer := self.staging.buffers[written.buffer_id]).event.done():
                return
            self._scattering.popleft()
            self.staging.give_back(written.buffer_id)
            if buffer.checksum & MAX_NUMBER != written.checksum:
                self._ask_again(parcel)
                continue
            self._verified[parcel.number] = parcel
            while following := self._verified.pop(self._last_valid.number + 1, None):
                self._last_valid = following

    def _ask_again(self, parcel: ParcelExtent) -> None:
        request_id = self.session.args.request_id
        log.warning("a parcel of request %r from %r failed its checksum", request_id, self.name)
        self._damaged[parcel.number] = parcel
        if self._late_failure:
            self.session.fail(*self._late_failure)
        elif self._resends[parcel.number] == MAX_RESENDS:
            self.session.fail(
                f"a parcel from {self.name!r} failed its checksum {MAX_RESENDS + 1} times"
            )
        elif not self.reason:
            self._resends[parcel.number] += 1
            self._num_asked += 1
            self.peer.post(Resend(self._serial, parcel.number))

    def _succeed(self) -> None:
        """Send the verdict. A receive that needs nothing waits first for its send or its alarm.

        Otherwise a send that came after the verdict could be a new request's with the same id.
        """
        kv = self.session.kv
        is_alone = kv.num_cached == kv.num_tokens and not self._has_been_asked
        if is_alone and not self._late_failure:
            return
        self.succeeded = time.monotonic()
        self.peer.post(Verdict(self._serial, "", is_alone))
        self._reclaim(is_exposed=False)

    def _reclaim(self, *, is_exposed: bool) -> None:
        """Take back the granted buffers. `is_exposed` says that a write may still reach them."""
        self.staging.is_exposed |= is_exposed and bool(self.grants) and not self.is_done_with_peer
        while self.grants:
            self.staging.give_back(self.grants.pop())
