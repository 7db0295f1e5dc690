"""Prefetches, and what goes on while a call waits for the disk."""

import itertools
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

from kvcuda.stores import _host, _reader, _writer
from kvcuda.stores._disk import Disk

from ..marks import long
from .helpers import (
    PATIENCE,
    Engine,
    N,
    block_files,
    disk_usage,
    fill_disk,
    numbered,
    prompt,
    stuck,
)

pytestmark = pytest.mark.usefixtures("warned")


@pytest.fixture
def s(s, packs):
    return s


def test_a_prefetch_reads_in_the_background_so_that_open_need_not(s, folder):
    fill_disk(s, folder, tokens := prompt("abc"))
    with Engine(s, host=4, disk=folder) as engine:
        with stuck(os, "preadv") as entered:
            future = engine.prefix.prefetch(tokens)
            assert entered.wait(PATIENCE)
            assert (engine.serve(prompt("x")), future.done()) == (0, False)
        assert future.result(PATIENCE) == 3 * N
        assert (engine.hits, engine.prefix.num_free_blocks) == ((0, 0, 0), 8)
        with stuck(Disk, "find"):
            assert engine.prefix.prefetch(tokens).result(0) == 3 * N
            assert (engine.load(tokens), engine.hits) == (3, (0, 3, 0))


def test_a_prefetch_that_meets_a_miss_keeps_its_blocks_until_every_read_has_ended(
    s, folder, monkeypatch
):
    fill_disk(s, folder, prompt("ab"))
    real, first = Disk.read, int(block_files(folder)[0].stem, 16)
    monkeypatch.setattr(Disk, "read", lambda *args: args[1].number != first and real(*args))
    with Engine(s, host=2, disk=folder) as engine:
        with stuck(os, "preadv") as entered:
            future = engine.prefix.prefetch(prompt("ab"))
            assert entered.wait(PATIENCE)
            time.sleep(0.05)
            assert not future.done()
        assert future.result(PATIENCE) == 0


def test_a_prefetch_with_no_disk_says_what_is_in_memory(s):
    with Engine(s) as engine:
        engine.serve(prompt("ab"))
        assert engine.prefix.prefetch(prompt("abc")).result(0) == 2 * N


@pytest.mark.parametrize("cancel", [False, True])
def test_prefetches_behind_a_stuck_disk_are_bounded(s, folder, monkeypatch, cancel):
    monkeypatch.setattr(_reader, "MAX_PREFETCHES", 3)
    fill_disk(s, folder, prompt("a"), prompt("b"))
    with Engine(s, host=4, disk=folder) as engine:
        with stuck(os, "preadv") as entered:
            first, queued = engine.prefix.prefetch(prompt("a")), 0
            assert entered.wait(PATIENCE)
            for _ in range(10):
                future = engine.prefix.prefetch(prompt("b"))
                queued += future.cancel() if cancel else not future.done()
            assert (queued, future.result(0)) == (2, 0)
        assert first.result(PATIENCE) == N
        engine.prefix._tiers.readers[0]._prefetcher.call(int)
        assert engine.lookup(prompt("b")) == 1
        assert engine.prefix.prefetch(prompt("b")).result(PATIENCE) == N


def test_a_stuck_disk_stalls_no_step_and_keeps_a_bounded_backlog(
    s, folder, monkeypatch, small_batches
):
    monkeypatch.setattr(_writer, "MAX_BACKLOG", 10 * (_writer.CHAIN_KEYS + 2))
    with Engine(s, 4, host=6, disk=folder) as engine:
        with stuck(os, "pwritev") as entered:
            for number in range(40):
                assert engine.serve(numbered(number, 2), flush=False) == 0
                assert entered.wait(PATIENCE)
                engine.host.drain()
            with stuck(Disk, "find"):  # The host tier goes on too.
                assert [engine.serve(numbered(n, 2), flush=False) for n in (39, 38)] == [2, 2]
            assert engine.hits[2] == 0
            assert engine.prefix.stats.dropped_writes == 2 * 29
            assert len(engine.prefix._tiers.writers[0]._waiting.runs) == 10
        engine.settle()
        # The one that was being written, and those in scratch.
        assert disk_usage(folder) == 80 - engine.prefix.stats.dropped_writes == 8
        engine.serve(prompt("ab"))
    with Engine(s, disk=folder) as engine:
        assert [engine.load(numbered(number, 2)) for number in range(7)] == [2, 0, 0, 2, 2, 2, 0]
        assert engine.load(prompt("ab")) == 2


