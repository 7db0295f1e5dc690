"""Reading from the disk: onto the device for `open`, and onto the host for `prefetch`."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import takewhile
from typing import TypeVar

from ..core._stream import Stream
from ..offload._transfer import POLL_SECONDS
from ..slots._ledger import Claim
from ._disk import Disk, Entry
from ._tiers import HostBlocks, Tiers

THREADS = 16
MAX_PREFETCHES = 64

T = TypeVar("T")
Reads = list[Future[bool]]


class Reader:
    def __init__(self, tiers: Tiers, disk: Disk) -> None:
        self._tiers, self._disk = tiers, disk
        self._scratch = tiers.new_scratch()
        self._threads = ThreadPoolExecutor(THREADS, "kvcuda-read")
        self._prefetcher = ThreadPoolExecutor(1, "kvcuda-prefetch")
        self._prefetches = threading.Semaphore(MAX_PREFETCHES)

    def fetch(
        self, keys: list[bytes], blocks: list[int], depth: int, end: int, stream: Stream
    ) -> int:
        """Fill a sequence's blocks from `depth` on for `stream`, and return how far that got."""
        tiers, scratch = self._tiers, self._scratch
        entries = deque(self._disk.find(keys[depth:end]))
        batches: deque[tuple[Claim, Reads]] = deque()
        try:
            while entries or batches:
                if entries and (claim := self._take(min(len(entries), tiers.batch))):
                    batches.append((claim, []))
                    self._read(
                        [entries.popleft() for _ in claim.slots()], scratch, claim, batches[-1][1]
                    )
                    continue
                if not batches:  # Copies, or other threads, have all the scratch.
                    time.sleep(POLL_SECONDS)
                    continue
                claim, reads = batches[0]
                if count := _count_good(reads):
                    with tiers.lock:
                        tiers.require_open()
                        source = scratch.ledger.claim(claim.slots(0, count))
                        target = tiers.device.claim(blocks[depth : depth + count])
                        after = tiers.before_retrieve(stream)
                        event = scratch.retrieve(source, target, after, keys, depth)
                    stream.wait(event)
                    depth += count
                if count < len(reads):
                    break
                batches.popleft()[0].release()
        finally:
            for claim, reads in batches:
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
                stop = min(end, depth + 3 * tiers.batch)
                depth, kept, claim = tiers.make_room_on_host(keys, stop)
            reads: Reads = []
            self._read(self._disk.find(keys[depth:stop]), tiers.host, claim, reads)
            count = _count_good(reads)
            with tiers.lock:
                good = ledger.claim(claim.slots(0, count))
                good.name(keys, depth)
                for each in good, claim, kept:
                    each.release()
            if depth + count < stop:
                return

    def _take(self, count: int) -> Claim | None:
        ledger = self._scratch.ledger
        with self._tiers.lock:
            self._tiers.require_open()
            ledger.reap()
            if ledger.available < count:
                return None
            claim = ledger.claim()
            claim.take(count)
            return claim

    def _read(self, entries: list[Entry], host: HostBlocks, claim: Claim, reads: Reads) -> None:
        """A read joins `reads` before it starts, so that an interrupt cannot lose track of it."""
        for entry, slot in zip(entries, claim.slots(), strict=False):
            reads.append(Future())
            read = _once(reads[-1], partial(self._disk.read, entry, partial(host.room, slot)))
            try:
                self._threads.submit(read)
            except RuntimeError:  # The main thread has returned, or no thread could be started.
                read()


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
