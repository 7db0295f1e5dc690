"""A block's key in a store. All groups share a store's index, so each needs keys of its own."""

from __future__ import annotations

from collections.abc import Sequence
from hashlib import sha256
from typing import overload


def stored_keys(keys: list[bytes], group: int) -> Sequence[bytes]:
    return GroupKeys(keys, group) if group else keys


class GroupKeys(Sequence[bytes]):
    """Derives each key on access, since a store looks at only a few keys of a long chain."""

    def __init__(self, keys: list[bytes], group: int) -> None:
        self._keys, self._suffix = keys, bytes([group])

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        if isinstance(index, slice):
            return [self[i] for i in range(*index.indices(len(self)))]
        return sha256(self._keys[index] + self._suffix).digest()
