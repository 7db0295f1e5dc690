"""What a full tier gives up, and when a full cache waits or refuses."""

import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcuda as kv
from kvcuda.testing import hold

from .helpers import PATIENCE, SPEC, Engine, N, numbered, prompt

POLICIES = ["reuse", "lru"]


@pytest.fixture
def s(s, packs):
    return s


def test_a_full_cache_raises_at_once_and_changes_nothing(s):
    with Engine(s, 6, policy="lru") as engine:
        engine.serve(prompt("a"))
        engine.serve(prompt("b"))
        parent = engine.open(numbered(0, 3))
        child, began = parent.fork(), time.monotonic()

        def state():
            seq, prefix = child.seq, engine.prefix
            found = [engine.lookup(prompt(name)) for name in "ab"]
            return seq.blocks, seq.num_tokens, prefix.num_free_blocks, prefix.stats, found

        before = state()
        for call, message in [
            (lambda: engine.open(prompt("xy")), "3 more blocks are needed, and 2 of 6 are free$"),
            (lambda: engine.open(prompt("ax")), "2 more blocks are needed, and 1 of 6"),
            (lambda: engine.open(numbered(1, 99)), "100 more"),
            (lambda: child.seq.extend([1] * 2 * N), "3 more"),  # One is for the copy.
        ]:
            with pytest.raises(kv.CacheFullError, match=message):
                call()
            assert state() == before
        assert time.monotonic() - began < PATIENCE
        child.extend([2] * (N - 1))
        child.check().publish()
        engine.settle()
        assert [engine.lookup(prompt(name)) for name in "ab"] == [0, 1]
        assert engine.load([*child.tokens, 3]) == 4


def test_blocks_that_only_wait_for_queued_work_are_waited_for(dev, s):
    other = dev.stream()
    with Engine(s, 3) as engine, ThreadPoolExecutor(1) as pool:
        with hold(s):
            engine.open(prompt("ab")).compute().seq.close()
            waiting = pool.submit(engine.open, prompt("xy"), stream=other)
            time.sleep(0.05)
            assert (engine.lookup(prompt("xy")), waiting.done()) == (0, False)
        waiting.result().compute().check()


def test_that_wait_ends_after_max_wait(s):
    with Engine(s, 3, max_wait=0.05) as engine, hold(s):
        engine.open(prompt("ab")).seq.close()
        began = time.monotonic()
        with pytest.raises(kv.CacheFullError):
            engine.open([1])
        assert time.monotonic() - began >= 0.05


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
@pytest.mark.parametrize("opened", [False, True])
def test_an_open_protects_a_block_from_eviction_and_a_lookup_does_not(
    s, tmp_path, policy, tier, opened
):
    options = {"device": {}, "host": {"host": 2}, "disk": {"disk": tmp_path, "disk_blocks": 2}}
    with Engine(s, 3, policy=policy, **options[tier]) as engine:
        engine.serve(prompt("a"))
        engine.serve(prompt("b"))
        before = engine.prefix.stats, engine.prefix.num_free_blocks
        assert [engine.lookup(prompt("a")) for _ in range(3)] == [1] * 3
        assert (engine.prefix.stats, engine.prefix.num_free_blocks) == before
        if opened:
            engine.load(prompt("a"))
        engine.serve(prompt("c"))
        if tier != "device":
            engine.empty_device()
        assert [engine.lookup(prompt(name)) for name in "abc"] == [opened, not opened, 1]


def test_the_host_keeps_the_start_of_a_prompt_within_its_bytes(dev, s):
    gc.collect()
    cache = kv.PagedCache(SPEC, 8, device=dev)
    dev.synchronize()
    before = dev._pool.pinned_bytes
    with kv.PrefixCache(cache, model="tiny@1", host_bytes=4 * SPEC.block_bytes - 1) as prefix:
        assert dev._pool.pinned_bytes - before == 3 * SPEC.block_bytes
        for tokens, count in (prompt("abcde"), 5 * N), ([1] * 8 * N, 0):
            with prefix.open(tokens, stream=s) as seq:
                seq.publish(count)
            s.synchronize()
            prefix.flush()
        assert prefix.lookup(prompt("abcde")) == 3 * N
    assert dev._pool.pinned_bytes == before


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_no_block_is_kept_without_its_parent(s, tmp_path, policy, tier):
    """A lookup reaches a block only through its parent, and they reach all that a tier holds."""
    options = {"device": {}, "host": {"host": 9}, "disk": {"disk": tmp_path, "disk_blocks": 9}}
    draw, seen = random.Random(0), set()
    with Engine(s, 10, policy=policy, **options[tier]) as engine:
        for _ in range(40):
            names = "".join(draw.choices("abc", [4, 2, 1], k=draw.randint(1, 5)))
            engine.serve(prompt(names))
            seen |= {names[:end] for end in range(1, len(names) + 1)}
        if tier != "device":
            engine.empty_device()
        assert sum(engine.lookup(prompt(names)) == len(names) for names in seen) == 9


@pytest.mark.parametrize("tier", ["device", "host"])
def test_reuse_beats_lru_when_most_prompts_never_return(host, tier):
    """The prompts that do return come too far apart for LRU, so it is mostly after eviction."""
    sizes, hits = {"device": (100, 0), "host": (5, 100)}[tier], {}
    for policy in POLICIES:
        draw, s = random.Random(0), host.stream()
        with Engine(s, *sizes, policy=policy) as engine:
            for number in range(20, 1500):
                tokens = numbered(draw.randrange(20) if draw.random() < 0.25 else number, 4)
                with engine.prefix.open(tokens, stream=s) as seq:
                    seq.publish(len(tokens))
            hits[policy] = sum(engine.hits)
    assert hits["reuse"] > 2 * hits["lru"] > 0
