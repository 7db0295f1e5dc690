"""Any mix of a scheduler's calls, on any mix of groups and tiers. All KV is checked."""

import random
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import kvcuda as kv
from kvcuda.prefix import _admission
from kvcuda.stores import _host
from kvcuda.testing import hold

from .helpers import PATIENCE, N, prompt
from .server import FULL, STATE, Server, window

ROWS, WIDTH = 5, 12
OPAQUE = replace(FULL, head_dim=13, v_head_dim=0, dtype="uint8")
KINDS = st.sampled_from([FULL, FULL, OPAQUE, STATE, STATE, *map(window, (1, 3, 4, 6, 9))])
# Mostly whole blocks of two kinds, so that prompts meet often.
ENDINGS = [[], [0], [0], [0, 1], prompt("a")[:-1], prompt("b")]
TAILS = st.sampled_from(ENDINGS)
PROMPTS = st.builds(
    lambda names, tail: prompt(names)[:-1] + tail, st.text("ab", min_size=1, max_size=4), TAILS
)
ANY, SIDE = st.integers(0, ROWS), st.sampled_from([0, 0, 0, 1])
# Which request, how many tokens it takes back, how many known ones it computes, and its drafts.
MOVES = st.tuples(ANY, st.sampled_from([0, 0, 0, 1, N]), st.sampled_from([0, 1, 3, 99]), TAILS)


