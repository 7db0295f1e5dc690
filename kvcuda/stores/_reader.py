"""Reading from a store: into scratch for a hit, and into the host tier for a prefetch."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from itertools import groupby, islice, takewhile
from typing import Generic, TypeVar

from ..blocks._key_chain import KeyChain
from ..blocks._manager import BlockRefs
from ..core._lock import Lock
from ..core._threads import Task, Workers
from ..offload._transfer import POLL_SECONDS
from ._host import HostBlocks
from ._store import Store

READ_THREADS = 16  # Each reads and verifies one block at a time.
LOAD_THREADS = 4  # Each loads one hit of a Batch at a time.
MAX_PREFETCHES = 64

T = TypeVar("T")
E = TypeVar("E")  # An entry: what a store needs to know to read one block.
# One task for each block. Its result is the HostBlocks that has the block, or None for a miss.
Reads = list[Task[HostBlocks | None]]


class StoreReader(ABC, Generic[E]):
    """The threads and the pipeline of one store. A subclass finds its blocks and reads them.

    `hosts` is the host tier, by group. `lock` guards the host tier and the scratch.
    `read` and `lift` must not be interrupted, so they are for worker threads.
    """

    def __init__(self, store: Store, hosts: Sequence[HostBlocks], lock: Lock) -> None:
        self.store, self._hosts, self._lock = store, hosts, lock
        self._closed = False
        self.ignored: set[bytes] = set()  # These keys and their descendants must not be read.
        self._num_forgets = 0
        # Each kind of work has its own threads, so that quick work never queues behind slow work.
        self._threads = Workers(READ_THREADS, "kvcuda-read")
        self._searcher = Workers(1, "kvcuda-search")
        self.loaders = Workers(LOAD_THREADS, "kvcuda-hit")  # For calls of `read`.
        self._prefetcher = Workers(1, "kvcuda-prefetch")

    def ignore(self, key: bytes) -> None:
        """Distrust the store's copies of a block and of its descendants. Needs the lock."""
        self.ignored.add(key)
        self._num_forgets += 1

    def count_trusted(self, keys: list[bytes]) -> int:
        """How many of a whole chain's leading blocks may be read."""
        if self.ignored and not self.ignored.isdisjoint(keys):
            return next((at for at, key in enumerate(keys) if key in self.ignored), len(keys))
        return len(keys)

    def start_search(self, search: Callable[[], T]) -> Task[T]:
        """Run queries of the store in the background."""
        return self._searcher.start(Task(search))

    def start_prefetch(self, prefetch: Callable[[], T]) -> Future[T] | None:
        """Run calls of `lift` in the background. None if too many wait, or no thread takes it."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(prefetch())
                except BaseException as error:
                    future.set_exception(error)

        has_room = self._prefetcher.num_unfinished < MAX_PREFETCHES
        return future if has_room and self._prefetcher.offer(Task(run)) else None

    def read(
        self, group: int, keys: list[bytes], deliver: Callable[[HostBlocks, BlockRefs], bool]
    ) -> None:
        """Read blocks in order, up to the first that is absent or damaged.

        Under the lock, `deliver` gets each batch in scratch while the next ones are being read. It
        takes over the references, and returns whether to go on.
        """
        with closing(self._batches(group, keys)) as batches:
            for scratch, refs in batches:
                with self._lock:
                    if not deliver(scratch, refs):
                        break

    def lift(self, group: int, chain: KeyChain, end: int) -> None:
        """Read a chain's first `end` blocks into the host tier, as far as they fit: a prefetch.

        It reads a few batches at a time, so that a hit never has many reads ahead of its own.
        """
        host, keys = self._hosts[group], chain.keys
        with self._lock:
            manager, num_forgets = host.manager, self._num_forgets
            end = min(end, self.count_trusted((chain.whole or chain).keys) - chain.offset)
        while True:
            with self._lock:
                depth = manager.depth(keys, end)
            wanted = keys[depth : min(end, depth + 3 * host.batch)]
            stop = depth + self._count_liftable(group, wanted)
            with self._lock:
                if self._closed or stop <= depth:
                    return
                manager.collect_released()
                host.settle()
                ancestors = manager.new_refs()
                depth = ancestors.match(keys, 0, stop, early=True)
                refs = host.take(stop - depth)
            # Not `wanted`: the host may have gained or lost some of the chain during the query.
            count = self._lift(group, keys[depth:stop], refs)
            with self._lock:
                is_trusted = num_forgets == self._num_forgets
                host.adopt(refs, count if is_trusted else 0, chain, depth)
                ancestors.release()
                host.settle()
                if not is_trusted or manager.depth(keys, stop) < stop:
                    return

    def close(self) -> None:
        self._closed = True
        for threads in self._prefetcher, self._searcher, self.loaders, self._threads:
            threads.close()

    @abstractmethod
    def _find(self, group: int, keys: list[bytes]) -> Iterator[tuple[HostBlocks, E]]:
        """The entries of the leading keys that are stored, each with the scratch to read it to."""

    @abstractmethod
    def _read(
        self, group: int, entries: list[E], scratch: HostBlocks, refs: BlockRefs, reads: Reads
    ) -> None:
        """Start filling the blocks of `refs`, with a `_start_read` for each that may arrive."""

    @abstractmethod
    def _count_liftable(self, group: int, keys: list[bytes]) -> int:
        """How many leading keys `_lift` can be expected to read."""

    @abstractmethod
    def _lift(self, group: int, keys: list[bytes], refs: BlockRefs) -> int:
        """Fill blocks of the host tier. Returns how many leading blocks arrived intact."""

    def _may_get_scratch(self) -> bool:
        """Whether to wait when all scratch is in use, because its holders will give it back."""
        return True

    def _batches(
        self, group: int, keys: list[bytes]
    ) -> Generator[tuple[HostBlocks, BlockRefs], None, None]:
        """Yields intact blocks in order, a few at a time, while the next ones are being read."""
        entries = deque(self._find(group, keys))
        batches: deque[tuple[BlockRefs, Reads]] = deque()
        try:
            while (entries or batches) and not self._closed:
                if entries and (refs := self._take(entries)):
                    scratch, reads = entries[0][0], Reads()
                    batches.append((refs, reads))
                    batch = [entries.popleft()[1] for _ in range(len(refs))]
                    self._read(group, batch, scratch, refs, reads)
                elif batches:
                    refs, reads = batches[0]
                    for scratch, alike in groupby(intact(reads)):
                        yield scratch, refs.split(0, len(list(alike)))
                    if refs:  # The batch's remaining blocks did not arrive.
                        break
                    batches.popleft()[0].release()
                elif self._may_get_scratch():  # Queued copies or other hits hold all the scratch.
                    time.sleep(POLL_SECONDS)
                else:
                    break
        finally:
            for refs, reads in batches:
                for read in reads:
                    read.cancel()
                for read in reads:
                    read.wait()
                refs.release()

    def _take(self, entries: deque[tuple[HostBlocks, E]]) -> BlockRefs | None:
        """Scratch for a batch of leading entries of one encoding. None if too little is idle."""
        scratch = entries[0][0]
        alike = takewhile(lambda pair: pair[0] is scratch, islice(entries, scratch.batch))
        count = len(list(alike))
        with self._lock:
            scratch.manager.collect_released()
            return scratch.take(count) if scratch.manager.num_idle() >= count else None

    def _start_read(self, read: Callable[[], HostBlocks | None], reads: Reads) -> None:
        reads.append(self._threads.start(Task(lambda: None if self._closed else read())))


def intact(reads: Reads) -> list[HostBlocks]:
    """The results up to the first miss, once every read has ended."""
    for read in reads:
        read.wait()
    return list(filter(None, takewhile(bool, map(Task.result, reads))))
