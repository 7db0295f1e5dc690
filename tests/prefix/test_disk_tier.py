"""The disk tier, through PrefixCache."""

import errno
import itertools
import os
import signal
import stat
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest

import kvcuda as kv
from kvcuda.prefix import _open
from kvcuda.stores import _host, _reader, _writer
from kvcuda.stores._disk import Disk
from kvcuda.testing import hold

from ..marks import long
from .helpers import (
    PATIENCE,
    SPEC,
    Engine,
    N,
    block_files,
    numbered,
    prompt,
    run_child,
    stalled,
    stored_bytes,
    stuck,
)

pytestmark = pytest.mark.usefixtures("warned")


@pytest.fixture
def s(s, packs):
    return s


def store(s, folder, *prompts, **options):
    with Engine(s, disk=folder, **options) as engine:
        for tokens in prompts:
            engine.serve(tokens)


def usage(folder):
    return sum(path.stat().st_size for path in block_files(folder)) / stored_bytes()


def test_blocks_survive_a_restart_and_go_back_to_the_faster_tiers(s, folder):
    with Engine(s, disk=folder) as engine:
        engine.open(prompt("abc")).publish()  # Closing finishes the write.
    with Engine(s, host=4, disk=folder) as engine:
        assert (engine.lookup(prompt("abcd")), engine.hits) == (3, (0, 0, 0))
        assert (engine.load(prompt("abcd")), engine.hits) == (3, (0, 0, 3))
        assert (engine.load(prompt("abcd")), engine.hits) == (3, (3, 0, 3))
        engine.empty_device()
        assert (engine.load(prompt("abcd")), engine.hits) == (3, (3, 3, 3))
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in [folder, *folder.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("host_blocks", [0, 12, 40])
def test_a_prompt_far_longer_than_the_scratch(s, folder, small_batches, host_blocks):
    store(s, folder, numbered(0, 31), blocks=32, host=host_blocks)
    with Engine(s, 32, host_blocks, folder) as engine:
        assert engine.prefix.prefetch(numbered(0, 31)).result(PATIENCE) == min(host_blocks, 31) * N
        assert engine.load(numbered(0, 31)) == 31


def test_nothing_reaches_the_disk_before_its_kv_is_there(s, folder):
    with Engine(s, host=4, disk=folder) as engine:
        with hold(s):
            engine.open(prompt("ab")).publish()
            time.sleep(0.05)
            assert (engine.lookup(prompt("ab")), usage(folder)) == (0, 0)
        engine.settle()
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("ab")) == 2


@pytest.mark.parametrize("scratch_batches", [1, 4])  # With 1, the writer makes the copy itself.
def test_the_writer_waits_for_the_copy_to_scratch(dev, s, folder, monkeypatch, scratch_batches):
    monkeypatch.setattr(_host, "SCRATCH_BATCHES", scratch_batches)
    with Engine(s, disk=folder) as engine, stalled(dev, "offload"):
        engine.serve(prompt("ab"), flush=False)
        time.sleep(0.1)
        assert usage(folder) == 0
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("ab")) == 2


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_hit_is_not_overwritten_by_a_warm_up_that_was_queued_before(s, folder, prefetch):
    store(s, folder, tokens := prompt("ab"))
    with Engine(s, host=4, disk=folder) as engine:
        shape = 8 * N, SPEC.num_kv_heads, SPEC.head_dim
        junk = kv.zeros(shape, engine.cache.spec.dtype, device=s.device)
        if prefetch:
            engine.prefix.prefetch(tokens).result(PATIENCE)
        with hold(s):
            engine.cache.store(0, junk, junk, list(range(8 * N)), stream=s)
            request = engine.open(tokens)
            time.sleep(0.05)
            assert engine.lookup(tokens) == 2  # By now, a retrieve that did not wait has run.
        assert request.check().seq.num_cached == 2 * N


def truncate(files):
    os.truncate(files[2], stored_bytes() - 1)


def extend(files):
    os.truncate(files[2], stored_bytes() + 32)


def flip_a_bit(files):
    content = bytearray(files[2].read_bytes())
    content[-1] ^= 1
    files[2].write_bytes(content)


def delete(files):
    files[2].unlink()


def swap(files):
    third, fourth = files[2].read_bytes(), files[3].read_bytes()
    files[2].write_bytes(fourth)
    files[3].write_bytes(third)


