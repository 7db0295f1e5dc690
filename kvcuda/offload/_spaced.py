"""Host caches with room after each block, so that a whole value of a shared store fits in place."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device
from ..paged._layouts import ALIGNMENT, round_up
from ..paged._spec import Spec
from ..paged._units import Units
from ._host_cache import HostCache, _pin, _stored_bytes
from ._packing import max_spill_bytes


def spaced_host_caches(
    spec: Spec, num_blocks: int, spare_bytes: int, device: Device, packed: Sequence[bool]
) -> tuple[list[HostCache], list[NDArray[np.uint8]]]:
    """A host cache for each entry of `packed`, all over the same memory, and each block's buffer.

    Block i of every cache starts where buffer i does. A buffer holds the largest stored form of a
    block, and `spare_bytes` more. The caller orders the transfers of two caches that use one block.
    """
    largest = max(_stored_bytes(spec, p) + (max_spill_bytes(spec) if p else 0) for p in packed)
    units = Units(num_blocks, round_up(largest + spare_bytes, ALIGNMENT), (1,), (0,))
    chunks = _pin(device, units, f"{num_blocks:,} blocks")
    hosts = [HostCache.__new__(HostCache) for _ in packed]
    for host, packs in zip(hosts, packed, strict=True):
        host._adopt(spec, device, packs, chunks, units, 0)
    return hosts, [row for chunk in chunks for row in chunk.array.reshape(-1, units.unit_bytes)]
