"""The disk tier's index, a SQLite database. docs/internals/disk-format.md explains it."""

from __future__ import annotations

import logging
import os
import secrets
import sqlite3
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

APPLICATION_ID = int.from_bytes(b"KVCU")
VERSION = 2
READ_WAIT_SECONDS = 0.2  # A reader waits only while a writer commits.
WRITE_WAIT_SECONDS = 10.0
VALUES_PER_STATEMENT = 896  # SQLite before 3.32 binds at most 999.
ROWS_PER_STATEMENT = VALUES_PER_STATEMENT // 8  # The widest table has 8 columns.

SCHEMA = (
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
    "CREATE TABLE state (nbytes INTEGER NOT NULL, clock INTEGER NOT NULL)",
    """CREATE TABLE loose (
        number INTEGER PRIMARY KEY, size INTEGER NOT NULL, reserved INTEGER NOT NULL)""",
    """CREATE TABLE blocks (
        number INTEGER PRIMARY KEY, key BLOB NOT NULL UNIQUE, parent INTEGER,
        size INTEGER NOT NULL, crc INTEGER NOT NULL, used INTEGER NOT NULL,
        children INTEGER NOT NULL DEFAULT 0, encoding INTEGER NOT NULL DEFAULT 0)""",
    "CREATE INDEX by_parent ON blocks (parent)",
    "CREATE INDEX leaves ON blocks (used) WHERE children = 0",
    """CREATE TRIGGER reserved AFTER INSERT ON loose BEGIN
        UPDATE state SET nbytes = nbytes + new.size;
    END""",
    """CREATE TRIGGER released AFTER DELETE ON loose BEGIN
        UPDATE state SET nbytes = nbytes - old.size;
    END""",
    """CREATE TRIGGER published AFTER INSERT ON blocks BEGIN
        UPDATE state SET nbytes = nbytes + new.size;
        UPDATE blocks SET children = children + 1 WHERE number = new.parent;
        DELETE FROM loose WHERE number = new.number;
    END""",
    """CREATE TRIGGER dropped AFTER DELETE ON blocks BEGIN
        UPDATE state SET nbytes = nbytes - old.size;
        UPDATE blocks SET children = children - 1, used = max(used, old.used)
            WHERE number = old.parent;
        INSERT INTO loose VALUES (old.number, old.size, 0);
    END""",
)
FROM_VERSION_1 = (
    "ALTER TABLE blocks ADD COLUMN encoding INTEGER NOT NULL DEFAULT 0",
    f"PRAGMA user_version = {VERSION}",
)
WRITER_SETTINGS = (
    # An fsync or a cache spill would lock readers out for long. Surviving kill -9 needs no fsync.
    "PRAGMA synchronous = OFF",
    "PRAGMA cache_spill = OFF",
    # A statement of many rows keeps an undo log, which would otherwise overflow to a file.
    "PRAGMA temp_store = MEMORY",
)

T = TypeVar("T")
log = logging.getLogger("kvcuda.prefix")


class DiskEntry(NamedTuple):
    """A stored block. A key that is evicted and stored again gets another `number`."""

    key: bytes
    number: int
    size: int
    encoding: int
    crc: int


class IndexState(NamedTuple):
    nbytes: int
    clock: int
    has_loose: bool


class UnknownFormat(ValueError):
    """The index is another program's, or another version's."""


class CorruptIndex(Exception):
    """The index cannot be trusted. The next change starts a new one."""


