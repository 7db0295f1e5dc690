"""Windows, states and mixed layers, in separate caches and in one pool."""

import os
from dataclasses import replace

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.stores._group_keys import stored_keys
from kvcuda.testing import hold

from .helpers import PATIENCE, N, block_files, numbered, prompt, stalled
from .server import FULL, STATE, Server, window

pytestmark = pytest.mark.usefixtures("warned")

MIXED = [FULL, window(2 * N), STATE]
TIERS = ["device", "host", "disk"]


def serving(s, tier, folder, specs=MIXED, **options):
    slower = {"device": {}, "host": {"host": 100}, "disk": {"disk": folder}}[tier]
    return Server(s, specs, **{"pool": 1 << 16, **slower, **options})


def leave_only(server, tier):
    if tier != "device":
        server.empty_device()


def keys_in(manager, server, tokens):
    keys = server.prefix._read_prompt(tokens, None, None, None).keys
    return [at for at, key in enumerate(keys) if key in manager]


@pytest.mark.parametrize("tier", TIERS)
def test_the_hit_is_the_longest_that_all_groups_accept_at_once(s, tmp_path, tier):
    """Full blocks to 16, windows that end at 8 and 16, and states at 8 and 12."""
    tokens = numbered(0, 16)
    with serving(s, tier, tmp_path) as server:
        for depth in 8, 12:
            server.serve(tokens[: depth * N + 1])
        request = server.admit(tokens)
        server.step([request], [12 * N], [tokens[12 * N :]])  # Past its stop, so no state is saved.
        server.publish(request)
        request.seq.close()
        leave_only(server, tier)
        assert server.load(tokens) == 12
        leave_only(server, tier)
        tiers, key = (
            server.prefix._tiers,
            server.prefix._read_prompt(tokens, None, None, None).keys[11],
        )
        for manager in tiers.groups[1].manager, tiers.groups[1].host.manager:
            for block in range(manager.size + 1):
                manager.forget(key, block)
        if tiers.disk:
            [entry] = tiers.disk.find(stored_keys([key], 1))
            with pytest.warns(RuntimeWarning, match="damaged"):
                tiers.disk.read(entry, lambda *_: [np.zeros(1, np.uint8)])
        assert (server.prefix.lookup(tokens), server.load(tokens)) == (8 * N, 8)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("pool", [None, 1 << 16])
def test_a_prompt_resumes_and_a_shared_start_hits_by_its_third_use(s, tmp_path, tier, packed, pool):
    with serving(s, tier, tmp_path, packed=packed, pool=pool, blocks=40) as server:
        found = []
        for tail in "uvw", "uvw", "xy", "z":
            found.append(server.serve(prompt("abcde" + tail), chunk=3))
            leave_only(server, tier)
        assert found == [0, 8, 0, 5]
        assert server.hits[TIERS.index(tier)] == 13


def test_stops_are_the_junction_and_the_last_whole_block(s):
    with Server(s, MIXED, pool=1 << 16) as server:
        assert server.admit(prompt("abcd")).seq.stops == [4 * N]
        server.serve(prompt("abcd"))
        assert server.admit(prompt("abxyz")).seq.stops == [2 * N, 5 * N]
        assert server.admit(prompt("abcd")).seq.stops == []
    with Server(s, MIXED[:2]) as server:
        assert server.admit(prompt("abcd")).seq.stops == []


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("extra", range(N))
def test_the_next_turn_resumes_where_the_reply_ended(s, tmp_path, tier, extra):
    with serving(s, tier, tmp_path, [FULL, window(N + 2)]) as server:
        request = server.run(server.admit(prompt("a")))
        for token in range(5 * N + extra):
            server.extend(request, [token])
            server.run(request)
        request.seq.close()
        leave_only(server, tier)
        assert server.load([*request.tokens, 1, 2]) == 6


def test_windows_and_states_are_kept_only_where_a_hit_can_use_them(s, tmp_path):
    with Server(s, MIXED, pool=1 << 16, host=100, disk=tmp_path) as server:
        server.serve(tokens := numbered(0, 20), chunk=N + 1)
        server.prefix.flush()
        for group, kept in zip(
            server.prefix._tiers.groups, (range(20), [18, 19], [19]), strict=True
        ):
            for manager in group.manager, group.host.manager:
                assert keys_in(manager, server, tokens) == list(kept)
        assert len(block_files(tmp_path)) == 23


