"""The disk tier's block files: one for each block, named by its number in the index."""

from __future__ import annotations

import errno
import fcntl
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

NAME = re.compile(r"([0-9a-f]{16})\.kv")
DIRECT_ALIGNMENT = 4096


class BlockFiles:
    """Reads and writes whole files, past the page cache where it can. Failures raise OSError."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._direct = True

    def make_folder(self) -> None:
        self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)

    def read(self, number: int, out: NDArray[np.uint8]) -> None:
        self._move(os.preadv, number, out, os.O_RDONLY)

    def write(self, number: int, block: NDArray[np.uint8]) -> None:
        self._move(os.pwritev, number, block, os.O_WRONLY | os.O_CREAT)

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            with suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(self._path(number))

    def numbers(self) -> list[int]:
        matches = map(NAME.fullmatch, os.listdir(self._folder))
        return [int(match[1], 16) for match in matches if match]

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Tells every process that a writer is alive. The kernel ends that if it is killed."""
        with self._flock(fcntl.LOCK_SH):
            yield

    def has_writers(self) -> bool:
        with suppress(BlockingIOError), self._flock(fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        return True

    @contextmanager
    def _flock(self, operation: int) -> Iterator[None]:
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
        call: Callable[[int, list[memoryview], int], int],
        number: int,
        block: NDArray[np.uint8],
        flags: int,
    ) -> None:
        def move(flags: int) -> None:
            view, done = block.data.cast("B"), 0
            fd = os.open(self._path(number), flags, 0o600)
            try:
                while done < len(view):
                    moved = call(fd, [view[done:]], done)
                    if not moved:
                        raise OSError(errno.ENODATA, "the file is too short")
                    done += moved
            finally:
                os.close(fd)

        if not self._direct or (block.ctypes.data | block.nbytes) % DIRECT_ALIGNMENT:
            return move(flags)
        try:
            move(flags | os.O_DIRECT)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT):  # The file system, the memory.
                raise
            move(flags)
            self._direct = False  # Only now: a file that ends off the alignment gives EINVAL too.
