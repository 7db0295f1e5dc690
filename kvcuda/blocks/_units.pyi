from typing import final

from ..paged._units import Units
from ._ledger import Ledger

@final
class UnitAllocator:
    def __init__(self, units: Units, policy: str) -> None: ...
    @property
    def ledgers(self) -> tuple[Ledger, ...]: ...
    @property
    def unit_bytes(self) -> int: ...
