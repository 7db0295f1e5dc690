from typing import final

from ..core._memory import MemoryPool
from ..core._ndarray import ndarray

@final
class SpillTable:
    def __init__(
        self, pool: MemoryPool, count: int, written: bool, shared: ndarray | None = None
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
