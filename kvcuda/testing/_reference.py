"""PagedCache and BlockTable in plain NumPy, to test against. They do not check their input."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..paged._layouts import axis_order
from ..paged._spec import CacheSpec, format_of
from ._arithmetic import Array, decode, encode, normalise, rotate


class ReferenceCache:
    """What a PagedCache holds after the same calls. Its arrays are writable.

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
        self._planes: dict[str, Array] = {}  # By role, as [layers, blocks, tokens, heads, ...].
        laid_out: dict[str, list[Array]] = {}
        for plane in format_of(spec).layer_planes:
            array = np.zeros((spec.num_layers, num_blocks, *plane.shape), plane.dtype)
            self._planes[plane.role] = array
            laid_out[plane.role] = [layer.transpose(axis_order(layout, plane)) for layer in array]
        self.keys: list[Array] = laid_out["keys"]
        self.values: list[Array] = laid_out.get("values", [])
        self.key_scales: list[Array] = laid_out.get("key_scales", [])
        self.value_scales: list[Array] = laid_out.get("value_scales", [])
        # The planes of K, and those of V: in each, the elements and then any scales.
        parts = [[a for role, a in self._planes.items() if role[0] == first] for first in "kv"]
        self._parts = [part for part in parts if part]
        if split := spec.latent_dim:
            self.values, v_scale = [layer[..., :split] for layer in self.keys], k_scale
            self._parts = [[half] for half in np.split(self._planes["keys"], [split], axis=-1)]
        self._scales = [
            np.broadcast_to(np.asarray(scale, np.float32).T, (spec.num_kv_heads, spec.num_layers)).T
            for scale in (k_scale, v_scale)
        ]

    def store(self, layer: int, k: Array, v: Array | None, slots: Iterable[int]) -> None:
        given = (k,) if v is None else (k, v)
        slots = list(slots)  # They are read once for each plane.
        for part, scales, rows in zip(self._parts, self._scales[: len(given)], given, strict=True):
            rows = rows.reshape(len(rows), self._spec.num_kv_heads, rows.shape[-1])
            for plane, encoded in zip(part, encode(rows, self._spec, scales[layer]), strict=True):
                for row, slot in zip(encoded, slots, strict=False):
                    if self._is_written(slot):
                        plane[layer][divmod(int(slot), self._spec.block_size)] = row

    def rotate_and_store(
        self,
        layer: int,
        q: Array,
        k: Array,
        v: Array | None,
        slots: ArrayLike,
        positions: ArrayLike,
        cos_sin: Array,
        *,
        q_weight: Array | None = None,
        k_weight: Array | None = None,
        eps: float = 1e-6,
        interleaved: bool = False,
    ) -> None:
        """Rewrites `q`. The kernels round intermediates differently, so last bits may differ."""
        slots = np.asarray(slots, np.int64)
        rows = np.flatnonzero([self._is_written(slot) for slot in slots])
        angles = cos_sin[np.asarray(positions, np.int64)[rows]]
        k = k.reshape(len(k), self._spec.num_kv_heads, k.shape[-1])
        q[rows] = rotate(normalise(q[rows], q_weight, eps), angles, interleaved)
        k = rotate(normalise(k[rows], k_weight, eps), angles, interleaved)
        self.store(layer, k, None if v is None else v[rows], slots[rows])

    def gather(
        self, layer: int, slots: ArrayLike, *, dtype: DTypeLike | None = None
    ) -> tuple[Array, Array | Any]:
        """K and V at `slots`. V is None if the cache has no V."""
        index = np.asarray(slots, np.int64)
        default = np.float32 if self.key_scales else self._spec.dtype
        wanted = np.dtype(default if dtype is None else dtype)
        found = []
        for part, scales in zip(self._parts, self._scales, strict=False):
            stored = [plane[layer][np.divmod(index, self._spec.block_size)] for plane in part]
            for rows in stored:
                rows[index == -1] = 0
            found.append(decode(stored, wanted, scales[layer]))
        return found[0], found[1] if self._spec.v_head_dim else None

    def copy_blocks(self, src: Iterable[int], dst: Iterable[int]) -> None:
        for source, target in zip(src, dst, strict=True):
            if source != -1 and target not in (-1, self._null_block):
                for plane in self._planes.values():
                    plane[:, target] = plane[:, source]

    def copy_slots(self, src: ArrayLike, dst: ArrayLike) -> None:
        pairs, size = np.array([src, dst], np.int64), self._spec.block_size
        wanted = (pairs != -1).all(axis=0) & (pairs[1] // size != self._null_block)
        blocks, offsets = np.divmod(pairs[:, wanted], size)
        for plane in self._planes.values():
            plane[:, blocks[1], offsets[1]] = plane[:, blocks[0], offsets[0]]

    def _is_written(self, slot: int) -> bool:
        return bool(slot != -1 and slot // self._spec.block_size != self._null_block)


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
