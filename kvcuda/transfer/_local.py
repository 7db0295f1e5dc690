"""The transport between endpoints of one process: queues, and copies on the device."""

from __future__ import annotations

import uuid
from collections import deque
from functools import cache
from typing import NamedTuple, cast

from ..core._device import Device
from ..core._keep_gil import KeepGil
from ..core._ndarray import empty, ndarray
from ..core._stream import Event, Stream
from ._doorbell import Doorbell
from ._transport import Closed, Delivery, Route

_channels: dict[str, LocalChannel] = {}
_stagings: dict[str, ndarray] = {}


class _Pipe:
    def __init__(self, dialler: LocalChannel, listener: LocalChannel) -> None:
        self.dialler, self.listener = dialler, listener


class LocalChannel:
    def __init__(self, bell: Doorbell) -> None:
        self.address, self.is_loopback = f"local:{uuid.uuid4().hex}", True
        self._bell, self._deliveries = bell, deque[Delivery]()
        self._pipes: set[_Pipe] = set()
        _channels[self.address] = self

    def resolve(self, address: str) -> str:
        if not address.startswith("local:"):
            raise ValueError(
                f"{address!r} is not the address of an endpoint in this process; to reach another "
                'process, give both endpoints transport="nixl"'
            )
        return address

    def dial(self, address: str) -> Route:
        if (listener := _channels.get(address)) is None:
            raise ConnectionError("no endpoint is open there")
        pipe = _Pipe(self, listener)
        self._pipes.add(pipe)
        listener._pipes.add(pipe)
        if address not in _channels:  # It closed just now, and may have missed this pipe.
            self._cut(pipe)
        return pipe

    def hang_up(self, route: Route) -> None:
        if cast(_Pipe, route).dialler is self:
            self._cut(cast(_Pipe, route))

    def post(self, route: Route, data: bytes) -> None:
        pipe = cast(_Pipe, route)
        if pipe in self._pipes:
            (pipe.listener if pipe.dialler is self else pipe.dialler)._deliver(pipe, data)

    def poll(self, seconds: float) -> list[Delivery]:
        self._bell.wait(seconds)
        return [self._deliveries.popleft() for _ in range(len(self._deliveries))]

    def close(self) -> None:
        del _channels[self.address]
        for pipe in self._pipes.copy():
            self._cut(pipe)

    def _cut(self, pipe: _Pipe) -> None:
        for end in pipe.dialler, pipe.listener:
            end._pipes.discard(pipe)
            end._deliver(pipe, Closed("the connection closed"))

    def _deliver(self, pipe: _Pipe, delivery: bytes | Closed) -> None:
        self._deliveries.append((pipe, delivery))
        self._bell.ring()


@cache
def _copier(device: Device) -> Stream:
    """One stream copies for all of a device's endpoints, since a GPU has few hardware queues."""
    return device.stream()


class _LocalWrite(NamedTuple):
    event: Event
    is_lost: bool = False

    def done(self) -> bool:
        return self.event.done()

    def cancel(self, even_if_started: bool) -> None:
        """The copy is queued already, and ends by itself."""


class LocalWire:
    def __init__(self, device: Device, nbytes: int, memory: str) -> None:
        self.staging = empty(
            nbytes, "uint8", device=device, memory="pinned" if memory == "pinned" else "device"
        )
        self.wire_address = uuid.uuid4().hex
        self._last: Event | None = None
        _stagings[self.wire_address] = self.staging

    def write(
        self, source: ndarray, nbytes: int, after: Event, wire_address: str, offset: int
    ) -> _LocalWrite:
        if (staging := _stagings.get(wire_address)) is None:
            raise ConnectionError("the endpoint is closed")
        target, copier = staging[offset : offset + nbytes], _copier(staging.device)
        if source.device is not staging.device:  # Across devices, copy through the host and wait.
            after.synchronize()
            target.copy_from(source[:nbytes].numpy(), stream=copier)
            copier.synchronize()
            return _LocalWrite(after)
        with KeepGil(copier):
            copier.wait(after)
            target.copy_from(source[:nbytes], stream=copier)
            self._last = copier.record()
        return _LocalWrite(self._last)

    def forget(self, wire_address: str) -> None:
        """Nothing is kept for a peer."""

    def close(self, is_exposed: bool) -> None:
        """A queued copy holds both its ends, so the staging is safe to drop."""
        del _stagings[self.wire_address], self.staging
        if self._last:
            self._last.synchronize()
