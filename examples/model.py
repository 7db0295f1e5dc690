"""What the NumPy models share: reading a checkpoint, and attention. They keep no K or V."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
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


class Model(ABC):
    """A tokenizer, and weights in float32."""

    kind: str  # Its `model_type`.
    last_weight: str  # The name of a layer's last weight, with {} for the layer.
    num_layers: int
    num_kv_heads: int
    head_dim: int
    windows: list[int | None]  # By layer: how many tokens one sees, or None for all.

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
                    short = name.removeprefix("model.").removeprefix("transformer.")
                    self._weights[short.removesuffix(".weight")] = weight.astype(np.float32)
        if self.last_weight.format(self.num_layers - 1) not in self._weights:
            raise ValueError(f"model*.safetensors do not hold {self.num_layers} layers")

    def digest(self) -> str:
        """A name that changes with the weights, which a folder's name need not."""
        whole = hashlib.sha256()
        for path in self._folder / "config.json", *self._shards:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return f"{self.kind}@{whole.hexdigest()}"

    @property
    def groups(self) -> list[int | None]:
        """The window of each group of layers. Layers with the same one share a cache."""
        return list(dict.fromkeys(self.windows))

    def _read_config(self, config: dict[str, Any]) -> None:
        self.max_tokens = int(config["max_position_embeddings"])
        self.end_tokens = {int(token) for token in np.ravel(config["eos_token_id"])}

    @abstractmethod
    def forward(self, tokens: Array, positions: Array, last: Array, attention: Attention) -> Array:
        """Run a batch's tokens, laid end to end, and return the logits of those at `last`."""


def attend(q: Array, k: Array, v: Array, window: int | None = None) -> Array:
    """Causal attention for one sequence, whose last tokens are the queries."""
    count, _, head_dim = q.shape
    grouped = q.reshape(count, k.shape[1], -1, head_dim).transpose(1, 2, 0, 3) * head_dim**-0.5
    keys, values = k.transpose(1, 2, 0)[:, None], v.transpose(1, 0, 2)[:, None]
    positions = np.arange(len(k))
    mixed = []
    for first in range(0, count, QUERY_CHUNK):
        chunk = slice(first, first + QUERY_CHUNK)
        scores = grouped[:, :, chunk] @ keys
        distances = positions[-count:][chunk, None] - positions
        scores[..., (distances < 0) | (distances >= (window or len(k)))] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed.append(weights @ values / weights.sum(axis=-1, keepdims=True))
    return np.concatenate(mixed, axis=2).transpose(2, 0, 1, 3).reshape(q.shape)