class BatchMachine(RuleBasedStateMachine):
    """Two batches share the cache. Timing decides what is ready, so no draw depends on that."""

    def __init__(self, streams, specs, seen):
        super().__init__()
        self.streams, self.specs, self.seen = streams, specs, seen
        self.folder, self.holds = tempfile.TemporaryDirectory(), ExitStack()
        self.servers, self.running, self.held = [], ([], []), set()

    @initialize(
        data=st.data(),
        blocks=st.integers(5, 12),
        pooled=st.booleans(),
        host=st.sampled_from([20, 0, 3]),
        has_disk=st.booleans(),
        packed=st.booleans(),
        policy=st.sampled_from(["reuse", "lru"]),
    )
    def create(self, data, blocks, pooled, has_disk, packed, **options):
        specs = data.draw(self.specs)
        packed &= any(getattr(spec, "dtype", None) == FULL.dtype for spec in specs)
        pool = blocks * len(specs) * max(spec.block_bytes for spec in specs) if pooled else None
        options |= {"disk": self.folder.name if has_disk else None, "packed": packed}
        self.options = {"specs": specs, "blocks": blocks, "pool": pool, **options}
        self.start()
        self.evict_and_return(0, prompt("ab"), restart=has_disk)
        self.rush_hour(data.draw(st.integers(0, 2**16)))

    def start(self):
        first = Server(self.streams[0], rows=ROWS, width=WIDTH, **self.options)
        self.servers, self.size = (
            [first, first.beside(self.streams[1])],
            first.prefix.num_free_blocks,
        )

    def some(self, side, index):
        running = self.running[side]
        return [running[index % len(running)]] if running else []

    def has_row(self, side):
        return len(self.running[side]) + len(self.servers[side].waiting) < ROWS

    @rule(side=SIDE, tokens=PROMPTS, timeout=st.sampled_from([None, None, None, 0]))
    def open(self, side, tokens, timeout=None):
        if self.has_row(side):
            request = self.servers[side].open(tokens, timeout=timeout)
            assert request.seq.num_tokens == len(tokens)

    @rule(side=SIDE, wait=st.booleans())
    def poll(self, side, wait):
        if wait:
            self.let_go()
        order = list(self.servers[side].waiting.values())
        ready = self.servers[side].poll(wait)
        assert ready == [request for request in order if wait or request in ready]
        for request in ready:
            assert request.seq.num_cached % N == 0
            assert request.seq.num_cached < len(request.tokens)
        self.running[side].extend(ready)

    @rule(side=SIDE, moves=st.lists(MOVES, max_size=4), pad=st.booleans())
    def step(self, side, moves, pad=False):
        server, chosen = self.servers[side], {}
        for index, back, count, drafts in moves:
            for request in self.some(side, index):
                start = max(request.num_valid - back, request.start)
                feed = request.tokens[start : start + count]
                feed += drafts if start + len(feed) >= len(request.tokens) else []
                chosen[request] = start, feed[: WIDTH * N - start]
                self.seen["rejected"] += start < len(request.fed)
        requests, (starts, feeds) = (
            list(chosen),
            ([pair[i] for pair in chosen.values()] for i in range(2)),
        )
        seqs, counts = [request.seq for request in requests], list(map(len, feeds))
        count = server.batch.fit(seqs, starts, counts)
        if count < len(seqs):
            before = [seq.blocks for seq in seqs], server.prefix.num_free_blocks
            for end in {count + 1, len(seqs)}:
                with pytest.raises(kv.CacheFullError) as caught:
                    server.batch.commit(seqs[:end], starts[:end], counts[:end])
                assert caught.value.needed > caught.value.free
            assert ([seq.blocks for seq in seqs], server.prefix.num_free_blocks) == before
            self.seen["refused"] += 1
        padding = {"pad_rows": ROWS, "pad_tokens": ROWS * WIDTH * N} if pad else {}
        server.step(requests[:count], starts[:count], feeds[:count], **padding)

    @rule(side=SIDE, index=ANY, accepted=st.integers(0, N), tokens=TAILS)
    def extend(self, side, index, accepted, tokens):
        for request in self.some(side, index):
            known = len(request.tokens)  # What it has promised stays as it was computed.
            drafts = request.fed[known : max(request.start, known + accepted)]
            self.servers[side].extend(request, drafts + tokens)

    @rule(side=SIDE, index=ANY)
    def publish(self, side, index):
        for request in self.some(side, index):
            self.servers[side].publish(request)

    @rule(side=SIDE, index=ANY)
    def fork(self, side, index):
        for request in self.some(side, index) if self.has_row(side) else ():
            try:
                self.running[side].append(self.servers[side].fork(request))
                self.seen["forks"] += 1
            except kv.CacheFullError:
                assert STATE in self.options["specs"]

    @rule(side=SIDE, index=ANY, waiting=st.booleans())
    def close(self, side, index, waiting):
        for seq in list(self.servers[side].waiting)[:waiting]:
            self.servers[side].waiting.pop(seq).seq.close()
        for request in () if waiting else self.some(side, index):
            self.running[side].remove(request)
            request.seq.close()

    @rule(
        side=SIDE, prompts=st.lists(PROMPTS, min_size=1, max_size=3), chunk=st.sampled_from([3, 99])
    )
    def serve(self, side, prompts, chunk):
        server = self.servers[side]
        for tokens in prompts if self.has_row(side) else ():
            request = server.open(tokens)
            self.poll(side, wait=True)
            self.running[side].remove(request)
            with request.seq:
                try:
                    server.publish(server.run(request, chunk))
                except kv.CacheFullError:
                    self.seen["refused"] += 1

    @rule(side=SIDE, tokens=PROMPTS, restart=st.booleans())
    def evict_and_return(self, side, tokens, restart):
        self.serve(side, [tokens], 99)
        if restart:
            self.stop()
            self.start()
        else:
            self.serve(side, [[salt] * (3 * N + 1) for salt in range(1, 5)], N)
        self.serve(1 - side, [tokens], 99)

    @rule(seed=st.integers(0, 2**16))
    def rush_hour(self, seed):
        """Hypothesis seldom strings enough calls together to fill the cache by itself."""
        dice = random.Random(seed)
        self.let_go()  # Many of these would fill a held stream's queue.
        pick, any_row = dice.choice, lambda: dice.randrange(ROWS)
        for turn in range(12):
            side = pick([0, 0, 0, 1])
            if turn == 9 and seed % 2:
                self.stall(side)
            self.open(side, prompt(dice.choices("ab", k=dice.randint(1, 4))) + pick(ENDINGS))
            self.poll(side, wait=not self.held and dice.random() < 0.5)
            moves = [
                (any_row(), pick([0, 0, 1, N]), pick([1, N, 99]), pick(ENDINGS)) for _ in "abc"
            ]
            self.step(side, moves)
            self.extend(side, any_row(), pick([0, 1, N]), pick(ENDINGS))
            pick([self.fork, self.publish])(side, any_row())
            for _ in range(pick([0, 1, 2])):
                self.close(side, any_row(), waiting=dice.random() < 0.1)

    @rule(side=SIDE)
    def stall(self, side):
        if side not in self.held:
            self.holds.enter_context(hold(self.streams[side], PATIENCE))
            self.held.add(side)

    def let_go(self):
        self.holds.close()
        self.held.clear()

    @rule()
    def settle(self):
        self.let_go()
        self.servers[0].check()
        if self.options["specs"] == [FULL] and not any(each.waiting for each in self.servers):
            held = {block for side in self.running for each in side for block in each.seq.blocks}
            assert self.servers[0].prefix.num_free_blocks == self.size - len(held)

    def stop(self):
        self.settle()
        for server, running in zip(self.servers, self.running, strict=True):
            for request in (*running, *server.waiting.values()):
                request.seq.close()
            running.clear()
        with self.servers[0] as server:
            assert server.prefix.num_free_blocks == self.size
            assert not any(group.manager.num_held for group in server.prefix._tiers.groups)
            self.seen.update(dict(zip(("device", "host", "disk"), server.hits, strict=True)))

    def teardown(self):
        with self.folder, self.holds:
            if self.servers:
                self.stop()


@pytest.mark.parametrize(
    "specs", [st.just([FULL]), st.lists(KINDS, min_size=1, max_size=3)], ids=["one", "groups"]
)
def test_any_mix_of_calls(dev, monkeypatch, specs):
    monkeypatch.setattr(_host, "MAX_BATCH_BLOCKS", 2)
    monkeypatch.setattr(_admission, "HEAD_START_BYTES", FULL.block_bytes)
    streams, seen = [dev.stream(), dev.stream()], Counter()
    examples = settings().max_examples // (2 if dev.ordinal is None else 4)
    run_state_machine_as_test(
        lambda: BatchMachine(streams, specs, seen),
        settings=settings(max_examples=examples, stateful_step_count=25),
    )
    assert set(+seen) == {"device", "host", "disk", "forks", "refused", "rejected"}
