"""A whole server: what managing the cache adds to a step, and what a hit on the host saves."""

import argparse
import gc
import json
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch

from . import llama
from .attention import Attention, FlashInfer, VllmTriton
from .decoding import BLOCK_SIZE, Tokens
from .parts import Measured, Part, Unavailable, require
from .server import Request, Server
from .timing import require_equal, shared_stream

ATTENTION: dict[str, type[Attention]] = {"flashinfer": FlashInfer, "vllm": VllmTriton}

ROWS, LENGTH = 64, 1024
TURNS, STEPS = 6, 32  # Of decode steps, and of bare replays between them.
HIT_TOKENS, LOAD_TOKENS = 16 << 10, 32 << 10
HIT_TURNS, USUAL_STEPS = 5, 16
MAX_NEW = 512  # More than a decoding sequence gets to.

# The first 3,000 requests would take half an hour to compute. One conversation in 16 is kept, with
# an eighth of its lengths, which leaves about the same share of tokens that could be hits.
TRACE_REQUESTS, KEPT_ONE_IN, SHRINK, TRACE_BLOCK = 3000, 16, 8, 512
CLIENTS, GPU_BLOCKS, HOST_BLOCKS = 16, 2048, 12_288

Trace = list[tuple[Tokens, int]]  # Prompts, and the number of tokens to generate.


@cache
def shared_model() -> llama.Llama:
    return llama.Llama(shared_stream())


@contextmanager
def serving(args: argparse.Namespace, rows: int, blocks: int, host_blocks: int) -> Iterator[Server]:
    server = Server(shared_model(), ATTENTION[args.attention], rows, blocks, host_blocks)
    gc.freeze()  # As servers do, or a collection would scan all of torch's objects within a step.
    try:
        yield server
        server.cache.check()
    finally:
        gc.unfreeze()
        server.prefix.close()


def random_prompt(length: int, seed: int) -> Tokens:
    return np.random.default_rng(seed).integers(llama.VOCABULARY, size=length, dtype=np.int32)


def rounded_ms(seconds: list[float]) -> list[float]:
    return [round(each * 1e3, 3) for each in seconds]


def host_microseconds(server: Server) -> dict[str, dict[str, float]]:
    """The host time of each call of a step, since this was last asked."""
    calls = {
        call: {"mean": round(mean(times) * 1e6, 1), "max": round(max(times) * 1e6, 1)}
        for call, times in server.host_seconds.items()
    }
    server.host_seconds.clear()
    return calls


def complete(server: Server, prompt: Tokens, max_new: int, salt: object = None) -> Request:
    request = server.open(prompt, max_new, salt)
    server.run()
    return request


def start_decoding(server: Server, length: int) -> list[Request]:
    """A full batch, in which a sixteenth of the rows finish a block at each step."""
    prompts = [random_prompt(length + row % BLOCK_SIZE, seed=row) for row in range(ROWS)]
    for prompt in prompts:  # Cached first, so that all begin to decode at the same step.
        server.open(prompt, 1)
    server.run()
    requests = [server.open(prompt, MAX_NEW) for prompt in prompts]
    for _ in range(4):
        server.step()
    server.prefix.flush()
    server.host_seconds.clear()
    return requests


