"""`store` and `gather` against SGLang's kernel, vLLM's Triton kernel and a plain copy."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from typing import Any

import cupy
import torch
from sglang.kernels.ops.kvcache.kvcache import can_use_store_cache, store_cache
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

import kvcuda as kv

from .timing import (
    Burst,
    Call,
    Result,
    capture,
    require_equal,
    shared_stream,
    time_graphs,
    time_host,
)

LAYERS, BLOCK_SIZE, BLOCKS = 32, 16, 2048
LAUNCHES = 4 * LAYERS  # In one graph, each with a K and V of its own.
ROW_ELEMENTS = [2**n for n in range(6, 11)]
LLAMA_ELEMENTS = 1024  # 8 KV heads of 128.
TOKENS = [2**n for n in range(15)]


class Workload:
    """Random K, V and slots, seen by torch and by kvcuda."""

    def __init__(self, elements: int, tokens: int) -> None:
        heads = max(1, elements // 128)
        self.tokens, self.head_shape = tokens, (heads, elements // heads)
        shape = LAUNCHES, 2, tokens, *self.head_shape
        self.rows = torch.randn(shape, dtype=torch.bfloat16, device="cuda")
        self.slots = torch.empty(LAUNCHES // LAYERS, tokens, dtype=torch.int64, device="cuda")
        self.shuffle()
        self.operands = [(*self.rows[i], self.slots[i // LAYERS]) for i in range(LAUNCHES)]
        self.views = [[kv.asarray(x, stream=shared_stream()) for x in xs] for xs in self.operands]

    def shuffle(self) -> None:
        """New slots, in place. SGLang reserves slot 0."""
        for slots in self.slots:
            slots.copy_(torch.randperm(BLOCKS * BLOCK_SIZE - 1, device="cuda")[: self.tokens] + 1)

    def new_cache(self, dtype: Any = torch.bfloat16, layout: str = "NHD") -> Any:
        heads, width = self.head_shape
        size = {"P": BLOCKS, "N": BLOCK_SIZE, "H": heads, "D": width}
        shape = [size[axis] for axis in (layout if "P" in layout else "P" + layout)]
        return torch.zeros(LAYERS, 2, *shape, dtype=dtype, device="cuda")

    def kvcuda(self, memory: Any, **options: Any) -> Call:
        cache, s, views = wrap(memory, **options), shared_stream(), self.views

        def call(i: int) -> None:
            k, v, slots = views[i]
            cache.store(i % LAYERS, k, v, slots, stream=s)

        return call

    def sglang_arguments(self, memory: Any) -> list[tuple[Any, ...]]:
        flat = memory.view(LAYERS, 2, BLOCKS * BLOCK_SIZE, -1)
        return [
            (k.flatten(1), v.flatten(1), *flat[i % LAYERS], slots)
            for i, (k, v, slots) in enumerate(self.operands)
        ]

    def sglang(self, memory: Any) -> Call:
        arguments = self.sglang_arguments(memory)
        return lambda i: store_cache(*arguments[i])

    def vllm_triton(self, memory: Any, scale: Any) -> Call:
        def call(i: int) -> None:
            k, v, slots = self.operands[i]
            triton_reshape_and_cache_flash(k, v, *memory[i % LAYERS], slots, "fp8", scale, scale)

        return call


def wrap(memory: Any, **options: Any) -> kv.PagedCache:
    return kv.PagedCache.wrap(memory[:, 0], memory[:, 1], stream=shared_stream(), **options)


def require_same_writes(memory: Any, ours: kv.Graph, theirs: kv.Graph, what: str) -> None:
    results = []
    for graph in ours, theirs:
        memory.view(torch.uint8).fill_(0xA5)
        graph.replay(stream=shared_stream())
        results.append(memory.view(torch.int32).clone())
    require_equal(results[0], results[1], what)


def grid_point(elements: int, tokens: int, ballast: Any) -> dict[str, Any]:
    work, scale = Workload(elements, tokens), torch.full((1,), 0.5, device="cuda")
    wide, narrow = work.new_cache(), work.new_cache(torch.float8_e4m3fn)
    calls = {
        "kvcuda": work.kvcuda(wide),
        "sglang": work.sglang(wide),
        "kvcuda_fp8": work.kvcuda(narrow, k_scale=scale, v_scale=scale),
        "vllm_fp8": work.vllm_triton(narrow, scale),
    }
    graphs = {name: capture(call, LAUNCHES) for name, call in calls.items()}
    point = f"{tokens} rows of {elements}"
    require_same_writes(wide, graphs["kvcuda"], graphs["sglang"], f"SGLang at {point}")
    require_same_writes(narrow, graphs["kvcuda_fp8"], graphs["vllm_fp8"], f"vLLM at {point}")

    def flush() -> None:
        work.shuffle()
        ballast.sum()

    flushed = time_graphs(graphs, LAUNCHES, flush)
    return {
        "elements": elements,
        "tokens": tokens,
        **time_graphs(graphs, LAUNCHES, work.shuffle),
        **{f"{name}_flushed": value for name, value in flushed.items()},
    }


def behind_producer(tokens: int) -> dict[str, Any]:
    """Each store follows an ordinary kernel that writes its K and V, as a projection does.

    That kernel does not trigger early, so stores cannot overlap as they do on the grid. Its time
    is included.
    """
    work = Workload(LLAMA_ELEMENTS, tokens)
    memory = work.new_cache()

    def produced(store: Call) -> Call:
        def call(i: int) -> None:
            work.rows[i].mul_(1)  # It rewrites the same values, so replays stay comparable.
            store(i)

        return call

    stores = {"kvcuda": work.kvcuda(memory), "sglang": work.sglang(memory), "producer": lambda i: i}
    graphs = {name: capture(produced(store), LAUNCHES) for name, store in stores.items()}
    what = f"SGLang behind a producer at {tokens} rows"
    require_same_writes(memory, graphs["kvcuda"], graphs["sglang"], what)
    return {"tokens": tokens, **time_graphs(graphs, LAUNCHES, work.shuffle)}


def against_copy(elements: int, layout: str) -> dict[str, Any]:
    work, s = Workload(elements, TOKENS[-1]), shared_stream()
    memory = work.new_cache(layout=layout)
    cache, copies = wrap(memory, layout=layout), torch.zeros_like(work.rows[:LAYERS])
    outs = [[kv.asarray(x, stream=s) for x in pair] for pair in copies]
    calls: dict[str, Call] = {
        "store": work.kvcuda(memory, layout=layout),
        "gather": lambda i: cache.gather(i, work.views[i][2], out=outs[i], stream=s),
        "copy": lambda i: copies[i].copy_(work.rows[i]),
    }
    graphs = {name: capture(call, LAYERS) for name, call in calls.items()}
    graphs["store"].replay(stream=s)
    copies.zero_()
    graphs["gather"].replay(stream=s)
    require_equal(copies, work.rows[:LAYERS], f"a round trip through {layout}")
    return {"elements": elements, "layout": layout, **time_graphs(graphs, LAYERS, work.shuffle)}


def host_times() -> dict[str, float]:
    """A decode step of 32 sequences on Llama 3.1 8B's shape."""
    work = Workload(LLAMA_ELEMENTS, 32)
    memories = {name: work.new_cache() for name in ("kvcuda", "kvcuda_cupy", "sglang")}
    sglang_arguments = work.sglang_arguments(memories["sglang"]) * 2

    def sglang_burst() -> None:
        for k, v, keys, values, slots in sglang_arguments:
            store_cache(k, v, keys, values, slots)

    def kvcuda_burst(memory: Any, operands: list[list[Any]], stream: Any) -> Burst:
        cache, arguments = wrap(memory), [(i % LAYERS, *xs) for i, xs in enumerate(operands * 2)]

        def burst() -> None:
            for layer, k, v, slots in arguments:
                cache.store(layer, k, v, slots, stream=stream)

        return burst

    with cupy.cuda.Stream(non_blocking=True) as theirs:
        arrays = [[cupy.from_dlpack(x) for x in operands] for operands in work.operands]
        own = kvcuda_burst(memories["kvcuda"], work.views, shared_stream())
        foreign = kvcuda_burst(memories["kvcuda_cupy"], arrays, theirs)
        rivals = {
            "kvcuda": lambda: own,
            "kvcuda_cupy": lambda: foreign,
            "sglang": lambda: sglang_burst,
        }
        times = time_host(rivals, 2 * LAUNCHES, turns=301)
    for name in "kvcuda", "kvcuda_cupy":
        require_equal(memories[name], memories["sglang"], name)
    return times


