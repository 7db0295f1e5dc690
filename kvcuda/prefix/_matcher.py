"""The longest prefix of a prompt that all groups accept at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..blocks._manager import BlockManager
from ..stores._group_keys import stored_keys
from ..stores._reader import StoreReader
from ..stores._store import ChainSpan
from ._groups import LayerGroup


class StoreMatch(NamedTuple):
    """What a store has of a prompt, by group."""

    depths: dict[int, int]  # For full-attention groups: how many leading blocks it has.
    keys: dict[int, set[bytes]]  # For windows and states: which blocks it has.


class PrefixMatcher:
    """Looks for up to `limit` blocks of `keys`. Depths count blocks.

    Only the GPU tier counts, unless `anywhere` is set. Then the host counts too, and so do the
    stores whose matches were given to `add`. All calls but `search` need the lock.
    """

    def __init__(self, groups: Sequence[LayerGroup], keys: list[bytes], limit: int) -> None:
        self._groups, self._keys, self.limit = groups, keys, limit
        self._chains = [group for group in groups if group.is_chain]
        self._others = [group for group in groups if not group.is_chain]
        self._stored = StoreMatch({}, {})

    def chain_depth(self, anywhere: bool) -> int:
        """How far the groups that attend to every token match, or 0 if there are none."""
        return min((self._depth(group, anywhere) for group in self._chains), default=0)

    def longest(self, anywhere: bool, floor: int = 0, ceiling: int | None = None) -> int:
        """The deepest hit up to `ceiling`, or `floor` if none is deeper than that.

        A window or a state at one depth implies none at a lesser one, so each group that lacks a
        block lowers the depth to that block's position, until all of them accept it.
        """
        depth = self.chain_depth(anywhere) if self._chains else self.limit
        depth = depth if ceiling is None else min(depth, ceiling)
        while depth > floor:
            accepted = min((self._accept(g, depth, anywhere) for g in self._others), default=depth)
            if accepted == depth:
                return depth
            depth = accepted
        return floor

    def search(self, reader: StoreReader[Any], known: int) -> StoreMatch:
        """Ask a store what it has, which may be slow. `known` is the `chain_depth` without it."""
        store, limit = reader.store, min(self.limit, reader.count_trusted(self._keys))
        spans = [ChainSpan(stored_keys(self._keys, g.index), known, limit) for g in self._chains]
        depths = store.reach(spans) if spans else []
        found = StoreMatch(
            dict(zip((group.index for group in self._chains), depths, strict=True)), {}
        )
        keys = self._keys[: min(max(*depths, known), limit) if spans else limit]
        for group in self._others:
            stored = store.contains(stored_keys(keys, group.index)[:])
            found.keys[group.index] = {key for key, has in zip(keys, stored, strict=True) if has}
        return found

    def add(self, found: StoreMatch) -> None:
        depths, keys = self._stored
        for group, depth in found.depths.items():
            depths[group] = max(depth, depths.get(group, 0))
        for group, new_keys in found.keys.items():
            keys[group] = new_keys | keys.get(group, set())

    def _depth(self, group: LayerGroup, anywhere: bool) -> int:
        def depth_in(manager: BlockManager) -> int:
            if group.manager.fenced:  # A Batch waits for blocks that are still being filled.
                return manager.depth(self._keys, self.limit)
            return manager.new_refs().match(self._keys, 0, self.limit)

        depth = depth_in(group.manager)
        if anywhere and depth < self.limit:
            return max(depth, depth_in(group.host.manager), self._stored.depths.get(group.index, 0))
        return depth

    def _accept(self, group: LayerGroup, depth: int, anywhere: bool) -> int:
        """`depth` if the group has all that such a hit needs, or else the next depth to try."""
        device, host = group.manager, group.host.manager
        stored = self._stored.keys.get(group.index, ())

        def has(at: int) -> bool:
            key = self._keys[at]
            return key in device or (anywhere and (key in host or key in stored))

        needed = range(depth - 1, group.first_needed(depth) - 1, -1)
        if (missing := next((at for at in needed if not has(at)), None)) is None:
            return depth
        while missing and not has(missing - 1):  # A hit always needs its own last block.
            missing -= 1
        return missing
