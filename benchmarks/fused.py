"""`rotate_and_store`, and stores into quantised pages, against SGLang's and vLLM's kernels."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from statistics import geometric_mean
from typing import Any

import torch
from sglang.kernels.ops.attention.fused_qknorm_rope import fused_qk_norm_rope
from sglang.kernels.ops.attention.qk_norm_rope import qk_norm_rope
from sglang.kernels.ops.attention.rope import apply_rope_inplace_with_kvcache
from sglang.kernels.ops.attention.table_qk_norm_rope import table_qk_norm_rope_
from sglang.kernels.ops.kvcache.kvcache import store_cache
from vllm.models.beam.nvidia.attention_ops import beam_qk_norm_rope
from vllm.models.flint.ops.qk_norm_rope import qk_norm_rope_cache
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
    triton_reshape_and_cache_flash_per_token_head_quant,
)
from vllm.v1.kv_cache_interface import KVQuantMode

import kvcuda as kv
from kvcuda.testing import ReferenceCache

from .store import BLOCK_SIZE, BLOCKS, LAUNCHES, LAYERS, LLAMA_ELEMENTS, Workload, ratios, wrap
from .timing import Call, Result, capture, require_equal, shared_stream, time_graphs

TOKENS = [4**n for n in range(7)]
QUERY_ELEMENTS = 4096  # 32 heads of 128.
POSITIONS, THETA, EPS = 8192, 500_000.0, 1e-6
NVFP4 = "float4_e2m1fn"
VLLM_MODES = {
    "int8": KVQuantMode.INT8_PER_TOKEN_HEAD,
    "float8_e4m3fn": KVQuantMode.FP8_PER_TOKEN_HEAD,
}

Rotate = Callable[[int], Any]  # Given the launch's number. It returns the rotated Q.


def new_cache(dtype: str, head_dim: int = 128) -> kv.PagedCache:
    scales = "token" if dtype in VLLM_MODES else None
    heads = LLAMA_ELEMENTS // head_dim
    spec = kv.CacheSpec(LAYERS, heads, head_dim, BLOCK_SIZE, dtype, scales=scales)
    return kv.PagedCache(spec, BLOCKS, device=0)


class Projections:
    """A fused QKV array for each launch, and each library's way from there into one cache."""

    def __init__(self, tokens: int, head_dim: int = 128) -> None:
        self.tokens, self.head_dim = tokens, head_dim
        self.q_heads, self.kv_heads = QUERY_ELEMENTS // head_dim, LLAMA_ELEMENTS // head_dim
        widths = [QUERY_ELEMENTS, LLAMA_ELEMENTS, LLAMA_ELEMENTS]
        self.qkv = torch.randn(LAUNCHES, tokens, sum(widths), dtype=torch.bfloat16, device="cuda")
        self.flat = [qkv.split(widths, dim=1) for qkv in self.qkv]
        self.by_head = [[x.unflatten(1, (-1, head_dim)) for x in parts] for parts in self.flat]
        self.weights = (1 + torch.randn(2, head_dim, device="cuda") / 8).bfloat16()
        speeds = THETA ** -(torch.arange(0, head_dim, 2, device="cuda") / head_dim)
        angles = torch.arange(POSITIONS, device="cuda")[:, None] * speeds
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.positions = torch.randint(POSITIONS, (tokens,), device="cuda")
        self.positions_int32 = self.positions.int()
        self.slots = torch.empty(LAUNCHES // LAYERS, tokens, dtype=torch.int64, device="cuda")
        self.shuffle()
        shape = LAYERS, 2, BLOCKS, BLOCK_SIZE, self.kv_heads, head_dim
        self.memory = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
        self.sglang_cache = self.memory.view(LAYERS, 2, BLOCKS * BLOCK_SIZE, -1)
        # One of vLLM's kernels keeps each head's V behind its K.
        self.joint_cache = self.memory.view(LAYERS, BLOCKS, BLOCK_SIZE, self.kv_heads, -1)

    def shuffle(self) -> None:
        """New slots, in place. SGLang reserves slot 0."""
        for slots in self.slots:
            slots.copy_(torch.randperm(BLOCKS * BLOCK_SIZE - 1, device="cuda")[: self.tokens] + 1)

    def kvcuda(self, cache: kv.PagedCache | None = None, norm: bool = True) -> Rotate:
        target, s = cache or wrap(self.memory), shared_stream()
        q_weight, k_weight = self.weights if norm else (None, None)

        def call(i: int) -> Any:
            (q, k, v), where = (
                self.by_head[i],
                (self.slots[i // LAYERS], self.positions, self.cos_sin),
            )
            target.rotate_and_store(
                i % LAYERS, q, k, v, *where, q_weight=q_weight, k_weight=k_weight, stream=s
            )
            return self.flat[i][0]

        return call

    def vllm_flint(self, i: int) -> Any:
        norm = *self.weights, EPS
        where = *self.memory[i % LAYERS], self.slots[i // LAYERS]
        shape = self.q_heads, self.kv_heads, self.head_dim
        return qk_norm_rope_cache(self.qkv[i], self.positions, *norm, self.cos_sin, *where, *shape)

    def vllm_beam(self, i: int) -> Any:
        q, k, v = self.flat[i]
        rope = self.positions, self.cos_sin, self.head_dim, self.head_dim
        cache, slots = self.joint_cache[i % LAYERS].transpose(1, 2), self.slots[i // LAYERS]
        return beam_qk_norm_rope(
            q, k, *self.weights, EPS, *rope, value=v, kv_cache=cache, slot_mapping=slots
        )[0]

    def sglang_cuda(self, i: int) -> Any:
        rope = self.cos_sin, self.positions, self.head_dim
        return self.sglang_store(i, qk_norm_rope(*self.flat[i][:2], *self.weights, *rope, EPS))

    def sglang_triton(self, i: int) -> Any:
        shape = self.q_heads, self.kv_heads, self.head_dim
        table_qk_norm_rope_(
            self.qkv[i], self.positions, *self.weights, self.cos_sin, *shape, EPS, match_cuda=True
        )
        return self.sglang_store(i, self.flat[i][0])

    def sglang_theta(self, i: int) -> Any:
        """It computes its angles, and reads no table."""
        shape = self.q_heads, self.kv_heads, self.kv_heads, self.head_dim
        rope, without_yarn = (THETA, True, self.positions_int32), (1.0, 0.0, 0.0, 1.0)
        fused_qk_norm_rope(self.qkv[i], *shape, EPS, *self.weights, *rope, *without_yarn)
        return self.sglang_store(i, self.flat[i][0])

    def sglang_store(self, i: int, q: Any) -> Any:
        store_cache(*self.flat[i][1:], *self.sglang_cache[i % LAYERS], self.slots[i // LAYERS])
        return q

    def sglang_rope(self, i: int) -> Any:
        where = self.cos_sin, self.positions, self.slots[i // LAYERS]
        caches = self.sglang_cache[i % LAYERS]
        apply_rope_inplace_with_kvcache(*self.by_head[i], *caches, *where, is_neox=True)
        return self.flat[i][0]

    def peers_with_norm(self) -> dict[str, Rotate]:
        peers = self.vllm_flint, self.vllm_beam, self.sglang_cuda, self.sglang_triton
        return {peer.__name__: peer for peer in (*peers, self.sglang_theta)}

    def require_agreement(self, ours: Rotate, peers: Mapping[str, Rotate]) -> None:
        """To a few last places, since the libraries round at different steps."""
        original = self.qkv[0].clone()

        def outcome(call: Rotate) -> Any:
            self.qkv[0].copy_(original)
            self.memory[0].zero_()
            q = call(0)
            cache = self.sglang_cache[0]
            if call == self.vllm_beam:
                cache = torch.stack(self.joint_cache[0].chunk(2, dim=-1)).view_as(cache)
            return torch.cat([q, *cache[:, self.slots[0]]], dim=1).float()

        expected = outcome(ours)
        for name, peer in peers.items():
            if not torch.allclose(outcome(peer), expected, atol=0.07, rtol=0.01):
                raise AssertionError(f"kvcuda and {name} disagree at {self.tokens} tokens")


def race(calls: Mapping[str, Call], rows: Any, shuffle: Callable[[], object]) -> dict[str, float]:
    """Each call's time back to back, and behind an ordinary kernel that writes its `rows`."""

    def produced(call: Call) -> Call:
        return lambda i: (rows[i].mul_(1), call(i))

    behind = {f"{name}_behind": produced(call) for name, call in calls.items()}
    graphs = {name: capture(call, LAUNCHES) for name, call in {**calls, **behind}.items()}
    return time_graphs(graphs, LAUNCHES, shuffle)


def compile_peers() -> None:
    """Side by side, as nvcc takes several seconds for each."""
    work = Projections(1)
    kernels = work.sglang_cuda, work.sglang_theta, work.sglang_rope
    torch.cuda.synchronize()
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda call: call(0), kernels))
    torch.cuda.synchronize()


def rotation_point(tokens: int, quantised: Mapping[str, kv.PagedCache]) -> dict[str, float]:
    work = Projections(tokens)
    peers, ours, ours_rope = work.peers_with_norm(), work.kvcuda(), work.kvcuda(norm=False)
    work.require_agreement(ours, peers)
    work.require_agreement(ours_rope, {"sglang_rope": work.sglang_rope})
    calls = {"kvcuda": ours, **peers, "kvcuda_rope": ours_rope, "sglang_rope": work.sglang_rope}
    calls |= {f"kvcuda_{dtype}": work.kvcuda(cache) for dtype, cache in quantised.items()}
    times = race(calls, work.qkv, work.shuffle)
    best = {f"best{way}": min(times[name + way] for name in peers) for way in ("", "_behind")}
    return {"tokens": tokens, **times, **best}


def head_size_point(tokens: int, head_dim: int) -> dict[str, float]:
    """Rows of the same length, cut into other heads."""
    work = Projections(tokens, head_dim)
    times = race({"kvcuda": work.kvcuda()}, work.qkv, work.shuffle)
    return {"tokens": tokens, "head_dim": head_dim, **times}


def plain_store(work: Workload, cache: kv.PagedCache) -> Call:
    return lambda i: cache.store(i % LAYERS, *work.views[i], stream=shared_stream())


def token_scales_point(tokens: int, cache: kv.PagedCache) -> dict[str, float]:
    work, mode = Workload(LLAMA_ELEMENTS, tokens), VLLM_MODES[cache.spec.dtype.name]
    by_layer = zip(cache.keys, cache.values, cache.key_scales, cache.value_scales, strict=True)
    layers = [[torch.from_dlpack(array) for array in arrays] for arrays in by_layer]

    def vllm(i: int) -> None:
        k, v, slots = work.operands[i]
        triton_reshape_and_cache_flash_per_token_head_quant(k, v, *layers[i % LAYERS], slots, mode)

    def outcome(call: Call) -> Any:
        for array in layers[0]:
            array.view(torch.uint8).zero_()
        call(0)
        return torch.stack([layers[0][i].float() * layers[0][i + 2][..., None] for i in (0, 1)])

    # Triton's division is not exact, so now and then a value on a tie gets the neighbouring code.
    calls = {"kvcuda": plain_store(work, cache), "vllm": vllm}
    ours, theirs = map(outcome, calls.values())
    if (ours - theirs).norm() > 0.005 * ours.norm():
        raise AssertionError(f"kvcuda and vLLM disagree at {tokens} tokens of {cache.spec.dtype}")
    return {"tokens": tokens, **race(calls, work.rows, work.shuffle)}


def nvfp4_against_copy(cache: kv.PagedCache, tokens: int = 16_384) -> dict[str, float]:
    work = Workload(LLAMA_ELEMENTS, tokens)
    copies = torch.zeros_like(work.rows[:LAYERS])
    calls = {"store": plain_store(work, cache), "copy": lambda i: copies[i].copy_(work.rows[i])}
    graphs = {name: capture(call, LAYERS) for name, call in calls.items()}
    model = ReferenceCache(cache.spec, 4)
    k, v, slots = (array[:64] for array in work.views[0])
    model.store(0, k.numpy(), v.numpy(), range(64))
    found = cache.gather(0, slots, stream=shared_stream())
    for ours, expected in zip(found, model.gather(0, range(64)), strict=True):
        require_equal(torch.from_dlpack(ours).cpu(), torch.from_numpy(expected), "NVFP4")
    read = work.rows[0].nbytes
    written = tokens * cache.spec.block_bytes // (LAYERS * BLOCK_SIZE)
    times = time_graphs(graphs, LAYERS, work.shuffle)
    return {**times, "store_bytes": read + written, "copy_bytes": 2 * read}


def measure() -> Result:
    shared_stream()
    torch.manual_seed(0)
    compile_peers()
    caches = {dtype: new_cache(dtype) for dtype in (*VLLM_MODES, NVFP4)}
    rotations = [rotation_point(tokens, caches) for tokens in TOKENS]
    head_sizes = [head_size_point(n, width) for n in (16, 4096) for width in (64, 128, 256)]
    scaled = {dtype: [token_scales_point(n, caches[dtype]) for n in TOKENS] for dtype in VLLM_MODES}
    nvfp4 = nvfp4_against_copy(caches[NVFP4])

    def mean(points: list[dict[str, float]], theirs: str, ours: str, way: str = "") -> float:
        return geometric_mean(ratios(points, theirs + way, ours + way))

    rope = [mean(rotations, "sglang_rope", "kvcuda_rope", way) for way in ("", "_behind")]
    speeds = {name: nvfp4[f"{name}_bytes"] / nvfp4[name] for name in ("store", "copy")}
    figures = {
        "vs_best_peer": mean(rotations, "best", "kvcuda"),
        "behind_producer": mean(rotations, "best", "kvcuda", "_behind"),
        "rope_vs_sglang": min(rope),
        "token_scales_vs_vllm": min(mean(points, "vllm", "kvcuda") for points in scaled.values()),
        "token_scales_behind_producer": min(
            mean(points, "vllm", "kvcuda", "_behind") for points in scaled.values()
        ),
        "nvfp4_of_copy": speeds["store"] / speeds["copy"],
    }
    return figures, {
        "rotations_us": rotations,
        "head_sizes_us": head_sizes,
        "token_scales_us": scaled,
        "nvfp4_us": nvfp4,
    }
