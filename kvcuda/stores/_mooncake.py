"""Mooncake Store as a shared store."""

from __future__ import annotations

import atexit
import ctypes
import logging
import os
import re
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..core._integers import read_int

ADDRESS = re.compile(r"([\w.-]+):([0-9]{1,5})", re.ASCII)
INSTALL = "pip install 'kvcuda[mooncake]' and apt install libibverbs1 libnuma1 libcurl4"
CONNECT_SECONDS = 2.0
EXIT_SECONDS = 70.0  # Mooncake gives up on a frozen peer by itself within 60.
KEYS_PER_TRANSFER = 256  # A client fails the transfers beyond about 2,000 that wait for one peer.
# One load transfers while the next asks the master. More are no quicker, and each spins on a core.
CONCURRENT_LOADS = 2

# Mooncake's error codes.
MISSES = -600, -703, -704, -707  # Larger than its buffer, half written, absent, just evicted.
ALREADY_SAVED = -705
CAUSES = {
    -200: "it is full, or no client lends it memory",
    -800: "a client that lends it memory does not answer",
    -900: "its master does not answer",
}

log = logging.getLogger("kvcuda.prefix")


@cache
def bindings() -> Any:
    try:
        with _keeping_signal_handlers():
            from mooncake import store
    except ImportError as error:
        raise ImportError(f"MooncakeStore cannot load Mooncake ({error}): {INSTALL}") from error
    return store


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Restores the handlers that Go's runtime replaces on import. Mooncake links it for etcd."""
    sigaction = ctypes.CDLL(None).sigaction
    taken = signal.SIGBUS, signal.SIGFPE, signal.SIGPIPE, signal.SIGSEGV, signal.SIGURG
    saved = {int(number): ctypes.create_string_buffer(256) for number in taken}  # Struct sigaction.
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)


