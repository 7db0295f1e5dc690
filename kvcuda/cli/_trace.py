"""Reads a trace of requests in Mooncake's JSON Lines form."""

import gzip
import io
import json
import os
import reprlib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TextIO

from ..prefix._replay import MAX_LABELS

MAX_BYTES = 2**28
MAX_LINE = 2**22
MAX_LINES = 2**22
MAX_IDS = 2**24
GZIP = b"\x1f\x8b"
OTHER_COMPRESSIONS = {b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK": "zip"}

StrPath = str | os.PathLike[str]


class TraceRequest(NamedTuple):
    ids: list[int]  # One a block. The last block may be partial.
    num_tokens: int
    label: str | None = None


class TraceSessions:
    """Tells whether the later turns of a session list their whole prompts, as replay needs.

    Some traces list only a turn's new tokens. A few restarts prove nothing, since a runtime may
    summarise a long history, so the majority of turns decides.
    """

    def __init__(self) -> None:
        self._last: dict[str, TraceRequest] = {}
        self._num_continued, self._restarts = 0, list[int]()

    def add(self, session_id: object, turn: TraceRequest, line: int, block_size: int) -> None:
        name = repr(session_id)
        last, self._last[name] = self._last.get(name), turn
        if last is None:
            return
        if last.num_tokens >= block_size:
            continues = turn.ids[:1] == last.ids[:1]
        else:  # The id of a partial block changes as the block grows.
            continues = turn.num_tokens >= last.num_tokens
        if continues:
            self._num_continued += 1
        else:
            self._restarts.append(line)

    def require_whole_prompts(self, path: StrPath) -> None:
        if len(self._restarts) > self._num_continued:
            raise ValueError(
                f"{path}, line {self._restarts[0]}: this turn does not begin with the one before "
                "it in its session, and nor do most. Each line must list its whole prompt, not "
                "only its new tokens; if these do, remove session_id"
            )


def read_trace(
    path: StrPath, block_size: int, label_field: str | None = None
) -> list[TraceRequest]:
    """The requests in file order. A bad line is a ValueError that gives its number."""
    requests, labels, sessions = [], set[str](), TraceSessions()
    num_characters = num_ids = 0
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            try:
                if len(line) > MAX_LINE:
                    raise ValueError(f"a line may have at most {MAX_LINE:,} characters")
                if number > MAX_LINES:
                    raise ValueError(f"a trace may have at most {MAX_LINES:,} lines")
                if (num_characters := num_characters + len(line)) > MAX_BYTES:
                    raise ValueError(f"a trace may have at most {MAX_BYTES:,} characters")
                if line.isspace():
                    continue
                fields = parse_line(line)
                request = parse_request(fields, block_size, label_field)
                if (num_ids := num_ids + len(request.ids)) > MAX_IDS:
                    raise ValueError(f"a trace may have at most {MAX_IDS:,} hash_ids in all")
                if request.label is not None:
                    labels.add(request.label)
                if len(labels) > MAX_LABELS:
                    raise ValueError(
                        f"{label_field} is {reprlib.repr(request.label)}, but a trace may have at "
                        f"most {MAX_LABELS} different labels"
                    )
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            requests.append(request)
            if (session_id := fields.get("session_id")) not in (None, ""):
                sessions.add(session_id, request, number, block_size)
    if not any(request.num_tokens for request in requests):
        raise ValueError(f"{path} has no requests with input tokens")
    if label_field is not None and not labels:
        raise ValueError(f"no line of {path} has a value for --label {label_field!r}")
    sessions.require_whole_prompts(path)
    return requests


@contextmanager
def open_text(path: StrPath) -> Iterator[TextIO]:
    """Open a plain or gzipped trace. Its first bytes say which, since a pipe has no suffix."""
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_BYTES:
            raise ValueError(f"{path} has {size:,} bytes, but the limit is {MAX_BYTES:,}")
        head = file.peek()
        for mark, name in OTHER_COMPRESSIONS.items():
            if head.startswith(mark):
                raise ValueError(f"{path} is compressed with {name}; only gzip is read")
        content = gzip.GzipFile(fileobj=file) if head.startswith(GZIP) else file
        try:
            with io.TextIOWrapper(content, encoding="utf-8-sig", errors="replace") as text:
                yield text
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged gzip file: {error}") from None


def parse_float(text: str) -> int | float:
    """Read 512.0, as data frames write it, as 512. From 2**53 up, an id may have lost digits."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def parse_line(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line.rstrip(), parse_float=parse_float)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON Lines in UTF-8 (column {error.colno}: {error.msg})") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(f"a line must be one JSON object, not {reprlib.repr(fields)}")
    return fields


def parse_request(fields: dict[str, Any], block_size: int, label_field: str | None) -> TraceRequest:
    for name in "input_length", "hash_ids":
        if name not in fields:
            raise ValueError(f"{name} is missing")
    num_tokens, ids = fields["input_length"], fields["hash_ids"]
    if type(num_tokens) is not int or num_tokens < 0:
        raise ValueError(
            f"input_length is {reprlib.repr(num_tokens)}, but must be an integer, 0 or more"
        )
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids is {reprlib.repr(ids)}, but must be a list of integers")
    for i, block in enumerate(ids):
        if type(block) is not int:
            raise ValueError(f"hash_ids[{i}] is {reprlib.repr(block)}, but must be an integer")
    needed = -(-num_tokens // block_size)
    if not num_tokens // block_size <= len(ids) <= needed:
        raise ValueError(
            f"hash_ids has {len(ids)} ids, but {num_tokens} tokens in blocks of {block_size} need "
            f"{needed}; is --block-size the trace's?"
        )
    label = None if label_field is None else parse_label(fields.get(label_field), label_field)
    return TraceRequest(ids, num_tokens, label)


def parse_label(value: object, field: str) -> str | None:
    if isinstance(value, list | dict):
        raise ValueError(
            f"{field} is {reprlib.repr(value)}, but a label must be a string, a number or a boolean"
        )
    return value if value is None or isinstance(value, str) else json.dumps(value)
