"""What a paged cache and a state cache have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._copies import copy_or_zero

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..core._device import Device
    from ..core._integers import Integers
    from ..core._stream import Stream
    from ._planes import Planes
    from ._pool import CachePool, PoolMemory
    from ._spec import Spec


class BlockCache:
    """Numbered blocks of one format, on a device. A state's slot is a block too."""

    _spec: Spec
    _device: Device
    _num_blocks: int
    _null_block: int | None = None
    _planes: Planes
    _pool_memory: PoolMemory | None = None
    _fixed_scales: dict[str, NDArray[np.float32] | None]  # None for a scale that can change.

    def _copy_or_zero(self, src: Integers, dst: Integers, stream: Stream) -> None:
        """Queue a copy of block `src[i]` over `dst[i]`, or zeros where `src[i]` is -1.

        The null block may be zeroed. The caller sees to it that no block is written twice, or both
        read and written. The ids travel in the kernel's arguments, so nothing is uploaded, and
        there is one launch for every 448 pairs.
        """
        copy_or_zero(self._planes, src, dst, stream)

    @property
    def spec(self) -> Spec:
        return self._spec

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    @property
    def device(self) -> Device:
        return self._device

    @property
    def null_block(self) -> int | None:
        return self._null_block

    @property
    def _pool_of(self) -> CachePool | None:
        """The pool that this is a view of, even if the user has kept only its caches."""
        return self._pool_memory.pool() if self._pool_memory else None
