"""Writing published blocks to a store, on a thread that is never in a step's way.

Decoding publishes one block at a time in many sequences, and a call of a store costs more than a
block. So the writer lets a backlog gather for a moment, and writes it all together.

Until it is written, a new block is held in the host tier, or copied to scratch if that tier has no
room. Any other block that the store lacks is taken from the host or the GPU, if still there. A
block that is nowhere is dropped, and the next publish or hit of that prompt tries again.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile

from ..blocks._key_chain import KeyChain
from ..blocks._manager import BlockRefs
from ..core._lock import Lock
from ..core._stream import Event, Stream
from ..core._threads import Promise, Task, Workers
from ..core._warn import WarnOnce
from ..offload._transfer import POLL_SECONDS
from ._group_keys import stored_keys
from ._host import HostBlocks, NoRoom
from ._store import ChainSpan, Store, StoreDown, StoreWrite

GATHER_SECONDS = 0.05
MAX_BACKLOG = 1 << 22  # The most keys that a backlog's chains may keep in memory.
CHAIN_KEYS = 16  # Each chain counts as this many extra keys, which bounds the number of chains.
# A dropped block leaves `num_dropped` if it is written later. Only this many are tracked for that.
MAX_TRACKED_DROPS = 1 << 20

# Copies the device's blocks for `keys[start:end]`, up to the first miss, into a group's scratch.
Fetch = Callable[[int, list[bytes], int, int, HostBlocks], tuple[BlockRefs, list[Event]]]


@dataclass(slots=True)
class BlockRun:
    """Store a chain's first `end` blocks, of which those from `first` on are newly published."""

    group: int
    chain: KeyChain
    first: int
    end: int
    is_hit: bool = False  # The store must mark the chain as used, so as not to evict it first.
    depth: int = 0  # How many of the chain's leading blocks the store has.

    @property
    def keys(self) -> list[bytes]:
        return self.chain.keys


class Backlog:
    """What was published since the writer last looked."""

    def __init__(self) -> None:
        self.runs: dict[tuple[int, int], BlockRun] = {}  # By group, and the id of the chain.
        self.num_keys = self.num_bytes = 0
        self.on_host: list[BlockRefs] = []
        self.in_scratch: list[tuple[int, BlockRefs]] = []  # With their groups.
        # By group and key: a block of scratch, and the event of the copy that fills it.
        self.copies: dict[tuple[int, bytes], tuple[int, Event]] = {}
        self.began, self.is_due = 0.0, Promise[None]()


