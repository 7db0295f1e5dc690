"""Run mixture-of-experts layers whose experts do not all fit on the device."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import kvcuda as kv

try:
    from safetensors.numpy import save_file
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}. In the checkout: pip install '.[examples]'")

LAYERS, EXPERTS, TOP_K, WIDTH, HIDDEN = 4, 32, 2, 128, 256
STEPS, BATCH = 100, 4
POPULARITY = -1.5 * np.log(np.arange(1, EXPERTS + 1))  # A router's bias: a few get most tokens.

Array = NDArray[np.float32]


def key_of(layer: int, expert: int) -> tuple[str, str]:
    """An expert's matrices, which share a slot."""
    return f"layers.{layer}.experts.{expert}.up", f"layers.{layer}.experts.{expert}.down"


def random(rng: np.random.Generator, *shape: int) -> Array:
    values = rng.standard_normal(shape, np.float32)
    values *= shape[-2] ** -0.5
    return values


def route(x: Array, router: Array) -> tuple[list[int], Array]:
    """The experts that any token picked, and their weights: [experts, tokens], 0 if not picked."""
    scores = np.exp(x @ router + POPULARITY, dtype=np.float32)
    scores[scores < np.sort(scores)[:, -TOP_K, None]] = 0
    picked = np.flatnonzero(scores.any(axis=0))
    scores /= scores.sum(axis=1, keepdims=True)
    return picked.tolist(), scores.T[picked]


def forward(
    x: Array, routers: Array, source: kv.SafetensorsSource, cache: kv.SlotCache, stream: kv.Stream
) -> Array:
    for layer in range(LAYERS):
        normed = x / x.std(axis=1, keepdims=True)
        experts, weights = route(normed, routers[layer])
        keys = [key_of(layer, expert) for expert in experts]
        with cache.lease(keys, stream=stream) as lease:
            if layer + 1 < LAYERS:
                # A layer changes x little, so the next router can already make a good guess.
                guess, _ = route(normed, routers[layer + 1])
                cache.prefetch([key_of(layer + 1, expert) for expert in guess])
            # A runtime would queue its kernels here. Ours is NumPy, so it queues copies.
            copies = [array.copy(stream=stream) for array in lease.arrays]
        # The copies may not have run yet. Their slots are safe until they have.
        for key, copy, weight in zip(keys, copies, weights, strict=True):
            up, down = source.views(key, copy.numpy())
            x = x + 0.5 * weight[:, None] * (np.maximum(normed @ up, 0) @ down)
    return x


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, or a number")
    parser.add_argument("--slots", type=int, default=48, metavar="N", help="default: %(default)s")
    args = parser.parse_args()
    if not 1 <= args.slots <= LAYERS * EXPERTS:
        parser.error(f"--slots is {args.slots}, but must be from 1 to {LAYERS * EXPERTS}")
    try:
        device = kv.Device(args.device)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"device: {device} ({device.name})", file=sys.stderr)

    rng, stream = np.random.default_rng(0), device.stream()
    keys = [key_of(layer, expert) for layer in range(LAYERS) for expert in range(EXPERTS)]
    tensors = {up: random(rng, WIDTH, HIDDEN) for up, _ in keys}
    tensors |= {down: random(rng, HIDDEN, WIDTH) for _, down in keys}
    routers = random(rng, LAYERS, WIDTH, EXPERTS)
    batches = rng.standard_normal((STEPS, BATCH, WIDTH), np.float32)

    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "experts.safetensors"))
        source = kv.SafetensorsSource(folder)
        slot_bytes = source.nbytes(keys[0])
        with kv.SlotCache(len(keys), slot_bytes, source, device=device) as cache:
            cache.pin(keys)
            expected = [forward(x, routers, source, cache, stream) for x in batches]
        with kv.SlotCache(args.slots, slot_bytes, source, device=device) as cache:
            outputs = [forward(x, routers, source, cache, stream) for x in batches]
            stats = cache.stats

    print(f"{len(keys)} experts of {slot_bytes // 1024} KiB in {args.slots} slots")
    print(stats)
    print(f"hit rate: {stats.hits / (stats.hits + stats.misses + stats.bypasses):.1%}")
    print(f"waiting for loads: {stats.wait_seconds * 1000:.1f} ms")
    if not np.array_equal(outputs, expected):
        sys.exit("error: the output differs from a run with all experts resident")
    print("the output equals a run with all experts resident")


if __name__ == "__main__":
    main()
