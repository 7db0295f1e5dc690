"""A serving engine on `kv.Batch`: continuous batching, chunked prefill, preemption and drafts.

It knows nothing of the model or its array library, which a `Runner` hides. Its choices depend only
on the requests and on the batch's answers, so tensor-parallel ranks can each run a copy of it.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

import kvcuda as kv

BLOCK_SIZE = 16
RETRY_SECONDS = 0.001  # Between polls, while sends hold the blocks that a lone request needs.


class Runner(Protocol):
    """The model's side of a step."""

    def padding(self, num_tokens: int) -> dict[str, int]:
        """`commit`'s `pad_rows` and `pad_tokens`, if a CUDA graph needs fixed sizes."""

    def run(self, step: kv.Step, tokens: list[int], wanted: list[int]) -> list[int]:
        """Store the KV of `tokens`. Return the token that follows each index in `wanted`."""


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_new_tokens: int
    id: int = 0  # The same in every process that works on it.
    tokens: list[int] = field(init=False)  # The prompt, and then what is generated.
    cached_tokens: int = 0  # The prompt's tokens that were a hit.
    num_computed: int = 0  # Tokens whose KV is final, and so the next step's start.
    is_ready: bool = False  # `poll` has returned its sequence.
    has_run: bool = False

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt)

    @property
    def generated(self) -> list[int]:
        return self.tokens[len(self.prompt) :]

    @property
    def num_left(self) -> int:
        return len(self.prompt) + self.max_new_tokens - len(self.tokens)


@dataclass
class Work:
    """One request's part of a step."""

    seq: kv.Sequence
    start: int
    tokens: list[int]  # Known tokens, and then the drafts.
    drafts: list[int]
    num_samples: int  # One after the last known token and one after each draft; 0 in mid-prompt.


def propose(tokens: list[int], count: int) -> list[int]:
    """Draft up to `count` tokens: those that followed the last n-gram when it was last seen."""
    for size in (3, 2, 1) if count > 0 else ():
        ngram = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == ngram:
                return tokens[end : end + count]
    return []


