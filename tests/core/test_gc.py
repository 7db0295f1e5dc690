"""On Python 3.11 a garbage collection may start at any allocation of a container, even inside
`tuple(a_set)`. It runs destructors and lets other threads run, and either may call kvcuda."""

import gc
from contextlib import ExitStack, contextmanager

import pytest

import kvcuda as kv

from ..helpers import put

# Whether a given allocation starts a collection depends on how many came before it.
THRESHOLDS = [1, 2, 3]


@contextmanager
def at_each_collection(action, threshold):
    def hook(phase, _):
        if phase == "stop":
            action()
            pairs.extend((i, i) for i in range(50))

    # Tuples that come from the interpreter's free list start no collection, so it is kept empty.
    pairs = [(i, i) for i in range(3000)]
    usual = gc.get_threshold()
    gc.callbacks.append(hook)
    gc.set_threshold(threshold, 10**6, 10**6)
    try:
        yield
    finally:
        gc.set_threshold(*usual)
        gc.callbacks.remove(hook)


@pytest.mark.parametrize("threshold", THRESHOLDS)
@pytest.mark.parametrize("call", ["sweep", "numpy"])
def test_a_stream_becomes_busy_during_a_call(host, call, threshold):
    array = put(host, [7])
    for _ in range(30):  # Too many for a tuple from a free list.
        host.stream().record()
    with at_each_collection(lambda: host.stream().record(), threshold):
        for _ in range(20):
            if call == "sweep":
                host._timeline.sweep()
            else:
                assert array.numpy() == 7
    host.synchronize()


@pytest.mark.parametrize("threshold", THRESHOLDS)
def test_a_capture_begins_while_another_ends(host, threshold):
    source, target, stream = put(host, [7]), kv.zeros(1, "int64", device=host), host.stream()
    with ExitStack() as others:

        def begin():
            others.enter_context(host.capture(host.stream()))

        for _ in range(30):
            begin()
        with at_each_collection(begin, threshold), host.capture(stream) as graph:
            target.copy_from(source, stream=stream)
    graph.replay(stream=stream)
    assert target.numpy() == 7
    host.synchronize()  # It raises if any capture is still on record.
