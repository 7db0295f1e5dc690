"""Picks the subcommand, and turns its errors into one line and an exit status."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from . import _replay

COMMANDS = {"replay": _replay}  # Each has a docstring, add_arguments(parser) and run(args).


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="kvcuda", description="Tools for KV caches.")
    parser.add_argument("--version", action="version", version=f"kvcuda {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, help=about, description=about))
    args = parser.parse_args(argv)
    try:
        COMMANDS[args.command].run(args)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"kvcuda {args.command}: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
