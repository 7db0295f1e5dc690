"""Measure groups of figures on GPU 0, and merge them into benchmarks/results.json."""

import argparse
import datetime
import importlib
import json
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import kvcuda as kv

from . import RESULTS

GROUPS = ["store", "table", "offload", "slots", "prefix", "transfer", "packed"]


def describe_machine() -> dict[str, str]:
    query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
    packages = ["cuda-bindings", "numpy", "torch", "triton"]
    return {
        "date": datetime.date.today().isoformat(),
        "gpu": kv.Device(0).name,
        "driver": subprocess.check_output(query, text=True).strip(),
        "python": platform.python_version(),
        "kvcuda": kv.__version__,
        **{package: version(package) for package in packages},
        "cupy": importlib.import_module("cupy").__version__,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {GROUPS}; default: all")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="for the prefix hit ratios")
    parser.add_argument("--disk", type=Path, metavar="DIR", help="where prefix may write 4 GiB")
    parser.add_argument(
        "--kv", type=Path, metavar="FILE", help="for packed, from benchmarks.real_kv"
    )
    args = parser.parse_args()
    groups = args.groups or GROUPS
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    if "packed" in groups and not (args.kv and args.kv.is_file()):
        parser.error("packed needs --kv FILE, which `python -m benchmarks.real_kv` makes")
    inputs = {"prefix": (args.trace, args.disk), "packed": (args.kv,)}
    try:
        kv.Device(0)
        modules = {group: importlib.import_module(f"benchmarks.{group}") for group in groups}
        machine = describe_machine()
    except ModuleNotFoundError as error:
        sys.exit(f"The benchmarks need {error.name}; see docs/development.md.")
    except RuntimeError as error:
        sys.exit(f"The benchmarks need a GPU. {error}")

    for group, module in modules.items():
        figures, raw = module.measure(*inputs.get(group, ()))
        results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
        fresh = {f"{group}.{name}": round(value, 4) for name, value in figures.items()}
        results["figures"] = dict(sorted((results.get("figures", {}) | fresh).items()))
        results.setdefault("runs", {})[group] = {"machine": machine, "raw": raw}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        for name, value in fresh.items():
            print(f"{name:36} {value:8.3f}", flush=True)


if __name__ == "__main__":
    main()
