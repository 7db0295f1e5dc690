"""The handle to one request's transfer."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

from ..core._integers import read_int
from ..metrics._record import TransferRecord
from ._engine import Engine
from ._protocol import as_reason
from ._session_kv import copy_states, read_stream
from ._session_state import LayerGate, SessionState

if TYPE_CHECKING:
    from ..core._stream import StreamLike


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

    def __init__(self, engine: Engine, state: SessionState, published: tuple[int, ...]) -> None:
        self._engine, self._state, self._published = engine, state, published

    def __repr__(self) -> str:
        state = self._state
        status = state.status if state.ended else "pending"
        return f"TransferSession({state.args.direction}, {state.args.request_id!r}, {status})"

    def publish(self, num_layers: int, *, stream: StreamLike = None, group: int = 0) -> None:
        """For a layer-wise send: the KV of a group's first `num_layers` is queued on `stream`."""
        state, published = self._state, list(self._published)
        if state.args.direction != "send" or not state.args.layerwise:
            raise ValueError("publish() is for a send with layerwise=True")
        group, total = self._read_group(group)
        before = published[group]
        published[group] = read_int(num_layers, "num_layers", before, total)
        events = [read_stream(state.resources, state.kv.held, stream).record()]
        if before < published[group] == total:
            events += copy_states(state.kv, [group])
        gate = LayerGate(events, tuple(published))
        note = partial(setattr, self, "_published", gate.layers)
        if not self._engine.tell(partial(state.add_gate, gate), note):
            note()

    def layer(self, layer: int, *, group: int = 0) -> LayerArrival:
        """One layer of a receive, for a stream to wait for."""
        if self._state.args.direction != "recv":
            raise ValueError("layer() is for a receive")
        group, total = self._read_group(group)
        return LayerArrival(self, group, read_int(layer, "layer", 0, total - 1))

    def done(self) -> bool:
        """Whether it has ended, with success or not. Never blocks."""
        return self._state.ended

    def wait(self, timeout: float | None = None) -> None:
        """Block until it has ended, and raise its TransferError if it has one.

        After `timeout` seconds, raise TimeoutError; the session goes on.
        """
        if not self._block(self.done, read_timeout(timeout)):
            raise TimeoutError(f"the {self._state.args.direction} had not ended in {timeout} s")
        if error := self.error:
            raise error

    def cancel(self, reason: str = "cancelled") -> None:
        """End it and tell the peers why. On return its blocks are free to reuse.

        It waits only for work that this device has queued, never for a peer.
        """
        if not isinstance(reason, str):
            raise TypeError(f"reason must be a string, not {type(reason)}")
        self._engine.tell(partial(self._state.abort, as_reason(reason), "cancelled"))
        self._block(self.done, math.inf)

    @property
    def error(self) -> TransferError | None:
        """None unless it has ended without success."""
        state = self._state
        if not (state.ended and state.reason):
            return None
        blocks = state.invalid_blocks()
        what = f"{state.args.direction} of request {state.args.request_id!r}"
        advice = f"; recompute its last {len(blocks)} blocks" if blocks else ""
        if blocks and state.is_for_batch:
            advice = "; once poll returns the sequence, run it from its num_cached"
        return TransferError(f"{what}: {state.reason}{advice}", state.status, blocks)

    @property
    def records(self) -> list[TransferRecord]:
        """One for each peer, in the order of the call. They are "pending" until it has ended."""
        state = self._state
        if state.ended:
            return list(state.records)
        what = state.args.request_id, state.args.direction
        return [TransferRecord(*what, name, state.count_bytes(name)) for name in state.args.peers]

    def _read_group(self, group: int) -> tuple[int, int]:
        """The checked index of a group, and its number of layers."""
        groups = self._state.resources.groups
        group = read_int(group, "group", 0, len(groups) - 1)
        return group, groups[group].layout.num_layers

    def _block(self, until: Callable[[], bool], seconds: float) -> bool:
        self._engine.check_process()
        self._engine.refuse_nested_call()
        return self._state.changed.wait_for(until, seconds)

    def _event_for_stream(self) -> None:
        """KV is valid only once the host has seen its checksums, so a stream needs no event."""
        self.wait()


class LayerArrival:
    """`stream.wait(arrival)` blocks the host until that layer has been verified, or raises."""

    def __init__(self, session: TransferSession, group: int, layer: int) -> None:
        self._session, self._group, self._layer = session, group, layer

    def _event_for_stream(self) -> None:
        state = self._session._state
        self._session._block(
            lambda: state.ended or state.has_layer(self._group, self._layer), math.inf
        )
        # After the last layer, the caller counts on the session having ended.
        if state.reason or state.valid_tokens() == state.kv.num_tokens:
            self._session.wait()


def read_timeout(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout is {timeout}, but must be 0 seconds or more")
    return float(timeout)
