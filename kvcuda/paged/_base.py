"""What a paged cache and a state cache have in common."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from ..core._device import Device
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
    _fixed_scales: dict[str, NDArray[np.float32] | None]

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


def planes_of(cache: BlockCache) -> Planes:
    return cache._planes


def fixed_scales_of(cache: BlockCache) -> dict[str, NDArray[np.float32] | None]:
    """The static scales by name. One given on the device is None, as the user may rewrite it."""
    return cache._fixed_scales


def pool_of(cache: BlockCache) -> CachePool | None:
    """The pool that a cache is a view of, even if the user has kept only its caches."""
    return cache._pool_memory.pool() if cache._pool_memory else None
