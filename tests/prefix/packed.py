"""Sizes and shortcuts for the tests of packed tiers."""

import kvcuda as kv
from kvcuda.offload._packing import body_bytes, max_spill_bytes

from .helpers import BF16, Engine, N

# Its pages are whole tiles, so it packs as a model's blocks do.
WIDE = kv.CacheSpec(num_layers=2, num_kv_heads=8, head_dim=256, block_size=N, dtype="bfloat16")
BODY, SPILL = body_bytes(BF16), max_spill_bytes(BF16)


def store(s, folder, tokens, packed=True, spec=BF16):
    with Engine(s, 16, disk=folder, packed=packed, spec=spec) as engine:
        return engine.serve(tokens)


def from_host(engine, tokens):
    engine.empty_device()
    return engine.load(tokens)
