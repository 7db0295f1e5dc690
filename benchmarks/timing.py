"""How everything is timed. Rivals take turns, and each result is a median."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from statistics import median
from typing import Any

import torch

import kvcuda as kv

Result = tuple[dict[str, float], dict[str, Any]]  # Figures, and the raw timings behind them.
Call = Callable[[int], object]  # Given the call's number, so that it can rotate its buffers.
Burst = Callable[[], object]
Work = Callable[[], Any]  # It queues work, and returns what must be waited for.

GIB = 2**30
LINK_TURNS = 15  # A shared machine's link is unsteady.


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
    graphs: Mapping[str, kv.Graph], count: int, prepare: Callable[[], object], turns: int = 3
) -> dict[str, float]:
    """Microseconds on the GPU for one of a graph's `count` launches. `prepare` precedes each."""
    stream = shared_stream()

    def replay(graph: kv.Graph) -> tuple[kv.Event, kv.Event]:
        prepare()
        torch.cuda._sleep(200_000)  # Keeps the GPU busy while the host queues the replay.
        start = stream.record(timing=True)
        graph.replay(stream=stream)
        return start, stream.record(timing=True)

    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(turns):
        for name, graph in graphs.items():
            spans = [replay(graph) for _ in range(4)][1:]  # The first follows a rival's.
            samples[name] += [end.elapsed_ms(start) * 1e3 / count for start, end in spans]
    return {name: round(median(values), 4) for name, values in samples.items()}


def time_host(
    rivals: Mapping[str, Callable[[], Burst]], count: int, turns: int
) -> dict[str, float]:
    """Microseconds for one of a burst's `count` calls, too few to fill the driver's queue.

    Each rival prepares its next burst, and that is not timed.
    """
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + turns):  # The first warms up.
        for name, prepare in rivals.items():
            burst = prepare()
            kv.Device(0).synchronize()
            start = time.perf_counter()
            burst()
            samples[name].append((time.perf_counter() - start) * 1e6 / count)
    kv.Device(0).synchronize()
    return {name: round(median(values[1:]), 3) for name, values in samples.items()}


def milliseconds(
    rivals: Mapping[str, Work], turns: int = 5, prepare: Burst = list
) -> dict[str, float]:
    """GPU time from before the call until all that it returns has ended. `prepare` is untimed."""
    stream = shared_stream()
    samples: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(1 + turns):
        for name, work in rivals.items():
            prepare()
            stream.device.synchronize()
            start = stream.record(timing=True)
            for awaited in work() or ():
                stream.wait(awaited)
            samples[name].append(stream.record(timing=True).elapsed_ms(start))
    stream.device.synchronize()
    return {name: round(median(values[1:]), 4) for name, values in samples.items()}


class Link:
    """Plain copies of pinned memory: the limit."""

    def __init__(self) -> None:
        self.pinned = [kv.zeros(GIB, "uint8", device=0, memory="pinned") for _ in range(3)]
        self.device = [kv.zeros(GIB, "uint8", device=0) for _ in range(3)]
        self.streams = [kv.Device(0).stream(priority) for priority in ("low", "low", "high")]

    def copy(self, lane: int, to_gpu: bool, nbytes: int = GIB) -> list[Any]:
        ends = self.device[lane][:nbytes], self.pinned[lane][:nbytes]
        dst, src = ends if to_gpu else ends[::-1]
        self.streams[lane].wait(shared_stream())
        dst.copy_from(src, stream=self.streams[lane])
        return [self.streams[lane].record()]
