"""Folders of every version of the disk format keep opening."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest

from kvcuda.stores import _disk_index
from kvcuda.stores._disk import INDEX_NAME, Disk
from kvcuda.stores._store import PACKED, RAW

from .helpers import SIZE, chain, load, one_warning, put, sql

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_of_the_format_stays_readable(open_disk, folder, caplog, version):
    shutil.copytree(DATA / f"disk_v{version}", folder)
    with caplog.at_level(logging.INFO, "kvcuda.prefix"):
        disk, _ = open_disk(5, 64), open_disk(5, 64)
    assert caplog.text.count("from format version 1 to 2") == (version == 1)
    assert sql(folder, "PRAGMA user_version") == [(2,)]
    last = RAW if version == 1 else PACKED
    assert [entry.encoding for entry in disk.find(chain("abc"))] == [RAW, RAW, last]
    assert (load(disk, chain("abc"), 64), load(disk, chain("ax"), 64), disk.nbytes) == (3, 2, 256)
    assert put(disk, chain("yz"), size=64) == 2
    assert (load(disk, chain("abc"), 64), load(disk, chain("ax"), 64), disk.nbytes) == (2, 2, 320)


def test_a_migrated_index_is_like_a_new_one(open_disk, folder, tmp_path):
    shutil.copytree(DATA / "disk_v1", folder)
    open_disk()
    Disk(new := tmp_path / "new", SIZE, SIZE).close()
    for query in "PRAGMA table_info(blocks)", "SELECT type, name FROM sqlite_master":
        assert sql(folder, query) == sql(new, query)


def test_a_migration_that_fails_changes_nothing_and_is_tried_again(open_disk, folder, monkeypatch):
    shutil.copytree(DATA / "disk_v1", folder)
    before = (folder / INDEX_NAME).read_bytes()
    with monkeypatch.context() as patch, one_warning("dropping writes.*No space"):
        patch.setattr(
            _disk_index.IndexTables, "recount", Mock(side_effect=OSError("No space left"))
        )
        disk = open_disk()
    assert (load(disk, chain("abc")), (folder / INDEX_NAME).read_bytes()) == (0, before)
    assert (put(disk, chain("z")), load(disk, chain("abc"))) == (1, 3)


def test_many_open_a_folder_of_version_1_at_once(open_disk, folder):
    shutil.copytree(DATA / "disk_v1", folder)
    with ThreadPoolExecutor(4) as pool:
        disks = list(pool.map(open_disk, [10] * 4))
    assert [load(disk, chain("abc")) for disk in disks] == [3] * 4
