"""A rank is an endpoint whose cache has a NumPy twin. It runs here, or in a process of its own."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import time
import traceback
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

import kvcuda as kv

from .. import helpers
from ..helpers import bits, noise

SECRET = "a secret for the tests only"
MODEL = kv.CacheSpec(num_layers=4, num_kv_heads=4, head_dim=32, block_size=16, dtype="bfloat16")
PATIENCE = 60  # Seconds that only a hang takes.
TCP = {"UCX_TLS": "tcp,self,cuda_copy"}  # NIXL insists on the last where there is a GPU.
BUFFERS = 32
AXES = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "HPND": (2, 0, 1, 3)}

eventually = partial(helpers.eventually, patience=PATIENCE)

MOMENT = 0.15  # Long enough for what must not happen to happen.


def staging_for(blocks, spec=MODEL):
    """Staging whose parcels hold so many whole blocks."""
    return int(blocks * spec.block_bytes) * BUFFERS


class Outcome(NamedTuple):
    status: str
    message: str = ""
    blocks: tuple = ()


OK = Outcome("ok")


class Rank:
    """`spec` is the whole model's. A request's KV is noise, seeded by its id."""

    def __init__(
        self,
        dev,
        name,
        spec=MODEL,
        *,
        tp=(0, 1),
        layers=None,
        num_blocks=24,
        layout="NHD",
        cache_options=(),
        **options,
    ):
        self.spec, self.layers = spec, layers or range(spec.num_layers)
        shard = kv.Shard(
            spec.num_kv_heads, tp_rank=tp[0], tp_size=tp[1], first_layer=self.layers[0]
        )
        count = max(1, spec.num_kv_heads // tp[1])
        first = (
            tp[0] * count if tp[1] <= spec.num_kv_heads else tp[0] // (tp[1] // spec.num_kv_heads)
        )
        self.heads = range(first, first + count)
        own = replace(spec, num_layers=len(self.layers), num_kv_heads=count)
        self.cache = kv.PagedCache(
            own, num_blocks, device=dev, layout=layout, **dict(cache_options)
        )
        self.widths = [spec.head_dim] + ([] if spec.latent_dim else [spec.v_head_dim])
        shape = own.num_layers, num_blocks, spec.block_size, count
        self.twin = [np.empty((*shape, width), spec.dtype) for width in self.widths]
        self.stream, self.sessions, self.incoming = dev.stream(), {}, {}
        self.fill(range(num_blocks), 0xA5)
        if options.get("transport") == "nixl":
            options.setdefault("secret", SECRET)
        options = {"model": "test@1", "staging_bytes": staging_for(4, spec), **options}
        self.endpoint = kv.Endpoint(self.cache, name, shard=shard, **options)

    def get(self, attribute):
        return getattr(self.endpoint, attribute)

    def connect(self, address, **options):
        return self.endpoint.connect(address, **options)

    def close(self):
        self.endpoint.close()

    def _parts(self):
        return zip(self.twin, (self.cache.keys, self.cache.values), strict=False)

    def upload(self, blocks, stream=None):
        """Queue a copy of these blocks from the twin."""
        order = np.argsort(AXES[self.cache.layout]).tolist()
        for twin, arrays in self._parts():
            for layer, array in zip(twin, arrays, strict=True):
                for block in blocks:
                    array.transpose(order)[block].copy_from(
                        layer[block], stream=stream or self.stream
                    )

    def fill(self, blocks, byte):
        for twin in self.twin:
            twin.view(np.uint8)[:, list(blocks)] = byte
        self.upload(blocks)
        self.stream.synchronize()

    def imagine(self, request, blocks, tokens=None):
        """Put the request's KV in the twin, for these of its tokens."""
        spec, size = self.spec, self.spec.block_size
        tokens = np.array(range(len(blocks) * size) if tokens is None else tokens, int)
        for part, (twin, width) in enumerate(zip(self.twin, self.widths, strict=True)):
            shape = tokens.max(initial=-1) + 1, spec.num_layers, spec.num_kv_heads, width
            whole = noise(shape, spec.dtype, (request, part))
            mine = whole[np.ix_(tokens, self.layers, self.heads)].swapaxes(0, 1)
            bits(twin)[:, np.array(blocks, int)[tokens // size], tokens % size] = bits(mine)

    def send(self, request, blocks, peers, **options):
        self.imagine(request, blocks)
        self.upload(blocks)
        options = {"stream": self.stream, "timeout": PATIENCE, **options}
        self.sessions[request] = self.endpoint.send(blocks, peers, request_id=request, **options)

    def recv(self, request, blocks, peers, **options):
        options = {"stream": self.stream, "timeout": PATIENCE, **options}
        self.sessions[request] = self.endpoint.recv(blocks, peers, request_id=request, **options)
        self.incoming[request] = list(blocks)

    def session(self, request, method, *args):
        return getattr(self.sessions[request], method)(*args)

    def records(self, request):
        return self.sessions[request].records

    def finish(self, request):
        """Wait for a session. A receive that succeeds is expected to fill all its blocks."""
        try:
            self.sessions[request].wait(2 * PATIENCE)
        except kv.TransferError as error:
            return Outcome(error.status, str(error), tuple(error.blocks))
        if blocks := self.incoming.pop(request, None):
            self.imagine(request, blocks)
        return Outcome("ok")

    def wrong_blocks(self):
        """Those in which the cache differs from its twin."""
        order, wrong = np.argsort(AXES[self.cache.layout]), set()
        for twin, arrays in self._parts():
            found = np.stack([bits(array).transpose(order) for array in arrays])
            wrong |= set(np.flatnonzero((found != bits(twin)).any(axis=(0, 2, 3, 4))).tolist())
        return sorted(wrong)

    def settle(self):
        eventually(lambda: not self.endpoint.staging_in_use)

    def freeze_before_write(self, number, part=0.0, must_land=False):
        """Stop this process as it makes that write, of which `part` has landed. It can go on.

        With `must_land`, the write then ends before the engine can learn of a reason to cancel it.
        """
        engine, seen = self.endpoint._engine, []
        wire, real = engine.resources.wire, engine.resources.wire.write

        def write(source, nbytes, *rest):
            if len(seen) == number:
                if part:
                    seen.append(real(source, int(nbytes * part), *rest))
                eventually(lambda: all(each.done() for each in seen))
                for connection in engine.connections.by_name.values():
                    for transfer in connection.outgoing.transfers.values():
                        transfer._announce_landed(transfer.want)
                engine.connections.outbox.flush()
                time.sleep(0.2)  # Lets the messages about earlier writes leave.
                wire.write = real
                signal.raise_signal(signal.SIGSTOP)
            seen.append(real(source, nbytes, *rest))
            if must_land and wire.write == real:
                eventually(seen[-1].done)
            return seen[-1]

        wire.write = write

    def freeze_after_write(self):
        """Stop this process once its next write has landed, before the peer is told."""
        engine = self.endpoint._engine
        wire, real = engine.resources.wire, engine.resources.wire.write

        def write(*args):
            engine.connections.outbox.flush()
            wire.write, made = real, real(*args)
            eventually(made.done)
            signal.raise_signal(signal.SIGSTOP)
            return made

        wire.write = write

    def die_at_message(self, number):
        channel, count = self.endpoint._resources.channel, itertools.count()
        real = channel.post

        def post(route, data):
            if data and next(count) == number:
                signal.raise_signal(signal.SIGKILL)
            real(route, data)

        channel.post = post

    def freeze_after_announcing(self):
        channel = self.endpoint._resources.channel
        real = channel.post

        def post(route, data):
            real(route, data)
            if b"Written" in data:
                channel.post = real
                time.sleep(0.3)  # Lets it leave.
                signal.raise_signal(signal.SIGSTOP)
                time.sleep(0.6)  # Lets what came meanwhile be noticed, and a ping fall due.

        channel.post = post

    def take_fresh_memory(self, nbytes):
        """Free what can be, and take memory that is likely to be the same."""
        dev = self.cache.device
        dev.synchronize()
        dev.trim()
        memory = self.endpoint.staging
        self.fresh = [kv.zeros(nbytes, "uint8", device=dev, memory=memory) for _ in range(2)]

    def fresh_memory_is_intact(self):
        return not any(array.numpy().any() for array in self.fresh)

    def leftovers(self):
        """What the endpoint still keeps of sessions and peers."""
        engine = self.endpoint._engine
        connections, wire = engine.connections, engine.resources.wire
        kept = (
            engine._sessions,
            engine._polled,
            engine._open_keys,
            wire._targets,
            connections.leaving,
        )
        kept += connections._by_route, engine.resources.staging._waiting
        return sum(map(len, kept)) + sum(not write.done() for write in wire._writes.kept)


def _serve(pipe, env):
    os.environ.update(env)
    rank = None
    with contextlib.suppress(EOFError):
        while True:
            method, args, options = pipe.recv()
            try:
                if method == "open":
                    rank = Rank(*args, transport="nixl", **options)
                    pipe.send((None, None))
                else:
                    pipe.send((getattr(rank, method)(*args, **options), None))
            except Exception as error:
                error.add_note(traceback.format_exc())
                pipe.send((None, error))


class Remote:
    """A process that runs a Rank's methods. `open` makes the Rank."""

    def __init__(self, env=()):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "pytest", "kvcuda.transfer._zmq"])
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, dict(env)), daemon=True)
        self.process.start()
        theirs.close()

    def __getattr__(self, method):
        def call(*args, **options):
            self._pipe.send((method, args, options))
            assert self._pipe.poll(3 * PATIENCE), f"{method} hangs"
            result, error = self._pipe.recv()
            if error:
                raise error
            return result

        return call

    def is_frozen(self):
        with open(f"/proc/{self.process.pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] == "T"

    def freeze(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        eventually(self.is_frozen)

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()

    def exit_status(self):
        """Let it return, with whatever it has open."""
        self._pipe.close()
        self.process.join(PATIENCE)
        return self.process.exitcode


def wait_for_scatter(rank, request):
    eventually(lambda: rank.sessions[request]._state.transfers[0].link_bytes)
