"""The handle to one request's transfer."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

from ..core._integers import read_int
from ..metrics._record import TransferRecord
from ._protocol import as_reason

if TYPE_CHECKING:
    from ..core._stream import Event, StreamLike
    from ._engine import Engine
    from ._job import Job


class TransferError(RuntimeError):
    """A session has ended without success, and will not touch its blocks again.

    `status` is "failed", "cancelled" or "timed out". After a receive, `blocks` are those whose KV
    must be recomputed: always the request's last ones. After a send it is empty.
    """

    def __init__(self, message: str, status: str, blocks: list[int]) -> None:
        super().__init__(message, status, blocks)
        self.status, self.blocks = status, blocks

    def __str__(self) -> str:
        return str(self.args[0])


class TransferSession:
    """What `Endpoint.send` and `Endpoint.recv` return. It goes on whether or not it is polled."""

    def __init__(self, engine: Engine, job: Job, published: int) -> None:
        self._engine, self._job, self._published = engine, job, published
        self._num_layers = job.home.cache.spec.num_layers

    def __repr__(self) -> str:
        job = self._job
        status = job.status if job.ended else "pending"
        return f"TransferSession({job.request.direction}, {job.request.request_id!r}, {status})"

    def publish(self, num_layers: int, *, stream: StreamLike = None) -> None:
        """For a layer-wise send: the KV of the first `num_layers` layers is queued on `stream`."""
        job = self._job
        if job.request.direction != "send" or not job.request.layerwise:
            raise ValueError("publish() is for a send with layerwise=True")
        num_layers = read_int(num_layers, "num_layers", self._published, self._num_layers)
        event = mark(job, stream)
        self._published = num_layers
        self._engine.tell(partial(job.add_gate, event, num_layers))

    def layer(self, layer: int) -> Arrival:
        """One layer of a receive, for a stream to wait for."""
        if self._job.request.direction != "recv":
            raise ValueError("layer() is for a receive")
        layer = read_int(layer, "layer", 0, self._num_layers - 1)
        return Arrival(self, range(layer, layer + 1))

    def done(self) -> bool:
        """Whether it has ended, with success or not. Never blocks."""
        return self._job.ended

    def wait(self, timeout: float | None = None) -> None:
        """Block until it has ended, and raise its TransferError if it has one.

        After `timeout` seconds, raise TimeoutError; the session goes on.
        """
        if not self._block(self.done, read_timeout(timeout)):
            raise TimeoutError(f"the {self._job.request.direction} had not ended in {timeout} s")
        if error := self.error:
            raise error

    def cancel(self, reason: str = "cancelled") -> None:
        """End it and tell the peers why. On return its blocks are free to reuse.

        It waits only for work that this device has queued, never for a peer.
        """
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a string, not {type(reason)}")
        self._engine.tell(partial(self._job.fail, as_reason(reason), "cancelled"))
        self._block(self.done, math.inf)

    @property
    def error(self) -> TransferError | None:
        """None unless it has ended without success."""
        job = self._job
        if not (job.ended and job.reason):
            return None
        blocks = job.invalid_blocks()
        what = f"{job.request.direction} of request {job.request.request_id!r}"
        advice = f"; recompute its last {len(blocks)} blocks" if blocks else ""
        return TransferError(f"{what}: {job.reason}{advice}", job.status, blocks)

    @property
    def records(self) -> list[TransferRecord]:
        """One for each peer, in the order of the call. They are "pending" until it has ended."""
        job, request = self._job, self._job.request
        if job.ended:
            return list(job.records)
        what = request.request_id, request.direction
        return [TransferRecord(*what, leg.name, leg.nbytes) for leg in job.legs]

    def _block(self, until: Callable[[], bool], seconds: float) -> bool:
        self._engine.check_process()
        with self._job.changed:
            return self._job.changed.wait_for(until, min(seconds, threading.TIMEOUT_MAX))

    def _event_after(self, layers: range) -> Event | None:
        job = self._job
        self._block(lambda: job.ended or (job.has_queued(layers) and not job.reason), math.inf)
        if job.reason:
            self.wait()
        return job.last_unpack

    def _event_for_stream(self) -> Event | None:
        return self._event_after(range(self._num_layers))


class Arrival:
    """`stream.wait(arrival)` blocks the host until its unpacking is queued, or raises."""

    def __init__(self, session: TransferSession, layers: range) -> None:
        self._session, self._layers = session, layers

    def _event_for_stream(self) -> Event | None:
        return self._session._event_after(self._layers)


def mark(job: Job, stream: StreamLike) -> Event:
    caller = job.home.cache.device._timeline.resolve(stream)
    caller._refuse_capture("a transfer")
    return caller.record()


def read_timeout(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout is {timeout}, but must be 0 seconds or more")
    return float(timeout)
