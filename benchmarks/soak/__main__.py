"""Use kvcuda at random from many threads. Exit 1 on a wrong byte, an error, a hang or a leak."""

import argparse
import json
import secrets
import sys
import tempfile
from pathlib import Path
from typing import Any

import kvcuda as kv

from .gauges import use_one_malloc_arena
from .run import ROUNDS, SCENES, Soak


def describe(report: dict[str, Any]) -> str:
    lines = [f"{report['seconds']} s on {report['device']}", ""]
    for name, counts in report["counts"].items():
        lines.append(f"{name}: " + ", ".join(f"{n:,} {what}" for what, n in counts.items()))
    if report["gauges"]:
        lines += ["", f"{'':34}{'warm':>10}{'end':>10}{'may grow':>10}"]
    for name, gauge in report["gauges"].items():
        lines.append(f"{name:34}{gauge['warm']:10,}{gauge['end']:10,}{gauge['bound']:10,}")
    verdict = [f"FAILED {failure}" for failure in report["failures"]] or ["Passed."]
    return "\n".join([*lines, "", *verdict])


def positive(text: str) -> float:
    if not 0 < (seconds := float(text)) < 1e9:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    add = parser.add_argument
    add("--seconds", type=positive, default=180, help="default: 180")
    add("--steps", type=int, help=f"in place of a time: a thread's, in each of {ROUNDS} rounds")
    add("--device", default="auto", help="a GPU's number, cpu, or by default auto")
    add("--seed", type=int, default=secrets.randbits(32), help="of each thread's choices")
    add("--only", nargs="+", choices=SCENES, default=SCENES, help="default: all, at once")
    add("--patience", type=positive, default=60, help="seconds that make a hang; default: 60")
    add("--json", action="store_true", help="print the report as JSON, with every sample")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error(f"--seed is {args.seed}, but must be 0 or more")
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}, but must be 1 or more")
    use_one_malloc_arena()
    try:
        device = kv.Device(args.device)
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))
    print(f"Soaking {device} with --seed {args.seed}.", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="kvcuda-soak-") as folder:
        soak = Soak(device, list(dict.fromkeys(args.only)), args.seed, Path(folder), args.patience)
        report = soak.run(args.seconds, args.steps)
    print(json.dumps(report) if args.json else describe(report))
    return 1 if report["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
