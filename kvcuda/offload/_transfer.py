"""The handle to a queued offload or retrieve."""

from __future__ import annotations

import time
import weakref
from dataclasses import replace
from numbers import Real

from ..core._integers import read_int
from ..core._stream import Event, peek_done
from ..metrics._record import TransferRecord
from ._host_cache import HostCache
from ._spill_table import SpillTable

POLL_SECONDS = 0.0002


class Transfer:
    """What `Mover.offload` and `Mover.retrieve` return. A stream can wait for it."""

    def __init__(
        self,
        record: TransferRecord,
        waited_ms: float,
        called: Event,
        start: Event,
        layers: list[Event],
        body_bytes: int,
        spill_table: SpillTable | None,
        host: HostCache,
    ) -> None:
        # The bytes known to cross the link, and the table that will tell the rest. One attribute
        # holds both, so that two threads cannot each add the spills.
        self._link_tally = body_bytes, spill_table
        self._host = weakref.ref(host)  # A kept handle must not keep the host cache pinned.
        self._record, self._waited_ms = record, waited_ms
        self._called, self._start, self._layers = called, start, layers

    @property
    def event(self) -> Event:
        """Completes when the whole transfer has."""
        return self._layers[-1]

    def layer(self, layer: int) -> Event:
        """Completes when that layer has arrived. Without `layerwise`, that is at the end."""
        return self._layers[read_int(layer, "layer", 0, len(self._layers) - 1)]

    def done(self) -> bool:
        """Whether the transfer has ended. Never blocks."""
        return self.event.done()

    def wait(self, timeout: float | None = None) -> None:
        """Block until the transfer has ended.

        After `timeout` seconds, raise TimeoutError. That does not cancel the transfer.
        """
        if not (timeout is None or isinstance(timeout, Real)):
            raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
        deadline = None if timeout is None else time.monotonic() + timeout
        while deadline is not None and not self.done():
            if not time.monotonic() < deadline:
                raise TimeoutError(f"the {self._record.direction} had not ended in {timeout} s")
            time.sleep(POLL_SECONDS)
        self.event.synchronize()
        self._called.synchronize()
        self._count_link_bytes()
        if host := self._host():
            host._settle()

    @property
    def record(self) -> TransferRecord:
        """The transfer's measurements, which are "pending" until it has ended. Never blocks."""
        try:
            if self._record.status == "pending" and self.done() and self._called.done():
                self._record = replace(
                    self._record,
                    status="ok",
                    delay_ms=self._waited_ms + max(0.0, self._start.elapsed_ms(self._called)),
                    duration_ms=self.event.elapsed_ms(self._start),
                    link_bytes=self._count_link_bytes(),
                )
        except RuntimeError:  # The device has failed.
            self._record = replace(self._record, status="failed")
        return self._record

    def _count_link_bytes(self) -> int:
        """The bodies' and spills' bytes, once the transfer has ended.

        This drops the spill table, so that a kept handle holds no pinned memory.
        """
        nbytes, spill_table = self._link_tally
        if spill_table:
            nbytes += spill_table.nbytes
            self._link_tally = nbytes, None
        return nbytes

    def _seems_pending(self) -> bool:
        """For the recorder's thread. Unlike `done`, this never makes the host device run work."""
        try:
            return not peek_done(self.event)
        except RuntimeError:
            return False

    def __repr__(self) -> str:
        return f"Transfer({self._record})"