def test_a_host_block_is_not_rewritten_while_the_disk_is_writing_it(s, folder, monkeypatch):
    monkeypatch.setattr(_host, "SCRATCH_BATCHES", 1)  # So a publish finds no scratch.
    with Engine(s, host=2, disk=folder) as engine, stuck(os, "pwritev") as entered:
        engine.serve(prompt("ab"), flush=False)
        assert entered.wait(PATIENCE)
        engine.serve(prompt("xy"), flush=False)
        engine.host.drain()
    with Engine(s, disk=folder) as engine:
        assert [engine.load(prompt(names)) for names in ("ab", "xy")] == [2, 2]


def test_an_open_that_waits_for_the_disk_holds_up_no_other(dev, s, folder):
    fill_disk(s, folder, prompt("ab"))
    with Engine(s, disk=folder) as engine, ThreadPoolExecutor(1) as pool:
        with stuck(os, "preadv") as entered:
            slow = pool.submit(engine.open, prompt("ab"), stream=dev.stream())
            assert entered.wait(PATIENCE)
            assert [engine.serve(prompt("x")) for _ in range(2)] == [0, 1]
            assert not slow.done()
        assert slow.result().check().seq.num_cached == 2 * N


@pytest.mark.parametrize(("owner", "name"), [(Disk, "find"), (_reader, "intact")])
def test_an_open_that_close_overtakes_says_so(s, folder, owner, name):
    fill_disk(s, folder, prompt("ab"))
    engine = Engine(s, host=4, disk=folder)
    with ThreadPoolExecutor(1) as pool, stuck(owner, name) as entered:
        slow = pool.submit(engine.open, prompt("ab"))
        assert entered.wait(PATIENCE)
        engine.prefix.close()
    with pytest.raises(ValueError, match="the PrefixCache is closed"):
        slow.result()


def test_reads_need_no_thread_of_their_own(s, folder, monkeypatch):
    fill_disk(s, folder, prompt("ab"))
    with Engine(s, disk=folder) as engine, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("too many threads")))
        assert engine.load(prompt("ab")) == 2


def test_ctrl_c_while_open_reads_the_disk_leaves_the_cache_usable(s, folder):
    fill_disk(s, folder, prompt("ab"))

    def press_ctrl_c():
        assert entered.wait(PATIENCE)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    with Engine(s, disk=folder) as engine, ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGUSR1, before)
        with stuck(os, "preadv") as entered:
            threading.Thread(target=press_ctrl_c).start()
            with pytest.raises(KeyboardInterrupt) as _traceback:  # It keeps the sequence alive.
                engine.open(prompt("ab"))
        engine.settle()
        assert (engine.prefix.num_free_blocks, engine.load(prompt("ab"))) == (8, 2)


@pytest.mark.parametrize("stride", [7, long(1)])
def test_close_at_any_line_of_another_threads_open(s, folder, small_batches, stride):
    fill_disk(s, folder, tokens := prompt("aNbA"))
    outcomes = set()

    def close_at_the_line(frame, event, _):
        nonlocal lines_left
        is_opening = threading.current_thread().name in ("MainThread", "kvcuda-call_0")
        if event == "line" and is_opening and "/kvcuda/" in frame.f_code.co_filename:
            lines_left -= 1
            if lines_left == 0:
                closer.start()
                closer.join(0.02)  # It may have to wait for a lock that this thread holds.
        return close_at_the_line

    for line in itertools.count(1, stride):
        engine, lines_left = Engine(s, host=2, disk=folder), line
        closer = threading.Thread(target=engine.prefix.close)
        sys.settrace(close_at_the_line)
        threading.settrace(close_at_the_line)
        try:
            outcomes.add(engine.prefix.open(tokens, stream=s).num_cached)
        except ValueError as error:
            outcomes.add(str(error))
        finally:
            sys.settrace(None)
            threading.settrace(None)
        if lines_left > 0:
            engine.prefix.close()
            break
        closer.join(PATIENCE)
    assert outcomes == {4 * N, "the PrefixCache is closed"}
