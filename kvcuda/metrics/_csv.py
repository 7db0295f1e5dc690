"""Records as rows of `rank_<r>_<direction>.csv`. The first four columns are TensorRT-LLM's."""

import codecs
import csv
import fcntl
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ._record import TransferRecord

HEADER = ["RequestID", "Delay(ms)", "Duration(ms)", "Bandwidth(Gbps)"]
HEADER += ["Peer", "Bytes", "Status", "LinkBytes"]
WIDTHS = (8, 7)  # Columns in each version of the format. An existing file keeps its version.

_SHORT_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")  # Longer numbers are shown as 1.2E+11.
_FORMULA = re.compile(r"[\s=+\-@#']")
_WORDS = "(?:jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec|[ap]m|e)"
_NUMBER_OR_DATE = re.compile(rf"(?i)(?=.*\d)(?:[\d\s.,:/+%$()-]|{_WORDS})+|true|false")


def as_text(value: object) -> str:
    """A CSV cell for `value`, with a leading ' if a spreadsheet would evaluate or reformat it."""
    text = "" if value is None else str(value)
    altered = _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text)
    return f"'{text}" if altered and not _SHORT_INTEGER.fullmatch(text) else text


def append(path: Path, records: Iterable[TransferRecord]) -> None:
    """Add whole rows or none, also if another process writes the same file."""
    with path.open("a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            size, header = file.seek(0, os.SEEK_END), _encode([HEADER])
            found = os.pread(file.fileno(), len(header) + 3, 0) or header
            names = found.removeprefix(codecs.BOM_UTF8).splitlines()[:1]
            width = next((n for n in WIDTHS if names == _encode([HEADER[:n]]).splitlines()), None)
            if width is None:
                raise OSError(f"{path.name} has other columns")
            rest = _encode(_row(each)[:width] for each in records)
            if not size:
                rest = header + rest
            elif os.pread(file.fileno(), 1, size - 1) not in b"\r\n":  # As some editors save it.
                rest = b"\r\n" + rest
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A fork shares the lock, so closing may not free it.


def _encode(rows: Iterable[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _row(record: TransferRecord) -> list[str]:
    figures = record.delay_ms, record.duration_ms, record.bandwidth_gbps
    return [
        as_text(record.request_id),
        *("" if figure is None else f"{figure:.3f}" for figure in figures),
        as_text(record.peer),
        str(record.nbytes),
        record.status,
        "" if record.link_bytes is None else str(record.link_bytes),
    ]
