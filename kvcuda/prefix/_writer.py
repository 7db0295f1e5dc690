"""Writing published blocks to the disk, behind the runtime's back and never in its way.

A publish copies its new blocks to scratch if there is room, so the tiers may evict them at once.
The writer takes any others from a tier that still has them when their turn comes. What it finds
nowhere is dropped, and the next publish or hit of that prompt tries again.
"""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..core._stream import Event, Stream
from ..core._warn import WarnOnce
from ..offload._transfer import POLL_SECONDS
from ..slots._ledger import Claim
from ..stores._disk import Disk, Write
from ._host_blocks import HostBlocks, NoRoom
from ._tiers import Tiers

MAX_BACKLOG = 1 << 20  # The keys that waiting jobs keep in memory.
JOB_KEYS = 256  # A job counts as that many more, which bounds their number too.


class Job(NamedTuple):
    """Store a chain's first `end` blocks. `saved` is scratch with those from `first` on."""

    keys: list[bytes]
    end: int
    first: int
    saved: Claim
    ready: Event | None
    is_hit: bool


class Writer:
    def __init__(self, tiers: Tiers, disk: Disk) -> None:
        self._tiers, self._disk = tiers, disk
        self._scratch = tiers.new_scratch(tiers.packed)
        self._thread = ThreadPoolExecutor(1, "kvcuda-write")
        self._backlog = self._num_saved = 0
        self._warn_once = WarnOnce()
        self.num_dropped = 0
        self.flush()  # Starts the thread, so that a job is never both refused and queued.

    def publish(
        self, keys: list[bytes], blocks: list[int], new: range, stream: Stream, ready: Event
    ) -> None:
        """The blocks in `new` are in the other tiers once `ready` has completed. Needs the lock."""
        if not self._has_room(new.stop):
            self.num_dropped += len(new)
            return
        tiers, ledger = self._tiers, self._scratch.ledger
        ledger.reap()
        saved = ledger.claim()
        # One batch stays free for the writer itself.
        saved.take(min(len(new), ledger.available, ledger.size - tiers.batch - self._num_saved))
        if saved:
            source = tiers.device.claim(blocks[new.start : new.start + len(saved)])
            try:
                ready = self._scratch.offload(source, ledger.claim(saved.slots()), stream, None, 0)
            except NoRoom:
                saved.release()
                saved = ledger.claim()
        self._submit(Job(keys[: new.stop], new.stop, new.start, saved, ready, False))

    def note_hit(self, keys: list[bytes], end: int) -> None:
        """Keep a chain that was asked for from being evicted first. Needs the lock."""
        if self._has_room(end):
            self._submit(Job(keys[:end], end, end, self._scratch.ledger.claim(), None, True))

    def flush(self) -> None:
        try:
            last = self._thread.submit(lambda: None)
        except RuntimeError:  # It takes no more jobs, but may be finishing those that it has.
            self._thread.shutdown()
        else:
            last.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._scratch.close()

    def _has_room(self, num_keys: int) -> bool:
        return not self._backlog or self._backlog + num_keys + JOB_KEYS <= MAX_BACKLOG

    def _submit(self, job: Job) -> None:
        try:
            self._thread.submit(self._run, job)
        except RuntimeError:
            self.num_dropped += job.end - job.first
            self._warn_once("kvcuda is dropping writes to the disk: the main thread has returned")
        else:
            self._backlog += job.end + JOB_KEYS
            self._num_saved += len(job.saved)

    def _run(self, job: Job) -> None:
        depth = 0
        try:
            _sleep_until(job.ready)
            depth = self._disk.depth(job.keys, job.end, used=job.is_hit)
            while depth < job.end and (count := self._write_batch(job, depth)):
                depth += count
        except Exception as error:  # Nobody reads the job's future.
            self._warn_once(f"kvcuda is dropping writes to the disk: {error}")
        finally:
            with self._tiers.lock:
                self.num_dropped += job.end - max(depth, job.first)
                self._backlog -= job.end + JOB_KEYS
                self._num_saved -= len(job.saved)
                job.saved.release()

    def _write_batch(self, job: Job, depth: int) -> int:
        with self._tiers.lock:
            host, claim, ready = self._find(job, depth)
        try:
            _sleep_until(ready)
            with self._tiers.lock:
                blocks = list(map(host.pieces, claim.slots()))
            write = Write(job.keys, depth, blocks, host.encoding)
            return self._disk.write([write])[0] if blocks else 0
        finally:
            claim.release()

    def _find(self, job: Job, depth: int) -> tuple[HostBlocks, Claim, Event | None]:
        """Host memory with the job's next blocks, if any are left. Needs the lock."""
        tiers, scratch = self._tiers, self._scratch
        end = min(depth + tiers.batch, job.first if depth < job.first else job.end)
        if 0 <= (at := depth - job.first) < len(job.saved):
            slots = job.saved.slots(at, min(at + tiers.batch, len(job.saved)))
            return scratch, scratch.ledger.claim(slots), None
        tiers.reap()
        parked = tiers.host.ledger.claim()
        if parked.match(job.keys, depth, end) > depth:
            return tiers.host, parked, None
        scratch.ledger.reap()
        source, claim = tiers.device.claim(), scratch.ledger.claim()
        if source.match(job.keys, depth, end) == depth:
            return scratch, claim, None
        claim.take(len(source))
        target = scratch.ledger.claim(claim.slots())
        try:
            return scratch, claim, scratch.offload(source, target, tiers.idle_stream, None, 0)
        except NoRoom:
            claim.release()
            return scratch, scratch.ledger.claim(), None


def _sleep_until(event: Event | None) -> None:
    """The driver's own wait would spin on a core for as long as the model's step takes."""
    nap = POLL_SECONDS
    while event and not event.done():
        time.sleep(nap)
        nap = min(2 * nap, 0.005)
