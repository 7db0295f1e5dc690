from typing import final

from ..core._device import Device
from ..core._memory import Pool
from ..core._ndarray import ndarray
from ..paged._spec import CacheSpec

MAX_LAYER_BYTES: int
MAX_PACKED_BYTES: int

def require_packable(spec: CacheSpec) -> None: ...
def require_mapping(device: Device) -> None: ...
def body_bytes(spec: CacheSpec) -> int: ...
def max_spill_bytes(spec: CacheSpec) -> int: ...

@final
class Spillway:
    def __init__(
        self, pool: Pool, count: int, written: bool, shared: ndarray | None = None
    ) -> None: ...
    @property
    def nbytes(self) -> int: ...
