"""The disk tier's block files: one for each block, named by its number in the index."""

from __future__ import annotations

import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._store import Segments, size_of

NAME = re.compile(r"([0-9a-f]{16})\.kv")
DIRECT_ALIGNMENT = 4096
# O_DIRECT moves unaligned bytes through a bounce buffer. For smaller files the page cache is used.
LEAST_BOUNCED_BYTES = 64 << 10


class BlockFiles:
    """Reads and writes whole files, with O_DIRECT where it can. Failures raise OSError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._direct = True

    def make_folder(self) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)

    def read(self, number: int, out: Segments) -> None:
        self._move(_read, number, out, os.O_RDONLY)

    def write(self, number: int, block: Segments) -> None:
        self._move(_write, number, block, os.O_WRONLY | os.O_CREAT)

    def remove(self, numbers: Iterable[int]) -> dict[int, OSError]:
        """Tries every file, and returns the errors of those that cannot be removed, by number."""
        stuck = {}
        for number in numbers:
            try:
                os.unlink(self._path(number))
            except (FileNotFoundError, IsADirectoryError):
                pass
            except OSError as error:
                stuck[number] = error
        return stuck

    def numbers(self) -> list[int]:
        matches = map(NAME.fullmatch, os.listdir(self._folder))
        return [int(match[1], 16) for match in matches if match]

    def writing(self) -> AbstractContextManager[None]:
        """A lock that tells every process that a writer is alive. A killed writer loses it."""
        return self._flock(fcntl.LOCK_SH)

    def has_writers(self) -> bool:
        with suppress(BlockingIOError), self._flock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        return True

    @contextmanager
    def _flock(self, operation: int) -> Iterator[None]:
        try:
            fd = os.open(self._folder, os.O_RDONLY)
        except FileNotFoundError:
            self.make_folder()
            fd = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, operation)
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # Closing is not enough if the process has forked.
            os.close(fd)

    def _path(self, number: int) -> str:
        return f"{self._folder}/{number:016x}.kv"

    def _move(
        self,
        move: Callable[[int, Segments, bool], None],
        number: int,
        segments: Segments,
        flags: int,
    ) -> None:
        def attempt(direct: bool) -> None:
            # Without O_NONBLOCK, a pipe in a file's place would block its reader for good.
            fd = os.open(self._path(number), flags | os.O_NONBLOCK | os.O_DIRECT * direct, 0o600)
            try:
                move(fd, segments, direct)
            finally:
                os.close(fd)

        size = size_of(segments)
        if not self._direct or len(_aligned_head(segments)) < size < LEAST_BOUNCED_BYTES:
            return attempt(False)
        try:
            attempt(True)
        except OSError as error:
            # EINVAL: the file system refuses O_DIRECT. EFAULT: this kind of memory does.
            if error.errno not in (errno.EINVAL, errno.EFAULT):
                raise
            attempt(False)
            self._direct = False  # Only after a buffered success, or the file itself was at fault.


def _read(fd: int, out: Segments, direct: bool) -> None:
    size = size_of(out)
    if (found := os.fstat(fd).st_size) != size:
        raise OSError(errno.EBADMSG, f"the file has {found:,} bytes, not {size:,}")
    if not direct:
        return _transfer(os.preadv, fd, out, 0, size)
    head = _aligned_head(out)
    bounce = _aligned_buffer(size - len(head))
    _transfer(os.preadv, fd, [head, bounce], 0, size)
    for segment in _after(out, len(head)):
        segment[:], bounce = bounce[: len(segment)], bounce[len(segment) :]


def _write(fd: int, block: Segments, direct: bool) -> None:
    size, done = size_of(block), 0
    if direct:
        head, done = _aligned_head(block), size - size % DIRECT_ALIGNMENT
        bounce = _aligned_buffer(size - len(head))
        if rest := _after(block, len(head)):
            np.concatenate(rest, out=bounce[: size - len(head)])
        _transfer(os.pwritev, fd, [head, bounce[: done - len(head)]], 0, done)
        if done < size:  # Padding would take the file past its reservation.
            fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_DIRECT)
    _transfer(os.pwritev, fd, block, done, size)


def _transfer(
    call: Callable[[int, list[memoryview], int], int],
    fd: int,
    segments: Segments,
    at: int,
    end: int,
) -> None:
    """Moves the bytes from `at` to `end`, between a file and segments that start where it does."""
    while at < end:
        moved = call(fd, [segment.data for segment in _after(segments, at)], at)
        if not moved:
            raise OSError(errno.ENODATA, "the file is too short")
        at += moved


def _after(segments: Segments, count: int) -> Segments:
    """The segments without their first `count` bytes."""
    rest = []
    for segment in segments:
        if count < len(segment):
            rest.append(segment[count:])
        count = max(count - len(segment), 0)
    return rest


def _aligned_head(segments: Segments) -> NDArray[np.uint8]:
    """The leading bytes that O_DIRECT can move in place. The rest needs a bounce buffer."""
    first = segments[0]
    is_aligned = first.ctypes.data % DIRECT_ALIGNMENT == 0
    return first[: len(first) - len(first) % DIRECT_ALIGNMENT if is_aligned else 0]


def _aligned_buffer(least_bytes: int) -> NDArray[np.uint8]:
    size = least_bytes + -least_bytes % DIRECT_ALIGNMENT
    memory = np.empty(size + DIRECT_ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % DIRECT_ALIGNMENT :][:size]