def first_call_seconds(library: str) -> float:
    with tempfile.TemporaryDirectory() as empty:
        env = {**os.environ, "SGLANG_JIT_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", "benchmarks.first_call", library]
        return round(float(subprocess.check_output(command, env=env).split()[-1]), 3)


def release_memory() -> None:
    torch.cuda.empty_cache()
    time.sleep(0.5)  # The driver wipes freed memory in the background, which takes bandwidth.


def ratios(points: list[dict[str, Any]], theirs: str, ours: str) -> list[float]:
    return [point[theirs] / point[ours] for point in points]


def measure() -> Result:
    shared_stream()
    torch.manual_seed(0)
    with ThreadPoolExecutor() as threads:  # SGLang compiles a kernel for each size of row.
        if not all(threads.map(can_use_store_cache, [2 * n for n in ROW_ELEMENTS])):
            raise RuntimeError("SGLang's store kernel did not compile; its warning says why")
    behind = [behind_producer(tokens) for tokens in TOKENS]
    release_memory()
    first = {library: first_call_seconds(library) for library in ("kvcuda", "sglang")}
    host = host_times()
    ballast = torch.ones(2**26, device="cuda")  # Several times the L2 cache.
    grid, layouts = [], []
    for elements in ROW_ELEMENTS:
        grid += [grid_point(elements, tokens, ballast) for tokens in TOKENS]
        release_memory()
    for elements in LLAMA_ELEMENTS, 128:
        layouts += [against_copy(elements, layout) for layout in ("NHD", "HND", "HPND")]

    figures = {
        "of_copy": min(row["copy"] / max(row["store"], row["gather"]) for row in layouts),
        "call_vs_sglang": host["sglang"] / host["kvcuda"],
        "call_cupy_vs_sglang": host["sglang"] / host["kvcuda_cupy"],
        "first_call_vs_sglang": first["sglang"] / first["kvcuda"],
        "behind_producer_vs_sglang": geometric_mean(ratios(behind, "sglang", "kvcuda")),
        "behind_producer_vs_sglang_worst": min(ratios(behind, "sglang", "kvcuda")),
    }
    llama = [point for point in grid if point["elements"] == LLAMA_ELEMENTS]
    for tail in "", "_flushed":
        plain, fp8 = (f"sglang{tail}", f"kvcuda{tail}"), (f"vllm_fp8{tail}", f"kvcuda_fp8{tail}")
        figures[f"gpu_vs_sglang{tail}"] = geometric_mean(ratios(grid, *plain))
        figures[f"gpu_vs_sglang{tail}_worst"] = min(ratios(grid, *plain))
        figures[f"fp8_vs_vllm{tail}"] = geometric_mean(ratios(grid, *fp8))
        figures[f"llama_vs_sglang{tail}"] = geometric_mean(ratios(llama, *plain))
        figures[f"llama_fp8_vs_vllm{tail}"] = geometric_mean(ratios(llama, *fp8))
    return figures, {
        "call_us": host,
        "first_call_s": first,
        "layouts_us": layouts,
        "behind_producer_us": behind,
        "grid_us": grid,
    }
