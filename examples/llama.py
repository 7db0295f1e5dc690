"""A Llama-style model in NumPy, in float32. It keeps no K or V: attention is the caller's."""

from __future__ import annotations

from typing import Any

import numpy as np
from model import Array, Attention, Model

PLAIN_ROPE = None, "default"


class Llama(Model):
    kind = "llama"
    last_weight = "layers.{}.mlp.down_proj"

    def _read_config(self, config: dict[str, Any]) -> None:
        kind = config["model_type"]
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        biased = config.get("attention_bias") or config.get("mlp_bias")
        if kind != self.kind or biased or rope.get("rope_type", rope.get("type")) not in PLAIN_ROPE:
            raise ValueError("this example runs Llama models with no biases and no RoPE scaling")
        super()._read_config(config)
        heads = int(config["num_attention_heads"])
        self.num_layers = int(config["num_hidden_layers"])
        self.num_kv_heads = int(config.get("num_key_value_heads", heads))
        self.head_dim = int(config.get("head_dim") or int(config["hidden_size"]) // heads)
        self.windows = [None] * self.num_layers
        self._epsilon = float(config["rms_norm_eps"])
        theta = float(rope.get("rope_theta") or config["rope_theta"])
        self._frequencies = theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)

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
        return x @ self._weights[name].T

    def _norm(self, x: Array, name: str) -> Array:
        size = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self._epsilon)
        return np.asarray(x / size * self._weights[name])
