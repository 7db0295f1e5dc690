"""Stores, offloads and retrieves, on one Mover. Each thread has its own part of both caches."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np

import kvcuda as kv

from .content import Ids, new_ids
from .worker import THREADS, Scene, Setting, Worker, slots_of

MAX_IN_FLIGHT = 6


class Offload(Scene):
    required = ("stores", "offloads", "retrieves", "layerwise retrieves", "dropped transfers")

    def __init__(self, setting: Setting, packed: bool = False) -> None:
        spec, device, self._scale = setting.spec, setting.device, setting.scale
        self._cache = kv.PagedCache(spec, 2 * self._scale * THREADS, device=device, layout="HND")
        self._host = kv.HostCache(spec, 3 * self._scale * THREADS, device=device, packed=packed)
        # Small slices, so that most transfers take several.
        staging_bytes = self._scale * spec.block_bytes // 5
        self._mover = kv.Mover(self._cache, self._host, staging_bytes=staging_bytes)
        self._on_device = np.zeros((self._cache.num_blocks, spec.block_size), np.int64)
        self._on_host = np.zeros((self._host.num_blocks, spec.block_size), np.int64)
        self._in_flight: list[list[tuple[Ids, kv.Transfer]]] = [[] for _ in range(THREADS)]

    def step(self, worker: Worker) -> None:
        count = worker.between(1, self._scale)
        blocks = worker.own_blocks(self._cache.num_blocks, count)
        worker.pick(self._store, self._store, self._offload, self._retrieve, self._swap)(
            worker, blocks
        )
        in_flight = self._in_flight[worker.index]
        if len(in_flight) > MAX_IN_FLIGHT:
            _, oldest = in_flight.pop(0)
            with suppress(TimeoutError):  # Giving up on a wait leaves the transfer running.
                oldest.wait(timeout=0)
            oldest.wait()
            if oldest.record.status != "ok":
                raise RuntimeError(f"after its wait, {oldest} is not ok")

    def close(self) -> Counter[str]:
        self._cache.check()
        self._host.close()
        return Counter()

    def _store(self, worker: Worker, blocks: Ids) -> None:
        for touched, transfer in self._in_flight[worker.index]:
            if np.isin(blocks, touched).any():
                worker.stream.wait(transfer)
        self._read(worker, "blocks before a store", blocks)
        block_size = self._cache.spec.block_size
        ids = self._on_device[blocks] = new_ids(worker.rng, len(blocks), block_size)
        worker.store(self._cache, slots_of(blocks, block_size), ids.ravel())

    def _offload(self, worker: Worker, blocks: Ids) -> None:
        self._in_flight[worker.index].append((blocks, self._start_offload(worker, blocks)))

    def _swap(self, worker: Worker, blocks: Ids) -> None:
        """Nothing waits for the offload. Only the order of transfers protects its blocks."""
        self._start_offload(worker, blocks)
        worker.counts["dropped transfers"] += 1
        self._retrieve(worker, blocks)

    def _start_offload(self, worker: Worker, blocks: Ids) -> kv.Transfer:
        host_blocks = worker.own_blocks(self._host.num_blocks, len(blocks))
        self._on_host[host_blocks] = self._on_device[blocks]
        worker.counts["offloads"] += 1
        return self._mover.offload(
            blocks, host_blocks, stream=worker.stream, priority=_urgency(worker)
        )

    def _retrieve(self, worker: Worker, blocks: Ids) -> None:
        host_blocks = worker.own_blocks(self._host.num_blocks, len(blocks))
        self._on_device[blocks] = self._on_host[host_blocks]
        layerwise = worker.chance(0.5)
        transfer = self._mover.retrieve(
            host_blocks,
            blocks,
            stream=worker.stream,
            priority=_urgency(worker),
            layerwise=layerwise,
        )
        self._in_flight[worker.index].append((blocks, transfer))
        worker.counts["layerwise retrieves" if layerwise else "retrieves"] += 1
        if worker.chance(0.7):
            self._read(worker, "retrieved blocks", blocks, transfer.layer)

    def _read(
        self,
        worker: Worker,
        what: str,
        blocks: Ids,
        arrival: Callable[[int], kv.Event] | None = None,
    ) -> None:
        slots = slots_of(blocks, self._cache.spec.block_size)
        worker.read(what, self._cache, slots, self._on_device[blocks].ravel(), arrival)


def _urgency(worker: Worker) -> Literal["low", "high"]:
    return "high" if worker.chance(0.5) else "low"
