"""Events for the disk and the shared store, which routers see as one tier.

Stores keep no tokens, so a block is announced only when this process writes it or hits it. Other
processes evict from stores without telling this one, so a thread polls the disk for each announced
block in turn. A shared store is not polled: Mooncake counts a query as a use, and could then evict
nothing.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice

from ..blocks._key_chain import KeyChain
from ..core._lock import Lock
from ..stores._group_keys import stored_keys
from ._event_log import EventSource, model_digest_of

CHECK_SECONDS, KEYS_A_CHECK = 1.0, 1024
MAX_ANNOUNCED = 1 << 20  # In each store. Beyond it, the next one to check is announced as removed.

Contains = Callable[[list[bytes]], list[bool]]


class StorageEvents:
    """Announces a block for as long as any store has it. `sources` is by group."""

    def __init__(self, sources: list[EventSource], model: bytes) -> None:
        self.lock = Lock("PrefixCache")
        self.sources, self.model = sources, model
        self.stores: list[StoreEvents] = []
        self._is_stopping, self._threads = threading.Event(), list[threading.Thread]()

    def add_store(self, contains: Contains | None) -> StoreEvents:
        self.stores.append(store := StoreEvents(self))
        if contains:
            arguments = store, contains
            thread = threading.Thread(
                None, self._keep_checking, "kvcuda-check", arguments, daemon=True
            )
            thread.start()
            self._threads.append(thread)
        return store

    def has(self, stored_key: bytes) -> bool:
        return any(stored_key in store.announced for store in self.stores)

    def reset(self, model: bytes) -> None:
        with self.lock:
            self.model = model
            for store in self.stores:
                store.withdraw(list(reversed(store.announced)))

    def stop(self) -> None:
        self._is_stopping.set()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()

    def _keep_checking(self, store: StoreEvents, contains: Contains) -> None:
        while not self._is_stopping.wait(CHECK_SECONDS):
            store.check(contains)


class StoreEvents:
    """What one store is known to have. Any thread may report to it."""

    def __init__(self, storage: StorageEvents) -> None:
        self._storage = storage
        # Each block's group and key, by its stored key, in the order in which they will be checked.
        self.announced = OrderedDict[bytes, tuple[int, bytes]]()
        self._in_doubt: set[bytes] = set()  # Being checked, and not reported as stored since.

    def stored(self, group: int, chain: KeyChain, first: int, end: int) -> None:
        """The store has a chain's first `end` blocks, and those from `first` on are newly written.

        For a hit, `first` is `end` or more, and the whole chain is announced.
        """
        storage, names = self._storage, stored_keys(chain.keys, group)
        with storage.lock:
            if model_digest_of(chain) != storage.model:  # A write from before a reset.
                return
            start = first if first < end else 0
            while start and names[start - 1] not in self.announced:
                start -= 1
            for at, name in enumerate(names[start:end], start):
                self._in_doubt.discard(name)
                if name not in self.announced:
                    if not storage.has(name):
                        storage.sources[group].add_stored(chain, at)
                    self.announced[name] = group, chain.keys[at]
            if (excess := len(self.announced) - MAX_ANNOUNCED) > 0:
                self.withdraw(list(islice(self.announced, excess)))

    def removed(self, names: Iterable[bytes]) -> None:
        """The store has lost the blocks with these stored keys."""
        with self._storage.lock:
            self.withdraw(names)

    def withdraw(self, names: Iterable[bytes]) -> None:
        """Like `removed`, for a caller that holds the lock."""
        for name in names:
            if (block := self.announced.pop(name, None)) and not self._storage.has(name):
                group, key = block
                self._storage.sources[group].add_removed(key)

    def check(self, contains: Contains) -> None:
        """Ask the store about the next announced blocks, and withdraw any that it has lost."""
        with self._storage.lock:
            names = list(islice(self.announced, KEYS_A_CHECK))
            for name in names:
                self.announced.move_to_end(name)
            self._in_doubt = set(names)
        if names:
            absent = [n for n, has in zip(names, contains(names), strict=True) if not has]
            with self._storage.lock:
                self.withdraw(name for name in reversed(absent) if name in self._in_doubt)
