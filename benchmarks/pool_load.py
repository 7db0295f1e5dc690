"""Loading a 32k-token hit from the host into a pool, against a plain copy of the bytes it needs."""

import time
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np
import torch

import kvcuda as kv

from .decoding import BLOCK_SIZE, MODEL, VOCABULARY, Tokens
from .mixed_models import Spec, bytes_needed, chunks, first_in_sight, open_ready
from .parts import require
from .timing import GIB, Link, milliseconds, require_equal, shared_stream

TOKENS, CHUNK, PROMPTS, TURNS = 32 << 10, 2048, 3, 9
HIT = TOKENS - BLOCK_SIZE


def planes_of(cache: kv.PagedCache | kv.StateCache) -> list[Any]:
    """Each of a group's arrays, as integers by block or state."""
    if isinstance(cache, kv.PagedCache):
        arrays = [*cache.keys, *cache.values]
    else:
        arrays = [layer for layers in cache.arrays.values() for layer in layers]
    return [torch.from_dlpack(array).view(torch.int16) for array in arrays]


class Rotation:
    """Prompts whose KV and state are random bits. The host holds them all.

    The pool has room for less than two. They are opened in turn, so under LRU each has been
    evicted by the time it comes back, and its load must evict another.
    """

    def __init__(self, specs: list[Spec]) -> None:
        self.specs, self.stream = specs, shared_stream()
        room = bytes_needed(specs, TOKENS - CHUNK, TOKENS) * 4 // 3
        pool = kv.CachePool(specs, room, device=self.stream.device)
        self.planes = [planes_of(cache) for cache in pool.caches]
        self.prefix = kv.PrefixCache(pool, model=MODEL, host_bytes=PROMPTS * room, policy="lru")
        self.batch = kv.Batch(
            self.prefix, max_rows=1, max_blocks=TOKENS // BLOCK_SIZE, stream=self.stream
        )
        prompts = np.random.default_rng(0).integers(VOCABULARY, size=(PROMPTS, TOKENS), dtype="i4")
        self.prompts, self.open_seconds = cycle(prompts), list[float]()
        self.seq: kv.Sequence | None = None
        for prompt in prompts:
            self.expected = self.compute(prompt)  # Of the last, which is the one that is checked.

    def compute(self, prompt: Tokens) -> list[Any]:
        """Write and publish a prompt, and return what a hit of it must have."""
        with open_ready(self.batch, prompt) as seq:
            for start, count in chunks(seq, TOKENS, CHUNK):
                step = self.batch.commit([seq], [start], [count])
                for plane, ids in self.locate(step, start, start + count):
                    plane[ids] = plane[ids].random_(-(2**15), 2**15)
            seq.publish(TOKENS)
        self.prefix.flush()
        with open_ready(self.batch, prompt) as seq:
            return self.read_hit(seq)

    def locate(self, step: kv.Step, start: int | None, end: int) -> list[tuple[Any, Any]]:
        """Each plane with its state, or its blocks up to `end`: from `start`, or those in sight."""
        found = []
        for spec, planes, group in zip(self.specs, self.planes, step.groups, strict=True):
            if isinstance(spec, kv.StateSpec):
                ids = torch.from_dlpack(group.state_slots).long()
            else:
                first = first_in_sight(spec, end) if start is None else start // BLOCK_SIZE
                ids = torch.from_dlpack(group.block_table)[0, first : end // BLOCK_SIZE].long()
            found += [(plane, ids) for plane in planes]
        return found

    def read_hit(self, seq: kv.Sequence) -> list[Any]:
        step = self.batch.commit([seq], [HIT], [1])
        return [plane[ids] for plane, ids in self.locate(step, None, HIT)]

    def close_last(self) -> None:
        if self.seq:
            self.seq.close()

    def load(self) -> None:
        start = time.perf_counter()
        self.seq = self.batch.open(next(self.prompts))
        self.open_seconds.append(time.perf_counter() - start)
        self.batch.poll(wait=True)
        require(self.seq.num_cached == HIT, f"only {self.seq.num_cached} tokens were found")

    def check(self) -> None:
        """The pool is zeroed before the checked load, so a block that had stayed there fails."""
        self.close_last()
        while len(self.open_seconds) % PROMPTS != PROMPTS - 1:
            self.load()
            self.close_last()
        self.stream.device.synchronize()
        for planes in self.planes:
            for plane in planes:
                plane.zero_()
        self.stream.device.synchronize()
        self.load()
        assert self.seq
        for found, expected in zip(self.read_hit(self.seq), self.expected, strict=True):
            require(expected.any(), "a hit on the GPU has lost what was written")
            require_equal(found, expected, "a hit on the host")
        stats, meant = self.prefix.stats, len(self.open_seconds) * HIT
        require(stats.host_tokens == meant, f"{meant} tokens were to come from the host: {stats}")


def time_load(specs: list[Spec], link: Link) -> dict[str, float]:
    rotation, nbytes = Rotation(specs), bytes_needed(specs, HIT, HIT)
    with rotation.prefix:
        rivals = {"link": lambda: link.copy(0, True), "load": rotation.load}
        times = milliseconds(rivals, TURNS, prepare=rotation.close_last)
        rotation.check()
    return {
        "bytes": nbytes,
        "link_ms": round(times["link"] * nbytes / GIB, 4),
        "load_ms": times["load"],
        "of_which_open_ms": round(median(rotation.open_seconds) * 1e3, 4),
    }
