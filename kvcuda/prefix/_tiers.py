"""What a PrefixCache, its batches, its sequences and the stores' threads share."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, ref

from ..blocks._manager import BlockRefs
from ..blocks._ref_scope import end_postponed
from ..core._device import backend_of, timeline_of
from ..core._lock import Lock
from ..core._stream import Event, Stream
from ..core._threads import Workers, run_whole
from ..metrics._recorder import Recorder, count_prompt_tokens
from ..offload._link import link_of
from ..paged._copies import copy_or_zero
from ..stores._disk import Disk
from ..stores._disk_reader import DiskReader
from ..stores._host import HostBlocks
from ..stores._reader import StoreReader
from ..stores._shared import SharedTier
from ..stores._shared_reader import SharedReader
from ..stores._writer import Fetch, StoreWriter
from ._capacity import DeviceCapacity
from ._events import CacheEvents
from ._groups import LayerGroup
from ._token_chain import TokenChain
from ._write_through import WriteThrough

if TYPE_CHECKING:
    from ..blocks._manager import Ending
    from ._sequence import Sequence
    from ._session_blocks import SessionBlocks

MAX_CALL_THREADS = 256


class CacheTiers:
    """`lock` guards every block manager. It is never held across a wait for a store or an event."""

    def __init__(
        self,
        groups: tuple[LayerGroup, ...],
        capacity: DeviceCapacity,
        block_size: int,
        shard: object,
        disk: Disk | None,
        shared: SharedTier | None,
        events: CacheEvents | None,
        max_wait: float,
        recorder: Recorder | None,
    ) -> None:
        self.lock = Lock("PrefixCache")
        self.groups, self.capacity, self.block_size = groups, capacity, block_size
        self.shard = shard  # As the user gave it. An endpoint compares it with its own.
        self.disk, self.shared, self.events = disk, shared, events
        self.device, self.max_wait, self._recorder = groups[0].cache.device, max_wait, recorder
        self.timeline, self._backend = timeline_of(self.device), backend_of(self.device)
        self.idle_stream = link_of(self.device).clock
        hosts = [group.host for group in groups]
        for group in groups:
            if not group.is_chain:  # Such blocks have no parents by which `forget` could find them.
                group.manager.keep_origins()
                group.host.manager.keep_origins()
        self.has_slower_tiers = bool(disk or shared or hosts[0].manager.size)
        self.readers: list[StoreReader[Any]] = []  # One for each store, the fastest first.
        if disk:
            self.readers.append(DiskReader(disk, hosts, self.lock))
            disk.listener = events.add_store(disk.contains) if events else None
        if shared:
            self.readers.append(SharedReader(shared, hosts, self.lock))
            shared.listener = events.add_store(None) if events else None
        fetch = _fetcher(groups, self.idle_stream)
        self.writers = [
            StoreWriter(reader.store, hosts, self.lock, fetch) for reader in self.readers
        ]
        # A call's queries and reads of the stores run here, so that Ctrl-C only ends its wait.
        self.call_threads = Workers(MAX_CALL_THREADS, "kvcuda-call")
        self.tokens = dict.fromkeys(("device", "host", "disk", "shared", "missed"), 0)
        self.generation = 0  # Counts resets.
        self.closed = self._is_forked = False
        self.forget_lock = threading.Lock()  # Taken before `lock`.
        self._sequences: set[ref[Sequence]] = set()
        self.sessions: set[SessionBlocks] = set()  # Of the transfer sessions that have not ended.
        self.closing: deque[Sequence] = deque()  # Closed, but `_end` has not had the lock yet.
        # Where the next turns of closed sequences would resume, until `keep_resume_points` has run.
        self.resume_points: deque[tuple[TokenChain, int, Ending]] = deque()
        self.first_open: Event | None = None  # Recorded by the first `PrefixCache.open`.
        # Sequences outside a Batch that published blocks which were cached already. They never
        # switch to the cached copies, so their own blocks get the keys if those are evicted.
        self.twins: WeakKeyDictionary[Sequence, None] = WeakKeyDictionary()

    def require_open(self) -> None:
        if self.closed:
            self.check_process()
            raise ValueError("the PrefixCache is closed")
        self.lock.check()

    def check_process(self) -> None:
        self._backend.check_process()
        if self._is_forked:
            raise RuntimeError(
                "this process is a fork, which lacks the threads of the PrefixCache; make the "
                "cache after the fork, or start workers with multiprocessing's spawn"
            )

    def run_whole(self, call: Callable[..., None], *args: object) -> None:
        """Make a slow call on another thread, so that an interrupt only ends the wait for it."""
        self.check_process()
        self.lock.refuse_holder()
        run_whole(call, *args)

    def note_fork(self) -> None:
        """After `os.fork`, in the child: close the cache if it needs the parent's threads."""
        if (self.readers or self.events) and not self.closed:
            self.closed = self._is_forked = True
            self.lock, self.forget_lock = Lock("PrefixCache"), threading.Lock()

    def add_sequence(self, seq: Sequence) -> None:
        """Needs the lock."""
        self._sequences.add(ref(seq, self._sequences.discard))

    def sequences(self) -> list[Sequence]:
        """Every sequence that has not been garbage collected, even if closed. Needs the lock."""
        return [seq for weak in list(self._sequences) if (seq := weak())]

    def collect_released(self) -> None:
        self.timeline.sweep()
        self.end_closed()
        end_postponed()
        for group in self.groups:
            group.manager.collect_released()
            group.host.manager.collect_released()

    def end_closed(self) -> None:
        while self.closing:
            self.closing[0]._end()  # If that is interrupted, the next call repeats it.
            self.closing.popleft()

    def prepare_for_batch(self, stream: Stream) -> None:
        """Switch the GPU's managers to fences, and zero the windows' padding. Needs the lock."""
        for group in self.groups:
            group.manager.use_fences()
            if not (group.is_chain or group.is_state):
                copy_or_zero(group.planes, [-1], [group.pad], stream)

    def count_tokens(
        self, chain: TokenChain, depth: int, num_loaded: int, num_read: Mapping[str, int]
    ) -> None:
        """Add a prompt whose hit has `depth` blocks to the statistics. Needs the lock.

        `num_loaded` of those blocks were loaded. `num_read` says how many came from each store.
        """
        from_host = num_loaded - sum(num_read.values())
        blocks = {"device": depth - num_loaded, "host": from_host, "disk": 0, **num_read}
        tokens = {tier: count * self.block_size for tier, count in blocks.items()}
        tokens["missed"] = chain.num_tokens - depth * self.block_size
        for tier, count in tokens.items():
            self.tokens[tier] += count
        if self._recorder:
            count_prompt_tokens(self._recorder, tokens)

    def add_resume_point(self, chain: TokenChain, depth: int, ending: Ending) -> None:
        """Note that a closed sequence's next turn would resume at `depth`. Needs the lock."""
        if not all(group.is_chain for group in self.groups):
            self.resume_points.append((chain, depth, ending))

    def keep_resume_points(self) -> None:
        """Keep the windows at the noted depths, also in the slower tiers. Needs the lock.

        A depth at which a state is missing is skipped, since no hit could end there.
        """
        self.end_closed()
        self.lock.begin_change()
        points = [self.resume_points.popleft() for _ in range(len(self.resume_points))]
        for group in self.groups:
            if group.is_state:
                points = [
                    (chain, depth, ending)
                    for chain, depth, ending in points
                    if chain.keys[depth - 1] in group.manager
                ]
        for group in self.groups:
            if points and not (group.is_chain or group.is_state):
                copies = WriteThrough(group, self.writers)
                for chain, depth, _ in points:
                    copies.add_checkpoint(chain, depth, False)
                copies.submit(self.idle_stream, [])
                for chain, depth, ending in points:
                    group.host.manager.end_use(chain.keys, group.first_needed(depth), depth, ending)
        self.lock.end_change()


def _fetcher(groups: tuple[LayerGroup, ...], idle: Stream) -> Fetch:
    def fetch(
        index: int, keys: list[bytes], start: int, end: int, scratch: HostBlocks
    ) -> tuple[BlockRefs, list[Event]]:
        """Copy the GPU's blocks for `keys[start:end]` to scratch, for a store's writer.

        The writer's timing differs between ranks, so this must not change the order of eviction.
        """
        manager = groups[index].manager
        manager.collect_released()
        source = manager.new_refs()
        copies = scratch.take(source.match(keys, start, end, early=True) - start)
        event = None
        try:
            if copies:
                target = scratch.manager.new_refs(copies.ids())
                event = scratch.save(source.ids(0, len(copies)), target, idle, source.wait_list)
        except BaseException:
            event = idle.record()
            raise
        finally:
            source.release(event)
            manager.collect_released(False)
        return copies, [event] if event else []

    return fetch
