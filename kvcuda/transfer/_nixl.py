"""The wire between processes: NIXL's writes, over whatever UCX finds.

NIXL's own threads stay off. Its listener binds every interface, and its progress thread has no
CUDA context, which crashes UCX's GPU transports. The endpoint's thread drives it instead.
"""

from __future__ import annotations

import base64
import contextlib
import ctypes
import importlib.machinery
import importlib.util
import logging
import os
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, NoReturn

from ..core._device import Device
from ..core._ndarray import empty, ndarray

PACKAGES = "nixl_cu13", "nixl_cu12"
# The user's own variables override these. UCX would otherwise take SIGHUP and the signals of a
# crash from the application.
UCX_DEFAULTS = {
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
}

Memory = Literal["device", "pinned"]

log = logging.getLogger("kvcuda.transfer")

_environment_lock = threading.Lock()


@cache
def bindings() -> Any:
    """NIXL's extension module alone. Its package would reconfigure the process's logging."""
    # NIXL's copy of libibverbs would load the system's providers, and crash with them at exit.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libibverbs.so.1")
    for package in filter(None, map(importlib.util.find_spec, PACKAGES)):
        name = f"{package.name}._bindings"
        spec = importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
        if name not in sys.modules and spec and spec.loader:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            sys.modules[name] = module
        if name in sys.modules:
            return sys.modules[name]
    raise ModuleNotFoundError('transport="nixl" needs NIXL: pip install --no-deps nixl-cu13')


@contextlib.contextmanager
def _trying_to(doing: str) -> Iterator[None]:
    """NIXL's errors have no base of their own."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(f"NIXL could not {doing}: {error}") from None


@contextlib.contextmanager
def _ucx_environment(forced: Mapping[str, str]) -> Iterator[None]:
    """UCX reads its variables as it starts, and they outrank any setting that NIXL passes on."""
    with _environment_lock:
        before = {name: os.environ[name] for name in (*UCX_DEFAULTS, *forced) if name in os.environ}
        os.environ.update({**UCX_DEFAULTS, **before, **forced})
        try:
            yield
        finally:
            for name in {*UCX_DEFAULTS, *forced} - before.keys():
                del os.environ[name]
            os.environ.update(before)


def _adopt_thread(ordinal: int) -> None:
    """Give UCX the GPU's context, and keep its calls from breaking other threads' captures."""
    from cuda.bindings import driver

    _, context = driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(ordinal)[1])
    (status,) = driver.cuCtxSetCurrent(context)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot enter the context of GPU {ordinal}: {status.name}")
    driver.cuThreadExchangeStreamCaptureMode(
        driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    )


def _memories_to_try(device: Device, memory: str) -> list[Memory]:
    if memory == "auto" and device.ordinal is not None:
        return ["device", "pinned"]
    return ["device" if memory == "device" else "pinned"]


class _Target(NamedTuple):
    agent: str
    segment: Any
    ordinal: int
    address: int


class NixlWire:
    """It takes over the CUDA context of the thread that makes it, which must be its only user."""

    def __init__(self, device: Device, nbytes: int, memory: str, loopback: bool) -> None:
        self._nixl = bindings()
        self._targets: dict[str, _Target] = {}
        self._writes: set[_Write] = set()
        if device.ordinal is not None:
            _adopt_thread(device.ordinal)
        settings = {"UCX_NET_DEVICES": "lo"} if loopback else {}
        *preferred, last = _memories_to_try(device, memory)
        for kind in preferred:
            try:
                self._start(settings, device, nbytes, kind)
                return
            except RuntimeError as error:
                log.info("staging in %s memory, since %s", last, error)
        self._start(settings, device, nbytes, last)

    def _start(self, settings: dict[str, str], device: Device, nbytes: int, memory: Memory) -> None:
        """With a new agent: after a failed registration, peers cannot load an agent's metadata."""
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = config.useListenThread = False
        with _trying_to("start UCX, and has said why on stderr"), _ucx_environment(settings):
            self._agent = self._nixl.nixlAgent(f"kvcuda-{uuid.uuid4().hex}", config)
            self._agent.createBackend("UCX", {})
        self.staging = empty(nbytes, "uint8", device=device, memory=memory)
        self._segment = self._segment_of(memory)
        self._ordinal = (memory == "device" and device.ordinal) or 0
        with _trying_to(f"register {memory} memory"):
            region = self.staging.ptr, nbytes, self._ordinal, ""
            self._agent.registerMem(self._nixl.nixlRegDList(self._segment, [region]))
        metadata = base64.b64encode(self._agent.getLocalMD()).decode()
        self.card = f"{memory} {self._ordinal} {self.staging.ptr} {metadata}"

    def _segment_of(self, memory: str) -> Any:
        return {"device": self._nixl.VRAM_SEG, "pinned": self._nixl.DRAM_SEG}[memory]

    def _target(self, card: str) -> _Target:
        if card not in self._targets:
            memory, ordinal, address, metadata = card.split(" ")
            place = self._segment_of(memory), int(ordinal), int(address)
            agent = self._agent.loadRemoteMD(base64.b64decode(metadata, validate=True))
            self._targets[card] = _Target(agent.decode(), *place)
        return self._targets[card]

    def write(self, source: ndarray, card: str, offset: int) -> _Write:
        """NIXL refuses a range that the peer has not registered."""
        nixl, nbytes = self._nixl, len(source)
        try:
            to = self._target(card)
            handle = self._agent.createXferReq(
                nixl.NIXL_WRITE,
                nixl.nixlXferDList(self._segment, [(source.ptr, nbytes, self._ordinal)]),
                nixl.nixlXferDList(to.segment, [(to.address + offset, nbytes, to.ordinal)]),
                to.agent,
            )
            self._writes.add(write := _Write(self, card, handle))
            self._agent.postXferReq(handle)
        except Exception as error:
            self._disconnect(card, error)
        return write

    def _has_landed(self, write: _Write) -> bool:
        if write not in self._writes:
            raise ConnectionError("NIXL could not write: the connection has failed")
        try:
            if self._agent.getXferStatus(write.handle) != self._nixl.NIXL_SUCCESS:
                return False
            self._release(write)
        except Exception as error:
            self._disconnect(write.card, error)
        return True

    def _disconnect(self, card: str, error: Exception) -> NoReturn:
        """So that the next write makes a new connection."""
        self.forget(card)
        raise ConnectionError(f"NIXL could not write: {error}") from None

    def _release(self, write: _Write) -> None:
        self._writes.remove(write)
        self._agent.releaseXferReq(write.handle)

    def progress(self) -> None:
        self._agent.getNotifs({})

    def forget(self, card: str) -> None:
        # Either call fails if NIXL has dropped a dead peer already.
        for write in [write for write in self._writes if write.card == card]:
            with contextlib.suppress(Exception):
                self._release(write)
        if target := self._targets.pop(card, None):
            with contextlib.suppress(Exception):
                self._agent.invalidateRemoteMD(target.agent)

    def close(self) -> None:
        for card in list(self._targets):
            self.forget(card)
        del self._agent, self.staging


class _Write:
    def __init__(self, wire: NixlWire, card: str, handle: int) -> None:
        self._wire, self.card, self.handle = wire, card, handle
        self._landed = False

    def done(self) -> bool:
        self._landed = self._landed or self._wire._has_landed(self)
        return self._landed
