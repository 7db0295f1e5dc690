"""Picks the subcommand, and turns its errors into one line and an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import _doctor, _replay, _report
from ._text import printable

# Each has a docstring, add_arguments(parser) and run(args).
COMMANDS = {"doctor": _doctor, "replay": _replay, "report": _report}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="kvcuda", description="Tools for KV caches.")
    parser.add_argument("--version", action="version", version=f"kvcuda {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, help=about, description=about))
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For characters that the locale lacks.
    try:
        try:
            COMMANDS[args.command].run(args)
        finally:
            print(end="", flush=True)  # Short output meets a closed pipe only when it is flushed.
    except BrokenPipeError:  # As under `| head`. Python would flush stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"kvcuda {args.command}: error: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
