"""Measure a model's loss on a text, with its K and V in each type of page. It needs no GPU."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np

import kvcuda as kv

from .real_kv import BLOCK_SIZE, GPT2, encode, load_model, predict, read_text

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from llama import Llama
from model import Array, attend

# A dtype and its `scales`. Static scales are left at 1, as by a user who does not calibrate.
PAGE_TYPES = [
    ("float32", None),
    ("bfloat16", None),
    ("int8", "token"),
    ("float8_e4m3fn", "token"),
    ("float8_e4m3fn", None),
    ("float8_e5m2", None),
    ("float4_e2m1fn", None),
]


def run_pieces(model: Llama | GPT2, pieces: Array, spec: kv.CacheSpec) -> tuple[Array, Array]:
    """As `predict` for each piece. Attention reads every token's K and V back from the pages."""
    slots = np.arange(pieces.shape[1])
    cache = kv.PagedCache(spec, -(-len(slots) // BLOCK_SIZE), device="cpu")

    def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
        cache.store(layer, k, v, slots)
        keys, values = cache.gather(layer, slots, dtype="float32")
        return attend(q, keys.numpy(), values.numpy())

    losses, choices = zip(*(predict(model, tokens, attention) for tokens in pieces), strict=True)
    return np.concatenate(losses), np.concatenate(choices)


def print_table(model: Llama | GPT2, pieces: Array) -> None:
    shape = model.num_layers, model.num_kv_heads, model.head_dim, BLOCK_SIZE
    print(f"{'page':20} {'bytes a token':>13} {'loss':>7} {'over float32':>17} {'same choice':>11}")
    exact = None
    for dtype, scales in PAGE_TYPES:
        spec = kv.CacheSpec(*shape, dtype, scales=scales)
        losses, choices = run_pieces(model, pieces, spec)
        exact_losses, exact_choices = exact = exact or (losses, choices)
        added = losses - exact_losses
        print(
            f"{dtype + (' by token' if scales else ''):22} {spec.block_bytes // BLOCK_SIZE:11} "
            f"{losses.mean():7.4f} {added.mean():+8.4f} ± {added.std() / len(added) ** 0.5:.4f} "
            f"{np.mean(choices == exact_choices):11.1%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.page_loss", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama or a GPT-2")
    add("--tokens", type=int, default=1024, metavar="N", help="of a piece; default: %(default)s")
    add("--pieces", type=int, default=8, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    if args.tokens < 2 or args.pieces < 1:
        parser.error("--tokens must be 2 or more, and --pieces 1 or more")
    try:
        text = read_text(args.text)
        _, model = load_model(args.model)
        print_table(model, encode(model, text, args.tokens, args.pieces))
    except KeyError as name:
        sys.exit(f"error: the model {args.model} has no weight {name}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
