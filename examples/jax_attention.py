"""Decode with a cache that JAX owns: kvcuda stores into it inside `jit`, and JAX attends."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import kvcuda as kv
import kvcuda.jax

BLOCK_SIZE, HEADS, KV_HEADS, HEAD_DIM = 16, 8, 2, 64
BATCH, STEPS, MAX_BLOCKS = 4, 40, 3

Layer = tuple[jax.Array, jax.Array]


@partial(jax.jit, donate_argnames="layer")  # Without donation, XLA copies the cache every step.
def decode(
    layer: Layer, qkv: list[jax.Array], slots: jax.Array, blocks: jax.Array, lengths: jax.Array
) -> tuple[Layer, jax.Array]:
    q, k, v = qkv
    layer = kvcuda.jax.store(*layer, k, v, slots)
    keys, values = (pages[blocks].reshape(BATCH, -1, KV_HEADS, HEAD_DIM) for pages in layer)
    mixed = jax.nn.dot_product_attention(q[:, None], keys, values, key_value_seq_lengths=lengths)
    return layer, mixed[:, 0]


def main() -> None:
    device = kv.Device(0 if jax.default_backend() == "gpu" else "cpu")
    shape = BATCH * MAX_BLOCKS, BLOCK_SIZE, KV_HEADS, HEAD_DIM
    layer = jnp.zeros(shape, jnp.bfloat16), jnp.zeros(shape, jnp.bfloat16)
    addresses = [pages.unsafe_buffer_pointer() for pages in layer]
    table = kv.BlockTable(BATCH, MAX_BLOCKS, BLOCK_SIZE, device=device)
    free_blocks = list(range(shape[0]))

    # These stand in for a model's projections.
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.normal(size=(BATCH, STEPS, heads, HEAD_DIM)).astype(jnp.bfloat16)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    outputs = []
    for position in range(STEPS):
        if position % BLOCK_SIZE == 0:
            for row in range(BATCH):
                table.append(row, [free_blocks.pop()])
        step = table.commit(range(BATCH), [position] * BATCH, [1] * BATCH)
        tables = map(jnp.from_dlpack, (step.slot_mapping, step.block_table, step.seq_lens))
        layer, mixed = decode(layer, [x[:, position] for x in (q, k, v)], *tables)
        outputs.append(np.asarray(mixed))  # This waits, so the next commit may rewrite the tables.
    kvcuda.jax.check(layer)

    unpaged = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    error = np.abs(np.stack(outputs, axis=1).astype(float) - np.asarray(unpaged, float)).max()
    print(f"device: {device} ({device.name})")
    print(f"in place: {addresses == [pages.unsafe_buffer_pointer() for pages in layer]}")
    print(f"largest difference from attention with no cache: {error:.3f}")


if __name__ == "__main__":
    main()