def decoding_blocks() -> int:
    return ROWS * ((LENGTH + MAX_NEW) // BLOCK_SIZE + 1)


def time_step(server: Server) -> float:
    """Seconds from reading one step's tokens to reading the next one's."""
    start = time.perf_counter()
    server.step()
    return time.perf_counter() - start


def time_replays(server: Server, requests: list[Request]) -> float:
    """Seconds for the last step's graph with nothing between replays. Its tokens must be equal."""
    server.collect()
    server.prefix.flush()
    assert server.graph
    stream, logits = server.stream, server.model.logits[:ROWS]
    logits.zero_()
    server.graph.replay(stream=stream)  # The GPU is busy by the time the clock starts.
    start = stream.record(timing=True)
    for _ in range(STEPS):
        server.graph.replay(stream=stream)
    seconds = stream.record(timing=True).elapsed_ms(start) / 1e3 / STEPS
    require(logits.isfinite().all(), "the model's logits are not finite")
    tokens = logits.argmax(dim=1).tolist()
    require(tokens == [each.output[-1] for each in requests], "a bare replay gives other tokens")
    return seconds


def step_overhead(args: argparse.Namespace) -> Measured:
    """Replays come before and after each turn of steps, so both have the same mean length."""
    with serving(args, ROWS, decoding_blocks(), decoding_blocks()) as server:
        requests = start_decoding(server, LENGTH - TURNS * STEPS // 2 - BLOCK_SIZE)
        steps, replays = [], [time_replays(server, requests)]
        for _ in range(TURNS):
            for _ in range(2):  # These refill the queue.
                server.step()
            steps += [time_step(server) for _ in range(STEPS)]
            replays.append(time_replays(server, requests))
        calls = host_microseconds(server)
        for each in requests:
            each.seq.publish(each.position)
            each.seq.close()
        server.evict()
        for each in requests:
            found = server.prefix.lookup(np.append(each.prompt, each.output))
            whole = each.position // BLOCK_SIZE * BLOCK_SIZE
            require(found == whole, f"the host has {found} tokens of a sequence, not {whole}")
    raw = {
        "attention": args.attention,
        "step_ms": rounded_ms(steps),
        "replay_ms": rounded_ms(replays),
        "host_us": calls,
    }
    return {"step_overhead": mean(steps) / mean(replays)}, raw


def cache_prompt(server: Server, prompt: Tokens) -> list[Any]:
    """Compute a prompt, and return the K and V that a hit of it must have."""
    complete(server, prompt, 1)
    return server.read_hit(complete(server, prompt, 0))


def require_from_host(server: Server, prompt: Tokens, count: int) -> None:
    found, meant = server.prefix.stats.host_tokens, count * (len(prompt) - BLOCK_SIZE)
    require(found == meant, f"{found} tokens came from the host, not {meant}")


def require_same_kv(found: list[Any], expected: list[Any]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        require_equal(ours.view(torch.int16), theirs.view(torch.int16), "a hit on the host")


def hit_against_prefill(args: argparse.Namespace) -> Measured:
    """The server that computes has no host tier, so that writing through does not slow it."""
    prompt, blocks = random_prompt(HIT_TOKENS, seed=0), HIT_TOKENS // BLOCK_SIZE + 8
    with serving(args, 1, blocks, 0) as plain, serving(args, 1, blocks, blocks) as server:
        expected = cache_prompt(server, prompt)
        token = complete(server, prompt, 1).output  # That of a hit on the GPU.
        computed, hits = [], []
        for turn in range(HIT_TURNS):
            computed.append(complete(plain, prompt, 1, salt=turn))
            server.evict()
            server.host_seconds.clear()
            hits.append(complete(server, prompt, 1))
            require(hits[-1].output == token, "hits on the host and the GPU give different tokens")
        calls = host_microseconds(server)
        require_from_host(server, prompt, HIT_TURNS)
        require_same_kv(server.read_hit(complete(server, prompt, 0)), expected)
        require(not plain.prefix.stats.device_tokens, "a prompt that was to be computed hit")
    first_token = {
        name: rounded_ms([each.first_token_at - each.opened_at for each in requests])
        for name, requests in (("computed", computed), ("hit", hits))
    }
    raw = {
        "attention": args.attention,
        "first_token_ms": first_token,
        "hit_ready_ms": rounded_ms([each.ready_at - each.opened_at for each in hits]),
        "last_hit_host_us": calls,
    }
    return {"hit_vs_prefill": median(first_token["computed"]) / median(first_token["hit"])}, raw


def step_while_loading(args: argparse.Namespace) -> Measured:
    """A step counts from `open`, which the first includes, until `poll` returns the sequence."""
    prompt = random_prompt(LOAD_TOKENS, seed=ROWS)
    blocks = decoding_blocks() + LOAD_TOKENS // BLOCK_SIZE
    turns: list[dict[str, Any]] = []
    with serving(args, ROWS, blocks, blocks) as server:
        expected = cache_prompt(server, prompt)
        start_decoding(server, LENGTH - HIT_TURNS * USUAL_STEPS)
        for _ in range(1 + HIT_TURNS):  # The first warms up.
            server.evict()
            for _ in range(2):  # These refill the queue.
                server.step()
            usual = [time_step(server) for _ in range(USUAL_STEPS)]
            server.host_seconds.clear()
            request = server.open(prompt, 0)
            ends = [request.opened_at]
            while not request.ready_at:
                server.step()
                ends.append(time.perf_counter())
            require(len(server.running) == ROWS, "the decoding sequences ended during a load")
            *loading, ready = np.diff(ends).tolist()
            turns.append(
                {
                    "usual_ms": round(mean(usual) * 1e3, 3),
                    "loading_ms": rounded_ms(loading or [ready]),
                    "ready_ms": round((request.ready_at - request.opened_at) * 1e3, 3),
                    "polls_ms": rounded_ms(server.host_seconds["poll"]),
                    "host_us": host_microseconds(server),
                    "following_ms": rounded_ms([ready, time_step(server)]),
                }
            )
            require_same_kv(server.read_hit(request), expected)
        require_from_host(server, prompt, len(turns))
    slowdown = median(mean(turn["loading_ms"]) / turn["usual_ms"] for turn in turns[1:])
    return {"step_while_loading": slowdown}, {"attention": args.attention, "turns": turns[1:]}


def read_trace(path: Path) -> Trace:
    """A conversation is told by its first two blocks, since all begin with one system prompt."""
    conversations: dict[tuple[int, ...], int] = {}
    trace = []
    with path.open() as file:
        for line in map(json.loads, islice(file, TRACE_REQUESTS)):
            ids = line["hash_ids"]
            if conversations.setdefault(tuple(ids[:2]), len(conversations)) % KEPT_ONE_IN == 0:
                prompt = np.concatenate([random_prompt(TRACE_BLOCK // SHRINK, i) for i in ids])
                length = math.ceil(line["input_length"] / SHRINK)
                trace.append((prompt[:length], max(math.ceil(line["output_length"] / SHRINK), 1)))
    return trace


def replay(server: Server, trace: Trace, reuse: bool) -> list[Request]:
    """Keep CLIENTS requests open, in the trace's order, as far as they fit at their longest."""
    waiting, requests = deque(trace), list[Request]()
    while waiting:
        active = server.loading + server.running
        ends = [each.end for each in active] + [len(waiting[0][0]) + waiting[0][1]]
        fits = sum(end // BLOCK_SIZE + 1 for end in ends) <= GPU_BLOCKS
        if not active or (fits and len(active) < CLIENTS):
            requests.append(server.open(*waiting.popleft(), None if reuse else len(requests)))
        else:
            server.step()
    server.run()
    return requests


def serve_trace(args: argparse.Namespace) -> Measured:
    if args.trace is None:
        raise Unavailable("it needs --trace")
    trace = read_trace(args.trace)
    prompt_tokens, new_tokens = sum(len(each[0]) for each in trace), sum(each[1] for each in trace)
    runs: dict[str, dict[str, Any]] = {}
    first_tokens = {}
    for name, host_blocks in ("no_reuse", 0), ("gpu", 0), ("host", HOST_BLOCKS):
        with serving(args, CLIENTS, GPU_BLOCKS, host_blocks) as server:
            # Warms up with every number of rows, and with prompts that no later one shares.
            for i in range(CLIENTS):
                server.open(random_prompt(64, seed=i), 2 + i, salt="warm-up")
                server.step()
            server.run()
            server.host_seconds.clear()
            start = time.perf_counter()
            requests = replay(server, trace, reuse=name != "no_reuse")
            seconds, stats = time.perf_counter() - start, server.prefix.stats
            waits = [each.first_token_at - each.opened_at for each in requests]
            runs[name] = {
                "seconds": round(seconds, 2),
                "output_tokens_a_second": round(new_tokens / seconds, 1),
                "mean_first_token_ms": round(mean(waits) * 1e3, 1),
                "median_first_token_ms": round(median(waits) * 1e3, 1),
                "gpu_hit_ratio": round(stats.device_tokens / prompt_tokens, 4),
                "host_hit_ratio": round(stats.host_tokens / prompt_tokens, 4),
            }
            first_tokens[name] = np.array([each.output[0] for each in requests])
            same = first_tokens[name] == first_tokens["no_reuse"]
            runs[name]["same_first_token"] = round(float(same.mean()), 3)
            print(f"serve.trace, {name}: {runs[name]}", flush=True)
            runs[name]["host_us"] = host_microseconds(server)
        require(bool(stats.device_tokens) == (name != "no_reuse"), f"{name} had {stats}")
        require(bool(stats.host_tokens) == (name == "host"), f"{name} had {stats}")
        # Other batches round differently, which flips some of a random model's near ties.
        require(same.mean() > 0.5, f"with {name}, most first tokens differ from no_reuse's")
    sizes = {"requests": len(trace), "prompt_tokens": prompt_tokens, "output_tokens": new_tokens}
    return {}, {"attention": args.attention, **sizes, **runs}


PARTS = {
    "step": Part(step_overhead, needs_gpu=True),
    "hit": Part(hit_against_prefill, needs_gpu=True),
    "load": Part(step_while_loading, needs_gpu=True),
    "trace": Part(serve_trace, needs_gpu=True),
}
