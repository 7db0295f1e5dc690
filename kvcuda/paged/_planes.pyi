from typing import final

from ..core._ndarray import ndarray

@final
class Planes:
    def __init__(self, named: dict[str, ndarray], num_layers: int, piece_tokens: int) -> None: ...
    @property
    def views(self) -> tuple[ndarray, ...]: ...
