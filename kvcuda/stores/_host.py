"""Blocks by key in pinned memory: the host tier, and the scratch of the tiers below it.

`HostBlocks` knows the device's blocks only as the ids that it is told to copy. Its caller keeps
those blocks from being reused until the transfer's event.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from ..blocks._key_chain import KeyChain
from ..blocks._manager import BlockManager, BlockRefs
from ..core._stream import Event, Stream
from ..metrics._recorder import Recorder
from ..offload._host_cache import HostCache, segments_to_fill, stored_segments
from ..offload._link import link_of
from ..offload._mover import Mover, queue_transfer
from ..offload._packing import require_mapping, require_packable
from ..offload._spaced import spaced_host_caches
from ..paged._base import BlockCache
from ._store import PACKED, RAW, Segments

BATCH_BYTES, MAX_BATCH_BLOCKS = 16 << 20, 256  # What goes to or from a store at a time.
SCRATCH_BATCHES = 4

log = logging.getLogger("kvcuda.prefix")


class NoRoom(MemoryError):
    """There was no memory for a transfer's staging or spills, so it was given up."""


class HostBlocks:
    """One group's blocks in `memory`, which is None if the tier has no room for any.

    Every method needs the PrefixCache's lock, except `segments_to_fill`, `drain`, `close`,
    `new_scratch` and `new_spaced_scratch`.
    """

    def __init__(
        self,
        cache: BlockCache,
        memory: HostCache | None,
        manager: BlockManager,
        packed: bool,
        recorder: Recorder | None,
    ) -> None:
        self.cache, self.manager, self.packed = cache, manager, packed
        self.encoding = PACKED if packed else RAW
        self.batch = min(max(BATCH_BYTES // cache.spec.block_bytes, 1), MAX_BATCH_BLOCKS)
        self._recorder, self._has_skipped = recorder, False
        self._sequence_refs: WeakSet[BlockRefs] = WeakSet()
        if memory:
            self._memory, self._mover = memory, Mover(cache, memory, recorder=recorder)

    def new_scratch(self, packed: bool) -> HostBlocks:
        """Blocks with no keys, for bytes on their way to or from a tier below the host."""
        cache, count = self.cache, SCRATCH_BATCHES * self.batch
        memory = HostCache(cache.spec, count, device=cache.device, packed=packed)
        return HostBlocks(cache, memory, BlockManager(count), packed, self._recorder)

    def new_spaced_scratch(
        self, spare_bytes: int
    ) -> tuple[dict[int, HostBlocks], list[NDArray[np.uint8]]]:
        """Scratch whose blocks each take a stored form of any encoding, and `spare_bytes` more.

        Returns a HostBlocks for each encoding, with one block manager for all, and each block as a
        buffer.
        """
        cache, packs = self.cache, [False]
        with suppress(TypeError, ValueError, RuntimeError):  # Then packed blocks are only misses.
            require_packable(cache.spec)
            require_mapping(cache.device)
            packs.append(True)
        manager = BlockManager(count := SCRATCH_BATCHES * self.batch)
        memories, buffers = spaced_host_caches(cache.spec, count, spare_bytes, cache.device, packs)
        views = [HostBlocks(cache, each, manager, each.packed, self._recorder) for each in memories]
        return {view.encoding: view for view in views}, buffers

    def take(self, count: int) -> BlockRefs:
        """Up to `count` blocks with no keys, evicting if it must."""
        manager = self.manager
        if manager.num_idle() < count:
            manager.collect_released()
        refs = manager.new_refs()
        refs.take(min(count, manager.num_idle()))
        return refs

    def new_sequence_refs(self) -> BlockRefs:
        """Empty references for a running sequence's blocks, which may be released at any time."""
        self._sequence_refs.add(refs := self.manager.new_refs())
        return refs

    def release_sequence_refs(self) -> None:
        for refs in self._sequence_refs:
            refs.release()
        self._sequence_refs.clear()
        self.manager.collect_released(False)

    def count_hits(self, keys: list[bytes], start: int, end: int) -> None:
        """Tell the policy that `keys[start:end]` were a hit, whichever tier served it."""
        refs = self.manager.new_refs()
        refs.match(keys, start, end, early=True)
        refs.count_hits()
        refs.release()

    def segments(self, host_block: int) -> Segments:
        """The stored form of a block that is filled. It stays valid while the block is held."""
        return stored_segments(self._memory, host_block)

    def segments_to_fill(self, host_block: int, encoding: int, nbytes: int) -> Segments:
        """Where to read a stored form to. ValueError if no block here can be like that."""
        if encoding != self.encoding:
            raise ValueError(f"no block of this cache has the encoding {encoding!r}")
        return segments_to_fill(self._memory, host_block, nbytes)

    def adopt(self, refs: BlockRefs, count: int, chain: KeyChain, start: int) -> None:
        """Release `refs`. Its first `count` blocks have been filled, and become hits."""
        filled = refs.split(0, count)
        filled.set_keys(chain, start)
        filled.release()
        refs.release()

    def save(
        self, blocks: list[int], target: BlockRefs, stream: Stream, after: Sequence[Event]
    ) -> Event:
        """Queue a copy of the device's `blocks` into `target`, and release `target` after it."""
        return self._transfer(False, blocks, target, stream, after)

    def load(
        self, source: BlockRefs, blocks: list[int], stream: Stream, after: Sequence[Event]
    ) -> Event:
        """Queue a copy of `source` into the device's `blocks`, and release `source` after it.

        If a save into `source` is still queued, the copy waits for that save.
        """
        return self._transfer(True, blocks, source, stream, after)

    def settle(self) -> None:
        """A packed tier moves new blocks' spills into its own memory. Raw blocks have none."""

    def drain(self) -> None:
        if self.manager.size:
            link_of(self.cache.device).drain(self._memory)

    def close(self) -> None:
        if self.manager.size:
            self._memory.close()

    def _transfer(
        self, load: bool, blocks: list[int], refs: BlockRefs, stream: Stream, after: Sequence[Event]
    ) -> Event:
        """The copy waits for `after`. On an error, `stream` waits for the part that was queued."""
        try:
            event = queue_transfer(
                self._mover, load, blocks, refs.ids(), stream, after, "high" if load else "low"
            )
        except BaseException as error:
            refs.release(stream.record())
            if isinstance(error, MemoryError):
                raise self._no_room(error) from error
            raise
        refs.release(event)
        return event

    def _no_room(self, error: MemoryError) -> NoRoom:
        if not self._has_skipped:
            log.warning("skipping transfers while memory is short: %s", str(error))
        self._has_skipped = True
        return NoRoom(*error.args)
