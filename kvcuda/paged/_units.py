"""Cutting one memory into equal units, each of which holds whole blocks of any one group.

A unit passes from group to group as the traffic changes, so every group should fill it well.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ._format import BlockFormat
from ._layouts import ALIGNMENT, round_up
from ._spec import Spec, require_spec

MAX_GROUPS = 16
VECTOR_BYTES = 16  # The least alignment on the device: the kernels' widest access.
DISK_ALIGNMENT = 4096  # The disk reads straight into host memory that is aligned to this.

GOOD_FILL = 0.97  # The share of a unit that every group should use.
MAX_PADDING = 0.01  # The share by which a better alignment may grow a unit.
ENOUGH_UNITS_PER_GROUP = 8  # With fewer, a group's partly used unit wastes more than padding.
MAX_LARGEST_BLOCKS = 64  # A unit holds at most this many blocks of the largest group.
# On the device a unit's size is a multiple of every group's count of blocks in it. To keep that
# common multiple small, the search tries lowering the counts by each of these shares.
COUNT_LOSSES = 0, 0.01, 0.025, 0.1, 0.5, 1


@dataclass(frozen=True)
class Units:
    """Block `first_block[g] + u * blocks_per_unit[g] + j` of group g lies wholly inside unit u."""

    num_units: int
    unit_bytes: int
    blocks_per_unit: tuple[int, ...]
    first_block: tuple[int, ...]

    def num_blocks(self, group: int) -> int:
        return self.first_block[group] + self.num_units * self.blocks_per_unit[group]

    def stride_bytes(self, group: int) -> int:
        """On the device, from one of a group's blocks to the next."""
        return self.unit_bytes // self.blocks_per_unit[group]

    @property
    def head_bytes(self) -> int:
        """The bytes before unit 0. They hold the null blocks, which overlap and end at unit 0."""
        strides = (self.stride_bytes(g) * first for g, first in enumerate(self.first_block))
        return round_up(max(strides), ALIGNMENT)

    @property
    def nbytes(self) -> int:
        return self.head_bytes + self.num_units * self.unit_bytes

    def filling(self, nbytes: int) -> Units:
        """As many of these units as fit in `nbytes`."""
        return replace(self, num_units=max(nbytes - self.head_bytes, 0) // self.unit_bytes)


def read_specs(specs: Sequence[Spec]) -> tuple[Spec, ...]:
    """Check the groups that are to share a memory."""
    if not isinstance(specs, Sequence):
        raise TypeError(f"specs must be a list with a spec for each group, not {type(specs)}")
    if not 1 <= len(specs) <= MAX_GROUPS:
        raise ValueError(f"specs has {len(specs)} groups, but must have 1 to {MAX_GROUPS}")
    for group, spec in enumerate(specs):
        require_spec(spec, f"specs[{group}]")
    return tuple(specs)


def padded_block_bytes(block_format: BlockFormat, alignment: int) -> int:
    """The size of a block whose planes each start at a multiple of `alignment`."""
    planes = block_format.layer_planes
    return block_format.num_layers * sum(round_up(plane.nbytes, alignment) for plane in planes)


def device_units(formats: Sequence[BlockFormat], first_block: Sequence[int], nbytes: int) -> Units:
    """Units in which a group's blocks are evenly spaced, so that one strided view covers them."""
    sizes = [padded_block_bytes(each, VECTOR_BYTES) for each in formats]
    alignments = [VECTOR_BYTES] * len(sizes)

    def units_of(counts: Sequence[int], sizes: Sequence[int], alignments: Sequence[int]) -> Units:
        step = math.lcm(*(n * each for n, each in zip(counts, alignments, strict=True)))
        unit_bytes = round_up(_least_unit_bytes(counts, sizes), step)
        return Units(0, unit_bytes, tuple(counts), tuple(first_block)).filling(nbytes)

    def options(span: int) -> Iterator[Units]:
        for loss in COUNT_LOSSES:
            yield units_of(
                _with_small_lcm([span // size for size in sizes], loss), sizes, alignments
            )

    best = tight = _choose(sizes, options, nbytes)
    # Raise each group's alignment to ALIGNMENT in turn, and keep that wherever it costs little.
    padded = list(sizes)
    for group, block_format in enumerate(formats):
        padded[group], alignments[group] = padded_block_bytes(block_format, ALIGNMENT), ALIGNMENT
        aligned = units_of(tight.blocks_per_unit, padded, alignments)
        if _is_affordable(aligned, tight, sizes):
            best = aligned
        else:
            padded[group], alignments[group] = sizes[group], VECTOR_BYTES
    return best


def host_units(sizes: Sequence[int], nbytes: int) -> Units:
    """Units in which a group's blocks are back to back, so that neighbours share a copy."""

    def options(span: int) -> Iterator[Units]:
        counts = tuple(span // size for size in sizes)
        yield Units(0, _least_unit_bytes(counts, sizes), counts, (0,) * len(sizes)).filling(nbytes)

    tight = _choose(sizes, options, nbytes)
    aligned = replace(tight, unit_bytes=round_up(tight.unit_bytes, DISK_ALIGNMENT)).filling(nbytes)
    return aligned if len(sizes) > 1 and _is_affordable(aligned, tight, sizes) else tight


def _choose(sizes: Sequence[int], options: Callable[[int], Iterator[Units]], nbytes: int) -> Units:
    """Try units of 1, 2, 3... of the largest block, and stop at the first that is filled well.

    `options` gives the ways to make a unit of about so many bytes. A unit grows beyond one of the
    largest block only while there are enough units.
    """
    groups = len(sizes)
    enough = ENOUGH_UNITS_PER_GROUP * groups

    def candidates(least: int) -> list[Units]:
        """Units of `least` bytes rounded up to whole blocks, of each group in turn."""
        spans = sorted({round_up(least, size) for size in sizes})
        return [units for span in spans for units in options(span)]

    def score(units: Units) -> tuple[float, float, int]:
        """The worst group's fill, less for too few units. Ties go to the smaller unit."""
        fills = _fills(units, sizes)
        return min(fills) * min(units.num_units, enough), sum(fills), -units.unit_bytes

    smallest = candidates(max(sizes))
    if not (fitting := [units for units in smallest if units.num_units >= groups]):
        least = min(replace(units, num_units=groups).nbytes for units in smallest)
        raise ValueError(
            f"{nbytes:,} bytes are too few for one block of each group, which takes {least:,}"
        )
    best = max(fitting, key=score)
    for count in range(2, min(nbytes // (enough * max(sizes)), MAX_LARGEST_BLOCKS) + 1):
        if min(_fills(best, sizes)) >= GOOD_FILL:
            break
        larger = (units for units in candidates(count * max(sizes)) if units.num_units >= enough)
        best = max([best, *larger], key=score)
    return best


def _is_affordable(aligned: Units, tight: Units, sizes: Sequence[int]) -> bool:
    """Whether padding `tight` to `aligned` costs little, and keeps a good fill and enough units."""
    was_good, is_good = (min(_fills(units, sizes)) >= GOOD_FILL for units in (tight, aligned))
    return (
        aligned.unit_bytes < tight.unit_bytes * (1 + MAX_PADDING)
        and aligned.num_units >= min(tight.num_units, ENOUGH_UNITS_PER_GROUP * len(sizes))
        and is_good == was_good
    )


def _least_unit_bytes(counts: Sequence[int], sizes: Sequence[int]) -> int:
    return max(count * size for count, size in zip(counts, sizes, strict=True))


def _fills(units: Units, sizes: Sequence[int]) -> list[float]:
    """For each group, the share of a unit that its blocks use."""
    pairs = zip(units.blocks_per_unit, sizes, strict=True)
    return [count * size / units.unit_bytes for count, size in pairs]


def _with_small_lcm(counts: Sequence[int], loss: float) -> list[int]:
    """The counts, each lowered by up to the share `loss` to have factors in common with others."""
    lowered, multiple = list(counts), 1
    # Small counts go first, since they have the fewest choices.
    for group in sorted(range(len(counts)), key=counts.__getitem__):
        slack = min(int(counts[group] * loss), counts[group] - 1)
        step = 1 << max(slack.bit_length() - 4, 0)  # So that there are at most 16 choices.
        choices = range(counts[group] // step * step, counts[group] - slack - 1, -step)
        lowered[group] = min(choices, key=partial(math.lcm, multiple))
        multiple = math.lcm(multiple, lowered[group])
    return lowered
