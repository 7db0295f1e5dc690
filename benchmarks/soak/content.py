"""KV that is a function of a token's id, so that any thread knows what a block must hold."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import kvcuda as kv

Ids = NDArray[np.int64]
Bits = NDArray[np.uint16]
Heads = slice | Ids

BANK_ROWS = 512
STAMP_SHIFTS = np.arange(10, 59, 7)  # The rest of an id, in pieces the size of a mantissa.


class Content:
    """An even id is like real KV, which packs. An odd one is noise, and 0 was never written."""

    def __init__(self, spec: kv.CacheSpec, rng: np.random.Generator) -> None:
        shape = (spec.num_layers, 2, BANK_ROWS, spec.num_kv_heads, spec.head_dim)
        values = rng.standard_normal(shape, np.float32)
        values[rng.random(shape) < 0.001] *= 1e-12  # Packing lists these as exceptions.
        self._bank = values.astype(ml_dtypes.bfloat16).view(np.uint16)
        self._bank[:, :, 1::2] = rng.integers(1 << 16, size=self._bank[:, :, 1::2].shape)

    def rows(self, ids: Ids, heads: Heads) -> Bits:
        """[layers, K and V, tokens, heads, head size]. No two ids have a head in common."""
        rows = self._bank.take(ids % BANK_ROWS, axis=2)
        stamps = (ids[:, None, None] >> STAMP_SHIFTS & 0x7F).astype(np.uint16)
        rows[..., : len(STAMP_SHIFTS)] ^= stamps
        rows[:, :, ids == 0] = 0
        return rows[:, :, :, heads]


def new_ids(rng: np.random.Generator, num_blocks: int, block_size: int) -> Ids:
    """[blocks, tokens]. A quarter of the blocks are noise."""
    is_noise = rng.random((num_blocks, 1)) < 0.25
    return rng.integers(1, 1 << 57, (num_blocks, block_size)) << 1 | is_noise
