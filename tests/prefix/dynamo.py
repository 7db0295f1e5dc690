"""Dynamo's real indexer. It listens on every interface, so use it in a new network namespace."""

import fcntl
import json
import socket
import struct
import subprocess
import time
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

from .helpers import PATIENCE, N

PORT, EVENTS, REPLAY = 8090, "tcp://127.0.0.1:5557", "tcp://127.0.0.1:5558"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def comes_to(call, expected):
    deadline = time.monotonic() + PATIENCE
    while (found := call()) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert found == expected, f"{found}, and not {expected}"


class Indexer:
    def __init__(self, python):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        self.process = subprocess.Popen([python, "-m", "dynamo.indexer", "--port", str(PORT)])
        self.opener = build_opener(ProxyHandler({}))

    def post(self, path, **fields):
        body = json.dumps({"model_name": "tiny", **fields}).encode()
        url, headers = f"http://127.0.0.1:{PORT}/{path}", {"Content-Type": "application/json"}
        with self.opener.open(Request(url, body, headers), timeout=PATIENCE) as response:
            return json.load(response)

    def follow(self, runtime, **options):
        """Register a runtime, and serve it prompts until the indexer has heard of one."""

        def register():
            try:
                self.post("register", instance_id=1, endpoint=EVENTS, block_size=N, **options)
            except URLError:
                return False
            return True

        def hears():
            runtime.serve(tokens := [next(numbers)] * (N + 1))
            runtime.prefix.flush()
            time.sleep(0.05)
            return self.match(tokens)["gpu"]

        numbers = iter(range(10**6, 10**7))
        comes_to(register, True)
        comes_to(hears, N)

    def match(self, tokens, **options):
        """Tokens that the GPU has, that it or the host has, and that any tier has."""
        found = self.post("query", token_ids=tokens[:-1], **options)["instances"].get("1", {})
        return {tier: found.get(tier, 0) for tier in ("gpu", "cpu", "disk")}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
