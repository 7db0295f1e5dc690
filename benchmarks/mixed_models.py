"""The groups of three real models, and what a sequence needs of them."""

import math
from collections.abc import Iterator

import kvcuda as kv

from .decoding import BLOCK_SIZE, Tokens

Spec = kv.CacheSpec | kv.StateSpec


def shapes(shrink: int = 1) -> dict[str, list[Spec]]:
    """gpt-oss-20b, Gemma 3 27B and Qwen3-Next-80B."""

    def paged(layers: int, heads: int, head_dim: int, window: int | None = None) -> kv.CacheSpec:
        return kv.CacheSpec(
            layers, heads, head_dim // shrink, BLOCK_SIZE, "bfloat16", window=window
        )

    conv, ssm = ((3, 8192 // shrink), "bfloat16"), ((32, 128, 128 // shrink), "float32")
    return {
        "gpt-oss": [paged(12, 8, 64), paged(12, 8, 64, window=128)],
        "gemma-3": [paged(10, 16, 128), paged(52, 16, 128, window=1024)],
        "qwen3-next": [paged(12, 2, 256), kv.StateSpec(36, {"conv": conv, "ssm": ssm})],
    }


def first_in_sight(spec: kv.CacheSpec, start: int) -> int:
    """The first block that position `start` sees."""
    return max(start - spec.window + 1, 0) // spec.block_size if spec.window else 0


def bytes_needed(specs: list[Spec], start: int, end: int) -> int:
    """What a sequence cannot do without for a step from `start` to `end`."""
    return sum(
        spec.block_bytes * (math.ceil(end / spec.block_size) - first_in_sight(spec, start))
        if isinstance(spec, kv.CacheSpec)
        else spec.block_bytes
        for spec in specs
    )


def chunks(seq: kv.Sequence, length: int, most: int) -> Iterator[tuple[int, int]]:
    """The starts and counts that prefill a prompt. Chunks end where states are to be saved."""
    start, stops = seq.num_cached, [*seq.stops, length]
    while start < length:
        end = min(start + most, *(stop for stop in stops if stop > start))
        yield start, end - start
        start = end


def open_ready(batch: kv.Batch, prompt: Tokens, salt: object = None) -> kv.Sequence:
    seq = batch.open(prompt, salt)
    batch.poll(wait=True)
    return seq
