import gc

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.testing import hold

from ..helpers import assert_cache, assert_same, cache_pair, put, rows


def test_capture_runs_nothing_and_replay_reads_new_contents(dev, s):
    cache, model = cache_pair(dev)
    k, v, slots, src, dst = put(dev, *rows(2), [1, 2], [0], [3])
    with dev.capture(s) as graph:
        cache.store(0, k, v, slots, stream=s)
        cache.copy_blocks(src, dst, stream=s)
        found = cache.gather(0, slots, stream=s)
    s.synchronize()
    assert_cache(cache, model)
    for seed in 1, 2:
        new = [*rows(2, seed=seed), [seed, 9]]
        for array, contents in zip((k, v, slots), new, strict=True):
            array.copy_from(contents, stream=s)
        graph.replay(stream=s)
        model.store(0, *new)
        model.copy_blocks([0], [3])
        assert_cache(cache, model)
        assert_same(found[1], new[1])


@pytest.mark.parametrize("borrowed", [False, True])
def test_a_graph_keeps_its_operands_and_a_replay_its_graph(dev, s, borrowed):
    given = s.handle if borrowed else s
    target = kv.zeros(4, "int64", device=dev)
    source = put(dev, [1, 2, 3, 4])
    with dev.capture(given) as graph:
        target.copy_from(source, stream=given)
    with hold(s):
        graph.replay(stream=s)
        del source, graph
        gc.collect()
        usurper = put(dev, [9, 9, 9, 9])
    assert target.numpy().tolist() == [1, 2, 3, 4]
    assert usurper.numpy()[0] == 9


def test_what_cannot_be_captured_raises_first(dev, s):
    cache, model = cache_pair(dev)
    table, outside = kv.BlockTable(1, 1, 16, device=dev), dev.stream().record()
    k, v = rows(1)
    given = put(dev, k, v, [5])
    with dev.capture(s) as graph:
        for call in [
            lambda: cache.store(0, *given[:2], [5], stream=s),
            lambda: cache.store(0, k, v, given[2], stream=s),
            lambda: cache.gather(0, np.array([5]), stream=s),
            lambda: table.commit([], [], [], stream=s),
            lambda: s.wait(outside),
            lambda: s.record().done(),
            dev.capture(s).__enter__,
            hold(s).__enter__,
            s.synchronize,
            dev.synchronize,
        ]:
            with pytest.raises(RuntimeError, match=r"captur|CUDA graph"):
                call()
        cache.store(0, *given, stream=s)
    graph.replay(stream=s)
    model.store(0, k, v, [5])
    assert_cache(cache, model)


def test_a_capture_may_fork_and_join(dev, s):
    source, side = put(dev, [1, 2]), dev.stream()
    with dev.capture(s) as graph:
        side.wait(s)
        middle = source.copy(stream=side)
        s.wait(side)
        result = middle[::-1].copy(stream=s)
    graph.replay()
    assert middle.numpy().tolist() == [1, 2]
    assert result.numpy().tolist() == [2, 1]
    side.synchronize()


def test_a_fork_must_be_joined_and_belong_to_this_capture(dev, s):
    source, side = put(dev, [1, 2]), dev.stream()
    with pytest.raises(RuntimeError, match="unjoined"), dev.capture(s):  # noqa: PT012
        side.wait(old := s.record())
        source.copy(stream=side)
    with dev.capture(s), pytest.raises(RuntimeError, match="capture has ended"):
        side.wait(old)
    assert source.copy(stream=side).numpy().tolist() == [1, 2]


def test_interleaved_views_are_no_overlap(dev, s):
    array = put(dev, [[1, 2], [3, 4]])
    with dev.capture(s) as graph:
        array[:, 0].copy_from(array[:, 1], stream=s)
    graph.replay(stream=s)
    assert array.numpy().tolist() == [[2, 2], [4, 4]]


def test_a_failed_capture_leaves_the_stream_usable(dev, s):
    with pytest.raises(KeyError), dev.capture(s) as graph:
        raise KeyError
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay(stream=s)
    assert put(dev, [3]).copy(stream=s).numpy() == 3
    with pytest.raises(ValueError, match="default stream"):
        dev.capture(None)
