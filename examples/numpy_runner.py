"""Runs the engine's steps with a NumPy model, whose K and V live in kvcuda's cache."""

from __future__ import annotations

import numpy as np
from engine import BLOCK_SIZE
from llama import Array, Llama, attend
from ranks import Ranks

import kvcuda as kv


class NumpyRunner:
    """Each rank stores and attends to its share of the heads, and repeats the rest of the model."""

    def __init__(self, model: Llama, cache: kv.PagedCache, stream: kv.Stream, ranks: Ranks) -> None:
        self.model, self.cache, self.stream, self.ranks = model, cache, stream, ranks

    def padding(self, num_tokens: int) -> dict[str, int]:
        return {}

    def run(self, step: kv.Step, tokens: list[int], wanted: list[int]) -> list[int]:
        cache, stream, ranks = self.cache, self.stream, self.ranks
        # An attention kernel would read the step's arrays on the GPU. NumPy has to fetch them.
        positions, query_starts = step.positions.numpy(), step.query_starts.numpy()
        slots = [
            (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:length]
            for blocks, length in zip(step.block_table.numpy(), step.seq_lens.numpy(), strict=True)
        ]
        context = kv.asarray(np.concatenate(slots), device=cache.device)
        context_ends = np.cumsum(list(map(len, slots)))

        def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
            q, k, v = (np.split(part, ranks.size, axis=1)[ranks.rank] for part in (q, k, v))
            cache.store(layer, k, v, step.slot_mapping, stream=stream)
            found = cache.gather(layer, context, dtype="float32", stream=stream)
            keys, values = (np.split(part.numpy(), context_ends[:-1]) for part in found)
            mixed = np.concatenate(list(map(attend, np.split(q, query_starts[1:-1]), keys, values)))
            return np.concatenate(ranks.all_gather(mixed), axis=1)

        logits = self.model.forward(np.array(tokens), positions, np.array(wanted, int), attention)
        # All ranks take rank 0's tokens, so that rounding cannot make their schedules differ.
        return [int(token) for token in ranks.all_gather(logits.argmax(axis=-1))[0]]
