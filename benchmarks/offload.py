"""Offload and retrieve against plain copies, batched DMA, SGLang's kernel and vLLM's Triton one."""

import ctypes
import time
from functools import cache
from statistics import median
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver
from sglang.kernels.ops.kvcache.hicache import transfer_hicache_all_layer
from vllm.v1.kv_offload.cpu.swap_blocks_triton import swap_blocks_batch

import kvcuda as kv

from .timing import GIB, LINK_TURNS, Link, Result, Work, milliseconds, require_equal, shared_stream

URGENT_BYTES = 16 << 20
LAYERS, BLOCK_SIZE, HEAD_DIM = 32, 16, 128
DMA_TURNS = 3  # With small pages a turn takes half a second, far more than the link's noise.
SOURCE, TARGET, HOST = range(3)  # A round trip's blocks.


class Rig:
    """A 3 GiB cache of random bits, whose blocks are dealt at random into three sets."""

    def __init__(self, heads: int) -> None:
        spec = kv.CacheSpec(LAYERS, heads, HEAD_DIM, BLOCK_SIZE, "bfloat16")
        self.count = count = GIB // spec.block_bytes
        self.row_bytes = heads * HEAD_DIM * 2
        shape = LAYERS, 2, 3 * count, BLOCK_SIZE, heads, HEAD_DIM
        self.memory = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device="cuda")
        planes = self.memory.view(torch.bfloat16)
        cache = kv.PagedCache.wrap(planes[:, 0], planes[:, 1], stream=shared_stream())
        self.host = kv.HostCache(spec, 8 * count, device=0)
        self.mover = kv.Mover(cache, self.host)
        rng = np.random.default_rng(0)
        self.blocks = rng.permutation(3 * count).reshape(3, count)
        self.in_order = np.arange(3 * count).reshape(3, count)
        self.shuffled = rng.permutation(8 * count)[:count]  # Few of these are neighbours.

    def offload(self, parked: Any) -> list[Any]:
        return [self.mover.offload(self.blocks[0], parked, stream=shared_stream())]

    def retrieve(self, parked: Any, **options: Any) -> list[Any]:
        return [self.mover.retrieve(parked, self.blocks[1], stream=shared_stream(), **options)]

    def round_trip(self, offload: Work, retrieve: Work, what: str) -> None:
        source, target = torch.tensor(self.blocks[:2], device="cuda")
        self.memory.random_(-(2**15), 2**15)
        for work in offload, retrieve:
            milliseconds({what: work}, turns=1)
        require_equal(self.memory[:, :, target], self.memory[:, :, source], what)


def check(status: int, call: str) -> None:
    if status:
        raise RuntimeError(f"{call} failed: {driver.CUresult(status).name}")


@cache
def find_memcpy_batch() -> Any:
    """cuMemcpyBatchAsync as CUDA 12.8 declares it, taking C arrays as vLLM's C++ passes them.

    The Python binding converts a list element by element, which would slow the baseline.
    """
    status, address, _ = driver.cuGetProcAddress(b"cuMemcpyBatchAsync", 12080, 0)
    check(status, "cuGetProcAddress")
    if not address:
        raise RuntimeError("the batched DMA baseline needs a driver for CUDA 12.8 or later")
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    parameters = pointer, pointer, pointer, size, pointer, pointer, size, pointer, pointer
    return ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(int(address))


