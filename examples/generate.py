"""Generate text greedily, with NumPy for the model and kvcuda for all of its K and V."""

from __future__ import annotations

import argparse
import json
import math
import sys
from dataclasses import dataclass, field

import numpy as np

import kvcuda as kv

try:
    from llama import Array, Llama, attend
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. In the checkout: pip install '.[examples]'")

BLOCK_SIZE = 16
DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


@dataclass
class Request:
    row: int
    tokens: list[int]  # The prompt, and then what is generated.
    generated: list[int] = field(default_factory=list)
    cached_tokens: int = 0  # Of the prompt.
    num_stored: int = 0  # Tokens whose K and V exist.
    sequence: kv.Sequence | None = None  # While it has blocks on the device.
    parked: list[int] = field(default_factory=list)  # Its host blocks, while it is swapped out.


class Engine:
    """The runtime's side: it schedules and runs the model, and kvcuda does the rest."""

    def __init__(
        self, model: Llama, device: kv.Device, lengths: list[int], args: argparse.Namespace
    ) -> None:
        shape = model.num_layers, model.num_kv_heads, model.head_dim
        spec = kv.CacheSpec(*shape, BLOCK_SIZE, args.dtype)
        needs, limit = [blocks_for(length) for length in lengths], args.gpu_blocks
        if limit is not None and limit < max(needs):
            raise ValueError(f"--gpu-blocks is {limit}, but one prompt alone may need {max(needs)}")
        self.model = model
        self.stream = device.stream()
        self.cache = kv.PagedCache(spec, min(sum(needs), limit or sum(needs)), device=device)
        self.table = kv.BlockTable(len(needs), max(needs), BLOCK_SIZE, device=device)
        self.prefix = kv.PrefixCache(
            self.cache,
            model=args.model if args.disk is None else model.digest(),
            disk=args.disk,
            max_wait=math.inf,  # `schedule` asks only for blocks that are free, or soon will be.
        )
        self.num_swaps = 0
        if self.cache.num_blocks < sum(needs):
            self.mover = kv.Mover(self.cache, kv.HostCache(spec, sum(needs), device=device))
            self.free_host_blocks = list(range(sum(needs)))

    def schedule(self, unfinished: list[Request]) -> list[Request]:
        """Run the oldest requests that fit, and swap the others out."""
        totals = np.cumsum([blocks_for(len(request.tokens)) for request in unfinished])
        count = np.count_nonzero(totals <= self.cache.num_blocks)
        for request in unfinished[count:]:
            if request.sequence:
                self.swap_out(request, request.sequence.blocks)
        batch = []
        for request in unfinished[:count]:
            batch.append(request)
            if request.sequence:
                first = request.sequence.extend(request.tokens[-1:])
                self.table.append(request.row, request.sequence.blocks[first:])
            else:
                self.admit(request)
                if not request.generated:
                    break  # One new prompt a step, so that the next can reuse its blocks.
        return batch

    def admit(self, request: Request) -> None:
        self.stream.synchronize()  # Published blocks are hits once the stream has got past them.
        request.sequence = sequence = self.prefix.open(request.tokens, stream=self.stream)
        self.table.append(request.row, sequence.blocks)
        if not request.parked:
            request.num_stored = request.cached_tokens = sequence.num_cached
            return
        lost = slice(sequence.num_cached // BLOCK_SIZE, len(request.parked))
        ends = request.parked[lost], sequence.blocks[lost]
        self.stream.wait(self.mover.retrieve(*ends, stream=self.stream, request_id=request.row))
        self.free_host_blocks += request.parked
        request.parked = []

    def swap_out(self, request: Request, blocks: list[int]) -> None:
        request.parked = [self.free_host_blocks.pop() for _ in blocks]
        # The blocks are about to be reused, so the stream waits until they have been read.
        self.stream.wait(
            self.mover.offload(blocks, request.parked, stream=self.stream, request_id=request.row)
        )
        self.release(request)
        self.num_swaps += 1

    def step(self, batch: list[Request]) -> list[int]:
        """Run the tokens that have no K and V yet, and return each request's next token."""
        rows, starts = [each.row for each in batch], [each.num_stored for each in batch]
        pending = [request.tokens[request.num_stored :] for request in batch]
        counts = list(map(len, pending))
        step = self.table.commit(rows, starts, counts, stream=self.stream)

        # An attention kernel would read these on the GPU. Ours is NumPy, so it fetches them.
        block_table, seq_lens = step.block_table.numpy(), step.seq_lens.numpy()
        slots = (block_table[:, :, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).reshape(
            len(batch), -1
        )
        filled = np.arange(slots.shape[1]) < seq_lens[:, None]
        context = kv.asarray(slots[filled], device=self.cache.device)
        query_ends, context_ends = np.cumsum(counts), np.cumsum(seq_lens)

        def attention(layer: int, q: Array, k: Array, v: Array) -> Array:
            self.cache.store(layer, k, v, step.slot_mapping, stream=self.stream)
            found = self.cache.gather(layer, context, dtype="float32", stream=self.stream)
            keys, values = (np.split(part.numpy(), context_ends[:-1]) for part in found)
            return np.concatenate(list(map(attend, np.split(q, query_ends[:-1]), keys, values)))

        positions = np.concatenate(list(map(np.arange, starts, seq_lens)))
        logits = self.model.forward(np.concatenate(pending), positions, query_ends - 1, attention)
        for request in batch:
            request.num_stored = len(request.tokens)
            if request.sequence:
                request.sequence.publish(request.num_stored)
        return [int(token) for token in logits.argmax(axis=-1)]

    def release(self, request: Request) -> None:
        if request.sequence:
            request.sequence.close()
        request.sequence = None
        self.table.clear(request.row)


def generate(
    model: Llama, prompts: list[list[int]], device: kv.Device, args: argparse.Namespace
) -> list[Request]:
    """A request's generated tokens have the end token, if it came."""
    # The last token is never stored.
    lengths = [len(prompt) + max(args.max_new_tokens - 1, 0) for prompt in prompts]
    engine = Engine(model, device, lengths, args)
    requests = [Request(row, prompt) for row, prompt in enumerate(prompts)]
    unfinished = list(requests) if args.max_new_tokens else []
    with engine.prefix:  # Its end finishes the writes to the disk.
        while unfinished:
            batch = engine.schedule(unfinished)
            for request, token in zip(batch, engine.step(batch), strict=True):
                request.tokens.append(token)
                request.generated.append(token)
                if token in model.end_tokens or len(request.generated) == args.max_new_tokens:
                    engine.release(request)
                    unfinished.remove(request)
    engine.cache.check()
    if args.gpu_blocks:
        print(f"swaps: {engine.num_swaps}", file=sys.stderr)
    return requests


def encode(model: Llama, prompt: str, max_new_tokens: int) -> list[int]:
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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="taken as it is; repeat for a batch")
    add("--max-new-tokens", type=int, default=24, metavar="N", help="default: %(default)s")
    add("--dtype", choices=DTYPES, default="float32", help="the cache's; default: %(default)s")
    add("--device", default="auto", help="auto (the default), cpu, or a GPU's number")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--gpu-blocks", type=int, metavar="N", help="the cache's size; swap sequences to fit")
    add("--disk", metavar="DIR", help="keep K and V there, and reuse those of earlier runs")
    add("--json", action="store_true", help='print {"prompt", "token_ids", "cached_tokens"} lines')
    args = parser.parse_args()
    if args.max_new_tokens < 0:
        parser.error(f"--max-new-tokens is {args.max_new_tokens}, but must be 0 or more")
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
    try:
        prompts = [encode(model, prompt, args.max_new_tokens) for prompt in args.prompt]
        results = generate(model, prompts, device, args)
    except (MemoryError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    for prompt, request in zip(args.prompt, results, strict=True):
        tokens, cached = request.generated, request.cached_tokens
        if args.json:
            print(json.dumps({"prompt": prompt, "token_ids": tokens, "cached_tokens": cached}))
        else:
            print(prompt + model.tokenizer.decode(tokens), end="\n\n")


if __name__ == "__main__":
    main()
