"""The cache and the table in plain NumPy. These trust their input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..paged._format import FP8_DTYPES
from ..paged._layouts import axes_of
from ..paged._spec import CacheSpec

Array = NDArray[Any]

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


class ReferenceCache:
    """What a PagedCache holds after the same calls. `keys` and `values` are writable arrays.

    A conversion keeps NaN as NaN, but which bits it has may differ from the kernels'.
    """

    def __init__(
        self,
        spec: CacheSpec,
        num_blocks: int,
        *,
        layout: str = "NHD",
        null_block: int | None = None,
        k_scale: ArrayLike = 1.0,
        v_scale: ArrayLike = 1.0,
    ) -> None:
        self._spec, self._null_block = spec, null_block
        pages = spec.num_layers, num_blocks, spec.block_size, spec.num_kv_heads
        keys = np.zeros((*pages, spec.head_dim), spec.dtype)
        self._parts: tuple[Array, ...]
        if spec.latent_dim:
            values, v_scale = keys[..., : spec.latent_dim], k_scale
            self._parts = values, keys[..., spec.latent_dim :]
        else:
            values = np.zeros((*pages, spec.v_head_dim), spec.dtype)
            self._parts = (keys, values) if spec.v_head_dim else (keys,)
        order = ["PNHD".index(axis) for axis in axes_of(layout)]
        self.keys: list[Array] = [layer.transpose(order) for layer in keys]
        self.values: list[Array] = [layer.transpose(order) for layer in values if spec.v_head_dim]
        self._scales = [
            np.broadcast_to(np.asarray(scale, np.float32).T, (spec.num_kv_heads, spec.num_layers)).T
            for scale in (k_scale, v_scale)
        ]

    def store(self, layer: int, k: Array, v: Array | None, slots: Iterable[int]) -> None:
        given = (k,) if v is None else (k, v)
        for part, scales, rows in zip(self._parts, self._scales[: len(given)], given, strict=True):
            rows = rows.reshape(len(rows), *part.shape[-2:])
            converted = _convert(rows, part.dtype, scales[layer])
            for row, slot in zip(converted, slots, strict=False):
                block, offset = divmod(int(slot), self._spec.block_size)
                if slot != -1 and block != self._null_block:
                    part[layer, block, offset] = row

    def gather(
        self, layer: int, slots: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> tuple[Array, Array | Any]:
        """The second is None if the cache has no V."""
        index = np.asarray(slots, np.int64)
        wanted = self._spec.dtype if dtype is None else np.dtype(dtype)
        found = []
        for part, scales in zip(self._parts, self._scales, strict=False):
            rows = part[layer][np.divmod(index, self._spec.block_size)]
            rows[index == -1] = 0
            found.append(_convert(rows, wanted, scales[layer]))
        return found[0], found[1] if self._spec.v_head_dim else None

    def copy_blocks(self, src: Iterable[int], dst: Iterable[int]) -> None:
        for source, target in zip(src, dst, strict=True):
            if source != -1 and target not in (-1, self._null_block):
                for part in self._parts:
                    part[:, target] = part[:, source]

    def copy_slots(self, src: ArrayLike, dst: ArrayLike) -> None:
        pairs, size = np.array([src, dst], np.int64), self._spec.block_size
        wanted = (pairs != -1).all(axis=0) & (pairs[1] // size != self._null_block)
        blocks, offsets = np.divmod(pairs[:, wanted], size)
        for part in self._parts:
            part[:, blocks[1], offsets[1]] = part[:, blocks[0], offsets[0]]


def _convert(rows: Array, dtype: np.dtype[Any], scales: Array) -> Array:
    if rows.dtype == dtype:
        return rows
    with np.errstate(all="ignore"):
        wide = rows.astype(np.float32)
        if rows.dtype.name in FP8_DTYPES:
            wide = wide * scales[:, None]
        if dtype.name in FP8_DTYPES:
            largest = _LARGEST[dtype.name]
            wide = np.clip(wide / scales[:, None], -largest, largest)
        return wide.astype(dtype)


@dataclass(frozen=True)
class ReferenceStep:
    block_table: Array
    seq_lens: Array
    slot_mapping: Array
    csr: tuple[Array, Array, Array]
    positions: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    query_starts: Array = field(default_factory=lambda: np.zeros(1, np.int32))

    @property
    def csr_host(self) -> tuple[Array, Array, Array]:
        return self.csr


class ReferenceTable:
    """What a BlockTable gives after the same calls."""

    def __init__(self, max_rows: int, max_blocks: int, block_size: int, *, pad: int = 0) -> None:
        self._rows: list[list[int]] = [[] for _ in range(max_rows)]
        self._max_blocks, self._block_size, self._pad = max_blocks, block_size, pad

    def blocks(self, row: int) -> list[int]:
        return list(self._rows[row])

    def append(self, row: int, blocks: Iterable[int]) -> None:
        self._rows[row] += map(int, blocks)

    def truncate(self, row: int, num_blocks: int) -> None:
        del self._rows[row][num_blocks:]

    def clear(self, row: int) -> None:
        self._rows[row] = []

    def swap(self, a: int, b: int) -> None:
        self._rows[a], self._rows[b] = self._rows[b], self._rows[a]

    def move(self, src: int, dst: int) -> None:
        self._rows[src], self._rows[dst] = [], self._rows[src]

    def commit(
        self,
        rows: Sequence[int],
        starts: Sequence[int],
        counts: Sequence[int],
        *,
        pad_rows: int | None = None,
        pad_tokens: int | None = None,
    ) -> ReferenceStep:
        size = self._block_size
        batch = [(self._rows[r], s, c) for r, s, c in zip(rows, starts, counts, strict=True)]
        batch += [([], 0, 0)] * ((pad_rows or 0) - len(batch))
        table = np.full((len(batch), self._max_blocks), self._pad, np.int32)
        lengths, slots, indptr, indices, last = [], [], [0], [], []
        for i, (blocks, start, count) in enumerate(batch):
            end = int(start + count)
            table[i, : len(blocks)] = blocks
            lengths.append(end)
            slots += [blocks[at // size] * size + at % size for at in range(start, end)]
            indices += blocks[: -(-end // size)]
            indptr.append(len(indices))
            last.append((end - 1) % size + 1 if end else 0)
        slots += [-1] * ((pad_tokens or 0) - len(slots))
        csr = np.array(indptr, np.int32), np.array(indices, np.int32), np.array(last, np.int32)
        positions = [at for _, start, count in batch for at in range(start, start + count)]
        return ReferenceStep(
            table,
            np.array(lengths, np.int32),
            np.array(slots, np.int64),
            csr,
            np.array(positions + [0] * (len(slots) - len(positions)), np.int64),
            np.cumsum([0, *(count for _, _, count in batch)], dtype=np.int32),
        )
