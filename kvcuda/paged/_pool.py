"""One memory for all of a model's groups of layers. `_units` says how it is cut up."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._ndarray import zeros
from ._cache import PagedCache, is_one
from ._layouts import ALIGNMENT, PLAIN, axes_of, strided_arrays
from ._spec import MAX_INDEX, CacheSpec, Spec, format_of
from ._states import StateCache
from ._units import VECTOR_BYTES, Units, device_units, padded_block_bytes, read_specs

ScalesByGroup = Sequence[Any] | Mapping[int, Any] | None


class CachePool:
    """At most `nbytes` of zeroed memory, with a cache for each spec. Every cache covers all of it.

    So one group's blocks overlap the others', and a `PrefixCache` decides who has which. Static
    scales are given by group: in a list with None for the others, or in a dict.
    """

    def __init__(
        self,
        specs: Sequence[Spec],
        nbytes: int,
        *,
        device: DeviceLike,
        layout: str = "NHD",
        k_scale: ScalesByGroup = None,
        v_scale: ScalesByGroup = None,
    ) -> None:
        specs = read_specs(specs)
        axes_of(layout)
        scales = _read_scales(specs, k_scale=k_scale, v_scale=v_scale)
        units = _choose_units(specs, read_int(nbytes, "nbytes", 0, 2**60))
        self._open(PoolMemory(specs, units, Device(device), layout, scales))

    def __repr__(self) -> str:
        specs = [cache.spec for cache in self.caches]
        return f"CachePool({specs}, nbytes={self.nbytes}, device={self.device})"

    @property
    def caches(self) -> tuple[PagedCache | StateCache, ...]:
        """A PagedCache or a StateCache for each spec. Their arrays are views with gaps."""
        return self._caches

    @property
    def nbytes(self) -> int:
        """The bytes that the pool allocated, which may be fewer than it was offered."""
        return self._units.nbytes

    @property
    def device(self) -> Device:
        return self._caches[0].device

    def _open(self, memory: PoolMemory) -> None:
        self._units, self._caches = memory.units, memory.caches()
        memory.last_pool = weakref.ref(self)


class PoolMemory:
    """A pool's memory. Its caches hold this, since holding the pool would be a reference cycle.

    A user may keep some caches and drop the pool. They still share memory, and a PrefixCache must
    know that, so `pool()` rebuilds the CachePool and any dropped caches.
    """

    last_pool: weakref.ref[CachePool]

    def __init__(
        self,
        specs: tuple[Spec, ...],
        units: Units,
        device: Device,
        layout: str,
        scales: list[dict[str, Any]],
    ) -> None:
        self.units, self._specs, self._layout, self._scales = units, specs, layout, scales
        self._bytes = zeros(units.nbytes, "uint8", device=device)
        self._alive: weakref.WeakValueDictionary[int, PagedCache | StateCache]
        self._alive = weakref.WeakValueDictionary()

    def pool(self) -> CachePool:
        if (pool := self.last_pool()) is None:
            pool = CachePool.__new__(CachePool)
            pool._open(self)
        return pool

    def caches(self) -> tuple[PagedCache | StateCache, ...]:
        return tuple(self._alive.get(g) or self._new_cache(g) for g in range(len(self._specs)))

    def _new_cache(self, group: int) -> PagedCache | StateCache:
        spec, units, block_format = self._specs[group], self.units, format_of(self._specs[group])
        stride, first = units.stride_bytes(group), units.first_block[group]
        # A null block lies just before unit 0, so a view that has one starts a stride earlier.
        blocks = self._bytes[units.head_bytes - first * stride :].reshape(-1, stride)
        is_roomy = not stride % ALIGNMENT and padded_block_bytes(block_format, ALIGNMENT) <= stride
        layout = self._layout if isinstance(spec, CacheSpec) else PLAIN
        arrays = strided_arrays(
            block_format, blocks, layout, ALIGNMENT if is_roomy else VECTOR_BYTES
        )
        cache: PagedCache | StateCache
        if isinstance(spec, CacheSpec):
            cache = PagedCache.__new__(PagedCache)
            cache._describe(spec, len(blocks), blocks.device, layout, 0 if first else None)
            cache._adopt(arrays, cache._read_scales(**self._scales[group], stream=None))
        else:
            cache = StateCache.__new__(StateCache)
            cache._adopt(spec, arrays)
        cache._pool_memory, self._alive[group] = self, cache
        return cache


def units_of(pool: CachePool) -> Units:
    return pool._units


def _choose_units(specs: tuple[Spec, ...], nbytes: int) -> Units:
    paged = {group: spec for group, spec in enumerate(specs) if isinstance(spec, CacheSpec)}
    if len({spec.block_size for spec in paged.values()}) > 1:
        sizes = ", ".join(f"{spec.block_size} in specs[{g}]" for g, spec in paged.items())
        raise ValueError(f"paged groups must share one block_size, but it is {sizes}")
    # A window's table is padded with a zeroed block that is never written.
    has_window = any(spec.window for spec in paged.values())
    first_block = [int(has_window and group in paged) for group in range(len(specs))]
    units = device_units([format_of(spec) for spec in specs], first_block, nbytes)
    for group, spec in enumerate(specs):
        if (slots := units.num_blocks(group) * (format_of(spec).num_tokens or 1)) > MAX_INDEX:
            raise ValueError(
                f"{nbytes:,} bytes would give specs[{group}] {slots:,} slots, over {MAX_INDEX:,}"
            )
    return units


def _read_scales(specs: tuple[Spec, ...], **given: ScalesByGroup) -> list[dict[str, Any]]:
    """Each group's `k_scale` and `v_scale`, for its cache to check."""
    scales: list[dict[str, Any]] = [dict.fromkeys(given, 1.0) for _ in specs]
    for name, by_group in given.items():
        if not (by_group is None or isinstance(by_group, Mapping | list | tuple)):
            raise TypeError(f"{name} must be a list or a dict by group, not {type(by_group)}")
        if isinstance(by_group, Sequence):
            if len(by_group) != len(specs):
                raise ValueError(f"{name} has {len(by_group)} entries, for {len(specs)} groups")
            by_group = dict(enumerate(by_group))
        for group, scale in (by_group or {}).items():
            group = read_int(group, f"a group in {name}", 0, len(specs) - 1)
            if scale is None or is_one(scale):
                continue
            if not (block_format := format_of(specs[group])).has_static_scales:
                raise ValueError(
                    f"{name}[{group}] is given, but only fp8 and NVFP4 have static scales, and "
                    f"that group is {block_format.encoding}"
                )
            scales[group][name] = scale
    return scales
