"""Making a paged cache, or wrapping the runtime's. `_ops` has the calls that run every step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._interop import device_of
from ..core._ndarray import asarray, ndarray
from ._base import BlockCache
from ._layouts import array_shape, axes_of, compact_arrays, in_plain_order
from ._ops import SCALE_RANGE, CacheOps
from ._planes import Planes
from ._spec import MAX_INDEX, CacheSpec, format_of

if TYPE_CHECKING:
    from ..core._stream import StreamLike

_ROLES = "keys", "values"


class PagedCache(CacheOps, BlockCache):
    """The K and V of every layer, in blocks. Slot = block * block_size + offset.

    `null_block` reserves a block for padding, which is never written. An fp8 cache holds values
    divided by their scale: a number, or an array by layer or by layer and head. A scale array on
    the device is read at each launch.
    """

    _spec: CacheSpec

    def __init__(
        self,
        spec: CacheSpec,
        num_blocks: int,
        *,
        device: DeviceLike,
        layout: str = "NHD",
        null_block: int | None = None,
        k_scale: Any = 1.0,
        v_scale: Any = 1.0,
    ) -> None:
        if not isinstance(spec, CacheSpec):
            raise TypeError(f"spec must be a CacheSpec, not {type(spec)}")
        self._describe(spec, num_blocks, Device(device), layout, null_block)
        scales = self._read_scales(k_scale, v_scale, None)
        self._adopt(compact_arrays(format_of(spec), self.num_blocks, layout, self.device), scales)

    @classmethod
    def wrap(
        cls,
        keys: Sequence[Any],
        values: Sequence[Any] | None,
        *,
        layout: str = "NHD",
        null_block: int | None = None,
        k_scale: Any = 1.0,
        v_scale: Any = 1.0,
        latent_dim: int | None = None,
        window: int | None = None,
        stream: StreamLike = None,
    ) -> PagedCache:
        """A cache over the runtime's own arrays, one a layer.

        They may have any page, token and head strides. `values` is None for a cache with no V,
        and for MLA, which also needs `latent_dim`. `stream` is as for `asarray`.
        """
        axes = axes_of(layout)
        if values is not None and latent_dim is not None:
            raise ValueError("give either values, or for MLA values=None and a latent_dim")
        named = {"keys": keys} if values is None else {"keys": keys, "values": values}
        parts = [_import_layers(arrays, name, axes, stream) for name, arrays in named.items()]
        first = parts[0][0]
        size = dict(zip(axes, first.shape, strict=True))
        v_head_dim = latent_dim or 0
        if values is not None:
            v_head_dim = read_int(parts[1][0].shape[-1], "the head size of values", 1, MAX_INDEX)
        spec = CacheSpec(
            len(parts[0]),
            size["H"],
            size["D"],
            size["N"],
            first.dtype,
            v_head_dim=v_head_dim,
            latent_dim=latent_dim,
            window=window,
        )
        self = cls.__new__(cls)
        self._describe(spec, size["P"], first.device, layout, null_block)
        if len(parts[-1]) != spec.num_layers:
            raise ValueError(f"values has {len(parts[-1])} layers, but keys has {spec.num_layers}")
        arrays = [array for layer in zip(*parts, strict=True) for array in layer]
        self._check_arrays(arrays)
        self._adopt(arrays, self._read_scales(k_scale, v_scale, stream))
        return self

    def __repr__(self) -> str:
        return (
            f"PagedCache({self.spec}, num_blocks={self.num_blocks}, device={self.device}, "
            f"layout={self.layout!r})"
        )

    @property
    def spec(self) -> CacheSpec:
        return self._spec

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def keys(self) -> tuple[ndarray, ...]:
        """Each layer's K, in the cache's layout. For MLA, the whole row."""
        return self._keys

    @property
    def values(self) -> tuple[ndarray, ...]:
        """Each layer's V. For MLA, a view of the latent within `keys`. Empty with no V."""
        return self._values

    def _describe(
        self, spec: CacheSpec, num_blocks: int, device: Device, layout: str, null_block: int | None
    ) -> None:
        self._spec, self._device, self._layout = spec, device, layout
        axes_of(layout)
        self._num_blocks = read_int(num_blocks, "num_blocks", 1, MAX_INDEX // spec.block_size)
        if null_block is not None:
            null_block = read_int(null_block, "null_block", 0, self._num_blocks - 1)
        self._null_block = null_block

    def _check_arrays(self, arrays: list[ndarray]) -> None:
        for plane, array in zip(format_of(self._spec).planes, arrays, strict=True):
            name, shape = plane.name, array_shape(self._layout, plane, self._num_blocks)
            if array.device is not self._device:
                raise ValueError(f"{name} is on {array.device}, but keys[0] on {self._device}")
            if array.dtype != plane.dtype:
                raise TypeError(f"{name} is {array.dtype}, but keys[0] is {self._spec.dtype}")
            if array.shape != shape:
                raise ValueError(f"{name} has shape {array.shape}, but must have {shape}")

    def _read_scales(self, k_scale: Any, v_scale: Any, stream: StreamLike) -> list[ndarray]:
        self._fixed_scales = {}
        if self._spec.latent_dim or not self._spec.v_head_dim:
            if not is_one(v_scale):
                kind = "an MLA cache" if self._spec.latent_dim else "a cache with no V"
                raise ValueError(f"{kind} has one row, so it takes k_scale but no v_scale")
            return [self._read_scale(k_scale, "k_scale", stream)] * 2
        return [
            self._read_scale(k_scale, "k_scale", stream),
            self._read_scale(v_scale, "v_scale", stream),
        ]

    def _read_scale(self, scale: Any, name: str, stream: StreamLike) -> ndarray:
        """A float32 array on the device that broadcasts to [layers, heads]."""
        spec = self._spec
        if not format_of(spec).has_static_scales and not is_one(scale):
            raise ValueError(f"{name} is given, but only fp8 has scales, and this is {spec.dtype}")
        found = device_of(scale, name)
        is_fixed = found is not self._device and (found is None or found.ordinal is None)
        if is_fixed:
            try:
                with np.errstate(over="ignore"):
                    scale = np.asarray(scale, np.float32)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{name} must be a number or one array of them: {error}") from None
            low, high = SCALE_RANGE
            if (bad := scale[~((scale >= low) & (scale <= high))]).size:
                raise ValueError(f"{name} is {bad[0]}, but must be from {low:.3g} to {high:.3g}")
        array = asarray(scale, device=self._device, stream=stream)
        if array.dtype != np.float32:
            raise TypeError(f"{name} on the device is {array.dtype}, but must be float32")
        layers, heads = spec.num_layers, spec.num_kv_heads
        shape = (*array.shape, 1, 1)
        if array.ndim > 2 or shape[0] not in (1, layers) or shape[1] not in (1, heads):
            raise ValueError(
                f"{name} has shape {array.shape}, but must be a number, or have shape ({layers},) "
                f"by layer or ({layers}, {heads}) by layer and head"
            )
        self._fixed_scales[name] = scale.reshape(shape[:2]).copy() if is_fixed else None
        return array.reshape(shape[:2])

    def _adopt(self, arrays: list[ndarray], scales: list[ndarray]) -> None:
        """Take an array for each plane of the format, in the cache's layout."""
        block_format = format_of(self._spec)
        planes = block_format.planes
        views = [in_plain_order(self._layout, *pair) for pair in zip(planes, arrays, strict=True)]
        self._keys, self._values = (tuple(block_format.select(role, arrays)) for role in _ROLES)
        k, v = (block_format.select(role, views) for role in _ROLES)
        if split := self._spec.latent_dim:
            k, v = [row[..., :split] for row in k], [row[..., split:] for row in k]
            self._values = tuple(row[..., :split] for row in self._keys)
        self._bind(Planes(block_format, views), k, v, scales[0], scales[1], self._null_block)


def is_one(scale: Any) -> bool:
    return isinstance(scale, int | float | np.number) and bool(scale == 1)


def _import_layers(arrays: Any, name: str, axes: str, stream: StreamLike) -> list[ndarray]:
    if not hasattr(arrays, "__len__") or not len(arrays):
        raise ValueError(f"{name} must hold one array a layer, but is {arrays!r}")
    layers = []
    for i, array in enumerate(arrays):
        if device_of(array, f"{name}[{i}]") is None:
            raise TypeError(
                f"{name}[{i}] must be an array on a device, such as one from kv.asarray: "
                f"{type(array)} would be copied, and the writes lost"
            )
        layers.append(asarray(array, stream=stream))
        if layers[i].ndim != len(axes):
            raise ValueError(
                f"{name}[{i}] has shape {layers[i].shape}, but a layer is [{', '.join(axes)}]"
            )
    return layers
