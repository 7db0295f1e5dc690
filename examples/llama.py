"""A Llama-style model in NumPy, in float32. It keeps no K or V: attention is the caller's."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from checkpoint import Shape
from model import Array, Attention, Model, read_count, read_positive, require


class Llama(Model):
    kind = "llama"
    defaults: ClassVar[dict[str, Any]] = {
        "eos_token_id": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000,
        "tie_word_embeddings": False,
    }

    def _read_layers(self, config: dict[str, Any]) -> None:
        require(config, "hidden_act", "silu", "swish")
        for name in "attention_bias", "mlp_bias", "rope_interleaved":
            require(config, name, False)
        if "sliding_window" in config and read_count(config, "sliding_window") < self.max_tokens:
            require(config, "sliding_window")
        self._heads = read_count(config, "num_attention_heads")
        implied = {"num_key_value_heads": self._heads, "head_dim": self._width // self._heads}
        self.num_kv_heads, self.head_dim = (read_count(implied | config, name) for name in implied)
        if self._heads % self.num_kv_heads or self.head_dim % 2:
            raise ValueError("num_key_value_heads must divide the heads, and head_dim be even")
        self.num_layers = read_count(config, "num_hidden_layers")
        self.windows = [None] * self.num_layers
        self._epsilon = read_positive(config, "rms_norm_eps")
        self._frequencies = read_theta(config) ** -(np.arange(0, self.head_dim, 2) / self.head_dim)

    def _shapes(self) -> Iterator[Shape]:
        width = self._width
        queries, keys = self._heads * self.head_dim, self.num_kv_heads * self.head_dim
        yield Shape("embed_tokens", ("vocabulary", width))
        yield Shape("lm_head", ("vocabulary", width), optional=self._is_tied)
        yield Shape("norm", (width,))
        for at in (f"layers.{layer}." for layer in range(self.num_layers)):
            yield Shape(at + "input_layernorm", (width,))
            yield Shape(at + "self_attn.q_proj", (queries, width))
            yield Shape(at + "self_attn.k_proj", (keys, width))
            yield Shape(at + "self_attn.v_proj", (keys, width))
            yield Shape(at + "self_attn.o_proj", (width, queries))
            yield Shape(at + "post_attention_layernorm", (width,))
            yield Shape(at + "mlp.gate_proj", ("MLP", width))
            yield Shape(at + "mlp.up_proj", ("MLP", width))
            yield Shape(at + "mlp.down_proj", (width, "MLP"))

    def forward(self, tokens: Array, positions: Array, last: Array, attention: Attention) -> Array:
        angles = (positions[:, None] * self._frequencies)[:, None]
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def rotate(x: Array) -> Array:
            low, high = np.split(x, 2, axis=-1)
            return np.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1)

        x = self._weights["embed_tokens"][tokens]
        for layer in range(self.num_layers):
            at = f"layers.{layer}."
            normed = self._norm(x, at + "input_layernorm")
            q, k, v = (
                self._project(normed, f"{at}self_attn.{part}_proj").reshape(
                    len(x), -1, self.head_dim
                )
                for part in "qkv"
            )
            mixed = attention(layer, rotate(q), rotate(k), v).reshape(len(x), -1)
            x = x + self._project(mixed, at + "self_attn.o_proj")
            normed = self._norm(x, at + "post_attention_layernorm")
            gate, up = (self._project(normed, f"{at}mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self._project(up * gate * (1 + np.tanh(gate / 2)) / 2, at + "mlp.down_proj")
        head = "lm_head" if "lm_head" in self._weights else "embed_tokens"
        return self._project(self._norm(x[last], "norm"), head)

    def _project(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self._weights[name].T)

    def _norm(self, x: Array, name: str) -> Array:
        size = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._epsilon)
        return np.asarray(x / size * self._weights[name])


def read_theta(config: dict[str, Any]) -> float:
    """The base of plain RoPE. Version 5 of transformers keeps it in `rope_parameters`."""
    require(config, "partial_rotary_factor", 1)
    for name in "rope_parameters", "rope_scaling":
        rope = config.get(name, {})
        if not is_plain(rope):
            raise ValueError(f"{name} is {json.dumps(rope)}, but this example runs only plain RoPE")
        if rope.get("rope_theta") is not None:
            config = config | {"rope_theta": rope["rope_theta"]}
    return read_positive(config, "rope_theta")


def is_plain(rope: object) -> bool:
    """Whether RoPE rotates all of a head, with no scaling, and alike in every layer."""
    return (
        isinstance(rope, dict)
        and rope.get("rope_type", rope.get("type")) in (None, "default")
        and rope.get("partial_rotary_factor") in (None, 1)
        and not any(isinstance(value, dict) for value in rope.values())
    )
