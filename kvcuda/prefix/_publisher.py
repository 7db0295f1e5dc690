"""Sending batches of events on ZeroMQ, as vLLM does. Only this module's threads use the sockets."""

from __future__ import annotations

import re
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import zmq

from ..core._warn import WarnOnce
from ._event_log import EventLog

Socket = zmq.Socket[bytes]

GATHER_SECONDS = 0.05  # Each batch takes the GIL a few times, so there are at most 20 a second.
MAX_BATCHES = 10_000  # The most that may wait for one subscriber, or be kept for replay.
MAX_REPLAY_BYTES = 64 << 20
MAX_REQUEST_BYTES = 4096  # Peers send only subscriptions and batch numbers.
LINGER_MS = 250  # How long the last batches get to leave.
END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Publisher:
    """Sends what gathers in `log`. With `replay`, it sends recent batches again on request."""

    def __init__(self, log: EventLog, address: str, topic: bytes, replay: str | None) -> None:
        self._log, self._topic, self._count = log, topic, 0
        self._recent: deque[tuple[int, bytes]] = deque()  # Batch numbers and payloads.
        self._recent_bytes, self._keeps_recent = 0, replay is not None
        self._flushes: deque[threading.Event] = deque()
        self._is_stopping = False
        self._warn_once = WarnOnce()
        self._context = zmq.Context()
        try:
            self._socket = self._bind(zmq.PUB, address, "events")
            router = None if replay is None else self._bind(zmq.ROUTER, replay, "replay")
        except BaseException:
            self._context.destroy(linger=0)
            raise
        self._thread = threading.Thread(target=self._run, name="kvcuda-events", daemon=True)
        self._thread.start()
        if router is not None:
            threading.Thread(None, self._serve, "kvcuda-replay", [router], daemon=True).start()

    def flush(self) -> None:
        """Block until ZeroMQ has what was logged so far."""
        self._flushes.append(sent := threading.Event())
        self._log.hurry()
        while self._thread.is_alive() and not sent.wait(GATHER_SECONDS):
            pass

    def stop(self) -> None:
        """Send what is left, and close the sockets. It never waits, so a finalizer may call it."""
        self._is_stopping = True
        self._log.hurry()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _bind(self, kind: int, address: str, name: str) -> Socket:
        bound: Socket = self._context.socket(kind)
        bound.linger, bound.maxmsgsize = LINGER_MS, MAX_REQUEST_BYTES
        # The replay socket's queue must hold a whole replay, and the message that ends it.
        bound.sndhwm = 2 * MAX_BATCHES if kind == zmq.ROUTER else MAX_BATCHES
        try:
            url = _url_of(address, name)
            bound.ipv6 = url.startswith("tcp://[")
            bound.bind(url)
        except (OSError, zmq.ZMQError) as error:
            bound.close()
            raise OSError(error.errno, f"{name} is {address!r}: {error.strerror}") from None
        except ValueError:
            bound.close()
            raise
        return bound

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._log.wait(GATHER_SECONDS)
            is_last = self._is_stopping
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            try:
                self._send()
            except (MemoryError, zmq.ZMQError) as error:
                self._warn_once(f"kvcuda lost a batch of events: {error!r}")
            for sent in flushes:
                sent.set()
        self._socket.close()
        self._context.term()

    def _send(self) -> None:
        if (payload := self._log.take(time.time())) is None:
            return
        count, self._count = self._count, self._count + 1
        if self._keeps_recent:  # First, since a subscriber may ask as soon as it sees the batch.
            self._recent.append((count, bytes(payload)))
            self._recent_bytes += len(payload)
            while len(self._recent) > MAX_BATCHES or self._recent_bytes > MAX_REPLAY_BYTES:
                self._recent_bytes -= len(self._recent.popleft()[1])
        self._socket.send_multipart([self._topic, count.to_bytes(8), payload])

    def _serve(self, router: Socket) -> None:
        """Answer requests for a replay. Each is an empty frame and the first batch's number."""
        with router, suppress(zmq.ContextTerminated):
            while True:
                peer, *request = router.recv_multipart()
                if list(map(len, request)) != [0, 8]:
                    continue
                first = int.from_bytes(request[1])
                for count, payload in self._recent.copy():
                    if count >= first:
                        router.send_multipart([peer, b"", self._topic, count.to_bytes(8), payload])
                router.send_multipart([peer, b"", *END_OF_REPLAY])


def _url_of(address: str, name: str) -> str:
    """Check an address. ZeroMQ would wrap a large port, and delete any file at a socket's path."""
    if not isinstance(address, str):
        raise TypeError(f'{name} must be an address like "tcp://127.0.0.1:5557", not {address!r}')
    if local := re.fullmatch(r"ipc://([^*\0]+)", address):
        if (path := Path(local[1])).exists() and not path.is_socket():
            raise ValueError(f"{name} is {address!r}, but that is a file and not a socket")
        return address
    found = re.fullmatch(r"tcp://(\*|\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not found or not 0 < int(found[2]) < 2**16:
        raise ValueError(
            f'{name} is {address!r}, but must be "tcp://host:port", with a port from 1 to 65535, '
            'or "ipc://path"'
        )
    host, port = found.groups()
    return f"tcp://{host if host[0] in '*[' else socket.gethostbyname(host)}:{int(port)}"
