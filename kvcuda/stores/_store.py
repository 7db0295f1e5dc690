"""What the reader and the writer ask of a tier outside the process: the disk or a shared store."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..blocks._key_chain import KeyChain

RAW, PACKED = 0, 1  # Encodings.

Segments = Sequence[NDArray[np.uint8]]  # Laid end to end, they are a block's stored form.


class ChainSpan(NamedTuple):
    """The blocks from `start` to `end` of the chain `keys`."""

    keys: Sequence[bytes]
    start: int
    end: int


class StoreWrite(NamedTuple):
    """Store `blocks[i]` as `keys[first + i]`."""

    keys: Sequence[bytes]
    first: int
    blocks: Sequence[Segments]
    encoding: int


class StoreDown(Exception):
    """The store cannot be used for now. The raiser has counted the error, and warned."""


class StoreListener(Protocol):
    """Hears, on any thread, what this process learns of a store's contents."""

    def stored(self, group: int, chain: KeyChain, first: int, end: int) -> None:
        """The store has a chain's first `end` blocks, of which those from `first` on are new."""

    def removed(self, names: Iterable[bytes]) -> None:
        """The store lacks the blocks with these `stored_keys`."""


class Store(Protocol):
    """Blocks by key. Any thread may call it, and every call may block."""

    listener: StoreListener | None

    @property
    def tier(self) -> str:
        """The tier's name in the stats."""

    def reach(self, spans: Sequence[ChainSpan]) -> list[int]:
        """The depth of a hit on each chain, for a caller that has the blocks before its span."""

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        """Whether each key is stored. They need not form a chain."""

    def resume_at(self, spans: Sequence[ChainSpan], used: bool) -> list[int]:
        """Where writing must start in each chain, whose span was just published.

        With `used`, the chains were hits, and must not be the next to be evicted. May raise
        StoreDown.
        """

    def write(self, writes: Sequence[StoreWrite]) -> list[int]:
        """How many leading blocks of each write are now stored. May raise StoreDown."""

    def distrust(self, keys: list[bytes]) -> None:
        """Let later writes replace these blocks, which were forgotten while being written."""

    def close(self) -> None: ...


def size_of(segments: Segments) -> int:
    return sum(map(len, segments))


def checksum(key: bytes, encoding: int, block: Segments) -> int:
    """CRC-32 of the key and the block. zlib releases the GIL, so threads verify in parallel."""
    crc = zlib.crc32(key, encoding)
    for segment in block:
        crc = zlib.crc32(segment.data, crc)
    return crc
