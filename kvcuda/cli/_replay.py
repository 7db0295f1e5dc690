"""Run a trace of requests through the prefix index, to see what each cache size would hit."""

import argparse
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..prefix._replay import MAX_BLOCKS, POLICIES, Replay
from ._plot import Plot
from ._trace import TraceRequest, read_trace

MAX_BLOCK_SIZE = 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TRACE --blocks N [N ...] [options]"  # --blocks would swallow TRACE.
    add = parser.add_argument
    add("trace", type=Path, metavar="TRACE", help="JSON Lines with input_length and hash_ids")
    add("--blocks", type=int, nargs="+", action="extend", required=True, metavar="N", help="sizes")
    add("--policy", choices=POLICIES, default=POLICIES[0], help="default: %(default)s")
    add("--block-size", type=int, default=512, metavar="N", help="tokens an id; default: 512")
    add("--label", metavar="FIELD", help="close each request with this field as its label")
    add("--plot", type=Path, metavar="FILE", help="draw hits against capacity: .png, .svg, .pdf")
    add("--json", action="store_true", help='print {"blocks", "policy", "token_hit_ratio"} lines')


def run(args: argparse.Namespace) -> None:
    for size in args.blocks:
        check_range("--blocks", size, MAX_BLOCKS)
    check_range("--block-size", args.block_size, MAX_BLOCK_SIZE)
    plot = Plot(args.plot) if args.plot else None
    requests = read_trace(args.trace, args.block_size, args.label)
    num_tokens = sum(request.num_tokens for request in requests)
    ratios = {
        size: cached_tokens(requests, size, args.policy, args.block_size) / num_tokens
        for size in dict.fromkeys(args.blocks)
    }
    policy = args.policy if args.label is None else f"{args.policy} with {args.label} as the label"
    if args.json:
        for size, ratio in ratios.items():
            print(json.dumps({"blocks": size, "policy": args.policy, "token_hit_ratio": ratio}))
    else:
        print(f"requests: {len(requests):,}  input tokens: {num_tokens:,}  policy: {policy}")
        print_table(ratios, args.block_size)
    if plot:
        plot.save_hits(ratios, f"{args.trace.name}, policy {policy}", args.block_size)


def check_range(flag: str, value: int, limit: int) -> None:
    if not 1 <= value <= limit:
        raise ValueError(f"{flag} is {value}, but must be from 1 to {limit:,}")


def cached_tokens(
    requests: list[TraceRequest], num_blocks: int, policy: str, block_size: int
) -> int:
    # A cache with room for every id evicts nothing, so a larger one would only take memory.
    most = max(sum(len(request.ids) for request in requests), 1)
    replay = Replay(min(num_blocks, most), policy, block_size)
    return sum(replay.request(*request) for request in progress(requests, f"{num_blocks:,} blocks"))


def progress(requests: list[TraceRequest], label: str) -> Iterable[TraceRequest]:
    """The requests, with a progress bar if tqdm is installed and stderr is a terminal."""
    try:
        from tqdm import tqdm
    except ImportError:
        return requests
    return tqdm(requests, desc=label, unit=" requests", leave=False, disable=None)


def print_table(ratios: Mapping[int, float], block_size: int) -> None:
    print(f"{'blocks':>13}  {'tokens held':>15}  token hit ratio")
    for size, ratio in ratios.items():
        print(f"{size:13,}  {size * block_size:15,}  {ratio:15.4f}")
