"""The disk tier: chains of blocks in a folder that processes share, within a byte budget."""

from __future__ import annotations

import errno
import math
import os
import sqlite3
import tempfile
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ..core._integers import read_int
from ..core._warn import WarnOnce
from ._disk_files import BlockFiles
from ._disk_index import CorruptIndex, DiskEntry, DiskIndex, IndexState, IndexTables, UnknownFormat
from ._store import ChainSpan, Segments, StoreListener, StoreWrite, checksum, size_of

INDEX_NAME = "kvcuda.sqlite"
BLOCKS_NAME = "kvcuda-blocks"
FAILURES = OSError, sqlite3.OperationalError, UnknownFormat
# These errors do not mean that the file being read is damaged.
TRANSIENT_ERRORS = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ETIMEDOUT
# If this many files cannot be removed, the folder is at fault, so writes stop evicting and fail.
MAX_STUCK = 64


class _Block(NamedTuple):
    """One block of a `StoreWrite`."""

    key: bytes
    parent: bytes | None
    segments: Segments
    size: int
    encoding: int


class Disk:
    """Stores blocks by key, each only while its parent is stored. Any thread may call it.

    A chain is a prompt's keys from its first block on; a block with no parent is a chain of one.
    Another thread may append to a chain during a call. Once open, a disk raises for no I/O error:
    a lookup or read misses, and a write stores less.
    """

    tier = "disk"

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
        self.listener: StoreListener | None = None
        self._index = DiskIndex(self._folder / INDEX_NAME, self._remove_strays, self._note_dropped)
        self._warn_damage, self._warn_failure, self._warn_stuck = WarnOnce(), WarnOnce(), WarnOnce()
        self.num_evictions = 0  # By this process.
        self.last_nbytes = 0  # `nbytes` as of this process's last change, for stats with no query.
        self._check_folder()
        with self._warning_on_failure(OSError, sqlite3.OperationalError):
            with self._warning_on_failure(), self._index.changing() as tables:
                tables.recount()
            self._tidy()

    @property
    def nbytes(self) -> int:
        """The bytes of all processes' blocks, including blocks that are being written."""
        with self._missing_on_failure(), self._index.reading() as tables:
            return tables.live_bytes()
        return 0

    def depths(
        self, chains: Sequence[tuple[Sequence[bytes], int]], *, used: bool = False
    ) -> list[int]:
        """For each `(keys, count)`, how many of `keys[:count]` are stored.

        With `used`, it also marks those blocks as used, which may wait for the index's lock.
        """
        depths = [0] * len(chains)
        with self._missing_on_failure(), self._index.reading() as tables:
            depths = tables.depths([(keys, min(count, len(keys))) for keys, count in chains])
        if used and any(depths):
            last = [keys[n - 1] for (keys, _), n in zip(chains, depths, strict=True) if n]
            with self._warning_on_failure(*FAILURES), self._index.changing() as tables:
                tables.touch(last, now=tables.tick(tables.state(), 1)[0])
        return depths

    def reach(self, spans: Sequence[ChainSpan]) -> list[int]:
        """A chain here has no gaps, so a span's start makes no difference."""
        return self.depths([(keys, end) for keys, _, end in spans])

    def resume_at(self, spans: Sequence[ChainSpan], used: bool) -> list[int]:
        return self.depths([(keys, end) for keys, _, end in spans], used=used)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key is stored. They need not form a chain."""
        stored: dict[bytes, int] = {}
        with self._missing_on_failure(), self._index.reading() as tables:
            stored = tables.numbers(keys)
        return [key in stored for key in keys]

    def find(self, keys: Sequence[bytes]) -> list[DiskEntry]:
        """The entries of `keys`, which may start mid-chain, up to the first that is absent."""
        with self._missing_on_failure(), self._index.reading() as tables:
            return tables.find(keys)
        return []

    def read(self, entry: DiskEntry, room: Callable[[int, int], Segments]) -> bool:
        """Fills `room(encoding, size)`, and returns whether that holds the block.

        A damaged block is dropped. A ValueError from `room` also counts as damage.
        """
        try:
            out = room(entry.encoding, entry.size)
            self._files.read(entry.number, out)
            if checksum(entry.key, entry.encoding, out) == entry.crc:
                return True
            cause = "its checksum differs"
        except MemoryError:
            return False
        except ValueError as error:
            cause = str(error)
        except OSError as error:
            if error.errno in TRANSIENT_ERRORS:
                return False
            cause = str(error)
        with self._warning_on_failure(*FAILURES):
            with self._index.changing() as tables:
                if tables.number(entry.key) != entry.number:  # Evicted since it was found.
                    return False
                tables.drop(entry.number)
            self._warn_damage(f"kvcuda dropped a damaged block from {self._folder}: {cause}")
            self._tidy()
        return False

    def write(self, writes: Sequence[StoreWrite]) -> list[int]:
        """Returns for each write how many of its leading blocks are now stored.

        The whole call takes two transactions. Writes may repeat keys, and a block's parent may be
        in an earlier write. If the budget is too small for all, earlier writes have priority.
        """
        chains = list(map(_blocks_of, writes))
        blocks = [block for chain in chains for block in chain]
        keys = [keys[first - 1] for keys, first, _, _ in writes if first]
        keys += [block.key for block in blocks]
        if not keys:
            return [0] * len(writes)
        stored: Container[bytes] = ()
        with self._warning_on_failure(*FAILURES):
            for _ in range(MAX_STUCK):
                with ExitStack() as until_published:
                    stored, reserved, evicted = self._reserve(keys, blocks, until_published)
                    removed = self._remove(evicted)  # First, so the files never exceed the budget.
                    has_room = len(removed) == len(evicted)
                    if reserved or evicted:
                        written = self._write_files(reserved) if has_room else {}
                        stored = self._publish(keys, reserved, written, removed)
                if has_room:
                    break
        return [_count_stored(chain, stored) for chain in chains]

    def forget(self, keys: Sequence[bytes]) -> list[bytes]:
        """Drops these blocks and their descendants, and returns their keys. Raises OSError."""
        dropped: list[bytes] = []
        try:
            with self._warning_on_failure(), self._index.changing() as tables:
                for number in sorted(tables.numbers(keys).values()):  # Ancestors first.
                    tables.drop(number)
                dropped = tables.dropped_keys
            self._tidy()  # It also replaces an index that has just proved corrupt.
        except (*FAILURES, CorruptIndex) as error:
            raise OSError(f"cannot drop blocks from {self._folder}: {error}") from error
        return dropped

    def distrust(self, keys: list[bytes]) -> None:
        """Does nothing: `forget` follows, and needs these blocks to find their descendants."""

    def close(self) -> None:
        self._index.close()

    def _reserve(
        self, keys: list[bytes], blocks: list[_Block], until_published: ExitStack
    ) -> tuple[Container[bytes], dict[int, _Block], list[int]]:
        """Makes room for the new blocks, and evicts none of `keys`.

        Returns the keys that are stored, the blocks to write by their numbers, and the numbers of
        the evicted files. The caller removes those files after the commit: a kill before it would
        otherwise leave blocks without files, which looks like damage.
        """
        with self._index.changing() as tables:
            state = self._sweep(tables)
            stored = tables.numbers(keys)
            wanted = _new_blocks(blocks, stored)
            free_bytes = self._budget_bytes - state.nbytes
            now, *numbers = tables.tick(state, 1 + len(wanted))
            tables.touch(list(stored), now)
            lacking_bytes = sum(block.size for block in wanted) - free_bytes
            evicted = tables.evict(lacking_bytes, spare_used=now)
            fitting = _new_blocks(wanted, stored, free_bytes + sum(evicted.values()))
            if lacking_bytes > sum(evicted.values()):
                self._check_counts(tables)
            reserved = dict(zip(numbers, fitting, strict=False))
            if reserved:
                until_published.enter_context(self._files.writing())
                tables.reserve([(number, block.size) for number, block in reserved.items()])
        self.num_evictions += len(evicted)
        added_bytes = sum(block.size for block in fitting) - sum(evicted.values())
        self.last_nbytes = state.nbytes + added_bytes
        return stored, reserved, list(evicted)

    def _check_counts(self, tables: IndexTables) -> None:
        """Checks the index when eviction cannot make room, since wrong counts would last for good.

        That is cheap, because everything that could be evicted has been, and few rows are left.
        """
        tables.check()
        if tables.recount():
            self._warn_damage(f"kvcuda has mended wrong counts in the index of {self._folder}")

    def _write_files(self, reserved: dict[int, _Block]) -> dict[bytes, DiskEntry]:
        """Writes files up to the first error, and returns the entries of the complete ones."""
        written = {}
        with self._warning_on_failure(OSError):
            for number, (key, _, segments, size, encoding) in reserved.items():
                self._files.write(number, segments)
                written[key] = DiskEntry(
                    key, number, size, encoding, checksum(key, encoding, segments)
                )
        self._remove(list(reserved)[len(written) :])  # At once: the index may need the space.
        return written

    def _remove(self, numbers: Collection[int]) -> list[int]:
        """Returns the numbers whose files are gone. The rest keep their rows, for a later try."""
        if stuck := self._files.remove(numbers):
            self._warn_stuck(f"kvcuda cannot remove a block's file: {next(iter(stuck.values()))}")
        return [number for number in numbers if number not in stuck]

    def _publish(
        self,
        keys: list[bytes],
        reserved: dict[int, _Block],
        written: dict[bytes, DiskEntry],
        removed: list[int],
    ) -> Container[bytes]:
        """Ends the reservation, and returns those of `keys` that are now stored."""
        with self._index.changing() as tables:
            # Meanwhile others may have stored these keys, evicted a parent or replaced the index.
            stored = tables.numbers(keys)
            rows = []
            if written and tables.is_reserved(next(iter(reserved))):
                whole = (block for block in reserved.values() if block.key in written)
                for key, parent, *_ in _new_blocks(whole, stored):
                    rows.append((written[key], None if parent is None else stored[parent]))
                    stored[key] = written[key].number
            tables.publish(rows)
            unused = list(reserved.keys() - stored.values())
            tables.release(removed + self._remove(unused))
        self.last_nbytes -= sum(reserved[number].size for number in unused)
        return stored

    def _tidy(self) -> None:
        """Removes the files of dropped blocks, and evicts down to the budget."""
        while True:
            with self._index.changing() as tables:
                self.last_nbytes = self._sweep(tables).nbytes
                evicted = tables.evict(self.last_nbytes - self._budget_bytes, spare_used=None)
            if not evicted:
                return
            self.num_evictions += len(evicted)

    def _sweep(self, tables: IndexTables) -> IndexState:
        """Removes the files of dropped blocks and killed writers. Returns the state after that."""
        state = tables.state()
        if not state.has_loose:
            return state
        loose = tables.loose()
        if any(loose.values()) and self._files.has_writers():
            loose = {number: reserved for number, reserved in loose.items() if not reserved}
        tables.release(removed := self._remove(loose))
        if len(loose) - len(removed) >= MAX_STUCK:
            raise OSError(f"{len(loose) - len(removed)} of its files cannot be removed")
        return tables.state()

    def _note_dropped(self, keys: list[bytes]) -> None:
        if self.listener:
            self.listener.removed(keys)

    def _remove_strays(self) -> None:
        """Removes the files of an index that is lost."""
        self._files.make_folder()
        if strays := self._files.numbers():
            self._warn_damage(f"kvcuda is emptying {self._folder}: its index is lost")
            self._remove(strays)

    @contextmanager
    def _warning_on_failure(self, *failures: type[Exception]) -> Iterator[None]:
        """Turns a corrupt index, and any of `failures`, into a warning."""
        try:
            yield
        except CorruptIndex as error:
            self._warn_damage(f"kvcuda is emptying {self._folder}: its index is corrupt: {error}")
        except failures as error:
            self._warn_failure(f"kvcuda is dropping writes to {self._folder}: {error}")

    @contextmanager
    def _missing_on_failure(self) -> Iterator[None]:
        """Suppresses a lookup's failure, so that it misses. Warns unless the cause is transient."""
        try:
            with self._warning_on_failure():
                yield
        except FAILURES as error:
            if not _is_transient(error):
                self._warn_failure(f"kvcuda cannot read the index of {self._folder}: {error}")

    def _check_folder(self) -> None:
        unreadable = suppress(OSError, sqlite3.OperationalError)
        with closing(self._index), unreadable, self._warning_on_failure(), self._index.reading():
            pass  # Refuses an unknown format before anything is created.
        try:
            self._files.make_folder()
            tempfile.TemporaryFile(dir=self._folder / BLOCKS_NAME).close()
            tempfile.TemporaryFile(dir=self._folder).close()
        except OSError as error:
            cause = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise OSError(error.errno, f"cannot store blocks in {self._folder}: {cause}") from error


