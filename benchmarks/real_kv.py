"""Run a model over a text, and measure how well its bfloat16 K and V pack. It needs no GPU."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from safetensors.numpy import load_file

import kvcuda as kv

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from llama import Llama
from model import Array, Attention, attend, find_model, read_tokenizer, reading

BLOCK_SIZE = 16
MAX_CHARACTERS = 1 << 21  # Ample for any context. The rest of a corpus is never tokenized.
SCORED_TOKENS = 512  # The loss is that of the last ones, since logits are large.

Bits = NDArray[np.uint16]  # Of bfloat16, as [layers, K or V, tokens, heads, head size].


class GPT2:
    """Another family than Llama's: learned positions, LayerNorm, biases, and no shared heads."""

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        with reading(folder / "config.json"):
            self.num_layers, self.num_kv_heads = int(config["n_layer"]), int(config["n_head"])
            self.head_dim = int(config["n_embd"]) // self.num_kv_heads
            self.max_tokens = int(config["n_positions"])
            self._epsilon = float(config["layer_norm_epsilon"])
        self.tokenizer = read_tokenizer(folder)
        with reading(folder / "model.safetensors") as path:
            self._weights = {
                name.removeprefix("transformer."): weight.astype(np.float32)
                for name, weight in load_file(path).items()
            }

    def forward(self, tokens: Array, positions: Array, last: Array, attention: Attention) -> Array:
        """As `Llama.forward`."""
        embeddings = self._weights["wte.weight"]
        x = embeddings[tokens] + self._weights["wpe.weight"][positions]
        for layer in range(self.num_layers):
            at = f"h.{layer}."
            fused = self._project(self._norm(x, at + "ln_1"), at + "attn.c_attn")
            q, k, v = fused.reshape(len(x), 3, -1, self.head_dim).swapaxes(0, 1)
            x = x + self._project(attention(layer, q, k, v).reshape(len(x), -1), at + "attn.c_proj")
            up = self._project(self._norm(x, at + "ln_2"), at + "mlp.c_fc")
            gelu = up * (1 + np.tanh((2 / np.pi) ** 0.5 * up * (1 + 0.044715 * up * up))) / 2
            x = x + self._project(gelu, at + "mlp.c_proj")
        logits: Array = self._norm(x[last], "ln_f") @ embeddings.T
        return logits

    def _project(self, x: Array, name: str) -> Array:
        return np.asarray(x @ self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"])

    def _norm(self, x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self._epsilon)
        return np.asarray(x * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"])


def load_model(source: str) -> tuple[Path, Llama | GPT2]:
    try:
        folder = find_model(source)
        with reading(folder / "config.json") as path:
            config = json.loads(path.read_bytes())
            is_gpt2 = config["model_type"] == "gpt2"
        return folder, GPT2(folder, config) if is_gpt2 else Llama(str(folder))
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {source}: {error}") from error


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be saved as UTF-8: {error}") from None


def encode(model: Llama | GPT2, text: str, count: int, pieces: int = 1) -> Array:
    """The text's first tokens, as [pieces, count]."""
    tokens = model.tokenizer.encode(text, add_special_tokens=False).ids
    source = "the text has" if pieces == 1 else f"each of the text's {pieces} pieces has"
    for what, most in (source, len(tokens) // pieces), ("the model takes", model.max_tokens):
        if count > most:
            raise ValueError(f"--tokens is {count}, but {what} only {most}")
    return np.reshape(tokens[: pieces * count], (pieces, count))


def predict(model: Llama | GPT2, tokens: Array, attention: Attention) -> tuple[Array, Array]:
    """For each scored token, its loss in nats, and the token that the model would choose."""
    positions = np.arange(len(tokens))
    scored = positions[:-1][-SCORED_TOKENS:]
    logits = model.forward(tokens, positions, scored, attention)
    logits -= logits.max(axis=-1, keepdims=True)
    losses = np.log(np.exp(logits).sum(axis=-1)) - logits[range(len(scored)), tokens[scored + 1]]
    return losses, logits.argmax(axis=-1)


def run_model(model: Llama | GPT2, tokens: Array) -> tuple[Bits, float]:
    """Its KV, and its loss in nats a token. It attends to the rounded KV, as a runtime would."""
    cache = np.empty(
        (model.num_layers, 2, len(tokens), model.num_kv_heads, model.head_dim), bfloat16
    )

    def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
        cache[layer] = k, v
        return attend(q, *cache[layer].astype(np.float32))

    losses, _ = predict(model, tokens, attention)
    return cache.view(np.uint16), float(losses.mean())


def measure_packing(bits: Bits, device: kv.Device) -> tuple[float, float]:
    """The unpacked size over the pinned bytes, and over those that crossed the link."""
    layers, _, tokens, heads, head_dim = bits.shape
    spec, count = (
        kv.CacheSpec(layers, heads, head_dim, BLOCK_SIZE, "bfloat16"),
        tokens // BLOCK_SIZE,
    )
    cache, stream = kv.PagedCache(spec, 2 * count, device=device), device.stream()
    blocks, slots = np.arange(count), np.arange(tokens)
    for layer, (k, v) in enumerate(bits.view(bfloat16)):
        cache.store(layer, k, v, slots, stream=stream)
    with kv.HostCache(spec, count, device=device, packed=True) as host:
        mover = kv.Mover(cache, host)
        offload = mover.offload(blocks, blocks, stream=stream)
        offload.wait()
        held = host.nbytes
        mover.retrieve(blocks, count + blocks, stream=stream).wait()
    for layer in range(layers):
        found = [part.numpy() for part in cache.gather(layer, tokens + slots, stream=stream)]
        if not np.array_equal(np.stack(found).view(np.uint16), bits[layer]):
            raise RuntimeError(f"layer {layer} changed in the round trip")
    if (crossed := offload.record.link_bytes) is None:
        raise RuntimeError(f"the offload's status is {offload.record.status}")
    return bits.nbytes / held, bits.nbytes / crossed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_kv", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama or a GPT-2")
    add("--tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--out", type=Path, metavar="FILE", help=".npy of uint16 [layers, 2, tokens, heads, size]")
    args = parser.parse_args()
    if args.tokens <= 0 or args.tokens % BLOCK_SIZE:
        parser.error(f"--tokens is {args.tokens}, but must be a positive multiple of {BLOCK_SIZE}")
    try:
        text = read_text(args.text)
        folder, model = load_model(args.model)
        bits, loss = run_model(model, encode(model, text, args.tokens)[0])
        if args.out:
            with args.out.open("wb") as file:  # Given a name, NumPy would add .npy to it.
                np.save(file, bits)
    except KeyError as name:
        sys.exit(f"error: the model {args.model} has no weight {name}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"model: {folder}\ntokens: {args.tokens}\nloss: {loss:.3f}", flush=True)
    capacity, link = measure_packing(bits, kv.Device("cpu"))
    print(f"capacity ratio: {capacity:.4f}\nlink ratio: {link:.4f}")


if __name__ == "__main__":
    main()
