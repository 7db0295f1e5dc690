from typing import final

from ..core._ndarray import ndarray

@final
class Planes:
    def __init__(self, named: dict[str, ndarray]) -> None: ...
