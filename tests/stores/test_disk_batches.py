"""The disk's calls that take many chains at once."""

import errno
import os
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from kvcuda.stores._disk import INDEX_NAME, Disk
from kvcuda.stores._store import PACKED, RAW, StoreWrite

from .helpers import (
    SIZE,
    before_call,
    chain,
    content,
    depth,
    load,
    on_disk,
    one_warning,
    put,
    sql,
    write_of,
)


class Watched:
    """Keys that note which of them were read. They cannot be sliced or iterated."""

    __iter__ = None

    def __init__(self, keys):
        self.keys, self.read = keys, set()

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        self.read.add(int(index))
        return self.keys[index]


def test_forks_twins_and_parents_from_the_same_call(open_disk, folder):
    disk = open_disk()
    writes = [
        write_of(chain("ab")),
        write_of(chain("abc"), encoding=PACKED),
        write_of(chain("ab"), 1),
        write_of(chain("abcd"), 3),
        write_of(chain("ax"), 1),
        write_of(chain("yz"), 1),  # Its parent is nowhere.
        write_of(chain("ab"), 2),
    ]
    assert disk.write(writes) == [2, 3, 1, 1, 1, 0, 0]
    assert [load(disk, chain(names)) for names in ("abcd", "ax")] == [4, 2]
    assert [entry.encoding for entry in disk.find(chain("abcd"))] == [RAW, RAW, PACKED, RAW]
    assert disk.nbytes == on_disk(folder) == 5 * SIZE


def test_calls_with_nothing_in_them(open_disk):
    disk = open_disk()
    assert disk.write([]) == disk.depths([], used=True) == disk.contains([]) == []
    assert disk.write([write_of([])]) == disk.depths([([], 3)], used=True) == [0]


def test_a_call_takes_two_transactions_also_when_it_evicts(open_disk, folder, statements):
    disk, keys = open_disk(1000, 8), [chain([i])[0] for i in range(2000)]
    for some in keys[:1000], keys[1000:]:
        statements.clear()
        assert disk.write([write_of([key], size=8) for key in some]) == [1] * 1000
        assert statements.count("BEGIN IMMEDIATE") == 2
        statements.clear()
        assert disk.contains(keys) == [key in some for key in keys]
        assert disk.depths([([key], 1) for key in some], used=True) == [1] * 1000
        assert (statements.count("BEGIN IMMEDIATE"), len(statements) < 40) == (1, True)
    assert disk.nbytes == on_disk(folder) == 8 * load(disk, keys[1000:]) == 8000


def test_a_chain_that_gains_a_block_is_read_only_at_its_ends(open_disk):
    disk, keys = open_disk(2000, 8), chain(range(1100))
    put(disk, keys[:1000], size=8)
    assert disk.depths([(watched := Watched(keys), 1001)], used=True) == [1000]
    assert disk.write([StoreWrite(watched, 1000, [[content(keys[1000], 8)]], RAW)]) == [1]
    assert depth(disk, watched, 1001) == 1001
    assert watched.read == {0, 999, 1000}


def test_depths_at_every_count(open_disk):
    disk, keys = open_disk(), chain(range(9))
    for stored in range(9):
        put(disk, keys[:stored])
        assert disk.depths([(keys, n) for n in range(11)]) == [min(n, stored) for n in range(11)]


def test_eviction_spares_every_parent_and_stored_block_of_the_call(open_disk):
    disk = open_disk(5)
    for name in "abcde":
        put(disk, chain(name))
    writes = [write_of(chain("axyz"), 1), write_of(chain("bx"), 1), write_of(chain("c"))]
    assert disk.write(writes) == [2, 0, 1]
    assert [load(disk, chain(names)) for names in ("axyz", "bx", *"cde")] == [3, 1, 1, 0, 0]


