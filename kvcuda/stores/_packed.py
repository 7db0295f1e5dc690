"""A host tier of packed blocks that stays within its budget, however badly they pack.

The bodies are pinned once, and fill the whole budget. Spills are stored in slabs, each of which is
the body of a block taken for that purpose. So the worse the blocks pack, the fewer the tier holds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..blocks._key_chain import KeyChain
from ..blocks._manager import BlockManager, BlockRefs
from ..core._stream import Event, Stream
from ..metrics._recorder import Recorder
from ..offload._host_cache import HostCache, body_of, spills_of
from ..paged._base import BlockCache
from ._host import HostBlocks


class PackedHostBlocks(HostBlocks):
    def __init__(
        self, cache: BlockCache, memory: HostCache, manager: BlockManager, recorder: Recorder | None
    ) -> None:
        super().__init__(cache, memory, manager, True, recorder)
        self._spills = spills_of(memory)
        self._spills.own_slabs = True
        # Blocks whose spills are to be dropped. The manager collects them, because another group
        # that shares the memory may evict this group's blocks.
        self._evicted = manager.lost_keys = []
        # New blocks whose spills are not in slabs yet, each with the event of the copy, if any.
        self._arriving: deque[tuple[BlockRefs, Event | None]] = deque()

    def take(self, count: int) -> BlockRefs:
        refs = self.manager.new_refs()
        self._drop_evicted()
        # Evicting spills may free a slab, and so another block.
        while more := min(count - len(refs), self.manager.num_idle()):
            refs.take(more)
            self._spills.drop(refs.ids(len(refs) - more))
            self._drop_evicted()
        return refs

    def adopt(self, refs: BlockRefs, count: int, chain: KeyChain, start: int) -> None:
        self._spills.drop(refs.ids(count))
        self._arriving.appendleft((self.manager.new_refs(refs.ids(0, count)), None))
        super().adopt(refs, count, chain, start)

    def save(
        self, blocks: list[int], target: BlockRefs, stream: Stream, after: Sequence[Event]
    ) -> Event:
        kept = self.manager.new_refs(target.ids())
        try:
            event = super().save(blocks, target, stream, after)
        except BaseException:
            self._spills.settle()
            kept.release()
            raise
        self._arriving.append((kept, event))
        return event

    def settle(self) -> None:
        """Move the spills of blocks that have arrived from the device's pool into slabs."""
        arrived = []
        while self._arriving and ((event := self._arriving[0][1]) is None or event.done()):
            arrived.append(self._arriving.popleft()[0])
        if arrived:
            self._spills.settle()
            self._move_spills()  # Older blocks make room first, since the new ones are held.
        for refs in arrived:
            refs.release()
        if not self._move_spills() and self._sequence_refs:
            self.release_sequence_refs()  # The budget comes before running sequences' copies.
            self._move_spills()

    def _move_spills(self) -> bool:
        """False if no block is idle for a slab. Spills then stay in the pool for now."""
        self._drop_evicted()
        return self._spills.leave_pool(self._take_slab)

    def _take_slab(self) -> tuple[NDArray[np.uint8], BlockRefs] | None:
        refs = self.take(1)
        return (body_of(self._memory, refs.ids()[0]), refs) if refs else None

    def _drop_evicted(self) -> None:
        """Free evicted blocks' spills. A block still held, as after a reset, waits for `take`."""
        self.manager.collect_released()
        evicted = [
            host_block for host_block in self._evicted if not self.manager.is_in_use(host_block)
        ]
        self._evicted.clear()
        if evicted:
            self._spills.drop(evicted)
            self.manager.collect_released()
