"""Generate text greedily, with NumPy for the model and kvcuda for all of its K and V."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import cast

import kvcuda as kv

try:
    from engine import BLOCK_SIZE, Engine, Request, Runner
    from gpt_neo import GptNeo
    from llama import Llama
    from model import Model, find_model, reading
    from numpy_runner import NumpyRunner
    from ranks import Ranks, run_ranks
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. In the checkout: pip install '.[examples]'")

DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "float4_e2m1fn"]
MAX_ROWS = 256
LEAST_VALUES = {"max_new_tokens": 0, "chunk": 1, "draft": 0, "ranks": 1, "pool_mib": 1}

MakeRunner = Callable[[list[kv.PagedCache], kv.Batch], Runner]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def load_model(source: str) -> Model:
    folder = find_model(source)
    with reading(folder / "config.json") as path:
        kind = json.loads(path.read_bytes())["model_type"]
    for family in Llama, GptNeo:
        if kind == family.kind:
            return family(str(folder))
    raise ValueError(f"its model_type is {kind!r}, but this example runs llama and gpt_neo")


def make_specs(model: Model, num_heads: int, block_size: int, dtype: str) -> list[kv.CacheSpec]:
    """One for each group of layers."""
    shape, scales = (num_heads, model.head_dim, block_size), "token" if dtype == "int8" else None
    return [
        kv.CacheSpec(model.windows.count(window), *shape, dtype, window=window, scales=scales)
        for window in model.groups
    ]


def make_caches(
    model: Model, total: int, args: argparse.Namespace, device: kv.Device, num_ranks: int
) -> tuple[list[kv.PagedCache], int | None]:
    """A cache for each group of layers, and `host_bytes`, for requests of `total` blocks in all.

    Caches that cannot hold them all get a host tier, from which preempted requests resume.
    """
    specs = make_specs(model, model.num_kv_heads // num_ranks, BLOCK_SIZE, args.dtype)
    block_bytes = len(specs) * max(spec.block_bytes for spec in specs)  # Fits one of each group.
    num_blocks = min(total, args.gpu_blocks or total)
    if model.groups == [None] and not args.pool_mib:
        caches = [kv.PagedCache(specs[0], num_blocks, device=device)]
    else:
        # One block more, since a pool with a window reserves one to pad its tables.
        nbytes = args.pool_mib << 20 if args.pool_mib else (num_blocks + 1) * block_bytes
        caches = cast(list[kv.PagedCache], list(kv.CachePool(specs, nbytes, device=device).caches))
        num_blocks = nbytes // block_bytes - 1
    return caches, total * block_bytes if num_blocks < total else None


def generate(
    model: Model,
    prompts: list[list[int]],
    args: argparse.Namespace,
    stream: kv.Stream,
    make_runner: MakeRunner,
    ranks: Ranks,
) -> list[Request]:
    """Size the caches for the prompts, and run the engine on them."""
    # The last generated token is never run, so it needs no KV.
    needs = [blocks_for(len(prompt) + max(args.max_new_tokens - 1, 0)) for prompt in prompts]
    if args.gpu_blocks is not None and args.gpu_blocks < max(needs):
        raise ValueError(
            f"--gpu-blocks is {args.gpu_blocks}, but one prompt alone may need {max(needs)}"
        )
    caches, host_bytes = make_caches(model, sum(needs), args, stream.device, ranks.size)
    chunk = min(args.chunk, sum(needs) * BLOCK_SIZE)
    # Stored KV outlives this run, and the weights under a name may change, so name it by a digest.
    is_kept = args.disk is not None or args.shared is not None
    with (
        nullcontext() if args.shared is None else kv.MooncakeStore(args.shared) as store,
        kv.PrefixCache(
            caches,
            model=model.digest() if is_kept else args.model,
            shard=(ranks.rank, ranks.size) if ranks.size > 1 else None,
            host_bytes=host_bytes,
            disk=args.disk,
            shared=store,
        ) as prefix,
    ):
        batch = kv.Batch(
            prefix,
            max_rows=min(len(prompts), MAX_ROWS),
            max_blocks=max(needs),
            max_tokens=chunk,
            stream=stream,
            agree=ranks.agree if ranks.size > 1 else None,
        )
        runner = make_runner(caches, batch)
        engine = Engine(batch, runner, chunk=chunk, draft=args.draft, end_tokens=model.end_tokens)
        requests = engine.generate(prompts, args.max_new_tokens)
        if ranks.rank == 0:
            print_counts(engine, prefix.stats, args)
    for cache in caches:
        cache.check()
    return requests


def run_rank(
    model: Model | None, prompts: list[list[int]], args: argparse.Namespace, ranks: Ranks
) -> list[Request]:
    """A rank in a process of its own is given no model, and loads it."""
    model, stream = model or load_model(args.model), kv.Device(args.device).stream()

    def make_runner(caches: list[kv.PagedCache], batch: kv.Batch) -> NumpyRunner:
        return NumpyRunner(model, caches, stream, ranks)

    return generate(model, prompts, args, stream, make_runner, ranks)


def encode(model: Model, prompt: str, max_new_tokens: int) -> list[int]:
    if prompt != prompt.encode(errors="replace").decode():
        raise ValueError(f"the prompt {prompt[:40]!r} is not valid UTF-8")
    tokens = list(model.tokenizer.encode(prompt, add_special_tokens=False).ids)
    if not tokens:
        raise ValueError("a prompt is empty, so there is nothing to continue")
    if len(tokens) + max_new_tokens > model.max_tokens:
        raise ValueError(
            f"the prompt {prompt[:40]!r} has {len(tokens)} tokens; with {max_new_tokens} new ones "
            f"that passes the model's {model.max_tokens}"
        )
    return tokens


def print_counts(engine: Engine, stats: kv.PrefixStats, args: argparse.Namespace) -> None:
    if args.draft:
        print(f"drafts accepted: {engine.num_accepted}", file=sys.stderr)
        print(f"drafts rejected: {engine.num_drafted - engine.num_accepted}", file=sys.stderr)
    if args.gpu_blocks or args.pool_mib:
        print(f"tokens from the host: {stats.host_tokens}", file=sys.stderr)
        print(f"swaps: {engine.num_preempted}", file=sys.stderr)


def print_results(model: Model, requests: list[Request], args: argparse.Namespace) -> None:
    """The generated tokens include the end token, if it came."""
    for prompt, request in zip(args.prompt, requests, strict=True):
        tokens, cached = request.generated, request.cached_tokens
        if args.json:
            print(json.dumps({"prompt": prompt, "token_ids": tokens, "cached_tokens": cached}))
        else:
            print(prompt + model.tokenizer.decode(tokens), end="\n\n")


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the flags that `cupy_decode.py` has too, and parse them all."""
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="taken as it is; repeat for a batch")
    add("--max-new-tokens", type=int, default=24, metavar="N", help="default: %(default)s")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--chunk", type=int, default=512, metavar="N", help="tokens a step; default: %(default)s")
    add("--draft", type=int, default=0, metavar="N", help="guess N tokens a step from n-grams")
    add("--gpu-blocks", type=int, metavar="N", help="the cache's size; preempt requests to fit")
    add("--json", action="store_true", help='print {"prompt", "token_ids", "cached_tokens"} lines')
    parser.set_defaults(shared=None)  # `cupy_decode.py` has no --shared.
    args = parser.parse_args()
    for name, least in LEAST_VALUES.items():
        if (value := getattr(args, name, None)) is not None and value < least:
            parser.error(f"--{name.replace('_', '-')} is {value}, but must be {least} or more")
    args.prompt = args.prompt or ["The capital of France is", "Once upon a time"]
    return args


