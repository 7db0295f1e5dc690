"""Several writers on one folder, which may be killed."""

import multiprocessing
import random
import signal
import time
import warnings

import pytest

from kvcuda.stores._disk import INDEX_NAME, Disk

from .helpers import (
    SIZE,
    before_call,
    chain,
    depth,
    load,
    on_disk,
    one_warning,
    put,
    sql,
)

SPAWN = multiprocessing.get_context("spawn")


@pytest.fixture
def start():
    processes = []

    def start(target, *args):
        processes.append(SPAWN.Process(target=target, args=args))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def test_another_writer_stores_the_same_keys_meanwhile(open_disk, folder, monkeypatch):
    disk, other, keys = open_disk(), open_disk(), chain("abcd")
    before_call(monkeypatch.setattr, "pwritev", 2, lambda *_: put(other, keys[:2]))
    assert put(disk, keys) == load(disk, keys) == 4
    assert disk.nbytes == on_disk(folder) == 4 * SIZE


def test_another_writer_evicts_the_parent_meanwhile(open_disk, folder, monkeypatch):
    disk, other, keys = open_disk(4), open_disk(4), chain("abc")
    put(disk, keys[:1])
    before_call(monkeypatch.setattr, "pwritev", 2, lambda *_: put(other, chain("wxyz")))
    assert put(disk, keys, 1) == 0
    assert (disk.find(keys[1:]), disk.find(keys[2:]), load(disk, chain("wxyz"))) == ([], [], 2)
    assert disk.nbytes == on_disk(folder) == 2 * SIZE


def test_a_writer_never_evicts_its_own_parent(open_disk, monkeypatch):
    disk, other, keys = open_disk(4), open_disk(4), chain("abc")
    put(disk, keys[:1])
    before_call(monkeypatch.setattr, "pwritev", 1, lambda *_: put(disk, keys, 1))
    assert put(other, chain("xy")) == 2
    assert load(disk, keys) == 2


def test_another_writer_replaces_the_index_meanwhile(open_disk, folder, monkeypatch):
    def replace(*_):
        (folder / INDEX_NAME).unlink()
        with one_warning("index is lost"):
            put(open_disk(), chain("x"))

    disk = open_disk()
    before_call(monkeypatch.setattr, "pwritev", 2, replace)
    assert put(disk, chain("abc")) == 0
    assert disk.nbytes == on_disk(folder) == load(disk, chain("x")) * SIZE == SIZE


def write_and_stall(folder, call, stalled):
    def stall(*_):
        stalled.set()
        time.sleep(60)

    disk = Disk(folder, 10 * SIZE, SIZE)
    before_call(setattr, call, 3, stall)
    put(disk, chain("wxyz"))


@pytest.mark.parametrize("survivor", ["reopens", "writes"])
@pytest.mark.parametrize("call", ["pwritev", "unlink"])
def test_a_killed_writer(open_disk, folder, start, call, survivor):
    disk, keys, stalled = open_disk(), chain(range(10)), SPAWN.Event()
    put(disk, keys)
    child = start(write_and_stall, folder, call, stalled)
    assert stalled.wait(60)
    if call == "pwritev":  # While it lives, its files and their room are its own.
        assert (open_disk().nbytes, on_disk(folder)) == (10 * SIZE, 8 * SIZE)
    child.kill()
    child.join()
    assert child.exitcode == -signal.SIGKILL

    if survivor == "reopens":
        disk = open_disk()
        assert disk.nbytes == on_disk(folder) == 6 * SIZE
    assert (load(disk, keys), load(disk, chain("wxyz"))) == (6, 0)
    assert put(disk, chain("wxyz")) == load(disk, chain("wxyz")) == 4
    assert disk.nbytes == on_disk(folder) == (load(disk, keys) + 4) * SIZE == 10 * SIZE


def churn(folder, seed, rounds, barrier):
    rng, hits = random.Random(seed), 0
    barrier.wait(60)
    with warnings.catch_warnings(record=True) as caught:
        disk = Disk(folder, 20 * SIZE, SIZE)
        for _ in range(rounds):
            keys = chain(rng.choices("abc", k=rng.randint(1, 6)))
            hits += load(disk, keys)
            put(disk, keys, depth(disk, keys, len(keys), used=True))
            assert disk.nbytes <= 20 * SIZE
            assert not caught, caught[0]
    assert hits > 0


def assert_whole(disk, folder):
    rows = sql(folder, "SELECT key, number, parent FROM blocks")
    assert {parent for *_, parent in rows} <= {None, *(number for _, number, _ in rows)}
    assert load(disk, [key for key, *_ in rows]) == len(rows)
    assert disk.nbytes == on_disk(folder) == len(rows) * SIZE <= 20 * SIZE


def test_two_processes_on_one_folder(open_disk, folder, start):
    barrier = SPAWN.Barrier(2)
    children = [start(churn, folder, seed, 200, barrier) for seed in range(2)]
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0, 0]
    assert on_disk(folder) >= 10 * SIZE
    assert_whole(open_disk(20), folder)


@pytest.mark.parametrize("seconds", [0.002, 0.05, 0.2])
def test_two_processes_killed_at_any_moment(open_disk, folder, start, seconds):
    barrier = SPAWN.Barrier(3)
    children = [start(churn, folder, seed, 10**9, barrier) for seed in range(2)]
    barrier.wait(60)
    for child in children:
        time.sleep(seconds)
        child.kill()
        child.join()
    assert [child.exitcode for child in children] == [-signal.SIGKILL] * 2
    assert on_disk(folder) <= 20 * SIZE
    disk = open_disk(20)
    assert_whole(disk, folder)
    assert put(disk, chain(range(20))) == 20
