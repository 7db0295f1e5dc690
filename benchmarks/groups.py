"""Models whose layers differ: what one pool gives them in memory and hits, and what it costs."""

import argparse
import json
from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy as np

import kvcuda as kv

from .decoding import (
    BLOCK_SIZE,
    MODEL,
    ROWS,
    SPEC,
    STEPS,
    VOCABULARY,
    BatchDecoder,
    blocks_for,
    time_steps,
)
from .mixed_models import Spec, bytes_needed, chunks, first_in_sight, open_ready, shapes
from .parts import Measured, Part, Unavailable, require

GIB = 2**30
SHRINK, POOL_BYTES = 64, 20 * GIB  # For memory_in_use, which divides every size by SHRINK.
PHASES = {"long": (16 << 10, 32 << 10), "short": (100, 1000), "long_again": (16 << 10, 32 << 10)}
TURNOVER = 4  # A phase lasts until its prompts have needed the whole pool this many times.
CHUNK, DECODE_EVERY = 512, 8192  # In prompt tokens.
TRACE_BLOCK, UNIFORM_BLOCKS, TRACE_CHUNK = 512, 3000, 8192
STEP_LENGTH, STEP_WINDOW, STEP_TURNS = 512, 128, 15


@dataclass(eq=False)
class Running:
    seq: kv.Sequence
    end: int = 0
    needed: int = 0  # Bytes, for its last step.


class Overload:
    """Admits prompts without pause. At each refusal, one other sequence ends, picked at random."""

    def __init__(self, specs: list[Spec], prefix: kv.PrefixCache, nbytes: int) -> None:
        self.specs, self.nbytes, self.rng = specs, nbytes, np.random.default_rng(0)
        self.batch = kv.Batch(prefix, max_rows=4096, max_blocks=2304)
        self.running: list[Running] = []
        self.shares: list[float] = []
        self.prefilled = 0

    def phase(self, shortest: int, longest: int) -> list[float]:
        """The share of the pool that running sequences needed at each refusal."""
        self.shares, admitted = [], 0
        while admitted < TURNOVER * self.nbytes:
            length = int(self.rng.integers(shortest, longest + 1))
            prompt = self.rng.integers(VOCABULARY, size=length, dtype=np.int32)
            self.running.append(new := Running(open_ready(self.batch, prompt)))
            for _, count in chunks(new.seq, length, CHUNK):
                while not self.commit([new], count):
                    self.end_one()
            self.prefilled += length
            everyone = self.prefilled >= DECODE_EVERY
            self.prefilled %= DECODE_EVERY
            while not self.commit(self.running if everyone else [new], 1):
                self.end_one()
            decoded = [each.seq for each in (self.running if everyone else [new])]
            self.batch.extend(decoded, self.rng.integers(VOCABULARY, size=len(decoded)))
            admitted += new.needed
        return self.shares

    def commit(self, rows: list[Running], count: int) -> bool:
        seqs, starts = [each.seq for each in rows], [each.end for each in rows]
        try:
            self.batch.commit(seqs, starts, [count] * len(rows))
        except kv.CacheFullError:
            self.shares.append(sum(each.needed for each in self.running) / self.nbytes)
            require(self.shares[-1] <= 1, "the sequences hold less than they need")
            return False
        for each in rows:
            each.needed = bytes_needed(self.specs, each.end, each.end + count)
            each.end += count
        return True

    def end_one(self) -> None:
        ended = self.running.pop(self.rng.integers(len(self.running) - 1))  # Never the newest.
        ended.seq.publish(ended.end)
        ended.seq.close()


def memory_in_use(_: argparse.Namespace) -> Measured:
    nbytes, raw = POOL_BYTES // SHRINK, {}
    for model, specs in shapes(SHRINK).items():
        with kv.PrefixCache(kv.CachePool(specs, nbytes, device="cpu"), model=MODEL) as prefix:
            overload = Overload(specs, prefix, nbytes)
            for phase, lengths in PHASES.items():
                shares = overload.phase(*lengths)
                raw[f"{model}, {phase}"] = {
                    "refusals": len(shares),
                    "mean": round(mean(shares), 4),
                    "least": round(min(shares), 4),
                }
    return {"memory_in_use": min(each["mean"] for each in raw.values())}, raw


