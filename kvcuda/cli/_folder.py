"""Finds the files of transfer records in a folder. Their names give the rank and the direction."""

import re
from pathlib import Path
from typing import NamedTuple

_TEXT = ".csv", ".tsv", ".txt"
_WORKBOOKS = ".xlsx", ".xls", ".ods", ".numbers"
_NAMES = [
    re.compile(r"(?i)(?:(.*?)_?)rank_([0-9]+)(?:_(offload|retrieve|send|recv))?"),
    re.compile(r"(?i)(.+)_([0-9]+)_(send|recv)"),  # Newer TensorRT-LLM's <instance>_<r>_send.
]


class RecordSource(NamedTuple):
    """Whose transfers a file has. A field is None if the file's name does not give it."""

    instance: str | None
    rank: int | None
    direction: str | None


def find_files(path: Path) -> tuple[dict[RecordSource, Path], list[str]]:
    """The files to read, in order of rank, and a note on each table that is left out."""
    if path.is_file():
        return {source_of(path) or RecordSource(None, None, None): path}, []
    found: dict[RecordSource, Path] = {}
    notes = []
    for file in sorted(path.iterdir()):
        suffix = file.suffix.lower()
        # macOS leaves "._" files beside the real ones, and Excel "~$" lock files.
        if file.name.startswith((".", "~$")) or not file.is_file():
            continue
        if suffix in _WORKBOOKS:
            notes.append(f"skipped {file.name}: save it as CSV")
        elif suffix in _TEXT and (source := source_of(file)):
            if found.setdefault(source, file) != file:
                raise ValueError(
                    f"{found[source]} and {file.name} are of the same rank and direction, "
                    "so one may be a copy; move one away"
                )
        elif suffix in _TEXT:
            notes.append(f"skipped {file.name}: its name is not rank_<r>_<direction>{suffix}")
    if not found:
        raise ValueError("; ".join([f"{path} has no rank_<r>_<direction>.csv files", *notes[:3]]))
    order = sorted(found, key=lambda one: (one.instance or "", one.rank, one.direction or ""))
    return {source: found[source] for source in order}, notes


def source_of(file: Path) -> RecordSource | None:
    for pattern in _NAMES:
        if match := pattern.fullmatch(file.stem):
            instance, rank, direction = match.groups()
            return RecordSource(instance or None, int(rank), direction and direction.lower())
    return None
