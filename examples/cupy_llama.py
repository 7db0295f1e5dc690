"""The model of `llama.py` on the GPU. Its attention reads a paged cache in place."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol

import cupy
import numpy as np
from generate import BLOCK_SIZE
from llama import Llama

WARP, TILE, PICKERS = 32, 8, 1024  # As the kernels use them.
KERNELS = "embed", "rms_norm", "project", "rotate", "attend", "activate", "pick"

GpuArray = Any


class Pages(Protocol):
    """A float32 NHD cache, and the tables of the current step. No array ever moves."""

    keys: list[GpuArray]
    values: list[GpuArray]
    block_table: GpuArray
    seq_lens: GpuArray

    def append(self, row: int, block: int) -> None: ...

    def commit(self, rows: list[int], starts: list[int], count: int, pad_rows: int) -> None:
        """Queue the tables of a step in which each row gets `count` tokens."""

    def store(self, layer: int, k: GpuArray, v: GpuArray) -> None: ...


class Batch:
    """The activations of `rows` sequences with `count` new tokens each."""

    def __init__(self, model: GpuLlama, rows: int, count: int) -> None:
        self.rows, self.count, tokens = rows, count, rows * count
        self.tokens = cupy.zeros(tokens, "int32")  # A pass leaves each row's next one at the front.
        self.logits = cupy.empty((rows, len(model.head)), "float32")
        self.x, self.normed, self.qkv, self.mixed, self.gate_up, self.activated = (
            cupy.empty((tokens, width), "float32") for width in model.widths
        )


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
        self.turns = cupy.asarray(np.stack([np.cos(angles), np.sin(angles)], axis=-1), "float32")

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

    def forward(self, batch: Batch, pages: Pages) -> None:
        """Queue a pass on the current stream. It allocates nothing, so it can be captured."""
        x, normed, count, tokens = batch.x, batch.normed, batch.count, len(batch.x)
        heads, kv_heads, head_dim = self.heads, self.host.num_kv_heads, self.host.head_dim
        by_head = batch.qkv.reshape(tokens, -1, head_dim)
        k, v = by_head[:, heads:-kv_heads], by_head[:, -kv_heads:]
        tables, max_blocks = (pages.block_table, pages.seq_lens), pages.block_table.shape[1]
        run, epsilon = self._run, np.float32(self.host._epsilon)

        run("embed", (tokens,), 256, batch.tokens, self.embeddings, x)
        for layer, (first_norm, qkv, out, second_norm, gate_up, down) in enumerate(self.layers):
            run("rms_norm", (tokens,), WARP, x, first_norm, normed, 1, epsilon)
            self._project(normed, qkv, batch.qkv)
            turned = tokens, heads + kv_heads
            run("rotate", turned, head_dim // 2, batch.qkv, self.turns, pages.seq_lens, count)
            pages.store(layer, k, v)
            read = batch.qkv, pages.keys[layer], pages.values[layer], *tables
            run("attend", (tokens, heads), WARP, *read, batch.mixed, max_blocks, count)
            self._project(batch.mixed, out, x, add=True)
            run("rms_norm", (tokens,), WARP, x, second_norm, normed, 1, epsilon)
            self._project(normed, gate_up, batch.gate_up)
            run("activate", (tokens,), 1024, batch.gate_up, batch.activated, down.shape[1])
            self._project(batch.activated, down, x, add=True)
        run("rms_norm", (batch.rows,), WARP, x, self.norm, normed, count, epsilon)
        self._project(normed, self.head, batch.logits)
        run("pick", (batch.rows,), PICKERS, batch.logits, batch.tokens, len(self.head))

    def _project(self, x: GpuArray, weight: GpuArray, out: GpuArray, add: bool = False) -> None:
        grid = len(weight), -(-len(out) // TILE)
        self._run("project", grid, WARP, x, weight, out, len(out), weight.shape[1], add)

    def _run(self, name: str, grid: tuple[int, ...], threads: int, *args: Any) -> None:
        args = tuple(np.int32(arg) if isinstance(arg, int) else arg for arg in args)
        self.kernels[name](grid, (threads,), args)
