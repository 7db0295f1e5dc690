"""Time the engine of `cupy_decode.py` on kvcuda, and on CuPy alone. Both replay CUDA graphs."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

import kvcuda as kv

try:
    import cupy
    import cupyx
    from cupy_decode import GraphRunner, load
    from cupy_llama import GpuArray, GpuLlama
    from engine import BLOCK_SIZE, Engine, Request
    from generate import blocks_for
    from llama import Llama
    from model import Array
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

# The baseline's RoPE, in place on a fused QKV array. A thread block for each token and head of Q
# or K, and a thread for each pair.
ROTATE = """
extern "C" __global__ void rotate(float* qkv, int token_stride, const float* cos_sin,
                                  const long long* positions) {
  const size_t token = blockIdx.x, half = blockDim.x;
  const float* angle = cos_sin + positions[token] * 2 * half + threadIdx.x;
  float* pair = qkv + token * token_stride + blockIdx.y * 2 * half + threadIdx.x;
  const float low = pair[0], high = pair[half], cosine = angle[0], sine = angle[half];
  pair[0] = fmaf(low, cosine, -(high * sine));
  pair[half] = fmaf(high, cosine, low * sine);
}
"""


class IndexedCache:
    """The baseline's `kv.PagedCache`. It rotates in one kernel, and stores by CuPy indexing."""

    def __init__(self, spec: kv.CacheSpec, num_blocks: int) -> None:
        # A spare last block takes padding's writes, since its slot of -1 indexes from the end.
        shape = (num_blocks + 1) * BLOCK_SIZE, spec.num_kv_heads, spec.head_dim
        self.keys = [cupy.zeros(shape, spec.dtype) for _ in range(spec.num_layers)]
        self.values = [cupy.zeros(shape, spec.dtype) for _ in range(spec.num_layers)]
        self.rotate = cupy.RawKernel(ROTATE, "rotate")

    def rotate_and_store(self, layer: int, *arrays: GpuArray, stream: Any) -> None:
        q, k, v, slots, positions, cos_sin = arrays
        grid, stride = (len(q), q.shape[1] + k.shape[1]), np.int32(q.strides[0] // q.itemsize)
        self.rotate(grid, (q.shape[2] // 2,), (q, stride, cos_sin, positions))
        self.keys[layer][slots] = k
        self.values[layer][slots] = v


class IndexedSequence:
    """The baseline's `kv.Sequence`. It has a fixed run of blocks, and shares none."""

    num_cached, stops = 0, ()

    def __init__(self, row: int) -> None:
        self.row = row

    def publish(self, num_tokens: int) -> None:
        pass

    def close(self) -> None:
        pass


class IndexedBatch:
    """The baseline's `kv.Batch`, for `max_rows` requests in all. It uploads whole tables.

    The tables come from pinned memory, which is safe to rewrite since every step ends in a wait.
    """

    def __init__(self, max_rows: int, max_blocks: int, max_tokens: int) -> None:
        self.max_rows, self.max_tokens = max_rows, max_tokens
        self.stream = cupy.cuda.get_current_stream()
        self.blocks = np.arange(max_rows * max_blocks).reshape(max_rows, max_blocks)
        self.num_opened = self.num_polled = 0
        self.seqs = list(map(IndexedSequence, range(max_rows)))
        # The arrays of one dtype lie end to end, so that they take one upload.
        sizes = (self.blocks.size + max_rows + 1, "int32"), (2 * max_tokens, "int64")
        self.on_device = [cupy.zeros(*size) for size in sizes]
        self.on_host = [cupyx.zeros_pinned(*size) for size in sizes]

    def open(self, tokens: list[int]) -> IndexedSequence:
        self.num_opened += 1
        return self.seqs[self.num_opened - 1]

    def poll(self, wait: bool) -> list[IndexedSequence]:
        first, self.num_polled = self.num_polled, self.num_opened
        return self.seqs[first : self.num_opened]

    def extend(self, seqs: list[IndexedSequence], tokens: list[int], counts: list[int]) -> None:
        pass

    def fit(self, seqs: list[IndexedSequence], starts: list[int], counts: list[int]) -> int:
        return len(seqs)

    def commit(
        self,
        seqs: list[IndexedSequence],
        starts: list[int],
        counts: list[int],
        pad_rows: int,
        pad_tokens: int,
    ) -> SimpleNamespace:
        step, bounds = self.split(self.on_host, pad_tokens), np.cumsum([0, *counts])
        rows, total = np.repeat(np.arange(len(seqs)), np.diff(bounds)), bounds[-1]
        positions = np.array(starts, int)[rows] + np.arange(total) - bounds[rows]
        step.block_table[: len(seqs)] = self.blocks[[seq.row for seq in seqs]]
        step.query_starts[: len(bounds)], step.query_starts[len(bounds) :] = bounds, total
        step.positions[:total], step.positions[total:] = positions, 0
        blocks = step.block_table[rows, positions // BLOCK_SIZE]
        step.slot_mapping[:total] = blocks * BLOCK_SIZE + positions % BLOCK_SIZE
        step.slot_mapping[total:] = -1
        self.on_device[0].set(self.on_host[0], self.stream)
        self.on_device[1][: 2 * pad_tokens].set(self.on_host[1][: 2 * pad_tokens], self.stream)
        return self.split(self.on_device, pad_tokens)

    def split(self, arrays: list[Any], tokens: int) -> SimpleNamespace:
        by_row, by_token = arrays
        return SimpleNamespace(
            block_table=by_row[: self.blocks.size].reshape(self.blocks.shape),
            query_starts=by_row[self.blocks.size :],
            positions=by_token[:tokens],
            slot_mapping=by_token[tokens : 2 * tokens],
        )


# Makes a cache and its batch, from a spec, the rows, the blocks a row and the tokens a step.
Setup = Callable[[kv.CacheSpec, int, int, int], AbstractContextManager[tuple[Any, Any]]]


@contextmanager
def on_kvcuda(spec: kv.CacheSpec, rows: int, blocks: int, tokens: int) -> Iterator[tuple[Any, Any]]:
    cache = kv.PagedCache(spec, rows * blocks, device=kv.Device(0))
    stream = cache.device.borrow_stream(cupy.cuda.get_current_stream())
    with kv.PrefixCache(cache, model="compared") as prefix:
        yield (
            cache,
            kv.Batch(prefix, max_rows=rows, max_blocks=blocks, max_tokens=tokens, stream=stream),
        )


@contextmanager
def on_cupy(spec: kv.CacheSpec, rows: int, blocks: int, tokens: int) -> Iterator[tuple[Any, Any]]:
    yield IndexedCache(spec, rows * blocks), IndexedBatch(rows, blocks, tokens)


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


def decode(
    model: GpuLlama, prompts: list[list[int]], steps: int, setup: Setup
) -> tuple[list[list[int]], float]:
    """Each prompt's new tokens, and the tokens a second once every prompt has its first."""
    host, rows, chunk = model.host, len(prompts), sum(map(len, prompts))
    spec = kv.CacheSpec(host.num_layers, host.num_kv_heads, host.head_dim, BLOCK_SIZE, "float32")
    blocks = blocks_for(max(map(len, prompts)) + steps)
    requests = [Request(prompt, 1 + steps) for prompt in prompts]
    with cupy.cuda.Stream(non_blocking=True), setup(spec, rows, blocks, chunk) as (cache, batch):
        engine = Engine(batch, GraphRunner(model, cache, batch, draft=0), chunk=chunk)
        engine.waiting.extend(requests)
        while engine.waiting:
            engine.step()
        num_left, start = sum(request.num_left for request in requests), time.perf_counter()
        while engine.running:
            engine.step()
        rate = num_left / (time.perf_counter() - start)
    return [request.generated for request in requests], rate


def compare(model: GpuLlama, prompts: list[list[int]], steps: int) -> tuple[float, float]:
    """The median tokens a second while decoding, on kvcuda and on the baseline."""
    ours, theirs = [], []
    for _ in range(ROUNDS):
        our_tokens, our_rate = decode(model, prompts, steps, on_kvcuda)
        their_tokens, their_rate = decode(model, prompts, steps, on_cupy)
        if our_tokens != their_tokens:
            sys.exit("error: kvcuda and the baseline gave different tokens")
        ours.append(our_rate)
        theirs.append(their_rate)
    return statistics.median(ours), statistics.median(theirs)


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
