"""FlashInfer's and vLLM's causal attention, reading a kvcuda cache in place.

    attention = FlashInfer(cache, num_heads=32)    # or VllmTriton
    attention.plan(step)                           # once a step; plan(step, counts) for a prefill
    attention.run(layer, q, out)                   # once a layer, after its store

Both calls use torch's current stream. `q` and `out` are torch tensors [tokens, heads, head size].
`out` is contiguous, and `q` may be a slice of a fused QKV array. The cache may have any layout and
any page stride. With `window`, a token sees itself and `window - 1` earlier ones.

Both read bfloat16, and fp8 with a scale a token. vLLM also reads int8, and FlashInfer NVFP4 whose
static scales are 1.

`plan(step)` is a decode step, with a token in `q` for every row, padding included. Its `run` calls
can be captured in a CUDA graph, once one has run outside it. Before each replay, plan a step of the
same table with as many rows.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

import kvcuda as kv

TO_PNHD = {"NHD": (0, 1, 2, 3), "HND": (0, 2, 1, 3), "HPND": (1, 2, 0, 3)}
FLASHINFER_CAUSAL, FLASHINFER_NHD = 1, 0  # Its codes for a mask and a layout.
FLASHINFER_DTYPES = {
    ("bfloat16", None): torch.bfloat16,
    ("float8_e4m3fn", "token"): torch.float8_e4m3fn,
    ("float4_e2m1fn", None): torch.uint8,
}


def in_token_order(layer: kv.ndarray, layout: str) -> Any:
    """A torch view of a layer's pages or scales, with the axes [blocks, tokens, heads, ...]."""
    return torch.from_dlpack(layer).permute(TO_PNHD[layout][: layer.ndim])


class Attention(ABC):
    def __init__(self, cache: kv.PagedCache, num_heads: int, window: int | None = None) -> None:
        self.spec, self.num_heads = cache.spec, num_heads
        self.scale = cache.spec.head_dim**-0.5
        self.window_left = -1 if window is None else window - 1
        unscaled: list[Any] = [None] * cache.spec.num_layers
        self.keys, self.values, self.key_scales, self.value_scales = (
            [in_token_order(layer, cache.layout) for layer in layers] or unscaled
            for layers in (cache.keys, cache.values, cache.key_scales, cache.value_scales)
        )

    def choose(self, by_page_type: Mapping[tuple[str, str | None], Any]) -> Any:
        """The entry for the cache's dtype and `scales`."""
        page_type = self.spec.dtype.name, self.spec.scales
        if page_type not in by_page_type:
            raise TypeError(f"the cache is {page_type}, but must be one of {list(by_page_type)}")
        return by_page_type[page_type]

    @abstractmethod
    def plan(self, step: kv.Step, counts: Sequence[int] | None = None) -> None:
        """Take the step that `run` will read. `counts` are those that were committed."""

    @abstractmethod
    def run(self, layer: int, q: Any, out: Any) -> None:
        """Queue one layer's attention of `q` into `out`."""


class VllmTriton(Attention):
    """vLLM's Triton unified attention, without its split of long sequences for small batches."""

    def __init__(self, cache: kv.PagedCache, num_heads: int, window: int | None = None) -> None:
        from vllm.v1.attention.ops.triton_unified_attention import unified_attention
        from vllm.v1.kv_cache_interface import KVQuantMode

        modes = {
            ("bfloat16", None): KVQuantMode.NONE,
            ("int8", "token"): KVQuantMode.INT8_PER_TOKEN_HEAD,
            ("float8_e4m3fn", "token"): KVQuantMode.FP8_PER_TOKEN_HEAD,
        }
        super().__init__(cache, num_heads, window)
        self.kernel, self.mode = unified_attention, self.choose(modes)

    def plan(self, step: kv.Step, counts: Sequence[int] | None = None) -> None:
        self.longest_query = 1 if counts is None else int(max(counts))
        self.query_starts, self.seq_lens, self.block_table = map(
            torch.from_dlpack, (step.query_starts, step.seq_lens, step.block_table)
        )

    def run(self, layer: int, q: Any, out: Any) -> None:
        self.kernel(
            q,
            self.keys[layer],
            self.values[layer],
            out,
            cu_seqlens_q=self.query_starts,
            max_seqlen_q=self.longest_query,
            seqused_k=self.seq_lens,
            max_seqlen_k=self.block_table.shape[1] * self.spec.block_size,
            softmax_scale=self.scale,
            causal=True,
            window_size=(self.window_left, 0),
            block_table=self.block_table,
            softcap=0,
            q_descale=None,
            k_descale=None,
            v_descale=None,
            kv_quant_mode=self.mode,
            k_scale_cache=self.key_scales[layer],
            v_scale_cache=self.value_scales[layer],
        )


