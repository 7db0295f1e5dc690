"""Print the seconds that one library takes to build a cache and finish its first store.

It runs in a process of its own. Imports and the CUDA context come first, for both libraries.
"""

import sys
import time

import torch
from sglang.kernels.ops.kvcache.kvcache import store_cache

import kvcuda as kv

from .timing import require_equal


def main(library: str) -> None:
    k, v = torch.randn(2, 32, 8, 128, dtype=torch.bfloat16, device="cuda")
    slots = torch.arange(1, 33, device="cuda")
    torch.zeros(1, dtype=torch.bfloat16, device="cuda").item()
    start = time.perf_counter()
    if library == "kvcuda":
        cache = kv.PagedCache(kv.CacheSpec(32, 8, 128, 16, "bfloat16"), 2048, device=0)
        cache.store(0, k, v, slots)
        keys = torch.from_dlpack(cache.keys[0])
    else:
        memory = torch.zeros(32, 2, 2048 * 16, 1024, dtype=torch.bfloat16, device="cuda")
        store_cache(k.flatten(1), v.flatten(1), *memory[0], slots)
        keys = memory[0, 0]
    torch.cuda.synchronize()
    print(time.perf_counter() - start)
    require_equal(keys.view(-1, 8, 128)[slots], k, "the first store")


if __name__ == "__main__":
    main(sys.argv[1])
