"""A Batch for each thread, on a pool with a full, a window and a state group. All tiers evict."""

import gc
import time
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

import kvcuda as kv

from .content import Ids
from .prompts import Prompts
from .worker import Scene, Setting, Worker, slots_of

MAX_PROMPTS, MAX_DECODES = 3, 2  # Of one burst of requests, and of one request.
MAX_ROWS = 64  # Abandoned sequences keep theirs until they are collected.
GROUP_MARKS = 1 << 20, 2 << 20, 3 << 20  # So that no two groups keep the same bytes for a token.


@dataclass(eq=False)
class Request:
    seq: kv.Sequence
    tokens: Ids  # Those that are final.
    decodes_left: int
    start: int = 0
    promised: int = 0  # If it has a timeout, the hit that `lookup` found.


class Groups(Scene):
    required = (
        *("device tokens", "host tokens", "disk tokens", "evictions from the disk"),
        *("stops", "restored states", "steps past the window", "rejected drafts", "forks"),
        *("hits cut by a timeout", "closed while loading", "abandoned"),
    )

    def __init__(self, setting: Setting, packed: bool = False) -> None:
        full, scale, self._folder = setting.spec, setting.scale, setting.folder
        self._block_size, self._max_blocks = full.block_size, scale + MAX_DECODES + 3
        window = replace(full, num_layers=full.num_layers - 1, window=2 * full.block_size - 3)
        # A state is the row of one token with many heads, which makes it larger than a block.
        num_heads = 2 * full.block_size * full.num_kv_heads
        self._state_heads = np.random.default_rng(0).integers(full.num_kv_heads, size=num_heads)
        array = (1, num_heads, full.head_dim), full.dtype
        state = kv.StateSpec(2, {"conv": array, "ssm": array})
        self._pool = kv.CachePool(
            [full, window, state], 8 * scale * full.block_bytes, device=setting.device
        )
        *paged, states = self._pool.caches
        assert isinstance(states, kv.StateCache)
        self._paged = [cache for cache in paged if isinstance(cache, kv.PagedCache)]
        # As pages of one token, states are read and written by `state_slots`, without a wait.
        self._states = kv.PagedCache.wrap(states.arrays["conv"], states.arrays["ssm"], layout="NHD")
        self._prefix = kv.PrefixCache(
            self._pool,
            model="soak",
            host_bytes=10 * scale * full.block_bytes,
            disk=setting.folder,
            # Packed blocks take about three quarters of the room, and must fill the disk as soon.
            disk_bytes=(18 if packed else 24) * scale * full.block_bytes,
            packed=packed,
        )
        self._prompts = Prompts(setting, self._max_blocks)
        self._batches: dict[int, kv.Batch] = {}  # By thread.
        self._files: set[Path] = set()
        self._counts: Counter[str] = Counter()

    def step(self, worker: Worker) -> None:
        """Serve a burst of requests. Some run while the hits of others are loading."""
        if worker.index not in self._batches:
            self._batches[worker.index] = kv.Batch(
                self._prefix, MAX_ROWS, self._max_blocks, stream=worker.stream
            )
        batch = self._batches[worker.index]
        if worker.chance(0.2):  # Or the writer would fall behind, and drop most blocks.
            self._prefix.flush()
        opened = [self._open(worker, batch) for _ in range(worker.between(1, MAX_PROMPTS))]
        waiting, running = {request.seq: request for request in opened}, list[Request]()
        del opened  # It would keep abandoned sequences alive.
        while waiting or running:
            running += self._admit(worker, batch, waiting)
            if running:
                running = self._run(worker, batch, running)
            else:
                time.sleep(0.001)

    def rest(self) -> None:
        self._prefix.flush()
        files = set(self._folder.glob("kvcuda-blocks/*.kv"))
        self._counts += Counter({"evictions from the disk": len(self._files - files)})
        self._files = files

    def close(self) -> Counter[str]:
        self._prefix.close()
        for cache in *self._paged, self._states:
            cache.check()
        stats = vars(self._prefix.stats)
        return self._counts + Counter({name.replace("_", " "): n for name, n in stats.items()})

    def _open(self, worker: Worker, batch: kv.Batch) -> Request:
        # Hits end only at checkpoints, so prompts leave their topic at one of two places.
        topic = self._prompts.topic(worker)
        shared = topic[: len(topic) // worker.pick(1, 1, 2)]
        tokens = np.concatenate([shared, self._prompts.new_tokens(worker)])
        if worker.chance(0.1):
            self._prefix.prefetch(tokens)
        timeout = worker.pick(0, 0.003) if worker.chance(0.25) else None
        promised = 0 if timeout is None else self._prefix.lookup(tokens)
        seq = batch.open(tokens, timeout=timeout)
        return Request(seq, tokens, worker.between(0, MAX_DECODES), promised=promised)

    def _admit(
        self, worker: Worker, batch: kv.Batch, waiting: dict[kv.Sequence, Request]
    ) -> list[Request]:
        """Take the requests that are ready out of `waiting`, and cancel some of the others."""
        ready = [waiting.pop(seq) for seq in batch.poll()]
        for request in ready:
            request.start = request.seq.num_cached
            worker.count_if(request.start < request.promised, "hits cut by a timeout")
        for admission in batch._waiting:  # No public call tells a load from a search.
            if admission.parts and admission.seq in waiting and worker.chance(0.1):
                waiting.pop(admission.seq).seq.close()
                worker.counts["closed while loading"] += 1
        return ready

    def _run(self, worker: Worker, batch: kv.Batch, running: list[Request]) -> list[Request]:
        """One step of the model. Returns the requests that go on."""
        feeds = [self._feed(worker, request) for request in running]
        try:
            step = batch.commit(
                [request.seq for request in running],
                [request.start for request in running],
                [len(feed) - request.start for request, feed in zip(running, feeds, strict=True)],
            )
        except kv.CacheFullError:
            worker.counts["preempted"] += 1
            self._finish(running.pop())
            gc.collect()  # Abandoned sequences hold blocks until then.
            return running
        ids, starts = list(map(self._prompts.ids, feeds)), [request.start for request in running]
        for group in range(len(self._paged)):
            self._attend(worker, group, step.groups[group], ids, starts)
        slots, heads = step.groups[-1].state_slots, self._state_heads
        worker.read("live states", self._states, slots, _state_ids(ids, starts), heads=heads)
        for request, feed in zip(running, feeds, strict=True):
            self._accept(worker, batch, request, feed)
        ends = [request.start for request in running]  # Without the drafts that were rejected.
        worker.store(self._states, slots, _state_ids(ids, ends), heads)
        return [each for request in running for each in self._go_on(worker, request)]

    def _feed(self, worker: Worker, request: Request) -> Ids:
        """Its tokens up to the end of the next step: a chunk of the prompt, or any drafts."""
        tokens, start = request.tokens, request.start
        end = start + worker.between(len(tokens) // 4, len(tokens))
        end = min([end, *(stop for stop in request.seq.stops if stop > start)])
        if end < len(tokens) or not request.decodes_left:
            return tokens[:end]
        return np.concatenate([tokens, self._prompts.new_tokens(worker)[1:]])

    def _attend(
        self, worker: Worker, group: int, step: kv.Step, ids: list[Ids], starts: list[int]
    ) -> None:
        """Store the new tokens, and read all that each sequence's first new token can see."""
        cache, size = self._paged[group], self._block_size
        ids = [row ^ GROUP_MARKS[group] for row in ids]
        new = np.concatenate([row[start:] for row, start in zip(ids, starts, strict=True)])
        worker.store(cache, step.slot_mapping, new)
        indptr, blocks, _ = step.csr_host
        worker.expect("the listed blocks", step.csr[1][: len(blocks)], blocks.copy())
        slots, seen = [], []
        for i, row, start in zip(count(), ids, starts):
            first = max(start - cache.spec.window + 1, 0) if cache.spec.window else 0
            live = slots_of(blocks[indptr[i] : indptr[i + 1]].tolist(), size)
            slots.append(live[first % size :][: len(row) - first])
            seen.append(row[first:])
            worker.count_if(first >= size, "steps past the window")
        worker.read(f"group {group}", cache, np.concatenate(slots), np.concatenate(seen))

    def _accept(self, worker: Worker, batch: kv.Batch, request: Request, feed: Ids) -> None:
        """Move its start on. After the prompt, keep some drafts, and add the model's own token."""
        seq, known = request.seq, len(request.tokens)
        worker.count_if(request.start in seq.stops, "stops")
        worker.count_if(0 < request.start == seq.num_cached, "restored states")
        request.start = len(feed)
        if len(feed) >= known and request.decodes_left:
            request.start = worker.between(known, len(feed))
            worker.count_if(request.start < len(feed), "rejected drafts")
            final = np.append(feed[known : request.start], self._prompts.new_tokens(worker)[0])
            batch.extend([seq], final, counts=[len(final)])
            request.tokens = np.concatenate([request.tokens, final])
            request.decodes_left -= 1

    def _go_on(self, worker: Worker, request: Request) -> list[Request]:
        """What runs in the next step in its place: nothing, itself, or also a fork."""
        if worker.chance(0.04):
            worker.abandon(request.seq)
            if worker.counts["abandoned"] % (MAX_ROWS // 4) == 0:
                gc.collect()
            return []
        if request.start == len(request.tokens):
            self._finish(request)
            return []
        if worker.chance(0.06):
            try:
                twin = replace(request, seq=request.seq.fork())
            except kv.CacheFullError:
                return [request]
            worker.counts["forks"] += 1
            return [request, twin]
        return [request]

    def _finish(self, request: Request) -> None:
        request.seq.publish(request.start)
        request.seq.close()


def _state_ids(ids: list[Ids], lengths: list[int]) -> Ids:
    """Of each sequence's state after that many tokens. It starts as zeros."""
    pairs = zip(ids, lengths, strict=True)
    return np.array([row[n - 1] ^ GROUP_MARKS[-1] if n else 0 for row, n in pairs], np.int64)
