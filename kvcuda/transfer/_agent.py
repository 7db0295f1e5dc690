"""A NIXL agent, through NIXL's C interface. Its Python one could not be driven without the GIL.

NIXL's own threads stay off. Its listener binds every interface, and its progress thread has no
CUDA context, which crashes UCX's GPU transports. The endpoint's poller drives the agent instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import threading
import uuid
from collections.abc import Iterator, Mapping
from ctypes import byref, c_bool, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import NamedTuple

PACKAGES = "nixl_cu13", "nixl_cu12"
# The user's own variables override these. UCX would otherwise take SIGHUP and the signals of a
# crash from the application.
UCX_DEFAULTS = {
    "UCX_TCP_TX_SEG_SIZE": "256k",
    "UCX_TCP_RX_SEG_SIZE": "256k",
    "UCX_DEBUG_SIGNO": "0",
    "UCX_ERROR_SIGNALS": "",
}
SEGMENTS = {"pinned": 0, "device": 1}  # NIXL's numbers for these kinds of memory.

_environment_lock = threading.Lock()


class NixlAddress(NamedTuple):
    """An address for NIXL: a value of `SEGMENTS`, the GPU's number or 0, and a pointer."""

    segment: int
    ordinal: int
    address: int


class _Config(ctypes.Structure):
    _fields_ = (
        ("progress_thread", c_bool),
        ("listen_thread", c_bool),
        ("listen_port", c_int),
        ("locking", c_int),
        ("num_workers", c_uint),
        ("delays_us", c_uint64 * 2),
        ("telemetry", c_bool),
    )


@cache
def find_nixl() -> tuple[str, ctypes.CDLL]:
    """The package's name, and its library. Importing it would reconfigure the process's logging."""
    # NIXL's copy of libibverbs would load the system's providers, and crash with them at exit.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libibverbs.so.1")
    for package in filter(None, map(importlib.util.find_spec, PACKAGES)):
        for folder in package.submodule_search_locations or ():
            path = Path(folder).with_name(f".{package.name}.mesonpy.libs") / "libnixl_capi.so"
            if path.exists():
                return package.name, ctypes.CDLL(str(path))
    raise ModuleNotFoundError(
        "transport=\"nixl\" needs NIXL's wheel: pip install --no-deps 'nixl-cu13>=1.5.2'"
    )


@contextlib.contextmanager
def ucx_environment(loopback: bool) -> Iterator[None]:
    """UCX reads its variables as it starts, and they outrank any setting that NIXL passes on."""
    forced: Mapping[str, str] = {"UCX_NET_DEVICES": "lo"} if loopback else {}
    with _environment_lock:
        before = {name: os.environ[name] for name in (*UCX_DEFAULTS, *forced) if name in os.environ}
        os.environ.update({**UCX_DEFAULTS, **before, **forced})
        try:
            yield
        finally:
            for name in {*UCX_DEFAULTS, *forced} - before.keys():
                del os.environ[name]
            os.environ.update(before)


class Agent:
    """An agent with the UCX backend and one registered range. Only one thread may use it."""

    def __init__(self, place: NixlAddress, nbytes: int, loopback: bool) -> None:
        self._library, self.handle = find_nixl()[1], c_void_p()
        name, config = f"kvcuda-{uuid.uuid4().hex}".encode(), _Config(num_workers=1)
        with contextlib.ExitStack() as on_error:
            with ucx_environment(loopback), self._temporary("params") as params:
                self._call(
                    "start", "create_configured_agent", name, byref(config), byref(self.handle)
                )
                on_error.callback(self.close)
                backend = c_void_p()
                self._call(
                    "start UCX", "create_backend", self.handle, b"UCX", params, byref(backend)
                )
                self._library.nixl_capi_destroy_backend(backend)  # Frees only our handle.
            with self._temporary("reg_dlist", place.segment) as ranges:
                where = map(c_uint64, (place.address, nbytes, place.ordinal))
                doing = f"register {list(SEGMENTS)[place.segment]} memory"
                self._call(doing, "reg_dlist_add_desc", ranges, *where, None, c_size_t(0))
                self._call(doing, "register_mem", self.handle, ranges, None)
            data, size = c_void_p(), c_size_t()
            self._call("describe itself", "get_local_md", self.handle, byref(data), byref(size))
            self.metadata = _take_bytes(data, size.value)
            on_error.pop_all()

    def address_of(self, function: str) -> int:
        return ctypes.cast(self._library[f"nixl_capi_{function}"], c_void_p).value or 0

    def load_peer(self, metadata: bytes) -> bytes:
        """Make a peer's agent known to ours, and return its name."""
        name, size = c_void_p(), c_size_t(len(metadata))
        self._call("load the peer", "load_remote_md", self.handle, metadata, size, byref(name))
        return _take_bytes(name)

    def forget_peer(self, name: bytes) -> None:
        """Failure is ignored, since NIXL drops a dead peer by itself."""
        self._library.nixl_capi_invalidate_remote_md(self.handle, name)

    def close(self) -> None:
        self._library.nixl_capi_destroy_agent(self.handle)

    def _call(self, doing: str, function: str, *args: object) -> None:
        if self._library[f"nixl_capi_{function}"](*args):
            raise RuntimeError(f"NIXL could not {doing}, and has said why on stderr")

    @contextlib.contextmanager
    def _temporary(self, kind: str, *args: int) -> Iterator[c_void_p]:
        made = c_void_p()
        self._call("allocate memory", f"create_{kind}", *args, byref(made))
        try:
            yield made
        finally:
            self._library[f"nixl_capi_destroy_{kind}"](made)


def _take_bytes(allocated: c_void_p, size: int = -1) -> bytes:
    """Copy and free what NIXL allocated: `size` bytes, or by default a C string."""
    content = ctypes.string_at(allocated, size)
    ctypes.CDLL(None).free(allocated)
    return content
