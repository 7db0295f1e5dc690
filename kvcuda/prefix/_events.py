"""Telling cache-aware routers which blocks each tier has."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from ..core._integers import read_int
from ..paged._spec import CacheSpec
from ._event_log import EventLog, EventSource
from ._groups import LayerGroup
from ._storage_events import Contains, StorageEvents, StoreEvents


@dataclass(frozen=True)
class EventOptions:
    """For `PrefixCache(events=)`, where an address alone is not enough.

    Every batch carries `topic` and `data_parallel_rank`. `replay` is the address of a second
    socket, from which a subscriber can fetch the recent batches that it missed.
    """

    address: str
    _: KW_ONLY
    topic: str = ""
    replay: str | None = None
    data_parallel_rank: int | None = None


class CacheEvents:
    """Listens to the block managers of the device and the host. Stores use `add_store`."""

    def __init__(
        self,
        options: str | EventOptions,
        groups: Sequence[LayerGroup],
        block_size: int,
        model: bytes,
    ) -> None:
        if not isinstance(options, EventOptions):
            options = EventOptions(options)
        if not isinstance(options.topic, str):
            raise TypeError(f"topic must be a string, not {type(options.topic)}")
        if (rank := options.data_parallel_rank) is not None:
            rank = read_int(rank, "data_parallel_rank", 0, 2**31 - 1)
        try:
            from ._publisher import Publisher
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"events need {error.name}: pip install 'kvcuda[events]'", name=error.name
            ) from None
        self._log, self._groups = EventLog(block_size, rank), groups
        on_device, on_host = self._sources("GPU"), self._sources("CPU")
        self._storage = StorageEvents(self._sources("STORAGE"), model)
        topic = options.topic.encode()
        self._publisher = Publisher(self._log, options.address, topic, options.replay)
        for part in self._publisher, self._storage:  # Stop their threads if `close` is forgotten.
            weakref.finalize(self, part.stop)
        for group, device, host in zip(groups, on_device, on_host, strict=True):
            group.manager.listener, group.host.manager.listener = device, host

    def add_store(self, contains: Contains | None) -> StoreEvents:
        """A listener for one store. `contains`, if given, is polled and must not raise."""
        return self._storage.add_store(contains)

    def reset(self, model: bytes) -> None:
        """Announce that the cache is empty. Later writes count only if they are of `model`."""
        self._storage.reset(model)
        self._log.add_cleared()

    def flush(self) -> None:
        self._publisher.flush()

    def close(self) -> None:
        self._storage.close()
        for group in self._groups:
            group.manager.listener = group.host.manager.listener = None
        self._publisher.close()

    def _sources(self, medium: str) -> list[EventSource]:
        """A tier's listener for each group, with vLLM's name for the group's kind of layer."""
        if len(self._groups) == 1 and self._groups[0].is_chain:
            return [self._log.new_source(medium, -1, "", 0)]
        sources = []
        for group in self._groups:
            window = (isinstance(spec := group.cache.spec, CacheSpec) and spec.window) or 0
            kind = "mamba" if group.is_state else "sliding_window" if window else "full_attention"
            sources.append(self._log.new_source(medium, group.index, kind, window))
        return sources
