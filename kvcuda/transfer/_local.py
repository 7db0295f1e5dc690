"""The transport between endpoints of one process: queues, and copies on the device."""

from __future__ import annotations

import contextlib
import queue
import uuid
from functools import cache
from typing import cast

from ..core._device import Device
from ..core._ndarray import empty, ndarray
from ..core._stream import Event, Stream
from ._transport import Arrival, Closed, Route

_channels: dict[str, LocalChannel] = {}
_stagings: dict[str, ndarray] = {}


class _Pipe:
    def __init__(self, dialler: LocalChannel, listener: LocalChannel) -> None:
        self.dialler, self.listener = dialler, listener


class LocalChannel:
    def __init__(self) -> None:
        self.address = f"local:{uuid.uuid4().hex}"
        self._arrivals: queue.SimpleQueue[Arrival | None] = queue.SimpleQueue()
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
            (pipe.listener if pipe.dialler is self else pipe.dialler)._arrivals.put((pipe, data))

    def poll(self, seconds: float) -> list[Arrival]:
        found = []
        with contextlib.suppress(queue.Empty):
            found.append(self._arrivals.get(timeout=seconds))
        found += [self._arrivals.get() for _ in range(self._arrivals.qsize())]
        return list(filter(None, found))

    def wake(self) -> None:
        self._arrivals.put(None)

    def close(self) -> None:
        del _channels[self.address]
        for pipe in self._pipes.copy():
            self._cut(pipe)

    def _cut(self, pipe: _Pipe) -> None:
        for end in pipe.dialler, pipe.listener:
            end._pipes.discard(pipe)
            end._arrivals.put((pipe, Closed("the connection closed")))


@cache
def _copier(device: Device) -> Stream:
    """One for all of a device's endpoints, since the GPU has few hardware queues."""
    return device.stream()


class LocalWire:
    def __init__(self, device: Device, nbytes: int, memory: str) -> None:
        self.staging = empty(
            nbytes, "uint8", device=device, memory="pinned" if memory == "pinned" else "device"
        )
        self.card = uuid.uuid4().hex
        self._last: dict[Device, Event] = {}
        _stagings[self.card] = self.staging

    def write(self, source: ndarray, card: str, offset: int) -> Event:
        if (staging := _stagings.get(card)) is None:
            raise ConnectionError("the endpoint is closed")
        device = staging.device
        staging[offset : offset + len(source)].copy_from(
            source if source.device is device else source.numpy(), stream=_copier(device)
        )
        self._last[device] = _copier(device).record()
        return self._last[device]

    def progress(self) -> None:
        """The writer's copy needs nothing from this end."""

    def forget(self, card: str) -> None:
        """Nothing is kept for a peer."""

    def close(self) -> None:
        del _stagings[self.card], self.staging
        for event in self._last.values():
            event.synchronize()
