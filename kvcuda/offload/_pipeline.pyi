from typing import final

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device
from ..core._integers import Integers
from ..core._stream import Event
from ..paged._cache import PagedCache
from ._host_cache import HostCache

@final
class Blocks:
    def __init__(
        self,
        ids: Integers,
        name: str,
        num_blocks: int,
        written: bool,
        null_block: int | None = None,
    ) -> None: ...
    def __len__(self) -> int: ...
    def stamp(self, last: NDArray[np.int64], column: int, number: int) -> list[int]: ...

@final
class Route:
    def __init__(
        self,
        cache: PagedCache,
        host: HostCache,
        blocks: Blocks,
        host_blocks: Blocks,
        slice_bytes: int,
    ) -> None: ...
    def __len__(self) -> int: ...

@final
class Pipeline:
    def __init__(self, device: Device, to_cache: bool, priority: int) -> None: ...
    def begin(self, after: list[Event]) -> Event: ...
    def reserve(self, route: Route) -> None: ...
    def reach(self, route: Route, timing: bool) -> Event: ...
    def move(self, route: Route, first_layer: int, end_layer: int, most_bytes: int) -> None: ...
