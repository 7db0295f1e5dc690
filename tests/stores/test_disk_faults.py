"""Damaged blocks and indexes, and errors of the file system."""

import errno
import os
import resource
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kvcuda.stores import _disk_index
from kvcuda.stores._disk import BLOCKS_NAME, INDEX_NAME
from kvcuda.stores._store import PACKED

from .helpers import (
    SIZE,
    before_call,
    buffer,
    chain,
    depth,
    into,
    limited,
    load,
    on_disk,
    one_warning,
    path_of,
    put,
    sql,
)


def flip(path, other):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def swap(path, other):
    ours, theirs = path.read_bytes(), other.read_bytes()
    path.write_bytes(theirs)
    other.write_bytes(ours)


DAMAGE = {
    "truncated": lambda path, other: os.truncate(path, 1000),
    "emptied": lambda path, other: os.truncate(path, 0),
    "extended": lambda path, other: os.truncate(path, 2 * SIZE),
    "flipped": flip,
    "deleted": lambda path, other: path.unlink(),
    "swapped": swap,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_the_third_of_4_blocks(open_disk, folder, damage):
    disk, keys = open_disk(), chain("abcd")
    with one_warning("damaged block"):
        for _ in range(2):
            assert put(disk, keys) == load(disk, keys) == 4
            DAMAGE[damage](*(path_of(folder, entry) for entry in disk.find(keys[2:])))
            assert load(disk, keys) == depth(disk, keys, 4) == 2
            assert disk.find(keys[3:]) == []
            assert disk.nbytes == on_disk(folder) == 2 * SIZE


@pytest.mark.parametrize(
    ("change", "name"), [(f"key = x'{chain('b')[0].hex()}'", "b"), (f"encoding = {PACKED}", "a")]
)
def test_the_checksum_is_tied_to_the_key_and_the_encoding(open_disk, folder, change, name):
    disk = open_disk()
    put(disk, chain("a"))
    sql(folder, f"UPDATE blocks SET {change}")
    with one_warning("checksum"):
        assert load(disk, chain(name)) == 0


def test_16_threads_meet_damage_at_once(open_disk, folder):
    disk, keys = open_disk(64), chain(range(64))
    put(disk, keys)
    entries = disk.find(keys)
    for entry in entries[20:]:
        flip(path_of(folder, entry), None)
    with one_warning("damaged block"), ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda entry: disk.read(entry, into(buffer())), entries))
    assert results == [True] * 20 + [False] * 44
    assert depth(disk, keys, 64) * SIZE == disk.nbytes == on_disk(folder) == 20 * SIZE


def test_an_evicted_entry_is_not_damage(open_disk):
    disk, other = open_disk(1), open_disk(1)
    put(disk, chain("a"))
    [stale] = disk.find(chain("a"))
    for name in "ba":
        put(other, chain(name))
        assert not disk.read(stale, into(buffer()))
    assert load(disk, chain("a")) == 1


def overwrite(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * (path.stat().st_size - offset))


INDEX_DAMAGE = {
    "header": lambda path: overwrite(path, 0),
    "pages": lambda path: (sql(path.parent, "VACUUM"), overwrite(path, 4096)),
    "truncated": lambda path: os.truncate(path, 5000),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": lambda path: path.unlink(),
    "no table": lambda path: sql(path.parent, "DROP TABLE blocks"),
}


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("damage", INDEX_DAMAGE)
def test_a_corrupt_index_starts_afresh(open_disk, folder, damage, while_open):
    disk, bystander, keys = open_disk(), open_disk(), chain("abc")
    for _ in range(9):  # SQLite trusts its cache if the new index has the old count of changes.
        assert put(disk, keys) == load(bystander, keys) == 3
    foreign = [folder / "notes.txt", folder / f"{0:016x}.kv", folder / BLOCKS_NAME / "notes.kv"]
    for path in foreign:
        path.touch()
    INDEX_DAMAGE[damage](folder / INDEX_NAME)
    with one_warning("its index is (corrupt|lost)"):
        disk = disk if while_open else open_disk()
        assert depth(disk, keys, 3) == load(disk, keys) == 0
        assert put(disk, chain("xy")) == 2
    assert load(bystander, chain("xy")) == 2
    assert disk.nbytes == on_disk(folder) == 2 * SIZE
    assert all(path.exists() for path in foreign)


