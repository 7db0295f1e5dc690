"""Summarise the transfer CSVs of kvcuda or TensorRT-LLM: percentiles, and the slowest requests."""

import argparse
import json
import math
import sys
from pathlib import Path

from ._folder import RecordSource, find_files
from ._plot import Plot
from ._records import Row, read_rows
from ._summary import BANDWIDTH_PERCENTILES, DELAY_PERCENTILES, PeerTotals, Summary
from ._text import print_columns, printable

MAX_SLOWEST = 10_000
MAX_PLOTTED = 48
NAME_WIDTH = 48
FIGURES = "delay_ms", "duration_ms", "bandwidth_gbps"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="a folder of rank_<r>_<direction>.csv, or one file")
    add("--slowest", type=int, default=10, metavar="N", help="requests to list; default: 10")
    add("--decimal", choices=[".", ","], metavar="MARK", help=". or , if a file leaves it unclear")
    add("--plot", type=Path, metavar="FILE", help="draw the percentiles: .png, .svg, .pdf")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    if not 0 <= args.slowest <= MAX_SLOWEST:
        raise ValueError(f"--slowest is {args.slowest}, but must be from 0 to {MAX_SLOWEST:,}")
    plot = Plot(args.plot) if args.plot else None
    files, notes = find_files(args.path)
    for note in notes:
        print(f"kvcuda report: {printable(note)}", file=sys.stderr)
    summary = Summary(args.slowest)
    for source, path in files.items():
        summary.add(source, read_rows(path, args.decimal))
    if not summary.groups:
        raise ValueError(f"{args.path} has no transfers")
    if args.json:
        print_json(summary)
    else:
        print(f"files: {len(files):,}  transfers: {summary.num_transfers:,}\n")
        print_groups(summary.groups)
        print_slowest(summary)
    if plot:
        draw(plot, summary.groups)


def print_json(summary: Summary) -> None:
    names = "peer", "statuses", "delay_ms", "bandwidth_gbps", "link_share"
    groups = [
        group.source._asdict() | {name: getattr(group, name) for name in names}
        for group in summary.groups
    ]
    slowest = [
        {"request_id": row.request_id, **source._asdict(), "peer": row.peer, "total_ms": total_ms}
        | figures_of(row)
        for total_ms, source, row in summary.slowest()
    ]
    print(json.dumps({"groups": groups, "slowest": slowest}, indent=2))


def print_groups(groups: list[PeerTotals]) -> None:
    delays = [f"delay p{percent}" for percent in DELAY_PERCENTILES]
    bandwidths = [f"Gbps p{percent}" for percent in BANDWIDTH_PERCENTILES]
    rows = [["rank", "direction", "peer", "ok", *delays, *bandwidths, "on link", "not ok"]]
    for group in groups:
        figures = *group.delay_ms.values(), *group.bandwidth_gbps.values()
        share = "-" if group.link_share is None else f"{group.link_share:.0%}"
        others = (f"{n:,} {status}" for status, n in group.statuses.items() if status != "ok")
        cells = f"{group.statuses['ok']:,}", *map(show, figures), share, ", ".join(sorted(others))
        rows.append([*label(group.source, group.peer), *cells])
    print_columns(rows, "<<<>>>>>>>><")


def print_slowest(summary: Summary) -> None:
    rows = [["rank", "direction", "peer", "total", "delay", "duration", "Gbps", "request"]]
    for total_ms, source, row in summary.slowest():
        figures = map(show, (total_ms, *figures_of(row).values()))
        request = printable(row.request_id, 2 * NAME_WIDTH) or "-"
        rows.append([*label(source, row.peer), *figures, request])
    if rows[1:]:
        print("\nSlowest requests (all times are in ms):")
        print_columns(rows, "<<<>>>><")


def draw(plot: Plot, groups: list[PeerTotals]) -> None:
    title = "Transfers by rank, direction and peer"
    if len(groups) > MAX_PLOTTED:
        title += f": the {MAX_PLOTTED} of {len(groups):,} with the longest p99 delay"
        groups = sorted(groups, key=lambda group: -(group.delay_ms["p99"] or 0))[:MAX_PLOTTED]
    panels = {
        "delay, in ms": [group.delay_ms for group in groups],
        "bandwidth, in Gbps": [group.bandwidth_gbps for group in groups],
    }
    plot.save_percentiles(["  ".join(label(g.source, g.peer)) for g in groups], panels, title)


def label(source: RecordSource, peer: str) -> list[str]:
    rank = "/".join(str(part) for part in (source.instance, source.rank) if part is not None)
    return [printable(text or "-", NAME_WIDTH) for text in (rank, source.direction, peer)]


def figures_of(row: Row) -> dict[str, float | None]:
    return {name: None if math.isnan(value := getattr(row, name)) else value for name in FIGURES}


def show(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.3f}"