class DiskIndex:
    """The database's connections, and its creation and replacement. Any thread may use it."""

    def __init__(
        self, path: Path, on_new: Callable[[], None], on_dropped: Callable[[list[bytes]], None]
    ) -> None:
        """`on_new` runs before a new index is started, while no other process can change it.

        `on_dropped` gets the keys that a change has dropped, once that is committed.
        """
        self._path, self._on_new, self._on_dropped = path, on_new, on_dropped
        self._corrupt_inode: int | None = None
        self._reader: sqlite3.Connection | None = None  # Kept open, since lookups are frequent.
        self._reader_inode: int | None = None
        self._reader_lock = threading.Lock()
        # Connections for changes that no thread is using, with their files' inodes. A thread takes
        # one out while it uses it, so threads wait for each other in SQLite, as processes do.
        self._idle_writers: deque[tuple[sqlite3.Connection, int]] = deque()

    @contextmanager
    def reading(self) -> Iterator[IndexTables]:
        """A consistent view. Raises FileNotFoundError while there is no index of this version."""
        with self._reader_lock:
            inode = self._path.stat().st_ino
            if self._reader is None or inode != self._reader_inode:  # A process replaced it.
                self._close_reader()
                self._reader, self._reader_inode = self._connect(READ_WAIT_SECONDS), inode
            try:
                with self._reader as db:
                    db.execute("BEGIN")
                    if self._check_format(db) != VERSION:
                        raise FileNotFoundError(f"{self._path} awaits its first change")
                    yield IndexTables(db)
            except Exception as error:
                self._raise_if_corrupt(error, inode)
                raise

    @contextmanager
    def changing(self) -> Iterator[IndexTables]:
        """A transaction that excludes other changes, but not readers.

        It creates a missing index, and migrates an old one.
        """
        kept = self._take_writer()
        db, inode = kept or self._open_writer()
        try:
            if not kept:
                self._set_up_writer(db)
            with db:
                db.execute("BEGIN IMMEDIATE")
                version = self._check_format(db)
                if version == 1:
                    for statement in FROM_VERSION_1:
                        db.execute(statement)
                elif version is None:
                    self._on_new()
                    for statement in SCHEMA:
                        db.execute(statement)
                    # At random, so that no number from a lost index names a file of this one.
                    db.execute("INSERT INTO state VALUES (0, ?)", [secrets.randbits(62)])
                yield (tables := IndexTables(db))
        except BaseException as error:
            db.close()  # The fault may be the connection's own, so the next change makes another.
            self._raise_if_corrupt(error, inode)
            raise
        if self._idle_writers:  # Threads seldom change the index at once, so one is enough.
            db.close()
        else:
            self._idle_writers.append((db, inode))
        if tables.dropped_keys:
            self._on_dropped(tables.dropped_keys)
        if version == 1:
            log.info("migrated %s from format version 1 to %d", self._path.parent, VERSION)

    def close(self) -> None:
        with self._reader_lock:
            self._close_reader()
        with suppress(IndexError):
            while True:
                self._idle_writers.pop()[0].close()

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
        self._reader = None

    def _take_writer(self) -> tuple[sqlite3.Connection, int] | None:
        """An idle connection and its inode, unless its file is corrupt, replaced or deleted."""
        try:
            db, inode = self._idle_writers.pop()
        except IndexError:
            return None
        # An open connection keeps its inode from being reused, so no new file can pass for it.
        with suppress(OSError):
            if self._corrupt_inode is None and os.stat(self._path).st_ino == inode:
                return db, inode
        db.close()
        return None

    def _open_writer(self) -> tuple[sqlite3.Connection, int]:
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        corrupt, self._corrupt_inode = self._corrupt_inode, None
        with suppress(FileNotFoundError):
            if self._path.stat().st_ino == corrupt:
                self._path.unlink()
        # Never open an existing file: closing it would drop the process's SQLite locks on it.
        with suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        inode = self._path.stat().st_ino
        return self._connect(WRITE_WAIT_SECONDS), inode

    def _set_up_writer(self, db: sqlite3.Connection) -> None:
        with db:  # Check the format first: another version's schema may look corrupt.
            db.execute("BEGIN")
            # A flipped bit can leave a trigger that still runs, and quietly counts wrongly.
            if self._check_format(db) == VERSION and not _has_our_schema(db):
                raise sqlite3.DatabaseError("its schema has changed")
        for statement in WRITER_SETTINGS:
            db.execute(statement)

    def _connect(self, wait_seconds: float) -> sqlite3.Connection:
        uri = f"{self._path.as_uri()}?mode=rw"  # SQLite would create it readable by all.
        return sqlite3.connect(
            uri, timeout=wait_seconds, isolation_level=None, check_same_thread=False, uri=True
        )

    def _check_format(self, db: sqlite3.Connection) -> int | None:
        """Raises unless the database is ours or blank. Returns its version, or None if blank."""
        application, version = _pragma(db, "application_id"), _pragma(db, "user_version")
        if application == version == 0 and _pragma(db, "schema_version") == 0:
            return None
        flipped_bits = (application ^ APPLICATION_ID).bit_count() + (version ^ VERSION).bit_count()
        # Our schema under a header that is one bit off is damage. But the next version may keep
        # this schema, so it is refused below. Any later version must have another schema.
        if flipped_bits == 1 and version != VERSION + 1 and _has_our_schema(db):
            raise sqlite3.DatabaseError("its header has changed")
        if application != APPLICATION_ID:
            raise UnknownFormat(f"{self._path} is another program's database; use another folder")
        if not 1 <= version <= VERSION:
            raise UnknownFormat(
                f"{self._path} has format version {version}, but this kvcuda reads versions "
                f"1 to {VERSION}; upgrade kvcuda or use another folder"
            )
        return version

    def _raise_if_corrupt(self, error: BaseException, inode: int) -> None:
        # SQLite has no checksums, so damage also shows as a missing table, a broken constraint, or
        # a message that is not text.
        match error:
            case sqlite3.ProgrammingError():
                pass
            case sqlite3.OperationalError(sqlite_errorcode=code) if not self._means_damage(code):
                pass  # Locked, full, out of descriptors and the like.
            case sqlite3.DatabaseError() | UnicodeDecodeError():
                self._corrupt_inode = inode
                raise CorruptIndex(str(error)) from error

    def _means_damage(self, code: int) -> bool:
        if code == sqlite3.SQLITE_READONLY:  # A damaged header can mark a writable file read-only.
            return os.access(self._path, os.W_OK, effective_ids=True)
        return code == sqlite3.SQLITE_ERROR


