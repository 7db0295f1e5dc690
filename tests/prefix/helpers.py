"""A runtime in miniature, whose KV depends on every token so far, as a model's does."""

import hashlib
import socket
import textwrap
import threading
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np

import kvcuda as kv
from kvcuda.offload._packing import body_bytes
from kvcuda.testing import hold

from ..helpers import ROOT, run_python

N = 4  # Tokens a block.
SPEC = kv.CacheSpec(num_layers=2, num_kv_heads=2, head_dim=8, block_size=N, dtype="float16")
BF16 = replace(SPEC, dtype="bfloat16")
PATIENCE = 20  # Seconds after which a test gives up, so that it never hangs.


def prompt(names):
    """A block for each letter, and one more token, so that every block may be a hit."""
    return [ord(name) * N + i for name in names for i in range(N)] + [0]


def numbered(number, blocks):
    """A prompt that shares no block with that of another number."""
    return [1000 + number] * (blocks * N + 1)


def random_prompts(count):
    rng = np.random.default_rng(0)
    return [prompt("".join(rng.choice(list("abc"), rng.integers(1, 6)))) for _ in range(count)]


def kv_of(spec, tokens, weights):
    """Random bits, as [tokens, layers, K or V, heads, head size].

    In bfloat16 they pack, but not those of the letters A to M, nor the first layer's K of N to Z.
    """
    state, rows = hashlib.shake_128(repr(weights).encode()), []
    for token in tokens:
        state.update(b"%d," % token)
        rows.append(state.digest(spec.block_bytes // spec.block_size))
    shape = len(tokens), spec.num_layers, 2, spec.num_kv_heads, spec.head_dim
    rows = np.frombuffer(b"".join(rows), spec.dtype).reshape(shape)
    if spec.dtype != BF16.dtype:
        return rows
    letters, bits = np.array(tokens, int) // N, rows.view(np.uint16)
    wild = np.zeros(shape, bool)
    wild[(ord("A") <= letters) & (letters <= ord("M"))] = True
    wild[(ord("N") <= letters) & (letters <= ord("Z")), 0, 0] = True
    return np.where(wild, bits, bits & 0x81FF | 0x3E00).view(spec.dtype)


class Request:
    """A sequence, and the KV that it should have."""

    def __init__(self, cache, seq, tokens, weights, stream, num_computed):
        self.cache, self.seq, self.tokens = cache, seq, list(tokens)
        self.weights, self.stream, self.num_computed = weights, stream, num_computed

    def slots(self, start, stop):
        size, blocks = self.cache.spec.block_size, self.seq.blocks
        return [blocks[i // size] * size + i % size for i in range(start, stop)]

    def compute(self):
        """Queues the KV that it lacks."""
        start, self.num_computed = self.num_computed, len(self.tokens)
        rows = kv_of(self.cache.spec, self.tokens, self.weights)[start:]
        slots = self.slots(start, len(self.tokens))
        for layer in range(self.cache.spec.num_layers):
            k, v = rows[:, layer, 0].copy(), rows[:, layer, 1].copy()
            self.cache.store(layer, k, v, slots, stream=self.stream)
        return self

    def publish(self):
        self.compute().seq.publish(len(self.tokens))
        return self

    def extend(self, tokens):
        first = self.seq.extend(tokens)
        self.tokens += tokens
        self.compute()
        return first

    def fork(self):
        seq = self.compute().seq.fork()
        return Request(self.cache, seq, self.tokens, self.weights, self.stream, self.num_computed)

    def gather(self):
        """Queues a read of the KV so far, and returns a function that waits for it to check it."""
        count, spec = self.num_computed, self.cache.spec
        expected, slots = kv_of(spec, self.tokens[:count], self.weights), self.slots(0, count)
        layers = range(spec.num_layers if count else 0)
        found = [self.cache.gather(layer, slots, stream=self.stream) for layer in layers]

        def check():
            for layer, pair in enumerate(found):
                for part, array in enumerate(pair):
                    assert array.numpy().tobytes() == expected[:, layer, part].tobytes()

        return check

    def check(self):
        self.gather()()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.seq.close()


class Runtime:
    """What an Engine and a Server have in common. Each owns a PrefixCache, `prefix`."""

    @property
    def hits(self):
        """Blocks found so far on the device, the host and the disk."""
        stats = self.prefix.stats
        return stats.device_tokens // N, stats.host_tokens // N, stats.disk_tokens // N

    def __enter__(self):
        return self


class Engine(Runtime):
    """A cache and its PrefixCache. Sizes are in blocks, and so are the hits that it returns."""

    packs = False  # The default for `packed`, so that a whole suite can run both ways.

    def __init__(
        self,
        stream,
        blocks=8,
        host=0,
        disk=None,
        disk_blocks=256,
        spec=None,
        layout="NHD",
        null_block=None,
        **options,
    ):
        options = {"model": "tiny@1", "max_wait": PATIENCE, "packed": self.packs, **options}
        spec = spec or (BF16 if options["packed"] else SPEC)
        self.block_bytes = body_bytes(spec) if options["packed"] else spec.block_bytes
        self.stream, self.model = stream, options["model"]
        self.cache = kv.PagedCache(
            spec, blocks, device=stream.device, layout=layout, null_block=null_block
        )
        self.prefix = kv.PrefixCache(
            self.cache,
            host_bytes=host * self.block_bytes,
            disk=disk,
            disk_bytes=disk_blocks * self.block_bytes,
            **options,
        )

    def open(self, tokens, salt=None, stream=None):
        stream = stream or self.stream
        seq = self.prefix.open(tokens, salt, stream=stream)
        return Request(self.cache, seq, tokens, (self.model, salt), stream, seq.num_cached)

    def load(self, tokens, salt=None):
        """Opens a prompt and checks its hits, but publishes nothing."""
        with self.open(tokens, salt) as request:
            request.check()
        self.settle()
        return request.seq.num_cached // self.cache.spec.block_size

    def serve(self, tokens, salt=None, flush=True):
        with self.open(tokens, salt) as request:
            request.check().publish()
        self.settle(flush)
        return request.seq.num_cached // self.cache.spec.block_size

    def lookup(self, tokens, salt=None):
        return self.prefix.lookup(tokens, salt) // self.cache.spec.block_size

    def empty_device(self):
        """Takes every block, and overwrites it."""
        with self.open([7] * self.prefix.num_free_blocks * N, "never published") as request:
            request.compute()
        self.stream.synchronize()

    def reset(self, model=None):
        self.prefix.reset(model)
        self.model = model or self.model

    def settle(self, flush=True):
        self.stream.synchronize()
        if flush:
            self.prefix.flush()

    @property
    def host_bytes(self):
        """The pinned memory that the host tier holds now."""
        return self.host._memory.nbytes if self.host.manager.size else 0

    @property
    def host(self):
        return self.prefix._tiers.groups[0].host

    def __exit__(self, *_):
        self.prefix.close()


def stored_bytes():
    """The size on the disk of one block of the default spec."""
    return body_bytes(BF16) if Engine.packs else SPEC.block_bytes


@contextmanager
def stalled(dev, direction):
    """Holds up every "offload" or "retrieve" of a device, behind one whose stream is held."""
    stream = dev.stream()
    with kv.HostCache(SPEC, 1, device=dev) as host:
        mover = kv.Mover(kv.PagedCache(SPEC, 1, device=dev), host)
        with hold(stream):
            getattr(mover, direction)([0], [0], stream=stream)
            yield


@contextmanager
def stuck(owner, name):
    """Calls of that function block until the end. It gives an event that the first one sets."""
    real, entered, free, gave_up = getattr(owner, name), threading.Event(), threading.Event(), []

    def blocked(*args, **options):
        entered.set()
        if not free.wait(PATIENCE):
            gave_up.append(free.set())
        return real(*args, **options)

    with patch.object(owner, name, blocked):
        try:
            yield entered
        finally:
            free.set()
    assert not gave_up, f"something waited for {name}"


def block_files(folder):
    """In the order in which they were written."""
    return sorted(folder.glob("kvcuda-blocks/*.kv"))


def run_child(script, folder=None, **options):
    """Runs a script that has these helpers, a stream `s` of the host device, and `folder`."""
    head = "from tests.prefix.helpers import *\ns = kv.Device('cpu').stream()\n"
    script = f"{head}folder = {str(folder)!r}\n{textwrap.dedent(script)}"
    return run_python("-c", script, path=ROOT, **options)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"tcp://127.0.0.1:{listener.getsockname()[1]}"


def fill_disk(s, folder, *prompts, **options):
    with Engine(s, disk=folder, **options) as engine:
        for tokens in prompts:
            engine.serve(tokens)


def disk_usage(folder):
    return sum(path.stat().st_size for path in block_files(folder)) / stored_bytes()