@pytest.mark.parametrize("damage", [truncate, extend, flip_a_bit, delete, swap])
@pytest.mark.parametrize("prefetch", [False, True])
def test_damage_to_the_third_of_4_blocks(s, folder, warned, damage, prefetch):
    store(s, folder, tokens := prompt("abcd"))
    damage(block_files(folder))
    with Engine(s, host=4, disk=folder) as engine:
        if prefetch:
            assert engine.prefix.prefetch(tokens).result(PATIENCE) == 2 * N
        assert (engine.load(tokens), engine.lookup(tokens), usage(folder)) == (2, 2, 2)
        assert "damaged block" in str(warned.pop().message)
        assert engine.serve(tokens) == 2
    with Engine(s, disk=folder) as engine:
        assert engine.load(tokens) == 4


def test_damage_early_in_a_long_prompt_gives_all_the_scratch_back(s, folder, warned, small_batches):
    store(s, folder, *(prompts := [numbered(number, 12) for number in range(5)]), blocks=13)
    for start in range(0, 48, 12):
        flip_a_bit(block_files(folder)[start:])
    with Engine(s, 13, disk=folder) as engine:
        assert [engine.load(tokens) for tokens in prompts] == [2, 2, 2, 2, 12]
        scratch = engine.prefix._tiers.readers[0]._scratch[0, Engine.packs].ledger
        scratch.reap()
        assert scratch.num_idle() == scratch.size
    warned.pop()


def test_enospc_in_the_middle_of_a_block(s, folder, warned, monkeypatch):
    real, room = os.pwritev, 2 * stored_bytes() + 100

    def pwritev(fd, buffers, offset):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= (count := real(fd, [buffers[0][:room]], offset))
        return count

    store(s, folder, prompt("x"))
    with Engine(s, disk=folder) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", pwritev)
            engine.serve(prompt("abcd"))
            engine.serve(prompt("y"))
        assert "No space left" in str(warned.pop().message)
        assert (engine.prefix.stats.dropped_writes, usage(folder)) == (3, 3)
        with Engine(s, disk=folder) as other:
            assert [other.load(prompt(names)) for names in ("abcd", "x", "y")] == [2, 1, 0]
        assert engine.load(prompt("abcd")) == 4  # A hit writes what the disk lacks.
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("abcd")) == 4


def test_one_emfile_on_read_loses_nothing(s, folder, monkeypatch):
    store(s, folder, tokens := prompt("abcd"))
    real, unlucky = os.open, {str(block_files(folder)[2])}

    def open_file(path, *args, **options):
        if path in unlucky:
            unlucky.clear()
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return real(path, *args, **options)

    monkeypatch.setattr(os, "open", open_file)
    with Engine(s, disk=folder) as engine:
        assert [engine.load(tokens), engine.lookup(tokens), engine.load(tokens)] == [2, 4, 4]


def test_any_failure_of_the_writer_is_a_warning(s, folder, warned, monkeypatch):
    with Engine(s, disk=folder) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "write", lambda *_: 1 / 0)
            engine.serve(prompt("ab"))
        assert "dropping writes" in str(warned.pop().message)
        assert engine.prefix.stats.dropped_writes == 2
        engine.serve(prompt("abc"))
        assert (engine.prefix.stats.dropped_writes, usage(folder)) == (0, 3)


def test_a_budget_of_10_blocks_through_100_puts_and_a_restart(s, folder):
    for numbers in range(50), range(50, 100):
        with Engine(s, 2, disk=folder, disk_blocks=10) as engine:
            for number in numbers:
                engine.serve(numbered(number, 1))
                assert usage(folder) == min(number + 1, 10)
    for budget in 10, 4:
        with Engine(s, 2, disk=folder, disk_blocks=budget) as engine:
            found = [number for number in range(100) if engine.lookup(numbered(number, 1))]
            assert (found, usage(folder)) == (list(range(100 - budget, 100)), budget)
            assert sum(engine.load(numbered(number, 1)) for number in found) == budget


