"""Generate text greedily, with NumPy for the model and kvcuda for all of its K and V."""

from __future__ import annotations

import argparse
import json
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


def take(free: list[int], count: int) -> list[int]:
    return [free.pop() for _ in range(count)]


@dataclass
class Sequence:
    row: int
    pending: list[int]  # Tokens whose K and V are not in the cache yet.
    num_cached: int = 0
    generated: list[int] = field(default_factory=list)
    parked: list[int] = field(default_factory=list)  # Its host blocks, while it is swapped out.

    @property
    def blocks_needed(self) -> int:
        """For its next step."""
        return blocks_for(self.num_cached + len(self.pending))


class Engine:
    """The runtime's side: it picks blocks and runs the model, and kvcuda does the rest."""

    def __init__(
        self, model: Llama, device: kv.Device, dtype: str, lengths: list[int], limit: int | None
    ) -> None:
        spec = kv.CacheSpec(model.num_layers, model.num_kv_heads, model.head_dim, BLOCK_SIZE, dtype)
        needs = [blocks_for(length) for length in lengths]
        if limit is not None and limit < max(needs):
            raise ValueError(f"--gpu-blocks is {limit}, but one prompt alone may need {max(needs)}")
        self.model = model
        self.stream = device.stream()
        self.cache = kv.PagedCache(spec, min(sum(needs), limit or sum(needs)), device=device)
        self.table = kv.BlockTable(len(needs), max(needs), BLOCK_SIZE, device=device)
        self.free_blocks = list(range(self.cache.num_blocks))
        self.num_swaps = 0
        if self.cache.num_blocks < sum(needs):
            self.mover = kv.Mover(self.cache, kv.HostCache(spec, sum(needs), device=device))
            self.free_host_blocks = list(range(sum(needs)))

    def schedule(self, unfinished: list[Sequence]) -> list[Sequence]:
        """Run the oldest sequences that fit, and swap the others out."""
        totals = np.cumsum([seq.blocks_needed for seq in unfinished])
        count = np.count_nonzero(totals <= self.cache.num_blocks)
        for seq in unfinished[count:]:
            if blocks := self.table.blocks(seq.row):
                seq.parked = take(self.free_host_blocks, len(blocks))
                # The blocks are about to be reused, so the stream waits until they have been read.
                self.stream.wait(
                    self.mover.offload(blocks, seq.parked, stream=self.stream, request_id=seq.row)
                )
                self.release(seq)
                self.num_swaps += 1
        for seq in unfinished[:count]:
            blocks = take(self.free_blocks, seq.blocks_needed - len(self.table.blocks(seq.row)))
            self.table.append(seq.row, blocks)
            if seq.parked:
                targets = blocks[: len(seq.parked)]
                self.stream.wait(
                    self.mover.retrieve(seq.parked, targets, stream=self.stream, request_id=seq.row)
                )
                self.free_host_blocks += seq.parked
                seq.parked = []
        return unfinished[:count]

    def step(self, batch: list[Sequence]) -> list[int]:
        """Run every sequence's pending tokens, and return each one's next token."""
        starts, counts = [seq.num_cached for seq in batch], [len(seq.pending) for seq in batch]
        step = self.table.commit([seq.row for seq in batch], starts, counts, stream=self.stream)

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

        tokens = np.concatenate([seq.pending for seq in batch])
        positions = np.concatenate(list(map(np.arange, starts, seq_lens)))
        logits = self.model.forward(tokens, positions, query_ends - 1, attention)
        return [int(token) for token in logits.argmax(axis=-1)]

    def release(self, seq: Sequence) -> None:
        self.free_blocks += self.table.blocks(seq.row)
        self.table.clear(seq.row)


def generate(
    model: Llama,
    prompts: list[list[int]],
    max_new_tokens: int,
    device: kv.Device,
    dtype: str,
    gpu_blocks: int | None,
) -> list[list[int]]:
    """Each prompt's new tokens, with the end token if it came."""
    lengths = [len(prompt) + max(max_new_tokens - 1, 0) for prompt in prompts]
    engine = Engine(model, device, dtype, lengths, gpu_blocks)  # The last token is never stored.
    sequences = [Sequence(row, prompt) for row, prompt in enumerate(prompts)]
    unfinished = list(sequences) if max_new_tokens else []
    while unfinished:
        batch = engine.schedule(unfinished)
        for seq, token in zip(batch, engine.step(batch), strict=True):
            seq.num_cached += len(seq.pending)
            seq.pending = [token]
            seq.generated.append(token)
            if token in model.end_tokens or len(seq.generated) == max_new_tokens:
                engine.release(seq)
                unfinished.remove(seq)
    engine.cache.check()
    if gpu_blocks:
        print(f"swaps: {engine.num_swaps}", file=sys.stderr)
    return [seq.generated for seq in sequences]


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
    add("--json", action="store_true", help='print {"prompt", "token_ids"}, a line a prompt')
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
        results = generate(model, prompts, args.max_new_tokens, device, args.dtype, args.gpu_blocks)
    except (MemoryError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    for prompt, tokens in zip(args.prompt, results, strict=True):
        if args.json:
            print(json.dumps({"prompt": prompt, "token_ids": tokens}))
        else:
            print(prompt + model.tokenizer.decode(tokens), end="\n\n")


if __name__ == "__main__":
    main()