class MooncakeStore:
    """A client of the Mooncake Store whose master is at `master`, for `PrefixCache(shared=...)`.

    It lends the store `lend_bytes` of this process's memory. `protocol` is "tcp" or "rdma", with
    the cards in `rdma_devices`. While the master is down, calls raise ConnectionError or OSError.
    Any thread may use it, and so may several PrefixCaches.
    """

    def __init__(
        self, master: str, *, lend_bytes: int = 0, protocol: str = "tcp", rdma_devices: str = ""
    ) -> None:
        for name, value in ("master", master), ("rdma_devices", rdma_devices):
            if not isinstance(value, str):
                raise TypeError(f"{name} must be a string, not {type(value)}")
        if not (match := ADDRESS.fullmatch(master)) or not 0 < int(match[2]) < 1 << 16:
            raise ValueError(f'master is {master!r}, but must be "host:port"')
        if protocol not in ("tcp", "rdma"):
            raise ValueError(f'protocol is {protocol!r}, but must be "tcp" or "rdma"')
        self._master, self._address = master, (match[1], int(match[2]))
        self._lend_bytes = read_int(lend_bytes, "lend_bytes", 0, 2**62)
        self._protocol, self._rdma_devices = protocol, rdma_devices
        # TCP needs no registration, and it would expose the buffers to the client's peers.
        self._must_register = protocol != "tcp"
        self._registered: dict[int, weakref.finalize[[int], Any]] = {}  # By address.
        self._client: Any = None
        self._process, self._num_calls, self._closed = os.getpid(), 0, False
        self._lock, self._loads = threading.Condition(), threading.Semaphore(CONCURRENT_LOADS)
        bindings()
        atexit.register(_close_at_exit, weakref.ref(self))
        try:
            with self._connected():
                pass
        except ConnectionError as error:  # A replica must be able to start during an outage.
            log.warning("%s; each call will try again", str(error))

    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Whether the store has each key."""
        with self._connected() as client:
            return [code > 0 for code in self._checked(client.batch_is_exist(list(keys)), ())]

    def load(self, keys: Sequence[str], buffers: Sequence[NDArray[np.uint8]]) -> list[int]:
        """Read each value into the start of its buffer. Returns their sizes, or -1 for a miss."""
        _check_buffers(keys, buffers, writable=True)
        with self._loads, self._connected() as client:
            codes = self._transfer(client.batch_get_into, keys, buffers)
        return [max(code, -1) for code in self._checked(codes, MISSES)]

    def save(self, keys: Sequence[str], buffers: Sequence[NDArray[np.uint8]]) -> None:
        """Store a copy of each buffer, in place of any value that its key has."""
        _check_buffers(keys, buffers, writable=False)
        exists = self.contains(keys)
        with self._connected() as client:
            # A put leaves an old value, and an upsert would break off another replica's put.
            for call, is_old in (client.batch_put_from, False), (client.batch_upsert_from, True):
                chosen = [i for i, found in enumerate(exists) if found == is_old]
                codes = self._transfer(
                    call, [keys[i] for i in chosen], [buffers[i] for i in chosen]
                )
                self._checked(codes, [ALREADY_SAVED])

    def close(self) -> None:
        """Leave the store, and take the lent memory back, once the calls under way have ended."""
        if os.getpid() == self._process:
            with self._lock:
                self._closed = True
                self._close_if_idle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"MooncakeStore({self._master!r})"

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        """Mooncake's client, which finds a restarted master by itself once it has been set up."""
        if os.getpid() != self._process:
            raise RuntimeError("a MooncakeStore cannot be used after a fork; make a new one")
        with self._lock:
            if self._closed:
                raise ValueError("the MooncakeStore is closed")
            self._client = self._client or self._connect()
            self._num_calls += 1
        try:
            yield self._client
        finally:
            with self._lock:
                self._num_calls -= 1
                self._close_if_idle()

    def _connect(self) -> Any:
        # Without a master, `setup` would hold the GIL for over a minute. Connecting first also
        # tells which of this machine's addresses the store's other clients can reach.
        with socket.socket() as trial:
            trial.settimeout(CONNECT_SECONDS)
            try:
                trial.connect(self._address)
            except OSError as error:
                raise ConnectionError(f"no Mooncake master at {self._master}: {error}") from error
            own_host = trial.getsockname()[0]
        client = bindings().MooncakeDistributedStore()
        transport = self._protocol, self._rdma_devices
        if code := client.setup(
            own_host, "P2PHANDSHAKE", self._lend_bytes, 0, *transport, self._master
        ):
            raise OSError(f"Mooncake could not join the store at {self._master}: error {code}")
        return client

    def _close_if_idle(self) -> None:
        if self._closed and self._client and not self._num_calls:
            for unregister in list(self._registered.values()):
                unregister()
            self._client.close()
            self._client = None
            self._lock.notify_all()

    def _transfer(
        self,
        call: Callable[[list[str], list[int], list[int]], list[int]],
        keys: Sequence[str],
        buffers: Sequence[NDArray[np.uint8]],
    ) -> list[int]:
        for buffer in buffers if self._must_register else ():
            self._register(buffer.base if isinstance(buffer.base, np.ndarray) else buffer)
        addresses, sizes = [buffer.ctypes.data for buffer in buffers], list(map(len, buffers))
        codes = []
        for start in range(0, len(keys), KEYS_PER_TRANSFER):
            some = slice(start, start + KEYS_PER_TRANSFER)
            codes += call(list(keys[some]), addresses[some], sizes[some])
        return codes

    def _register(self, array: NDArray[Any]) -> None:
        """Register an array until it is freed, since registering is slow and scratch is reused."""
        address, client, registered = array.ctypes.data, self._client, self._registered

        def unregister(address: int) -> None:
            client.unregister_buffer(address)
            del registered[address]

        with self._lock:
            if address not in registered:
                self._checked([client.register_buffer(address, array.nbytes)], ())
                registered[address] = weakref.finalize(array, unregister, address)

    def _checked(self, codes: list[int], harmless: Container[int]) -> list[int]:
        for code in codes:
            if code < 0 and code not in harmless:
                cause = CAUSES.get(code, "see its log")
                raise OSError(f"Mooncake Store gave error {code}: {cause}")
        return codes


def _close_at_exit(weak: weakref.ref[MooncakeStore]) -> None:
    """Wait for running calls, or Mooncake's exit handler would free their client and crash."""
    if (store := weak()) and store._process == os.getpid():
        store.close()
        with store._lock:
            store._lock.wait_for(lambda: store._client is None, EXIT_SECONDS)


def _check_buffers(
    keys: Sequence[str], buffers: Sequence[NDArray[np.uint8]], writable: bool
) -> None:
    """Mooncake gets bare addresses, so it would read or write past a buffer of another kind."""
    if len(keys) != len(buffers):
        raise ValueError(f"keys has {len(keys)} entries, but buffers has {len(buffers)}")
    for i, buffer in enumerate(buffers):
        if not isinstance(buffer, np.ndarray) or buffer.dtype != np.uint8:
            raise TypeError(f"buffer {i} must be a NumPy array of uint8")
        if buffer.ndim != 1 or not buffer.flags.c_contiguous:
            raise ValueError(f"buffer {i} must have one dimension and no gaps")
        if writable and not buffer.flags.writeable:
            raise ValueError(f"buffer {i} is read-only")
