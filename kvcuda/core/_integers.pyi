from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = Sequence[SupportsIndex] | NDArray[np.integer[Any]]

def read_int(value: SupportsIndex, name: str, least: int, most: int) -> int: ...
def ints_as_bytes(values: Integers, name: str, least: int, most: int) -> bytes: ...
