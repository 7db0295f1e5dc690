"""A session's state on the engine's thread: a transfer for each peer and group.

If one transfer fails, all do. The caller's handle to this state is a `TransferSession`.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from ..core._stream import Event, is_retired
from ..core._threads import Waiters
from ..metrics._record import TransferRecord
from ..prefix._batch_sequence import BatchSequence
from ._connections import Connection
from ._peer_transfer import PeerTransfer
from ._protocol import as_reason
from ._receiving import ReceivingTransfer
from ._resources import EndpointResources
from ._sending import SendingTransfer
from ._session_args import Failure, SessionArgs
from ._session_kv import SessionKV
from ._shard import NOTHING, choose_senders

ALONE_SECONDS = 2.0  # How long a receive that needs nothing waits for its send.

log = logging.getLogger("kvcuda.transfer")


class LayerGate(NamedTuple):
    """Once `events` have completed, group g's first `layers[g]` layers may be read or written."""

    events: list[Event]
    layers: tuple[int, ...]


class SessionState:
    """Only the engine's thread changes it. Other threads read it, and wait on `changed`."""

    def __init__(
        self,
        args: SessionArgs,
        kv: SessionKV,
        resources: EndpointResources,
        connections: Mapping[str, Connection],
        wake: Callable[[SessionState], None],
    ) -> None:
        self.args, self.kv, self.resources = args, kv, resources
        self._connections, self._wake = connections, wake
        self.is_for_batch = bool(kv.held and isinstance(kv.held.seq, BatchSequence))
        groups = range(len(resources.groups))
        places = [(name, group) for name in args.peers for group in groups]
        is_send = args.direction == "send"
        self._sending = [SendingTransfer(self, *place) for place in places if is_send]
        self._receiving = [ReceivingTransfer(self, *place) for place in places if not is_send]
        self.transfers: list[PeerTransfer] = [*self._sending, *self._receiving]
        self.gates: deque[LayerGate] = deque()
        self.layers_ready = [0 for _ in groups]
        self.status: Literal["pending", "ok"] | Failure = "pending"
        self.reason = ""  # Why the session failed, or empty.
        self._trusted = True  # Whether the parcels that were verified count after a failure.
        # The engine rings the alarm at `alarm`, and spins on the session until `lingers_until`.
        self.alarm, self.lingers_until = args.deadline, 0.0
        if not is_send and kv.num_cached == kv.num_tokens:
            self.alarm = min(self.alarm, time.monotonic() + ALONE_SECONDS)
        self.records: list[TransferRecord] = []
        self.admitted = self._ended = False
        self.changed = Waiters()
        self.owner: object = None  # The Endpoint, kept alive until the session ends.

    @property
    def ended(self) -> bool:
        """Turns true together with `held.outcome`, so that `done()` and a Batch's `poll` agree."""
        held = self.kv.held
        return self._ended or bool(held and held.outcome)

    def wake(self) -> None:
        self._wake(self)

    def notify(self) -> None:
        self.changed.notify_all()

    def add_gate(self, gate: LayerGate) -> None:
        self.gates.append(gate)
        self.wake()

    def attach(self) -> None:
        """Start the transfers whose peers are connected."""
        try:
            for transfer in self._sending:
                if not transfer.attached and transfer.name in self._connections:
                    self._connections[transfer.name].outgoing.offer(transfer)
            self._attach_receiving()
        except Exception as error:
            self.fail(error)
        self.wake()

    def _attach_receiving(self) -> None:
        """A receive starts once all its peers are connected, since it must choose among them.

        A receive that has failed attaches to any peer that is connected, only to tell it so.
        """
        waiting = [transfer for transfer in self._receiving if not transfer.attached]
        known = {transfer.name: self._connections.get(transfer.name) for transfer in waiting}
        if not (waiting and (self.reason or all(known.values()))):
            return
        chosen = []
        for index, group in enumerate(() if self.reason else self.resources.groups):
            held = tuple((name, each.peer.shares[index]) for name, each in known.items() if each)
            chosen.append(choose_senders(group.share, group.shard.tp_rank, held))
        for transfer in waiting:
            if connection := known[transfer.name]:
                share = chosen[transfer.index][transfer.name] if chosen else NOTHING
                transfer.attach(connection.peer, connection.incoming, share)

    def fail(self, cause: object, status: Failure = "failed") -> None:
        if self.status != "pending":
            return
        if isinstance(cause, Exception):
            log.debug("request %r failed", self.args.request_id, exc_info=cause)
        self.status, self.reason = status, as_reason(cause)
        self._trusted = all(transfer.attached for transfer in self.transfers)
        self.attach()  # So that every connected peer is told.
        for transfer in self.transfers:
            if transfer.succeeded is None:
                transfer.stop(self.reason)

    def abort(self, cause: object, status: Failure) -> None:
        """Fail, unless every transfer is done with its peer: the session is about to succeed."""
        for transfer in self.transfers:
            transfer.fail(cause, status)

    def abandon(self, reason: str) -> None:
        """The endpoint has failed, so not even what was verified can be trusted."""
        self.status, self.reason, self._trusted = "failed", reason, False
        with contextlib.suppress(Exception):  # If the device still works, it is using the blocks.
            for event in self._block_work():
                event.synchronize()

    def ring_alarm(self) -> None:
        """Time out, or let a receive that needs nothing stop waiting for its send."""
        is_early, self.alarm = self.alarm < self.args.deadline, math.inf
        late = [transfer for transfer in self.transfers if not transfer.is_done_with_peer]
        after = f"after {self.args.timeout:g} s"
        names = dict.fromkeys(transfer.name for transfer in late)
        if is_early and late:  # Such a receive is still waiting for a connection.
            self.alarm = min(time.monotonic() + ALONE_SECONDS, self.args.deadline)
        elif absent := [name for name in names if name not in self._connections]:
            self.abort(f"not connected to {', '.join(map(repr, absent))} {after}", "timed out")
        else:
            whom = f" with {', '.join(map(repr, names))}" if names else ""
            holdup = self._holdup(late)
            self.abort(f"not finished{whom} {after}{holdup and ': '}{holdup}", "timed out")

    def _holdup(self, late: list[PeerTransfer]) -> str:
        if self.gates:
            return "its stream is still busy"
        for index, group in enumerate(self.resources.groups):
            if (ready := self.layers_ready[index]) < (total := group.layout.num_layers):
                where = f" in group {index}" if len(self.resources.groups) > 1 else ""
                return f"{ready} of {total} layers were published{where}"
        return next(
            (f"{transfer.name!r} {transfer.holdup}" for transfer in late if transfer.holdup), ""
        )

    def step(self) -> None:
        while self.gates and (self.reason or all(map(Event.done, self.gates[0].events))):
            self.layers_ready = list(self.gates.popleft().layers)
        for transfer in self.transfers:
            transfer.step()
        if self.status == "pending" and all(transfer.succeeded for transfer in self.transfers):
            self.status = "ok"

    def awaited(self) -> Iterator[Event]:
        """The events after which `step` has more to do."""
        if self.gates and self.status == "pending":
            *others, last = self.gates[0].events
            yield next((event for event in others if not is_retired(event)), last)
        for transfer in self.transfers:
            yield from transfer.awaited()

    @property
    def is_moving(self) -> bool:
        """Whether a parcel is under way."""
        return any(transfer.is_moving for transfer in self.transfers)

    @property
    def can_end(self) -> bool:
        """A session ends only once the device has finished with its blocks."""
        return self.status != "pending" and not any(self._block_work())

    def _block_work(self) -> Iterator[Event]:
        return (event for transfer in self.transfers for event in transfer.block_work())

    def make_records(self) -> list[TransferRecord]:
        self.records = list(map(self._record, self.args.peers))
        return self.records

    def end(self) -> None:
        """Release the snapshots and the sequence's blocks, and wake the threads that wait."""
        for index, snapshot in self.kv.snapshots.items():
            group = self.resources.groups[index]
            # Reuse a snapshot only if the copy into it is known to have run.
            if self.status == "ok" and self.layers_ready[index] == group.layout.num_layers:
                group.give_back(snapshot)
        if held := self.kv.held:
            has_whole_blocks = all(
                transfer.first_token == transfer.part.first_token for transfer in self._receiving
            )
            held.end(self.valid_tokens(), has_whole_blocks)
        self._ended = True
        self.kv, self.owner = self.kv._replace(held=None, snapshots={}), None
        self.notify()

    def count_bytes(self, name: str) -> int:
        return sum(transfer.nbytes for transfer in self.transfers if transfer.name == name)

    def _record(self, name: str) -> TransferRecord:
        args = self.args
        transfers = [transfer for transfer in self.transfers if transfer.name == name]
        what = args.request_id, args.direction, name, self.count_bytes(name)
        link_bytes = sum(transfer.link_bytes for transfer in transfers)
        ends = [transfer.succeeded for transfer in transfers if transfer.succeeded]
        if len(ends) < len(transfers):
            return TransferRecord(*what, self.status, link_bytes=link_bytes)
        started = min(
            (transfer.started for transfer in transfers if transfer.started), default=max(ends)
        )
        delay_ms, duration_ms = (started - args.since) * 1e3, (max(ends) - started) * 1e3
        return TransferRecord(*what, "ok", delay_ms, duration_ms, link_bytes=link_bytes)

    def has_layer(self, index: int, layer: int) -> bool:
        in_model = self.resources.groups[index].share.layers[layer]
        return all(
            transfer.has_layer(in_model) for transfer in self._receiving if transfer.index == index
        )

    def valid_tokens(self) -> int:
        """How many of a receive's first tokens have all their KV."""
        kv = self.kv
        if not self._trusted:
            return kv.num_cached
        valid = min(
            (transfer.valid_tokens() for transfer in self._receiving), default=kv.num_tokens
        )
        # Windows and states are only sent as they are at the last token.
        is_usable = valid == kv.num_tokens or all(part.is_chain for part in kv.parts)
        return valid if is_usable else kv.num_cached

    def invalid_blocks(self) -> list[int]:
        """The blocks of the first group that a failed receive has left without their KV."""
        part, valid = self.kv.parts[0], self.valid_tokens()
        if not self._receiving or valid == self.kv.num_tokens:
            return []
        size = self.resources.groups[0].layout.block_size
        return part.blocks[max(valid - part.first_token, 0) // size :]
