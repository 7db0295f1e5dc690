"""Runs the engine's steps with a NumPy model, whose K and V live in kvcuda's caches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from model import Array, Model, attend
from ranks import Ranks

import kvcuda as kv


def visible_slots(step: kv.Step, starts: Array, spec: kv.CacheSpec) -> list[Array]:
    """By row, the slots of the positions that its new tokens see, in order."""
    slots, tables, window, size = [], step.block_table.numpy(), spec.window, spec.block_size
    for blocks, start, end in zip(tables, starts, step.seq_lens.numpy(), strict=True):
        # A window's table is indexed by position too, but the blocks before it may be gone.
        seen = np.arange(max(start - window + 1, 0) if window else 0, end)
        slots.append(blocks[seen // size] * size + seen % size)
    return slots


class NumpyRunner:
    """Each rank stores and attends to its share of the heads, and repeats the rest of the model."""

    def __init__(
        self, model: Model, caches: Sequence[kv.PagedCache], stream: kv.Stream, ranks: Ranks
    ) -> None:
        """`caches` has one for each of `model.groups`."""
        self.model, self.caches, self.stream, self.ranks = model, caches, stream, ranks

    def padding(self, num_tokens: int) -> dict[str, int]:
        return {}

    def run(self, step: kv.Step, tokens: list[int], wanted: list[int]) -> list[int]:
        model, stream, ranks = self.model, self.stream, self.ranks
        # An attention kernel would read the step's arrays on the GPU. NumPy has to fetch them.
        positions, query_starts = step.positions.numpy(), step.query_starts.numpy()
        starts = positions[query_starts[:-1]]
        contexts = []  # By group: all rows' slots end to end, and the offsets between rows.
        for group, cache in zip(step.groups, self.caches, strict=True):
            slots = visible_slots(group, starts, cache.spec)
            bounds = np.cumsum([len(row) for row in slots[:-1]], dtype=int)
            contexts.append((kv.asarray(np.concatenate(slots), device=stream.device), bounds))

        copies = max(ranks.size // model.num_kv_heads, 1)  # Ranks that hold the same head.

        def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
            window = model.windows[layer]
            group, index = model.groups.index(window), model.windows[:layer].count(window)
            cache, (context, bounds) = self.caches[group], contexts[group]
            shares = (np.split(part, ranks.size // copies, axis=1) for part in (q, k, v))
            q, k, v = (share[ranks.rank // copies] for share in shares)
            cache.store(index, k, v, step.groups[group].slot_mapping, stream=stream)
            found = cache.gather(index, context, dtype="float32", stream=stream)
            keys, values = (np.split(part.numpy(), bounds) for part in found)
            rows = zip(np.split(q, query_starts[1:-1]), keys, values, strict=True)
            mixed = np.concatenate([attend(*row, window) for row in rows])
            return np.concatenate(ranks.all_gather(mixed)[::copies], axis=1)

        logits = model.forward(np.array(tokens), positions, np.array(wanted, int), attention)
        # All ranks take rank 0's tokens, so that rounding cannot make their schedules differ.
        return [int(token) for token in ranks.all_gather(logits.argmax(axis=-1))[0]]
