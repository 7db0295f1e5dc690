"""The disk tier, through PrefixCache."""

import errno
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcuda as kv
from kvcuda.prefix import _open
from kvcuda.stores import _host
from kvcuda.stores._disk import Disk
from kvcuda.testing import hold

from .helpers import (
    PATIENCE,
    SPEC,
    Engine,
    N,
    block_files,
    disk_usage,
    fill_disk,
    numbered,
    prompt,
    stalled,
    stored_bytes,
    stuck,
)

pytestmark = pytest.mark.usefixtures("warned")


@pytest.fixture
def s(s, packs):
    return s


def test_blocks_survive_a_restart_and_go_back_to_the_faster_tiers(s, folder):
    with Engine(s, disk=folder) as engine:
        engine.open(prompt("abc")).publish()  # Closing finishes the write.
    with Engine(s, host=4, disk=folder) as engine:
        assert (engine.lookup(prompt("abcd")), engine.hits) == (3, (0, 0, 0))
        assert (engine.load(prompt("abcd")), engine.hits) == (3, (0, 0, 3))
        assert (engine.load(prompt("abcd")), engine.hits) == (3, (3, 0, 3))
        engine.empty_device()
        assert (engine.load(prompt("abcd")), engine.hits) == (3, (3, 3, 3))
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in [folder, *folder.rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("host_blocks", [0, 12, 40])
def test_a_prompt_far_longer_than_the_scratch(s, folder, small_batches, host_blocks):
    fill_disk(s, folder, numbered(0, 31), blocks=32, host=host_blocks)
    with Engine(s, 32, host_blocks, folder) as engine:
        assert engine.prefix.prefetch(numbered(0, 31)).result(PATIENCE) == min(host_blocks, 31) * N
        assert engine.load(numbered(0, 31)) == 31


def test_nothing_reaches_the_disk_before_its_kv_is_there(s, folder):
    with Engine(s, host=4, disk=folder) as engine:
        with hold(s):
            engine.open(prompt("ab")).publish()
            time.sleep(0.05)
            assert (engine.lookup(prompt("ab")), disk_usage(folder)) == (0, 0)
        engine.settle()
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("ab")) == 2


@pytest.mark.parametrize("scratch_batches", [1, 4])  # With 1, the writer makes the copy itself.
def test_the_writer_waits_for_the_copy_to_scratch(dev, s, folder, monkeypatch, scratch_batches):
    monkeypatch.setattr(_host, "SCRATCH_BATCHES", scratch_batches)
    with Engine(s, disk=folder) as engine, stalled(dev, "offload"):
        engine.serve(prompt("ab"), flush=False)
        time.sleep(0.1)
        assert disk_usage(folder) == 0
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("ab")) == 2


@pytest.mark.parametrize("prefetch", [False, True])
def test_a_hit_is_not_overwritten_by_a_warm_up_that_was_queued_before(s, folder, prefetch):
    fill_disk(s, folder, tokens := prompt("ab"))
    with Engine(s, host=4, disk=folder) as engine:
        shape = 8 * N, SPEC.num_kv_heads, SPEC.head_dim
        junk = kv.zeros(shape, engine.cache.spec.dtype, device=s.device)
        if prefetch:
            engine.prefix.prefetch(tokens).result(PATIENCE)
        with hold(s):
            engine.cache.store(0, junk, junk, list(range(8 * N)), stream=s)
            request = engine.open(tokens)
            time.sleep(0.05)
            assert engine.lookup(tokens) == 2  # By now, a retrieve that did not wait has run.
        assert request.check().seq.num_cached == 2 * N


def truncate(files):
    os.truncate(files[2], stored_bytes() - 1)


def extend(files):
    os.truncate(files[2], stored_bytes() + 32)


def flip_a_bit(files):
    content = bytearray(files[2].read_bytes())
    content[-1] ^= 1
    files[2].write_bytes(content)


def delete(files):
    files[2].unlink()


def swap(files):
    third, fourth = files[2].read_bytes(), files[3].read_bytes()
    files[2].write_bytes(fourth)
    files[3].write_bytes(third)


@pytest.mark.parametrize("damage", [truncate, extend, flip_a_bit, delete, swap])
@pytest.mark.parametrize("prefetch", [False, True])
def test_damage_to_the_third_of_4_blocks(s, folder, warned, damage, prefetch):
    fill_disk(s, folder, tokens := prompt("abcd"))
    damage(block_files(folder))
    with Engine(s, host=4, disk=folder) as engine:
        if prefetch:
            assert engine.prefix.prefetch(tokens).result(PATIENCE) == 2 * N
        assert (engine.load(tokens), engine.lookup(tokens), disk_usage(folder)) == (2, 2, 2)
        assert "damaged block" in str(warned.pop().message)
        assert engine.serve(tokens) == 2
    with Engine(s, disk=folder) as engine:
        assert engine.load(tokens) == 4


