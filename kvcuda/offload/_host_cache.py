"""Numbered blocks in pinned host memory, and what the other folders need to reach their bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..core._device import Device, DeviceLike, memory_pool_of
from ..core._integers import read_int
from ..core._memory import Pinning
from ..core._pinned import pin_fresh, require_host_room
from ..paged._spec import MAX_INDEX, Spec, format_of, require_spec
from ..paged._units import Units, host_units, read_specs
from ._descriptor import Spacing
from ._link import link_of
from ._packing import max_spill_bytes, require_mapping, require_packable, stored_layer_bytes
from ._spills import Spills

# Memory is pinned in chunks of this size, so that pinning one overlaps faulting in the next.
CHUNK_BYTES = 128 << 20


class HostCache:
    """Room for `num_blocks` blocks of a spec, for any cache layout. It starts as zeros.

    A block is in one piece: layer after layer, K then V, each [tokens, heads, head size].
    With `packed`, bfloat16 blocks are kept in about 77% of their size, without loss.
    """

    def __init__(
        self, spec: Spec, num_blocks: int, *, device: DeviceLike, packed: bool = False
    ) -> None:
        require_spec(spec, "spec")
        num_blocks = read_int(num_blocks, "num_blocks", 1, MAX_INDEX)
        units = Units(num_blocks, _stored_bytes(spec, packed), (1,), (0,))
        device = Device(device)
        if packed:
            require_mapping(device)
        self._adopt(spec, device, packed, _pin(device, units, f"{num_blocks:,} blocks"), units, 0)

    def _adopt(
        self,
        spec: Spec,
        device: Device,
        packed: bool,
        chunks: tuple[Pinning, ...],
        units: Units,
        group: int,
    ) -> None:
        """Become the view of `group`'s blocks in `chunks`, a memory that is cut into `units`."""
        self._spec, self._device, self._chunks = spec, device, chunks
        self._num_blocks, self._pinned_bytes = units.num_blocks(group), units.nbytes
        self._layer_bytes, _ = stored_layer_bytes(format_of(spec), packed)
        self._block_bytes = spec.num_layers * self._layer_bytes
        unit_blocks = units.blocks_per_unit[group]
        chunk_blocks = _units_per_chunk(units) * unit_blocks
        has_gaps = unit_blocks * self._block_bytes < units.unit_bytes
        run_blocks = unit_blocks if has_gaps else chunk_blocks
        self._spacing = Spacing(chunk_blocks, run_blocks, units.unit_bytes)
        self._spills = None
        if packed:
            self._spills = Spills(memory_pool_of(device), self._num_blocks, max_spill_bytes(spec))

    def _settle(self) -> None:
        """Release the spill memory that finished offloads reserved and did not use."""
        if self._spills:
            self._spills.settle()

    def close(self) -> None:
        """Wait for this host cache's transfers, and unpin its memory, which waits for the GPU."""
        link = link_of(self._device)
        with link.lock:  # A Mover checks `_chunks` under this lock, so `drain` misses no transfer.
            self._chunks = ()
        link.drain(self)
        if self._spills:
            self._spills.clear()
            self._device.trim()
        memory_pool_of(self._device).unpin_dropped()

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
        """The pinned bytes held, with those reserved for spills, or 0 once closed.

        Spill memory that was released is the device's spare memory, and is not counted.
        Host caches that share their memory each count all of it.
        """
        bodies = self._pinned_bytes if self._chunks else 0
        return bodies + (self._spills.nbytes if self._spills else 0)


def body_of(host: HostCache, block: int) -> NDArray[np.uint8]:
    """A view of a block's bytes, or if it is packed of its body. Waits for no transfer."""
    chunk, index = divmod(block, host._spacing.chunk_blocks)
    run, index = divmod(index, host._spacing.run_blocks)
    start = run * host._spacing.run_stride_bytes + index * host._block_bytes
    return host._chunks[chunk].array[start : start + host._block_bytes]


def stored_segments(host: HostCache, block: int) -> list[NDArray[np.uint8]]:
    """Views of a block's body and any spill: its *stored form*. Its offload must have ended."""
    spill = host._spills.array(block) if host._spills else None
    return [body_of(host, block)] if spill is None else [body_of(host, block), spill]


def segments_to_fill(host: HostCache, block: int, nbytes: int) -> list[NDArray[np.uint8]]:
    """Views into which to write a stored form of `nbytes`. No transfer may be using the body.

    The block gets a new spill, so a queued retrieve keeps the old one.
    """
    least = host._block_bytes
    most = least + (max_spill_bytes(host._spec) if host._spills else 0)
    if not least <= nbytes <= most:
        raise ValueError(f"a block has {least:,} to {most:,} bytes, not {nbytes:,}")
    spill = host._spills.replace(block, nbytes - least) if host._spills else None
    return [body_of(host, block)] if spill is None else [body_of(host, block), spill]


def spills_of(host: HostCache) -> Spills:
    """The spills of a host cache, which must be packed."""
    assert host._spills is not None
    return host._spills


def shared_host_caches(
    specs: Sequence[Spec], nbytes: int, device: DeviceLike, packed: Sequence[bool]
) -> tuple[list[HostCache], Units]:
    """A host cache for each group, all over the same memory of at most `nbytes`.

    The caller lends that memory to the groups in units, and orders the transfers of two groups
    that use one unit. Spills lie outside the memory, which is unpinned once all are closed.
    """
    specs, device = read_specs(specs), Device(device)
    sizes = [_stored_bytes(*pair) for pair in zip(specs, packed, strict=True)]
    units = host_units(sizes, read_int(nbytes, "nbytes", 0, 2**62))
    if any(packed):
        require_mapping(device)
    for group in range(len(specs)):
        read_int(
            units.num_blocks(group), f"the number of host blocks of group {group}", 1, MAX_INDEX
        )
    chunks = _pin(device, units, "the host caches")
    hosts = [HostCache.__new__(HostCache) for _ in specs]
    for group, host in enumerate(hosts):
        host._adopt(specs[group], device, packed[group], chunks, units, group)
    return hosts, units


def least_host_bytes(specs: Sequence[Spec], packed: Sequence[bool]) -> int:
    """The least `nbytes` for `shared_host_caches`: a unit of the largest block for each group."""
    pairs = zip(read_specs(specs), packed, strict=True)
    return len(specs) * max(_stored_bytes(*pair) for pair in pairs)


def _stored_bytes(spec: Spec, packed: bool) -> int:
    """The size of a block in a host cache, without its spill."""
    if packed:
        require_packable(spec)
    return spec.num_layers * stored_layer_bytes(format_of(spec), packed)[0]


def _units_per_chunk(units: Units) -> int:
    return max(1, CHUNK_BYTES // units.unit_bytes)


def _pin(device: Device, units: Units, what: str) -> tuple[Pinning, ...]:
    """Pin zeroed chunks of whole units. `what` names the memory in a MemoryError."""
    memory_pool_of(device).unpin_dropped()
    require_host_room(units.nbytes, what)
    step = _units_per_chunk(units)
    counts = (min(step, units.num_units - first) for first in range(0, units.num_units, step))
    return tuple(pin_fresh(device, [count * units.unit_bytes for count in counts]))