@pytest.mark.parametrize(("head_dim", "nbytes"), [(144, 18_432), (128, 16_384)])
@pytest.mark.parametrize("direct", [True, False])
def test_an_exact_round_trip_with_and_without_o_direct(
    s, folder, monkeypatch, head_dim, nbytes, direct
):
    spec, real, tried = kv.CacheSpec(2, 1, head_dim, 16, "bfloat16"), os.open, []

    def open_file(path, flags, *args, **options):
        if flags & os.O_DIRECT:
            tried.append(path)
            if not direct:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", open_file)
    store(s, folder, range(49), spec=spec, packed=False)
    with Engine(s, disk=folder, spec=spec, packed=False) as engine:
        assert engine.load(range(49)) == 3
    assert [path.stat().st_size for path in block_files(folder)] == [nbytes] * 3
    assert bool(tried) == (nbytes % 4096 == 0)


def test_reset_with_a_disk_needs_a_new_name_and_keeps_the_old_ones_blocks(s, folder):
    with Engine(s, host=4, disk=folder) as engine:
        engine.serve(prompt("ab"))
        for model in None, "tiny@1":
            with pytest.raises(ValueError, match="reset needs a new model name"):
                engine.reset(model)
        assert engine.load(prompt("ab")) == 2
        engine.reset("tiny@2")
        assert engine.serve(prompt("abc")) == 0
    for model, found in ("tiny@1", 2), ("tiny@2", 3):
        with Engine(s, disk=folder, model=model) as engine:
            assert engine.load(prompt("abc")) == found


def test_an_open_that_reset_overtakes_publishes_nothing_under_the_old_name(s, folder):
    with Engine(s, disk=folder) as engine, ThreadPoolExecutor(1) as pool:
        with stuck(_open, "Tenure") as entered:  # It has its keys by then.
            slow = pool.submit(engine.open, prompt("ab"))
            assert entered.wait(PATIENCE)
            engine.reset("tiny@2")
        slow.result().publish()
    assert usage(folder) == 0


def test_a_prefetch_reads_in_the_background_so_that_open_need_not(s, folder):
    store(s, folder, tokens := prompt("abc"))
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
    store(s, folder, prompt("ab"))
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
    store(s, folder, prompt("a"), prompt("b"))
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
        assert usage(folder) == 80 - engine.prefix.stats.dropped_writes == 8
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
    store(s, folder, prompt("ab"))
    with Engine(s, disk=folder) as engine, ThreadPoolExecutor(1) as pool:
        with stuck(os, "preadv") as entered:
            slow = pool.submit(engine.open, prompt("ab"), stream=dev.stream())
            assert entered.wait(PATIENCE)
            assert [engine.serve(prompt("x")) for _ in range(2)] == [0, 1]
            assert not slow.done()
        assert slow.result().check().seq.num_cached == 2 * N


@pytest.mark.parametrize(("owner", "name"), [(Disk, "find"), (_reader, "intact")])
def test_an_open_that_close_overtakes_says_so(s, folder, owner, name):
    store(s, folder, prompt("ab"))
    engine = Engine(s, host=4, disk=folder)
    with ThreadPoolExecutor(1) as pool, stuck(owner, name) as entered:
        slow = pool.submit(engine.open, prompt("ab"))
        assert entered.wait(PATIENCE)
        engine.prefix.close()
    with pytest.raises(ValueError, match="the PrefixCache is closed"):
        slow.result()


def test_reads_need_no_thread_of_their_own(s, folder, monkeypatch):
    store(s, folder, prompt("ab"))
    with Engine(s, disk=folder) as engine, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", Mock(side_effect=RuntimeError("too many threads")))
        assert engine.load(prompt("ab")) == 2


def test_ctrl_c_while_open_reads_the_disk_leaves_the_cache_usable(s, folder):
    store(s, folder, prompt("ab"))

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


def test_exit_without_close_finishes_the_writes(dev, s, folder):
    script = f"""
        import os, time
        write = os.pwritev
        os.pwritev = lambda *args: time.sleep(0.02) or write(*args)
        s = kv.Device({"cpu" if dev.ordinal is None else dev.ordinal!r}).stream()
        Engine.packs = {Engine.packs}
        engine = Engine(s, host=4, disk=folder)
        requests = [engine.open(prompt(names)).publish() for names in ("abc", "xy")]
        engine.prefix.prefetch(prompt("pq"))
    """
    result = run_child(script, folder)
    assert (result.returncode, result.stderr) == (0, "")
    with Engine(s, disk=folder) as engine:
        assert [engine.load(prompt(names)) for names in ("abc", "xy")] == [3, 2]


