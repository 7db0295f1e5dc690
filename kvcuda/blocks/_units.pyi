from typing import final

from ..paged._units import Units
from ._manager import BlockManager

@final
class UnitAllocator:
    def __init__(self, units: Units, policy: str) -> None: ...
    @property
    def managers(self) -> tuple[BlockManager, ...]: ...
    @property
    def unit_bytes(self) -> int: ...
