"""Requests on one PrefixCache. Their prompts outgrow each of its tiers, so all three evict."""

import gc
from collections import Counter

import numpy as np

import kvcuda as kv

from .content import Ids
from .prompts import Prompts
from .worker import THREADS, Scene, Setting, Worker, slots_of

MAX_STEPS = 3


class Prefix(Scene):
    required = ("device tokens", "host tokens", "disk tokens", "abandoned", "forks")

    def __init__(self, setting: Setting, packed: bool = False) -> None:
        spec, device, scale = setting.spec, setting.device, setting.scale
        self._block_size = spec.block_size
        self._cache = kv.PagedCache(spec, 4 * scale, device=device, null_block=0)
        self._prefix = kv.PrefixCache(
            self._cache,
            model="soak",
            host_bytes=6 * scale * spec.block_bytes,
            disk=setting.folder,
            disk_bytes=16 * scale * spec.block_bytes,
            max_wait=0.05,
            packed=packed,
        )
        max_blocks = scale + MAX_STEPS + 2
        self._tables = [
            kv.BlockTable(1, max_blocks, spec.block_size, device=device) for _ in range(THREADS)
        ]
        self._prompts = Prompts(setting, max_blocks)

    def step(self, worker: Worker) -> None:
        topic = self._prompts.topic(worker)
        shared = topic[: worker.between(len(topic) // 4, len(topic))]
        tokens = np.concatenate([shared, self._prompts.new_tokens(worker)])
        if worker.chance(0.3):
            future = self._prefix.prefetch(tokens)
            if worker.chance(0.5):
                worker.counts["cancelled prefetches"] += future.cancel()
            elif worker.chance(0.5):
                future.result()
        if worker.chance(0.05):  # Or the writer would fall behind, and drop most blocks.
            self._prefix.flush()
        try:
            self._serve(worker, self._prefix.open(tokens, stream=worker.stream), tokens)
        except kv.CacheFullError:
            worker.counts["refused as full"] += 1
            gc.collect()  # Abandoned sequences hold blocks until then.

    def rest(self) -> None:
        self._prefix.flush()

    def close(self) -> Counter[str]:
        self._prefix.close()
        self._cache.check()
        return Counter({name.replace("_", " "): n for name, n in vars(self._prefix.stats).items()})

    def _serve(self, worker: Worker, seq: kv.Sequence, tokens: Ids) -> None:
        self._read(worker, "a cached prefix", seq, tokens[: seq.num_cached])
        if worker.chance(0.15):  # Its request is cancelled before any KV is computed.
            worker.abandon(seq)
            return
        with seq:
            self._compute(worker, seq, tokens, seq.num_cached)
            if worker.chance(0.25):
                with seq.fork() as twin:
                    worker.counts["forks"] += 1
                    self._decode(worker, twin, tokens)
                    self._decode(worker, seq, tokens)
            else:
                self._decode(worker, seq, tokens)

    def _decode(self, worker: Worker, seq: kv.Sequence, tokens: Ids) -> None:
        for _ in range(worker.between(0, MAX_STEPS)):
            more = self._prompts.new_tokens(worker)
            seq.extend(more)
            tokens = np.concatenate([tokens, more])
            self._compute(worker, seq, tokens, len(tokens) - len(more))
        self._read(worker, "a whole sequence", seq, tokens)

    def _compute(self, worker: Worker, seq: kv.Sequence, tokens: Ids, start: int) -> None:
        table = self._tables[worker.index]
        table.clear(0)
        table.append(0, seq.blocks)
        step = table.commit([0], [start], [len(tokens) - start], stream=worker.stream)
        worker.store(self._cache, step.slot_mapping, self._prompts.ids(tokens)[start:])
        if worker.chance(0.9):
            seq.publish(len(tokens))

    def _read(self, worker: Worker, what: str, seq: kv.Sequence, tokens: Ids) -> None:
        slots = slots_of(seq.blocks, self._block_size)[: len(tokens)]
        worker.read(what, self._cache, slots, self._prompts.ids(tokens))
