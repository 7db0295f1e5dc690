"""What an operator watches: `PrefixCache.stats`, and the same numbers for Prometheus."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..blocks._manager import BlockManager
from ..metrics._sources import Reading, Series
from ._tiers import CacheTiers

BLOCKS = Series("prefix_blocks", "Blocks that are held, cached or free", ("tier", "group", "state"))
EVICTIONS = Series("prefix_evictions", "Blocks dropped to make room", ("tier", "group"), True)
REFUSALS = Series("prefix_refusals", "Calls that raised CacheFullError", (), True)
DISK_BYTES = Series("prefix_disk_bytes", "The size of all the blocks in the disk's folder")
# Not a counter, since it falls when a block is written after all.
DROPPED = Series("prefix_dropped_writes", "Published blocks that a store lacks", ("tier",))
SHARED_ERRORS = Series("prefix_shared_errors", "Failed calls and damaged values", (), True)


@dataclass(frozen=True)
class BlockStats:
    """One group's blocks in one tier. Groups that share memory each count its free part."""

    tier: str  # "device" or "host".
    group: int
    held: int  # In use by a sequence or a transfer.
    cached: int  # Kept only for hits, and so evicted when room is needed.
    free: int
    evictions: int


class _WithBlocks:
    """Keeps `blocks` out of `vars` and `asdict`, which programs take for a flat table of counts."""

    __slots__ = ("_blocks",)

    @property
    def blocks(self) -> tuple[BlockStats, ...]:
        """Each group on the device, and then each on the host."""
        return getattr(self, "_blocks", ())

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_blocks": self.blocks}

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PrefixStats(_WithBlocks):
    """The tokens of all opened prompts by where their KV was, and the state of each tier.

    Two are equal if their tokens and their dropped writes are.
    """

    device_tokens: int
    host_tokens: int
    disk_tokens: int
    missed_tokens: int
    dropped_writes: int  # Published blocks that have not reached a store, once for each store.
    shared_tokens: int = 0
    dropped_shared_writes: int = 0  # The shared store's part of `dropped_writes`.
    shared_errors: int = field(default=0, compare=False)
    refusals: int = field(default=0, compare=False)
    disk_bytes: int = field(default=0, compare=False)  # As of this process's last change there.
    disk_evictions: int = field(default=0, compare=False)


def read_stats(tiers: CacheTiers) -> PrefixStats:
    disk, shared = tiers.disk, tiers.shared
    with tiers.lock.even_if_broken:
        tiers.collect_released()
        blocks = [_count_blocks("device", group.index, group.manager) for group in tiers.groups]
        hosts = [group for group in tiers.groups if group.host.manager.size]
        blocks += [_count_blocks("host", group.index, group.host.manager) for group in hosts]
        dropped = {writer.store.tier: writer.num_dropped for writer in tiers.writers}
        stats = PrefixStats(
            device_tokens=tiers.tokens["device"],
            host_tokens=tiers.tokens["host"],
            disk_tokens=tiers.tokens["disk"],
            shared_tokens=tiers.tokens["shared"],
            missed_tokens=tiers.tokens["missed"],
            dropped_writes=sum(dropped.values()),
            dropped_shared_writes=dropped.get("shared", 0),
            shared_errors=shared.caller.num_errors if shared else 0,
            refusals=tiers.capacity.num_refusals,
            disk_bytes=disk.last_nbytes if disk else 0,
            disk_evictions=disk.num_evictions if disk else 0,
        )
    object.__setattr__(stats, "_blocks", tuple(blocks))
    return stats


def sample_stats(tiers: CacheTiers) -> Iterator[Reading]:
    stats = read_stats(tiers)
    for blocks in stats.blocks:
        where = blocks.tier, str(blocks.group)
        for state in "held", "cached", "free":
            yield Reading(BLOCKS, (*where, state), getattr(blocks, state))
        yield Reading(EVICTIONS, where, blocks.evictions)
    yield Reading(REFUSALS, (), stats.refusals)
    if tiers.disk:
        yield Reading(DISK_BYTES, (), stats.disk_bytes)
        yield Reading(EVICTIONS, ("disk", "all"), stats.disk_evictions)
        yield Reading(DROPPED, ("disk",), stats.dropped_writes - stats.dropped_shared_writes)
    if tiers.shared:
        yield Reading(DROPPED, ("shared",), stats.dropped_shared_writes)
        yield Reading(SHARED_ERRORS, (), stats.shared_errors)


def _count_blocks(tier: str, group: int, manager: BlockManager) -> BlockStats:
    return BlockStats(tier, group, *manager.census(), manager.num_evictions)
