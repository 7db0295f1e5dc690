from collections.abc import Iterable
from typing import final

from ..blocks._manager import BlockManager
from ..blocks._units import UnitAllocator

def describe_shortage(needed: int, free: int, size: int, unit: str, where: str = "") -> str: ...

@final
class DeviceCapacity:
    num_refusals: int
    def __init__(
        self, managers: Iterable[BlockManager], allocator: UnitAllocator | None, unit_bytes: int
    ) -> None: ...
    def fits(self, needed: list[int]) -> bool: ...
    def start_taking(self, group: int, needed: list[int]) -> None: ...
