"""Finding the longest known prefix of a prompt, and giving it blocks."""

from __future__ import annotations

import logging
import os
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self
from weakref import WeakValueDictionary

from ..core._integers import read_int
from ..metrics._recorder import Recorder, choose_recorder
from ..offload._packing import body_bytes, require_mapping, require_packable
from ..paged._cache import PagedCache
from ..slots._ledger import MAX_SLOTS, Claim
from ..slots._tenure import Tenure
from ..stores._disk import Disk
from ._keys import Addition, Chain, ExtrasAt, format_digest, model_digest
from ._reader import Reader
from ._sequence import Sequence
from ._tiers import Tiers
from ._writer import Writer

if TYPE_CHECKING:
    from ..core._integers import Integers
    from ..core._stream import StreamLike

HOST_BYTES_WITH_DISK = 256 << 20

log = logging.getLogger("kvcuda.prefix")

_owners: WeakValueDictionary[int, Tiers] = WeakValueDictionary()  # By the id of their cache.


@dataclass(frozen=True)
class PrefixStats:
    """The tokens of all opened prompts, by where their KV was."""

    device_tokens: int
    host_tokens: int
    disk_tokens: int
    missed_tokens: int
    dropped_writes: int  # Published blocks that did not reach the disk.


class PrefixCache:
    """Hands out all the blocks of `cache`, and finds the KV that was published before.

    `model` names the weights, and `shard` this process's part of them. Published blocks are also
    kept in `host_bytes` of pinned memory, by default none or with a disk 256 MiB, and in
    `disk_bytes` of the folder `disk`. With `packed`, both hold more bfloat16 blocks, bit for bit.
    When the blocks that a call needs only wait for queued work, it waits up to `max_wait` seconds
    for them. Any thread may use it.
    """

    def __init__(
        self,
        cache: PagedCache,
        *,
        model: str,
        shard: object = None,
        host_bytes: int | None = None,
        disk: str | os.PathLike[str] | None = None,
        disk_bytes: int = 16 << 30,
        packed: bool = False,
        policy: Literal["reuse", "lru"] = "reuse",
        max_wait: float = 0.25,
        recorder: Recorder | None = None,
        rank: int | None = None,
    ) -> None:
        if not isinstance(cache, PagedCache):
            raise TypeError(f"cache must be a PagedCache, not {type(cache)}")
        if (owner := _owners.get(id(cache))) and not owner.closed:
            raise ValueError("another PrefixCache hands out this cache's blocks; close it first")
        read_int(cache.num_blocks, "the cache's num_blocks", 1, MAX_SLOTS)
        if not isinstance(max_wait, int | float):
            raise TypeError(f"max_wait must be a number of seconds, not {max_wait!r}")
        if not max_wait >= 0:
            raise ValueError(f"max_wait is {max_wait}, but must be 0 or more seconds")
        self._format = format_digest(cache, shard)
        self._model, self._digest = model, model_digest(self._format, model)
        self._block_size, block_bytes = cache.spec.block_size, cache.spec.block_bytes
        if packed:
            require_packable(cache.spec)
            require_mapping(cache.device)
            block_bytes = body_bytes(cache.spec)
        if host_bytes is None:
            host_bytes = 0 if disk is None else max(HOST_BYTES_WITH_DISK, block_bytes)
        if 0 < read_int(host_bytes, "host_bytes", 0, 2**63 - 1) < block_bytes:
            raise ValueError(f"host_bytes is {host_bytes}, but one block takes {block_bytes}")
        host_blocks = min(host_bytes // block_bytes, MAX_SLOTS)
        recorder = choose_recorder(recorder, rank)
        self._tiers = Tiers(cache, host_blocks, policy, max_wait, recorder, bool(packed))
        self._tokens = dict.fromkeys(("device", "host", "disk", "missed"), 0)
        self._disk = None if disk is None else Disk(disk, disk_bytes, block_bytes)
        self._reader = Reader(self._tiers, self._disk) if self._disk else None
        self._writer = Writer(self._tiers, self._disk) if self._disk else None
        _owners[id(cache)] = self._tiers
        log.info("opened %r: packed=%s, %d host blocks, disk %s", self, packed, host_blocks, disk)

    def open(
        self,
        tokens: Integers,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
        stream: StreamLike = None,
    ) -> Sequence:
        """Blocks for a prompt, with its longest known prefix in place for work queued on `stream`.

        Only prompts with the same `salt` and `extras` share blocks. `extras_at` maps a token's
        index to whatever else decides the KV from there on, such as an image's digest. It blocks
        to read hits from the disk. With too few free blocks, it raises CacheFullError and changes
        nothing.
        """
        tiers, generation = self._tiers, self._tiers.generation
        chain, limit = self._read_prompt(tokens, salt, extras, extras_at)
        tenure = Tenure(tiers.cache.device._timeline, stream, "open()")
        keys, total = chain.keys, -(-chain.num_tokens // self._block_size)

        def match() -> tuple[int, Claim]:
            claim = tiers.device.claim()
            return total - claim.match(keys, 0, limit), claim

        def fill(claim: Claim) -> tuple[Sequence, int]:
            tiers.first_open = tiers.first_open or tenure.stream.record()
            on_device = len(claim)
            claim.count_hits()
            claim.take(total - on_device)
            for event in claim.arrivals:
                tenure.stream.wait(event)
            seq = Sequence(tiers, self._writer, tenure, claim, chain, generation)
            seq._num_found = self._retrieve(keys, seq._blocks, on_device, limit, tenure)
            return seq, on_device

        with ExitStack() as on_error:
            on_error.callback(tenure.end)
            seq, on_device = tiers.with_room(match, fill)
            in_memory = seq._num_found
            if self._reader and in_memory < limit:
                seq._num_found = self._reader.fetch(
                    keys, seq._blocks, in_memory, limit, tenure.stream
                )
            self._note_hits(seq, on_device, in_memory)
            on_error.pop_all()
        return seq

    def lookup(
        self,
        tokens: Integers,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
    ) -> int:
        """The `num_cached` that `open` would give now, if the disk's blocks prove intact.

        It changes nothing, not even the order of eviction.
        """
        chain, limit = self._read_prompt(tokens, salt, extras, extras_at)
        depth = self._depth_in_memory(chain.keys, limit)
        if self._disk and depth < limit:
            depth = max(depth, self._disk.depth(chain.keys, limit))
        return depth * self._block_size

    def prefetch(
        self,
        tokens: Integers,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
    ) -> Future[int]:
        """Read a prompt's blocks from the disk to the host in the background, as far as they fit.

        The future gives the tokens that `open` then finds without the disk.
        """
        chain, limit = self._read_prompt(tokens, salt, extras, extras_at)

        def count() -> int:
            return self._depth_in_memory(chain.keys, limit) * self._block_size

        found = count()
        is_short = found < limit * self._block_size
        if (
            is_short
            and self._reader
            and (future := self._reader.prefetch(chain.keys, limit, count))
        ):
            return future
        future = Future()
        future.set_result(found)
        return future

    def reset(self, model: str | None = None) -> None:
        """Forget every block, because the weights have changed. With a disk, they need a new name.

        Sequences that are open keep their blocks, but publish nothing.
        """
        model = self._model if model is None else model
        digest = model_digest(self._format, model)
        if self._disk and model == self._model:
            raise ValueError(
                f"the disk keeps the blocks of {model!r} for other processes, so reset needs a "
                "new model name"
            )
        with self._tiers.lock:
            self._tiers.require_open()
            self._model, self._digest = model, digest
            self._tiers.generation += 1
            self._tiers.device.clear()
            self._tiers.host.ledger.clear()

    def flush(self) -> None:
        """Block until what has been published has reached the host and the disk, or was dropped."""
        self._tiers.require_open()
        self._tiers.cache.device._backend.check_process()
        self._tiers.host.drain()
        if self._writer:
            self._writer.flush()
        with self._tiers.lock:
            if not self._tiers.closed:
                self._tiers.host.settle()

    def close(self) -> None:
        """Finish the pending writes, and give the pinned memory back, which waits for the GPU."""
        self._tiers.cache.device._backend.check_process()
        with self._tiers.lock:
            self._tiers.closed = True
        for part in self._reader, self._writer, self._disk, self._tiers.host:
            if part:
                part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"PrefixCache({self._tiers.cache}, model={self._model!r})"

    @property
    def num_free_blocks(self) -> int:
        """How many blocks a call could take now, evicting if it had to."""
        with self._tiers.lock:
            self._tiers.reap()
            return self._tiers.device.available

    @property
    def stats(self) -> PrefixStats:
        with self._tiers.lock:
            by_tier = {f"{tier}_tokens": count for tier, count in self._tokens.items()}
            dropped = self._writer.num_dropped if self._writer else 0
        return PrefixStats(**by_tier, dropped_writes=dropped)

    def _read_prompt(
        self, tokens: Integers, salt: object, extras: object, extras_at: ExtrasAt
    ) -> tuple[Chain, int]:
        """Its keys, and how many may be hits."""
        self._tiers.require_open()
        self._tiers.cache.device._backend.check_process()
        chain = Chain(self._digest, self._block_size, salt, extras)
        chain.add(Addition(tokens, extras_at))
        return chain, max(chain.num_tokens - 1, 0) // self._block_size

    def _depth_in_memory(self, keys: list[bytes], limit: int) -> int:
        tiers = self._tiers
        with tiers.lock:
            tiers.reap()
            ledgers = tiers.device, tiers.host.ledger
            return max(ledger.claim().match(keys, 0, limit) for ledger in ledgers)

    def _retrieve(
        self, keys: list[bytes], blocks: list[int], depth: int, limit: int, tenure: Tenure
    ) -> int:
        """Fill blocks from the host, `depth` on, and return how far that got. Needs the lock."""
        tiers = self._tiers
        parked = tiers.host.ledger.claim()
        end = parked.match(keys, 0, limit)
        parked.count_hits()  # Even where the device has them, or the host would evict the hottest.
        parked.release()
        if end <= depth:
            return depth
        found = tiers.retrieve(tiers.host, parked.slots(depth), blocks, keys, depth, tenure.stream)
        return end if found else depth

    def _note_hits(self, seq: Sequence, on_device: int, in_memory: int) -> None:
        tiers, keys, found = self._tiers, seq._chain.keys, seq._num_found
        blocks = {"device": on_device, "host": in_memory - on_device, "disk": found - in_memory}
        tokens = {tier: count * self._block_size for tier, count in blocks.items()}
        tokens["missed"] = seq.num_tokens - seq.num_cached
        with tiers.lock:
            tiers.require_open()
            if blocks["disk"]:  # The Mover orders this after the retrieves that fill them.
                tiers.write_through(keys, seq._blocks, found, tiers.idle_stream)
            if self._writer and found:
                self._writer.note_hit(keys, found)
            for tier, count in tokens.items():
                self._tokens[tier] += count
        if tiers.recorder:
            tiers.recorder._count_tokens(tokens)
