"""The handle to a GPU, or to the host standing in for one."""

from __future__ import annotations

import logging
import operator
from typing import TYPE_CHECKING, ClassVar, Literal, SupportsIndex

from ._graph import Graph, new_graph
from ._host import HostBackend
from ._lock import Lock
from ._memory import MemoryPool
from ._stream import Stream, Timeline

if TYPE_CHECKING:
    from ._backend import Backend
    from ._stream import StreamLike

Priority = Literal["low", "normal", "high"] | int

_HOST = -1
_log = logging.getLogger("kvcuda.core")


class Device:
    """A GPU by number, `"cpu"` for the host device, or `"auto"` for GPU 0 if there is one.

    There is one object for each device, and it stays open until the process ends.
    """

    _opened: ClassVar[dict[int, Device]] = {}
    _opening: ClassVar[Lock] = Lock("Device", reentrant=True)
    _backend: Backend
    _timeline: Timeline
    _pool: MemoryPool

    def __new__(cls, device: DeviceLike = "auto") -> Device:
        if isinstance(device, Device):
            return device
        ordinal = _parse_ordinal(device)
        if ordinal not in cls._opened:
            with cls._opening:
                if ordinal not in cls._opened:
                    cls._opened[ordinal] = cls._over(_open_backend(ordinal))
                    _log.info("opened %r: %s", cls._opened[ordinal], cls._opened[ordinal].name)
        cls._opened[ordinal]._backend.check_process()
        return cls._opened[ordinal]

    @classmethod
    def _over(cls, backend: Backend) -> Device:
        """A new Device on `backend`, which is not registered as the one for its ordinal."""
        self = object.__new__(cls)
        self._backend = backend
        self._timeline = Timeline(backend, self)
        self._pool = MemoryPool(self._timeline)
        return self

    def __reduce__(self) -> tuple[type[Device], tuple[int | str]]:
        return Device, ("cpu" if self.ordinal is None else self.ordinal,)

    def __repr__(self) -> str:
        return 'Device("cpu")' if self.ordinal is None else f"Device({self.ordinal})"

    @property
    def ordinal(self) -> int | None:
        """The GPU's number, or None for the host device."""
        return None if self._backend.ordinal == _HOST else self._backend.ordinal

    @property
    def name(self) -> str:
        """The GPU's model, or `"host"`."""
        return self._backend.name

    @property
    def free_bytes(self) -> int:
        """The memory that no process holds. Dropped arrays count as free only after `trim()`."""
        return self._backend.measure_memory()[0]

    @property
    def total_bytes(self) -> int:
        """The device's memory. For the host device, it is the machine's or the container's."""
        return self._backend.measure_memory()[1]

    def stream(self, priority: Priority = "normal") -> Stream:
        """A new non-blocking stream. Among the driver's numbers, a lower one is more urgent."""
        return self._timeline.create(read_priority(self, priority))

    def borrow_stream(self, stream: StreamLike) -> Stream:
        """Another library's stream, from a raw handle or an object with `__cuda_stream__`.

        The result keeps that object alive, and never destroys the stream.
        """
        return self._timeline.borrow(stream)

    def capture(self, stream: StreamLike) -> Graph:
        """A context manager that captures the work queued on `stream` in a graph."""
        return new_graph(self._timeline.borrow(stream))

    def synchronize(self) -> None:
        """Block until every stream is idle, other libraries' too.

        CUDA does not allow this while any stream of the device captures a graph.
        """
        if self._timeline.captures:
            raise RuntimeError("Device.synchronize() cannot be called during a capture")
        self._backend.synchronize()
        self._timeline.sweep()
        self._pool.trim_excess()

    def trim(self) -> None:
        """Give the memory of dropped arrays back to the driver. This waits for the whole GPU."""
        self._pool.trim()


DeviceLike = Device | int | str


def backend_of(device: Device) -> Backend:
    return device._backend


def timeline_of(device: Device) -> Timeline:
    return device._timeline


def memory_pool_of(device: Device) -> MemoryPool:
    return device._pool


def read_priority(device: Device, priority: Priority) -> int:
    """The driver's number for a priority."""
    low, high = device._backend.lowest_priority, device._backend.highest_priority
    if isinstance(priority, str) and priority in ("low", "high", "normal"):
        return low if priority == "low" else high if priority == "high" else 0
    wanted = f'"low", "normal", "high" or a number from {high} to {low}'
    if isinstance(priority, bool) or not isinstance(priority, str | SupportsIndex):
        raise TypeError(f"priority must be {wanted}, not {priority!r}")
    if isinstance(priority, str) or not high <= operator.index(priority) <= low:
        raise ValueError(f"priority must be {wanted}, not {priority!r}")
    return operator.index(priority)


def _parse_ordinal(device: int | str) -> int:
    wanted = 'a GPU\'s number, "cpu" or "auto"'
    if isinstance(device, str):
        name = device.strip().lower()
        if name in ("cpu", "auto"):
            return 0 if name == "auto" and _has_gpu() else _HOST
        if name.isdecimal():
            return int(name)
    elif isinstance(device, bool) or not isinstance(device, SupportsIndex):
        raise TypeError(f"device must be {wanted}, not {device!r}")
    elif device >= 0:
        return operator.index(device)
    raise ValueError(f"device must be {wanted}, not {device!r}")


def _has_gpu() -> bool:
    from ._driver import NoGpuError, count_gpus

    try:
        return count_gpus() > 0
    except NoGpuError as error:
        _log.info('"auto" is the host device: %s', str(error))
        return False


def _open_backend(ordinal: int) -> Backend:
    if ordinal == _HOST:
        return HostBackend()
    from ._cuda import CudaBackend  # Late, so that the host device never imports cuda-python.

    return CudaBackend(ordinal)
