"""A proxy on loopback for one control connection, which a test can reset."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, address):
        host, port = address.split(":")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends = []
        threading.Thread(target=self._serve, args=((host, int(port)),), daemon=True).start()

    def _serve(self, target):
        with self._listener:
            self._ends += self._listener.accept()[0], socket.create_connection(target)
        threading.Thread(target=_relay, args=self._ends[::-1], daemon=True).start()
        _relay(*self._ends)

    def reset(self):
        while self._ends:
            with self._ends.pop() as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _relay(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
