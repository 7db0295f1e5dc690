"""How everything is timed. Each result is a median, in microseconds."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from statistics import median
from typing import Any

import torch

import kvcuda as kv

Result = tuple[dict[str, float], dict[str, Any]]  # Figures, and the raw timings behind them.
Call = Callable[[int], object]  # Given the call's number, so that it can rotate its buffers.


@cache
def shared_stream() -> kv.Stream:
    """One stream for kvcuda and, as torch's current stream, for the peers."""
    stream = kv.Device(0).stream()
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream.handle))
    return stream


def require_equal(ours: Any, theirs: Any, what: str) -> None:
    if not torch.equal(ours, theirs):
        raise AssertionError(f"{what}: kvcuda and its baseline computed different results")


def capture(call: Call, count: int) -> kv.Graph:
    stream = shared_stream()
    call(0)  # A peer may compile.
    with stream.device.capture(stream) as graph:
        for i in range(count):
            call(i)
    return graph


def time_graphs(
    graphs: Mapping[str, kv.Graph], count: int, prepare: Callable[[], object], rounds: int = 9
) -> dict[str, float]:
    """GPU time of one of a graph's `count` launches. `prepare` queues work before each replay."""
    stream = shared_stream()
    times = {}
    for name, graph in graphs.items():
        spans = []
        for _ in range(2 + rounds):  # The first replays upload the graph and fill the caches.
            prepare()
            torch.cuda._sleep(200_000)  # Keeps the GPU busy while the host queues the replay.
            start = stream.record(timing=True)
            graph.replay(stream=stream)
            spans.append((start, stream.record(timing=True)))
        times[name] = round(median(b.elapsed_ms(a) for a, b in spans[2:]) * 1e3 / count, 4)
    return times


def time_host(calls: Mapping[str, Call], count: int, rounds: int) -> dict[str, float]:
    """Wall time of a call, in bursts that are too short to fill the driver's queue."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(1 + rounds):
        for name, call in calls.items():
            kv.Device(0).synchronize()
            start = time.perf_counter()
            for i in range(turn * count, (turn + 1) * count):
                call(i)
            samples[name].append((time.perf_counter() - start) * 1e6 / count)
    kv.Device(0).synchronize()
    return {name: round(median(values[1:]), 3) for name, values in samples.items()}
