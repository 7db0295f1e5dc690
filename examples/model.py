"""What the NumPy models share: reading a checkpoint, and attention. They keep no K or V."""

from __future__ import annotations

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from checkpoint import Shape, read_weights
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

Array = NDArray[Any]
Attention = Callable[[int, Array, Array, Array], Array]  # (layer, q, k, v), by token and head

QUERY_CHUNK = 256  # Keeps a long prompt's attention scores small.
MAX_COUNT = 2**24  # Of any size in a config.


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Name the file in an error. The libraries that read them each raise their own kinds."""
    try:
        yield path
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path.name}: {cause}") from error


def find_model(source: str) -> Path:
    """The model's folder: `source` itself, or the download of that name from the hub."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if source.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    patterns = ["config.json", "tokenizer.json", "model*.safetensors", "model*.index.json"]
    return Path(snapshot_download(source, allow_patterns=patterns))


def read_tokenizer(folder: Path) -> Any:
    with reading(folder / "tokenizer.json") as path:
        # A tokenizer that was saved after training may still cut or pad what it encodes.
        settings = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        # From version 1 of the library, a tokenizer encodes only once it is compiled.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def require(config: dict[str, Any], name: str, *allowed: object) -> None:
    """Refuse a setting that the model here would otherwise ignore, and so run wrongly."""
    if (value := config.get(name)) is not None and value not in allowed:
        wanted = f"only {json.dumps(allowed[0])}" if allowed else "only models without one"
        raise ValueError(f"{name} is {json.dumps(value)}, but this example runs {wanted}")


def read_count(config: dict[str, Any], name: str) -> int:
    text = str(config[name]).strip().removesuffix(".0")
    if not (text.isdecimal() and 1 <= int(text) <= MAX_COUNT):
        raise ValueError(f"{name} is {json.dumps(config[name])}, but must be 1 to {MAX_COUNT:,}")
    return int(text)


def read_positive(config: dict[str, Any], name: str) -> float:
    with suppress(TypeError, ValueError):
        if 0 < (number := float(config[name])) < np.inf:
            return number
    raise ValueError(f"{name} is {json.dumps(config[name])}, but must be a positive number")


class Model(ABC):
    """A tokenizer, and weights in float32. What it cannot run exactly, it refuses by name."""

    kind: str  # Its `model_type`.
    defaults: ClassVar[dict[str, Any]]  # What transformers takes for settings that are left out.
    num_layers: int
    num_kv_heads: int
    head_dim: int
    windows: list[int | None]  # By layer: how many tokens a query sees, or None for all.

    def __init__(self, source: str) -> None:
        """`source` is a folder, or a model's name on the Hugging Face hub."""
        folder = find_model(source)
        with reading(folder / "config.json") as path:
            self._config_bytes = path.read_bytes()
            self._read_config(json.loads(self._config_bytes))
        self.tokenizer = read_tokenizer(folder)
        self._weights = read_weights(folder, self._shapes())

    def digest(self) -> str:
        """A name that changes with the weights, which a folder's name need not."""
        whole = hashlib.sha256(self._config_bytes)
        for name in sorted(self._weights):
            whole.update(name.encode())
            whole.update(self._weights[name].data)
        return f"{self.kind}@{whole.hexdigest()}"

    @property
    def groups(self) -> list[int | None]:
        """The window of each group of layers. Layers with the same one share a cache."""
        return list(dict.fromkeys(self.windows))

    def _read_config(self, given: dict[str, Any]) -> None:
        if given["model_type"] != self.kind:
            raise ValueError(f"model_type is {given['model_type']!r}, not {self.kind!r}")
        config = self.defaults | {name: value for name, value in given.items() if value is not None}
        require(config, "quantization_config")
        require(config, "tie_word_embeddings", True, False)
        self.max_tokens = read_count(config, "max_position_embeddings")
        # A null `eos_token_id` means that there is no end token, and not the default one.
        ends = given.get("eos_token_id", config["eos_token_id"])
        self.end_tokens = {int(token) for token in np.ravel([] if ends is None else ends)}
        self._width = read_count(config, "hidden_size")
        self._is_tied = config["tie_word_embeddings"]
        self._read_layers(config)

    @abstractmethod
    def _read_layers(self, config: dict[str, Any]) -> None:
        """Read the settings that are this family's own."""

    @abstractmethod
    def _shapes(self) -> Iterator[Shape]:
        """Every weight that a checkpoint may have."""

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
