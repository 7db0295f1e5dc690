"""The cache of recurrent layers: one state of a fixed size a slot, however long the sequence."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._ndarray import ndarray
from ._base import BlockCache
from ._layouts import PLAIN, compact_arrays
from ._planes import Planes
from ._spec import MAX_INDEX, StateSpec, format_of


class StateCache(BlockCache):
    """`num_slots` states, which start as zeros. The runtime's kernels update them in place."""

    _spec: StateSpec

    def __init__(self, spec: StateSpec, num_slots: int, *, device: DeviceLike) -> None:
        if not isinstance(spec, StateSpec):
            raise TypeError(f"spec must be a StateSpec, not {type(spec)}")
        num_slots = read_int(num_slots, "num_slots", 1, MAX_INDEX)
        self._adopt(spec, compact_arrays(format_of(spec), num_slots, PLAIN, Device(device)))

    def __repr__(self) -> str:
        return f"StateCache({self.spec}, num_slots={self.num_slots}, device={self.device})"

    @property
    def spec(self) -> StateSpec:
        return self._spec

    @property
    def num_slots(self) -> int:
        return self._num_blocks

    @property
    def arrays(self) -> Mapping[str, tuple[ndarray, ...]]:
        """By name, each layer's array of [slots, *shape]."""
        return self._arrays

    def _adopt(self, spec: StateSpec, arrays: list[ndarray]) -> None:
        """Take an array for each plane of the spec's format."""
        block_format = format_of(spec)
        self._spec, self._device, self._num_blocks = spec, arrays[0].device, len(arrays[0])
        self._planes, self._fixed_scales = Planes(block_format, arrays), {}
        self._arrays = MappingProxyType(
            {name: tuple(block_format.select(name, arrays)) for name in spec.arrays}
        )
