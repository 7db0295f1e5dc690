from typing import SupportsIndex, final

from ..core._device import Device, DeviceLike
from ..core._integers import Integers
from ..core._stream import StreamLike
from ._step import Step

@final
class BlockTable:
    def __init__(
        self,
        max_rows: int,
        max_blocks: int,
        block_size: int,
        *,
        device: DeviceLike,
        pad: int = 0,
        max_tokens: int | None = None,
    ) -> None: ...
    @property
    def max_rows(self) -> int: ...
    @property
    def max_blocks(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def max_tokens(self) -> int: ...
    @property
    def pad(self) -> int: ...
    @property
    def device(self) -> Device: ...
    def blocks(self, row: SupportsIndex) -> list[int]: ...
    def append(self, row: SupportsIndex, blocks: Integers) -> None: ...
    def truncate(self, row: SupportsIndex, num_blocks: SupportsIndex) -> None: ...
    def clear(self, row: SupportsIndex) -> None: ...
    def swap(self, a: SupportsIndex, b: SupportsIndex) -> None: ...
    def move(self, src: SupportsIndex, dst: SupportsIndex) -> None: ...
    def commit(
        self,
        rows: Integers,
        starts: Integers,
        counts: Integers,
        *,
        pad_rows: int | None = None,
        pad_tokens: int | None = None,
        stream: StreamLike = None,
    ) -> Step: ...