def _is_transient(error: Exception) -> bool:
    """Whether the index is only being made or changed, or the process is out of descriptors."""
    if isinstance(error, OSError):
        return error.errno in TRANSIENT_ERRORS or isinstance(error, FileNotFoundError)
    return getattr(error, "sqlite_errorcode", None) in (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_CANTOPEN,
    )


def _blocks_of(write: StoreWrite) -> list[_Block]:
    keys, first, blocks, encoding = write
    return [
        _Block(keys[i], keys[i - 1] if i else None, segments, size_of(segments), encoding)
        for i, segments in enumerate(blocks, first)
    ]


def _new_blocks(
    blocks: Iterable[_Block], stored: Container[bytes], free_bytes: float = math.inf
) -> list[_Block]:
    """The blocks that can be added, in order: each is absent, fits, and follows its parent."""
    new: dict[bytes, _Block] = {}
    for block in blocks:
        is_absent = block.key not in stored and block.key not in new
        has_parent = block.parent is None or block.parent in stored or block.parent in new
        if is_absent and has_parent and block.size <= free_bytes:
            new[block.key] = block
            free_bytes -= block.size
    return list(new.values())


def _count_stored(chain: list[_Block], stored: Container[bytes]) -> int:
    return next((i for i, block in enumerate(chain) if block.key not in stored), len(chain))
