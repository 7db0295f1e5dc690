"""Reads one CSV file of transfers, as it was written or as a spreadsheet has saved it."""

import csv
import json
import math
import re
import reprlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from ._columns import FIGURES, Columns, known_names
from ._numbers import find_decimal_mark, read_number

MAX_BYTES = 2**28
MAX_TITLE_LINES = 100
MAX_LINE = 2**17
LEAST_CHECKED_BYTES = 1024  # A smaller transfer could match `lost_decimal_points` by chance.
DELIMITERS = ",;\t|"
STATUSES = "ok", "failed", "cancelled", "timed out", "pending"

_SUMMARY = re.compile(r"(?i)(?:grand |sub)?(?:totals?|sum|average|mean|median|min|max):?")
_NO_FIGURE = {  # By column, the cells that stand for a missing value.
    "Bandwidth": re.compile(r"(?i)-?(?:inf|nan)"),  # TensorRT-LLM's, for a duration of 0.
    "LinkBytes": re.compile(""),
}


class Row(NamedTuple):
    """One transfer. A figure that the file does not have is NaN."""

    request_id: str
    peer: str
    status: str
    delay_ms: float = math.nan
    duration_ms: float = math.nan
    bandwidth_gbps: float = math.nan
    nbytes: float = math.nan
    link_bytes: float = math.nan


def read_rows(path: Path, mark: str | None) -> Iterator[Row]:
    """`mark` is the decimal mark, if it is known. A bad line is a ValueError with its number."""
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, but the limit is {MAX_BYTES:,}")
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))  # Which Unicode it is; nothing of JSON.
    with path.open(encoding=encoding, errors="backslashreplace", newline="") as file:
        table = RecordTable(file)
        try:
            if table.find_header():
                figures = (cells.get(name, "") for cells in table for name in FIGURES)
                mark = mark or find_decimal_mark(figures, table.delimiter)
                yield from (parse_row(cells, mark) for cells in table)
        except (ValueError, csv.Error) as error:
            where = f"{path}, line {table.line}" if table.line else path
            raise ValueError(f"{where}: {error}") from None


class RecordTable:
    """Yields each transfer's cells by name, and can be iterated more than once.

    `line` is the number of the line being read, for error messages, or 0 if there is none.
    """

    def __init__(self, file: TextIO) -> None:
        self._file, self.line = file, 0

    def find_header(self) -> bool:
        """Look past any title for the line that names the columns. False for an empty file."""
        is_empty = True
        for number, line in enumerate(islice(self._lines(), MAX_TITLE_LINES), 1):
            is_empty &= line.isspace()
            for delimiter in DELIMITERS:
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = set(known_names(header))
                if "RequestID" in names and names - {"RequestID", None}:
                    self.line = self._header_line = number
                    self.delimiter, self._columns = delimiter, Columns(trim(header))
                    return True
        if is_empty and not self._file.read(1):
            return False
        raise ValueError(
            f"none of its first {MAX_TITLE_LINES} lines is a header of transfer records, "
            "such as RequestID,Delay(ms),Duration(ms),Bandwidth(Gbps)"
        )

    def __iter__(self) -> Iterator[dict[str, str]]:
        lines = islice(self._lines(), self._header_line, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        self.line = self._header_line + 1
        for row in map(trim, reader):
            if row and row != self._columns.header:  # Concatenated files repeat the header.
                yield from filter(is_transfer, self._columns.split(row))
            self.line = self._header_line + reader.line_num + 1
        self.line = 0

    def _lines(self) -> Iterator[str]:
        self._file.seek(0)
        while line := self._file.readline(MAX_LINE + 1):
            if len(line) > MAX_LINE:
                raise ValueError(f"a line may have at most {MAX_LINE:,} characters")
            yield line


def is_transfer(cells: dict[str, str]) -> bool:
    """False for a row of totals that someone has added in a spreadsheet."""
    return bool(cells.get("Status")) or not _SUMMARY.fullmatch(cells["RequestID"])


def trim(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def parse_row(cells: dict[str, str], mark: str) -> Row:
    status = cells.get("Status", "ok").lower()
    if status not in STATUSES:
        given = reprlib.repr(cells["Status"])
        raise ValueError(f"Status is {given}, but must be one of {', '.join(STATUSES)}")
    request_id, peer = cells["RequestID"].removeprefix("'"), cells["Peer"].removeprefix("'")
    if status != "ok":
        return Row(request_id, peer, status)
    figures = (read_figure(cells, name, mark) for name in (*FIGURES, "Bytes", "LinkBytes"))
    row = Row(request_id, peer, status, *figures)
    if lost_decimal_points(row):
        raise ValueError(
            f"Duration is {cells['Duration']} and Bandwidth {cells['Bandwidth']}, but for "
            f"{row.nbytes:,.0f} bytes each is 1,000 times too large; a spreadsheet that expects "
            "decimal commas drops the points, so use the original file"
        )
    return row


def lost_decimal_points(row: Row) -> bool:
    """Whether a spreadsheet took the decimal points for thousands separators.

    kvcuda writes three decimals, so duration and bandwidth are then each 1,000 times too large.
    That shows if their product, divided by 10**6, gives the bytes to within their rounding.
    """
    duration, bandwidth = row.duration_ms, row.bandwidth_gbps
    least, most = ((duration + error) * (bandwidth + error) / 8 for error in (-0.5, 0.5))
    return min(duration, bandwidth) >= 1 and max(least, LEAST_CHECKED_BYTES) <= row.nbytes <= most


def read_figure(cells: dict[str, str], name: str, mark: str) -> float:
    text = cells.get(name)
    if text is None or (name in _NO_FIGURE and _NO_FIGURE[name].fullmatch(text)):
        return math.nan
    figure = read_number(text, name, mark)
    if figure < 0 and name != "Delay":  # A delay may span two machines' clocks.
        raise ValueError(f"{name} is {figure:g}, but cannot be negative")
    return figure
