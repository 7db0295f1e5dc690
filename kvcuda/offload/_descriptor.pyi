from typing import NamedTuple, final

import numpy as np
from numpy.typing import NDArray

from ..core._integers import Integers
from ..core._memory import Pinning
from ..core._ndarray import ndarray
from ..paged._planes import Planes
from ._spill_table import SpillTable

class Spacing(NamedTuple):
    chunk_blocks: int
    run_blocks: int
    run_stride_bytes: int

@final
class BlockIds:
    def __init__(
        self,
        ids: Integers,
        name: str,
        num_blocks: int,
        written: bool,
        null_block: int | None = None,
    ) -> None: ...
    def __len__(self) -> int: ...
    def stamp(self, by_block: NDArray[np.int64], number: int) -> None: ...
    def latest(self, by_block: NDArray[np.int64]) -> int: ...

@final
class CopyDescriptor:
    spill_table: SpillTable | None
    def __init__(
        self,
        planes: Planes,
        blocks: BlockIds,
        host_blocks: BlockIds,
        chunks: tuple[Pinning, ...] | tuple[ndarray],
        spacing: Spacing,
        layers: range,
        layer_bytes: int,
        slice_bytes: int,
        to_cache: bool,
        packed: bool,
    ) -> None: ...
    def __len__(self) -> int: ...
