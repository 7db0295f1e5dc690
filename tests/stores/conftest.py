import sqlite3
import warnings
from functools import partial

import pytest

from kvcuda.stores._disk import Disk

from .helpers import SIZE


@pytest.fixture(autouse=True)
def no_other_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        yield
    assert [str(w.message) for w in caught if w.category is RuntimeWarning] == []


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a store?#%41"


@pytest.fixture
def open_disk(folder):
    disks = []

    def open_disk(blocks=10, size=SIZE):
        disks.append(Disk(folder, blocks * size, size))
        return disks[-1]

    yield open_disk
    for disk in disks:
        disk.close()


@pytest.fixture
def statements(monkeypatch):
    """The SQL of the connections that are made from now on."""
    seen = []

    class Connection(sqlite3.Connection):
        def execute(self, statement, *parameters):
            seen.append(statement)
            return super().execute(statement, *parameters)

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Connection))
    return seen
