"""An endpoint's caches, one for each group of layers, and the place of each in the model."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np

from ..offload._packing import is_packable
from ..offload._parcel import CacheSection
from ..offload._snapshot import Snapshot
from ..paged._base import BlockCache, fixed_scales_of, planes_of
from ..paged._spec import CacheSpec, format_of
from ._protocol import Layout
from ._shard import Shard, Share

MAX_SECTIONS = 1024
SPARE_SNAPSHOTS = 2


class EndpointGroup:
    """One group's cache, with the layers and heads of the model that it holds."""

    def __init__(self, cache: BlockCache, shard: Shard) -> None:
        spec, block_format = cache.spec, format_of(cache.spec)
        self.cache, self.shard, self.share = cache, shard, Share.of(shard, spec.num_layers)
        self.is_state, self.is_packable = block_format.num_tokens is None, is_packable(spec)
        self.section = lru_cache(MAX_SECTIONS)(partial(CacheSection, planes_of(cache)))
        self.digest_scales = lru_cache(MAX_SECTIONS)(partial(_digest_scales, cache, self.share))
        self._snapshots: list[Snapshot] = []
        widths = 0, 0, 0
        if isinstance(spec, CacheSpec):
            widths = spec.head_dim, spec.v_head_dim, spec.latent_dim or 0
        place = shard.num_kv_heads, shard.tp_rank, shard.tp_size, shard.first_layer
        size = spec.num_layers, block_format.num_tokens or 1
        self.layout = Layout(block_format.encoding, *widths, *place, *size)

    def take_snapshot(self) -> Snapshot:
        """Memory for a copy of a state. Any thread may ask."""
        try:
            return self._snapshots.pop()
        except IndexError:
            return Snapshot(planes_of(self.cache))

    def give_back(self, snapshot: Snapshot) -> None:
        if len(self._snapshots) < SPARE_SNAPSHOTS:
            self._snapshots.append(snapshot)

    def close(self) -> None:
        self._snapshots.clear()


def _digest_scales(cache: BlockCache, held: Share, share: Share) -> str:
    """A digest of the share's static scales, which both ends must have for bytes to mean the same.

    It is empty if there are none, or if they are on the device and so cannot be read here.
    """
    digest = hashlib.sha256()
    if not format_of(cache.spec).has_static_scales:
        return ""
    for scale in fixed_scales_of(cache).values():
        if scale is None:
            return ""
        whole = np.broadcast_to(scale, tuple(map(len, held)))
        digest.update(whole[share.within(held).slices].tobytes())
    return digest.hexdigest()


def place_groups(
    caches: Sequence[BlockCache], given: Shard | Sequence[Shard] | None
) -> list[EndpointGroup]:
    if given is None or isinstance(given, Shard):
        if given and given.first_layer and len(caches) > 1:
            raise ValueError("each group counts its own layers, so give shard= one for each")
        shards = [_infer_shard(cache, given, len(caches) > 1) for cache in caches]
    elif isinstance(given, list | tuple) and all(isinstance(each, Shard) for each in given):
        shards = list(given)
    else:
        raise TypeError(f"shard must be a Shard, or a list with one a group, not {type(given)}")
    if len(shards) != len(caches):
        raise ValueError(f"shard has {len(shards)} entries, for {len(caches)} groups")
    return list(map(_place_group, caches, shards))


def require_same_place(groups: Sequence[EndpointGroup], shard: object) -> None:
    """Refuse an endpoint that lacks the rank or the stage of its PrefixCache's Shard, if any.

    A rank whose endpoint was given no shard would otherwise receive another rank's heads.
    """
    if not isinstance(shard, Shard):
        return
    ranks = {(group.shard.tp_rank, group.shard.tp_size) for group in groups}
    is_split = len(shard.heads) < shard.num_kv_heads
    is_other_rank = is_split and (shard.tp_rank, shard.tp_size) not in ranks
    # Each of several groups counts only its own layers, so they show no more than "not the first".
    firsts = [group.shard.first_layer for group in groups]
    is_same_stage = any(firsts) if len(groups) > 1 else firsts == [shard.first_layer]
    is_other_stage = shard.first_layer and not is_same_stage
    if is_other_rank or is_other_stage:
        raise ValueError(
            f"the sequence's PrefixCache has {shard}, but the endpoint has {groups[0].shard}; "
            "give the Endpoint that shard= too"
        )


def _infer_shard(cache: BlockCache, shard: Shard | None, has_others: bool) -> Shard:
    """A group's shard, from a single `shard` that may count the heads of another group."""
    spec = cache.spec
    heads = spec.num_kv_heads if isinstance(spec, CacheSpec) else 1
    if shard is None:
        return Shard(heads)
    if not (has_others and isinstance(spec, CacheSpec)):
        return shard
    place = {"tp_rank": shard.tp_rank, "tp_size": shard.tp_size}
    if heads == 1 and (spec.latent_dim or not spec.v_head_dim):  # All ranks hold that head.
        return Shard(1, **place)
    if heads == len(shard.heads):
        return shard
    if heads == 1 < shard.tp_size:
        raise ValueError("a group's one head may be its own or a copy, so give shard= one for each")
    return Shard(heads * shard.tp_size, **place)


def _place_group(cache: BlockCache, shard: Shard) -> EndpointGroup:
    if not isinstance(cache.spec, CacheSpec):  # How ranks split a state is the runtime's affair.
        size, first = shard.tp_size, shard.first_layer
        return EndpointGroup(
            cache, Shard(size, tp_rank=shard.tp_rank, tp_size=size, first_layer=first)
        )
    if len(shard.heads) != (heads := cache.spec.num_kv_heads):
        raise ValueError(f"{shard} holds {len(shard.heads)} heads, but the cache has {heads}")
    return EndpointGroup(cache, shard)