def test_a_long_prompt_runs_in_a_pool_too_small_for_its_window_layers(s):
    specs = [
        kv.CacheSpec(1, 1, 8, 16, "float16"),
        kv.CacheSpec(5, 1, 8, 16, "float16", window=1024),
    ]
    pool = kv.CachePool(specs, 3200 * specs[0].block_bytes, device=s.device)
    with kv.PrefixCache(pool, model="tiny@1") as prefix:
        batch = kv.Batch(prefix, 1, 2500, stream=s)
        batch.open(np.arange(40_000))
        seqs = batch.poll()
        with pytest.raises(kv.CacheFullError, match="bytes") as caught:
            batch.commit(seqs, [0], [40_000])
        error = caught.value
        assert (error.needed >= 15_000 * specs[0].block_bytes, error.can_retry) == (True, False)
        assert 0.9 * pool.nbytes < error.free <= pool.nbytes
        for start in range(0, 40_000, 512):
            step = batch.commit(seqs, [start], [min(512, 40_000 - start)])
        assert [len(each.csr_host[1]) for each in step.groups] == [2500, 68]
        seqs[0].publish(40_000)
        assert prefix.lookup(np.arange(40_000)) == 40_000 - 16


def test_fit_counts_the_blocks_that_a_window_gives_up(s):
    with Server(s, [window(N + 1)], blocks=4) as server:  # One is for padding.
        request = server.run(server.admit(numbered(0, 11)), chunk=2 * N)
        assert request.seq.blocks[:9] == [3] * 9
        assert server.batch.fit([request.seq], [request.num_valid], [2 * N]) == 0


@pytest.mark.parametrize("size", [1, 2, N, N + 1, 2 * N + 3])
def test_forks_and_rejected_drafts_at_a_windows_edge(s, size):
    with Server(s, [FULL, window(size)], pool=1 << 16) as server:
        parent = server.run(server.admit([1]))
        for token in range(4 * N):
            server.step([parent], [len(parent.tokens)], [[token] + [99] * (N + 1)])
            child = server.fork(parent)
            server.extend(child, [token, 99, 99, 5])
            server.run(child).seq.close()
            server.extend(parent, [token, 7][: 1 + token % 2])
            server.run(parent)


@pytest.mark.parametrize("num_states", [0, 3])
def test_memory_that_held_a_state_of_nans_reaches_a_paged_group_as_zeros(s, num_states):
    specs = [FULL, kv.StateSpec(1, {"ssm": ((256,), "float32")})]
    pool = kv.CachePool(specs, 4 * specs[1].block_bytes, device=s.device)
    states = pool.caches[1].arrays["ssm"][0]
    states.copy_from(np.full(256, np.nan, np.float32), stream=s)  # As a warm-up might.
    with kv.PrefixCache(pool, model="tiny@1") as prefix:
        batch = kv.Batch(prefix, 3, 16, stream=s)
        seqs = [batch.open([1]) for _ in range(num_states)]
        step = batch.commit(batch.poll(), [0] * num_states, [1] * num_states)
        for slot, seq in zip(step.groups[1].state_slots.numpy(), seqs, strict=True):
            states[slot].copy_from(np.full(256, np.nan, np.float32), stream=s)
            seq.close()
        seq = batch.open([2])
        step = batch.commit(batch.poll(), [0], [12 * N - 1])
        for pages in (*pool.caches[0].keys, *pool.caches[0].values):
            assert not pages.numpy()[seq.blocks].view("u2").any()
        assert not states.numpy()[step.groups[1].state_slots.numpy()].any()


def test_memory_moves_between_groups_and_cached_blocks_give_way(s):
    specs = [FULL, kv.StateSpec(1, {"ssm": ((256,), "float32")})]  # Four blocks to a state.
    with Server(s, specs, pool=16 * specs[1].block_bytes, rows=16) as server:
        for _ in range(2):
            server.serve(numbered(0, 55), chunk=8 * N)
            short = [server.run(server.admit([number])) for number in range(12)]
            with pytest.raises(kv.CacheFullError) as caught:
                server.run(refused := server.admit([1] * 2))
            assert caught.value.can_retry
            for request in *short, refused:
                request.seq.close()


def test_a_retry_is_futile_if_a_lone_sequence_is_spread_over_the_pools_units(s):
    specs = [FULL, window(N, layers=8)]  # Four full blocks to a unit.
    with Server(s, specs, pool=24 * specs[1].block_bytes) as server:
        lone, *others = requests = [server.admit(numbered(i, 40)) for i in range(4)]
        for start in range(0, 8 * N, N):
            server.step(requests, [start] * 4, [r.tokens[start : start + N] for r in requests])
        for can_retry in True, False:
            with pytest.raises(kv.CacheFullError) as caught:
                server.batch.commit([lone.seq], [8 * N], [15 * N])
            assert caught.value.can_retry == can_retry
            for request in others:
                request.seq.close()
        assert "spread over too many" in str(caught.value)


def test_a_unit_is_not_rewritten_by_another_group_while_it_is_being_offloaded(dev, s):
    with Server(s, [FULL, window(99, layers=2)], pool=9 * FULL.block_bytes, host=20) as server:
        with stalled(dev, "offload"):
            for number in range(3):
                server.serve(numbered(number, 3))
            assert not s.record().done()
        assert [server.load(numbered(number, 3)) for number in range(3)] == [3] * 3


