"""A pool of blocks in pinned host memory."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._pinned import pin_fresh, require_host_room
from ..paged._spec import MAX_INDEX, CacheSpec
from ._link import link_of

CHUNK_BYTES = 128 << 20  # Pinned one by one, so that pinning overlaps the faulting in of others.


class HostCache:
    """Room for `num_blocks` blocks of a spec, for any cache layout. It starts as zeros.

    A block is in one piece: layer after layer, K then V, each [tokens, heads, head size].
    """

    def __init__(self, spec: CacheSpec, num_blocks: int, *, device: DeviceLike) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a CacheSpec, not {type(spec)}")
        self._spec, self._device = spec, Device(device)
        self._num_blocks = read_int(num_blocks, "num_blocks", 1, MAX_INDEX)
        self._chunk_blocks = max(1, CHUNK_BYTES // spec.block_bytes)
        self._device._pool.unpin_dropped()
        firsts = range(0, self._num_blocks, self._chunk_blocks)
        counts = (min(self._chunk_blocks, self._num_blocks - first) for first in firsts)
        require_host_room(self._num_blocks * spec.block_bytes, f"{self._num_blocks:,} blocks")
        self._chunks = tuple(pin_fresh(self._device, [n * spec.block_bytes for n in counts]))

    def _block(self, block: int) -> NDArray[np.uint8]:
        """A view of a block's bytes. It waits for nothing."""
        chunk, index = divmod(block, self._chunk_blocks)
        nbytes = self._spec.block_bytes
        return self._chunks[chunk].array[index * nbytes : (index + 1) * nbytes]

    def close(self) -> None:
        """Wait for this pool's transfers, and give back its memory, which waits for the GPU."""
        link = link_of(self._device)
        with link.lock:
            self._chunks = ()
        link.drain(self)
        self._device._pool.unpin_dropped()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"HostCache({self.spec}, num_blocks={self.num_blocks}, device={self.device})"

    @property
    def spec(self) -> CacheSpec:
        return self._spec

    @property
    def num_blocks(self) -> int:
        return self._num_blocks

    @property
    def device(self) -> Device:
        return self._device

    @property
    def nbytes(self) -> int:
        """The pinned memory that it holds: none once it is closed."""
        return sum(chunk.array.nbytes for chunk in self._chunks)
