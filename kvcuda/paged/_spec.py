"""What a cache holds, apart from its size, layout and device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from ..core._dtypes import as_dtype
from ..core._integers import read_int
from ._format import FP8_DTYPES, HEAD_AXIS, NVFP4_DTYPE, NVFP4_GROUP, BlockFormat, PlaneFormat
from ._ops import WIDEST_HEAD

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

CACHE_DTYPES = ("float32", "float16", "bfloat16", *FP8_DTYPES, "uint8", "int8", NVFP4_DTYPE)
TOKEN_SCALE_DTYPES = "int8", "float8_e4m3fn"
MAX_LAYERS = 4096
MAX_STATE_ARRAYS = 15  # A kernel's grid has room for 65,535 planes.
MAX_STATE_DIMS = 7  # An array has 8, and the slots take one.
MAX_INDEX = 2**31 - 1  # Kernels count slots, and a page's bytes, in 31 bits.


@dataclass(frozen=True, init=False)
class CacheSpec:
    """What one block of KV holds.

    `v_head_dim` makes V narrower or wider than K, and 0 leaves it out. `latent_dim` makes it an MLA
    cache, which keeps one row of `head_dim` elements: the latent, then the rotary part. V is then
    that latent. With `window`, a token sees only itself and the `window - 1` tokens before it.
    A "uint8" cache holds opaque rows, which are never converted.

    `scales="token"` keeps a float32 scale with each token and head. "int8" needs it, and
    "float8_e4m3fn" may have it. "float4_e2m1fn" is NVFP4, which keeps a scale with each 16 values.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    dtype: np.dtype[Any]
    v_head_dim: int
    latent_dim: int | None
    window: int | None = None
    scales: str | None = None

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        block_size: int,
        dtype: DTypeLike,
        *,
        v_head_dim: int | None = None,
        latent_dim: int | None = None,
        window: int | None = None,
        scales: str | None = None,
    ) -> None:
        head_dim = read_int(head_dim, "head_dim", 1, MAX_INDEX)
        if latent_dim is not None:
            latent_dim = read_int(latent_dim, "latent_dim", 1, head_dim - 1)
            if v_head_dim not in (None, latent_dim):
                raise ValueError(f"v_head_dim is {v_head_dim}, but V is the latent of {latent_dim}")
        if v_head_dim is None:
            v_head_dim = latent_dim or head_dim
        self.__dict__.update(
            num_layers=read_int(num_layers, "num_layers", 1, MAX_LAYERS),
            num_kv_heads=read_int(num_kv_heads, "num_kv_heads", 1, MAX_INDEX),
            head_dim=head_dim,
            block_size=read_int(block_size, "block_size", 1, MAX_INDEX),
            dtype=_read_cache_dtype(dtype),
            v_head_dim=read_int(v_head_dim, "v_head_dim", 0, MAX_INDEX),
            latent_dim=latent_dim,
            window=None if window is None else read_int(window, "window", 1, MAX_INDEX),
            scales=scales,
        )
        self._check_scales()
        _check_size(self._format, "a block")

    @property
    def block_bytes(self) -> int:
        """The size of one block, over all layers, with its scales."""
        return self._format.block_bytes

    def _check_scales(self) -> None:
        name = self.dtype.name
        if self.scales is not None and self.scales != "token":
            raise ValueError(f'scales is {self.scales!r}, but must be "token" or None')
        if self.scales and name not in TOKEN_SCALE_DTYPES:
            raise ValueError(f'scales="token" is for int8 and float8_e4m3fn, but dtype is {name}')
        if not self.scales and name == "int8":
            raise TypeError('dtype is int8, which needs scales="token"; opaque rows are uint8')
        if not self.scales and name != NVFP4_DTYPE:
            return
        kind = 'scales="token"' if self.scales else name
        if self.latent_dim:
            raise ValueError(f"latent_dim is {self.latent_dim}, but MLA cannot have {kind}")
        for what, width in ("head_dim", self.head_dim), ("v_head_dim", self.v_head_dim):
            if width > WIDEST_HEAD:
                raise ValueError(f"{what} is {width}, but {kind} takes up to {WIDEST_HEAD}")
            if name == NVFP4_DTYPE and width % NVFP4_GROUP:
                raise ValueError(f"{what} is {width}, but {kind} needs a multiple of {NVFP4_GROUP}")

    @cached_property
    def _format(self) -> BlockFormat:
        def plane(role: str, dtype: DTypeLike, *width: int) -> PlaneFormat:
            shape = self.block_size, self.num_kv_heads, *width
            return PlaneFormat(0, role, np.dtype(dtype), shape, HEAD_AXIS)

        name, values, scales = self.dtype.name, [], []
        for part, width in ("key", self.head_dim), ("value", self.v_head_dim):
            if part == "value" and (self.latent_dim or not width):
                break
            if name == NVFP4_DTYPE:
                values.append(plane(f"{part}s", np.uint8, width // 2))
                scales.append(plane(f"{part}_scales", "float8_e4m3fn", width // NVFP4_GROUP))
            else:
                values.append(plane(f"{part}s", self.dtype, width))
                scales += [plane(f"{part}_scales", np.float32)] if self.scales else []
        encoding = name + (" scaled by token" if self.scales else "")
        encoding += f" with a window of {self.window}" if self.window else ""
        is_static = not self.scales and name in (*FP8_DTYPES, NVFP4_DTYPE)
        return BlockFormat(
            self.num_layers, (*values, *scales), encoding, self.block_size, is_static
        )


@dataclass(frozen=True, init=False)
class StateSpec:
    """What one sequence's recurrent state holds: in each layer, `{name: (shape, dtype)}`.

    The order of the names does not matter. `arrays` has them sorted.
    """

    num_layers: int
    arrays: Mapping[str, tuple[tuple[int, ...], np.dtype[Any]]]

    def __init__(
        self, num_layers: int, arrays: Mapping[str, tuple[Sequence[int] | int, DTypeLike]]
    ) -> None:
        if not isinstance(arrays, Mapping):
            raise TypeError(f"arrays must be a dict of name: (shape, dtype), not {type(arrays)}")
        if not 1 <= len(arrays) <= MAX_STATE_ARRAYS:
            raise ValueError(
                f"arrays has {len(arrays)} names, but must have 1 to {MAX_STATE_ARRAYS}"
            )
        checked = {name: _read_state_array(name, entry) for name, entry in arrays.items()}
        self.__dict__.update(
            num_layers=read_int(num_layers, "num_layers", 1, MAX_LAYERS),
            arrays=MappingProxyType(dict(sorted(checked.items()))),
        )
        _check_size(self._format, "a state")

    def __hash__(self) -> int:
        return hash((self.num_layers, *self.arrays.items()))

    def __reduce__(self) -> tuple[type[StateSpec], tuple[object, ...]]:
        return StateSpec, (self.num_layers, dict(self.arrays))

    def __repr__(self) -> str:
        arrays = {name: (shape, dtype.name) for name, (shape, dtype) in self.arrays.items()}
        return f"StateSpec(num_layers={self.num_layers}, arrays={arrays})"

    @property
    def block_bytes(self) -> int:
        """The size of one state, over all layers."""
        return self._format.block_bytes

    @cached_property
    def _format(self) -> BlockFormat:
        planes = tuple(
            PlaneFormat(0, name, dtype, shape, None) for name, (shape, dtype) in self.arrays.items()
        )
        listed = ", ".join(f"{p.role!a} {p.dtype.name}{list(p.shape)}" for p in planes)
        return BlockFormat(self.num_layers, planes, f"a state of {listed}", None)


Spec = CacheSpec | StateSpec


def format_of(spec: Spec) -> BlockFormat:
    return spec._format


def require_spec(spec: object, name: str) -> None:
    if not isinstance(spec, Spec):
        raise TypeError(f"{name} must be a CacheSpec or a StateSpec, not {type(spec)}")


def _read_cache_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """`as_dtype` will not do: it knows only the dtypes of arrays, and NVFP4's is not one."""
    with suppress(TypeError):
        if dtype is not None and (found := np.dtype(dtype)).name in CACHE_DTYPES and found.isnative:
            return found
    raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(CACHE_DTYPES)}")


def _check_size(block_format: BlockFormat, what: str) -> None:
    if (nbytes := block_format.layer_bytes) > MAX_INDEX:
        raise ValueError(f"{what} takes {nbytes:,} bytes a layer, over {MAX_INDEX:,}")


def _read_state_array(name: str, entry: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if not isinstance(name, str):
        raise TypeError(f"a name in arrays must be a string, not {name!r}")
    match entry:
        case [[*shape], dtype]:
            pass
        case [SupportsIndex() as size, dtype]:
            shape = [size]
        case _:
            raise TypeError(f"arrays[{name!r}] must be (shape, dtype), not {entry!r}")
    if len(shape) > MAX_STATE_DIMS:
        raise ValueError(f"{name!r} has {len(shape)} dimensions, over {MAX_STATE_DIMS}")
    sizes = (read_int(size, f"a size in the shape of {name!r}", 1, MAX_INDEX) for size in shape)
    return tuple(sizes), as_dtype(dtype, f"the dtype of {name!r}").numpy
