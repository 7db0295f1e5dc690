"""Prefill and decode on two "machines": network namespaces that a veth pair joins.

`main` must start in a network namespace of its own, which becomes decode's machine.
"""

import ctypes
import multiprocessing
import os
import secrets
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import kvcuda as kv

from ..prefix.helpers import N
from ..prefix.server import FULL, Server
from .helpers import BUFFERS, PATIENCE, TCP, eventually

SPEC = replace(FULL, head_dim=64, v_head_dim=64)
NUM_BLOCKS = 40  # Of a prompt. Each is a parcel.
WRITES_BEFORE_CUT = 20  # More than are granted at once, so the first have been verified by then.
DEADLINE = 3.0
PREFILL, DECODE = "10.0.0.1", "10.0.0.2"
CLONE_NEWNS, CLONE_NEWNET = 0x00020000, 0x40000000


def shell(command):
    subprocess.run(command.split(), check=True)


def leave_for_another_machine():
    """Take a network namespace, and a mount namespace for its /sys."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS | CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "unshare failed")
    return os.getpid()


def prompt(number):
    return list(range(1000 * number, 1000 * number + NUM_BLOCKS * N))


class Machine(Server):
    """It follows the steps for two machines in docs/transfer.md."""

    here = None

    def __init__(self, device, name, host, secret):
        shell("mount -t sysfs sysfs /sys")  # UCX finds the cards there.
        shell(f"ip address add {host}/24 dev {name}")
        shell("ip link set lo up")
        self.name, self.sessions = name, {}
        self.bring_link_up()
        # With any other transport, UCX would notice that the two share their memory.
        os.environ.update(TCP, UCX_NET_DEVICES=name)
        super().__init__(kv.Device(device).stream(), [SPEC], 4 * NUM_BLOCKS)
        options = {"transport": "nixl", "secret": secret, "listen": f"{host}:7000"}
        staging_bytes = BUFFERS * SPEC.block_bytes
        self.endpoint = kv.Endpoint(
            self.caches, name, model="m", staging_bytes=staging_bytes, **options
        )

    def bring_link_up(self):
        """UCX ignores a card that has no carrier yet."""
        shell(f"ip link set {self.name} up")
        eventually(lambda: Path(f"/sys/class/net/{self.name}/operstate").read_text() == "up\n")

    def connect(self, address):
        return self.endpoint.connect(address)

    def cut_link_at_write(self, number):
        wire, real = self.endpoint._resources.wire, self.endpoint._resources.wire.write
        writes = iter(range(number, -1, -1))

        def write(*args):
            if not next(writes):
                wire.write = real
                shell(f"ip link set {self.name} down")
            return real(*args)

        wire.write = write

    def send(self, number, request_id, timeout):
        seq = self.run(self.admit(prompt(number))).seq
        session = self.endpoint.send(seq, "decode", request_id=request_id, timeout=timeout)
        self.sessions[request_id] = session
        seq.close()

    def status(self, request_id):
        eventually((session := self.sessions[request_id]).done)
        return session.error.status if session.error else "ok"

    def recv(self, number, request_id, timeout):
        """Returns the request once `poll` has, and its session."""
        request = self.admit(prompt(number))
        session = self.endpoint.recv(request.seq, "prefill", request_id=request_id, timeout=timeout)
        self.waiting[request.seq] = request
        assert self.poll(wait=True) == [request]
        eventually(session.done)
        return request, session

    def go_on(self, request):
        """Compute what did not arrive and one token more, and compare all that attention reads."""
        self.extend(request, [1])
        self.run(request).seq.close()
        self.check()

    def close(self):
        """Nothing may still be held."""
        eventually(lambda: not self.endpoint.staging_in_use)
        self.poll()
        assert self.prefix.num_free_blocks == self.caches[0].num_blocks
        self.endpoint.close()


def _open(*args):
    Machine.here = Machine(*args)


def _call(method, *args):
    return getattr(Machine.here, method)(*args)


def main(device, outage):
    """The link stays down for `outage` seconds after the session has failed."""
    secret = secrets.token_hex()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:

        def prefill(method, *args):
            return process.submit(_call, method, *args).result(2 * PATIENCE)

        pid = process.submit(leave_for_another_machine).result()
        shell(f"ip link add name decode type veth peer name prefill netns {pid}")
        opening = process.submit(_open, device, "prefill", PREFILL, secret)
        decode = Machine(device, "decode", DECODE, secret)
        opening.result()

        def hand_over(number, request_id):
            assert prefill("connect", f"{DECODE}:7000") == "decode"
            prefill("send", number, request_id, PATIENCE)
            request, session = decode.recv(number, request_id, PATIENCE)
            assert (session.error, request.seq.num_cached) == (None, NUM_BLOCKS * N), session.error
            assert prefill("status", request_id) == "ok"
            decode.go_on(request)
            return session.records[0].nbytes

        assert hand_over(1, "before") == NUM_BLOCKS * SPEC.block_bytes

        prefill("cut_link_at_write", WRITES_BEFORE_CUT)
        prefill("send", 2, "cut", DEADLINE)
        began = time.monotonic()
        request, session = decode.recv(2, "cut", DEADLINE)
        assert time.monotonic() - began < 2 * DEADLINE
        assert session.error.status == "timed out", session.error
        assert prefill("status", "cut") in ("timed out", "failed")
        kept = request.seq.num_cached
        assert 0 < kept <= WRITES_BEFORE_CUT * N
        decode.publish(request)
        request.seq.close()
        assert decode.load(prompt(2)) * N == kept  # That compares its KV.

        time.sleep(outage)
        prefill("bring_link_up")
        assert hand_over(2, "again") == (NUM_BLOCKS - kept // N) * SPEC.block_bytes
        assert hand_over(3, "after") == NUM_BLOCKS * SPEC.block_bytes
        prefill("close")
        decode.close()
