"""Showing text that came from a user's files."""

from collections.abc import Sequence


def printable(text: str, width: int | None = None) -> str:
    """`text` with control and invisible characters escaped, and cut to `width`."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown if width is None or len(shown) <= width else f"{shown[: width - 3]}..."


def print_columns(rows: Sequence[Sequence[str]], alignments: str) -> None:
    """`alignments` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignments, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
