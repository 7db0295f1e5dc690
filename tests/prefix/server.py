"""A server in miniature on a Batch, which knows the right KV of every position.

Each step queues copies of what attention would read, and `check` compares them later. So the host
runs ahead of the device, as a real server's does.
"""

import zlib
from dataclasses import replace
from itertools import accumulate

import numpy as np

import kvcuda as kv
from kvcuda.paged._copies import copy_or_zero

from .helpers import N, Runtime

FULL = kv.CacheSpec(num_layers=2, num_kv_heads=1, head_dim=8, block_size=N, dtype="bfloat16")
STATE = kv.StateSpec(2, {"conv": ((2, 4), "bfloat16"), "ssm": ((5, 8), "float32")})
ODD = np.random.default_rng(0).integers(2**63, size=4096, dtype=np.uint64) * np.uint64(2) + 1


def window(size, layers=3):
    return replace(FULL, num_layers=layers, window=size)


def histories(tokens, weights):
    """For each position, a number that depends on every token up to it."""
    seed = zlib.crc32(repr(weights).encode())
    numbers = accumulate(tokens, lambda h, token: (h * 1_000_003 + token + 1) % 2**61, initial=seed)
    return np.array(list(numbers)[1:], np.uint64)


def bits_of(numbers, what, shape, dtype):
    """An array of `shape` for each number. A third of them do not pack."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    mixed = (numbers[:, None] + np.uint64(zlib.crc32(repr(what).encode()))) * ODD[:count]
    raw = (mixed >> np.uint64(56)).astype(np.uint8)
    if dtype.name == "bfloat16":
        raw[numbers % 3 > 0, 1::2] = 0x3F
    return raw.view(dtype).reshape(len(numbers), *shape)


class Request:
    """`tokens` are those that kvcuda was told, and `fed` those whose KV was computed."""

    def __init__(self, seq, tokens, weights):
        self.seq, self.tokens, self.weights = seq, list(tokens), weights
        self.fed, self.start, self.has_run = None, None, False

    @property
    def num_valid(self):
        """The furthest start that it can promise."""
        pairs = enumerate(zip(self.fed, self.tokens, strict=False))
        return next((at for at, (fed, token) in pairs if fed != token), len(self.fed))


class Server(Runtime):
    """`blocks` and `host` count blocks of each group. With `pool` bytes, the groups share those."""

    def __init__(
        self,
        stream,
        specs=(FULL,),
        blocks=8,
        pool=None,
        host=0,
        rows=8,
        width=64,
        agree=None,
        max_tokens=None,
        **options,
    ):
        self.stream, device = stream, stream.device
        if pool:
            given = kv.CachePool(list(specs), pool, device=device)
            self.caches = given.caches
        else:
            kinds = {kv.CacheSpec: kv.PagedCache, kv.StateSpec: kv.StateCache}
            given = self.caches = [kinds[type(spec)](spec, blocks, device=device) for spec in specs]
        host_bytes = host * len(specs) * max(spec.block_bytes for spec in specs)
        options = {"model": "tiny@1", "host_bytes": host_bytes, **options}
        self.model, self.prefix = options["model"], kv.PrefixCache(given, **options)
        self.batch = kv.Batch(
            self.prefix, rows, width, stream=stream, agree=agree, max_tokens=max_tokens
        )
        self.waiting, self.checks = {}, []

    def beside(self, stream):
        """A second batch on the same cache."""
        other = object.__new__(Server)
        vars(other).update(vars(self), stream=stream, waiting={})
        other.batch = kv.Batch(self.prefix, 8, self.batch.max_blocks, stream=stream)
        return other

    def open(self, tokens, salt=None, **options):
        seq = self.batch.open(tokens, salt, **options)
        self.waiting[seq] = request = Request(seq, tokens, (self.model, salt))
        return request

    def poll(self, wait=False):
        ready = [self.waiting.pop(seq) for seq in self.batch.poll(wait=wait)]
        for request in ready:
            request.start = request.seq.num_cached
            request.fed = request.tokens[: request.start]
        return ready

    def admit(self, tokens, salt=None):
        request = self.open(tokens, salt)
        assert self.poll(wait=True) == [request]
        return request

    def extend(self, request, tokens):
        self.batch.extend([request.seq], tokens, counts=[len(tokens)])
        request.tokens += tokens

    def fork(self, request):
        other = Request(request.seq.fork(), request.tokens, request.weights)
        other.fed, other.start, other.has_run = request.fed.copy(), request.start, request.has_run
        return other

    def publish(self, request, start=None):
        start = request.num_valid if start is None else start
        self.rewind(request, start)
        request.seq.publish(start)
        request.start = start

    def rewind(self, request, start):
        """Write the state of the accepted tokens back, as a runtime that drafts must."""
        if start < len(request.fed):
            del request.fed[start:]
            self.write_states(request)

    def step(self, requests, starts, feeds, **padding):
        """Compute `feeds[i]` from `starts[i]` on."""
        seqs, counts = [request.seq for request in requests], list(map(len, feeds))
        if self.batch.fit(seqs, starts, counts) == len(seqs):
            for request, start in zip(requests, starts, strict=True):
                self.rewind(request, start)
        step = self.batch.commit(seqs, starts, counts, **padding)
        for request, start, feed in zip(requests, starts, feeds, strict=True):
            request.start, request.fed, request.has_run = start, request.fed + list(feed), True
        numbers = [histories(request.fed, request.weights) for request in requests]
        for group, cache in enumerate(self.caches):
            if isinstance(cache, kv.StateCache):
                self.read_states(group, step.groups[group], requests, starts, numbers)
            else:
                self.attend(group, step.groups[group], starts, numbers)
        for request in requests:
            self.write_states(request)
        return step

    def run(self, request, chunk=1000):
        """Compute the tokens that lack KV, in chunks that end at the stops."""
        while (start := request.num_valid) < len(request.tokens):
            end = min([start + chunk, *(stop for stop in request.seq.stops if stop > start)])
            self.step([request], [start], [request.tokens[start:end]])
        return request

    def serve(self, tokens, salt=None, chunk=1000):
        """Returns the blocks that were hits."""
        request = self.run(self.admit(tokens, salt), chunk)
        self.publish(request)
        request.seq.close()
        return request.seq.num_cached // N

    def load(self, tokens, salt=None):
        """Like `serve`, but it only reads the hit."""
        request = self.admit(tokens, salt)
        self.step([request], [request.start], [[]])
        request.seq.close()
        return request.seq.num_cached // N

    def empty_device(self):
        """Forget what the device holds, and overwrite it."""
        self.prefix.flush()
        with self.prefix._tiers.lock:
            for group in self.prefix._tiers.groups:
                group.manager.clear()
        self.stream.synchronize()
        for cache, group in zip(self.caches, self.prefix._tiers.groups, strict=True):
            blocks = [
                block for block in range(cache.num_blocks) if block != group.pad or group.is_chain
            ]
            copy_or_zero(cache._planes, [-1] * len(blocks), blocks, self.stream)
        self.stream.synchronize()

    def planes(self, group, layer, numbers):
        spec = self.caches[group].spec
        shapes = [(spec.num_kv_heads, width) for width in (spec.head_dim, spec.v_head_dim) if width]
        return [bits_of(numbers, (group, layer, i), s, spec.dtype) for i, s in enumerate(shapes)]

    def attend(self, group, step, starts, numbers):
        cache, s = self.caches[group], self.stream
        spec, last = cache.spec, cache.spec.num_layers - 1
        new = np.concatenate(
            [np.zeros(0, np.uint64), *(n[at:] for n, at in zip(numbers, starts, strict=True))]
        )
        for layer in range(spec.num_layers):
            k, v, *_ = *self.planes(group, layer, new), None
            cache.store(layer, k, v, step.slot_mapping[: len(new)], stream=s)
        arrays = step.block_table, step.seq_lens, *step.csr, *cache.keys[:1], *cache.values[last:]
        copies, csr_host = [array.copy(stream=s) for array in arrays], step.csr_host

        def check():
            table, lengths, indptr, indices, in_last, *pages = (copy.numpy() for copy in copies)
            for ours, theirs in zip(csr_host, (indptr, indices, in_last), strict=True):
                assert ours.tolist() == theirs.tolist()
            for row, (start, history) in enumerate(zip(starts, numbers, strict=True)):
                first = max(start - spec.window + 1, 0) if spec.window else 0
                live = table[row, first // N : -(-len(history) // N)]
                assert lengths[row] == len(history)
                assert indices[indptr[row] : indptr[row + 1]].tolist() == live.tolist()
                assert not any(part[table[row, : first // N]].view("u1").any() for part in pages)
                at = np.arange(first, len(history))
                for i, (part, layer) in enumerate(zip(pages, (0, last), strict=False)):
                    expected = self.planes(group, layer, history[first:])[i]
                    assert part[table[row, at // N], at % N].tobytes() == expected.tobytes()

        self.checks.append(check)

    def states(self, group, history):
        """Each array of the state after those tokens. It starts as zeros."""
        cache = self.caches[group]
        for name, (shape, dtype) in cache.spec.arrays.items():
            for layer, array in enumerate(cache.arrays[name]):
                bits = bits_of(history[-1:], (group, name, layer), shape, dtype)
                yield array, bits[0] if len(history) else np.zeros(shape, dtype)

    def read_states(self, group, step, requests, starts, numbers):
        slots = [live_state(request, group) for request in requests]
        arrays, pairs = (step.state_slots, step.seq_lens, step.positions), []
        listed, lengths, positions = (array.copy(stream=self.stream) for array in arrays)
        for slot, start, history in zip(slots, starts, numbers, strict=True):
            for array, bits in self.states(group, history[:start]):
                pairs.append((array[slot].copy(stream=self.stream), bits))

        def check():
            assert listed.numpy().tolist() == slots + [-1] * (len(listed) - len(slots))
            assert lengths.numpy()[: len(slots)].tolist() == list(map(len, numbers))
            new = [
                at for start, n in zip(starts, numbers, strict=True) for at in range(start, len(n))
            ]
            assert positions.numpy()[: len(new)].tolist() == new
            for found, expected in pairs:
                assert found.numpy().tobytes() == expected.tobytes()

        self.checks.append(check)

    def write_states(self, request):
        for group, cache in enumerate(self.caches):
            if isinstance(cache, kv.StateCache) and request.has_run:
                for array, bits in self.states(group, histories(request.fed, request.weights)):
                    array[live_state(request, group)].copy_from(bits, stream=self.stream)

    def check(self):
        while self.checks:
            self.checks.pop(0)()

    def __exit__(self, kind, *_):
        self.prefix.close()
        if kind is None:
            self.check()


def live_state(request, group):
    """A real runtime's kernel reads this from `state_slots`."""
    return request.seq._groups[group].refs.ids()[0]