class Peers:
    """The baselines, which move pages between the rig's blocks and a pinned GiB."""

    def __init__(self, rig: Rig, pinned: kv.ndarray) -> None:
        self.row_bytes, page_bytes = rig.row_bytes, rig.row_bytes * BLOCK_SIZE
        on_gpu = np.array([[plane.data_ptr() for plane in layer] for layer in rig.memory])
        on_host = pinned.ptr + np.arange(2 * LAYERS).reshape(LAYERS, 2) * rig.count * page_bytes
        sides = [(on_gpu, rig.blocks[0]), (on_gpu, rig.blocks[1]), (on_host, rig.in_order[0])]
        self.sides = [
            (
                *(torch.tensor(bases[:, part].astype(np.uint64), device="cuda") for part in (0, 1)),
                torch.tensor(blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).flatten().cuda(),
            )
            for bases, blocks in sides
        ]
        self.pages = [
            torch.tensor((bases[..., None] + blocks * page_bytes).ravel()).pin_memory()
            for bases, blocks in sides
        ]
        self.sizes = torch.full_like(self.pages[0], page_bytes).pin_memory()
        self.page_bytes = page_bytes

    def sglang(self, src: int, dst: int) -> None:
        transfer_hicache_all_layer(
            *self.sides[dst],
            *self.sides[src],
            kv_cache_src_stride_bytes=self.row_bytes,
            kv_cache_dst_stride_bytes=self.row_bytes,
            page_size=BLOCK_SIZE,
        )

    def vllm_triton(self, src: int, dst: int) -> None:
        chunk = min(self.page_bytes, 8192)
        swap_blocks_batch(self.pages[src], self.pages[dst], self.sizes, bytes_per_chunk=chunk)

    def batched_dma(self, src: int, dst: int) -> None:
        """vLLM's default for every offload, and for retrieves of pages from 28 KiB."""
        attributes, orders = driver.CUmemcpyAttributes(), driver.CUmemcpySrcAccessOrder
        attributes.srcAccessOrder = (  # As vLLM chooses it.
            orders.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
            if src == HOST
            else orders.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        )
        first_copy, failed_copy = ctypes.c_size_t(0), ctypes.c_size_t()
        status = find_memcpy_batch()(
            *(array.data_ptr() for array in (self.pages[dst], self.pages[src], self.sizes)),
            len(self.sizes),
            attributes.getPtr(),
            ctypes.byref(first_copy),
            1,
            ctypes.byref(failed_copy),
            shared_stream().handle,
        )
        check(status, "the batched DMA baseline's cuMemcpyBatchAsync")


def dma_times(rig: Rig, peers: Peers) -> dict[str, float]:
    rivals: dict[str, Work] = {
        "dma_offload": lambda: peers.batched_dma(SOURCE, HOST),
        "dma_retrieve": lambda: peers.batched_dma(HOST, TARGET),
    }
    rig.round_trip(rivals["dma_offload"], rivals["dma_retrieve"], "batched DMA")
    return milliseconds(rivals, DMA_TURNS)


def bandwidths(rig: Rig, link: Link, peers: Peers) -> dict[str, float]:
    first, second = rig.in_order[:2]
    trips: dict[str, tuple[Work, Work]] = {
        "kvcuda": (lambda: rig.offload(first), lambda: rig.retrieve(first)),
        "fragmented": (lambda: rig.offload(rig.shuffled), lambda: rig.retrieve(rig.shuffled)),
        "layerwise": (lambda: rig.offload(second), lambda: rig.retrieve(second, layerwise=True)),
        "sglang": (lambda: peers.sglang(SOURCE, HOST), lambda: peers.sglang(HOST, TARGET)),
        "vllm": (lambda: peers.vllm_triton(SOURCE, HOST), lambda: peers.vllm_triton(HOST, TARGET)),
    }
    rivals: dict[str, Work] = {
        "link_offload": lambda: link.copy(0, False),
        "link_retrieve": lambda: link.copy(1, True),
        "link_duplex": lambda: link.copy(1, True) + link.copy(0, False),
        "kvcuda_duplex": lambda: rig.retrieve(second) + rig.offload(first),
        "bulk_retrieve": lambda: rig.retrieve(second, priority="low"),
        "first_layer": lambda: [rig.retrieve(second, layerwise=True)[0].layer(0)],
    }
    for name, (offload, retrieve) in trips.items():
        rig.round_trip(offload, retrieve, name)
        rivals |= {f"{name}_offload": offload, f"{name}_retrieve": retrieve}
    del rivals["layerwise_offload"]
    return milliseconds(rivals, LINK_TURNS)


def behind(bulk: Work, work: Work, turns: int = 9) -> float:
    """The time of `work`, begun once `bulk` is under way."""
    stream, samples = shared_stream(), []
    for _ in range(turns):
        stream.device.synchronize()
        running = bulk() or ()
        time.sleep(0.001)
        start = stream.record(timing=True)
        for awaited in work() or ():
            stream.wait(awaited)
        end = stream.record(timing=True)
        if any(each.done() for each in running):
            continue  # The host was held up, so there was nothing to be behind.
        samples.append(end.elapsed_ms(start))
    return round(median(samples), 4)