def test_damage_early_in_a_long_prompt_gives_all_the_scratch_back(s, folder, warned, small_batches):
    fill_disk(s, folder, *(prompts := [numbered(number, 12) for number in range(5)]), blocks=13)
    for start in range(0, 48, 12):
        flip_a_bit(block_files(folder)[start:])
    with Engine(s, 13, disk=folder) as engine:
        assert [engine.load(tokens) for tokens in prompts] == [2, 2, 2, 2, 12]
        scratch = engine.prefix._tiers.readers[0]._scratch[0, Engine.packs].manager
        scratch.collect_released()
        assert scratch.num_idle() == scratch.size
    warned.pop()


def test_enospc_in_the_middle_of_a_block(s, folder, warned, monkeypatch):
    real, room = os.pwritev, 2 * stored_bytes() + 100

    def pwritev(fd, buffers, offset):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= (count := real(fd, [buffers[0][:room]], offset))
        return count

    fill_disk(s, folder, prompt("x"))
    with Engine(s, disk=folder) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", pwritev)
            engine.serve(prompt("abcd"))
            engine.serve(prompt("y"))
        assert "No space left" in str(warned.pop().message)
        assert (engine.prefix.stats.dropped_writes, disk_usage(folder)) == (3, 3)
        with Engine(s, disk=folder) as other:
            assert [other.load(prompt(names)) for names in ("abcd", "x", "y")] == [2, 1, 0]
        assert engine.load(prompt("abcd")) == 4  # A hit writes what the disk lacks.
    with Engine(s, disk=folder) as engine:
        assert engine.load(prompt("abcd")) == 4


def test_one_emfile_on_read_loses_nothing(s, folder, monkeypatch):
    fill_disk(s, folder, tokens := prompt("abcd"))
    real, unlucky = os.open, {str(block_files(folder)[2])}

    def open_file(path, *args, **options):
        if path in unlucky:
            unlucky.clear()
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return real(path, *args, **options)

    monkeypatch.setattr(os, "open", open_file)
    with Engine(s, disk=folder) as engine:
        assert [engine.load(tokens), engine.lookup(tokens), engine.load(tokens)] == [2, 4, 4]


def test_any_failure_of_the_writer_is_a_warning(s, folder, warned, monkeypatch):
    with Engine(s, disk=folder) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(Disk, "write", lambda *_: 1 / 0)
            engine.serve(prompt("ab"))
        assert "dropping writes" in str(warned.pop().message)
        assert engine.prefix.stats.dropped_writes == 2
        engine.serve(prompt("abc"))
        assert (engine.prefix.stats.dropped_writes, disk_usage(folder)) == (0, 3)


def test_a_budget_of_10_blocks_through_100_puts_and_a_restart(s, folder):
    for numbers in range(50), range(50, 100):
        with Engine(s, 2, disk=folder, disk_blocks=10) as engine:
            for number in numbers:
                engine.serve(numbered(number, 1))
                assert disk_usage(folder) == min(number + 1, 10)
    for budget in 10, 4:
        with Engine(s, 2, disk=folder, disk_blocks=budget) as engine:
            found = [number for number in range(100) if engine.lookup(numbered(number, 1))]
            assert (found, disk_usage(folder)) == (list(range(100 - budget, 100)), budget)
            assert sum(engine.load(numbered(number, 1)) for number in found) == budget


@pytest.mark.parametrize(("head_dim", "nbytes"), [(144, 18_432), (128, 16_384)])
@pytest.mark.parametrize("direct", [True, False])
def test_an_exact_round_trip_with_and_without_o_direct(
    s, folder, monkeypatch, head_dim, nbytes, direct
):
    spec, real, tried = kv.CacheSpec(2, 1, head_dim, 16, "bfloat16"), os.open, []

    def open_file(path, flags, *args, **options):
        if flags & os.O_DIRECT:
            tried.append(path)
            if not direct:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", open_file)
    fill_disk(s, folder, range(49), spec=spec, packed=False)
    with Engine(s, disk=folder, spec=spec, packed=False) as engine:
        assert engine.load(range(49)) == 3
    assert [path.stat().st_size for path in block_files(folder)] == [nbytes] * 3
    assert bool(tried) == (nbytes % 4096 == 0)


def test_reset_with_a_disk_needs_a_new_name_and_keeps_the_old_ones_blocks(s, folder):
    with Engine(s, host=4, disk=folder) as engine:
        engine.serve(prompt("ab"))
        for model in None, "tiny@1":
            with pytest.raises(ValueError, match="reset needs a new model name"):
                engine.reset(model)
        assert engine.load(prompt("ab")) == 2
        engine.reset("tiny@2")
        assert engine.serve(prompt("abc")) == 0
    for model, found in ("tiny@1", 2), ("tiny@2", 3):
        with Engine(s, disk=folder, model=model) as engine:
            assert engine.load(prompt("abc")) == found


def test_an_open_that_reset_overtakes_publishes_nothing_under_the_old_name(s, folder):
    with Engine(s, disk=folder) as engine, ThreadPoolExecutor(1) as pool:
        with stuck(_open, "RefScope") as entered:  # It has its keys by then.
            slow = pool.submit(engine.open, prompt("ab"))
            assert entered.wait(PATIENCE)
            engine.reset("tiny@2")
        slow.result().publish()
    assert disk_usage(folder) == 0
