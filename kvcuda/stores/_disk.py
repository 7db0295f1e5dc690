"""The disk tier: chains of blocks in a folder that processes share, within a byte budget."""

from __future__ import annotations

import errno
import os
import sqlite3
import tempfile
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import accumulate
from pathlib import Path

from ..core._integers import read_int
from ..core._warn import WarnOnce
from ._disk_files import BlockFiles, Pieces, size_of
from ._disk_index import PACKED, RAW, CorruptIndex, Entry, Index, Tables, UnknownFormat

__all__ = ["PACKED", "RAW", "Disk", "Entry", "Pieces"]

INDEX_NAME = "kvcuda.sqlite"
BLOCKS_NAME = "kvcuda-blocks"
FAILURES = OSError, sqlite3.OperationalError, UnknownFormat
# These say nothing about the file that was being read.
PASSING_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETIMEDOUT


class Disk:
    """Stores blocks by key, each only while its parent is stored. Any thread may call it.

    `keys` is a prompt's chain from its first block on. Once open, it raises for no I/O error: a
    lookup or read misses, and a write stores less.
    """

    def __init__(self, folder: str | os.PathLike[str], budget_bytes: int, block_bytes: int) -> None:
        self._budget_bytes = read_int(budget_bytes, "disk_bytes", 0, 2**63 - 1)
        if budget_bytes < block_bytes:
            raise ValueError(f"disk_bytes is {budget_bytes}, but one block takes {block_bytes}")
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f"disk must be a folder's path, not {type(folder)}")
        if folder == "":
            raise ValueError("disk is empty; give a folder, or None for no disk tier")
        self._folder = Path(folder).expanduser().absolute()
        self._files = BlockFiles(self._folder / BLOCKS_NAME)
        self._index = Index(self._folder / INDEX_NAME)
        self._warn_damage, self._warn_failure = WarnOnce(), WarnOnce()
        self._check_folder()
        with self._noting_failure(OSError, sqlite3.OperationalError):
            with self._noting_damage(), self._changing() as tables:
                tables.recount()
            self._tidy()

    @property
    def nbytes(self) -> int:
        """What the blocks of all processes take, with those being written."""
        with self._missing_on_failure(), self._index.reading() as tables:
            return tables.nbytes()
        return 0

    def depth(self, keys: Sequence[bytes], count: int, *, used: bool = False) -> int:
        """How many of `keys[:count]` are stored. With `used`, it waits to mark them as used."""
        depth = 0
        with self._missing_on_failure(), self._index.reading() as tables:
            depth = tables.depth(keys, min(count, len(keys)))
        if used and depth:
            with self._noting_failure(*FAILURES), self._changing() as tables:
                tables.touch(keys[depth - 1])
        return depth

    def find(self, keys: Sequence[bytes]) -> list[Entry]:
        """The entries of `keys`, which may start mid-chain, up to the first that is absent."""
        with self._missing_on_failure(), self._index.reading() as tables:
            return tables.find(keys)
        return []

    def read(self, entry: Entry, room: Callable[[int, int], Pieces]) -> bool:
        """Fills `room(encoding, size)`, and returns whether that holds the block.

        It drops a block that is damaged, as one is for which `room` raises ValueError.
        """
        try:
            out = room(entry.encoding, entry.size)
            self._files.read(entry.number, out)
            if _checksum(entry.key, entry.encoding, out) == entry.crc:
                return True
            cause = "its checksum differs"
        except MemoryError:
            return False
        except ValueError as error:
            cause = str(error)
        except OSError as error:
            if error.errno in PASSING_ERRORS:
                return False
            cause = str(error)
        with self._noting_failure(*FAILURES):
            with self._changing() as tables:
                if tables.number(entry.key) != entry.number:  # Evicted since it was found.
                    return False
                tables.drop(entry.number)
            self._warn_damage(f"kvcuda dropped a damaged block from {self._folder}: {cause}")
            self._tidy()
        return False

    def write(
        self, keys: Sequence[bytes], first: int, blocks: Sequence[Pieces], encoding: int
    ) -> int:
        """Stores `blocks[i]` as `keys[first + i]`. Returns how many leading ones are now stored."""
        depth, sizes = first, list(map(size_of, blocks))
        with self._noting_failure(*FAILURES), ExitStack() as until_published:
            depth, numbers = self._reserve(keys, first, sizes, until_published)
            written = []
            with self._noting_failure(OSError):
                for i, number in enumerate(numbers, depth):
                    self._files.write(number, block := blocks[i - first])
                    crc = _checksum(keys[i], encoding, block)
                    written.append(Entry(keys[i], number, size_of(block), encoding, crc))
            if numbers:
                depth = self._publish(keys, depth, numbers, written)
        return max(depth - first, 0)

    def close(self) -> None:
        self._index.close()

    def _reserve(
        self, keys: Sequence[bytes], first: int, sizes: list[int], until_published: ExitStack
    ) -> tuple[int, range]:
        """The chain's depth, and file numbers for as many of its next blocks as there is room."""
        while True:
            with self._changing() as tables:
                self._sweep(tables)
                depth = tables.depth(keys, first + len(sizes))
                if depth < first:
                    return depth, range(0)
                parent = keys[depth - 1] if depth else None
                wanted = sizes[depth - first :]
                free_bytes = self._budget_bytes - tables.nbytes()
                if tables.evict(sum(wanted) - free_bytes, spare=parent):
                    continue  # Commit before their files go, or a kill would look like damage.
                if parent is not None:
                    tables.touch(parent)
                until_published.enter_context(self._files.writing())
                count = bisect_right(list(accumulate(wanted)), free_bytes)
                return depth, tables.reserve(wanted[:count])

    def _publish(
        self, keys: Sequence[bytes], start: int, numbers: range, written: list[Entry]
    ) -> int:
        """Ends the reservation of `numbers`, made for `keys[start:]`. Returns the chain's depth."""
        self._files.remove(numbers[len(written) :])  # At once: the index may need the space.
        with self._changing() as tables:
            # Meanwhile others may have stored these keys, evicted the parent or replaced the index.
            depth = tables.depth(keys, start + len(numbers))
            can_publish = depth >= start and tables.is_reserved(numbers[0])
            chain = written[depth - start :] if can_publish else []
            tables.publish(keys[depth - 1] if depth else None, chain)
            self._remove(tables, list(set(numbers) - {entry.number for entry in chain}))
        return depth + len(chain)

    def _tidy(self) -> None:
        """Removes the files of dropped blocks, and evicts down to the budget."""
        evicted = True
        while evicted:
            with self._changing() as tables:
                self._sweep(tables)
                evicted = tables.evict(tables.nbytes() - self._budget_bytes, spare=None)

    def _sweep(self, tables: Tables) -> None:
        """Removes the files of dropped blocks, and those that killed writers left."""
        self._remove(tables, tables.loose(reserved_too=not self._files.has_writers()))

    def _remove(self, tables: Tables, numbers: list[int]) -> None:
        self._files.remove(numbers)
        tables.release(numbers)

    @contextmanager
    def _changing(self) -> Iterator[Tables]:
        self._files.make_folder()
        with self._index.changing() as tables:
            if tables.is_new and (strays := self._files.numbers()):
                self._warn_damage(f"kvcuda is emptying {self._folder}: its index is lost")
                self._files.remove(strays)
            yield tables

    @contextmanager
    def _noting_damage(self) -> Iterator[None]:
        try:
            yield
        except CorruptIndex as error:
            self._warn_damage(f"kvcuda is emptying {self._folder}: its index is corrupt: {error}")

    @contextmanager
    def _noting_failure(self, *failures: type[Exception]) -> Iterator[None]:
        try:
            with self._noting_damage():
                yield
        except failures as error:
            self._warn_failure(f"kvcuda is dropping writes to {self._folder}: {error}")

    @contextmanager
    def _missing_on_failure(self) -> Iterator[None]:
        with suppress(*FAILURES), self._noting_damage():
            yield

    def _check_folder(self) -> None:
        unreadable = OSError, sqlite3.OperationalError, CorruptIndex
        with closing(self._index), suppress(*unreadable), self._index.reading():
            pass  # Refuses an unknown format before anything is created.
        try:
            self._files.make_folder()
            tempfile.TemporaryFile(dir=self._folder / BLOCKS_NAME).close()
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            cause = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise OSError(error.errno, f"cannot store blocks in {self._folder}: {cause}") from error


def _checksum(key: bytes, encoding: int, block: Pieces) -> int:
    crc = zlib.crc32(key, encoding)
    for piece in block:
        crc = zlib.crc32(piece.data, crc)
    return crc
