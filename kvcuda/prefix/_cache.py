"""`PrefixCache`: a cache's blocks by key, on the GPU, the host, the disk and a shared store."""

from __future__ import annotations

import logging
import os
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import product
from numbers import Real
from typing import TYPE_CHECKING, Literal, Self
from weakref import WeakValueDictionary

from ..core._integers import read_int
from ..core._threads import run_whole
from ..metrics._recorder import Recorder, add_metric_source, choose_recorder
from ..offload import least_host_bytes
from ..stores._disk import Disk
from ..stores._shared import SharedStore, SharedTier
from . import _setup
from ._events import CacheEvents, EventOptions
from ._forget import forget
from ._groups import new_group
from ._keys import ExtrasAt, format_digest, model_digest
from ._matcher import PrefixMatcher
from ._open import open_sequence
from ._sequence import Sequence
from ._stats import PrefixStats, read_stats, sample_stats
from ._tiers import CacheTiers
from ._token_chain import NewTokens, TokenChain

if TYPE_CHECKING:
    from ..core._integers import Integers
    from ..core._stream import StreamLike

log = logging.getLogger("kvcuda.prefix")

_owners: WeakValueDictionary[int, CacheTiers] = WeakValueDictionary()  # By the ids of their caches.


def _note_fork() -> None:
    for tiers in _owners.values():
        tiers.note_fork()


os.register_at_fork(after_in_child=_note_fork)


def read_seconds(value: float, name: str) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not float(value) >= 0:
        raise ValueError(f"{name} is {value}, but must be 0 or more seconds")
    return float(value)


