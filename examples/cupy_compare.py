"""Time the loop of `cupy_decode.py` on kvcuda, and on CuPy alone. Each has its CUDA graph."""

from __future__ import annotations

import argparse
import statistics
import sys
import time

import numpy as np

import kvcuda as kv

try:
    import cupy
    import cupyx
    from cupy_decode import Decoder, KvcudaPages, MakePages, load
    from cupy_llama import GpuArray, GpuLlama
    from llama import Array, Llama
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}: pip install '.[examples]' cupy-cuda13x")

ROUNDS = 5
SMOLLM2_135M = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
}


class IndexedPages:
    """The baseline: CuPy indexing for the store, and the whole table uploaded every step.

    It uploads from pinned memory, which is safe to rewrite since every step ends in a wait.
    """

    def __init__(self, spec: kv.CacheSpec, num_blocks: int, max_rows: int, max_blocks: int) -> None:
        self.stream, self.block_size = cupy.cuda.get_current_stream(), spec.block_size
        # One block more, because padding's slot of -1 means the last.
        shape = (num_blocks + 1) * spec.block_size, spec.num_kv_heads, spec.head_dim
        self.keys = [cupy.zeros(shape, spec.dtype) for _ in range(spec.num_layers)]
        self.values = [cupy.zeros(shape, spec.dtype) for _ in range(spec.num_layers)]
        self.block_table = cupy.zeros((max_rows, max_blocks), "int32")
        self.host_table = cupyx.zeros_pinned((max_rows, max_blocks), "int32")
        self.lengths = [0] * max_rows  # In blocks.
        self.all_rows = list(range(max_rows))
        # The lengths and then the slots, so that they take one upload.
        size = max_rows + max(max_rows, max_blocks * spec.block_size)
        self.rest, self.host_rest = cupy.zeros(size, "int32"), cupyx.zeros_pinned(size, "int32")
        self.seq_lens = self.rest[:max_rows]

    def append(self, row: int, block: int) -> None:
        self.host_table[row, self.lengths[row]] = block
        self.lengths[row] += 1

    def commit(self, rows: list[int], starts: list[int], count: int, pad_rows: int) -> None:
        table = self.host_table if rows == self.all_rows else self.host_table[rows]
        positions = np.array(starts, int)[:, None] + np.arange(count)
        blocks = table[np.arange(len(rows))[:, None], positions // self.block_size]
        first, end = len(self.all_rows), len(self.all_rows) + pad_rows * count
        rest = self.host_rest[:end]
        rest[:first], rest[first:] = 0, -1
        rest[: len(rows)] = positions[:, -1] + 1
        rest[first : first + blocks.size] = (
            blocks * self.block_size + positions % self.block_size
        ).ravel()
        self.block_table[: len(rows)].set(table, self.stream)
        self.rest[:end].set(rest, self.stream)
        self.end = end

    def store(self, layer: int, k: GpuArray, v: GpuArray) -> None:
        slots = self.rest[len(self.all_rows) : self.end]
        self.keys[layer][slots] = k
        self.values[layer][slots] = v


class RandomLlama(Llama):
    """Random weights in a model's shape. It has no tokenizer."""

    def __init__(self, shape: dict[str, int]) -> None:
        rest = {"model_type": "llama", "eos_token_id": [], "rms_norm_eps": 1e-5, "rope_theta": 1e5}
        self._read_config(shape | rest)
        hidden, inner = shape["hidden_size"], shape["intermediate_size"]
        rng, narrow = np.random.default_rng(0), self.num_kv_heads * self.head_dim

        def matrix(outputs: int, inputs: int) -> Array:
            uniform = rng.random((outputs, inputs), np.float32) - 0.5
            return np.asarray(uniform * (4 * inputs**-0.5))

        def gains() -> Array:
            return rng.random(hidden, np.float32) + 0.5

        self._weights = {"embed_tokens": matrix(shape["vocab_size"], hidden), "norm": gains()}
        for at in (f"layers.{layer}." for layer in range(self.num_layers)):
            self._weights |= {
                at + "input_layernorm": gains(),
                at + "self_attn.q_proj": matrix(hidden, hidden),
                at + "self_attn.k_proj": matrix(narrow, hidden),
                at + "self_attn.v_proj": matrix(narrow, hidden),
                at + "self_attn.o_proj": matrix(hidden, hidden),
                at + "post_attention_layernorm": gains(),
                at + "mlp.gate_proj": matrix(inner, hidden),
                at + "mlp.up_proj": matrix(inner, hidden),
                at + "mlp.down_proj": matrix(hidden, inner),
            }


def compare(model: GpuLlama, prompts: list[list[int]], steps: int) -> tuple[float, float]:
    """The median tokens a second while decoding, on kvcuda and on the baseline."""
    rates: dict[MakePages, list[float]] = {KvcudaPages: [], IndexedPages: []}
    for _ in range(ROUNDS):
        results = []
        for make_pages, found in rates.items():
            decoder = Decoder(model, prompts, steps + 1, make_pages)
            start = time.perf_counter()
            results.append(decoder.finish())
            found.append(len(prompts) * steps / (time.perf_counter() - start))
        if results[0] != results[1]:
            sys.exit("error: the two loops gave different tokens")
    return statistics.median(rates[KvcudaPages]), statistics.median(rates[IndexedPages])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a hub name or a folder; default: random weights in SmolLM2-135M's shape")
    add("--batch", type=int, nargs="+", default=[1, 8, 32], metavar="N", help="default: 1 8 32")
    add("--prompt-tokens", type=int, default=64, metavar="N", help="default: %(default)s")
    add("--steps", type=int, default=128, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    if min(*args.batch, args.prompt_tokens, args.steps) < 1:
        parser.error("--batch, --prompt-tokens and --steps must be 1 or more")

    model = load(lambda: Llama(args.model) if args.model else RandomLlama(SMOLLM2_135M))
    if (length := args.prompt_tokens + args.steps) > model.host.max_tokens:
        sys.exit(f"error: {length} tokens pass the model's {model.host.max_tokens}")
    model.host.end_tokens = set()  # Every row runs for every step.
    print(f"model: {args.model or 'random weights in the shape of SmolLM2-135M'}")
    print(f"tokens a second, over {args.steps} steps after {args.prompt_tokens} random tokens")
    print(f"{'batch':>5} {'kvcuda':>9} {'CuPy':>9} {'ratio':>6}")
    for size in args.batch:
        prompts = np.random.default_rng(0).integers(
            len(model.head), size=(size, args.prompt_tokens)
        )
        ours, theirs = compare(model, prompts.tolist(), args.steps)
        print(f"{size:5} {ours:9,.0f} {theirs:9,.0f} {ours / theirs:6.2f}", flush=True)


if __name__ == "__main__":
    main()
