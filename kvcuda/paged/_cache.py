"""Making a paged cache, or wrapping the runtime's. `_ops` has the calls that run every step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core._device import Device, DeviceLike
from ..core._integers import read_int
from ..core._interop import device_of
from ..core._ndarray import asarray, ndarray, wrap_array
from ._base import BlockCache
from ._format import NVFP4_DTYPE
from ._layouts import array_shape, axes_of, compact_arrays, in_plain_order
from ._ops import SCALE_RANGE, CacheOps
from ._planes import Planes
from ._spec import MAX_INDEX, CacheSpec, format_of

if TYPE_CHECKING:
    from ..core._stream import StreamLike

_ROLES = "keys", "values", "key_scales", "value_scales"


class PagedCache(CacheOps, BlockCache):
    """The K and V of every layer, in blocks. Slot = block * block_size + offset.

    `null_block` reserves a block for padding, which is never written. `k_scale` and `v_scale` are
    the static scales, by which NVFP4, and fp8 without token scales, divide their values: a number,
    or an array by layer or by layer and head. A scale array on the device is read at each launch.
    """

    _spec: CacheSpec

    # `core._seal` takes `__new__` away from CacheOps, but `wrap` and pools need it to build a cache
    # in steps. That is safe: CacheOps refuses calls on a cache that is not finished.
    if not TYPE_CHECKING:
        __new__ = CacheOps.__new__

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
        key_scales: Sequence[Any] | None = None,
        value_scales: Sequence[Any] | None = None,
        stream: StreamLike = None,
    ) -> PagedCache:
        """A cache over the runtime's own arrays, one a layer.

        They may have any page, token and head strides. `values` is None for a cache with no V,
        and for MLA, which also needs `latent_dim`. With `key_scales` and `value_scales`, int8 and
        fp8 pages have a scale a token, and uint8 ones are NVFP4. `stream` is as for `asarray`.
        """
        axes = axes_of(layout)
        if values is not None and latent_dim is not None:
            raise ValueError("give either values, or for MLA values=None and a latent_dim")
        key_scales, value_scales = _unless_empty(key_scales), _unless_empty(value_scales)
        if value_scales is None and key_scales is not None and values is not None:
            raise ValueError("value_scales must be given too, since key_scales is")
        if value_scales is not None and (key_scales is None or values is None):
            raise ValueError("value_scales is given, so values and key_scales must be too")
        given = zip(_ROLES, (keys, values, key_scales, value_scales), strict=True)
        parts = {
            role: _import_layers(arrays, role, axes, stream)
            for role, arrays in given
            if arrays is not None or role == "keys"
        }
        first = parts["keys"][0]
        if first.dtype == np.int8 and key_scales is None:
            raise TypeError("keys[0] is int8, which needs key_scales; opaque rows are uint8")
        size = dict(zip(axes, first.shape, strict=True))
        is_nvfp4 = key_scales is not None and first.dtype == np.uint8
        per_element = 2 if is_nvfp4 else 1
        v_head_dim = latent_dim or 0
        if values is not None:
            v_width = parts["values"][0].shape[-1]
            v_head_dim = per_element * read_int(v_width, "the head size of values", 1, MAX_INDEX)
        spec = CacheSpec(
            len(parts["keys"]),
            size["H"],
            per_element * size["D"],
            size["N"],
            NVFP4_DTYPE if is_nvfp4 else first.dtype,
            v_head_dim=v_head_dim,
            latent_dim=latent_dim,
            window=window,
            scales=None if key_scales is None or is_nvfp4 else "token",
        )
        self = cls.__new__(cls)
        self._describe(spec, size["P"], first.device, layout, null_block)
        for role, layers in parts.items():
            if len(layers) != spec.num_layers:
                raise ValueError(f"{role} has {len(layers)} layers, but keys has {spec.num_layers}")
        arrays = [parts[plane.role][plane.layer] for plane in format_of(spec).planes]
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
        """Each layer's K, in the cache's layout. For MLA, the whole row. NVFP4's is uint8."""
        return self._keys

    @property
    def values(self) -> tuple[ndarray, ...]:
        """Each layer's V. For MLA, a view of the latent within `keys`. Empty with no V."""
        return self._values

    @property
    def key_scales(self) -> tuple[ndarray, ...]:
        """The scales that each layer's pages keep for K, or none.

        Token scales are float32, shaped as `keys` without its last axis. NVFP4's are
        float8_e4m3fn, with a last axis of head_dim / 16.
        """
        return self._key_scales

    @property
    def value_scales(self) -> tuple[ndarray, ...]:
        """The scales that each layer's pages keep for V, or none. See `key_scales`."""
        return self._value_scales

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
                raise TypeError(
                    f"{name} is {array.dtype}, but must be {plane.dtype}, since keys[0] is "
                    f"{arrays[0].dtype}"
                )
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
        """Check a static scale, and return a device array that broadcasts to [layers, heads]."""
        spec = self._spec
        if not format_of(spec).has_static_scales and not is_one(scale):
            raise ValueError(
                f"{name} is given, but only fp8 and NVFP4 have static scales, and this is "
                f"{format_of(spec).encoding}"
            )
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
        by_role = (tuple(block_format.select(role, arrays)) for role in _ROLES)
        self._keys, self._values, self._key_scales, self._value_scales = by_role
        k, v = block_format.select("keys", views), block_format.select("values", views)
        if split := self._spec.latent_dim:
            k, v = [row[..., :split] for row in k], [row[..., split:] for row in k]
            self._values = tuple(row[..., :split] for row in self._keys)
        self._bind(Planes(block_format, views), k, v, scales[0], scales[1], self._null_block)


def is_one(scale: Any) -> bool:
    return isinstance(scale, int | float | np.number) and bool(scale == 1)


def _unless_empty(scales: Sequence[Any] | None) -> Sequence[Any] | None:
    """A cache without scales has () as its `key_scales`, and that may be passed on."""
    return None if isinstance(scales, tuple) and not scales else scales


def _import_layers(arrays: Any, name: str, axes: str, stream: StreamLike) -> list[ndarray]:
    if not hasattr(arrays, "__len__") or not len(arrays):
        raise ValueError(f"{name} must hold one array a layer, but is {arrays!r}")
    layers = []
    for i, array in enumerate(arrays):
        layers.append(wrap_array(array, f"{name}[{i}]", stream))
        if layers[i].ndim != len(axes) and name in ("keys", "values"):
            raise ValueError(
                f"{name}[{i}] has shape {layers[i].shape}, but a layer is [{', '.join(axes)}]"
            )
    return layers
