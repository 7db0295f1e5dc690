"""The shared tier: blocks in a store that many machines use, and that is not trusted to work.

Unlike the disk, such a store knows nothing of chains, and may have lost any block of one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import suppress
from functools import partial
from itertools import accumulate, islice
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._shared_calls import StoreCall, StoreCaller
from ._shared_values import TRAILER, encode, names_of
from ._store import ChainSpan, StoreDown, StoreListener, StoreWrite, size_of

KEYS_PER_QUERY = 1024
WRITE_PATIENCE = 4  # No request waits for a write, so it gets this multiple of the timeout.
MAX_DAMAGED = 1 << 16  # Keys of bad values that are remembered, to be saved over.

T = TypeVar("T")
Buffers = list[NDArray[np.uint8]]


class SharedStore(Protocol):
    """What `PrefixCache(shared=...)` takes. A call must leave its buffers alone once it ends."""

    def contains(self, keys: list[str]) -> Iterable[bool]:
        """Whether the store has each key."""

    def load(self, keys: list[str], buffers: Buffers) -> Iterable[int]:
        """For each key, how many bytes it wrote to the start of that buffer, or -1."""

    def save(self, keys: list[str], buffers: Buffers) -> object:
        """Keep a copy of each buffer, in place of any value that its key has."""


class SharedTier:
    """A `Store` on top of a `SharedStore`. No read waits longer than `timeout` seconds."""

    tier = "shared"

    def __init__(self, store: SharedStore, timeout: float) -> None:
        methods = "contains", "load", "save"
        if lacking := [name for name in methods if not callable(getattr(store, name, None))]:
            raise TypeError(
                'shared must be a store such as kv.MooncakeStore("host:port"), but '
                f"{type(store)} has no method {', '.join(lacking)}"
            )
        self._store, self._timeout = store, timeout
        self.listener: StoreListener | None = None
        # A container's repr would spell out all the KV in it.
        name = type(store).__name__ if isinstance(store, Sized) else f"{store!r:.100}"
        self.caller = StoreCaller(name, partial(self._ask, [bytes(32)]))
        self._damaged: set[bytes] = set()  # Keys whose stored values must be saved over.

    def reach(self, spans: Sequence[ChainSpan]) -> list[int]:
        with suppress(StoreDown):
            return self._first_absent(spans, self._contains)
        return [0] * len(spans)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        with suppress(StoreDown):
            return self._contains(keys)
        return [False] * len(keys)

    def resume_at(self, spans: Sequence[ChainSpan], used: bool) -> list[int]:
        """Checks only the new blocks and their parent, and earlier ones if that parent is absent.

        Checking a whole chain at each new block would cost more as a sequence grows. A hit comes
        once for each request, so its chain is checked from the start.
        """
        tails = [
            ChainSpan(keys, 0 if used else max(start - 1, 0), end) for keys, start, end in spans
        ]
        depths = self._first_absent(tails, self._has_intact)
        lost = [i for i, span in enumerate(tails) if 0 < span.start == depths[i]]
        earlier = [ChainSpan(tails[i].keys, 0, tails[i].start) for i in lost]
        for i, depth in zip(lost, self._first_absent(earlier, self._has_intact), strict=True):
            depths[i] = depth
        return depths

    def write(self, writes: Sequence[StoreWrite]) -> list[int]:
        """Saves the blocks that the store lacks, all in one call."""
        blocks = {
            keys[i]: (encoding, segments)
            for keys, first, blocks, encoding in writes
            for i, segments in enumerate(blocks, first)
        }
        pairs = zip(blocks, self._has_intact(list(blocks)), strict=True)
        if keys := [key for key, is_stored in pairs if not is_stored]:
            # A copy, since a host block has no room for a trailer, and a save may never return.
            ends = list(accumulate(size_of(blocks[key][1]) + TRAILER.size for key in keys))
            values = np.split(np.empty(ends[-1], np.uint8), ends[:-1])
            for key, value in zip(keys, values, strict=True):
                encode(key, *blocks[key], value)
            self._call(partial(self._store.save, names_of(keys), values), WRITE_PATIENCE)
            self._damaged.difference_update(keys)
        return [len(write.blocks) for write in writes]

    def start_load(
        self, keys: Sequence[bytes], buffers: Buffers, release: Callable[[], None]
    ) -> StoreCall[list[int]]:
        """Calls `release` once the store is done with `buffers`, or before raising StoreDown."""

        def load() -> list[int]:
            try:
                sizes = self._store.load(names_of(keys), list(buffers))
                return _one_per_key("load", len(keys), map(operator.index, sizes))
            finally:
                release()

        try:
            return self.caller.start(load)
        except StoreDown:
            release()
            raise

    def finish_load(self, call: StoreCall[list[int]]) -> list[int]:
        """The sizes of the values, with -1 for a miss. May raise StoreDown."""
        return self.caller.finish(call, self._timeout)

    def distrust(self, keys: list[bytes]) -> None:
        """Save these blocks over the store's values, once they have been computed again."""
        if len(self._damaged) >= MAX_DAMAGED:
            self._damaged.clear()
        self._damaged.update(keys)
        if self.listener:
            self.listener.removed(keys)

    def note_damage(self, key: bytes, cause: str) -> None:
        self.distrust([key])
        self.caller.report(f"a value is damaged: {cause}")

    def close(self) -> None:
        """The `SharedStore` stays open, since the user owns it."""
        self.caller.close()

    def _call(self, function: Callable[[], T], patience: int) -> T:
        return self.caller.finish(self.caller.start(function), patience * self._timeout)

    def _ask(self, keys: Sequence[bytes]) -> list[bool]:
        return _one_per_key("contains", len(keys), map(bool, self._store.contains(names_of(keys))))

    def _contains(self, keys: Sequence[bytes], patience: int = 1) -> list[bool]:
        found: list[bool] = []
        for start in range(0, len(keys), KEYS_PER_QUERY):
            found += self._call(partial(self._ask, keys[start : start + KEYS_PER_QUERY]), patience)
        if self.listener:
            self.listener.removed([keys[i] for i in reversed(range(len(found))) if not found[i]])
        return found

    def _has_intact(self, keys: Sequence[bytes]) -> list[bool]:
        pairs = zip(keys, self._contains(keys, WRITE_PATIENCE), strict=True)
        return [is_stored and key not in self._damaged for key, is_stored in pairs]

    def _first_absent(
        self, spans: Sequence[ChainSpan], has: Callable[[list[bytes]], list[bool]]
    ) -> list[int]:
        """The position of each span's first absent block, or its end. The spans share queries."""
        depths = [span.start for span in spans]
        unsettled = [i for i, span in enumerate(spans) if span.start < span.end]
        while unsettled:
            asked = {
                i: spans[i].keys[depths[i] : min(depths[i] + KEYS_PER_QUERY, spans[i].end)]
                for i in unsettled
            }
            answers, unsettled = iter(has([key for keys in asked.values() for key in keys])), []
            for i, keys in asked.items():
                depths[i] += (count := [*islice(answers, len(keys)), False].index(False))
                if count == KEYS_PER_QUERY and depths[i] < spans[i].end:
                    unsettled.append(i)
        return depths


def _one_per_key(method: str, num_keys: int, answers: Iterable[T]) -> list[T]:
    if len(listed := list(answers)) != num_keys:
        raise ValueError(f"{method} gave {len(listed)} answers for {num_keys} keys")
    return listed
