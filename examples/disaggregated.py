"""Generate text greedily, with prefill in one process and decode in others, joined by NIXL.

Both sides run the engine of `engine.py`. Prefill sends the KV of all but a prompt's last token.
Each decode rank receives some of the heads, into a pool of another layout and block size, and goes
on from there as it would from a hit.
"""

from __future__ import annotations

import argparse
import json
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Literal, cast

from engine import Engine, Request
from generate import DTYPES, MAX_ROWS, encode, load_model, load_or_exit, make_specs
from model import Model
from numpy_runner import NumpyRunner
from ranks import Ranks, run_ranks

import kvcuda as kv

MAX_RANKS, MAX_DEFAULT_RANKS = 16, 4  # Each rank has its own copy of the weights.
CHUNK = 512
STAGING_BYTES = 64 << 20  # Less than the default, since all the ranks share one GPU.


@dataclass
class Job:
    """What every process is told."""

    args: argparse.Namespace
    prompts: list[list[int]]
    secret: str


@dataclass
class Worker:
    """One process's model, batch and endpoint."""

    runner: NumpyRunner
    batch: kv.Batch
    endpoint: kv.Endpoint


class Prefill(Engine):
    def __init__(self, worker: Worker, peers: list[str]) -> None:
        super().__init__(worker.batch, worker.runner, chunk=CHUNK)
        self.endpoint, self.peers = worker.endpoint, peers

    def finish(self, seq: kv.Sequence, request: Request) -> None:
        """The session holds the blocks, so the sequence can be closed at once."""
        count = len(request.prompt) - 1
        self.endpoint.send(seq, self.peers, request_id=request.id, num_tokens=count, timeout=None)
        super().finish(seq, request)


class Decode(Engine):
    def __init__(self, worker: Worker) -> None:
        runner = worker.runner
        super().__init__(worker.batch, runner, chunk=CHUNK, end_tokens=runner.model.end_tokens)
        self.endpoint, self.ranks = worker.endpoint, runner.ranks
        self.sessions: dict[kv.Sequence, kv.TransferSession] = {}

    def begin(self, seq: kv.Sequence, request: Request) -> None:
        """`poll` returns a sequence with its own hit, and again once its session has ended."""
        if seq in self.sessions:
            self.report(self.sessions.pop(seq))
        elif not request.has_run:  # One that was preempted has had its session.
            self.sessions[seq] = self.endpoint.recv(
                seq,
                "prefill",
                request_id=request.id,
                num_tokens=len(request.prompt) - 1,  # Running the last one gives the first logits.
                timeout=None,  # A long prompt takes NumPy minutes. A peer's death still ends it.
            )
            return
        super().begin(seq, request)

    def report(self, session: kv.TransferSession) -> None:
        """A failed session is only a shorter hit, so the engine computes the rest here."""
        name, staging = self.endpoint.name, self.endpoint.staging
        try:
            session.wait()
            outcome = f"received {session.records[0].nbytes:,} bytes by {staging} staging"
        except kv.TransferError as error:
            outcome = f"computes what is missing: {error}"
        lines = self.ranks.all_gather(f"{name} {outcome}")
        if self.ranks.rank == 0:
            print(*lines, sep="\n", file=sys.stderr)


@contextmanager
def open_worker(
    job: Job, model: Model, name: str, ranks: Ranks, block_size: int, layout: Literal["NHD", "HND"]
) -> Iterator[Worker]:
    """The worker's pool has room for all the requests at once."""
    args, device = job.args, kv.Device(job.args.device)
    shard = kv.Shard(model.num_kv_heads, tp_rank=ranks.rank, tp_size=ranks.size)
    specs = make_specs(model, len(shard.heads), block_size, args.dtype)
    needs = [-(-(len(prompt) + args.max_new_tokens) // block_size) for prompt in job.prompts]
    # One block more, since a pool with a window reserves one to pad its tables.
    nbytes = (sum(needs) + 1) * len(specs) * max(spec.block_bytes for spec in specs)
    pool, stream = kv.CachePool(specs, nbytes, device=device, layout=layout), device.stream()
    with (
        kv.PrefixCache(pool, model=args.model, shard=(ranks.rank, ranks.size)) as prefix,
        kv.Endpoint(
            pool,
            name,
            model="example",
            shard=shard,
            transport="nixl",
            secret=job.secret,
            staging_bytes=STAGING_BYTES,
        ) as endpoint,
    ):
        batch = kv.Batch(
            prefix, MAX_ROWS, max(needs), max_tokens=CHUNK, stream=stream, agree=ranks.agree
        )
        caches = cast(list[kv.PagedCache], pool.caches)
        yield Worker(NumpyRunner(model, caches, stream, ranks), batch, endpoint)


def run_prefill(job: Job, pair: Ranks) -> None:
    """`pair` joins this process with decode's rank 0."""
    with open_worker(job, load_model(job.args.model), "prefill", Ranks(), 16, "NHD") as worker:
        addresses: list[str] = pair.all_gather([])[0]
        peers = [worker.endpoint.connect(address) for address in addresses]
        pair.all_gather(None)
        Prefill(worker, peers).generate(job.prompts, min(job.args.max_new_tokens, 1))
        pair.all_gather(None)  # Closing the endpoint sooner would cancel its sends.


def run_decode(
    job: Job, model: Model | None, ranks: Ranks, pair: Ranks | None = None
) -> list[Request]:
    """Rank 0 is given the model and `pair`. The others load their own."""
    model, pair = model or load_model(job.args.model), pair or Ranks()
    with open_worker(job, model, f"decode-{ranks.rank}", ranks, 32, "HND") as worker:
        pair.all_gather(ranks.all_gather(worker.endpoint.address))
        # Every rank waits until prefill has connected. Only then would its death end a session.
        ranks.all_gather(pair.all_gather(None))
        requests = Decode(worker).generate(job.prompts, job.args.max_new_tokens)
        pair.all_gather(None)
    return requests


def generate(job: Job, model: Model, num_ranks: int) -> list[Request]:
    """This process is decode's rank 0. It starts the other ranks, and prefill."""
    kv.Shard(model.num_kv_heads, tp_size=num_ranks)  # Refuses ranks that cannot share the heads.

    def lead(ranks: Ranks) -> list[Request]:
        return run_ranks(2, partial(run_decode, job, model, ranks), partial(run_prefill, job))

    return run_ranks(num_ranks, lead, partial(run_decode, job, None))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prompt", action="append", metavar="TEXT", help="taken as it is; repeat for several")
    add("--max-new-tokens", type=int, default=24, metavar="N", help="default: %(default)s")
    add("--dtype", choices=DTYPES, default="float32", help="the caches'; default: %(default)s")
    add("--device", default="auto", help="auto (the default), cpu, or a GPU's number")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--decode-ranks", type=int, metavar="N", help="default: up to 4, by the KV heads")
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
    model = load_or_exit(args)
    most = max(n for n in range(1, MAX_DEFAULT_RANKS + 1) if model.num_kv_heads % n == 0)
    try:
        prompts = [encode(model, prompt, args.max_new_tokens) for prompt in args.prompt]
        job = Job(args, prompts, secrets.token_hex())
        requests = generate(job, model, args.decode_ranks or most)
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    for prompt, request in zip(args.prompt, requests, strict=True):
        if args.json:
            print(json.dumps({"prompt": prompt, "token_ids": request.generated}))
        else:
            print(prompt + model.tokenizer.decode(request.generated), end="\n\n")


if __name__ == "__main__":
    main()
