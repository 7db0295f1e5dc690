"""The wire between processes: NIXL's writes, over whatever UCX finds."""

from __future__ import annotations

import base64
import logging
from functools import partial
from typing import Literal, NamedTuple

from ..core._device import Device, backend_of
from ..core._ndarray import empty, ndarray
from ..core._stream import Event
from ._agent import SEGMENTS, Agent, NixlAddress
from ._poller import Poller
from ._writes import NixlWrite, WriteQueue

Memory = Literal["device", "pinned"]

log = logging.getLogger("kvcuda.transfer")

# The staging of closed endpoints that a lost write may still reach. NIXL cannot recall a write, so
# that memory must never hold anything but parcels, whose checksums show the damage.
_exposed: dict[tuple[Device, Memory, int], list[ndarray]] = {}


def _memories_to_try(device: Device, memory: str) -> list[Memory]:
    if memory == "auto" and device.ordinal is not None:
        return ["device", "pinned"]
    return ["device" if memory == "device" else "pinned"]


class _Target(NamedTuple):
    agent: bytes
    staging: NixlAddress


class NixlWire:
    """Every call to NIXL is made on the poller's thread."""

    def __init__(
        self, device: Device, nbytes: int, memory: str, poller: Poller, loopback: bool
    ) -> None:
        self._poller, self._targets = poller, dict[str, _Target]()
        *preferred, last = _memories_to_try(device, memory)
        for kind in preferred:
            try:
                self._start(device, nbytes, kind, loopback)
                return
            except RuntimeError as error:
                log.info("staging in %s memory, since %s", last, error)
        self._start(device, nbytes, last, loopback)

    def _start(self, device: Device, nbytes: int, memory: Memory, loopback: bool) -> None:
        """Each try makes a new agent, since peers cannot load one whose registration has failed."""
        self._spares = _exposed.setdefault((device, memory, nbytes), [])
        try:
            self.staging, self._was_exposed = self._spares.pop(), True
        except IndexError:
            self.staging = empty(nbytes, "uint8", device=device, memory=memory)
            self._was_exposed = False
        ordinal = (memory == "device" and device.ordinal) or 0
        self._place = NixlAddress(SEGMENTS[memory], ordinal, self.staging.ptr)
        try:
            self._agent = self._poller.call(partial(Agent, self._place, nbytes, loopback)).result()
        except BaseException:
            self._release_staging(False)
            raise
        self._writes = WriteQueue(self._agent, backend_of(device))
        self._poller.call(partial(self._poller.drive, self._writes))
        metadata = base64.b64encode(self._agent.metadata).decode()
        self.wire_address = f"{memory} {ordinal} {self.staging.ptr} {metadata}"

    def _target(self, wire_address: str) -> _Target:
        if wire_address not in self._targets:
            memory, ordinal, address, text = wire_address.split(" ")
            place = NixlAddress(SEGMENTS[memory], int(ordinal), int(address))
            load = partial(self._agent.load_peer, base64.b64decode(text, validate=True))
            self._targets[wire_address] = _Target(self._poller.call(load).result(), place)
        return self._targets[wire_address]

    def write(
        self, source: ndarray, nbytes: int, after: Event, wire_address: str, offset: int
    ) -> NixlWrite:
        try:
            agent, (segment, ordinal, address) = self._target(wire_address)
            ours = NixlAddress(self._place.segment, self._place.ordinal, source.ptr)
            write = NixlWrite(
                ours, NixlAddress(segment, ordinal, address + offset), nbytes, agent, after
            )
        except Exception as error:
            raise ConnectionError(f"NIXL could not write: {error}") from None
        self._writes.add(write)
        self._poller.wake()
        return write

    def forget(self, wire_address: str) -> None:
        if target := self._targets.pop(wire_address, None):
            for write in self._writes.kept:
                if write.peer is target.agent:
                    write.cancel(True)
            self._poller.call(partial(self._agent.forget_peer, target.agent))

    def close(self, is_exposed: bool) -> None:
        for wire_address in list(self._targets):
            self.forget(wire_address)
        self._poller.call(partial(self._poller.drive, None))
        self._poller.call(self._agent.close).result()
        if is_exposed:
            log.warning("a lost peer may still write to the staging, so it is kept for reuse")
        self._release_staging(is_exposed)
        del self._writes

    def _release_staging(self, is_exposed: bool) -> None:
        if is_exposed or self._was_exposed:
            self._spares.append(self.staging)
        del self.staging