@cache
def compile_flashinfer(head_dim: int, windowed: bool, page_dtype: Any) -> Any:
    """FlashInfer's FA2 module for bfloat16 queries, with only its paged causal kernel.

    That takes about a minute, and FlashInfer keeps the result on disk. Call this from a thread to
    compile beside other work.
    """
    from flashinfer.jit.attention.modules import _gen_batch_prefill_primary_module

    whole = _gen_batch_prefill_primary_module(
        "fa2",
        dtype_q=torch.bfloat16,
        dtype_kv=page_dtype,
        dtype_o=torch.bfloat16,
        dtype_idx=torch.int32,
        head_dim_qk=head_dim,
        head_dim_vo=head_dim,
        pos_encoding_mode=0,
        use_sliding_window=windowed,
        use_logits_soft_cap=False,
        use_fp16_qk_reduction=False,
        use_token_head_sf=page_dtype == torch.float8_e4m3fn,
    )
    wanted = f"batch_prefill_paged_kernel_mask_{FLASHINFER_CAUSAL}.cu"
    return dataclasses.replace(
        whole,
        name=f"{whole.name}_causal",  # FlashInfer's own wrappers must not find this module.
        sources=[x for x in whole.sources if x.name == wanted or "_mask_" not in x.name],
        extra_ldflags=["-Wl,-z,lazy"],  # The seven other kernels stay undefined.
    ).build_and_load()


@cache
def one_query_each(num_rows: int) -> Any:
    """The query starts of a decode step. They are kept, since graphs hold their address."""
    return torch.arange(num_rows + 1, dtype=torch.int32, device="cuda")


class FlashInfer(Attention):
    """FlashInfer's FA2 paged kernel, which serves both its prefill and its tensor-core decode.

    This calls the compiled module as FlashInfer's wrappers do. They would compile eight kernels,
    and copy the CSR arrays that a step already has on the device.
    """

    def __init__(self, cache: kv.PagedCache, num_heads: int, window: int | None = None) -> None:
        super().__init__(cache, num_heads, window)
        page_dtype = self.choose(FLASHINFER_DTYPES)
        self.module = compile_flashinfer(cache.spec.head_dim, window is not None, page_dtype)
        self.partial_sums = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
        self.schedule = torch.zeros(8 << 20, dtype=torch.uint8, device="cuda")
        self.pinned_schedule = torch.zeros(8 << 20, dtype=torch.uint8, pin_memory=True)
        self.schedule_uploaded = torch.cuda.Event()
        self.dependent_launch = torch.cuda.get_device_capability() >= (9, 0)

    def plan(self, step: kv.Step, counts: Sequence[int] | None = None) -> None:
        indptr, _, last_page_len = step.csr_host
        if not indptr[-1]:  # torch gives empty indices no address, so a graph would keep none.
            raise ValueError("the step is all padding, but must have a row with a block")
        num_rows, block_size, is_decode = len(last_page_len), self.spec.block_size, counts is None
        seq_lens = np.maximum(np.diff(indptr) - 1, 0) * block_size + last_page_len
        if counts is None:
            query_starts, self.query_starts = np.arange(num_rows + 1), one_query_each(num_rows)
        else:
            query_starts = np.pad(counts, (1, num_rows - len(counts))).cumsum()
            self.query_starts = torch.from_dlpack(step.query_starts)
        self.csr = [torch.from_dlpack(array) for array in step.csr]

        self.schedule_uploaded.synchronize()  # Planning rewrites what the last plan uploads.
        self.launch = self.module.plan(
            self.partial_sums,
            self.schedule,
            self.pinned_schedule,
            *(torch.from_numpy(x.astype(np.int32)) for x in (query_starts, indptr, seq_lens)),
            int(query_starts[-1]),
            num_rows,
            self.num_heads,
            self.spec.num_kv_heads,
            block_size,
            is_decode,  # enable_cuda_graph: the launch then depends only on the number of rows.
            self.spec.head_dim,
            self.spec.head_dim,
            True,  # causal
            self.window_left,
            -1,  # fixed_split_size
            False,  # disable_split_kv
            0,  # num_colocated_ctas
            int(is_decode),  # uniform_q_len
            is_decode,  # fixed_uniform_q_len
        )
        self.schedule_uploaded.record()

    def run(self, layer: int, q: Any, out: Any) -> None:
        self.module.paged_run(
            self.partial_sums,
            self.schedule,
            self.launch,
            q,
            self.keys[layer],
            self.values[layer],
            self.query_starts,
            *self.csr,
            out,
            None,  # lse
            FLASHINFER_CAUSAL,
            FLASHINFER_NHD,
            self.window_left,
            self.dependent_launch,
            *[None] * 6,  # Custom masks, ALiBi and multi-item scoring.
            self.key_scales[layer],
            self.value_scales[layer],
            0.0,  # logits_soft_cap
            self.scale,
            1.0,  # rope_rcp_scale and rope_rcp_theta, unused: q and k come rotated.
            1.0,
            0,  # token_pos_in_items_len
        )
