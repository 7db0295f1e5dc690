"""Movers, what their caches hold, and strategies for blocks that pack."""

from contextlib import ExitStack

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import LAYOUTS, assert_cache, rows
from ..paged.helpers import filled

PRIORITIES = st.sampled_from(["low", "high"])

SPECIALS = [0x0000, 0x8000, 0x0001, 0x807F, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x7F81, 0x7F7F, 0x0080]


def pages(model, layout):
    """Each plane of a reference cache, as [P, N, H, D]."""
    order = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "HPND": (1, 2, 0, 3)}[layout]
    return [plane.transpose(order) for plane in model.keys + model.values]


def mover_for(cache, num_blocks=4, **options):
    return kv.Mover(cache, kv.HostCache(cache.spec, num_blocks, device=cache.device), **options)


def fill(cache, block, byte, stream):
    for plane in cache.keys + cache.values:
        plane[block].view("uint8").copy_from(byte, stream=stream)


def bytes_in(cache, block):
    return {
        byte for plane in cache.keys + cache.values for byte in set(plane[block].numpy().tobytes())
    }


class OffloadMachine(RuleBasedStateMachine):
    """Only stores wait, for the transfers before them. The Mover must order the rest itself."""

    SPEC = kv.CacheSpec(3, 2, 8, 2, "bfloat16")
    PACKED = False
    block = st.integers(0, 4)
    stream = st.integers(0, 1)

    def __init__(self, dev):
        super().__init__()
        self.dev, self.streams, self.holds = dev, [dev.stream(), dev.stream()], ExitStack()
        self.transfers, self.last_store, self.seed = [], dev.stream().record(), 0

    @initialize(layout=st.sampled_from(LAYOUTS), staging=st.sampled_from([1, 500, 2**20]))
    def create(self, layout, staging):
        self.cache, self.model = filled(self.dev, self.SPEC, 5, layout=layout)
        self.planes = pages(self.model, layout)
        self.parked = [np.zeros_like(plane) for plane in self.planes]
        host = kv.HostCache(self.SPEC, 5, device=self.dev, packed=self.PACKED)
        self.movers = [kv.Mover(self.cache, host, staging_bytes=staging) for _ in self.streams]

    @rule(stream=stream, layer=st.integers(0, 2), slots=st.lists(st.integers(0, 9), unique=True))
    def store(self, stream, layer, slots):
        s, self.seed = self.streams[stream], self.seed + 1
        for earlier in [*self.transfers, self.last_store]:
            s.wait(earlier)
        k, v = rows(len(slots), self.SPEC, seed=self.seed)
        self.cache.store(layer, k, v, slots, stream=s)
        self.model.store(layer, k, v, slots)
        self.transfers, self.last_store = [], s.record()

    @rule(
        stream=stream,
        pairs=st.dictionaries(block, block, min_size=1),
        priority=PRIORITIES,
        layerwise=st.none() | st.booleans(),
    )
    def move(self, stream, pairs, priority, layerwise):
        s, mover, dst, src = self.streams[stream], self.movers[stream], [*pairs], [*pairs.values()]
        s.wait(self.last_store)
        if layerwise is None:
            transfer = mover.offload(src, dst, stream=s, priority=priority)
        else:
            transfer = mover.retrieve(src, dst, stream=s, priority=priority, layerwise=layerwise)
        self.transfers.append(transfer)
        ends = (self.parked, self.planes) if layerwise is None else (self.planes, self.parked)
        for new, old in zip(*ends, strict=True):
            new[dst] = old[src]

    @rule(stream=stream)
    def stall(self, stream):
        self.holds.enter_context(hold(self.streams[stream]))

    @rule()
    def poll(self):
        for transfer in reversed(self.transfers):
            transfer.done()

    @rule()
    def verify(self):
        self.holds.close()
        for transfer in reversed(self.transfers):  # The host device runs the last one first.
            transfer.wait()
        assert_cache(self.cache, self.model)

    def teardown(self):
        if hasattr(self, "movers"):
            self.verify()
            self.move(0, dict(enumerate(range(5))), "high", False)
            self.verify()


@st.composite
def specs(draw):
    head_dim = draw(st.sampled_from([1, 3, 8, 12, 46, 64, 72, 576]))
    kind = draw(st.sampled_from(["plain", "widths", "mla"][: 2 + (head_dim > 1)]))
    width = draw(st.sampled_from([1, 8, 24, 128]))
    return kv.CacheSpec(
        draw(st.integers(1, 3)),
        draw(st.integers(1, 5)),
        head_dim,
        draw(st.sampled_from([1, 3, 4, 16])),
        "bfloat16",
        v_head_dim=width if kind == "widths" else None,
        latent_dim=min(width, head_dim - 1) if kind == "mla" else None,
    )


@st.composite
def fills(draw):
    """Exponents in a window anywhere in the range, with a share of any other bits among them."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    top, depth = draw(st.integers(0, 255)), draw(st.sampled_from([1, 14, 15, 16, 17, 256]))
    share = draw(st.sampled_from([0, 0.002, 0.014, 0.1, 1]))
    patterns = st.integers(0, 2**16 - 1) | st.sampled_from(SPECIALS)
    others = draw(st.lists(patterns, min_size=1, max_size=6))

    def fill(shape, dtype):
        exponents = np.maximum(top - rng.integers(0, depth, shape), 0)
        values = rng.integers(0, 2**16, shape) & 0x807F | exponents << 7
        values = np.where(rng.random(shape) < share, rng.choice(others, shape), values)
        return values.astype(np.uint16).view(dtype)

    return fill
