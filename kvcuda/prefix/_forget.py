"""`PrefixCache.forget`: dropping a block and its descendants from every tier, for good.

Whatever still has the bad KV could spread it: a sequence that publishes or is sent, or a load, a
prefetch or a write that is under way. So all of those are stopped in the same hold of the lock that
clears the GPU and the host. This process also ignores the blocks on the disk until they are gone.
"""

from __future__ import annotations

from collections.abc import Iterable

from ..blocks._key_chain import KeyChain
from ..stores._group_keys import stored_keys
from ._groups import LayerGroup
from ._tiers import CacheTiers
from ._token_chain import TokenChain

MAX_FORGOTTEN = 1 << 20  # Calls of `forget` whose keys must be ignored in a shared store.


def forget(tiers: CacheTiers, chain: TokenChain, start: int) -> None:
    """Drop the block that has the chain's token `start`, and all its descendants."""
    keys, at = chain.keys, start // chain.block_size
    with tiers.forget_lock:
        with tiers.lock:
            tiers.require_open()
            if any(len(reader.ignored) >= MAX_FORGOTTEN for reader in tiers.readers):
                raise RuntimeError(
                    f"{MAX_FORGOTTEN:,} prompts have been forgotten in the shared store already; "
                    "make a new PrefixCache, with a new model name"
                )
            tiers.collect_released()
            _stop_sequences(tiers, chain, start)
            if at == len(keys):  # A partial block has no key, so only sequences have it.
                return
            family = _forget_in_memory(tiers, keys, at)
        if tiers.shared:
            tiers.shared.distrust(_in_groups(family, tiers.groups))
        if tiers.disk:
            tiers.writers[0].flush()  # A write that was under way may include bad blocks.
            _forget_on_disk(tiers, family)
            tiers.readers[0].ignored.discard(keys[at])


def _stop_sequences(tiers: CacheTiers, chain: TokenChain, start: int) -> None:
    """Make the sequences that have the bad block stale, and fail the sends that include it."""
    for seq in tiers.sequences():
        if seq._chain.shares_token(chain, start):
            seq._mark_stale()
    for session in tiers.sessions.copy():
        session.fail_if_forgotten(chain, start)


def _forget_in_memory(tiers: CacheTiers, keys: list[bytes], at: int) -> set[bytes]:
    """Returns the keys of block `at`, and of the descendants that this process knows."""
    key, family = keys[at], set(keys[at:])
    seen: dict[int, KeyChain] = {}  # By id. Many blocks come from one chain, which may be long.

    def leads_through(chain: KeyChain) -> bool:
        """Whether a chain has the bad block. If so, its later keys are added to `family`."""
        whole = chain.whole or chain
        is_through = whole.keys[at : at + 1] == [key]
        if is_through and id(whole) not in seen:
            seen[id(whole)] = whole
            family.update(whole.keys[at:])
        return is_through

    for reader in tiers.readers:
        reader.ignore(key)
    for seq in tiers.sequences():
        leads_through(seq._chain)  # Adds the sequence's later keys to `family`.
    for writer in tiers.writers:
        writer.cut(leads_through, at)
    for group in tiers.groups:
        for manager in group.manager, group.host.manager:
            if (origins := manager.origins()) is None:
                family.update(manager.forget_family(key))
                continue
            for cached, chain in origins.items():  # Windows and states have no parents to follow.
                if leads_through(chain) and cached in family:
                    manager.forget_family(cached)
    return family


def _forget_on_disk(tiers: CacheTiers, family: set[bytes]) -> None:
    assert tiers.disk is not None
    others = tiers.groups[1:]
    # Only the first group is stored under the chain's own keys, so only its descendants on the disk
    # can add to the family.
    family.update(tiers.disk.forget(list(family)))
    if others:
        tiers.disk.forget(_in_groups(family, others))


def _in_groups(family: set[bytes], groups: Iterable[LayerGroup]) -> list[bytes]:
    return [key for group in groups for key in stored_keys(list(family), group.index)]
