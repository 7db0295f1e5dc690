"""Packed offload and retrieve against plain pinned copies, on real KV and on random bits."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

import kvcuda as kv

from .timing import GIB, LINK_TURNS, Link, Result, Work, milliseconds, require_equal, shared_stream

BLOCK_SIZE = 16
POOL_GIB, CALL_BYTES = 4, 64 << 20  # For the capacity.


class Rig:
    """A 2 GiB cache, whose blocks are dealt at random into sources and targets."""

    def __init__(self, layers: int, heads: int, head_dim: int) -> None:
        self.spec = kv.CacheSpec(layers, heads, head_dim, BLOCK_SIZE, "bfloat16")
        self.count = count = GIB // self.spec.block_bytes
        self.nbytes = count * self.spec.block_bytes
        shape = layers, 2, 2 * count, BLOCK_SIZE, heads, head_dim
        self.memory = torch.empty(shape, dtype=torch.int16, device="cuda")
        planes = self.memory.view(torch.bfloat16)
        self.cache = kv.PagedCache.wrap(planes[:, 0], planes[:, 1], stream=shared_stream())
        self.source, self.target = np.random.default_rng(0).permutation(2 * count).reshape(2, count)

    def fill(self, real: Any) -> None:
        """Each layer's K and V take the values of one real layer's, in order, over and over."""
        for layer, planes in enumerate(self.memory):
            for plane, values in zip(planes, real[layer % len(real)], strict=True):
                repeats = -(-plane.numel() // values.numel())
                plane.view(-1).copy_(values.flatten().repeat(repeats)[: plane.numel()])

    def times(self, link: Link) -> dict[str, float]:
        stream, parked = shared_stream(), np.arange(self.count)
        with kv.HostCache(self.spec, self.count, device=0, packed=True) as host:
            mover = kv.Mover(self.cache, host)
            rivals: dict[str, Work] = {
                "link_offload": lambda: link.copy(0, False, self.nbytes),
                "offload": lambda: [mover.offload(self.source, parked, stream=stream)],
                "link_retrieve": lambda: link.copy(1, True, self.nbytes),
                "retrieve": lambda: [mover.retrieve(parked, self.target, stream=stream)],
                "layerwise": lambda: [
                    mover.retrieve(parked, self.target, stream=stream, layerwise=True)
                ],
            }
            source, target = torch.tensor(np.array([self.source, self.target]), device="cuda")
            self.memory[:, :, target] = -1
            first = mover.offload(self.source, parked, stream=stream)
            first.wait()
            times = milliseconds(rivals, LINK_TURNS)
            require_equal(self.memory[:, :, target], self.memory[:, :, source], "packed")
        record = first.record
        return times | {
            "first_offload": round((record.delay_ms or 0) + (record.duration_ms or 0), 3),
            "link_share": round((record.link_bytes or 0) / record.nbytes, 4),
        }

    def capacity(self) -> dict[str, float]:
        """By the pool's own account, and by the process's, which has the spare reservations too."""
        step, total = CALL_BYTES // self.spec.block_bytes, POOL_GIB * self.count
        self.cache.device.trim()
        before = resident_bytes()
        with kv.HostCache(self.spec, total, device=0, packed=True) as host:
            mover = kv.Mover(self.cache, host)
            for first in range(0, total, step):
                parked = np.arange(first, min(first + step, total))
                mover.offload(self.source[parked % self.count], parked).wait()
            held = {"nbytes": host.nbytes, "resident": resident_bytes() - before}
        return {name: round(POOL_GIB * self.nbytes / nbytes, 4) for name, nbytes in held.items()}


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(dump: Path) -> Result:
    shared_stream()
    real, link = torch.from_numpy(np.load(dump).view(np.int16)).cuda(), Link()
    layers, _, tokens, heads, head_dim = real.shape
    shapes = {"own": (layers, heads, head_dim), "8_heads": (32, 8, 128), "1_heads": (32, 1, 128)}
    times, noise, capacity = {}, {}, {}
    for name, shape in shapes.items():
        rig = Rig(*shape)
        rig.fill(real)
        times[name], capacity[name] = rig.times(link), rig.capacity()
        rig.memory.random_(-(2**15), 2**15)
        noise[name] = rig.times(link)

    def of_link(runs: dict[str, dict[str, float]]) -> float:
        ways = "offload", "retrieve"
        return min(run[f"link_{way}"] / run[way] for run in runs.values() for way in ways)

    figures = {
        "of_link": of_link(times),
        "capacity": min(min(ratios.values()) for ratios in capacity.values()),
        "noise_of_link": of_link(noise),
    }
    raw = {"kv": dump.name, "tokens": tokens, "real_ms": times, "noise_ms": noise}
    return figures, raw | {"capacity": capacity}
