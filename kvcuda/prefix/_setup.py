"""Checking a PrefixCache's caches, and making each group's block manager and host tier."""

from __future__ import annotations

from collections.abc import Sequence

from ..blocks._manager import MAX_BLOCKS, BlockManager
from ..blocks._units import UnitAllocator
from ..core._integers import read_int
from ..metrics._recorder import Recorder
from ..offload import least_host_bytes, shared_host_caches
from ..offload._packing import is_packable, require_mapping, require_packable
from ..paged._base import BlockCache, planes_of, pool_of
from ..paged._cache import PagedCache
from ..paged._planes import require_separate
from ..paged._pool import CachePool, units_of
from ..paged._units import MAX_GROUPS
from ..stores._host import HostBlocks
from ..stores._packed import PackedHostBlocks
from ._capacity import DeviceCapacity

Caches = BlockCache | CachePool | Sequence[BlockCache]

HOST_BYTES_WITH_STORE = 256 << 20
STATE_BLOCK_SIZE = 16  # Where hits may end, in a model that has only states.


def read_caches(given: Caches) -> tuple[tuple[BlockCache, ...], CachePool | None]:
    """A cache for each group, and the pool whose memory they share."""
    if isinstance(given, CachePool):
        given = given.caches
    caches = tuple(given) if isinstance(given, list | tuple) else (given,)
    checked = []
    for cache in caches:
        if not isinstance(cache, BlockCache):
            raise TypeError(
                "cache must be a PagedCache, a CachePool, or a list of PagedCaches and "
                f"StateCaches, not {type(cache)}"
            )
        read_int(cache.num_blocks, "the cache's num_blocks", 1, MAX_BLOCKS)
        checked.append(cache)
    if not 1 <= len(checked) <= MAX_GROUPS:
        raise ValueError(f"cache lists {len(checked)} caches, but must list 1 to {MAX_GROUPS}")
    if pool := next(filter(None, (pool_of(cache) for cache in checked)), None):
        if tuple(checked) != pool.caches:
            raise ValueError("the caches of a CachePool share their memory, so give the whole pool")
        return pool.caches, pool
    for i, cache in enumerate(checked):
        if cache.device is not checked[0].device:
            raise ValueError(f"cache {i} is on {cache.device}, but cache 0 on {checked[0].device}")
    if len(checked) > 1:
        require_separate([planes_of(cache) for cache in checked])
    return tuple(checked), None


def block_size_of(caches: Sequence[BlockCache]) -> int:
    sizes = {i: c.spec.block_size for i, c in enumerate(caches) if isinstance(c, PagedCache)}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{size} in cache {i}" for i, size in sizes.items())
        raise ValueError(f"paged groups must share one block_size, but it is {listed}")
    return next(iter(sizes.values()), STATE_BLOCK_SIZE)


def choose_packing(caches: Sequence[BlockCache], packed: bool) -> list[bool]:
    """Whether each group is packed. With `packed`, at least one group must be bfloat16."""
    packs = [packed and is_packable(cache.spec) for cache in caches]
    if packed:
        if not any(packs):
            require_packable(caches[0].spec)
        require_mapping(caches[0].device)
    return packs


def device_managers(
    caches: Sequence[BlockCache], pool: CachePool | None, policy: str
) -> tuple[Sequence[BlockManager], DeviceCapacity]:
    allocator = UnitAllocator(units_of(pool), policy) if pool and len(caches) > 1 else None
    managers = (
        allocator.managers if allocator else [BlockManager(c.num_blocks, policy) for c in caches]
    )
    return managers, DeviceCapacity(managers, allocator, units_of(pool).unit_bytes if pool else 0)


def read_host_bytes(
    caches: Sequence[BlockCache], packs: list[bool], host_bytes: int | None, has_store: bool
) -> int:
    least = least_host_bytes([cache.spec for cache in caches], packs)
    if host_bytes is None:
        return max(HOST_BYTES_WITH_STORE, least) if has_store else 0
    if 0 < (nbytes := read_int(host_bytes, "host_bytes", 0, 2**63 - 1)) < least:
        what = "one block" if len(caches) == 1 else "one block of each group"
        raise ValueError(f"host_bytes is {nbytes}, but {what} takes {least}")
    return nbytes


def host_tiers(
    caches: Sequence[BlockCache],
    packs: list[bool],
    nbytes: int,
    policy: str,
    recorder: Recorder | None,
) -> list[HostBlocks]:
    """Each group's host tier. The groups share `nbytes` in units, as they share a pool."""
    if not nbytes:
        return [
            HostBlocks(c, None, BlockManager(), p, recorder)
            for c, p in zip(caches, packs, strict=True)
        ]
    specs = [cache.spec for cache in caches]
    smallest = min(least_host_bytes([spec], [p]) for spec, p in zip(specs, packs, strict=True))
    nbytes = min(nbytes, MAX_BLOCKS * smallest)
    memories, units = shared_host_caches(specs, nbytes, caches[0].device, packs)
    if len(caches) > 1:
        managers = UnitAllocator(units, policy).managers
    else:
        managers = (BlockManager(memories[0].num_blocks, policy),)
    return [
        PackedHostBlocks(cache, memory, manager, recorder)
        if memory.packed
        else HostBlocks(cache, memory, manager, False, recorder)
        for cache, memory, manager in zip(caches, memories, managers, strict=True)
    ]
