"""The prefix cache's hits against LRU's, and the time to open a prompt from each tier."""

import json
import mmap
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvcuda as kv

from .timing import GIB, Link, Result, milliseconds, require_equal, shared_stream, time_host

LAYERS, BLOCK_SIZE, HEAD_DIM = 32, 16, 128
SIZES = 1000, 3000, 10_000, 30_000
RESIDENT_TOKENS, PARKED_TOKENS = 128 << 10, 32 << 10


def hit_ratios(trace: Path, policy: str) -> list[float]:
    command = [sys.executable, "-m", "kvcuda", "replay", str(trace), "--json", "--policy", policy]
    output = subprocess.check_output([*command, "--blocks", *map(str, SIZES)], text=True)
    return [json.loads(line)["token_hit_ratio"] for line in output.splitlines()]


class Rig:
    """A cache with room for one prompt, whose random KV is published. Tokens are a Python list."""

    def __init__(self, heads: int, num_tokens: int, **options: Any) -> None:
        self.stream, count = shared_stream(), num_tokens // BLOCK_SIZE
        shape = LAYERS, 2, count, BLOCK_SIZE, heads, HEAD_DIM
        self.memory = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device="cuda")
        planes = self.memory.view(torch.bfloat16)
        cache = kv.PagedCache.wrap(planes[:, 0], planes[:, 1], stream=self.stream)
        self.prefix = kv.PrefixCache(cache, model="llama-3.1-8b@benchmark", **options)
        self.tokens = np.random.default_rng(0).integers(128_256, size=num_tokens).tolist()
        self.nbytes = (count - 1) * cache.spec.block_bytes  # The last block is never a hit.
        with self.prefix.open(self.tokens, stream=self.stream) as seq:
            self.expected = self.memory[:, :, seq.blocks[:-1]]
            seq.publish(num_tokens)
        self.prefix.flush()

    def evict(self) -> None:
        self.prefix.flush()
        with self.prefix.open(self.tokens, "another tenant", stream=self.stream):
            self.memory.zero_()

    def open(self) -> None:
        with self.prefix.open(self.tokens, stream=self.stream) as seq:
            if seq.num_cached != len(self.tokens) - BLOCK_SIZE:
                raise AssertionError(f"only {seq.num_cached} tokens were found")

    def check_and_close(self, tier: str) -> None:
        stats = self.prefix.stats
        by_tier = stats.device_tokens, stats.host_tokens, stats.disk_tokens
        if getattr(stats, f"{tier}_tokens") != sum(by_tier):
            raise AssertionError(f"every hit was meant to be on the {tier}: {stats}")
        with self.prefix, self.prefix.open(self.tokens, stream=self.stream) as seq:
            require_equal(self.memory[:, :, seq.blocks[:-1]], self.expected, tier)


def resident_microseconds() -> dict[str, float]:
    rig = Rig(1, RESIDENT_TOKENS)
    blocks = [row.tobytes() for row in np.array(rig.tokens, np.int32).reshape(-1, BLOCK_SIZE)]

    def hashing() -> None:
        key = bytes(32)
        for block in blocks:
            key = sha256(key + block).digest()

    times = time_host({"hashing": lambda: hashing, "open": lambda: rig.open}, 1, turns=21)
    rig.check_and_close("device")
    return times


def host_milliseconds(heads: int, link: Link) -> dict[str, float]:
    rig = Rig(heads, PARKED_TOKENS, host_bytes=heads * GIB // 2)
    rivals = {"link": lambda: link.copy(0, True), "open": rig.open}
    times = milliseconds(rivals, prepare=rig.evict)
    rig.check_and_close("host")
    return times | {"link": round(times["link"] * rig.nbytes / GIB, 4)}


def disk_milliseconds(folder: Path) -> dict[str, float]:
    rig = Rig(8, PARKED_TOKENS, host_bytes=0, disk=folder, disk_bytes=5 * GIB)
    files = sorted(folder.rglob("*.kv"))[:-1]
    buffers = [mmap.mmap(-1, files[0].stat().st_size) for _ in range(16)]
    os.sync()

    def read_share(share: int, count: int) -> None:
        for path in files[share::count]:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            if os.readv(descriptor, [buffers[share]]) != len(buffers[share]):
                raise AssertionError(f"{path} was not read whole")
            os.close(descriptor)

    def read_all(count: int) -> None:
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(read_share, range(count), [count] * count))

    def make_cold() -> None:
        rig.evict()
        for path in files:
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    rivals = {
        "8_threads": lambda: read_all(8),
        "16_threads": lambda: read_all(16),
        "open": rig.open,
    }
    times = milliseconds(rivals, turns=3, prepare=make_cold)
    rig.check_and_close("disk")
    return times


def measure(trace: Path | None, disk: Path | None) -> Result:
    figures, hits = {}, {}
    if trace is None:
        print("Without --trace, the hit ratios stay as they are.", file=sys.stderr)
    else:
        hits = {policy: hit_ratios(trace, policy) for policy in ("reuse", "lru")}
        gains = [ours / lru for ours, lru in zip(*hits.values(), strict=True)]
        figures = {"hits_vs_lru_small": min(gains[:2]), "hits_vs_lru_worst": min(gains)}
    resident, link = resident_microseconds(), Link()
    host = {f"{heads}_heads": host_milliseconds(heads, link) for heads in (8, 1)}
    with tempfile.TemporaryDirectory(dir=disk) as folder:
        cold = disk_milliseconds(Path(folder))
    figures |= {
        "open_of_hashing": resident["open"] / resident["hashing"],
        "host_of_link": host["8_heads"]["link"] / host["8_heads"]["open"],
        "disk_of_device": min(cold["8_threads"], cold["16_threads"]) / cold["open"],
    }
    return figures, {"hits": hits, "resident_us": resident, "host_ms": host, "disk_ms": cold}
