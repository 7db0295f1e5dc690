"""What a cache holds, apart from its size, layout and device."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..core._dtypes import as_dtype
from ..core._integers import read_int
from ._format import FP8_DTYPES, HEAD_AXIS, BlockFormat, PlaneFormat

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import DTypeLike

CACHE_DTYPES = ("float32", "float16", "bfloat16", *FP8_DTYPES)
MAX_LAYERS = 4096
MAX_INDEX = 2**31 - 1  # Kernels count slots, and a page's bytes, in 31 bits.


@dataclass(frozen=True, init=False)
class CacheSpec:
    """What one block of KV holds.

    `v_head_dim` makes V narrower or wider than K. `latent_dim` makes it an MLA cache, which keeps
    one row of `head_dim` elements: the latent, then the rotary part. V is then that latent.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    block_size: int
    dtype: np.dtype[Any]
    v_head_dim: int
    latent_dim: int | None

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
            dtype=as_dtype(dtype).numpy,
            v_head_dim=read_int(v_head_dim, "v_head_dim", 1, MAX_INDEX),
            latent_dim=latent_dim,
        )
        if self.dtype.name not in CACHE_DTYPES:
            raise TypeError(f"dtype is {self.dtype}, but must be one of {', '.join(CACHE_DTYPES)}")
        if (layer_bytes := self._format.layer_bytes) > MAX_INDEX:
            raise ValueError(f"a block takes {layer_bytes:,} bytes a layer, over {MAX_INDEX:,}")

    @property
    def block_bytes(self) -> int:
        """The size of one block, over all layers."""
        return self._format.block_bytes

    @cached_property
    def _format(self) -> BlockFormat:
        widths = {"keys": self.head_dim, "values": 0 if self.latent_dim else self.v_head_dim}
        planes = tuple(
            PlaneFormat(0, role, self.dtype, (self.block_size, self.num_kv_heads, width), HEAD_AXIS)
            for role, width in widths.items()
            if width
        )
        is_fp8 = self.dtype.name in FP8_DTYPES
        return BlockFormat(self.num_layers, planes, self.dtype.name, self.block_size, is_fp8)


def format_of(spec: CacheSpec) -> BlockFormat:
    return spec._format
