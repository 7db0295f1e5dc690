"""Other people's attention kernels read each layout in place, through a step's own tables."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import kvcuda as kv

from ..helpers import LAYOUTS, SCALED, normal

LENGTHS = [1, 128, 37, 300]
HEADS, KV_HEADS, HEAD_DIM, MAX_TOKENS = 8, 4, 128, 4096
SCALE = HEAD_DIM**-0.5


def attend(q, k, v):
    k, v = (np.repeat(x.astype(float), HEADS // KV_HEADS, axis=1) for x in (k, v))
    weights = np.exp(np.einsum("hd,thd->ht", q.astype(float), k) * SCALE)
    return np.einsum("ht,thd->hd", weights / weights.sum(axis=1, keepdims=True), v)


def decoding(dev, layout, block_size=16):
    """A cache after a prefill and one decode step, in shuffled blocks that held other values."""
    rng, rows, s = np.random.default_rng(0), range(len(LENGTHS)), dev.stream()
    max_blocks = MAX_TOKENS // block_size
    spec = kv.CacheSpec(1, KV_HEADS, HEAD_DIM, block_size, "bfloat16")
    # JAX's cuDNN call wants as many blocks as the table has entries.
    cache = kv.PagedCache(spec, len(rows) * max_blocks, device=dev, layout=layout)
    for array in cache.keys + cache.values:
        array.copy_from(np.full(array.shape, 5, "bfloat16"), stream=s)
    table = kv.BlockTable(len(rows), max_blocks, block_size, device=dev)
    free = rng.permutation(cache.num_blocks).tolist()
    for row, length in enumerate(LENGTHS):
        table.append(row, [free.pop() for _ in range(0, length, block_size)])

    q = rng.normal(0, 2, (len(rows), HEADS, HEAD_DIM)).astype("bfloat16")
    k, v = (
        [rng.normal(size=(length, KV_HEADS, HEAD_DIM)).astype("bfloat16") for length in LENGTHS]
        for _ in "kv"
    )
    last, zeros = np.subtract(LENGTHS, 1), np.zeros(len(rows), int)
    for starts, counts, part in (zeros, last, np.s_[:-1]), (last, zeros + 1, np.s_[-1:]):
        step = table.commit(rows, starts, counts, stream=s)
        new = (np.concatenate([sequence[part] for sequence in x]) for x in (k, v))
        cache.store(0, *new, step.slot_mapping, stream=s)
    return SimpleNamespace(
        step=step,
        operands=[
            kv.asarray(q, device=dev),
            *cache.keys,
            *cache.values,
            step.block_table,
            step.seq_lens,
        ],
        expected=np.stack(list(map(attend, q, k, v))),
    )


def assert_close(found, case):
    np.testing.assert_allclose(np.asarray(found, float), case.expected, atol=0.04)


def run_in_jax(dev, kernel, case):
    jax = pytest.importorskip("jax")
    if dev.ordinal is not None and jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    operands = list(map(jax.numpy.from_dlpack, case.operands))
    assert [x.unsafe_buffer_pointer() for x in operands] == [x.ptr for x in case.operands]
    compiled = jax.jit(kernel).lower(*operands).compile()
    assert_close(compiled(*operands), case)
    if dev.ordinal is not None:  # XLA has no room for a copy of K in another layout.
        assert compiled.memory_analysis().temp_size_in_bytes < operands[1].nbytes


@pytest.mark.parametrize(("layout", "theirs", "axis"), [("NHD", "BTNH", 1), ("HND", "BNTH", 2)])
def test_cudnn(gpu, layout, theirs, axis):
    cudnn = pytest.importorskip("jax._src.cudnn.fused_attention_stablehlo")
    jnp = pytest.importorskip("jax.numpy")

    def kernel(q, keys, values, block_table, seq_lens):
        pages = block_table[:, None, :, None]
        lengths = jnp.ones_like(seq_lens), seq_lens
        options = {"scale": SCALE, "mask_type": cudnn.MaskType.PADDING, "qkv_layout": theirs}
        q = jnp.expand_dims(q, axis)
        mixed = cudnn.paged_attention(q, keys, values, *lengths, pages, pages, **options)
        return mixed.squeeze(axis)

    run_in_jax(gpu, kernel, decoding(gpu, layout))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pallas(dev):
    pallas = pytest.importorskip("jax.experimental.pallas.ops.gpu.paged_attention")
    paged = partial(pallas.paged_attention, pages_per_compute_block=2, k_splits=2)

    def kernel(q, *cache):
        return paged(q * SCALE, *cache, interpret=dev.ordinal is None)

    run_in_jax(dev, kernel, decoding(dev, "HPND"))


@pytest.mark.parametrize("layout", ["NHD", "HPND"])
def test_flex_attention(gpu, layout):
    """It reads one long sequence of tiles, and our table says which. HND has no such view."""
    torch = pytest.importorskip("torch")
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    case = decoding(gpu, layout, block_size=128)
    q, *pages, block_table, _ = map(torch.from_dlpack, case.operands)
    if layout == "NHD":
        pages = [x.permute(2, 0, 1, 3) for x in pages]
    num_blocks = pages[0].shape[1]
    keys, values = (x.view(1, KV_HEADS, -1, HEAD_DIM) for x in pages)
    assert keys.data_ptr() == case.operands[1].ptr
    indptr, indices, last_page_len = map(torch.from_dlpack, case.step.csr)
    last_page = indices[indptr[1:] - 1]

    def is_filled(row, head, query, slot):
        return (slot // 128 != last_page[row]) | (slot % 128 < last_page_len[row])

    wide_table = torch.nn.functional.pad(block_table, (0, num_blocks - block_table.shape[1]))
    mask = flex.BlockMask.from_kv_blocks(
        (indptr[1:] - indptr[:-1])[:, None, None],
        wide_table[:, None, None],
        BLOCK_SIZE=128,
        mask_mod=is_filled,
        seq_lengths=(1, keys.shape[2]),
    )
    kernel = torch.compile(flex.flex_attention, dynamic=False, fullgraph=True)
    mixed = kernel(q[:, :, None], keys, values, block_mask=mask, enable_gqa=True)
    assert_close(mixed[:, :, 0].float().cpu().numpy(), case)


class Sequences:
    """Three sequences of random Q, K and V, in shuffled blocks that held other values."""

    LENGTH, PAD_ROWS = 400, 5

    def __init__(self, stream, layout, window):
        dev, rng = stream.device, np.random.default_rng(0)
        self.stream, self.window, self.ends = stream, window, np.zeros(3, int)
        self.qkv = rng.normal(size=(3, self.LENGTH, HEADS + 2 * KV_HEADS, HEAD_DIM))
        self.qkv[:, :, :HEADS] *= 2
        self.qkv = self.qkv.astype("bfloat16")
        blocks = rng.permutation(3 * self.LENGTH // 16).reshape(3, -1)
        self.table = kv.BlockTable(self.PAD_ROWS, blocks.shape[1], 16, device=dev)
        for row, ids in enumerate(blocks):
            self.table.append(row, ids)
        if layout == "gaps":  # Each block in one piece, with room for more than this layer.
            shape = blocks.size, 3, 16, KV_HEADS, HEAD_DIM
            memory = kv.empty(shape, "bfloat16", device=dev)
            self.cache = kv.PagedCache.wrap([memory[:, 1]], [memory[:, 2]])
        else:
            spec = kv.CacheSpec(1, KV_HEADS, HEAD_DIM, 16, "bfloat16")
            self.cache = kv.PagedCache(spec, blocks.size, device=dev, layout=layout)
        for array in self.cache.keys + self.cache.values:
            array.copy_from(np.full(array.shape, 5, "bfloat16"), stream=stream)
        self.fused = kv.zeros((3 * self.LENGTH, *self.qkv.shape[2:]), "bfloat16", device=dev)

    def advance(self, counts, pad_tokens=None):
        """Commit a step and upload its QKV. Returns it, and the attention of its tokens."""
        step = self.table.commit(
            range(len(counts)),
            self.ends[: len(counts)],
            counts,
            pad_rows=self.PAD_ROWS,
            pad_tokens=pad_tokens,
            stream=self.stream,
        )
        tokens, expected = [], []
        for row, count in enumerate(counts):
            q, k, v = np.split(self.qkv[row], [HEADS, HEADS + KV_HEADS], axis=1)
            for at in range(self.ends[row], self.ends[row] + count):
                seen = np.s_[max(at + 1 - (self.window or self.LENGTH), 0) : at + 1]
                tokens.append(self.qkv[row, at])
                expected.append(attend(q[at], k[seen], v[seen]))
            self.ends[row] += count
        self.fused[: len(tokens)].copy_from(np.stack(tokens), stream=self.stream)
        return step, np.stack(expected)

    def store(self, step):
        k, v = self.fused[:, HEADS:-KV_HEADS], self.fused[:, -KV_HEADS:]
        self.cache.store(0, k, v, step.slot_mapping, stream=self.stream)


@pytest.fixture(scope="module", params=["flashinfer", "vllm"])
def library(gpu, request):
    """A class of benchmarks.attention."""
    pytest.importorskip("torch")
    from benchmarks import attention

    if request.param == "vllm":
        pytest.importorskip("vllm.v1.attention.ops.triton_unified_attention")
        return attention.VllmTriton
    pytest.importorskip("flashinfer.jit.attention")
    modules = [(HEAD_DIM, False, dtype) for dtype in attention.FLASHINFER_DTYPES.values()]
    modules.append((HEAD_DIM, True, attention.FLASHINFER_DTYPES["bfloat16", None]))
    with ThreadPoolExecutor() as threads:  # About a minute each.
        list(threads.map(lambda module: attention.compile_flashinfer(*module), modules))
    return attention.FlashInfer


@pytest.fixture
def torch_stream(gpu):
    """A stream of ours that is also torch's current one."""
    torch, stream = pytest.importorskip("torch"), gpu.stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle)):
        yield stream
    stream.synchronize()