class PrefixCache:
    """Hands out all the blocks of `cache`, and finds the KV that was published before.

    `cache` is a PagedCache, a CachePool, or a list with a cache for each group of layers. `model`
    names the weights, and `shard` this process's part of them. Published blocks are also kept in
    `host_bytes` of pinned memory, by default none or with a slower tier 256 MiB, in `disk_bytes` of
    the folder `disk`, and in the store `shared`, whose reads are misses after `shared_timeout`
    seconds. With `packed`, all three hold more bfloat16 blocks, bit for bit. `events` is where
    routers hear of them. A server uses it through a Batch. Without one, `open` and `extend` wait up
    to `max_wait` seconds for blocks that only queued work still uses. Any thread may use it.
    """

    def __init__(
        self,
        cache: _setup.Caches,
        *,
        model: str,
        shard: object = None,
        host_bytes: int | None = None,
        disk: str | os.PathLike[str] | None = None,
        disk_bytes: int = 16 << 30,
        shared: SharedStore | None = None,
        shared_timeout: float = 5.0,
        packed: bool = False,
        events: str | EventOptions | None = None,
        policy: Literal["reuse", "lru"] = "reuse",
        max_wait: float = 0.25,
        recorder: Recorder | None = None,
        rank: int | None = None,
    ) -> None:
        caches, pool = _setup.read_caches(cache)
        if any((owner := _owners.get(id(each))) and not owner.closed for each in caches):
            raise ValueError("another PrefixCache hands out this cache's blocks; close it first")
        if any((owner := _owners.get(id(each))) and owner.sessions for each in caches):
            raise ValueError(
                "a transfer session still uses this cache's blocks; wait for it or cancel it"
            )
        block_size, max_wait = _setup.block_size_of(caches), read_seconds(max_wait, "max_wait")
        self._cache, self._format = pool or cache, format_digest(caches, shard)
        self._model, self._digest = model, model_digest(self._format, model)
        packs = _setup.choose_packing(caches, bool(packed))
        shared_timeout = read_seconds(shared_timeout, "shared_timeout")
        shared_tier = None if shared is None else SharedTier(shared, shared_timeout)
        has_store = disk is not None or shared is not None
        host_bytes = _setup.read_host_bytes(caches, packs, host_bytes, has_store)
        recorder = choose_recorder(recorder, rank)
        managers, capacity = _setup.device_managers(caches, pool, policy)
        hosts = _setup.host_tiers(caches, packs, host_bytes, policy, recorder)
        groups = tuple(map(new_group, range(len(caches)), caches, managers, hosts))
        least = sum(least_host_bytes([host.cache.spec], [host.packed]) for host in hosts)

        def start() -> None:
            with ExitStack() as on_error:  # So that a second try finds the events' address free.
                announcer = None
                if events is not None:
                    announcer = CacheEvents(events, groups, block_size, self._digest)
                    on_error.callback(announcer.close)
                on_disk = None if disk is None else Disk(disk, disk_bytes, least)
                self._tiers = CacheTiers(
                    groups,
                    capacity,
                    block_size,
                    shard,
                    on_disk,
                    shared_tier,
                    announcer,
                    max_wait,
                    recorder,
                )
                on_error.pop_all()
            self._metrics = recorder and add_metric_source(
                recorder, partial(sample_stats, self._tiers)
            )

        run_whole(start)
        log.info("opened %r: packed=%s, %d host bytes, disk %s", self, packed, host_bytes, disk)
        _owners.update(dict.fromkeys(map(id, caches), self._tiers))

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
        to read hits from the disk or the shared store. With too few free blocks, it raises
        CacheFullError and changes nothing.
        """
        tiers, generation = self._tiers, self._tiers.generation
        if len(tiers.groups) > 1 or not tiers.groups[0].is_chain:
            raise ValueError(
                "several groups, a window or a state need a Batch: use kv.Batch(prefix, ...).open"
            )
        chain = self._read_prompt(tokens, salt, extras, extras_at)
        return open_sequence(tiers, chain, generation, stream)

    def lookup(
        self,
        tokens: Integers,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
    ) -> int:
        """The `num_cached` that `open` would give now, if the stored blocks prove intact.

        It changes nothing, not even the order of eviction.
        """
        chain = self._read_prompt(tokens, salt, extras, extras_at)
        return self._find(chain, with_stores=True) * chain.block_size

    def prefetch(
        self,
        tokens: Integers,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
    ) -> Future[int]:
        """Read a prompt's stored blocks to the host in the background, as far as they fit.

        The future gives the tokens that `open` then finds without the disk or the shared store.
        """
        chain, readers = self._read_prompt(tokens, salt, extras, extras_at), self._tiers.readers

        def read_to_host() -> int:
            depth = self._find(chain, with_stores=True)
            for group, reader in product(self._tiers.groups, readers):
                if group.is_chain:
                    reader.lift(group.index, chain, depth)
                    continue
                for at in range(group.first_needed(depth), depth):
                    reader.lift(group.index, chain.only(at), 1)
            return self._find(chain, with_stores=False) * chain.block_size

        found = self._find(chain, with_stores=False)
        needs_stores = found < chain.deepest_hit and readers
        if needs_stores and (future := readers[0].start_prefetch(read_to_host)):
            return future
        future = Future()
        future.set_result(found * chain.block_size)
        return future

    def forget(
        self,
        tokens: Integers,
        start: int = 0,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
    ) -> None:
        """Drop a prompt's blocks from the token at `start` on, and all that follow from them.

        It is for KV that turned out bad, and blocks until the disk has dropped them too. This
        process ignores them in a shared store. Open sequences that go through them keep their
        blocks, but publish nothing and cannot be sent, and running sends of those blocks fail.
        """
        chain = self._read_prompt(tokens, salt, extras, extras_at)
        if (start := read_int(start, "start", 0, chain.num_tokens)) < chain.num_tokens:
            self._tiers.run_whole(forget, self._tiers, chain, start)

    def reset(self, model: str | None = None) -> None:
        """Forget every block, because the weights have changed. With a store, they need a new name.

        Open sequences keep their blocks, but publish nothing and cannot be sent. Their running
        sends fail.
        """
        model = self._model if model is None else model
        digest = model_digest(self._format, model)
        if self._tiers.readers and model == self._model:
            where = "the disk" if self._tiers.disk else "the shared store"
            raise ValueError(
                f"{where} keeps the blocks of {model!r} for other processes, so reset needs a "
                "new model name"
            )
        with self._tiers.lock:
            self._tiers.require_open()
            # Collect first, or the order of the free blocks would depend on when a call last did.
            self._tiers.collect_released()
            self._tiers.lock.begin_change()
            self._model, self._digest = model, digest
            self._tiers.generation += 1
            for session in self._tiers.sessions.copy():
                session.fail_if_stale()
            self._tiers.resume_points.clear()
            for group in self._tiers.groups:
                group.manager.clear()
                group.host.release_sequence_refs()
                group.host.manager.clear()
            if self._tiers.events:
                self._tiers.events.reset(digest)

    def flush(self) -> None:
        """Block until what has been published has reached every slower tier, or was dropped."""
        self._tiers.run_whole(self._flush)

    def _flush(self) -> None:
        tiers = self._tiers
        with tiers.lock:
            tiers.require_open()
            tiers.keep_resume_points()
        for group in tiers.groups:
            group.host.drain()
        for writer in tiers.writers:
            writer.flush()
        with tiers.lock:
            for group in () if tiers.closed else tiers.groups:
                group.host.settle()
        if tiers.events:
            tiers.events.flush()

    def close(self) -> None:
        """Finish the pending writes, and give the pinned memory back, which waits for the GPU."""
        self._tiers.run_whole(self._close)

    def _close(self) -> None:
        tiers = self._tiers
        with tiers.lock.even_if_broken:
            if tiers.writers and not (tiers.closed or tiers.lock.broken):
                tiers.keep_resume_points()
            tiers.closed = True
        for reader in tiers.readers:
            reader.close()
        tiers.call_threads.close(wait=False)  # Other threads' calls will find the cache closed.
        for writer in tiers.writers:
            writer.close()
        if tiers.events:
            tiers.events.close()
        for writer in tiers.writers:
            writer.store.close()
        for group in tiers.groups:
            group.host.close()
        if self._metrics:
            self._metrics.retire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"PrefixCache({self._cache}, model={self._model!r})"

    @property
    def num_free_blocks(self) -> int:
        """How many blocks of the first group a call could take now, evicting if it had to."""
        with self._tiers.lock:
            self._tiers.collect_released()
            return self._tiers.groups[0].manager.num_available()

    @property
    def stats(self) -> PrefixStats:
        """What an operator watches. It waits for no store, and for no work on the GPU."""
        return read_stats(self._tiers)

    def _read_prompt(
        self, tokens: Integers, salt: object, extras: object, extras_at: ExtrasAt
    ) -> TokenChain:
        self._tiers.require_open()
        self._tiers.check_process()
        chain = TokenChain(self._digest, self._tiers.block_size, salt, extras)
        chain.add(NewTokens(tokens, extras_at))
        return chain

    def _find(self, chain: TokenChain, with_stores: bool) -> int:
        """The depth of the longest hit."""
        tiers = self._tiers
        matcher = PrefixMatcher(tiers.groups, chain.keys, chain.deepest_hit)
        with tiers.lock:
            tiers.collect_released()
            depth, known = matcher.longest(True), matcher.chain_depth(True)
        for reader in tiers.readers if with_stores else ():
            if depth < matcher.limit:
                found = tiers.call_threads.call(matcher.search, reader, known)
                with tiers.lock:
                    matcher.add(found)
                    depth, known = matcher.longest(True), matcher.chain_depth(True)
        return depth
