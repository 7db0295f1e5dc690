"""What a block holds, as data. Copying, offload, packing and transfer all read this description.

So a new kind of page needs only new planes in its spec, and the kernels that store and read them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from collections.abc import Sequence

    import numpy as np

_Item = TypeVar("_Item")

FP8_DTYPES = "float8_e4m3fn", "float8_e5m2"
NVFP4_DTYPE = "float4_e2m1fn"
NVFP4_GROUP = 16  # The values that share a scale.
HEAD_AXIS = 1  # Of a paged plane, whose shape is [tokens, heads] or [tokens, heads, width].


@dataclass(frozen=True)
class PlaneFormat:
    """One array of a block, such as a layer's K. Tensor-parallel ranks split `split_axis`."""

    layer: int
    role: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    split_axis: int | None

    @property
    def name(self) -> str:
        return f"{self.role}[{self.layer}]"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class BlockFormat:
    """A block's planes. Every layer has the same ones as layer 0, which has `layer_planes`.

    Outside the GPU, a block is its planes in order, each compact and with no gap before the next.
    """

    num_layers: int
    layer_planes: tuple[PlaneFormat, ...]
    # What the bytes mean, beyond their shapes. Block keys and the peers' handshake include this
    # text, so the wording for an existing spec must never change.
    encoding: str
    num_tokens: int | None  # The first axis of every plane. None for a state, which has no tokens.
    has_static_scales: bool = False  # Whether values are kept divided by k_scale and v_scale.

    @cached_property
    def planes(self) -> tuple[PlaneFormat, ...]:
        """The planes of every layer, layer after layer."""
        layers = range(self.num_layers)
        return tuple(replace(plane, layer=i) for i in layers for plane in self.layer_planes)

    @cached_property
    def layer_bytes(self) -> int:
        return sum(plane.nbytes for plane in self.layer_planes)

    @cached_property
    def block_bytes(self) -> int:
        return self.num_layers * self.layer_bytes

    def select(self, role: str, by_plane: Sequence[_Item]) -> list[_Item]:
        """Given an item for each plane, return the items of one role: one a layer, or none."""
        pairs = zip(self.planes, by_plane, strict=True)
        return [item for plane, item in pairs if plane.role == role]

    def section(self, num_heads: int, num_tokens: int) -> BlockFormat:
        """The format of some heads and tokens of a paged block."""
        planes = []
        for plane in self.layer_planes:
            shape = [num_tokens, *plane.shape[1:]]
            if plane.split_axis is not None:
                shape[plane.split_axis] = num_heads
            planes.append(replace(plane, shape=tuple(shape)))
        return replace(self, layer_planes=tuple(planes), num_tokens=num_tokens)