def load_or_exit(args: argparse.Namespace) -> Model:
    """Check that --device opens, and load --model."""
    try:
        device = kv.Device(args.device)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"device: {device} ({device.name})", file=sys.stderr)
    try:
        return load_model(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load the model {args.model}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--dtype", choices=DTYPES, default="float32", help="the cache's; default: %(default)s")
    add("--device", default="auto", help="auto (the default), cpu, or a GPU's number")
    add("--disk", metavar="DIR", help="keep K and V there, and reuse those of earlier runs")
    add("--shared", metavar="HOST:PORT", help="share K and V through this Mooncake Store's master")
    add("--ranks", type=int, default=1, metavar="N", help="processes that split the KV heads")
    add("--pool-mib", type=int, metavar="N", help="keep all layers in a pool of N MiB a rank")
    args = parse_arguments(parser)
    if args.pool_mib and args.gpu_blocks is not None:
        parser.error("--pool-mib and --gpu-blocks both set the cache's size, so give only one")
    model = load_or_exit(args)
    if model.num_kv_heads % args.ranks:
        sys.exit(
            f"error: --ranks is {args.ranks}, but must divide the model's "
            f"{model.num_kv_heads} KV heads"
        )
    try:
        prompts = [encode(model, prompt, args.max_new_tokens) for prompt in args.prompt]
        lead, others = (partial(run_rank, given, prompts, args) for given in (model, None))
        requests = run_ranks(args.ranks, lead, others)
    except kv.CacheFullError as error:
        sys.exit(f"error: the cache is too small for one of the prompts alone: {error}")
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print_results(model, requests, args)


if __name__ == "__main__":
    main()