def interference(rig: Rig, link: Link, peers: Peers) -> dict[str, float]:
    first, second, third = rig.in_order
    few = URGENT_BYTES * rig.count // GIB
    weights, side = torch.ones(GIB // 4, device="cuda"), torch.cuda.Stream()

    def urgent() -> list[Any]:
        return [rig.mover.retrieve(third[:few], rig.blocks[2, :few], stream=shared_stream())]

    def plain_urgent() -> list[Any]:
        return link.copy(2, True, URGENT_BYTES)

    def step() -> None:
        """Reads 16 GiB, as a decode step reads its weights."""
        for _ in range(16):
            weights.sum()

    def beside(work: Work) -> list[Any]:
        with torch.cuda.stream(side):
            work()
        return [kv.Device(0).borrow_stream(side.cuda_stream).record()]

    return {
        "urgent_alone": behind(list, urgent),
        "urgent_behind": behind(
            lambda: rig.retrieve(second, priority="low") + rig.offload(first), urgent
        ),
        "plain_urgent_alone": behind(list, plain_urgent),
        "plain_urgent_behind": behind(
            lambda: link.copy(1, True) + link.copy(0, False), plain_urgent
        ),
        "step_alone": behind(list, step),
        "step_offload": behind(lambda: rig.offload(first), step),
        "step_retrieve": behind(lambda: rig.retrieve(second), step),
        "step_sglang_offload": behind(lambda: beside(lambda: peers.sglang(SOURCE, HOST)), step),
        "step_sglang_retrieve": behind(lambda: beside(lambda: peers.sglang(HOST, TARGET)), step),
    }


def pinning_seconds() -> dict[str, float]:
    spec = kv.CacheSpec(LAYERS, 8, HEAD_DIM, BLOCK_SIZE, "bfloat16")
    samples: dict[str, list[float]] = {"kvcuda": [], "driver": []}
    for _ in range(3):
        start = time.perf_counter()
        with kv.HostCache(spec, 8 * GIB // spec.block_bytes, device=0):
            samples["kvcuda"].append(time.perf_counter() - start)
        start = time.perf_counter()
        status, address = driver.cuMemHostAlloc(8 * GIB, 0)
        samples["driver"].append(time.perf_counter() - start)
        if status != driver.CUresult.CUDA_SUCCESS:
            raise MemoryError(f"cuMemHostAlloc: {status}")
        driver.cuMemFreeHost(address)
    return {name: round(median(values), 3) for name, values in samples.items()}


def measure() -> Result:
    shared_stream()
    link, shapes = Link(), {}
    for heads in 8, 1:
        rig = Rig(heads)
        peers = Peers(rig, link.pinned[2])
        shapes[f"{heads}_heads"] = (
            dma_times(rig, peers) | bandwidths(rig, link, peers) | interference(rig, link, peers)
        )
        rig.host.close()
    pinning = pinning_seconds()

    def ratios(*pairs: tuple[str, str]) -> list[float]:
        return [times[a] / times[b] for times in shapes.values() for a, b in pairs]

    def of_link(name: str, *directions: str) -> float:
        return min(ratios(*((f"link_{way}", f"{name}_{way}") for way in directions)))

    figures = {
        "of_link": of_link("kvcuda", "offload", "retrieve"),
        "fragmented_of_link": of_link("fragmented", "offload", "retrieve"),
        "duplex_of_link": of_link("kvcuda", "duplex"),
        "layerwise_of_link": of_link("layerwise", "retrieve"),
        "bulk_retrieve_of_link": of_link("bulk", "retrieve"),
        "vs_batched_dma": min(
            ratios(("dma_offload", "kvcuda_offload"), ("dma_retrieve", "kvcuda_retrieve"))
        ),
        "first_layer_share": max(ratios(("first_layer", "layerwise_retrieve"))),
        "urgent_slowdown": max(ratios(("urgent_behind", "urgent_alone"))),
        "step_slowdown": max(ratios(("step_offload", "step_alone"))),
        "retrieve_step_slowdown": max(ratios(("step_retrieve", "step_alone"))),
        "pin_vs_driver": pinning["driver"] / pinning["kvcuda"],
    }
    return figures, {"milliseconds": shapes, "pinning_s": pinning}
