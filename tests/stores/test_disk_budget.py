"""What the disk evicts to stay within its bytes."""

import os
import tempfile
import warnings
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from kvcuda.stores._disk import Disk
from kvcuda.stores._store import PACKED, StoreWrite

from .helpers import (
    SIZE,
    chain,
    content,
    depth,
    load,
    on_disk,
    one_warning,
    path_of,
    put,
)


def test_a_budget_of_10_through_100_puts_and_a_restart(open_disk, folder, monkeypatch):
    real, before_writes = os.pwritev, []
    monkeypatch.setattr(os, "pwritev", lambda *a: before_writes.append(on_disk(folder)) or real(*a))
    for i in range(100):
        if i % 50 == 0:
            disk = open_disk()
        keys = chain([i] * (1 + i % 3))
        assert put(disk, keys) == load(disk, keys) == len(keys)
        assert disk.nbytes == on_disk(folder) <= 10 * SIZE
    assert disk.nbytes == 10 * SIZE
    assert max(before_writes) == 9 * SIZE


def test_a_chain_over_the_budget_keeps_its_start(open_disk):
    disk, keys = open_disk(), chain(range(15))
    assert put(disk, keys[:8]) == 8
    assert put(disk, keys, 8) == 2
    assert put(disk, keys, 10) == 0
    assert load(disk, keys) == 10


def test_using_a_block_uses_its_ancestors(open_disk, folder):
    disk = open_disk(3)
    put(disk, chain("ab"))
    put(disk, chain("x"))
    assert depth(disk, chain("ab"), 2, used=True) == 2
    path_of(folder, disk.find(chain("ab"))[1]).unlink()
    with one_warning("damaged block"):
        assert load(disk, chain("ab")) == 1
    assert put(disk, chain("yz")) == 2
    assert (load(disk, chain("a")), load(disk, chain("x"))) == (1, 0)


def test_blocks_of_two_sizes_share_the_budget(open_disk, folder):
    small, large = open_disk(8), open_disk(2, 4 * SIZE)
    assert put(small, chain("abcdef")) == 6
    assert put(large, chain("x"), size=4 * SIZE) == 1
    assert (load(small, chain("abcdef")), load(large, chain("x"), 4 * SIZE)) == (4, 1)
    assert small.nbytes == large.nbytes == on_disk(folder) == 8 * SIZE


def test_each_block_counts_at_its_own_size(open_disk, folder):
    disk, keys, sizes = open_disk(3), chain("abcde"), [3000, 4200, 3000, 2089, 1]
    put(disk, chain("x"))
    blocks = [[content(key, size)] for key, size in zip(keys, sizes, strict=True)]
    assert disk.write([StoreWrite(keys, 0, blocks, PACKED)]) == [3]  # The next is 1 too large.
    assert load(disk, keys) == 3
    assert disk.nbytes == on_disk(folder) == 10_200
    assert put(disk, keys[:4], 3, 2088) == 1


chains = st.text("ab", min_size=1, max_size=5).map(chain)
operations = st.one_of(
    st.tuples(st.just("write"), chains, st.just(0) | st.integers(0, 4)),
    st.tuples(st.sampled_from(["use", "look", "damage", "reopen"]), chains, st.integers(1, 8)),
)


@settings(max_examples=settings.default.max_examples // 2)
@given(st.lists(operations, min_size=15, max_size=30))
def test_against_a_model(operations):
    stored, budget = {}, 6  # Each key's chain, least recently used first.

    def depth(keys):
        return sum(key in stored for key in keys)

    def use(keys):
        for i in reversed(range(len(keys))):  # Children before parents, so the first is a leaf.
            stored.pop(keys[i], None)
            stored[keys[i]] = keys[: i + 1]

    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "kvcuda dropped a damaged block")
        folder = Path(name)
        disk = Disk(folder, budget * 8, 8)
        for operation, keys, n in operations:
            if operation == "write":
                first = min(n, len(keys) - 1)
                if depth(keys) >= first:
                    use(keys[:budget])
                assert put(disk, keys, first, 8) == max(depth(keys) - first, 0)
            elif operation in ("use", "look"):
                found = keys[: depth(keys[:n])]
                assert disk.depths([(keys, n)], used=operation == "use") == [len(found)]
                use(found if operation == "use" else [])
            elif operation == "reopen":
                disk.close()
                budget, disk = n, Disk(folder, n * 8, 8)
            elif entries := disk.find(keys[:n]):
                path_of(folder, entries[-1]).write_bytes(bytes(8))
                assert load(disk, keys, 8) == len(entries) - 1
                stored = {key: path for key, path in stored.items() if entries[-1].key not in path}
            while len(stored) > budget:
                del stored[next(iter(stored))]
            assert len(disk.find(list(stored))) == len(stored)
            assert disk.nbytes == on_disk(folder) == 8 * len(stored)
        assert all(load(disk, path, 8) == len(path) for path in stored.values())
        disk.close()