def queries_and_output(sequences, num_tokens):
    import torch

    q = torch.from_dlpack(sequences.fused)[:num_tokens, :HEADS]
    return q, torch.full(q.shape, torch.nan, dtype=q.dtype, device=q.device)


def assert_attention(out, expected):
    found = out[: len(expected)].float().cpu().numpy()
    np.testing.assert_allclose(found, expected, atol=0.04, rtol=0.01)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("layout", [*LAYOUTS, "gaps"])
def test_chunked_prefill(library, torch_stream, layout, window):
    sequences = Sequences(torch_stream, layout, window)
    attention = library(sequences.cache, HEADS, window)
    assert attention.keys[0].data_ptr() == sequences.cache.keys[0].ptr
    assert attention.values[0].data_ptr() == sequences.cache.values[0].ptr
    for counts in [1, 128, 37], [2, 1, 200], [13, 5]:
        step, expected = sequences.advance(counts)
        q, out = queries_and_output(sequences, sum(counts))
        attention.plan(step, counts)
        sequences.store(step)
        attention.run(0, q, out)
        assert_attention(out, expected)


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("layout", [*LAYOUTS, "gaps"])
def test_decode_in_a_graph(library, torch_stream, layout, window):
    """One capture serves later steps, as sequences enter new blocks and one leaves the batch."""
    sequences = Sequences(torch_stream, layout, window)
    attention = library(sequences.cache, HEADS, window)
    sequences.store(sequences.advance([1, 126, 300])[0])
    q, out = queries_and_output(sequences, sequences.PAD_ROWS)
    graph = None
    for counts in [1, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1]:
        step, expected = sequences.advance(counts, pad_tokens=sequences.PAD_ROWS)
        attention.plan(step)
        if graph is None:
            attention.run(0, q, out)  # It may compile or load its kernel.
            with torch_stream.device.capture(torch_stream) as graph:
                sequences.store(step)
                attention.run(0, q, out)
        graph.replay(stream=torch_stream)
        assert_attention(out, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", SCALED)
def test_quantised_pages(library, torch_stream, kind, layout):
    """A prefill and a decode step give the attention of what `gather` reads."""
    import torch

    dev, spec = torch_stream.device, kv.CacheSpec(1, KV_HEADS, HEAD_DIM, 16, **SCALED[kind])
    cache = kv.PagedCache(spec, 8, device=dev, layout=layout)
    if (library.__name__, kind) in {("FlashInfer", "int8"), ("VllmTriton", "nvfp4")}:
        with pytest.raises(TypeError, match="must be one of"):
            library(cache, HEADS)
        return
    attention, table = library(cache, HEADS), kv.BlockTable(1, 8, 16, device=dev)
    table.append(0, [5, 2, 7, 0, 3])
    sizes = np.random.default_rng(1).uniform(0.3, 2, (2, 70, KV_HEADS, 1))  # So scales differ.
    k, v = (normal((2, 70, KV_HEADS, HEAD_DIM), "f") * sizes).astype("bfloat16")
    q = normal((70, HEADS, HEAD_DIM), seed=2)
    slots = table.commit([0], [0], [70], stream=torch_stream).slot_mapping
    cache.store(0, k, v, slots, stream=torch_stream)
    k, v = (rows.numpy() for rows in cache.gather(0, slots, stream=torch_stream))
    expected = np.stack([attend(q[at], k[: at + 1], v[: at + 1]) for at in range(70)])
    for start, counts in (0, [70]), (69, None):
        queries = torch.from_dlpack(kv.asarray(q[start:], device=dev))
        out = torch.full_like(queries, torch.nan)
        attention.plan(table.commit([0], [start], counts or [1], stream=torch_stream), counts)
        attention.run(0, queries, out)
        assert_attention(out, expected[start:])


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_groups_of_a_pool(library, torch_stream, layout):
    """Chunks, then decoding in a graph, while the window gives up blocks and takes them again."""
    import torch

    dev, lengths = torch_stream.device, [300, 170]
    specs = [
        kv.CacheSpec(2, KV_HEADS, HEAD_DIM, 16, "bfloat16"),
        kv.CacheSpec(3, KV_HEADS, HEAD_DIM, 16, "bfloat16", window=40),
    ]
    pool = kv.CachePool(specs, 64 * specs[0].block_bytes, device=dev, layout=layout)
    batch = kv.Batch(kv.PrefixCache(pool, model="m"), 2, 32, stream=torch_stream)
    seqs = [batch.open([row] * length) for row, length in enumerate(lengths)]
    batch.poll(wait=True)
    readers = [library(cache, HEADS, cache.spec.window) for cache in pool.caches]
    shape = len(specs), len(seqs), max(lengths), HEADS + 2 * KV_HEADS, HEAD_DIM
    qkv = np.random.default_rng(0).normal(size=shape).astype("bfloat16")
    fused = kv.zeros((len(specs), 100, *shape[3:]), "bfloat16", device=dev)
    outs = torch.zeros((len(specs), 100, HEADS, HEAD_DIM), dtype=torch.bfloat16, device="cuda")
    queries = torch.from_dlpack(fused)[:, :, :HEADS]

    def forward(step, num_tokens):
        for g, cache in enumerate(pool.caches):
            k, v = fused[g, :num_tokens, HEADS:-KV_HEADS], fused[g, :num_tokens, -KV_HEADS:]
            cache.store(1, k, v, step.groups[g].slot_mapping, stream=torch_stream)
            readers[g].run(1, queries[g, :num_tokens], outs[g, :num_tokens])

    starts, graph = np.zeros(2, int), None
    for counts in [[65, 35]] * 4 + [[1, 1]] * 20:
        is_decode = counts == [1, 1]
        step = batch.commit(seqs, starts, counts)
        tokens = [(row, starts[row] + i) for row, count in enumerate(counts) for i in range(count)]
        for g, reader in enumerate(readers):
            new = np.stack([qkv[g, row, at] for row, at in tokens])
            fused[g, : len(tokens)].copy_from(new, stream=torch_stream)
            reader.plan(step.groups[g], None if is_decode else counts)
        if graph is None:
            forward(step, len(tokens))
        else:
            graph.replay(stream=torch_stream)
        if is_decode and graph is None:
            with dev.capture(torch_stream) as graph:
                forward(step, len(tokens))
        for g, spec in enumerate(specs):
            q, k, v = np.split(qkv[g], [HEADS, HEADS + KV_HEADS], axis=2)
            expected = []
            for row, at in tokens:
                seen = np.s_[row, max(at + 1 - (spec.window or at + 1), 0) : at + 1]
                expected.append(attend(q[row, at], k[seen], v[seen]))
            assert_attention(outs[g], np.stack(expected))
        starts += counts
    assert [len(group.csr_host[1]) for group in step.groups] == [18 + 10, 3 + 3]
