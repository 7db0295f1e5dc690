"""Llama 3.1 8B's shape with random weights: torch's matmuls, and Triton kernels between them.

Activations live in fixed buffers, so a step allocates nothing and can be captured in a graph.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

import kvcuda as kv

from .attention import Attention

LAYERS, HEADS, KV_HEADS, HEAD_DIM = 32, 32, 8, 128
MLP_WIDTH, VOCABULARY, ROPE_THETA = 14_336, 128_256, 500_000.0
MAX_TOKENS, MAX_ROWS = 8192, 128  # Of a step.
MAX_POSITIONS = 1 << 17
TILE = 1024  # The elements that one program of `gate` takes.


@triton.jit  # type: ignore[untyped-decorator]
def rms_norm(x: tl.tensor, weight: tl.tensor, out: tl.tensor, width: tl.constexpr) -> None:
    columns = tl.arange(0, width)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + 1e-5)
    tl.store(out + at, row * tl.load(weight + columns).to(tl.float32))


@triton.jit  # type: ignore[untyped-decorator]
def rotate(
    qkv: tl.tensor,
    positions: tl.tensor,
    cos_sin: tl.tensor,
    row_stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
) -> None:
    """RoPE in place. A program takes `heads` consecutive heads of one token's Q and K."""
    token, pairs = tl.program_id(0), tl.arange(0, half)[None, :]
    angles = cos_sin + tl.load(positions + token) * 2 * half + pairs
    cos, sin = tl.load(angles), tl.load(angles + half)
    head = tl.program_id(1) * heads + tl.arange(0, heads)[:, None]
    at = qkv + token * row_stride + head * 2 * half + pairs
    low, high = tl.load(at).to(tl.float32), tl.load(at + half).to(tl.float32)
    tl.store(at, low * cos - high * sin)
    tl.store(at + half, high * cos + low * sin)


@triton.jit  # type: ignore[untyped-decorator]
def gate(gate_up: tl.tensor, out: tl.tensor, width: tl.constexpr, tile: tl.constexpr) -> None:
    """SiLU of the first half of each row, times its second half."""
    token, columns = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    at = gate_up + token * 2 * width + columns
    x, up = tl.load(at).to(tl.float32), tl.load(at + width).to(tl.float32)
    tl.store(out + token * width + columns, x * tl.sigmoid(x) * up)


class Layer(NamedTuple):
    """Matrices are [inputs, outputs], and stored by output as a checkpoint's are."""

    attention_norm: Any
    qkv: Any
    output: Any
    mlp_norm: Any
    gate_up: Any
    down: Any


class Llama:
    """It reads `ids` and writes `logits`, on `stream`, which must be torch's current one."""

    def __init__(self, stream: kv.Stream) -> None:
        self.stream, self.width = stream, HEADS * HEAD_DIM
        self.device = "cpu" if stream.device.ordinal is None else "cuda"
        width, qkv_width = self.width, (HEADS + 2 * KV_HEADS) * HEAD_DIM
        torch.manual_seed(0)

        def zeros(*shape: int) -> Any:
            return torch.zeros(shape, dtype=torch.bfloat16, device=self.device)

        def matrix(inputs: int, outputs: int) -> Any:
            return zeros(outputs, inputs).normal_(std=inputs**-0.5).T

        def norm() -> Any:
            return zeros(width).normal_(mean=1, std=0.1)

        self.embedding = zeros(VOCABULARY, width).normal_()
        self.layers = [
            Layer(
                norm(),
                matrix(width, qkv_width),
                matrix(width, width),
                norm(),
                matrix(width, 2 * MLP_WIDTH),
                matrix(MLP_WIDTH, width),
            )
            for _ in range(LAYERS)
        ]
        self.final_norm, self.head = norm(), matrix(width, VOCABULARY)
        rates = ROPE_THETA ** -(torch.arange(0, HEAD_DIM, 2, device=self.device) / HEAD_DIM)
        angles = torch.arange(MAX_POSITIONS, device=self.device)[:, None] * rates
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)

        self.ids = torch.zeros(MAX_TOKENS, dtype=torch.int64, device=self.device)
        widths = width, width, qkv_width, width, 2 * MLP_WIDTH, MLP_WIDTH
        self.activations = [zeros(MAX_TOKENS, each) for each in widths]
        self.last_tokens, self.logits = zeros(MAX_ROWS, width), zeros(MAX_ROWS, VOCABULARY)
        heads = kv.asarray(self.activations[2], stream=stream).reshape(MAX_TOKENS, -1, HEAD_DIM)
        self.k, self.v = heads[:, HEADS:-KV_HEADS], heads[:, -KV_HEADS:]

    def forward(
        self,
        cache: kv.PagedCache,
        attention: Attention,
        slots: kv.ndarray,
        positions: Any,
        last: Any = None,
    ) -> None:
        """Queue a planned step. `last` has the tokens that get logits: by default all."""
        count, width = len(positions), self.width
        x, normed, qkv, attended, gate_up, gated = (each[:count] for each in self.activations)
        q, out = qkv.view(count, -1, HEAD_DIM)[:, :HEADS], attended.view(count, HEADS, HEAD_DIM)
        torch.index_select(self.embedding, 0, self.ids[:count], out=x)
        for i, layer in enumerate(self.layers):
            rms_norm[(count,)](x, layer.attention_norm, normed, width)
            torch.mm(normed, layer.qkv, out=qkv)
            rotate[count, HEADS // KV_HEADS + 1](
                qkv, positions, self.cos_sin, qkv.stride(0), KV_HEADS, HEAD_DIM // 2
            )
            cache.store(i, self.k, self.v, slots, stream=self.stream)
            attention.run(i, q, out)
            x.addmm_(attended, layer.output)
            rms_norm[(count,)](x, layer.mlp_norm, normed, width)
            torch.mm(normed, layer.gate_up, out=gate_up)
            gate[count, MLP_WIDTH // TILE](gate_up, gated, MLP_WIDTH, TILE)
            x.addmm_(gated, layer.down)
        if last is not None:
            count = len(last)
            x = torch.index_select(x, 0, last, out=self.last_tokens[:count])
        rms_norm[(count,)](x, self.final_norm, normed, width)
        torch.mm(normed[:count], self.head, out=self.logits[:count])
