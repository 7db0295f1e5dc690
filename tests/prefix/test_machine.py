"""Any mix of calls on small tiers. Every hit's KV is compared with what its tokens should give."""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import kvcuda as kv
from kvcuda.stores import _host
from kvcuda.testing import hold

from ..helpers import LAYOUTS
from .helpers import BF16, PATIENCE, Engine, N, block_files, prompt

# Mostly whole blocks of two kinds, so that prompts meet often. In bfloat16, only one packs.
TAILS = st.sampled_from([[], [0], [0], [0, 1], prompt("a")[:-1], prompt("B")])
PROMPTS = st.builds(
    lambda names, tail: prompt(names)[:-1] + tail, st.text("aB", min_size=1, max_size=3), TAILS
)
SALTS = st.sampled_from([None, None, None, "tenant"])
ANY = st.integers(0, 5)


class PrefixMachine(RuleBasedStateMachine):
    """Timing decides what is a hit, so what is drawn never depends on that."""

    def __init__(self, streams, totals, packed):
        super().__init__()
        self.streams, self.totals, self.packed = streams, totals, packed
        self.folder, self.holds = tempfile.TemporaryDirectory(), ExitStack()
        self.engine, self.requests, self.checks, self.prefetches = None, [], [], []
        self.published, self.stale, self.opened, self.resets = set(), set(), set(), 0

    @initialize(
        blocks=st.integers(6, 10),
        host=st.sampled_from([0, 2, 6]),
        disk_blocks=st.sampled_from([0, 3, 12]),
        policy=st.sampled_from(["reuse", "lru"]),
        null_block=st.sampled_from([None, 0]),
    )
    def create(self, **options):
        disk = Path(self.folder.name) if options["disk_blocks"] else None
        self.options = {**options, "disk": disk, "max_wait": 0}
        if self.packed:
            self.options |= {"spec": BF16, "packed": True}
        self.engine = Engine(self.streams[0], **self.options)
        self.size = self.engine.prefix.num_free_blocks

    def start(self, tokens, salt, stream):
        with suppress(kv.CacheFullError):
            request = self.engine.open(tokens, salt, self.streams[stream])
            cached = request.seq.num_cached
            assert cached < len(tokens)
            assert not cached or (self.resets, salt, *tokens[:cached]) in self.published
            self.opened.add((tuple(tokens), salt))
            self.checks.append(request.gather())
            self.requests.append(request)
            return request

    def some(self, index):
        return [self.requests[index % len(self.requests)]] if self.requests else []

    def share(self, request, count):
        request.compute().seq.publish(count)
        for end in range(N, count + 1, N) if request not in self.stale else ():
            self.published.add((self.resets, request.weights[1], *request.tokens[:end]))

    def end(self, request):
        self.checks.append(request.gather())  # Nothing has written over its blocks.
        request.seq.close()
        self.requests.remove(request)

    @rule(tokens=PROMPTS, salt=SALTS, stream=st.integers(0, 1))
    def open(self, tokens, salt, stream):
        self.start(tokens, salt, stream)

    @rule(prompts=st.lists(PROMPTS, min_size=1, max_size=4), stream=st.integers(0, 1))
    def serve(self, prompts, stream):
        for tokens in prompts:
            if request := self.start(tokens, None, stream):
                self.share(request, len(tokens))
                self.end(request)

    @rule(tokens=PROMPTS, stream=st.integers(0, 1), patient=st.booleans())
    def evict_and_return(self, tokens, stream, patient):
        self.serve([tokens], stream)
        if patient:
            self.settle()
        scan = [7] * max(self.engine.prefix.num_free_blocks * N, 1)
        if request := self.start(scan, "never published", 1 - stream):
            self.end(request.compute())
        if patient:
            self.settle()
        self.serve([tokens, tokens], stream)

    @rule(index=ANY, tokens=TAILS)
    def extend(self, index, tokens):
        for request in self.some(index):
            before = request.seq.blocks
            try:
                first = request.compute().extend(tokens)
            except kv.CacheFullError:
                first = None
            assert request.seq.blocks[:first] == before[:first]

    @rule(index=ANY, tokens=TAILS)
    def fork(self, index, tokens):
        for request in self.some(index):
            self.requests.append(request.fork())
            if request in self.stale:
                self.stale.add(self.requests[-1])
            self.extend(-1, tokens)

    @rule(index=ANY, short=st.sampled_from([0, 0, 1, N]))
    def publish(self, index, short):
        for request in self.some(index):
            self.share(request, len(request.tokens) - short)

    @rule(index=ANY)
    def close(self, index):
        for request in self.some(index):
            self.end(request)

    @rule(stream=st.integers(0, 1))
    def stall(self, stream):
        self.holds.enter_context(hold(self.streams[stream], PATIENCE))

    @rule(tokens=PROMPTS, salt=SALTS)
    def prefetch(self, tokens, salt):
        self.prefetches.append(self.engine.prefix.prefetch(tokens, salt))

    @rule(rename=st.booleans(), really=st.sampled_from([False, False, True]))
    def reset(self, rename, really):
        if really:
            self.resets += 1
            self.engine.reset(f"new@{self.resets}" if rename or self.options["disk"] else None)
            self.stale.update(self.requests)

    @rule()
    def settle(self):
        self.holds.close()
        for stream in reversed(self.streams):
            stream.synchronize()
        while self.prefetches:
            assert self.prefetches.pop().result(PATIENCE) % N == 0
        self.engine.prefix.flush()
        while self.checks:
            self.checks.pop()()
        held = {block for request in self.requests for block in request.seq.blocks}
        assert self.engine.prefix.num_free_blocks == self.size - len(held)
        on_disk = sum(path.stat().st_size for path in block_files(Path(self.folder.name)))
        assert on_disk <= self.options["disk_blocks"] * self.engine.block_bytes
        assert self.engine.host_bytes == self.options["host"] * self.engine.block_bytes
        self.check_parents()

    def check_parents(self):
        prefix = self.engine.prefix
        for tokens, salt in self.opened:
            keys = prefix._read_prompt(tokens, salt, None, None).keys
            for manager in prefix._tiers.groups[0].manager, self.engine.host.manager:
                present = [key in manager for key in keys]
                assert present == sorted(present, reverse=True)

    @rule(tokens=PROMPTS, salt=SALTS)
    def open_at_rest(self, tokens, salt):
        self.settle()
        prefix = self.engine.prefix
        free, promised = prefix.num_free_blocks, prefix.lookup(tokens, salt)
        if request := self.start(tokens, salt, 0):
            assert request.seq.num_cached == promised
            self.end(request)
        else:
            assert free < -(-len(tokens) // N)
            assert (prefix.num_free_blocks, prefix.lookup(tokens, salt)) == (free, promised)

    def stop(self):
        for request in self.requests.copy():
            self.end(request)
        self.settle()
        self.totals[:] = map(sum, zip(self.totals, self.engine.hits, strict=True))
        self.engine.prefix.close()

    @rule(layout=st.sampled_from(LAYOUTS), packed=st.booleans())
    def restart(self, layout, packed):
        self.stop()
        self.options["packed"] = self.packed and packed
        self.engine = Engine(
            self.streams[0], layout=layout, model=self.engine.model, **self.options
        )

    @invariant()
    def blocks_fit_their_tokens(self):
        for request in self.requests:
            blocks = request.seq.blocks
            assert request.seq.num_tokens == len(request.tokens)
            assert len({*blocks} - {self.options["null_block"]}) == -(-len(request.tokens) // N)

    def teardown(self):
        with self.folder:
            if self.engine:
                self.stop()


@pytest.mark.parametrize("packed", [False, True])
def test_any_mix_of_sequences_held_streams_resets_and_restarts(dev, monkeypatch, packed):
    monkeypatch.setattr(_host, "MAX_BATCH_BLOCKS", 2)
    streams, totals = [dev.stream(), dev.stream()], [0, 0, 0]
    examples = settings().max_examples // (1 if dev.ordinal is None else 4) // (1 + packed)
    run_state_machine_as_test(
        lambda: PrefixMachine(streams, totals, packed),
        settings=settings(max_examples=examples, stateful_step_count=30),
    )
    assert all(totals), "some tier never had a hit"
