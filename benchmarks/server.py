"""A server's loop on a Batch: continuous batching, chunked prefill, and decode in a CUDA graph.

It overlaps its scheduling: a step is queued before the tokens of the step before it are known.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

import kvcuda as kv

from . import llama
from .attention import Attention
from .decoding import BLOCK_SIZE, MODEL, Tokens, take_free_blocks


@triton.jit  # type: ignore[untyped-decorator]
def resolve_ids(inputs: tl.tensor, sampled: tl.tensor, ids: tl.tensor) -> None:
    """An input of `~row` stands for the token that the last step sampled for that row.

    `inputs` is pinned memory, read in place: a copy would queue behind a load's slices.
    """
    i = tl.program_id(0)
    given = tl.load(inputs + i)
    tl.store(ids + i, tl.where(given < 0, tl.load(sampled + tl.maximum(-1 - given, 0)), given))


@dataclass(eq=False)
class Request:
    """With a `max_new` of 0 it is only opened, and its caller closes it."""

    prompt: Tokens
    max_new: int
    seq: kv.Sequence
    opened_at: float
    ready_at: float = 0.0
    first_token_at: float = 0.0
    position: int = 0  # Its next start.
    row: int = 0  # In the last step that had it.
    output: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        """The last sampled token gets no KV."""
        return len(self.prompt) + self.max_new - 1


class Queued(NamedTuple):
    """A step whose tokens have not been read."""

    sampling: list[tuple[int, Request]]  # The rows that give a token.
    tokens: Any
    done: kv.Event


class Server:
    """Its graph decodes `rows` sequences. Its caller admits only what fits: none is preempted."""

    def __init__(
        self,
        model: llama.Llama,
        attention: type[Attention],
        rows: int,
        num_blocks: int,
        host_blocks: int,
    ) -> None:
        self.model, self.rows, self.stream = model, rows, model.stream
        spec = kv.CacheSpec(llama.LAYERS, llama.KV_HEADS, llama.HEAD_DIM, BLOCK_SIZE, "bfloat16")
        self.cache = kv.PagedCache(spec, num_blocks, device=self.stream.device)
        self.attention = attention(self.cache, llama.HEADS)
        host_bytes = host_blocks * spec.block_bytes
        self.prefix = kv.PrefixCache(self.cache, model=MODEL, host_bytes=host_bytes)
        self.batch = kv.Batch(
            self.prefix, max_rows=rows + 1, max_blocks=num_blocks, stream=self.stream
        )
        self.sampled = torch.zeros(rows, dtype=torch.int64, device=model.device)
        # Two steps are queued at most, so two pairs of inputs and outputs take turns.
        pin = model.device == "cuda"
        self.buffers = [
            [torch.zeros(n, dtype=torch.int64, pin_memory=pin) for n in (llama.MAX_TOKENS, rows)]
            for _ in range(2)
        ]
        self.graph: kv.Graph | None = None
        self.queued: Queued | None = None
        self.loading: list[Request] = []
        self.running: list[Request] = []
        self.host_seconds: defaultdict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(self, call: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.host_seconds[call].append(time.perf_counter() - start)

    def open(self, prompt: Tokens, max_new: int, salt: object = None) -> Request:
        start = time.perf_counter()
        with self.timed("open"):
            self.loading.append(Request(prompt, max_new, self.batch.open(prompt, salt), start))
        return self.loading[-1]

    def step(self) -> None:
        """Queue a step while the GPU runs the last one, and then wait for that one's tokens."""
        with self.timed("poll"):
            ready = self.batch.poll(wait=not self.running)
        for seq in ready:
            request = next(each for each in self.loading if each.seq is seq)
            request.ready_at, request.position = time.perf_counter(), seq.num_cached
            self.loading.remove(request)
            self.running += [request] if request.max_new else []
        with self.timed("schedule"):
            chunks = self.schedule()
        queued = self.launch(chunks) if chunks else None
        self.collect()
        self.queued = queued

    def run(self) -> None:
        while self.loading or self.running:
            self.step()

    def schedule(self) -> dict[Request, int]:
        """The tokens that each request gets: one if it decodes, and for prompts what is left."""
        unfinished = [each for each in self.running if each.position < each.end]
        chunks = {each: 1 for each in unfinished if each.position >= len(each.prompt)}
        budget = llama.MAX_TOKENS - len(chunks)
        for each in unfinished:
            if budget and each not in chunks:
                chunks[each] = min(len(each.prompt) - each.position, budget)
                budget -= chunks[each]
        return chunks

    def launch(self, chunks: dict[Request, int]) -> Queued:
        model, counts, num_rows = self.model, list(chunks.values()), len(chunks)
        decodes = sum(counts) == num_rows
        seqs, starts = [each.seq for each in chunks], [each.position for each in chunks]
        padded = self.rows if decodes else None
        with self.timed("commit"):
            step = self.batch.commit(seqs, starts, counts, pad_rows=padded, pad_tokens=padded)
        with self.timed("plan"):
            self.attention.plan(step, None if decodes else counts)
        self.buffers.reverse()
        inputs, outputs = self.buffers[0]
        with self.timed("inputs"):
            resolve_ids[(self.write_inputs(chunks, inputs.numpy()),)](
                inputs, self.sampled, model.ids
            )
        with self.timed("forward"):
            if decodes:
                self.graph = self.graph or self.capture(step)
                self.graph.replay(stream=self.stream)
            else:
                positions, last = map(torch.from_dlpack, (step.positions, step.query_starts[1:]))
                model.forward(self.cache, self.attention, step.slot_mapping, positions, last - 1)
        with self.timed("sample"):
            torch.argmax(model.logits[:num_rows], dim=1, out=self.sampled[:num_rows])
            outputs.copy_(self.sampled, non_blocking=True)
            done = self.stream.record()
        sampling = [(each.row, each) for each in chunks if each.position >= len(each.prompt)]
        return Queued(sampling, outputs, done)

    def write_inputs(self, chunks: dict[Request, int], inputs: Any) -> int:
        """Move each request past its chunk, and return the number of tokens."""
        at = 0
        for row, (each, count) in enumerate(chunks.items()):
            if each.position < len(each.prompt):
                inputs[at : at + count] = each.prompt[each.position : each.position + count]
            else:
                inputs[at] = ~each.row
            each.position, each.row, at = each.position + count, row, at + count
        return at

    def capture(self, step: kv.Step) -> kv.Graph:
        arrays = self.cache, self.attention, step.slot_mapping, torch.from_dlpack(step.positions)
        self.model.forward(*arrays)  # Kernels compile and load here, which a capture forbids.
        with self.stream.device.capture(self.stream) as graph:
            self.model.forward(*arrays)
        return graph

    def collect(self) -> None:
        """Wait for the queued step, give its tokens to their requests, and end those now done."""
        queued, self.queued = self.queued, None
        if queued is None:
            return
        with self.timed("wait"):
            queued.done.synchronize()
        now, tokens = time.perf_counter(), queued.tokens.tolist()
        seqs = [each.seq for _, each in queued.sampling]
        with self.timed("extend"):
            self.batch.extend(seqs, [tokens[row] for row, _ in queued.sampling])
        for row, each in queued.sampling:
            each.output.append(tokens[row])
            each.first_token_at = each.first_token_at or now
            if len(each.output) == each.max_new:
                with self.timed("close"):
                    each.seq.publish(each.end)
                    each.seq.close()
                self.running.remove(each)

    def evict(self) -> None:
        """Leave cached blocks only on the host, and zero what they were on the GPU."""
        self.collect()
        self.prefix.flush()
        blocks = take_free_blocks(self.prefix, self.batch, self.cache.num_blocks)
        index = torch.tensor(blocks, device=self.model.device)
        for plane in self.attention.keys + self.attention.values:
            plane.index_fill_(0, index, 0)
        self.stream.device.synchronize()

    def read_hit(self, request: Request) -> list[Any]:
        """Close a request that was only opened, and return the K and V of its hit by layer."""
        self.collect()
        seq = request.seq
        step = self.batch.commit([seq], [seq.num_cached], [1])
        blocks = torch.from_dlpack(step.block_table)[0, : seq.num_cached // BLOCK_SIZE].long()
        planes = [plane[blocks] for plane in self.attention.keys + self.attention.values]
        seq.close()
        return planes
