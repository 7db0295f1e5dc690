"""The channel between processes: ZeroMQ over TCP, encrypted and authenticated by CURVE."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import ipaddress
import math
import os
import socket
import sys
import time
from typing import cast
from urllib.parse import urlsplit

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from ._doorbell import Doorbell
from ._protocol import MAX_FRAME_BYTES, MAX_PEERS
from ._transport import Closed, Delivery, Route

Socket = zmq.Socket[bytes]

# A listener learns that a connection has closed only by sending on it.
PING_SECONDS = 0.5
LINGER_MS = 1000  # How long last messages get to leave.
MAX_BATCH = 1024  # Messages from one socket in one poll, so that a flood cannot stall the rest.
# A dialled peer takes three sockets, with its monitor's pair. The rest is for those still closing.
MAX_SOCKETS = 4 * MAX_PEERS

_NOW, _MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_NO_HANDSHAKE = "the handshake failed: the secrets differ, or that is not a kvcuda endpoint"
# A frame of up to this size gets a Refusal that names the cause. ZeroMQ hangs up on a larger one.
_MOST_BYTES = 4 * MAX_FRAME_BYTES

# pyzmq gives the GIL up for every part that it sends or receives, although our calls never block.
# Calls of the same library through a PyDLL keep the GIL.
_libzmq = ctypes.PyDLL(sys.modules[zmq.backend.Socket.__module__].__file__, use_errno=True)
for _function in _libzmq.zmq_send, _libzmq.zmq_recv:
    _function.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int


def _checked(result: int) -> int:
    """Raise ZeroMQ's error, but return -1 if there is nothing to read or the route has closed."""
    if result < 0 and ctypes.get_errno() not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
        raise zmq.ZMQError(ctypes.get_errno())
    return result


def _send(target: Socket, data: bytes, flags: int) -> bool:
    return _checked(_libzmq.zmq_send(target.underlying, data, len(data), flags)) >= 0


