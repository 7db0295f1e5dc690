"""GPT-Neo in NumPy, in float32. Its global layers see every token, and its local ones a window."""

from __future__ import annotations

from typing import Any

import numpy as np
from model import Array, Attention, Model


class GptNeo(Model):
    kind = "gpt_neo"
    last_weight = "h.{}.mlp.c_proj"

    def _read_config(self, config: dict[str, Any]) -> None:
        if config["model_type"] != self.kind or config["activation_function"] != "gelu_new":
            raise ValueError("this example runs GPT-Neo models with the activation gelu_new")
        super()._read_config(config)
        window = {"global": None, "local": int(config["window_size"])}
        self.windows = [window[kind] for kind in config["attention_layers"]]
        self.num_layers, self.num_kv_heads = len(self.windows), int(config["num_heads"])
        self.head_dim = int(config["hidden_size"]) // self.num_kv_heads
        self._epsilon = float(config["layer_norm_epsilon"])

    def forward(self, tokens: Array, positions: Array, last: Array, attention: Attention) -> Array:
        x = self._weights["wte"][tokens] + self._weights["wpe"][positions]
        for layer in range(self.num_layers):
            at = f"h.{layer}."
            normed = self._norm(x, at + "ln_1")
            q, k, v = (
                self._project(normed, f"{at}attn.attention.{part}_proj").reshape(
                    len(x), -1, self.head_dim
                )
                for part in "qkv"
            )
            # Attention divides its scores by the root of the head size, which GPT-Neo does not.
            mixed = attention(layer, q * self.head_dim**0.5, k, v).reshape(len(x), -1)
            x = x + self._project(mixed, at + "attn.attention.out_proj")
            up = self._project(self._norm(x, at + "ln_2"), at + "mlp.c_fc")
            gelu = up * (1 + np.tanh((2 / np.pi) ** 0.5 * up * (1 + 0.044715 * up * up))) / 2
            x = x + self._project(gelu, at + "mlp.c_proj")
        head = "lm_head" if "lm_head" in self._weights else "wte"
        return self._project(self._norm(x[last], "ln_f"), head)

    def _project(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self._weights[name].T + self._weights.get(f"{name}.bias", 0))

    def _norm(self, x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self._epsilon)
        return np.asarray(x * self._weights[name] + self._weights[f"{name}.bias"])
