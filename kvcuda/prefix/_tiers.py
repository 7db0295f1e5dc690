"""The blocks on the device and on the host, and the transfers between them.

Each tier holds a chain from its first block on.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..core._stream import Event, Stream
from ..metrics._recorder import Recorder
from ..offload._link import link_of
from ..offload._transfer import POLL_SECONDS
from ..paged._cache import PagedCache
from ..slots._ledger import CacheFullError, Claim, Ledger
from ..slots._tenure import end_postponed
from ._host_blocks import HostBlocks, NoRoom
from ._packed_tier import PackedTier

T = TypeVar("T")

BATCH_BYTES, MAX_BATCH_BLOCKS = 16 << 20, 256  # What goes to or from the disk at a time.
SCRATCH_BATCHES = 4


class Tiers:
    """What a PrefixCache, its sequences and its disk threads share. `lock` guards every ledger."""

    def __init__(
        self,
        cache: PagedCache,
        host_blocks: int,
        policy: str,
        max_wait: float,
        recorder: Recorder | None,
        packed: bool,
    ) -> None:
        self.lock = threading.Lock()  # Never held across a wait for the disk or an event.
        self.cache, self.recorder, self._max_wait = cache, recorder, max_wait
        self.idle_stream = link_of(cache.device).clock
        self.batch = min(max(BATCH_BYTES // cache.spec.block_bytes, 1), MAX_BATCH_BLOCKS)
        self.device = Ledger(cache.num_blocks, policy)
        if cache.null_block is not None:
            self.device.retire([cache.null_block])
        self.packed = packed
        self.host = (
            PackedTier(cache, host_blocks, policy, recorder)
            if packed
            else HostBlocks(cache, host_blocks, policy, recorder, packed=False)
        )
        self.generation = 0  # Counts resets.
        self.first_open: Event | None = None
        self.closed = False

    def new_scratch(self, packed: bool) -> HostBlocks:
        """Blocks with no keys, for bytes on their way to or from the disk."""
        return HostBlocks(self.cache, SCRATCH_BATCHES * self.batch, "lru", self.recorder, packed)

    def require_open(self) -> None:
        if self.closed:
            raise ValueError("the PrefixCache is closed")

    def reap(self) -> None:
        self.cache.device._timeline.sweep()
        end_postponed()
        self.device.reap()
        self.host.ledger.reap()

    def retrieve(
        self,
        host: HostBlocks,
        slots: list[int],
        blocks: list[int],
        keys: list[bytes],
        depth: int,
        stream: Stream,
    ) -> bool:
        """Fill a new sequence's blocks from `depth` on for `stream`. Needs the lock.

        False if a packed transfer found no memory. The stream may then compute them instead.
        """
        source = host.ledger.claim(slots)
        target = self.device.claim(blocks[depth : depth + len(slots)])
        # No claim covers what was queued before the first `open`, such as a runtime's warm-up.
        after = self.idle_stream if self.first_open and self.first_open.done() else stream
        try:
            stream.wait(host.retrieve(source, target, after, keys, depth))
        except NoRoom:
            stream.wait(event := after.record())  # Part of it may have been queued.
            source.release(event)
            target.release(event)
            return False
        return True

    def with_room(self, prepare: Callable[[], tuple[int, Claim]], act: Callable[[Claim], T]) -> T:
        """Under the lock, `act` on `prepare`'s claim, once the blocks that it needs are idle.

        Blocks that only wait for queued work are waited for, briefly.
        """
        deadline = time.monotonic() + self._max_wait
        while True:
            with self.lock:
                self.require_open()
                self.reap()
                count, claim = prepare()
                free, size = self.device.available, self.device.size
                if count <= free:
                    return act(claim)
                claim.release()
                unheld = size - self.device.num_held
                if count > unheld or time.monotonic() >= deadline:
                    soon = f"; {unheld:,} will be once queued work has run" if unheld > free else ""
                    raise CacheFullError(
                        f"{count:,} more blocks are needed, and {free:,} of {size:,} are free{soon}"
                    )
            time.sleep(POLL_SECONDS)

    def make_room_on_host(self, keys: list[bytes], end: int) -> tuple[int, Claim, Claim]:
        """The host's depth of a chain, a claim that keeps it, and blocks for what may follow."""
        self.host.settle()
        depth, kept = self.host.ledger.depth(keys, end), self.host.ledger.claim()
        if 0 < depth < end:
            kept.anchor(keys[depth - 1])
        return depth, kept, self.host.take(end - depth)

    def write_through(
        self, keys: list[bytes], blocks: list[int], end: int, stream: Stream
    ) -> Event | None:
        """Copy to the host what it lacks of a sequence's first `end` blocks. Needs the lock."""
        depth, kept, target = self.make_room_on_host(keys, end)
        kept.release()
        if target:
            source = self.device.claim(blocks[depth : depth + len(target)])
            with suppress(NoRoom):
                return self.host.offload(source, target, stream, keys, depth)
        return None
