from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from numpy.typing import DTypeLike

from ..core._ndarray import ndarray
from ..core._stream import StreamLike
from ._planes import Planes

_Out = TypeVar("_Out")

SCALE_RANGE: tuple[float, float]
WIDEST_HEAD: int

class CacheOps:
    _planes: Planes
    def _bind(
        self,
        planes: Planes,
        k: list[ndarray],
        v: list[ndarray],
        k_scales: ndarray,
        v_scales: ndarray,
        null_block: int | None,
    ) -> None: ...
    def store(
        self,
        layer: SupportsIndex,
        k: object,
        v: object,
        slots: object,
        *,
        stream: StreamLike = None,
    ) -> None: ...
    def rotate_and_store(
        self,
        layer: SupportsIndex,
        q: object,
        k: object,
        v: object,
        slots: object,
        positions: object,
        cos_sin: object,
        *,
        q_weight: object = None,
        k_weight: object = None,
        eps: float = 1e-6,
        interleaved: bool = False,
        stream: StreamLike = None,
    ) -> None: ...
    @overload
    def gather(
        self,
        layer: SupportsIndex,
        slots: object,
        *,
        out: None = None,
        dtype: DTypeLike | None = None,
        stream: StreamLike = None,
    ) -> tuple[ndarray, ndarray | Any]: ...  # The second is None if the cache has no V.
    @overload
    def gather(
        self,
        layer: SupportsIndex,
        slots: object,
        *,
        out: Sequence[_Out],
        dtype: DTypeLike | None = None,
        stream: StreamLike = None,
    ) -> tuple[_Out, _Out]: ...
    def copy_blocks(self, src: object, dst: object, *, stream: StreamLike = None) -> None: ...
    def copy_slots(self, src: object, dst: object, *, stream: StreamLike = None) -> None: ...
    def check(self) -> None: ...
