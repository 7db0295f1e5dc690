import pickle
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import assert_cache, cache_pair, put, rows, run_script


def test_devices_are_singletons(dev):
    name = "cpu" if dev.ordinal is None else dev.ordinal
    assert kv.Device(name) is kv.Device(str(name)) is pickle.loads(pickle.dumps(dev)) is dev
    for bad, error in ("gpu", ValueError), (-1, ValueError), (0.0, TypeError), (None, TypeError):
        with pytest.raises(error, match="device must be"):
            kv.Device(bad)


def test_priorities(dev):
    high, normal, low = (dev.stream(name).priority for name in ("high", "normal", "low"))
    assert high < normal <= low
    stream = dev.stream(priority=-1)
    assert dev.borrow_stream(stream.handle).priority == -1
    for bad in "urgent", 1, -99:
        with pytest.raises(ValueError, match="priority must be"):
            dev.stream(bad)


@pytest.mark.parametrize("form", ["event", "stream", "transfer"])
def test_wait_orders_streams(dev, s, form):
    array, other = kv.zeros(4, "int32", device=dev), dev.stream()
    with hold(s):
        array.copy_from(7, stream=s)
        early = array.copy(stream=other).numpy()
        event = s.record()
        other.wait({"event": event, "stream": s, "transfer": SimpleNamespace(event=event)}[form])
        late = array.copy(stream=other)
        time.sleep(0.02)
        assert not event.done()
        assert not other.record().done()
    assert (early.tolist(), late.numpy().tolist()) == ([0] * 4, [7] * 4)
    assert event.done()


def test_the_host_device_runs_as_late_as_it_may(host):
    array, first, second = kv.zeros(1, "int32", device=host), host.stream(), host.stream()
    array.copy_from(7, stream=first)
    assert array.copy(stream=second).numpy() == 0
    assert array.numpy() == 7


def test_polling_ends(s):
    event, deadline = s.record(), time.monotonic() + 5
    while not event.done():
        assert time.monotonic() < deadline


def test_timing(dev, s):
    start = s.record(timing=True)
    start.synchronize()
    with hold(s):
        end = s.record(timing=True)
        time.sleep(0.05)
    assert 49 < end.elapsed_ms(start) < 5000
    with pytest.raises(ValueError, match="timing=True"):
        s.record().elapsed_ms(start)


def test_borrowed_streams(dev, s):
    class Theirs:
        def __cuda_stream__(self):
            return 0, s.handle

    theirs, array = Theirs(), kv.zeros(1, "int32", device=dev)
    borrowed, alive = dev.borrow_stream(theirs), weakref.ref(theirs)
    for value, form in enumerate([theirs, s.handle, borrowed], 1):
        with hold(s):
            array.copy_from(value, stream=form)
            assert array.copy(stream=dev.stream()).numpy() == value - 1
        assert array.numpy() == value
    del theirs
    assert alive() is not None
    del borrowed, form
    dev.synchronize()
    assert alive() is None
    for bad, error in (60_000, ValueError), (-5, ValueError), ("s", TypeError), (True, TypeError):
        with pytest.raises(error, match="stream"):
            array.copy(stream=bad)


def test_a_dropped_stream_finishes_its_work_and_then_goes(dev):
    stream = dev.stream()
    copy, alive = put(dev, [1, 2]).copy(stream=stream), weakref.ref(stream)
    del stream
    assert copy.numpy().tolist() == [1, 2]
    assert alive() is None


def test_work_is_let_go_though_every_call_has_a_new_stream_object(dev, s):
    target, alive = kv.zeros(1, "int64", device=dev), []
    for _ in range(300):
        source = put(dev, [1])
        target.copy_from(source[:], stream=(borrowed := dev.borrow_stream(s.handle)))
        alive.append(weakref.ref(borrowed))
        dev._backend.synchronize()  # As the runtime would, through its own library.
    assert sum(ref() is not None for ref in alive) <= 64


def test_a_destroyed_stream_finishes_borrowed_work(dev):
    array, stream = kv.zeros(1, "int32", device=dev, memory="mapped"), dev.stream()
    seen = np.asarray(array)
    array.copy_from(7, stream=stream.handle)
    del stream
    dev.synchronize()
    assert seen == 7


def test_the_per_thread_stream_is_another_on_each_thread(gpu):
    ambiguous = gpu.borrow_stream(2)
    with hold(ambiguous), ThreadPoolExecutor(1) as pool:
        held = ambiguous.record()
        pool.submit(ambiguous.synchronize).result()
        assert not held.done()
    held.synchronize()


def test_hold_gives_up_rather_than_hang(s):
    with pytest.raises(TimeoutError, match="held for over"), hold(s, timeout=0.05):
        s.synchronize()


def test_a_full_queue_blocks_only_its_caller(dev, s):
    source, target, spare = put(dev, np.arange(8), np.zeros(4, int), np.zeros(8, int))
    # The driver would make creating a stream or an event wait too, so have them ready.
    other, events = dev.stream(), [s.record() for _ in range(1500)]
    events.pop().synchronize()
    events.clear()
    worker = threading.Thread(
        target=lambda: [target.copy_from(source[::2], stream=s) for _ in range(3000)]
    )
    with hold(s):
        worker.start()
        worker.join(0.3)
        assert worker.is_alive()
        spare.copy_from(source, stream=other)
        assert spare.numpy()[-1] == 7
    worker.join()
    assert target.numpy().tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("shared", [True, False])
def test_threads(dev, s, shared):
    cache, model = cache_pair(dev, num_blocks=25)

    def work(thread):
        stream = s if shared else dev.stream()
        for slot in range(thread * 50, thread * 50 + 50):
            k, v = rows(1, seed=slot)
            cache.store(0, k, v, [slot], stream=stream)
            model.store(0, k, v, [slot])
            assert cache.gather(0, [slot], stream=stream)[1].numpy().tobytes() == v.tobytes()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert_cache(cache, model)


def test_a_hold_ends_by_itself_while_another_thread_frees(gpu):
    run_script("""
        import contextlib, faulthandler, threading, time
        import kvcuda as kv
        dev = kv.Device(0)
        faulthandler.dump_traceback_later(30, exit=True)
        s, end = dev.stream(), time.monotonic() + 1
        def free():
            while time.monotonic() < end:
                kv.empty(4 << 20, "uint8", device=dev)
                dev.trim()
        (thread := threading.Thread(target=free)).start()
        while thread.is_alive():
            with contextlib.suppress(TimeoutError), kv.testing.hold(s, timeout=0.005):
                s.record().done()
    """)
