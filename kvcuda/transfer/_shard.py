"""Which of a model's layers and heads a rank holds, and which rank sends which to which."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..core._integers import read_int
from ..paged._spec import MAX_LAYERS

MAX_HEADS = 4096
MAX_RANKS = 4096


@dataclass(frozen=True, init=False)
class Shard:
    """A cache's place in a model that has `num_kv_heads` in all. MLA has one.

    Ranks hold equal runs of heads. With fewer heads than ranks, neighbours hold the same one.
    `first_layer` is the model's number for the cache's layer 0.
    """

    num_kv_heads: int
    tp_rank: int
    tp_size: int
    first_layer: int

    def __init__(
        self, num_kv_heads: int, *, tp_rank: int = 0, tp_size: int = 1, first_layer: int = 0
    ) -> None:
        heads = read_int(num_kv_heads, "num_kv_heads", 1, MAX_HEADS)
        size = read_int(tp_size, "tp_size", 1, MAX_RANKS)
        if heads % size and size % heads:
            raise ValueError(f"{heads} KV heads cannot be shared evenly among {size} ranks")
        self.__dict__.update(
            num_kv_heads=heads,
            tp_rank=read_int(tp_rank, "tp_rank", 0, size - 1),
            tp_size=size,
            first_layer=read_int(first_layer, "first_layer", 0, MAX_LAYERS - 1),
        )

    @property
    def heads(self) -> range:
        """The model's numbers for this rank's heads."""
        first = self.tp_rank * self.num_kv_heads // self.tp_size
        return range(first, first + max(1, self.num_kv_heads // self.tp_size))


class Share(NamedTuple):
    """A rectangle of the model's KV: a run of layers by a run of heads."""

    layers: range
    heads: range

    @classmethod
    def of(cls, shard: Shard, num_layers: int) -> Share:
        return cls(range(shard.first_layer, shard.first_layer + num_layers), shard.heads)

    def overlap(self, other: Share) -> Share:
        pairs = zip(self, other, strict=True)
        common = Share(*(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))
        return common if all(common) else NOTHING

    def within(self, whole: Share) -> Share:
        """This share, with layers and heads counted from the start of `whole`."""
        pairs = zip(self, whole, strict=True)
        return Share(*(range(a.start - b.start, a.stop - b.start) for a, b in pairs))

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this share in an array by layer and head."""
        return tuple(slice(part.start, part.stop) for part in self)


NOTHING = Share(range(0), range(0))


@lru_cache(1024)
def choose_senders(
    wanted: Share, rank: int, senders: tuple[tuple[str, Share], ...]
) -> Mapping[str, Share]:
    """What to take from each sender, so that all of `wanted` arrives once.

    Where several senders hold the same share, receivers spread over them by `rank`.
    """
    held, copies = dict(senders), dict[Share, list[str]]()
    for name in sorted(held):
        copies.setdefault(held[name].overlap(wanted), []).append(name)
    copies.pop(NOTHING, None)
    counts = np.zeros((len(wanted.layers), len(wanted.heads)), np.int32)
    for share in copies:
        counts[share.within(wanted).slices] += 1
    for layer, head in np.argwhere(counts != 1)[:1]:
        place = f"head {wanted.heads[head]} of layer {wanted.layers[layer]}"
        if counts[layer, head]:
            raise ValueError(f"peers that are sharded in different ways both hold {place}")
        raise ValueError(f"none of the peers holds {place}")
    chosen = {names[rank % len(names)]: share for share, names in copies.items()}
    return {name: chosen.get(name, NOTHING) for name in held}
