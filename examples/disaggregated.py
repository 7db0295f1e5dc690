"""Generate text greedily, with prefill in one process and decode's KV in others, over NIXL.

The prefill process sends each layer's K and V as soon as it has them. Each decode rank receives
some of the heads, into a cache of another layout and block size, and does their attention. This
process runs the rest of each decode step.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import secrets
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from generate import DTYPES, encode
from llama import Llama
from model import Array, attend

import kvcuda as kv

MAX_RANKS = 16
STAGING_BYTES = 64 << 20  # Less than the default, since all the ranks share one GPU.


class Rank:
    """A process's cache and endpoint. It serves one request at a time, from slot 0 on."""

    here: Rank

    def __init__(
        self, name: str, spec: kv.CacheSpec, layout: str, shard: kv.Shard, args: argparse.Namespace
    ) -> None:
        device = kv.Device(args.device)
        self.blocks = range(-(-args.max_tokens // spec.block_size))
        self.cache = kv.PagedCache(spec, len(self.blocks), device=device, layout=layout)
        self.stream = device.stream()
        self.endpoint = kv.Endpoint(
            self.cache,
            name,
            model="example",
            shard=shard,
            transport="nixl",
            secret=args.secret,
            staging_bytes=STAGING_BYTES,
        )

    def address(self) -> str:
        return self.endpoint.address

    def attention(self, layer: int, q: Array, k: Array, v: Array, end: int) -> Array:
        """For the tokens up to `end`, of which these are the last."""
        self.cache.store(layer, k, v, np.arange(end - len(k), end), stream=self.stream)
        found = self.cache.gather(layer, np.arange(end), dtype="float32", stream=self.stream)
        keys, values = (part.numpy() for part in found)
        return attend(q, keys, values)


class Prefill(Rank):
    def prepare(self, source: str, addresses: list[str]) -> None:
        self.model = Llama(source)
        self.peers = [self.endpoint.connect(address) for address in addresses]

    def run(self, request: int, tokens: list[int]) -> int:
        """Returns the first new token."""
        count = len(tokens)
        session = self.endpoint.send(
            self.blocks,
            self.peers,
            request_id=request,
            num_tokens=count,
            layerwise=True,
            timeout=None,  # A long prompt takes NumPy minutes. A peer's death still ends it.
        )

        def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
            mixed = self.attention(layer, q, k, v, count)
            session.publish(layer + 1, stream=self.stream)
            return mixed

        last = np.array([count - 1])
        logits = self.model.forward(np.array(tokens), np.arange(count), last, attention)
        session.wait()
        return int(logits.argmax())


class Decode(Rank):
    def expect(self, request: int, count: int) -> None:
        self.session = self.endpoint.recv(
            self.blocks,
            "prefill",
            request_id=request,
            num_tokens=count,
            stream=self.stream,
            timeout=None,
        )

    def step(self, layer: int, q: Array, k: Array, v: Array, end: int) -> Array:
        self.stream.wait(self.session.layer(layer))
        return self.attention(layer, q, k, v, end)

    def report(self) -> str:
        self.session.wait()
        (record,), endpoint = self.session.records, self.endpoint
        return f"{endpoint.name} received {record.nbytes:,} bytes by {endpoint.staging} staging"


def _open(kind: type[Rank], *args: Any) -> None:
    Rank.here = kind(*args)


def _call(method: Callable[..., Any], *args: Any) -> Any:
    return method(Rank.here, *args)


class Process(ProcessPoolExecutor):
    """Runs a Rank's methods in order."""

    def __init__(self, kind: type[Rank], *args: Any) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.opened = self.submit(_open, kind, *args)

    def call(self, method: Callable[..., Any], *args: Any) -> Future[Any]:
        self.opened.result()
        return self.submit(_call, method, *args)


def decode_step(model: Llama, ranks: dict[kv.Shard, Process], tokens: list[int]) -> int:
    def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
        by_head = q.reshape(1, model.num_kv_heads, -1, model.head_dim)
        mixed, answers = np.empty_like(by_head), []
        for shard, rank in ranks.items():
            queries = by_head[:, shard.heads].reshape(1, -1, model.head_dim)
            rows = (np.ascontiguousarray(part[:, shard.heads]) for part in (k, v))
            answers.append(rank.call(Decode.step, layer, queries, *rows, len(tokens)))
        for shard, answer in zip(ranks, answers, strict=True):
            mixed[:, shard.heads] = answer.result().reshape(1, len(shard.heads), -1, model.head_dim)
        return mixed

    position = np.array([len(tokens) - 1])
    return int(model.forward(np.array(tokens[-1:]), position, np.array([0]), attention).argmax())


def generate(
    model: Llama, prompts: list[list[int]], args: argparse.Namespace
) -> Iterator[list[int]]:
    """Each prompt's new tokens, with the end token if it came."""
    heads, size = model.num_kv_heads, args.decode_ranks
    shards = [kv.Shard(heads, tp_rank=rank, tp_size=size) for rank in range(size)]
    args.secret = secrets.token_hex()
    args.max_tokens = max(map(len, prompts)) + args.max_new_tokens

    with ExitStack() as stack:

        def start(kind: type[Rank], name: str, shard: kv.Shard, block: int, layout: str) -> Process:
            shape = model.num_layers, len(shard.heads), model.head_dim
            spec = kv.CacheSpec(*shape, block, args.dtype)
            return stack.enter_context(Process(kind, name, spec, layout, shard, args))

        prefill = start(Prefill, "prefill", kv.Shard(heads), 16, "NHD")
        ranks = {each: start(Decode, f"decode-{each.tp_rank}", each, 32, "HND") for each in shards}
        addresses = [rank.call(Rank.address).result() for rank in ranks.values()]
        prefill.call(Prefill.prepare, args.model, addresses).result()

        for request, prompt in enumerate(prompts):
            new: list[int] = []
            if args.max_new_tokens:
                for rank in ranks.values():
                    rank.call(Decode.expect, request, len(prompt)).result()
                new.append(prefill.call(Prefill.run, request, prompt).result())
                while new[-1] not in model.end_tokens and len(new) < args.max_new_tokens:
                    new.append(decode_step(model, ranks, prompt + new))
                for rank in ranks.values():
                    print(rank.call(Decode.report).result(), file=sys.stderr)
            yield new


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="taken as it is; repeat for several")
    add("--max-new-tokens", type=int, default=24, metavar="N", help="default: %(default)s")
    add("--dtype", choices=DTYPES, default="float32", help="the caches'; default: %(default)s")
    add("--device", default="auto", help="auto (the default), cpu, or a GPU's number")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--decode-ranks", type=int, metavar="N", help="default: one for each KV head")
    add("--json", action="store_true", help='print {"prompt", "token_ids"} lines')
    args = parser.parse_args()
    if args.max_new_tokens < 0:
        parser.error(f"--max-new-tokens is {args.max_new_tokens}, but must be 0 or more")
    if args.decode_ranks is not None and not 1 <= args.decode_ranks <= MAX_RANKS:
        parser.error(f"--decode-ranks is {args.decode_ranks}, but must be from 1 to {MAX_RANKS}")
    args.prompt = args.prompt or ["The capital of France is", "Once upon a time"]
    return args


def main() -> None:
    args = parse_arguments()
    try:
        device = kv.Device(args.device)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"device: {device} ({device.name})", file=sys.stderr)
    try:
        model = Llama(args.model)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot load the model {args.model}: {error}")
    args.decode_ranks = args.decode_ranks or min(model.num_kv_heads, MAX_RANKS)
    try:
        prompts = [encode(model, prompt, args.max_new_tokens) for prompt in args.prompt]
        for prompt, tokens in zip(args.prompt, generate(model, prompts, args), strict=True):
            if args.json:
                print(json.dumps({"prompt": prompt, "token_ids": tokens}))
            else:
                print(prompt + model.tokenizer.decode(tokens), end="\n\n")
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
