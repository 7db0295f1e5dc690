"""The model of `llama.py` on the GPU. Its attention reads a paged cache in place."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import numpy as np
from engine import BLOCK_SIZE
from llama import Llama

WARP, TILE, PICKERS = 32, 8, 1024  # As the kernels use them.
KERNELS = "take", "rms_norm", "project", "attend", "activate", "pick"

GpuArray = Any


class Pages(NamedTuple):
    """A float32 NHD cache, and the arrays of the current step. No array ever moves."""

    rotate_and_store: Callable[[int, GpuArray, GpuArray, GpuArray], None]  # (layer, q, k, v)
    keys: list[GpuArray]
    values: list[GpuArray]
    block_table: GpuArray
    positions: GpuArray
    query_starts: GpuArray


class Buffers:
    """The inputs, activations and results of a pass over `tokens`, which picks `samples`."""

    def __init__(self, model: GpuLlama, tokens: int, samples: int) -> None:
        self.inputs = cupy.zeros(tokens + samples, "int32")  # One array, to take one upload.
        self.tokens, self.wanted = self.inputs[:tokens], self.inputs[tokens:]
        self.x, self.normed, self.qkv, self.mixed, self.gate_up, self.activated = (
            cupy.empty((tokens, width), "float32") for width in model.widths
        )
        self.last = cupy.empty((samples, self.x.shape[1]), "float32")
        self.logits = cupy.empty((samples, len(model.head)), "float32")
        self.sampled = cupy.empty(samples, "int32")


class GpuLlama:
    def __init__(self, model: Llama) -> None:
        self.host, weights = model, model._weights

        def upload(*names: str) -> GpuArray:
            return cupy.asarray(np.concatenate([weights[name] for name in names]))

        self.embeddings, self.norm = upload("embed_tokens"), upload("norm")
        self.head = upload("lm_head") if "lm_head" in weights else self.embeddings
        self.layers = [
            (
                upload(at + "input_layernorm"),
                upload(*(f"{at}self_attn.{part}_proj" for part in "qkv")),
                upload(at + "self_attn.o_proj"),
                upload(at + "post_attention_layernorm"),
                upload(at + "mlp.gate_proj", at + "mlp.up_proj"),
                upload(at + "mlp.down_proj"),
            )
            for at in (f"layers.{layer}." for layer in range(model.num_layers))
        ]
        angles = np.arange(model.max_tokens)[:, None] * model._frequencies
        self.cos_sin = cupy.asarray(np.hstack([np.cos(angles), np.sin(angles)]), "float32")

        _, qkv, out, _, _, down = self.layers[0]
        (hidden, mixed), inner = out.shape, down.shape[1]
        if hidden % 4 or inner % 4 or model.head_dim % 4:
            raise ValueError("the kernels need hidden, MLP and head sizes that are multiples of 4")
        self.widths = hidden, hidden, len(qkv), mixed, 2 * inner, inner
        self.heads = mixed // model.head_dim
        sizes = {
            "HIDDEN": hidden,
            "HEADS": self.heads,
            "KV_HEADS": model.num_kv_heads,
            "HEAD_DIM": model.head_dim,
            "BLOCK_SIZE": BLOCK_SIZE,
            "TILE": TILE,
        }
        module = cupy.RawModule(
            code=Path(__file__).with_suffix(".cu").read_text(),
            options=tuple(f"-D{name}={size}" for name, size in sizes.items()),
        )
        self.kernels = {name: module.get_function(name) for name in KERNELS}
        cupy.cuda.get_current_stream().synchronize()

    def forward(self, buffers: Buffers, pages: Pages) -> None:
        """Queue a pass on the current stream. It allocates nothing, so it can be captured."""
        x, normed, tokens, samples = buffers.x, buffers.normed, len(buffers.x), len(buffers.last)
        heads, kv_heads, head_dim = self.heads, self.host.num_kv_heads, self.host.head_dim
        by_head = buffers.qkv.reshape(tokens, -1, head_dim)
        q, k, v = by_head[:, :heads], by_head[:, heads:-kv_heads], by_head[:, -kv_heads:]
        tables = pages.block_table, pages.positions, pages.query_starts
        run, epsilon = self._run, np.float32(self.host._epsilon)

        run("take", (tokens,), 256, buffers.tokens, self.embeddings, x)
        for layer, (first_norm, qkv, out, second_norm, gate_up, down) in enumerate(self.layers):
            run("rms_norm", (tokens,), WARP, x, first_norm, normed, epsilon)
            self._project(normed, qkv, buffers.qkv)
            pages.rotate_and_store(layer, q, k, v)
            read = buffers.qkv, pages.keys[layer], pages.values[layer], *tables
            run("attend", (tokens, heads), WARP, *read, buffers.mixed, *pages.block_table.shape)
            self._project(buffers.mixed, out, x, add=True)
            run("rms_norm", (tokens,), WARP, x, second_norm, normed, epsilon)
            self._project(normed, gate_up, buffers.gate_up)
            run("activate", (tokens,), 1024, buffers.gate_up, buffers.activated, down.shape[1])
            self._project(buffers.activated, down, x, add=True)
        run("take", (samples,), 256, buffers.wanted, x, buffers.last)
        run("rms_norm", (samples,), WARP, buffers.last, self.norm, normed, epsilon)
        self._project(normed, self.head, buffers.logits)
        run("pick", (samples,), PICKERS, buffers.logits, buffers.sampled, len(self.head))

    def _project(self, x: GpuArray, weight: GpuArray, out: GpuArray, add: bool = False) -> None:
        grid = len(weight), -(-len(out) // TILE)
        self._run("project", grid, WARP, x, weight, out, len(out), weight.shape[1], add)

    def _run(self, name: str, grid: tuple[int, ...], threads: int, *args: Any) -> None:
        args = tuple(np.int32(arg) if isinstance(arg, int) else arg for arg in args)
        self.kernels[name](grid, (threads,), args)
