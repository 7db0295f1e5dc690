"""Sessions from one endpoint to two that have half the heads each, and another block size."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import numpy as np

import kvcuda as kv

from .content import Ids, new_ids
from .worker import THREADS, Scene, Setting, Worker, slots_of

RANKS = 2


class Receiver:
    """A decode rank. It knows what each block holds, so a late or stray write shows."""

    def __init__(self, setting: Setting, rank: int) -> None:
        heads, self.block_size = setting.spec.num_kv_heads, setting.spec.block_size * 2
        self._heads = slice(rank * heads // RANKS, (rank + 1) * heads // RANKS)
        spec = replace(setting.spec, num_kv_heads=heads // RANKS, block_size=self.block_size)
        num_blocks = setting.scale * THREADS
        self.cache = kv.PagedCache(spec, num_blocks, device=setting.device, layout="HPND")
        shard = kv.Shard(heads, tp_rank=rank, tp_size=RANKS)
        self.endpoint = _open(setting, self.cache, f"decode-{rank}", shard)
        self.held = np.zeros((num_blocks, self.block_size), np.int64)

    def read(
        self,
        worker: Worker,
        what: str,
        blocks: Ids,
        ids: Ids,
        session: kv.TransferSession | None = None,
    ) -> None:
        slots = slots_of(blocks, self.block_size)[: len(ids)]
        arrival = session.layer if session else None
        worker.read(what, self.cache, slots, ids, arrival, self._heads)

    def reuse(self, worker: Worker, blocks: Ids) -> None:
        ids = self.held[blocks] = new_ids(worker.rng, len(blocks), self.block_size)
        worker.store(self.cache, slots_of(blocks, self.block_size), ids.ravel(), self._heads)


class Transfer(Scene):
    required = ("sessions", "packed sessions", "layerwise sessions", "cancelled sessions")

    def __init__(self, setting: Setting) -> None:
        self._scale = setting.scale
        self._cache = kv.PagedCache(setting.spec, self._scale * THREADS, device=setting.device)
        self._sender = _open(setting, self._cache, "prefill", None)
        self._receivers = [Receiver(setting, rank) for rank in range(RANKS)]
        self._endpoints = [self._sender, *(each.endpoint for each in self._receivers)]
        self._peers = [self._sender.connect(each.endpoint.address) for each in self._receivers]

    def step(self, worker: Worker) -> None:
        size = self._cache.spec.block_size
        num_tokens = worker.between(1, self._scale * size)
        source = worker.own_blocks(self._cache.num_blocks, -(-num_tokens // size))
        target = worker.own_blocks(self._cache.num_blocks, -(-num_tokens // (2 * size)))
        ids = new_ids(worker.rng, len(source), size).ravel()[:num_tokens]
        worker.store(self._cache, slots_of(source, size)[:num_tokens], ids)
        for receiver in self._receivers:
            receiver.read(worker, "blocks before a session", target, receiver.held[target].ravel())
        self._ship(worker, source, target, ids)
        for receiver in self._receivers:
            receiver.reuse(worker, target)

    def rest(self) -> None:
        """Staging that never comes back is a hang here."""
        while any(endpoint.staging_in_use for endpoint in self._endpoints):
            time.sleep(0.001)

    def close(self) -> Counter[str]:
        for endpoint in self._endpoints:
            endpoint.close()
        return Counter()

    def _ship(self, worker: Worker, source: Ids, target: Ids, ids: Ids) -> None:
        size, stream = self._receivers[0].block_size, worker.stream
        request_id = worker.between(0, 1 << 62)
        layerwise, packed = worker.chance(0.5), worker.chance(0.5)
        num_cached = size * worker.between(0, len(ids) // size) * worker.chance(0.3)

        def send() -> kv.TransferSession:
            return self._sender.send(
                source,
                self._peers,
                request_id=request_id,
                num_tokens=len(ids),
                stream=stream,
                layerwise=layerwise,
                packed=packed,
                timeout=None,
            )

        early = send() if worker.chance(0.5) else None
        arriving = [
            receiver.endpoint.recv(
                target,
                "prefill",
                request_id=request_id,
                num_tokens=len(ids),
                num_cached=num_cached,
                stream=stream,
                layerwise=worker.chance(0.5),
                timeout=None,
            )
            for receiver in self._receivers
        ]
        leaving = early or send()
        for layer in range(self._cache.spec.num_layers * layerwise):
            leaving.publish(layer + 1, stream=stream)
        if cancelled := worker.chance(0.3):
            time.sleep(worker.rng.exponential(0.005))
            worker.pick(leaving, *arriving).cancel()

        for receiver, session in zip(self._receivers, arriving, strict=True):
            expected = np.concatenate(
                [receiver.held[target].ravel()[:num_cached], ids[num_cached:]]
            )
            try:
                if cancelled:
                    session.wait()
                receiver.read(worker, "received blocks", target, expected, session)
                session.wait()
            except kv.TransferError as error:
                if not cancelled:
                    raise
                kept = expected[: (len(target) - len(error.blocks)) * size]
                receiver.read(worker, "what a failed session kept", target, kept)
                worker.counts["cancelled sessions"] += 1
        with suppress(*[kv.TransferError] * cancelled):
            leaving.wait()
        worker.counts.update({"sessions": 1, "packed sessions": packed})
        worker.counts["layerwise sessions"] += layerwise


def _open(setting: Setting, cache: kv.PagedCache, name: str, shard: kv.Shard | None) -> kv.Endpoint:
    nbytes = 4 * setting.scale * setting.spec.block_bytes  # A session takes several parcels.
    return kv.Endpoint(cache, name, model="soak", shard=shard, staging_bytes=nbytes)
