"""Reading from the disk: a file for each block, on many threads."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from ..blocks._manager import BlockRefs
from ..core._lock import Lock
from ..offload._packing import is_packable
from ._disk import Disk
from ._disk_index import DiskEntry
from ._group_keys import stored_keys
from ._host import HostBlocks
from ._reader import Reads, StoreReader, intact
from ._store import PACKED, RAW

log = logging.getLogger("kvcuda.prefix")


class DiskReader(StoreReader[DiskEntry]):
    store: Disk

    def __init__(self, store: Disk, hosts: Sequence[HostBlocks], lock: Lock) -> None:
        # By group and `packed`. Scratch for the other encoding is made when a hit first needs it.
        self._scratch = {(g, h.packed): h.new_scratch(h.packed) for g, h in enumerate(hosts)}
        self._scratch_lock = threading.Lock()
        super().__init__(store, hosts, lock)

    def close(self) -> None:
        super().close()
        with self._scratch_lock:
            for scratch in self._scratch.values():
                scratch.close()

    def _find(self, group: int, keys: list[bytes]) -> Iterator[tuple[HostBlocks, DiskEntry]]:
        """Also stops at an entry whose encoding needs scratch that cannot be allocated."""
        host = self._hosts[group]
        for entry in self.store.find(stored_keys(keys, group)):
            packed = host.packed != self._has_other_encoding(group, entry)
            kind = group, packed
            # RuntimeError: packed scratch needs mapped memory, which the device may lack.
            with self._scratch_lock, suppress(MemoryError, RuntimeError):
                if kind not in self._scratch and not self._closed:
                    self._scratch[kind] = host.new_scratch(packed)
                    log.info("pinned scratch for the disk's blocks of the other encoding")
            if kind not in self._scratch:
                return
            yield self._scratch[kind], entry

    def _read(
        self,
        group: int,
        entries: list[DiskEntry],
        target: HostBlocks,
        refs: BlockRefs,
        reads: Reads,
    ) -> None:
        def read(entry: DiskEntry, host_block: int) -> HostBlocks | None:
            is_intact = self.store.read(entry, partial(target.segments_to_fill, host_block))
            return target if is_intact else None

        for entry, host_block in zip(entries, refs.ids(), strict=False):
            self._start_read(partial(read, entry, host_block), reads)

    def _count_liftable(self, group: int, keys: list[bytes]) -> int:
        return len(self._liftable(group, keys))

    def _lift(self, group: int, keys: list[bytes], refs: BlockRefs) -> int:
        reads: Reads = []
        self._read(group, self._liftable(group, keys), self._hosts[group], refs, reads)
        return len(intact(reads))

    def _has_other_encoding(self, group: int, entry: DiskEntry) -> bool:
        """Whether the entry is packed and the host tier raw, or the reverse, and can be read."""
        host = self._hosts[group]
        return entry.encoding == (RAW if host.packed else PACKED) and is_packable(host.cache.spec)

    def _liftable(self, group: int, keys: list[bytes]) -> list[DiskEntry]:
        """The leading entries that the host tier can take as they are."""
        entries = self.store.find(stored_keys(keys, group))
        return list(takewhile(lambda entry: not self._has_other_encoding(group, entry), entries))