class Engine:
    """Runs up to `chunk` tokens a step, with up to `draft` drafts for each request.

    A model with a recurrent state needs `draft=0`, since nothing here rolls a state back.
    """

    def __init__(
        self,
        batch: kv.Batch,
        runner: Runner,
        *,
        chunk: int,
        draft: int = 0,
        end_tokens: Collection[int] = (),
    ) -> None:
        self.batch, self.runner = batch, runner
        self.chunk, self.draft, self.end_tokens = chunk, draft, end_tokens
        self.waiting: deque[Request] = deque()
        self.running: dict[kv.Sequence, Request] = {}  # Oldest first.
        self.is_full = False  # From a preemption until a request ends. Nothing is admitted then.
        self.num_preempted = self.num_drafted = self.num_accepted = 0

    def generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[Request]:
        """Run prompts to their ends. A server would add to `waiting` between steps instead."""
        requests = [Request(prompt, max_new_tokens, i) for i, prompt in enumerate(prompts)]
        self.waiting.extend(request for request in requests if request.num_left)
        while self.waiting or self.running:
            self.step()
        return requests

    def step(self) -> None:
        self.admit()
        budget = self.chunk
        while True:
            plan = self.plan(budget)
            seqs, starts = [work.seq for work in plan], [work.start for work in plan]
            counts = [len(work.tokens) for work in plan]
            if self.batch.fit(seqs, starts, counts) == len(plan):
                break
            if len(self.running) > 1:
                self.preempt()
            elif budget > 1:
                budget //= 2  # A window's blocks are given up between chunks, so less may fit.
            else:
                break  # `commit` raises CacheFullError, which tells whether waiting can help.
        if not plan:
            return
        try:
            step = self.batch.commit(seqs, starts, counts, **self.runner.padding(sum(counts)))
        except kv.CacheFullError as error:
            if not error.can_retry:
                raise
            time.sleep(RETRY_SECONDS)  # The next step's `poll` frees the blocks of ended sends.
            return
        tokens: list[int] = []
        wanted: list[int] = []
        for work in plan:
            tokens += work.tokens
            wanted += range(len(tokens) - work.num_samples, len(tokens))
        self.advance(plan, self.runner.run(step, tokens, wanted))

    def admit(self) -> None:
        """Open requests until the step is full. Hits on the host or the disk load meanwhile."""
        running = self.running
        pending = sum(len(each.tokens) - each.num_computed for each in running.values())
        while self.waiting and pending < self.chunk and len(running) < self.batch.max_rows:
            if self.is_full or self.would_hit_later(self.waiting[0]):
                break
            request = self.waiting.popleft()
            seq = self.batch.open(request.tokens)
            running[seq], request.num_computed, request.is_ready = request, seq.num_cached, False
            pending += len(request.tokens) - request.num_computed
        for seq in self.batch.poll(wait=not any(each.is_ready for each in running.values())):
            self.begin(seq, running[seq])

    def begin(self, seq: kv.Sequence, request: Request) -> None:
        """Let a request run from its hit, now that `poll` has returned its sequence."""
        request.num_computed, request.is_ready = seq.num_cached, True
        if not request.has_run:
            request.cached_tokens = seq.num_cached

    def would_hit_later(self, request: Request) -> bool:
        """Whether a running prompt is about to compute a block that `request` needs too."""
        for other in self.running.values():
            end = (other.num_computed // BLOCK_SIZE + 1) * BLOCK_SIZE
            if end <= len(other.prompt) and request.tokens[:end] == other.prompt[:end]:
                return True
        return False

    def plan(self, budget: int) -> list[Work]:
        """Share `budget` tokens out among the ready requests, oldest first."""
        plan = []
        for seq, request in self.running.items():
            if not request.is_ready or not budget:
                continue
            start, known = request.num_computed, request.tokens
            # A recurrent state can be saved only where a chunk ends, and `stops` says where.
            end = min(len(known), start + budget, *(stop for stop in seq.stops if stop > start))
            budget -= end - start
            if end < len(known):
                plan.append(Work(seq, start, known[start:end], [], 0))
                continue
            drafts = propose(known, min(self.draft, budget, request.num_left - 1))
            budget -= len(drafts)
            plan.append(Work(seq, start, known[start:] + drafts, drafts, 1 + len(drafts)))
        return plan

    def preempt(self) -> None:
        """Put the youngest request back in the queue. It resumes from its published blocks."""
        request = self.release(next(reversed(self.running)))
        self.waiting.appendleft(request)
        self.is_full = True
        self.num_preempted += request.has_run

    def advance(self, plan: list[Work], sampled: list[int]) -> None:
        """Give each request its new tokens, and release those that have ended."""
        new, first = [], 0
        for work in plan:
            new.append(self.verify(work.drafts, sampled[first : first + work.num_samples]))
            first += work.num_samples
        flat = [token for tokens in new for token in tokens]
        self.batch.extend([work.seq for work in plan], flat, counts=list(map(len, new)))
        for work, tokens in zip(plan, new, strict=True):
            request = self.running[work.seq]
            request.tokens += tokens
            request.has_run = True
            # The next start leaves the rejected drafts out, so their KV is written over.
            request.num_computed += len(work.tokens) - work.num_samples + len(tokens)
            if tokens and (tokens[-1] in self.end_tokens or not request.num_left):
                self.finish(work.seq, request)
            elif work.start < len(request.prompt):
                # The next commit would publish these blocks, but too late for the next `admit`.
                work.seq.publish(request.num_computed)

    def verify(self, drafts: list[int], sampled: list[int]) -> list[int]:
        """The sampled tokens that count: the first, and the one after each right draft."""
        right = 0
        while right < len(drafts) and drafts[right] == sampled[right]:
            if sampled[right] in self.end_tokens:
                break
            right += 1
        self.num_drafted += len(drafts)
        self.num_accepted += right
        return sampled[: right + 1]

    def finish(self, seq: kv.Sequence, request: Request) -> None:
        """The request has its last token, and leaves room for others."""
        self.release(seq)
        self.is_full = False

    def release(self, seq: kv.Sequence) -> Request:
        request = self.running.pop(seq)
        if request.is_ready:
            seq.publish(request.num_computed)
        seq.close()
        return request
