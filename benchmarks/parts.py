"""A group that comes in parts, each of which is run and saved on its own. This needs no torch."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

Measured = tuple[dict[str, float], dict[str, Any]]  # Figures, and the raw timings behind them.


class Part(NamedTuple):
    measure: Callable[[argparse.Namespace], Measured]  # Given the command line's options.
    needs_gpu: bool


class Unavailable(Exception):
    """A part lacks an optional input or package, so its figures stay as they are."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