class StoreWriter:
    """The writes to one store. `hosts` is the host tier, by group.

    Every method but `flush` and `close` needs `lock`.
    """

    def __init__(self, store: Store, hosts: Sequence[HostBlocks], lock: Lock, fetch: Fetch) -> None:
        self.store, self._hosts, self._lock, self._fetch = store, hosts, lock, fetch
        self._scratch = [host.new_scratch(host.packed) for host in hosts]
        self._num_copies = [0] * len(hosts)  # By group: the scratch blocks that backlogs hold.
        self._waiting, self._writing = Backlog(), Backlog()
        self._dropped: set[tuple[int, bytes]] = set()
        self._num_untracked = 0  # Dropped blocks beyond MAX_TRACKED_DROPS.
        self._thread = Workers(1, "kvcuda-write")
        self._warn_once = WarnOnce()
        self.flush()  # Starts the thread, so that no step has to.

    @property
    def num_dropped(self) -> int:
        return len(self._dropped) + self._num_untracked

    def add(self, group: int, chains: list[tuple[KeyChain, int, int]]) -> None:
        """Queue each chain's blocks from `first` to `end`. `first == end` reports a hit."""
        backlog, host = self._waiting, self._hosts[group]
        runs, was_empty, num_new = backlog.runs, not backlog.runs, 0
        for chain, first, end in chains:
            num_new += end - first
            if run := runs.get((group, id(chain))):
                run.end = end
            elif backlog.num_keys < MAX_BACKLOG:
                runs[group, id(chain)] = BlockRun(group, chain, first, end, is_hit=first == end)
                backlog.num_keys += len(chain.keys) + CHAIN_KEYS
            else:
                self._count_dropped(BlockRun(group, chain, first, end))
        backlog.num_bytes += num_new * host.cache.spec.block_bytes
        if backlog.num_bytes >= host.batch * host.cache.spec.block_bytes:
            self._hurry()
        if was_empty and runs:
            backlog.began = time.monotonic()
            if not self._thread.offer(Task(self._write_backlog)):
                self._waiting = Backlog()
                self._finish(backlog)
                self._warn("the main thread has returned, or no thread can be started")

    def hold(self, refs: BlockRefs) -> None:
        """Keep blocks of the host tier until they are written. Call it before `add`."""
        self._waiting.on_host.append(refs)

    def copy(
        self, group: int, keys: list[bytes], blocks: list[int], stream: Stream, after: list[Event]
    ) -> Event | None:
        """Copy device blocks that the host tier did not take to scratch, as many as fit.

        Call it before `add`. The blocks must not be rewritten before the event, if there is one.
        """
        backlog, scratch = self._waiting, self._scratch[group]
        # One batch is kept for `_fetch`.
        room = scratch.manager.size - scratch.batch - self._num_copies[group]
        if backlog.on_host:  # The writer may be why the host tier had no room.
            self._hurry()
        if room < len(keys):  # The store is far behind, and must not stop the host tier too.
            for refs in (*backlog.on_host, *self._writing.on_host):
                refs.release()
            backlog.on_host, self._writing.on_host = [], []
        if not (refs := scratch.take(min(len(keys), room))):
            return None
        host_blocks = refs.ids()
        try:
            event = scratch.save(
                blocks[: len(host_blocks)], scratch.manager.new_refs(host_blocks), stream, after
            )
        except NoRoom:
            refs.release()
            return stream.record()
        backlog.in_scratch.append((group, refs))
        backlog.copies |= {
            (group, key): (host_block, event)
            for key, host_block in zip(keys, host_blocks, strict=False)
        }
        self._num_copies[group] += len(host_blocks)
        return event

    def cut(self, is_bad: Callable[[KeyChain], bool], at: int) -> None:
        """Cancel the writes from position `at` on, in each chain for which `is_bad` is true."""
        for backlog in self._waiting, self._writing:
            for run in backlog.runs.values():
                if is_bad(run.chain) and (end := max(at - run.chain.offset, 0)) < run.end:
                    for key in run.keys[end : run.end]:
                        backlog.copies.pop((run.group, key), None)
                    run.first, run.end = min(run.first, end), end

    def flush(self) -> None:
        with self._lock:
            if self._waiting.runs:
                self._hurry()
        if self._thread.offer(last := Task(lambda: None)):
            last.wait()
        elif self._thread.num_unfinished:  # It is closed or exiting, and finishing its last tasks.
            self._thread.close()

    def close(self) -> None:
        self._hurry()
        self._thread.close()
        for scratch in self._scratch:
            scratch.close()

    def _warn(self, cause: str) -> None:
        self._warn_once(f"kvcuda is dropping writes to the {self.store.tier} tier: {cause}")

    def _hurry(self) -> None:
        self._waiting.is_due.set_result(None)

    def _write_backlog(self) -> None:
        """Let the waiting backlog gather, and then write it."""
        backlog = self._waiting
        backlog.is_due.wait(backlog.began + GATHER_SECONDS - time.monotonic())
        with self._lock:
            self._waiting, self._writing = Backlog(), backlog
        try:
            for is_hit in False, True:
                if runs := [run for run in backlog.runs.values() if run.is_hit == is_hit]:
                    spans = [ChainSpan(stored_keys(r.keys, r.group), r.first, r.end) for r in runs]
                    for run, depth in zip(runs, self.store.resume_at(spans, is_hit), strict=True):
                        run.depth = depth
            unfinished = deque(run for run in backlog.runs.values() if run.depth < run.end)
            while unfinished:
                self._write_batch(unfinished, backlog)
        except StoreDown:
            pass
        except Exception as error:  # Nobody reads the task's result.
            self._warn(str(error))
        finally:
            with self._lock:
                self._writing = Backlog()
                self._finish(backlog)

    def _write_batch(self, unfinished: deque[BlockRun], backlog: Backlog) -> None:
        """Write one batch from the leading runs. A run is given up at its first failed block."""
        found: list[tuple[BlockRun, HostBlocks, BlockRefs]] = []
        events: list[Event] = []
        room = [host.batch for host in self._hosts]
        try:
            while unfinished and room[unfinished[0].group]:
                run = unfinished.popleft()
                with self._lock:
                    source, refs = self._find(run, room[run.group], backlog, events)
                if refs:
                    found.append((run, source, refs))
                    room[run.group] -= len(refs)
            for event in events:
                _sleep_until(event)
            writes = []
            for run, source, refs in found:
                with self._lock:
                    blocks = list(map(source.segments, refs.ids()))
                keys = stored_keys(run.keys, run.group)
                writes.append(StoreWrite(keys, run.depth, blocks, source.encoding))
            counts = self.store.write(writes) if writes else []
            for (run, _, refs), count in zip(reversed(found), reversed(counts), strict=True):
                run.depth += count
                if run.depth > run.end:  # `cut` came too late to stop these blocks.
                    self.store.distrust(list(stored_keys(run.keys, run.group)[run.end : run.depth]))
                    run.depth = run.end
                if count >= len(refs) and run.depth < run.end:
                    unfinished.appendleft(run)
        finally:
            for _, _, refs in found:
                refs.release()

    def _find(
        self, run: BlockRun, most: int, backlog: Backlog, events: list[Event]
    ) -> tuple[HostBlocks, BlockRefs]:
        """Up to `most` of a run's next blocks in pinned memory. Adds their copies to `events`."""
        host, scratch = self._hosts[run.group], self._scratch[run.group]
        end = min(run.depth + most, run.first if run.depth < run.first else run.end)
        names = ((run.group, run.keys[i]) for i in range(run.depth, end))
        if copies := [backlog.copies[name] for name in takewhile(backlog.copies.get, names)]:
            events += (event for _, event in copies)
            return scratch, scratch.manager.new_refs([host_block for host_block, _ in copies])
        refs = host.manager.new_refs()
        if refs.match(run.keys, run.depth, end, early=True) > run.depth:
            events += refs.wait_list
            return host, refs
        with suppress(NoRoom):
            refs, wait_list = self._fetch(run.group, run.keys, run.depth, end, scratch)
            events += wait_list
        return scratch, refs

    def _finish(self, backlog: Backlog) -> None:
        """Count what was not written, announce what was, and release the backlog's blocks."""
        for run in backlog.runs.values():
            if self._dropped:
                self._uncount_written(run)
            self._count_dropped(run)
            if self.store.listener and run.depth:
                self.store.listener.stored(run.group, run.chain, run.first, run.depth)
        for refs in backlog.on_host:
            refs.release()
        for group, refs in backlog.in_scratch:
            self._num_copies[group] -= len(refs)
            refs.release()

    def _count_dropped(self, run: BlockRun) -> None:
        for i in range(max(run.depth, run.first), run.end):
            if len(self._dropped) < MAX_TRACKED_DROPS:
                self._dropped.add((run.group, run.keys[i]))
            else:
                self._num_untracked += 1

    def _uncount_written(self, run: BlockRun) -> None:
        """Remove the run's written blocks from `_dropped`.

        Before the run's new blocks, the search stops at the first block that was not dropped, so
        that its cost does not grow with the chain.
        """
        for i in reversed(range(run.depth)):
            name = run.group, run.keys[i]
            if i < run.first and name not in self._dropped:
                break
            self._dropped.discard(name)


def _sleep_until(event: Event) -> None:
    """Polls, because the driver's wait would spin on a core for the model's whole step."""
    nap = POLL_SECONDS
    while not event.done():
        time.sleep(nap)
        nap = min(2 * nap, 0.005)
