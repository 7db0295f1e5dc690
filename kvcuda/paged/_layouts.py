"""The order of a paged cache's axes in memory, and making arrays in that order."""

from __future__ import annotations

import math
from itertools import accumulate

from ..core._device import Device
from ..core._ndarray import ndarray, zeros
from ._format import BlockFormat, PlaneFormat

# The axes of one layer: P pages, N tokens a page, H heads, and D along a head.
LAYOUTS = {"NHD": "PNHD", "HND": "PHND", "HPND": "HPND"}
PLAIN = "NHD"  # Keeps the axes of any plane as its format has them, a state's too.
ALIGNMENT = 256


def axes_of(layout: str) -> str:
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}")
    return LAYOUTS[layout]


def axis_order(layout: str, plane: PlaneFormat) -> list[int]:
    """The axes of [blocks, *plane.shape], from the outermost in a layout to the innermost."""
    outer = ["PNHD".index(axis) for axis in axes_of(layout)]
    num_dims = 1 + len(plane.shape)
    return [axis for axis in outer if axis < num_dims] + [*range(len(outer), num_dims)]


def array_shape(layout: str, plane: PlaneFormat, num_blocks: int) -> tuple[int, ...]:
    plain = num_blocks, *plane.shape
    return tuple(plain[axis] for axis in axis_order(layout, plane))


def in_plain_order(layout: str, plane: PlaneFormat, array: ndarray) -> ndarray:
    """A view of a plane's array as [blocks, *plane.shape]."""
    order = axis_order(layout, plane)
    return array.transpose([order.index(axis) for axis in range(len(order))])


def round_up(nbytes: int, alignment: int) -> int:
    return nbytes + -nbytes % alignment


def compact_arrays(
    block_format: BlockFormat, num_blocks: int, layout: str, device: Device
) -> list[ndarray]:
    """A new, zeroed array with no gaps for each plane."""
    planes = block_format.layer_planes
    shapes = [array_shape(layout, plane, num_blocks) for plane in planes]
    rooms = [round_up(num_blocks * plane.nbytes, ALIGNMENT) for plane in planes]
    memory = zeros((block_format.num_layers, sum(rooms)), "uint8", device=device)
    return [
        layer[start:].view(plane.dtype)[: math.prod(shape)].reshape(shape)
        for layer in memory
        for plane, shape, start in zip(planes, shapes, accumulate(rooms, initial=0), strict=False)
    ]


def strided_arrays(
    block_format: BlockFormat, blocks: ndarray, layout: str, alignment: int
) -> list[ndarray]:
    """A view for each plane, into `blocks`, which has a row of bytes for each block.

    A row holds all the planes of its block, so each view has gaps between its pages.
    """
    arrays, start = [], 0
    for plane in block_format.planes:
        order = axis_order(layout, plane)
        in_memory = [0, *(axis for axis in order if axis)]
        shape = [len(blocks), *(plane.shape[axis - 1] for axis in in_memory[1:])]
        pages = blocks[:, start : start + plane.nbytes].view(plane.dtype).reshape(shape)
        arrays.append(pages.transpose([in_memory.index(axis) for axis in order]))
        start += round_up(plane.nbytes, alignment)
    return arrays