def test_a_failed_file_keeps_the_blocks_before_it(open_disk, folder, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    disk = open_disk()
    put(disk, chain("z"))
    before_call(monkeypatch.setattr, "pwritev", 4, fail)
    with one_warning("dropping writes.*No space"):
        assert disk.write([write_of(chain(n)) for n in ("ab", "cd", "e", "z")]) == [2, 1, 0, 1]
    assert disk.nbytes == on_disk(folder) == 4 * SIZE


def test_another_writer_evicts_one_parent_of_the_call_meanwhile(open_disk, folder, monkeypatch):
    def evict(*_):
        depth(other, chain("b"), 1, used=True)
        put(other, chain("z"))

    disk, other = open_disk(5), open_disk(5)
    disk.write([write_of(chain("a")), write_of(chain("b"))])
    before_call(monkeypatch.setattr, "pwritev", 1, evict)
    writes = [write_of(chain("ax"), 1), write_of(chain("bx"), 1), write_of(chain("axy"), 2)]
    assert disk.write(writes) == [0, 1, 0]
    assert disk.nbytes == on_disk(folder) == 3 * SIZE


def test_lookups_miss_without_an_index(open_disk, folder):
    disk, keys = open_disk(), chain("ab")
    put(disk, keys)
    os.unlink(folder / INDEX_NAME)
    assert disk.depths([(keys, 1), (keys, 2)], used=True) == [0, 0]
    assert disk.contains(keys) == [False, False]


chains = st.text("abc", min_size=1, max_size=4).map(chain)
writes = st.tuples(chains, st.just(0) | st.integers(0, 3), st.sampled_from([8, 8, 16]))
calls = st.tuples(st.lists(writes, max_size=6), st.lists(st.tuples(chains, st.integers(0, 5))))


@settings(max_examples=settings.default.max_examples // 2)
@given(st.integers(1, 8), st.lists(calls, min_size=5, max_size=12))
def test_mixes_of_chains_under_a_tight_budget(budget, calls):
    """The model leaves open only which of two equally recent blocks is evicted first."""
    paths, sizes, used = {}, {}, {}  # By key: its chain, its size, and when it was last used.

    def add(writes, sizes, room):
        """Stores one block after another in `sizes`."""
        for keys, first, blocks, _ in writes:
            for i, [block] in enumerate(blocks, first):
                if keys[i] not in sizes and (i == 0 or keys[i - 1] in sizes) and len(block) <= room:
                    paths[keys[i]], sizes[keys[i]] = keys[: i + 1], len(block)
                    room -= len(block)

    with tempfile.TemporaryDirectory() as name:
        folder, budget = Path(name), budget * 8
        disk = Disk(folder, budget, 8)
        for now, (specs, lookups) in enumerate(calls):
            specs = [(keys, min(first, len(keys)), size) for keys, first, size in specs]
            named = [key for keys, first, _ in specs for key in keys[max(first - 1, 0) :]]
            spared = {key for last in named if last in sizes for key in paths[last]}
            # Twins have one size, so that it does not matter which of them is stored.
            size_of = {key: size for keys, _, size in specs for key in keys}
            writes = [
                StoreWrite(keys, first, [[content(key, size_of[key])] for key in keys[first:]], RAW)
                for keys, first, _ in specs
            ]
            add(writes, wanted := dict(sizes), float("inf"))
            counts = disk.write(writes)

            stored = {key for (key,) in sql(folder, "SELECT key FROM blocks")}
            evicted, kept = sizes.keys() - stored, (sizes.keys() & stored) - spared
            assert not evicted & spared
            assert all(used[gone] <= used[key] for gone in evicted for key in kept)
            excess = sum(wanted.values()) - budget - sum(map(sizes.get, evicted))
            assert excess <= 0 or not kept  # It evicts enough,
            assert not evicted or -excess < max(map(sizes.get, evicted))  # and no more.
            sizes = {key: size for key, size in sizes.items() if key in stored}
            add(writes, sizes, budget - sum(sizes.values()))
            assert stored == sizes.keys()
            assert counts == [len(stored.intersection(w.keys[w.first :])) for w in writes]
            assert disk.nbytes == on_disk(folder) == sum(sizes.values()) <= budget
            assert disk.contains(list(paths)) == [key in stored for key in paths]
            used |= {key: (now, 0) for last in named if last in stored for key in paths[last]}

            hits = [[key for key in keys[:count] if key in stored] for keys, count in lookups]
            assert disk.depths(lookups, used=True) == list(map(len, hits))
            used |= {key: (now, 1) for keys in hits for key in keys}
        assert all(load(disk, paths[key]) == len(paths[key]) for key in sizes)
        disk.close()
