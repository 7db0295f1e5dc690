"""vLLM's KVCacheManager, called as its scheduler calls it for decoding requests."""

from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig
from vllm.v1.request import Request

from .decoding import BLOCK_SIZE, SPEC, WIDTH, Decoder, Tokens
from .parts import require


class VllmDecoder(Decoder):
    """Its cache is full, and its hash is vLLM's default. Its block table is left out."""

    def __init__(self, length: int, num_blocks: int) -> None:
        super().__init__(length)
        layer = AttentionSpec(
            block_size=BLOCK_SIZE,
            num_kv_heads=SPEC.num_kv_heads,
            head_size=SPEC.head_dim,
            dtype=torch.bfloat16,
        )
        layers = {f"layer{i}": layer for i in range(SPEC.num_layers)}
        policy = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
        group = KVCacheGroup(layers, policy, BLOCK_SIZE)
        config = KVCacheConfig(num_blocks + 1, [], [group])  # It reserves a null block.
        init_none_hash(sha256)
        self.manager = KVCacheManager(config, WIDTH * BLOCK_SIZE, BLOCK_SIZE, BLOCK_SIZE)
        self.hasher, self.names = get_request_block_hasher(BLOCK_SIZE, sha256), map(str, count())
        self.requests: list[Any] = []
        self.fill(num_blocks)

    def new_request(self, prompt: Tokens) -> Any:
        sampling = SamplingParams(max_tokens=WIDTH * BLOCK_SIZE)
        return Request(next(self.names), prompt, sampling, None, block_hasher=self.hasher)

    def prefill(self, prompts: list[Tokens]) -> None:
        self.requests = [self.new_request(prompt) for prompt in prompts]
        for request in self.requests:
            blocks = self.manager.allocate_slots(request, request.num_tokens)
            require(blocks is not None, "vLLM has no room for a prompt")
            request.num_computed_tokens = request.num_tokens

    def burst(self, tokens: Tokens) -> Callable[[], object]:
        manager, requests, steps = self.manager, self.requests, tokens.tolist()

        def run() -> None:
            for new in steps:
                manager.new_step_starts()
                for request, token in zip(requests, new, strict=True):
                    request.append_output_token_ids(token)
                    manager.allocate_slots(request, 1)
                    request.num_computed_tokens += 1

        return run

    def finish(self) -> None:
        for request in self.requests:
            self.manager.free(request)
        self.requests = []

    def check(self) -> None:
        self.finish()
        hit = self.manager.get_num_cached_tokens
        self.check_hits(lambda text: hit(self.new_request(text)), "vLLM's cache")
