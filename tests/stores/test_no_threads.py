"""The stores in a process that cannot start a thread, and the shared store's own threads."""

import gc
import threading
import weakref

import pytest

from kvcuda.core._threads import Task, Workers
from kvcuda.stores import _shared_calls
from kvcuda.stores._shared import SharedTier

from ..helpers import eventually
from ..prefix.helpers import Engine, block_files, prompt, run_child, stuck
from .dict_store import DictStore
from .helpers import chain, one_warning, refusing_threads, write_of

KEYS = chain("ab")


@pytest.fixture
def store():
    return DictStore()


def test_a_healthy_store_needs_no_new_thread(store):
    tier = SharedTier(store, timeout=5)
    with refusing_threads():
        assert tier.write([write_of(KEYS)]) == [2]
        assert all(tier.contains(KEYS) == [True, True] for _ in range(200))
    tier.close()


def test_a_stuck_store_is_a_miss_and_is_used_again(store):
    tier = SharedTier(store, timeout=0.2)
    tier.write([write_of(KEYS)])
    with refusing_threads():
        with stuck(store, "contains"), one_warning("did not answer"):
            assert [tier.contains(KEYS) for _ in range(3)] == [[False, False]] * 3
            assert tier.caller.num_errors == 3
        eventually(lambda: tier.contains(KEYS) == [True, True])
    tier.close()


def test_a_call_with_no_thread_fails_and_is_not_run_by_its_caller(store):
    with refusing_threads(), one_warning("no thread can be started"):
        tier = SharedTier(store, timeout=5)
        assert [tier.contains(KEYS) for _ in range(2)] == [[False, False]] * 2
    assert store.calls == []
    assert tier.write([write_of(KEYS)]) == [2]
    tier.close()


def test_probes_go_on_after_one_has_found_no_thread(store, monkeypatch):
    monkeypatch.setattr(_shared_calls, "LOST_SECONDS", 0.01)
    monkeypatch.setattr(_shared_calls, "PROBE_SECONDS", 0.2)
    tier, free = SharedTier(store, timeout=0.2), threading.Event()
    store.faults["contains"] = free.wait
    with one_warning("did not answer"):
        tier.contains(KEYS)
    with refusing_threads() as refused:
        eventually(lambda: refused.call_count > 1)
    store.faults.clear()
    eventually(lambda: not tier.caller.is_down)
    free.set()
    tier.close()


def test_loads_with_no_thread_give_their_scratch_back(host, store):
    s = host.stream()
    with Engine(s, shared=store) as other:
        other.serve(prompt("ab"))
    with Engine(s, shared=store) as engine:
        tier = engine.prefix._tiers.shared
        [scratch, *_] = engine.prefix._tiers.readers[0]._scratch[0].values()
        with refusing_threads(), pytest.MonkeyPatch.context() as patch, one_warning("no thread"):
            patch.setattr(tier.caller, "_threads", _shared_calls.CallThreads())
            patch.setattr(tier, "reach", lambda spans: [span.end for span in spans])
            assert engine.load(prompt("ab")) == 0
        scratch.manager.collect_released()
        assert scratch.manager.num_idle() == scratch.manager.size
        assert engine.load(prompt("ab")) == 2


@pytest.mark.parametrize("is_closed", [False, True])
def test_the_threads_end_with_the_tier_and_do_not_keep_the_store(is_closed):
    before, store = set(threading.enumerate()), DictStore()
    tier, weak = SharedTier(store, timeout=5), weakref.ref(store)
    tier.write([write_of(KEYS)])
    [thread] = set(threading.enumerate()) - before
    if is_closed:
        tier.close()
        assert tier.contains(KEYS) == [False, False]
    else:
        del tier, store
        eventually(lambda: gc.collect() < 0 or weak() is None)
    eventually(lambda: not thread.is_alive())


@pytest.mark.parametrize("hangs", [False, True])
def test_exit_finishes_a_save_or_gives_it_up(hangs):
    """Only Python 3.12.0 to 3.12.2 refuse threads at exit, so the script does that itself."""
    script = f"""
        import threading
        from tests.stores.helpers import refusing_threads
        from tests.stores.dict_store import DictStore
        store = DictStore()
        store.faults["save"] = threading.Event().wait if {hangs} else lambda: print("saved")
        engine = Engine(s, shared=store, shared_timeout=0.05 if {hangs} else 5)
        refusing_threads().start()
        engine.serve(prompt("ab"), flush=False)
    """
    result = run_child(script)
    outcome = result.returncode, result.stderr.count("RuntimeWarning"), "saved" in result.stdout
    assert outcome == (0, hangs, not hangs), result.stderr


def test_a_writer_that_found_no_thread_writes_once_there_is_one(host, folder):
    s = host.stream()
    with refusing_threads(), one_warning("no thread can be started"):
        engine = Engine(s, disk=folder)
        engine.serve(prompt("a"))
    with engine:
        engine.serve(prompt("xy"))
        assert len(block_files(folder)) == 2


def test_no_task_is_left_to_a_thread_that_then_fails_to_start():
    workers, answers = Workers(1, "test"), []
    is_starting = threading.Event()

    def offer_meanwhile():
        is_starting.wait()
        answers.append(workers.offer(Task(int)))

    def refuse_slowly():
        is_starting.set()
        other.join(0.2)
        raise RuntimeError("can't start new thread")

    (other := threading.Thread(target=offer_meanwhile)).start()
    with refusing_threads() as start:
        start.side_effect = refuse_slowly
        answers.append(workers.offer(Task(int)))
        other.join()
    assert (answers, workers.num_unfinished) == ([False, False], 0)