def locate(address: str, name: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or parts.port is None or parts.netloc != address or "@" in address:
            raise ValueError
        found = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    except ValueError:
        raise ValueError(f'{name} is {address!r}, but must be "host:port"') from None
    except OSError as error:
        raise OSError(error.errno, f"{name} is {address!r}: {error.strerror}") from None
    # IPv4 first, so that both ends of "localhost" mean the same.
    return ipaddress.ip_address(min(found, key=lambda entry: entry[0])[4][0]), parts.port


def _url(host: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> str:
    return f"tcp://[{host}]:{port}" if host.version == 6 else f"tcp://{host}:{port}"


class _CurveKeys:
    """All endpoints with the secret derive the same key pair, and accept no other key."""

    def __init__(self, secret: bytes) -> None:
        seed = hashlib.scrypt(secret, salt=b"kvcuda transfer", n=2**14, r=8, p=1, dklen=32)
        self.private = z85.encode(seed)
        self.public = zmq.curve_public(self.private)

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.public


class ZmqChannel:
    """A dialled route is its DEALER socket; any other is the listening ROUTER's name for it."""

    def __init__(self, listen: str, secret: bytes, bell: Doorbell) -> None:
        host, port = locate(listen, "listen")
        self.is_loopback = host.is_loopback
        self._keys, self._poller = _CurveKeys(secret), zmq.Poller()
        self._monitors: dict[Socket, Socket] = {}  # By dialled socket.
        self._authenticated: set[Socket] = set()
        self._accepted: set[bytes] = set()
        self._unreachable: set[bytes] = set()
        self._next_ping, self._bell = 0.0, bell
        self._buffer = ctypes.create_string_buffer(_MOST_BYTES)
        self._poller.register(bell.descriptor, zmq.POLLIN)
        with contextlib.ExitStack() as stack:
            self._context: zmq.Context[Socket] = zmq.Context()
            stack.callback(self._context.destroy)
            self._context.set(zmq.MAX_SOCKETS, MAX_SOCKETS)
            guard = ThreadAuthenticator(self._context)
            guard.start()
            stack.callback(guard.stop)
            guard.configure_curve_callback(credentials_provider=self._keys)
            self._listener = self._open(zmq.ROUTER, host.version == 6)
            self._listener.curve_server = self._listener.router_mandatory = True
            try:
                self._listener.bind(_url(host, port))
            except zmq.ZMQError as error:
                cause = os.strerror(error.errno or 0)
                raise OSError(error.errno, f"cannot listen on {listen}: {cause}") from None
            self._cleanup = stack.pop_all()
        self.address = self._listener.getsockopt_string(zmq.LAST_ENDPOINT).removeprefix("tcp://")
        if host.is_unspecified:
            self.address = f"{socket.gethostname()}:{self.address.rpartition(':')[2]}"

    def _open(self, kind: int, ipv6: bool) -> Socket:
        opened = self._context.socket(kind)
        opened.curve_secretkey, opened.curve_publickey = self._keys.private, self._keys.public
        opened.maxmsgsize = _MOST_BYTES
        opened.ipv6, opened.linger, opened.sndhwm = ipv6, LINGER_MS, 0
        self._poller.register(opened, zmq.POLLIN)
        return opened

    def resolve(self, address: str) -> str:
        host, port = locate(address, "address")
        if self.is_loopback and not host.is_loopback:
            raise ValueError(
                f"{address} is not on loopback, to which this endpoint keeps; give it a listen= "
                "address on that network"
            )
        return _url(host, port)

    def dial(self, address: str) -> Route:
        dialled = self._open(zmq.DEALER, "[" in address)
        dialled.curve_serverkey = self._keys.public
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitors[dialled] = dialled.get_monitor_socket(
            events, f"inproc://monitor-{os.urandom(8).hex()}"
        )
        self._poller.register(self._monitors[dialled], zmq.POLLIN)
        dialled.connect(address)  # It keeps trying until someone listens.
        return dialled

    def hang_up(self, route: Route) -> None:
        dialled = cast(Socket, route)
        if monitor := self._monitors.pop(dialled, None):
            dialled.disable_monitor()
            for each in dialled, monitor:
                self._poller.unregister(each)
                each.close(None if each in self._authenticated else 0)
            self._authenticated.discard(dialled)

    def post(self, route: Route, data: bytes) -> None:
        if isinstance(route, bytes):
            if not (_send(self._listener, route, _MORE) and _send(self._listener, data, _NOW)):
                self._unreachable.add(route)
        elif route in self._monitors:
            _send(cast(Socket, route), data, _NOW)

    def poll(self, seconds: float) -> list[Delivery]:
        if (now := time.monotonic()) >= self._next_ping:
            self._next_ping = now + PING_SECONDS
            for route in *self._accepted, *self._authenticated:
                self.post(route, b"")
        seconds = 0 if self._unreachable else min(seconds, PING_SECONDS)
        deliveries: list[Delivery] = []
        ready = dict(self._poller.poll(math.ceil(seconds * 1e3)))
        if self._bell.descriptor in ready:
            self._bell.clear()
        if self._listener in ready:
            deliveries += self._read(self._listener)
        for dialled, monitor in list(self._monitors.items()) if ready else ():
            if dialled in ready:
                deliveries += self._read(dialled)
            elif monitor in ready:
                deliveries += self._notice(dialled, monitor)
        # Report a closed route only once the listener is drained, or its last frames would be lost.
        if self._listener not in ready:
            deliveries += [(route, Closed("the connection closed")) for route in self._unreachable]
            self._accepted -= self._unreachable
            self._unreachable.clear()
        return deliveries

    def _read(self, source: Socket) -> list[Delivery]:
        deliveries: list[Delivery] = []
        while len(deliveries) < MAX_BATCH and (parts := self._receive(source)):
            route: Route = source
            if source is self._listener:
                self._accepted.add(route := parts.pop(0))
            deliveries.append((route, b"".join(parts)))
        return [(route, data) for route, data in deliveries if data]  # Pings are empty.

    def _receive(self, source: Socket) -> list[bytes]:
        parts: list[bytes] = []
        while not parts or source.get(zmq.RCVMORE):
            size = _checked(_libzmq.zmq_recv(source.underlying, self._buffer, _MOST_BYTES, _NOW))
            if size < 0:
                break
            parts.append(ctypes.string_at(self._buffer, min(size, _MOST_BYTES)))
        return parts

    def _notice(self, dialled: Socket, monitor: Socket) -> list[Delivery]:
        if recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._authenticated.add(dialled)
            return []
        cause = "the connection closed" if dialled in self._authenticated else _NO_HANDSHAKE
        deliveries = [*self._read(dialled), (dialled, Closed(cause))]
        self._authenticated.discard(dialled)  # Or unsent frames could reach a restarted peer.
        self.hang_up(dialled)
        return deliveries

    def close(self) -> None:
        for dialled in list(self._monitors):
            self.hang_up(dialled)
        self._cleanup.close()
