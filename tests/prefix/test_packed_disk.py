"""Packed blocks on the disk: beside raw ones, and damaged."""

import logging
import os
import shutil
import zlib
from fcntl import F_GETFL, fcntl
from itertools import product

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.offload._packing import body_bytes, max_spill_bytes
from kvcuda.stores import _host
from kvcuda.stores._store import PACKED, RAW

from ..helpers import ROOT, canary
from ..stores.helpers import sql
from .helpers import (
    BF16,
    PATIENCE,
    SPEC,
    Engine,
    N,
    Request,
    block_files,
    prompt,
)
from .packed import BODY, SPILL, WIDE, from_host, store

pytestmark = pytest.mark.usefixtures("packing")


def encodings(folder):
    return [row[0] for row in sql(folder, "SELECT encoding FROM blocks ORDER BY number")]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("batch", [2, 256])
def test_a_chain_of_both_encodings_is_a_hit_for_either(s, tmp_path, monkeypatch, packed, batch):
    monkeypatch.setattr(_host, "MAX_BATCH_BLOCKS", batch)
    names, known = "aBcNeFghIjk", 0
    for end, writes_packed in (3, packed), (4, not packed), (5, packed), (11, not packed):
        assert store(s, tmp_path, prompt(names[:end]), writes_packed) == known
        known = end
    assert encodings(tmp_path) == [packed] * 3 + [not packed, packed] + [not packed] * 6
    with Engine(s, 12, 16, tmp_path, spec=BF16, packed=packed) as engine:
        assert engine.prefix.prefetch(prompt(names)).result(PATIENCE) == 3 * N
        assert (engine.load(prompt(names)), engine.hits) == (11, (0, 3, 8))
        assert (from_host(engine, prompt(names)), engine.hits) == (11, (0, 14, 8))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("alike", [0, 3])
def test_a_prefetch_evicts_only_for_the_blocks_that_it_reads(s, tmp_path, packed, alike):
    store(s, tmp_path, prompt("abcdefgh"[:alike]), packed)
    store(s, tmp_path, tokens := prompt("abcdefgh"), not packed)
    with Engine(s, 16, 8, tmp_path, spec=BF16, packed=packed) as engine:
        engine.serve(resident := prompt("stuvwxyz"))
        for _ in range(2):
            assert engine.prefix.prefetch(tokens).result(PATIENCE) == alike * N
        assert (from_host(engine, resident), engine.hits) == (8, (0, 8 - alike, alike))


def test_the_other_scratch_is_pinned_only_for_a_hit_and_given_back(dev, s, tmp_path, monkeypatch):
    store(s, tmp_path, prompt("ab"), packed=False)
    dev.trim()
    start = dev._pool.pinned_bytes
    with Engine(s, disk=tmp_path) as engine:
        opened = dev._pool.pinned_bytes
        engine.serve(prompt("x"))
        with monkeypatch.context() as patch:
            patch.setattr("kvcuda.core._pinned.available_bytes", lambda: 0)
            assert (engine.load(prompt("ab")), dev._pool.pinned_bytes) == (0, opened)
        assert engine.load(prompt("ab")) == 2
        assert dev._pool.pinned_bytes > opened
    assert dev._pool.pinned_bytes <= start


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", ["prefix_v1_bfloat16", "prefix_v2"])
def test_committed_folders_stay_readable(s, tmp_path, caplog, name, packed):
    folder = shutil.copytree(ROOT / "tests" / "data" / name, tmp_path / "copy")
    with caplog.at_level(logging.INFO, "kvcuda.prefix"):
        engine = Engine(s, disk=folder, spec=BF16, packed=packed)
    assert f"opened PrefixCache({engine.cache}" in caplog.text
    assert ("migrated" in caplog.text) == ("v1" in name)
    assert encodings(folder) == [RAW] + [RAW if "v1" in name else PACKED] * 3
    with engine:
        assert (engine.load(prompt("abCN")), engine.hits) == (4, (0, 0, 4))


def test_packed_files_are_read_past_the_page_cache(s, tmp_path, monkeypatch):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("the file system refuses O_DIRECT")
    spec, real, direct = kv.CacheSpec(3, 8, 256, N, "bfloat16"), os.preadv, []
    store(s, tmp_path, prompt("aBN"), spec=spec)
    assert all(path.stat().st_size % 4096 for path in block_files(tmp_path))

    def preadv(fd, *args):
        direct.append(bool(fcntl(fd, F_GETFL) & os.O_DIRECT))
        return real(fd, *args)

    monkeypatch.setattr(os, "preadv", preadv)
    assert (store(s, tmp_path, prompt("aBN"), spec=spec), direct) == (3, [True] * 3)


