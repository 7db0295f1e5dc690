"""Reading from a shared store: one call for each batch, straight into pinned scratch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from functools import partial

from ..blocks._manager import BlockRefs
from ..core._lock import Lock
from ._group_keys import stored_keys
from ._host import HostBlocks
from ._reader import Reads, StoreReader
from ._shared import SharedTier
from ._shared_calls import StoreCall
from ._shared_values import TRAILER, decode
from ._store import ChainSpan, StoreDown, size_of


class SharedReader(StoreReader[bytes]):
    """An entry is just a key. A value's encoding is known only once it has been read."""

    store: SharedTier

    def __init__(self, store: SharedTier, hosts: Sequence[HostBlocks], lock: Lock) -> None:
        # Each group has one scratch memory, with a view for each encoding and a buffer per block.
        spaced = [host.new_spaced_scratch(TRAILER.size) for host in hosts]
        self._scratch = [by_encoding for by_encoding, _ in spaced]
        self._buffers = [buffers for _, buffers in spaced]
        super().__init__(store, hosts, lock)

    def close(self) -> None:
        super().close()
        self._buffers = []
        for by_encoding in self._scratch:
            for scratch in by_encoding.values():
                scratch.close()

    def _find(self, group: int, keys: list[bytes]) -> Iterator[tuple[HostBlocks, bytes]]:
        stored, scratch = stored_keys(keys, group), self._scratch[group]
        [count] = self.store.reach([ChainSpan(stored, 0, len(keys))])
        return ((scratch[self._hosts[group].encoding], key) for key in stored[:count])

    def _read(
        self, group: int, entries: list[bytes], scratch: HostBlocks, refs: BlockRefs, reads: Reads
    ) -> None:
        host_blocks, by_group = refs.ids(), self._buffers  # `close` may replace `_buffers`.
        with self._lock:  # The call holds the blocks too, since it may outlive a hit that gave up.
            in_use = scratch.manager.new_refs(host_blocks)
        if self._closed:
            return
        with suppress(StoreDown):
            buffers = [by_group[group][host_block] for host_block in host_blocks]
            call = self.store.start_load(entries, buffers, in_use.release)
            for i, (key, host_block) in enumerate(zip(entries, host_blocks, strict=True)):
                self._start_read(partial(self._verify, group, key, host_block, call, i), reads)

    def _verify(
        self, group: int, key: bytes, host_block: int, call: StoreCall[list[int]], index: int
    ) -> HostBlocks | None:
        """Wait for value `index` of `call`. Returns the scratch of its encoding, or None if bad."""
        try:
            if (nbytes := self.store.finish_load(call)[index]) < 0:
                # The store may go on listing a value that it cannot give, such as an overlong one.
                self.store.distrust([key])
                return None
            encoding, block = decode(key, self._buffers[group][host_block], nbytes)
            if (scratch := self._scratch[group].get(encoding)) is None:
                raise ValueError(f"no block of this cache has the encoding {encoding}")
            body, *spills = scratch.segments_to_fill(host_block, encoding, len(block))
            for spill in spills:  # The body is in place already.
                spill[:] = block[len(body) :]
            return scratch
        except ValueError as error:
            self.store.note_damage(key, str(error))
        except (StoreDown, MemoryError):
            pass
        return None

    def _may_get_scratch(self) -> bool:
        if has_overdue := self.store.caller.has_overdue:
            self.store.caller.report("calls that it has not answered still have the buffers")
        return not has_overdue

    def _count_liftable(self, group: int, keys: list[bytes]) -> int:
        return len(list(self._find(group, keys)))

    def _lift(self, group: int, keys: list[bytes], refs: BlockRefs) -> int:
        """Copies through scratch, since the host tier's blocks have no room for a trailer."""
        host, host_blocks, count = self._hosts[group], refs.ids(), 0
        with (
            closing(self._batches(group, keys[: len(host_blocks)])) as batches,
            suppress(MemoryError),
        ):
            for scratch, batch in batches:
                if scratch.encoding != host.encoding:
                    break
                for segments in map(scratch.segments, batch.ids()):
                    room = host.segments_to_fill(
                        host_blocks[count], host.encoding, size_of(segments)
                    )
                    for target, segment in zip(room, segments, strict=True):
                        target[:] = segment
                    count += 1
                batch.release()
        return count