def test_a_thread_goes_on_serving_after_the_main_thread_has_returned(host, folder):
    store(host.stream(), folder, prompt("ab"))
    script = """
        import threading
        engine = Engine(s, host=4, disk=folder)

        def serve():
            threading.main_thread().join()
            print(engine.prefix.prefetch(prompt("abc")).result(), engine.serve(prompt("abc")))
            print(engine.prefix.stats.dropped_writes)
            engine.prefix.close()

        threading.Thread(target=serve).start()
    """
    result = run_child(script, folder)
    assert result.stdout.split() == ["0", "2", "1"], result.stderr
    assert result.stderr.count("disk tier: the main thread has returned") == 1


def test_a_writer_killed_in_the_middle_of_a_block(s, folder):
    script = f"""
        import os, signal
        Engine.packs = {Engine.packs}
        engine, write, calls = Engine(s, disk=folder), os.pwritev, []
        engine.serve(prompt("ab"))

        def die_in_the_second(fd, buffers, offset):
            calls.append(None)
            if len(calls) == 2:
                write(fd, [buffers[0][:100]], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            return write(fd, buffers, offset)

        os.pwritev = die_in_the_second
        engine.serve(prompt("abcde"))
    """
    assert run_child(script, folder).returncode == -signal.SIGKILL
    assert 3 < usage(folder) < 4
    with Engine(s, disk=folder) as engine:
        assert (usage(folder), engine.serve(prompt("abcde"))) == (2, 2)
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("abcde")) == 5


WORKER = """
    import itertools, os, pathlib, random, signal, threading, time
    engine, draw = Engine(s, 5, disk=folder, disk_blocks={budget}), random.Random({seed})
    engine.serve(numbered({seed}, 2))
    pathlib.Path(folder, "ready-{seed}").touch()
    deadline = time.monotonic() + PATIENCE
    while len(list(pathlib.Path(folder).glob("ready-*"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
    print(engine.load(numbered(1 - {seed}, 2)), flush=True)
    if {killed}:
        threading.Timer(0.2 + 0.1 * {seed}, os.kill, [os.getpid(), signal.SIGKILL]).start()
    for _ in itertools.count() if {killed} else range(60):
        engine.serve(prompt(draw.choices("abc", k=4)))
    engine.prefix.close()
"""


@pytest.mark.parametrize(("killed", "budget"), [(False, 256), (False, 20), (True, 20)])
def test_two_processes_on_one_folder(host, folder, killed, budget):
    """Each checks the KV of every hit, its own or the other's."""
    scripts = [WORKER.format(seed=seed, killed=killed, budget=budget) for seed in range(2)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run_child, scripts, [folder] * 2))
    for result in results:
        assert (result.returncode, result.stderr) == (-signal.SIGKILL * killed, "")
        assert budget < 256 or result.stdout == "2\n"
    assert usage(folder) <= budget
    with Engine(host.stream(), 5, disk=folder, disk_blocks=budget) as engine:
        found, names = sum(engine.load(numbered(seed, 2)) for seed in range(2)), list("abc")
        for name in names:
            if engine.load(prompt(name)) == len(name):
                found += 1
                names += [name + last for last in "abc" if len(name) < 4]
        assert found == usage(folder) > 0
        engine.serve(prompt("xyz"))
        engine.empty_device()
        assert engine.load(prompt("xyz")) == 3


@pytest.mark.parametrize("stride", [7, long(1)])
def test_close_at_any_line_of_another_threads_open(s, folder, small_batches, stride):
    store(s, folder, tokens := prompt("aNbA"))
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


def test_a_fork_is_refused_and_leaves_its_parent_alone(host, folder):
    script = """
        import os, signal
        engine = Engine(s, host=4, disk=folder)
        engine.serve(prompt("ab"))
        request, prefix = engine.open(prompt("abc")), engine.prefix
        if not os.fork():
            signal.alarm(5)
            calls = prefix.flush, prefix.close, request.publish, lambda: prefix.forget(prompt("a"))
            for call in *calls, lambda: engine.open(prompt("x")), lambda: kv.Batch(prefix, 1, 1):
                try:
                    call()
                except RuntimeError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        print(os.wait()[1], engine.serve(prompt("abc")))
    """
    result = run_child(script, folder)
    assert result.stdout.split() == ["True"] * 6 + ["0", "2"], result.stderr