def hit_ratio(trace: list[Any], memory: kv.PagedCache | kv.CachePool, caches: list[Any]) -> float:
    """Serve one prompt at a time. Each block is marked with its id, which a hit must show."""
    stream, hits = kv.Device("cpu").stream(), 0
    with kv.PrefixCache(memory, model=MODEL) as prefix:
        width = max(len(line["hash_ids"]) for line in trace)
        batch = kv.Batch(prefix, max_rows=1, max_blocks=width, stream=stream)
        for line in trace:
            ids, length = np.array(line["hash_ids"], np.int32), line["input_length"]
            marks = ids.view(np.float16).reshape(-1, 2, 1, 1)  # An id's bits fill a K and a V.
            seq = open_ready(batch, np.repeat(ids, TRACE_BLOCK)[:length])
            for start, count in chunks(seq, length, TRACE_CHUNK):
                step, first = batch.commit([seq], [start], [count]), start // TRACE_BLOCK
                for cache, group in zip(caches, step.groups, strict=True):
                    if start == seq.num_cached:
                        seen = slice(first_in_sight(cache.spec, start), first)
                        slots = group.block_table.numpy()[0, seen] * TRACE_BLOCK
                        found = np.stack(cache.gather(0, slots, stream=stream), axis=1)
                        require(found.tobytes() == marks[seen].tobytes(), "a hit has other KV")
                    k, v = marks[first:, 0], marks[first:, 1]
                    cache.store(0, k, v, group.slot_mapping[::TRACE_BLOCK], stream=stream)
            hits += seq.num_cached
            seq.publish(length)
            seq.close()
    return hits / int(sum(line["input_length"] for line in trace))


def hits_against_uniform(args: argparse.Namespace) -> Measured:
    """Gemma 3's layers, each with one value a token for K and one for V."""
    if args.trace is None:
        raise Unavailable("it needs --trace")
    trace = [json.loads(line) for line in args.trace.read_text().splitlines()]
    full, local, every = (
        kv.CacheSpec(layers, 1, 1, TRACE_BLOCK, "float16", window=window)
        for layers, window in ((10, None), (52, 1024), (62, None))
    )
    uniform = kv.PagedCache(every, UNIFORM_BLOCKS, device="cpu")
    pool = kv.CachePool([full, local], UNIFORM_BLOCKS * every.block_bytes, device="cpu")
    ratios = {
        "uniform": hit_ratio(trace, uniform, [uniform]),
        "pool": hit_ratio(trace, pool, list(pool.caches)),
    }
    return {"hits_vs_uniform": ratios["pool"] / ratios["uniform"]}, {"token_hit_ratio": ratios}


def step_of_one(_: argparse.Namespace) -> Measured:
    """Both memories are full, and the window is short enough to give blocks up at every step."""
    stream, count = kv.Device(0).stream(), blocks_for(STEP_LENGTH, STEP_TURNS)
    shape = SPEC.num_layers, SPEC.num_kv_heads, SPEC.head_dim, BLOCK_SIZE, SPEC.dtype
    state = kv.StateSpec(SPEC.num_layers, {"ssm": ((8, 64), "float32")})
    specs: list[Spec] = [SPEC, kv.CacheSpec(*shape, window=STEP_WINDOW), state]
    memories: dict[str, kv.PagedCache | kv.CachePool] = {
        "one": kv.PagedCache(SPEC, count, device=stream.device),
        "three": kv.CachePool(specs, 3 * count * SPEC.block_bytes, device=stream.device),
    }
    with (
        kv.PrefixCache(memories["one"], model=MODEL) as plain,
        kv.PrefixCache(memories["three"], model=MODEL) as mixed,
    ):
        one, three = (BatchDecoder(prefix, stream, STEP_LENGTH) for prefix in (plain, mixed))
        for decoder in one, three, three, three:
            decoder.fill(count)
        times = time_steps(
            {"one": (one, STEPS), "three": (three, STEPS)}, stream.device, STEP_TURNS
        )
        one.check()
        full, window, states = three.results[0].groups
        three.check_step(full)
        three.check_step(window)
        slots = states.state_slots.numpy()
        require(len(set(slots[slots >= 0])) == ROWS, "the rows do not have a state each")
    return {"step_of_one": times["three"]["mean_us"] / times["one"]["mean_us"]}, {"step": times}


def of_link(_: argparse.Namespace) -> Measured:
    from .pool_load import time_load  # These need torch, and the parts without a GPU do not.
    from .timing import Link

    link = Link()
    times = {model: time_load(shapes()[model], link) for model in ("gemma-3", "qwen3-next")}
    return {"of_link": min(each["link_ms"] / each["load_ms"] for each in times.values())}, times


PARTS = {
    "memory": Part(memory_in_use, needs_gpu=False),
    "hits": Part(hits_against_uniform, needs_gpu=False),
    "step": Part(step_of_one, needs_gpu=True),
    "load": Part(of_link, needs_gpu=True),
}
