import hashlib
import os
import resource
import sqlite3
import threading
from contextlib import closing, contextmanager
from unittest import mock

import numpy as np
import pytest

from kvcuda.stores._disk import BLOCKS_NAME, INDEX_NAME
from kvcuda.stores._store import RAW, StoreWrite

SIZE = 4096


def chain(names):
    """One key for each element of `names`."""
    keys = [b""]
    for name in names:
        keys.append(hashlib.sha256(keys[-1] + str(name).encode()).digest())
    return keys[1:]


def buffer(size=SIZE, offset=0):
    raw = np.full(size + 8192, 0xA5, np.uint8)
    start = -raw.ctypes.data % 4096 + offset
    return raw[start : start + size]


def content(key, size=SIZE, offset=0):
    block = buffer(size, offset)
    block[:] = np.frombuffer(hashlib.shake_128(key).digest(size), np.uint8)
    return block


def write_of(keys, first=0, size=SIZE, encoding=RAW):
    return StoreWrite(keys, first, [[content(key, size)] for key in keys[first:]], encoding)


def put(disk, keys, first=0, size=SIZE, encoding=RAW):
    return disk.write([write_of(keys, first, size, encoding)])[0]


def into(*pieces):
    return lambda encoding, size: pieces


def load(disk, keys, size=None):
    """How many leading blocks load. Each that does must be exact."""
    entries = disk.find(keys)
    for i, entry in enumerate(entries):
        is_absurd = not 0 <= entry.size < 1 << 26  # A host cache refuses those too.
        if is_absurd or not disk.read(entry, into(out := buffer(size or entry.size))):
            return i
        assert out.tobytes() == content(keys[i], len(out)).tobytes()
    return len(entries)


def path_of(folder, entry):
    return folder / BLOCKS_NAME / f"{entry.number:016x}.kv"


def on_disk(folder):
    return sum(path.stat().st_size for path in (folder / BLOCKS_NAME).glob("*.kv"))


def sql(folder, statement, *values):
    with closing(sqlite3.connect(folder / INDEX_NAME, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


@contextmanager
def one_warning(match):
    with pytest.warns(RuntimeWarning, match=match) as caught:
        yield
    assert len(caught) == 1


@contextmanager
def limited(which, limit):
    before = resource.getrlimit(which)
    resource.setrlimit(which, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(which, before)


def refusing_threads():
    """A patch under which no thread starts, as in a process that has too many."""
    error = RuntimeError("can't start new thread")
    return mock.patch.object(threading.Thread, "start", side_effect=error)


def before_call(patch, name, nth, action):
    """Runs `action` with the arguments of the nth call of os.`name`, just before that call."""
    real, calls = getattr(os, name), []

    def wrapper(*args):
        calls.append(None)
        if len(calls) == nth:
            action(*args)
        return real(*args)

    patch(os, name, wrapper)


def depth(disk, keys, count, used=False):
    return disk.depths([(keys, count)], used=used)[0]
