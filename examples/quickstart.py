import numpy as np

import kvcuda as kv

dev = kv.Device("auto")  # GPU 0, or the host if there is none
s = dev.stream()
spec = kv.CacheSpec(num_layers=2, num_kv_heads=8, head_dim=128, block_size=16, dtype="bfloat16")
cache = kv.PagedCache(spec, num_blocks=64, device=dev)
table = kv.BlockTable(max_rows=8, max_blocks=32, block_size=16, device=dev)

# Two sequences, with prompts of 20 and 3 tokens. Your scheduler picks their blocks.
table.append(0, [7, 2])
table.append(1, [5])
step = table.commit(rows=[0, 1], starts=[0, 0], counts=[20, 3], stream=s)

# K and V may be CuPy, JAX or any other DLPack arrays; those are not copied.
k = v = kv.asarray(np.random.randn(23, 8, 128), "bfloat16", device=dev)
for layer in range(spec.num_layers):
    cache.store(layer, k, v, step.slot_mapping, stream=s)
    # Attention goes here: cache.keys[layer], cache.values[layer], step.block_table, step.seq_lens

print(step.block_table.numpy()[:, :2].tolist(), step.seq_lens.numpy())  # [[7, 2], [5, 0]] [20  3]
found, _ = cache.gather(1, step.slot_mapping, stream=s)
print(np.array_equal(found.numpy(), k.numpy()))  # True
