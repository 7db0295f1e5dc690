"""Reading from the disk: onto the device for `open`, and onto the host for `prefetch`."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from typing import TypeVar

from ..core._stream import Stream
from ..offload._packing import require_packable
from ..offload._transfer import POLL_SECONDS
from ..slots._ledger import Claim
from ..stores._disk import PACKED, RAW, Disk, Entry
from ._host_blocks import HostBlocks
from ._tiers import Tiers

THREADS = 16
MAX_PREFETCHES = 64

T = TypeVar("T")
Reads = list[Future[bool]]
Batch = tuple[HostBlocks, Claim, Reads]

log = logging.getLogger("kvcuda.prefix")


class Reader:
    def __init__(self, tiers: Tiers, disk: Disk) -> None:
        self._tiers, self._disk = tiers, disk
        self._scratch = tiers.new_scratch(tiers.packed)
        self._other_encoding = _other_encoding(tiers)
        self._other_scratch: HostBlocks | None = None  # Made when a hit needs it.
        self._other_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(THREADS, "kvcuda-read")
        self._prefetcher = ThreadPoolExecutor(1, "kvcuda-prefetch")
        self._prefetches = threading.Semaphore(MAX_PREFETCHES)

    def fetch(
        self, keys: list[bytes], blocks: list[int], depth: int, end: int, stream: Stream
    ) -> int:
        """Fill a sequence's blocks from `depth` on for `stream`, and return how far that got."""
        tiers = self._tiers
        entries = deque(self._with_scratch(self._disk.find(keys[depth:end])))
        batches: deque[Batch] = deque()
        try:
            while entries or batches:
                if entries and (batch := self._take(entries)):
                    batches.append(batch)
                    scratch, claim, reads = batch
                    self._read([entries.popleft()[1] for _ in claim.slots()], scratch, claim, reads)
                    continue
                if not batches:  # Copies, or other threads, have all the scratch.
                    time.sleep(POLL_SECONDS)
                    continue
                scratch, claim, reads = batches[0]
                if count := _count_good(reads):
                    with tiers.lock:
                        tiers.require_open()
                        slots = claim.slots(0, count)
                        if not tiers.retrieve(scratch, slots, blocks, keys, depth, stream):
                            break
                    depth += count
                if count < len(reads):
                    break
                batches.popleft()[1].release()
        finally:
            for _, claim, reads in batches:
                wait([read for read in reads if not read.cancel()])
                claim.release()
        return depth

    def prefetch(self, keys: list[bytes], end: int, then: Callable[[], int]) -> Future[int] | None:
        """The future of `then`, which follows the reads. None if too many are waiting."""

        def run() -> int:
            self._lift(keys, end)
            return then()

        if not self._prefetches.acquire(blocking=False):
            return None
        future: Future[int] = Future()
        try:
            queued = self._prefetcher.submit(_once(future, run))
        except RuntimeError:  # It is closed, or the main thread has returned.
            self._prefetches.release()
            return None
        # Not on `future`: one that its caller cancels stays in the queue until its turn.
        queued.add_done_callback(lambda _: self._prefetches.release())
        return future

    def close(self) -> None:
        self._prefetcher.shutdown()
        self._threads.shutdown()
        self._scratch.close()
        with self._other_lock:
            if self._other_scratch:
                self._other_scratch.close()

    def _lift(self, keys: list[bytes], end: int) -> None:
        """A few batches at a time, so that an `open` never has many reads ahead of its own."""
        tiers, ledger = self._tiers, self._tiers.host.ledger
        end = self._disk.depth(keys, end)
        while True:
            with tiers.lock:
                tiers.reap()
                depth = ledger.depth(keys, end)
                if tiers.closed or depth == end:
                    return
            stop = depth + len(self._liftable(keys[depth : min(end, depth + 3 * tiers.batch)]))
            with tiers.lock:
                if tiers.closed or stop == depth:
                    return
                depth, kept, claim = tiers.make_room_on_host(keys, stop)
            reads: Reads = []
            # Asked again, since the host may have gained or lost some of the chain.
            self._read(self._liftable(keys[depth:stop]), tiers.host, claim, reads)
            count = _count_good(reads)
            with tiers.lock:
                tiers.host.adopt(claim, count, keys, depth)
                kept.release()
                tiers.host.settle()
                if ledger.depth(keys, stop) < stop:
                    return

    def _liftable(self, keys: list[bytes]) -> list[Entry]:
        """The leading entries that the host tier can take as they are."""
        entries = self._disk.find(keys)
        return list(takewhile(lambda entry: entry.encoding != self._other_encoding, entries))

    def _with_scratch(self, entries: list[Entry]) -> Iterator[tuple[HostBlocks, Entry]]:
        """Each entry with the scratch for its encoding, for as long as there is one."""
        for entry in entries:
            scratch = self._other() if entry.encoding == self._other_encoding else self._scratch
            if scratch is None:
                return
            yield scratch, entry

    def _other(self) -> HostBlocks | None:
        with self._other_lock:
            self._tiers.require_open()
            if self._other_scratch is None:
                with suppress(MemoryError, RuntimeError):  # The latter if memory cannot be mapped.
                    self._other_scratch = self._tiers.new_scratch(not self._tiers.packed)
                    log.info("pinned scratch for the disk's blocks of the other encoding")
            return self._other_scratch

    def _take(self, entries: deque[tuple[HostBlocks, Entry]]) -> Batch | None:
        """Room for a batch of the first entries, which have one encoding."""
        scratch = entries[0][0]
        alike = takewhile(lambda pair: pair[0] is scratch, islice(entries, self._tiers.batch))
        count = len(list(alike))
        with self._tiers.lock:
            self._tiers.require_open()
            scratch.ledger.reap()
            return (scratch, scratch.take(count), []) if scratch.ledger.available >= count else None

    def _read(self, entries: list[Entry], host: HostBlocks, claim: Claim, reads: Reads) -> None:
        """A read joins `reads` before it starts, so that an interrupt cannot lose track of it."""
        for entry, slot in zip(entries, claim.slots(), strict=False):
            reads.append(Future())
            read = _once(reads[-1], partial(self._disk.read, entry, partial(host.room, slot)))
            try:
                self._threads.submit(read)
            except RuntimeError:  # The main thread has returned, or no thread could be started.
                read()


def _other_encoding(tiers: Tiers) -> int | None:
    """The one that the tiers do not use, if another process could have written it."""
    try:
        require_packable(tiers.cache.spec)
    except (TypeError, ValueError):
        return None
    return RAW if tiers.packed else PACKED


def _once(future: Future[T], call: Callable[[], T]) -> Callable[[], None]:
    """Fills `future` when it is first called. A pool may yet run a job that it has refused."""
    first = threading.Lock()

    def run() -> None:
        if first.acquire(blocking=False) and future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)

    return run


def _count_good(reads: Reads) -> int:
    """How many leading blocks were intact, once every read has ended."""
    wait(reads)
    return len(list(takewhile(Future.result, reads)))
