"""A pool of blocks in pinned host memory."""

from __future__ import annotations

from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._pinned import pin_fresh, require_host_room
from ..paged._spec import MAX_INDEX, Spec, format_of, require_spec
from ._link import link_of
from ._packing import max_spill_bytes, require_mapping, require_packable, stored_layer_bytes
from ._spills import Spills

CHUNK_BYTES = 128 << 20  # Pinned one by one, so that pinning overlaps the faulting in of others.


class HostCache:
    """Room for `num_blocks` blocks of a spec, for any cache layout. It starts as zeros.

    A block is in one piece: layer after layer, K then V, each [tokens, heads, head size].
    With `packed`, bfloat16 blocks are kept in about 77% of their size, without loss.
    """

    def __init__(
        self, spec: Spec, num_blocks: int, *, device: DeviceLike, packed: bool = False
    ) -> None:
        require_spec(spec, "spec")
        self._spec, self._device = spec, Device(device)
        self._num_blocks = read_int(num_blocks, "num_blocks", 1, MAX_INDEX)
        self._spills = None
        if packed:
            require_packable(spec)
            require_mapping(self._device)
        self._layer_bytes, _ = stored_layer_bytes(format_of(spec), packed)
        self._block_bytes = spec.num_layers * self._layer_bytes
        self._chunk_blocks = max(1, CHUNK_BYTES // self._block_bytes)
        self._device._pool.unpin_dropped()
        firsts = range(0, self._num_blocks, self._chunk_blocks)
        counts = (min(self._chunk_blocks, self._num_blocks - first) for first in firsts)
        require_host_room(self._num_blocks * self._block_bytes, f"{self._num_blocks:,} blocks")
        if packed:
            self._spills = Spills(self._device._pool, self._num_blocks, max_spill_bytes(spec))
        self._chunks = tuple(pin_fresh(self._device, [n * self._block_bytes for n in counts]))

    def _body(self, block: int) -> NDArray[np.uint8]:
        """A view of a block's bytes, or of its body. It waits for nothing."""
        chunk, index = divmod(block, self._chunk_blocks)
        nbytes = self._block_bytes
        return self._chunks[chunk].array[index * nbytes : (index + 1) * nbytes]

    def _pieces(self, block: int) -> list[NDArray[np.uint8]]:
        """Views of a block whose offload has ended. End to end, they are its stored form."""
        spill = self._spills.array(block) if self._spills else None
        return [self._body(block)] if spill is None else [self._body(block), spill]

    def _room(self, block: int, nbytes: int) -> list[NDArray[np.uint8]]:
        """Views that take a stored form of `nbytes`, once no transfer is using the body.

        The spill is new, so queued work keeps the one that it was given.
        """
        least = self._block_bytes
        most = least + (max_spill_bytes(self._spec) if self._spills else 0)
        if not least <= nbytes <= most:
            raise ValueError(f"a block has {least:,} to {most:,} bytes, not {nbytes:,}")
        if self._spills:
            self._spills.replace(block, nbytes - least)
        return self._pieces(block)

    def _settle(self) -> None:
        """Give back what the offloads that have ended had reserved, and did not use."""
        if self._spills:
            self._spills.settle()

    def _drop_spill(self, block: int) -> None:
        self._room(block, self._block_bytes)

    def close(self) -> None:
        """Wait for this pool's transfers, and give back its memory, which waits for the GPU."""
        link = link_of(self._device)
        with link.lock:
            self._chunks = ()
        link.drain(self)
        if self._spills:
            self._spills.clear()
            self._device.trim()
        self._device._pool.unpin_dropped()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        packed = ", packed=True" if self.packed else ""
        return f"HostCache({self.spec}, num_blocks={self.num_blocks}, device={self.device}{packed})"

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
    def packed(self) -> bool:
        return self._spills is not None

    @property
    def nbytes(self) -> int:
        """The pinned memory that it holds, reservations included: none once it is closed.

        What a packed pool has given back is the device's spare memory, and is not counted.
        """
        bodies = self._num_blocks * self._block_bytes if self._chunks else 0
        return bodies + (self._spills.nbytes if self._spills else 0)
