"""Keep a recurrent layer's state beside an attention layer's KV in one pool, and reuse both.

The model is a toy with random weights. Its state never forgets a token, so a hit that restored the
wrong one would change the text.
"""

from __future__ import annotations

import argparse
import sys
from typing import cast

import numpy as np
from engine import BLOCK_SIZE, Engine
from numpy.typing import NDArray

import kvcuda as kv

WIDTH, VOCABULARY = 32, 100
ATTENTION = kv.CacheSpec(1, 1, WIDTH, BLOCK_SIZE, "float32")
RECURRENT = kv.StateSpec(1, {"hidden": ((WIDTH,), "float32")})

Array = NDArray[np.float32]

rng = np.random.default_rng(0)
EMBEDDINGS = rng.normal(size=(VOCABULARY, WIDTH)).astype(np.float32)
ROTATION = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH))).Q.astype(np.float32)


def recur(state: Array, tokens: list[int]) -> Array:
    """The recurrent layer: the state after each token."""
    states = []
    for token in tokens:
        state = ROTATION @ state + EMBEDDINGS[token]
        states.append(state)
    return np.stack(states)


def next_token(query: Array, keys: Array, values: Array) -> int:
    """The attention layer, and the likeliest token."""
    scores = keys @ query / len(keys) / WIDTH
    weights = np.exp(scores - scores.max())
    return int((EMBEDDINGS @ (query + weights @ values / weights.sum())).argmax())


class HybridRunner:
    """Real kernels would use the step's arrays and the states in place. NumPy copies them."""

    def __init__(self, pool: kv.CachePool, stream: kv.Stream) -> None:
        cache, states = cast(tuple[kv.PagedCache, kv.StateCache], pool.caches)
        self.cache, self.stream = cache, stream
        self.states = states.arrays["hidden"][0]  # Of layer 0: [slots, WIDTH].

    def padding(self, num_tokens: int) -> dict[str, int]:
        return {}

    def run(self, step: kv.Step, tokens: list[int], wanted: list[int]) -> list[int]:
        paged, recurrent = step.groups
        bounds, sampled = step.query_starts.numpy(), []
        for row, slot in enumerate(recurrent.state_slots.numpy()):
            first, end = bounds[row : row + 2]
            # The slot holds zeros for a new prompt, or the state that its hit has restored.
            hidden = recur(self.states[slot].numpy(), tokens[first:end])
            self.states[slot].copy_from(hidden[-1], stream=self.stream)

            rows, slots = hidden[:, None], paged.slot_mapping[first:end]
            self.cache.store(0, rows, rows, slots, stream=self.stream)
            if end - 1 in wanted:
                blocks, length = paged.block_table.numpy()[row], paged.seq_lens.numpy()[row]
                context = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()[:length]
                keys, values = self.cache.gather(0, context, stream=self.stream)
                sampled.append(next_token(hidden[-1], keys.numpy()[:, 0], values.numpy()[:, 0]))
        return sampled


def with_no_cache(prompt: list[int], count: int) -> list[int]:
    tokens = list(prompt)
    for _ in range(count):
        hidden = recur(np.zeros(WIDTH, np.float32), tokens)
        tokens.append(next_token(hidden[-1], hidden, hidden))
    return tokens[len(prompt) :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, or a number")
    try:
        device = kv.Device(parser.parse_args().device)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    pool, stream = kv.CachePool([ATTENTION, RECURRENT], 1 << 20, device=device), device.stream()

    system, *questions = np.random.default_rng(1).integers(VOCABULARY, size=(4, 50)).tolist()
    prompts = {
        "a system prompt and a question": system + questions[0],
        "the same again": system + questions[0],
        # The system prompt's KV is cached, but no state was saved at its end. This run saves one.
        "a second question": system + questions[1],
        "a third question": system + questions[2],
    }
    with kv.PrefixCache(pool, model="toy") as prefix:
        batch = kv.Batch(prefix, max_rows=4, max_blocks=16, stream=stream)
        engine = Engine(batch, HybridRunner(pool, stream), chunk=64)
        for name, prompt in prompts.items():
            (request,) = engine.generate([prompt], max_new_tokens=8)
            print(f"{name}: {request.cached_tokens} of {len(prompt)} cached -> {request.generated}")
            if request.generated != with_no_cache(prompt, 8):
                sys.exit("error: a run with no cache gives other tokens")


if __name__ == "__main__":
    main()
