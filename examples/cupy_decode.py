"""Generate text greedily on the GPU, with CuPy for the model and kvcuda for its K and V.

It runs the engine of `generate.py`. A step is one commit and one CUDA graph, and only token ids
cross the link.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import kvcuda as kv

try:
    import cupy
    import cupyx
    from cupy_llama import Buffers, GpuArray, GpuLlama, Pages
    from generate import encode, generate, parse_arguments, print_results
    from llama import Llama
    from ranks import Ranks
except ModuleNotFoundError as missing:
    sys.exit(f"This example needs {missing.name}: pip install '.[examples]' cupy-cuda13x")


class GraphRunner:
    """Pads each step to a power of two of tokens, and replays the graph of that size.

    Prompts, decoding and drafts share the graphs, since the kernels read the lengths on the GPU.
    Make it while the batch's stream is CuPy's current one.
    """

    def __init__(self, model: GpuLlama, cache: kv.PagedCache, batch: kv.Batch, draft: int) -> None:
        self.stream = cupy.cuda.get_current_stream()
        self.max_rows, self.max_tokens = batch.max_rows, batch.max_tokens
        keys, values = ([cupy.from_dlpack(x) for x in part] for part in (cache.keys, cache.values))

        def capture(size: int) -> tuple[cupy.cuda.Graph, Buffers]:
            # Every commit rewrites the same arrays, so those of an empty step serve all steps.
            step = batch.commit([], [], [], **self.padding(size))
            tables = step.block_table, step.positions, step.query_starts

            def rotate_and_store(layer: int, q: GpuArray, k: GpuArray, v: GpuArray) -> None:
                where = step.slot_mapping, step.positions, model.cos_sin
                cache.rotate_and_store(layer, q, k, v, *where, stream=self.stream)

            pages = Pages(rotate_and_store, keys, values, *map(cupy.from_dlpack, tables))
            buffers = Buffers(model, size, min(size, self.max_rows * (1 + draft)))
            model.forward(buffers, pages)  # All padding. It loads the kernels.
            self.stream.synchronize()
            self.stream.begin_capture()
            model.forward(buffers, pages)
            return self.stream.end_capture(), buffers

        sizes = {self.round_up(1 << bit) for bit in range(self.max_tokens.bit_length() + 1)}
        self.graphs = {size: capture(size) for size in sorted(sizes)}
        # Pinned memory is safe to rewrite here, since every step ends by waiting for its tokens.
        self.host_inputs = cupyx.zeros_pinned(2 * self.max_tokens, "int32")

    def round_up(self, num_tokens: int) -> int:
        return min(1 << (num_tokens - 1).bit_length(), self.max_tokens)

    def padding(self, num_tokens: int) -> dict[str, int]:
        return {"pad_rows": self.max_rows, "pad_tokens": self.round_up(num_tokens)}

    def run(self, step: kv.Step, tokens: list[int], wanted: list[int]) -> list[int]:
        size = self.round_up(len(tokens))
        graph, buffers = self.graphs[size]
        inputs = self.host_inputs[: len(buffers.inputs)]
        inputs[:] = 0
        inputs[: len(tokens)], inputs[size : size + len(wanted)] = tokens, wanted
        buffers.inputs.set(inputs, self.stream)
        graph.launch(self.stream)
        return list(buffers.sampled.get(self.stream)[: len(wanted)].tolist())


def load(read: Callable[[], Llama]) -> GpuLlama:
    """Put a model on GPU 0, or end the program with the reason why not."""
    try:
        device = kv.Device(0)
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"device: {device} ({device.name})", file=sys.stderr)
    try:
        return GpuLlama(read())
    except (MemoryError, OSError, ValueError) as error:
        sys.exit(f"error: cannot load the model: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(dtype="float32", disk=None, pool_mib=None)
    args = parse_arguments(parser)
    model = load(lambda: Llama(args.model))

    def make_runner(caches: list[kv.PagedCache], batch: kv.Batch) -> GraphRunner:
        return GraphRunner(model, caches[0], batch, args.draft)

    try:
        prompts = [encode(model.host, text, args.max_new_tokens) for text in args.prompt]
        with cupy.cuda.Stream(non_blocking=True) as cupy_stream:
            stream = kv.Device(0).borrow_stream(cupy_stream)
            requests = generate(model.host, prompts, args, stream, make_runner, Ranks())
    except (MemoryError, ValueError) as error:
        sys.exit(f"error: {error}")
    print_results(model.host, requests, args)


if __name__ == "__main__":
    main()