def test_opening_mends_a_wrong_total(open_disk, folder):
    put(open_disk(), chain("ab"))
    sql(folder, "UPDATE state SET nbytes = 1 << 40")
    disk = open_disk()
    assert (disk.nbytes, load(disk, chain("ab"))) == (2 * SIZE, 2)


def test_the_folder_is_removed_while_open(open_disk, folder):
    disk = open_disk()
    assert put(disk, chain("ab")) == load(disk, chain("ab")) == 2
    shutil.rmtree(folder)
    assert load(disk, chain("ab")) == disk.nbytes == 0
    assert put(disk, chain("ab")) == load(disk, chain("ab")) == 2


def test_enospc_in_the_middle_of_a_block(open_disk, folder, monkeypatch):
    def fill_up(fd, *_):
        os.ftruncate(fd, 100)
        raise OSError(errno.ENOSPC, "No space left on device")

    disk, keys = open_disk(), chain("abcd")
    with one_warning("dropping writes.*No space"):
        for nth in 3, 1:
            before_call(monkeypatch.setattr, "pwritev", nth, fill_up)
            assert put(disk, keys) == load(disk, keys) == 2
            assert disk.nbytes == on_disk(folder) == 2 * SIZE
    assert put(disk, keys) == load(disk, keys) == 4


def test_neither_a_block_nor_the_index_can_be_written(open_disk, folder, monkeypatch):
    disk, keys = open_disk(size=1000), chain("abcde")
    put(disk, keys[:2], size=1000)
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    lower = lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard))  # noqa: E731
    before_call(monkeypatch.setattr, "pwritev", 2, lower)
    with one_warning("dropping writes"), limited(resource.RLIMIT_FSIZE, soft):
        stored = put(disk, keys, size=1000)
    assert stored == load(disk, keys, 1000) == 2
    assert on_disk(folder) == 3000  # The whole file awaits the next write; the partial one is gone.
    assert put(disk, keys, size=1000) == load(disk, keys, 1000) == 5
    assert disk.nbytes == on_disk(folder) == 5000


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOMEM])
def test_a_passing_error_on_read_loses_nothing(open_disk, monkeypatch, code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    disk, keys = open_disk(), chain("abcd")
    put(disk, keys)
    before_call(monkeypatch.setattr, "open", 3, fail)
    assert load(disk, keys) == 2
    assert load(disk, keys) == 4


def test_a_process_out_of_descriptors_loses_nothing(open_disk):
    disk, keys = open_disk(), chain("abcd")
    put(disk, keys[:3])
    with one_warning("dropping writes"), limited(resource.RLIMIT_NOFILE, 0):
        results = load(disk, keys), put(disk, keys, 3)
    assert results == (0, 0)
    assert load(disk, keys) == 3
    assert put(disk, keys, 3) == 1


def test_a_locked_index_delays_no_lookup_for_long(open_disk, folder, monkeypatch):
    monkeypatch.setattr(_disk_index, "WRITE_WAIT_SECONDS", 0.01)
    disk, keys = open_disk(), chain("ab")
    put(disk, keys)
    with closing(sqlite3.connect(folder / INDEX_NAME, isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        assert depth(disk, keys, 2) == 2
        with one_warning("dropping writes.*locked"):
            assert put(disk, chain("x")) == 0
        db.execute("ROLLBACK")
        db.execute("BEGIN EXCLUSIVE")
        began = time.monotonic()
        assert depth(disk, keys, 2) == 0
        assert time.monotonic() - began < 2
    assert put(disk, chain("x")) + load(disk, keys) == 3
