"""A Llama-style model in NumPy, in float32. It keeps no K or V: attention is the caller's."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the checkpoint's bfloat16.
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Array = NDArray[Any]
Attention = Callable[[int, Array, Array, Array], Array]  # (layer, q, k, v), by token and head

QUERY_CHUNK = 256  # Keeps a long prompt's attention scores small.
PLAIN_ROPE = None, "default"


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Name the file in an error. The libraries that read them each raise their own kinds."""
    try:
        yield path
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path.name}: {cause}") from error


def find_model(source: str) -> Path:
    """A folder. That of a model from the hub has its revision for a name."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if source.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    patterns = ["config.json", "tokenizer.json", "model*.safetensors"]
    return Path(snapshot_download(source, allow_patterns=patterns))


def read_tokenizer(folder: Path) -> Any:
    with reading(folder / "tokenizer.json") as path:
        tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        # From version 1 of the library, a tokenizer encodes only once it is compiled.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Llama:
    def __init__(self, source: str) -> None:
        """`source` is a folder, or a model's name on the Hugging Face hub."""
        folder = find_model(source)
        with reading(folder / "config.json") as path:
            self._read_config(json.loads(path.read_bytes()))
        self.tokenizer = read_tokenizer(folder)
        self._weights: dict[str, Array] = {}
        self._folder, self._shards = folder, sorted(folder.glob("model*.safetensors"))
        for shard in self._shards:
            with reading(shard):
                for name, weight in load_file(shard).items():
                    short = name.removeprefix("model.").removesuffix(".weight")
                    self._weights[short] = weight.astype(np.float32)
        if f"layers.{self.num_layers - 1}.mlp.down_proj" not in self._weights:
            raise ValueError(f"model*.safetensors do not hold {self.num_layers} layers")

    def digest(self) -> str:
        """A name that changes with the weights, which a folder's name need not."""
        whole = hashlib.sha256()
        for path in self._folder / "config.json", *self._shards:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return f"llama@{whole.hexdigest()}"

    def _read_config(self, config: dict[str, Any]) -> None:
        kind = config["model_type"]
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        biased = config.get("attention_bias") or config.get("mlp_bias")
        if kind != "llama" or biased or rope.get("rope_type", rope.get("type")) not in PLAIN_ROPE:
            raise ValueError("this example runs Llama models with no biases and no RoPE scaling")
        heads = int(config["num_attention_heads"])
        self.num_layers = int(config["num_hidden_layers"])
        self.num_kv_heads = int(config.get("num_key_value_heads", heads))
        self.head_dim = int(config.get("head_dim") or int(config["hidden_size"]) // heads)
        self.max_tokens = int(config["max_position_embeddings"])
        self.end_tokens = {int(token) for token in np.ravel(config["eos_token_id"])}
        self._epsilon = float(config["rms_norm_eps"])
        theta = float(rope.get("rope_theta") or config["rope_theta"])
        self._frequencies = theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)

    def forward(self, tokens: Array, positions: Array, last: Array, attention: Attention) -> Array:
        """Run a batch's tokens, laid end to end, and return the logits of those at `last`."""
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


def attend(q: Array, k: Array, v: Array) -> Array:
    """Causal attention for one sequence, whose last tokens are the queries."""
    count, _, head_dim = q.shape
    grouped = q.reshape(count, k.shape[1], -1, head_dim).transpose(1, 2, 0, 3) * head_dim**-0.5
    keys, values = k.transpose(1, 2, 0)[:, None], v.transpose(1, 0, 2)[:, None]
    positions = np.arange(len(k))
    mixed = []
    for first in range(0, count, QUERY_CHUNK):
        chunk = slice(first, first + QUERY_CHUNK)
        scores = grouped[:, :, chunk] @ keys
        scores[..., positions > positions[-count:][chunk, None]] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed.append(weights @ values / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(mixed, axis=2).transpose(2, 0, 1, 3).reshape(q.shape)
