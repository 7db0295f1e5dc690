from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike

@final
class DType:
    @property
    def numpy(self) -> np.dtype[Any]: ...
    @property
    def itemsize(self) -> int: ...

def as_dtype(dtype: DTypeLike, name: str = "dtype") -> DType: ...
