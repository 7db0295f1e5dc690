"""The disk tier in processes that exit, die, fork or share a folder."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from .helpers import (
    Engine,
    disk_usage,
    fill_disk,
    numbered,
    prompt,
    run_child,
)

pytestmark = pytest.mark.usefixtures("warned")


@pytest.fixture
def s(s, packs):
    return s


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
    fill_disk(host.stream(), folder, prompt("ab"))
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
    assert 3 < disk_usage(folder) < 4
    with Engine(s, disk=folder) as engine:
        assert (disk_usage(folder), engine.serve(prompt("abcde"))) == (2, 2)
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
    assert disk_usage(folder) <= budget
    with Engine(host.stream(), 5, disk=folder, disk_blocks=budget) as engine:
        found, names = sum(engine.load(numbered(seed, 2)) for seed in range(2)), list("abc")
        for name in names:
            if engine.load(prompt(name)) == len(name):
                found += 1
                names += [name + last for last in "abc" if len(name) < 4]
        assert found == disk_usage(folder) > 0
        engine.serve(prompt("xyz"))
        engine.empty_device()
        assert engine.load(prompt("xyz")) == 3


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
