"""Opening a disk, and writing and reading its blocks."""

import errno
import os
import stat
import tempfile
from collections import Counter
from fcntl import F_GETFL, fcntl

import pytest

from kvcuda.stores import _disk_index
from kvcuda.stores._disk import INDEX_NAME, Disk
from kvcuda.stores._store import PACKED, RAW, StoreWrite

from .helpers import (
    SIZE,
    buffer,
    chain,
    content,
    depth,
    into,
    load,
    one_warning,
    path_of,
    put,
    sql,
)


def takes_o_direct(folder):
    try:
        os.close(os.open(folder / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        return False
    return True


@pytest.mark.parametrize(
    ("size", "offset", "direct"),
    [(2 << 20, 0, True), (SIZE, 2, False), (18432, 0, False), (1, 0, False)],
)
def test_round_trip(open_disk, folder, monkeypatch, size, offset, direct):
    keys, opened, real = chain("abc"), [], os.open
    disk = open_disk(size=size)
    monkeypatch.setattr(os, "open", lambda *args: opened.append(args) or real(*args))
    assert disk.write(
        [StoreWrite(keys, 0, [[content(key, size, offset)] for key in keys], RAW)]
    ) == [3]
    disk.close()
    monkeypatch.undo()
    assert any(args[1] & os.O_DIRECT for args in opened) == direct

    disk = open_disk(size=size)
    for key, entry in zip(keys, disk.find(keys), strict=True):
        out = buffer(size, offset)
        assert disk.read(entry, into(out))
        assert out.tobytes() == path_of(folder, entry).read_bytes() == content(key, size).tobytes()
        out[:] = 0xA5
        assert (out.base == 0xA5).all()


@pytest.mark.parametrize("offset", [0, 16])
@pytest.mark.parametrize("sizes", [(20 * SIZE, 1), (70_000,), (70_000, 3_728), (70_000, 20_000)])
def test_a_block_in_pieces_passes_the_page_cache_by(open_disk, folder, monkeypatch, sizes, offset):
    def spy(name, real):
        def call(fd, views, at):
            moved[name, bool(fcntl(fd, F_GETFL) & os.O_DIRECT)] += (count := real(fd, views, at))
            return count

        return call

    disk, [key], size, moved = open_disk(100), chain("a"), sum(sizes), Counter()
    if not takes_o_direct(folder):
        pytest.skip("the file system refuses O_DIRECT")
    for name in "preadv", "pwritev":
        monkeypatch.setattr(os, name, spy(name, getattr(os, name)))
    block = [content(bytes(i), nbytes, offset) for i, nbytes in enumerate(sizes)]
    out = [buffer(nbytes, offset) for nbytes in sizes]
    assert disk.write([StoreWrite([key], 0, [block], PACKED)]) == [1]
    [entry] = disk.find([key])
    assert (entry.size, entry.encoding, disk.read(entry, into(*out))) == (size, PACKED, True)
    assert b"".join(out) == b"".join(block) == path_of(folder, entry).read_bytes()
    assert (moved["preadv", True], moved["pwritev", True]) == (size, size - size % 4096)
    for piece in out:
        piece[:] = 0xA5
        assert (piece.base == 0xA5).all()


@pytest.mark.parametrize("size", [SIZE, 70_000])
@pytest.mark.parametrize("refuser", ["open", "transfer"])
def test_a_file_system_that_refuses_o_direct(open_disk, monkeypatch, refuser, size):
    refusals = []

    def refuse(name, flags_of):
        real = getattr(os, name)

        def wrapper(*args, **options):
            if flags_of(*args) & os.O_DIRECT:
                refusals.append(name)
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(*args, **options)

        monkeypatch.setattr(os, name, wrapper)

    writer, reader = open_disk(size=size), open_disk(size=size)
    if refuser == "open":
        refuse("open", lambda path, flags, *_: flags)
    else:
        for name in "preadv", "pwritev":
            refuse(name, lambda fd, *_: fcntl(fd, F_GETFL))
    assert put(writer, chain("abc"), size=size) == load(reader, chain("abc")) == 3
    assert len(refusals) <= 2  # Each asks once.


def test_short_reads_and_writes_are_continued(open_disk, monkeypatch):
    for name in "preadv", "pwritev":
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, v, at, real=real: real(fd, [v[0][:999]], at))
    disk = open_disk(size=18432)
    assert put(disk, chain("ab"), size=18432) == load(disk, chain("ab"), 18432) == 2


def test_a_long_chain_is_found_from_anywhere(open_disk):
    disk, keys = open_disk(2000, 8), chain(range(1200))
    assert put(disk, keys[:1100], size=8) == 1100
    assert [entry.key for entry in disk.find(keys[7:])] == keys[7:1100]
    assert len(disk.find([*keys[:600], bytes(32), *keys[600:]])) == 600
    assert [depth(disk, keys, count) for count in (0, 1, 1099, 1200)] == [0, 1, 1099, 1100]


def test_no_memory_to_read_into_loses_nothing_but_an_impossible_size_is_damage(open_disk):
    def read(error):
        def room(encoding, size):
            raise error(f"no room for {size} bytes")

        return disk.read(disk.find(keys)[1], room)

    disk, keys = open_disk(), chain("abc")
    put(disk, keys)
    assert (read(MemoryError), load(disk, keys)) == (False, 3)
    with one_warning("damaged block.*no room for 4096 bytes"):
        assert (read(ValueError), load(disk, keys)) == (False, 1)


def test_everything_is_private(open_disk, folder):
    umask = os.umask(0)
    try:
        put(open_disk(), chain("ab"))
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.rglob("*")]]
    assert sorted(modes) == [0o600] * 3 + [0o700] * 2


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (["CREATE TABLE accounts (name)"], "another program's database"),
        (["PRAGMA application_id = 7", "PRAGMA user_version = 1"], "another program's database"),
        (
            [f"PRAGMA application_id = {_disk_index.APPLICATION_ID}", "PRAGMA user_version = 3"],
            "version 3, but this kvcuda reads versions 1 to 2",
        ),
    ],
)
def test_an_unknown_database_is_left_untouched(open_disk, folder, statements, message):
    folder.mkdir()
    for statement in statements:
        sql(folder, statement)
    before = (folder / INDEX_NAME).read_bytes()
    with pytest.raises(ValueError, match=message):
        open_disk()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {INDEX_NAME: before}


def test_bad_arguments(folder):
    with pytest.raises(ValueError, match="disk_bytes is 4095, but one block takes 4096"):
        Disk(folder, SIZE - 1, SIZE)
    with pytest.raises(ValueError, match="disk is empty"):
        Disk("", SIZE, SIZE)
    folder.touch()
    with pytest.raises(OSError, match=r"cannot store blocks in .*a store.*Not a directory"):
        Disk(folder, SIZE, SIZE)


def test_an_unwritable_folder():
    user = os.geteuid()
    os.seteuid(user or 65534)  # Root may write anywhere.
    try:
        with tempfile.TemporaryDirectory() as folder:
            Disk(folder, SIZE, SIZE).close()
            os.chmod(folder, 0o500)
            with pytest.raises(PermissionError, match="cannot store blocks in"):
                Disk(folder, SIZE, SIZE)
    finally:
        os.seteuid(user)
