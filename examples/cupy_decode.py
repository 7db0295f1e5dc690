"""Generate text greedily on the GPU, with CuPy for the model and kvcuda for its K and V.

A step is one commit and one CUDA graph. Only token ids come back to the host.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable

import numpy as np

import kvcuda as kv

try:
    import cupy
    from cupy_llama import Batch, GpuArray, GpuLlama, Pages
    from generate import BLOCK_SIZE, blocks_for, encode
    from llama import Llama
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}: pip install '.[examples]' cupy-cuda13x")

MakePages = Callable[[kv.CacheSpec, int, int, int], Pages]  # Blocks, rows, and blocks a row.


class KvcudaPages:
    """kvcuda's cache and table, which CuPy views with no copy."""

    def __init__(self, spec: kv.CacheSpec, num_blocks: int, max_rows: int, max_blocks: int) -> None:
        device = kv.Device(cupy.cuda.Device().id)
        self.stream = device.borrow_stream(cupy.cuda.get_current_stream())
        self.cache = kv.PagedCache(spec, num_blocks, device=device)
        self.table = kv.BlockTable(max_rows, max_blocks, spec.block_size, device=device)
        self.keys = list(map(cupy.from_dlpack, self.cache.keys))
        self.values = list(map(cupy.from_dlpack, self.cache.values))
        # Every commit rewrites the same buffers, so views of an empty step serve them all.
        self.commit([], [], 1, max_rows)
        self.block_table = cupy.from_dlpack(self.step.block_table)
        self.seq_lens = cupy.from_dlpack(self.step.seq_lens)

    def append(self, row: int, block: int) -> None:
        self.table.append(row, [block])

    def commit(self, rows: list[int], starts: list[int], count: int, pad_rows: int) -> None:
        counts, tokens = [count] * len(rows), pad_rows * count
        self.step = self.table.commit(
            rows, starts, counts, pad_rows=pad_rows, pad_tokens=tokens, stream=self.stream
        )

    def store(self, layer: int, k: GpuArray, v: GpuArray) -> None:
        self.cache.store(layer, k, v, self.step.slot_mapping, stream=self.stream)


class Decoder:
    """One batch of prompts. Making it reads them, and gives each its first new token."""

    def __init__(
        self,
        model: GpuLlama,
        prompts: list[list[int]],
        max_new_tokens: int,
        make_pages: MakePages = KvcudaPages,
    ) -> None:
        self.model, self.prompts, self.max_new_tokens = model, prompts, max_new_tokens
        self.generated: list[list[int]] = [[] for _ in prompts]
        self.rows = list(range(len(prompts)))  # Those that have not ended, in the batch's order.
        self.stream = cupy.cuda.Stream(non_blocking=True)
        host = model.host
        spec = kv.CacheSpec(
            host.num_layers, host.num_kv_heads, host.head_dim, BLOCK_SIZE, "float32"
        )
        num_blocks = sum(blocks_for(len(prompt) + max_new_tokens) for prompt in prompts)
        self.free_blocks = list(range(num_blocks))
        with self.stream:
            self.pages = make_pages(spec, num_blocks, len(prompts), blocks_for(host.max_tokens))
            self.batch = Batch(model, len(prompts), 1)
            self.graph = self.capture()
            first = [self.prefill(row, prompt) for row, prompt in enumerate(prompts)]
        self.feed(self.accept(first))

    def capture(self) -> cupy.cuda.Graph:
        self.pages.commit([], [], 1, self.batch.rows)
        self.model.forward(self.batch, self.pages)  # All padding. It loads the kernels.
        self.stream.synchronize()
        self.stream.begin_capture()
        self.model.forward(self.batch, self.pages)
        return self.stream.end_capture()

    def prefill(self, row: int, prompt: list[int]) -> int:
        for _ in range(blocks_for(len(prompt))):
            self.pages.append(row, self.free_blocks.pop())
        batch = Batch(self.model, 1, len(prompt))
        batch.tokens.set(np.array(prompt, np.int32))
        self.pages.commit([row], [0], len(prompt), 1)
        self.model.forward(batch, self.pages)
        return int(batch.tokens.get()[0])

    def step(self) -> None:
        starts = [len(self.prompts[row]) + len(self.generated[row]) - 1 for row in self.rows]
        for row, start in zip(self.rows, starts, strict=True):
            if start % BLOCK_SIZE == 0:
                self.pages.append(row, self.free_blocks.pop())
        self.pages.commit(self.rows, starts, 1, self.batch.rows)
        self.graph.launch(self.stream)
        going = self.accept(self.batch.tokens.get(self.stream).tolist())
        if len(going) < len(starts):  # Otherwise the graph has left its next input in place.
            self.feed(going)

    def accept(self, tokens: list[int]) -> list[int]:
        """Give each row its token, and return the tokens of those that go on."""
        going = {}
        for row, token in zip(self.rows, tokens, strict=False):
            self.generated[row].append(token)
            is_full = len(self.generated[row]) == self.max_new_tokens
            if not is_full and token not in self.model.host.end_tokens:
                going[row] = token
        self.rows = list(going)
        return list(going.values())

    def feed(self, tokens: list[int]) -> None:
        self.batch.tokens[: len(tokens)].set(np.array(tokens, np.int32), self.stream)

    def finish(self) -> list[list[int]]:
        """Each prompt's new tokens, with the end token if it came."""
        while self.rows:
            self.step()
        return self.generated


def load(read: Callable[[], Llama]) -> GpuLlama:
    """Put a model on GPU 0, or end the program with the reason why not."""
    try:
        device = kv.Device(0)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"device: {device} ({device.name})", file=sys.stderr)
    try:
        return GpuLlama(read())
    except (MemoryError, OSError, ValueError) as error:
        sys.exit(f"error: cannot load the model: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="taken as it is; repeat for a batch")
    add("--max-new-tokens", type=int, default=24, metavar="N", help="default: %(default)s")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--json", action="store_true", help='print {"prompt", "token_ids"} lines')
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error(f"--max-new-tokens is {args.max_new_tokens}, but must be 1 or more")
    texts = args.prompt or ["The capital of France is", "Once upon a time"]

    model = load(lambda: Llama(args.model))
    try:
        prompts = [encode(model.host, text, args.max_new_tokens) for text in texts]
        results = Decoder(model, prompts, args.max_new_tokens).finish()
    except (MemoryError, ValueError) as error:
        sys.exit(f"error: {error}")
    for text, tokens in zip(texts, results, strict=True):
        if args.json:
            print(json.dumps({"prompt": text, "token_ids": tokens}))
        else:
            print(text + model.host.tokenizer.decode(tokens), end="\n\n")


if __name__ == "__main__":
    main()
