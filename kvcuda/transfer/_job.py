"""A session as the progress thread sees it. One leg's failure ends them all."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._protocol import as_reason
from ._receiving import ReceivingLeg
from ._sending import SendingLeg
from ._shard import NOTHING, choose_senders

if TYPE_CHECKING:
    from ..core._stream import Event
    from ..metrics._record import TransferRecord
    from ._home import Home
    from ._leg import Leg
    from ._peer import Peer

Failure = Literal["failed", "cancelled", "timed out"]

log = logging.getLogger("kvcuda.transfer")


class Request(NamedTuple):
    """A call's checked arguments. Times are `time.monotonic()`'s."""

    direction: Literal["send", "recv"]
    request_id: str | int
    peers: tuple[str, ...]
    blocks: NDArray[np.int64]
    num_tokens: int
    num_cached: int
    layerwise: bool
    packed: bool
    since: float
    timeout: float
    deadline: float

    @property
    def key(self) -> str:
        return str(self.request_id)


class Job:
    """Other threads only read it, and wait on `changed`."""

    def __init__(
        self, request: Request, home: Home, peers: Mapping[str, Peer], wake: Callable[[Job], None]
    ) -> None:
        self.request, self.home, self._peers, self._wake = request, home, peers, wake
        kind = SendingLeg if request.direction == "send" else ReceivingLeg
        self.legs: list[Leg] = [kind(self, name) for name in request.peers]
        self.gates: deque[tuple[Event, int]] = deque()  # After which so many layers may be touched.
        self.layers_ready = 0
        self.last_unpack: Event | None = None
        self.status: Literal["pending", "ok"] | Failure = "pending"
        self.reason, self._trusted = "", True
        self.records: list[TransferRecord] = []
        self.admitted = self.ended = False
        self.changed = threading.Condition()
        self.owner: object = None  # Keeps the endpoint open until the end.

    def wake(self) -> None:
        self._wake(self)

    def notify(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def add_gate(self, event: Event, num_layers: int) -> None:
        self.gates.append((event, num_layers))
        self.wake()

    def attach(self) -> None:
        """Start with the peers that are connected. A receiver must know them all to choose."""
        waiting = [leg for leg in self.legs if not leg.attached and leg.name in self._peers]
        shares = dict.fromkeys(self.request.peers, NOTHING)
        try:
            if self.request.direction == "recv" and not self.reason:
                if len(waiting) < len(self.legs):
                    return
                held = {name: self._peers[name].share for name in shares}
                shares = choose_senders(self.home.share, self.home.hello.tp_rank, held)
            for leg in waiting:
                if not leg.attached:  # A failure attaches the rest.
                    leg.attach(self._peers[leg.name], shares[leg.name])
        except Exception as error:
            self.fail(error)
        self.wake()
        self.notify()

    def fail(self, cause: object, status: Failure = "failed") -> None:
        """Give up, unless success no longer depends on anyone else."""
        if self.status != "pending" or all(leg.is_certain for leg in self.legs):
            return
        if isinstance(cause, Exception):
            log.debug("request %r failed", self.request.request_id, exc_info=cause)
        self.status, self.reason = status, as_reason(cause)
        self._trusted = all(leg.attached for leg in self.legs)
        self.attach()  # So that every connected peer is told.
        for leg in self.legs:
            if leg.succeeded is None:
                leg.give_up(self.reason)

    def abandon(self, reason: str) -> None:
        """The endpoint has failed, so not even what was queued can be trusted."""
        self.status, self.reason, self._trusted = "failed", reason, False
        for leg in self.legs:
            for parcel, _ in leg.queued:  # If the device still works, it is using the blocks.
                with contextlib.suppress(Exception):
                    parcel.event.synchronize()

    def time_out(self) -> None:
        late = [leg for leg in self.legs if not leg.is_certain]
        after = f"after {self.request.timeout:g} s"
        if absent := [leg.name for leg in late if leg.name not in self._peers]:
            self.fail(f"not connected to {', '.join(map(repr, absent))} {after}", "timed out")
        elif late:
            names, holdup = ", ".join(repr(leg.name) for leg in late), self._holdup(late)
            self.fail(f"not finished with {names} {after}{holdup and ': '}{holdup}", "timed out")

    def _holdup(self, late: list[Leg]) -> str:
        if self.gates:
            return "its stream is still busy"
        if self.layers_ready < (num_layers := self.home.cache.spec.num_layers):
            return f"{self.layers_ready} of {num_layers} layers were published"
        return next((f"{leg.name!r} {leg.holdup}" for leg in late if leg.holdup), "")

    def step(self) -> bool:
        """Returns whether anything happened."""
        moved = False
        while self.gates and (self.reason or self.gates[0][0].done()):
            self.layers_ready, moved = self.gates.popleft()[1], True
        for leg in self.legs:
            moved |= leg.step()
        if self.status == "pending" and all(leg.succeeded for leg in self.legs):
            self.status = "ok"
        return moved

    @property
    def is_busy(self) -> bool:
        waits_for_stream = bool(self.gates) and self.status == "pending"
        return waits_for_stream or any(leg.is_busy for leg in self.legs)

    @property
    def is_moving(self) -> bool:
        """Whether a parcel is under way."""
        return self.status == "pending" and any(leg.is_moving for leg in self.legs)

    @property
    def can_end(self) -> bool:
        """Not before the device has finished with the blocks."""
        return self.status != "pending" and not any(leg.queued for leg in self.legs)

    def has_queued(self, layers: range) -> bool:
        first = self.home.share.layers.start
        return all(
            isinstance(leg, ReceivingLeg) and leg.has_queued(first + layer)
            for leg in self.legs
            for layer in layers
        )

    def invalid_blocks(self) -> list[int]:
        request = self.request
        valid = [
            leg.valid_tokens() if self._trusted else request.num_cached
            for leg in self.legs
            if isinstance(leg, ReceivingLeg)
        ]
        if not valid or min(valid) >= request.num_tokens:
            return []
        return [*map(int, request.blocks[min(valid) // self.home.cache.spec.block_size :])]