def test_a_saved_state_becomes_the_live_one_when_there_is_no_room_for_both(s):
    with Server(s, [STATE], blocks=2) as server:
        tokens = list(range(17))
        server.serve(tokens)
        other = server.run(server.admit([1]))
        request = server.run(server.admit(tokens))
        assert (request.seq.num_cached, server.prefix.lookup(tokens)) == (16, 0)
        with pytest.raises(kv.CacheFullError):
            request.seq.fork()
        other.seq.close()
        server.extend(child := server.fork(request), [5])
        server.run(child)


def test_a_saved_state_that_another_sequence_holds_too_is_worth_a_retry(s):
    with Server(s, [STATE], blocks=2) as server:
        server.serve(tokens := list(range(17)))
        server.run(running := server.admit([1]))
        first, second = server.admit(tokens), server.admit(tokens)
        with pytest.raises(kv.CacheFullError) as caught:
            server.step([running, first], [1, 16], [[], [16]])
        assert caught.value.can_retry
        second.seq.close()
        server.step([running, first], [1, 16], [[], [16]])


def test_a_saved_state_is_a_hit_for_another_stream_that_then_waits(dev, s):
    with Server(s, MIXED, pool=1 << 16) as server, hold(s):
        other = server.beside(dev.stream())
        server.serve(prompt("abc"))
        assert (other.serve(prompt("abc")), other.stream.record().done()) == (3, False)


@pytest.mark.parametrize("group", [1, 2])
@pytest.mark.parametrize("prefetch", [False, True])
def test_a_damaged_block_of_one_group_falls_back_to_a_length_that_all_have(
    s, tmp_path, warned, group, prefetch
):
    with Server(s, MIXED, pool=1 << 16, disk=tmp_path) as server:
        server.serve(prompt("abc"))
        server.prefix.flush()
        server.serve(tokens := prompt("abcdefg"))
    sizes = {path: path.stat().st_size for path in block_files(tmp_path)}
    os.truncate([path for path, size in sizes.items() if size == MIXED[group].block_bytes][-1], 1)
    with Server(s, MIXED, pool=1 << 16, host=40, disk=tmp_path) as server:
        if prefetch:
            assert server.prefix.prefetch(prompt("abcx")).result(PATIENCE) == 3 * N
        assert server.serve(tokens) == 3
        assert "damaged block" in str(warned.pop().message)
        server.empty_device()
        assert server.load(tokens) == 7


def test_keys_cover_the_groups_and_the_window(s, tmp_path):
    variants = [[FULL], [window(99, 2)], [window(98, 2)], [FULL, FULL], [FULL, window(99, 2)]]
    variants += [[window(99, 2), FULL], [FULL, STATE], [FULL, kv.StateSpec(2, {"a": (4, "int8")})]]
    for expected in 0, 2:
        for specs in variants:
            with Server(s, specs, disk=tmp_path) as server:
                assert server.serve(prompt("ab")) == expected


def test_only_a_state_group_has_state_slots(s):
    with Server(s, [STATE, FULL]) as server:
        step = server.step([server.admit([1, 2])], [0], [[1, 2]], pad_rows=2)
        assert (step.state_slots.numpy()[1], step.query_starts.numpy().tolist()) == (-1, [0, 2, 2])
        for each, name in (
            (step, "block_table"),
            (step, "csr_host"),
            (step.groups[1], "state_slots"),
        ):
            with pytest.raises(AttributeError, match=name):
                getattr(each, name)


def test_groups_that_do_not_fit_together_are_refused(host):
    def paged(spec, blocks=4):
        return kv.PagedCache(spec, blocks, device=host)

    full, pool = paged(FULL), kv.CachePool(MIXED, 1 << 16, device=host)
    for caches, options, message in [
        ([], {}, "lists 0 caches"),
        ([full, paged(replace(FULL, block_size=8))], {}, "share one block_size"),
        ([full, full], {}, "share memory"),
        ([full, kv.PagedCache.wrap(full.keys, full.values)], {}, "share memory"),
        (pool.caches[0], {}, "give the whole pool"),
        ([*pool.caches, full], {}, "give the whole pool"),
        ([paged(window(2), 1)], {}, "needs one for padding"),
        (pool, {"host_bytes": FULL.block_bytes}, "one block of each group takes"),
    ]:
        with pytest.raises(ValueError, match=message):
            kv.PrefixCache(caches, model="tiny@1", **options)
    for caches in pool, paged(window(2)), [full, paged(FULL)], kv.StateCache(STATE, 2, device=host):
        with kv.PrefixCache(caches, model="tiny@1") as prefix:
            with pytest.raises(ValueError, match="need a Batch"):
                prefix.open([1])
            with pytest.raises(ValueError, match="close it first"):
                kv.PrefixCache(caches, model="tiny@1")
