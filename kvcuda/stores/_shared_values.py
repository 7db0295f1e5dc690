"""Keys and values in a shared store. docs/internals/formats.md describes the format.

A value is a block's stored form and then a trailer. With a header instead, the block would not
start where the buffer does, and could not go on to the GPU from where the store put it.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ._store import Segments, checksum

MAGIC, VERSION = b"KVCU", 1
TRAILER = struct.Struct("<32sQIHH4s")  # Key, size, checksum, encoding, version, magic.
# The name has the version, so that a new format never replaces values that older replicas read.
NAME_PREFIX = f"kvcuda/{VERSION}/"


def names_of(keys: Iterable[bytes]) -> list[str]:
    return [NAME_PREFIX + key.hex() for key in keys]


def encode(key: bytes, encoding: int, block: Segments, value: NDArray[np.uint8]) -> None:
    """Fill `value`, which is as long as the block and a trailer."""
    size = len(value) - TRAILER.size
    np.concatenate(block, out=value[:size])
    crc = checksum(key, encoding, [value[:size]])
    TRAILER.pack_into(value.data, size, key, size, crc, encoding, VERSION, MAGIC)


def decode(key: bytes, buffer: NDArray[np.uint8], nbytes: int) -> tuple[int, NDArray[np.uint8]]:
    """The encoding and the block in `buffer[:nbytes]`. ValueError unless intact and `key`'s."""
    if not TRAILER.size <= nbytes <= len(buffer):
        raise ValueError(f"it has {nbytes:,} bytes")
    block = buffer[: nbytes - TRAILER.size]
    owner, size, crc, encoding, version, magic = TRAILER.unpack_from(buffer.data, len(block))
    if (magic, version, size) != (MAGIC, VERSION, len(block)):
        raise ValueError(f"it is not a whole value of version {VERSION}")
    if owner != key:
        raise ValueError("it belongs to another key")
    if checksum(key, encoding, [block]) != crc:
        raise ValueError("its checksum differs")
    return encoding, block