class IndexTables:
    """The queries of one transaction.

    Every file has a row at all times: in `blocks` while it is whole and its parent is there, and
    in `loose` while it is being written or awaits removal.
    """

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.dropped_keys: list[bytes] = []  # Children before their parents.

    def state(self) -> IndexState:
        query = "SELECT nbytes, clock, EXISTS (SELECT 1 FROM loose) FROM state"
        nbytes, clock, has_loose = self._integers(query)
        return IndexState(nbytes, clock, bool(has_loose))

    def live_bytes(self) -> int:
        """`nbytes` without the files that await removal, whose room a writer may have reserved."""
        query = """SELECT nbytes - (SELECT ifnull(sum(size), 0) FROM loose WHERE NOT reserved)
            FROM state"""
        return self._integers(query)[0]

    def number(self, key: bytes) -> int | None:
        row = self._db.execute("SELECT number FROM blocks WHERE key = ?", [key]).fetchone()
        return None if row is None else int(row[0])

    def numbers(self, keys: Sequence[bytes]) -> dict[bytes, int]:
        """The numbers of those keys that are stored."""
        return dict(self._for_values("SELECT key, number FROM blocks WHERE key IN ({})", keys))

    def depths(self, chains: Sequence[tuple[Sequence[bytes], int]]) -> list[int]:
        """For each `(keys, count)`, how many of `keys[:count]` are stored.

        One query settles every chain that is absent, whole, or lacks only its last block.
        """
        probes = [keys[i] for keys, n in chains for i in {0, n - 2, n - 1} if 0 <= i < n]
        stored = self.numbers(probes)

        def depth(keys: Sequence[bytes], count: int) -> int:
            if count <= 0 or keys[0] not in stored:
                return 0
            if keys[count - 1] in stored:
                return count
            if keys[count - 2] in stored:
                return count - 1
            return bisect_left(keys, True, 1, count - 2, key=lambda key: self.number(key) is None)

        return [depth(keys, count) for keys, count in chains]

    def find(self, keys: Sequence[bytes]) -> list[DiskEntry]:
        # A flipped bit can change a value's type.
        query = """SELECT key, number, CAST(ifnull(size, 0) AS INTEGER),
            CAST(ifnull(encoding, -1) AS INTEGER), crc FROM blocks WHERE key IN ({})"""
        entries: list[DiskEntry] = []
        for some in _batches(keys, VALUES_PER_STATEMENT):
            rows = {row[0]: row for row in self._for_values(query, some)}
            for key in some:
                if key not in rows:
                    return entries
                entries.append(DiskEntry._make(rows[key]))
        return entries

    def check(self) -> None:
        """Raises if SQLite finds damage. It reads the whole database."""
        if (verdict := self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(verdict)

    def recount(self) -> bool:
        """Recomputes `nbytes` and each block's `children`. Returns whether any was wrong."""
        total = """(SELECT ifnull(sum(size), 0) FROM blocks)
            + (SELECT ifnull(sum(size), 0) FROM loose)"""
        children = "(SELECT count(*) FROM blocks AS child WHERE child.parent = blocks.number)"
        statements = (
            f"UPDATE state SET nbytes = {total} WHERE nbytes IS NOT {total}",
            f"UPDATE blocks SET children = {children} WHERE children IS NOT {children}",
        )
        return sum(self._db.execute(statement).rowcount for statement in statements) > 0

    def tick(self, state: IndexState, count: int) -> range:
        """`count` unused values of the clock, for file numbers and times of use."""
        self._db.execute("UPDATE state SET clock = clock + ?", [count])
        return range(state.clock, state.clock + count)

    def touch(self, keys: Sequence[bytes], now: int) -> None:
        """Marks blocks as used. A parent inherits the time when its child is dropped."""
        self._for_values("UPDATE blocks SET used = ? WHERE key IN ({})", keys, now)

    def reserve(self, files: Sequence[tuple[int, int]]) -> None:
        """Adds a row for each number and size."""
        self._insert("loose", [(number, size, 1) for number, size in files])

    def is_reserved(self, number: int) -> bool:
        query = "SELECT 1 FROM loose WHERE number = ? AND reserved"
        return self._db.execute(query, [number]).fetchone() is not None

    def publish(self, blocks: Sequence[tuple[DiskEntry, int | None]]) -> None:
        """Adds each entry under its parent's number. Parents must come before their children."""
        # A number is the clock at the block's reservation, so it also serves as `used`.
        rows = [
            (number, key, parent, size, crc, number, 0, encoding)
            for (key, number, size, encoding, crc), parent in blocks
        ]
        self._insert("blocks", rows)

    def evict(self, nbytes: int, spare_used: int | None) -> dict[int, int]:
        """Drops the least recently used leaves until `nbytes` are free. Returns sizes by number.

        It spares the blocks that were touched at `spare_used`, and so their ancestors.
        """
        query = """SELECT number, CAST(ifnull(size, 0) AS INTEGER), key FROM blocks
            WHERE children = 0 AND used IS NOT ? ORDER BY used LIMIT 1"""
        sizes = {}
        while nbytes > 0 and (leaf := self._db.execute(query, [spare_used]).fetchone()):
            number, size, key = leaf
            if not self._db.execute("DELETE FROM blocks WHERE number = ?", [number]).rowcount:
                raise sqlite3.DatabaseError("a leaf has no row")
            sizes[number] = size
            self.dropped_keys.append(key)
            nbytes -= size
        return sizes

    def drop(self, number: int) -> None:
        """Drops a block and its descendants."""
        query = """WITH RECURSIVE family (number) AS (
                VALUES (?)
                UNION SELECT blocks.number FROM blocks, family WHERE parent = family.number
            ) SELECT number, key FROM family JOIN blocks USING (number) ORDER BY number DESC"""
        family = self._db.execute(query, [number]).fetchall()
        self._db.executemany("DELETE FROM blocks WHERE number = ?", [row[:1] for row in family])
        self.dropped_keys += (key for _, key in family)

    def loose(self) -> dict[int, bool]:
        """Whether each loose file is reserved, by number."""
        return dict(self._db.execute("SELECT number, reserved FROM loose"))

    def release(self, numbers: Sequence[int]) -> None:
        self._for_values("DELETE FROM loose WHERE number IN ({})", numbers)

    def _integers(self, query: str) -> tuple[int, ...]:
        row: tuple[Any, ...] | None = self._db.execute(query).fetchone()
        if row is None or set(map(type, row)) != {int}:
            raise sqlite3.DatabaseError("the table `state` lacks its numbers")
        return row

    def _for_values(self, statement: str, values: Sequence[object], *first: object) -> list[Any]:
        """Runs a statement with `values` in place of its `{}`, after the parameters `first`."""
        rows = []
        for some in _batches(values, VALUES_PER_STATEMENT):
            rows += self._db.execute(statement.format(_marks(some)), [*first, *some]).fetchall()
        return rows

    def _insert(self, table: str, rows: Sequence[tuple[object, ...]]) -> None:
        """Many rows a statement, since `executemany` gives up the GIL for each row."""
        for some in _batches(rows, ROWS_PER_STATEMENT):
            marks = ",".join([f"({_marks(some[0])})"] * len(some))
            values = [value for row in some for value in row]
            self._db.execute(f"INSERT INTO {table} VALUES {marks}", values)


def _has_our_schema(db: sqlite3.Connection) -> bool:
    query = "SELECT CAST(sql AS BLOB) FROM sqlite_master WHERE name NOT LIKE 'sqlite%'"
    found = {b"".join((text or b"").split()) for (text,) in db.execute(query)}
    return found == {b"".join(each.encode().split()) for each in SCHEMA if "PRAGMA" not in each}


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def _marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))