def rewrite(folder, index, content, encoding=PACKED):
    """Replaces a block, with a row and a checksum that suit it."""
    path = block_files(folder)[index]
    path.write_bytes(content)
    [(key,)] = sql(folder, "SELECT key FROM blocks WHERE number = ?", number := int(path.stem, 16))
    row = len(content), encoding, zlib.crc32(key + content, encoding), number
    sql(folder, "UPDATE blocks SET size = ?, encoding = ?, crc = ? WHERE number = ?", *row)


def relabel(change):
    query = f"UPDATE blocks SET {change} WHERE number = ?"
    return lambda folder, path: sql(folder, query, int(path.stem, 16))


DAMAGE = {
    "no spill": lambda folder, path: os.truncate(path, BODY),
    "longer spill": lambda folder, path: os.truncate(path, BODY + SPILL),
    "changed spill": lambda folder, path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)),
    "called raw": relabel(f"encoding = {RAW}"),
    "unknown encoding": relabel("encoding = 7"),
    "encoding of text": relabel("encoding = 'packed'"),
    "size of a body": relabel(f"size = {BODY}"),
    "negative size": relabel("size = -1"),
    "size of text": relabel("size = 'large'"),
    "under a body": lambda folder, path: rewrite(folder, 1, bytes(BODY - 1)),
    "over the most": lambda folder, path: rewrite(folder, 1, bytes(BODY + SPILL + 1)),
    "short raw": lambda folder, path: rewrite(folder, 1, bytes(BODY), RAW),
}
QUICK_DAMAGE = {("changed spill", True), ("over the most", True), ("called raw", False)}


@pytest.mark.parametrize(
    ("damage", "packed"),
    [
        case if case in QUICK_DAMAGE else pytest.param(*case, marks=pytest.mark.long)
        for case in product(DAMAGE, [False, True])
    ],
)
def test_a_damaged_packed_block_is_a_miss(s, tmp_path, warned, damage, packed):
    store(s, tmp_path, tokens := prompt("ANc"))
    DAMAGE[damage](tmp_path, block_files(tmp_path)[1])
    with Engine(s, host=4, disk=tmp_path, spec=BF16, packed=packed) as engine:
        engine.prefix.prefetch(tokens).result(PATIENCE)
        assert (engine.load(tokens), engine.lookup(tokens)) == (1, 1)
        assert "damaged block" in str(warned.pop().message)
        assert engine.host_bytes == 4 * engine.block_bytes
        engine.serve(tokens)
    assert store(s, tmp_path, tokens) == 3


@pytest.mark.parametrize("spec", [SPEC, BF16])
def test_a_raw_block_that_is_called_packed_is_a_miss(s, tmp_path, warned, spec):
    assert BODY <= BF16.block_bytes <= BODY + SPILL  # So its size does not give it away.
    store(s, tmp_path, prompt("abc"), packed=False, spec=spec)
    relabel(f"encoding = {PACKED}")(tmp_path, block_files(tmp_path)[1])
    assert store(s, tmp_path, prompt("abc"), packed=False, spec=spec) == 1
    assert "damaged block" in str(warned.pop().message)


@pytest.mark.parametrize("prefetch", [False, True])
@pytest.mark.parametrize("spec", [BF16, WIDE], ids=["small", "wide"])
def test_a_malformed_block_with_a_valid_checksum_changes_only_itself(
    dev, s, tmp_path, spec, prefetch
):
    rng, body, most = np.random.default_rng(0), body_bytes(spec), max_spill_bytes(spec)
    store(s, tmp_path, tokens := prompt("aB"), spec=spec)
    real = block_files(tmp_path)[1].read_bytes()
    contents = [real[:body], real[: body + 1], b"\xff" * body, b"\xff" * (body + most)]
    contents += [rng.bytes(body + spill) for spill in (0, 3, most // 2, most)]
    shape = spec.num_layers, 2, 2 * 4 + 1, N, spec.num_kv_heads, spec.head_dim
    for content in contents:
        rewrite(tmp_path, 1, content)
        memory = kv.asarray(before := canary(shape, spec.dtype), device=dev)
        keys, values = ([memory[i, part, 1::2] for i in range(shape[0])] for part in range(2))
        cache = kv.PagedCache.wrap(keys, values, layout="NHD")  # A guard lies around each page.
        options = {"host_bytes": 8 * spec.block_bytes, "disk": tmp_path, "packed": True}
        with kv.PrefixCache(cache, model="tiny@1", **options) as prefix:
            if prefetch:
                assert prefix.prefetch(tokens).result(PATIENCE) == 2 * N
            with prefix.open(tokens, stream=s) as seq:
                assert seq.num_cached == 2 * N
                Request(cache, seq, tokens, ("tiny@1", None), s, N).check()
                filled = [1 + 2 * block for block in seq.blocks[:2]]
        changed = (memory.numpy().view("u2") != before.view("u2")).any(axis=(0, 1, 3, 4, 5))
        assert np.flatnonzero(changed).tolist() == sorted(filled)
