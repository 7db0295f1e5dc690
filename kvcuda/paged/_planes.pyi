from collections.abc import Sequence
from typing import final

from ..core._ndarray import ndarray
from ._format import BlockFormat

def require_separate(caches: Sequence[Planes]) -> None: ...

@final
class Planes:
    def __init__(
        self, block_format: BlockFormat, views: Sequence[ndarray], *, by_slot: bool = False
    ) -> None: ...
    @property
    def format(self) -> BlockFormat: ...
    @property
    def views(self) -> tuple[ndarray, ...]: ...
    def spans(self) -> list[tuple[int, int]]: ...
