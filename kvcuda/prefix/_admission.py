"""A sequence between `open` and the `poll` that returns it: finding its hit, and loading it.

`poll` works in rounds. In each, every rank makes a `report`, and all `decide` on the element-wise
minimum. Only such decisions change the GPU tier, so that the tier stays the same on every rank.
Loaded blocks get their keys once they have arrived on all ranks. The hit is then the longest that
the GPU tier has, which also covers timeouts and damaged blocks.
"""

from __future__ import annotations

import logging
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from functools import partial
from typing import NamedTuple

from ..blocks._key_chain import KeyChain
from ..blocks._manager import BlockRefs
from ..core._stream import Event
from ..core._threads import Task
from ._batch_sequence import BatchSequence
from ._groups import LayerGroup
from ._hit_load import HitLoad
from ._matcher import PrefixMatcher, StoreMatch
from ._tiers import CacheTiers
from ._write_through import WriteThrough

# If no other load is under way, this much of a long hit is queued first. The link then has work
# while the blocks for the rest are being taken.
HEAD_START_BYTES = 128 << 20

log = logging.getLogger("kvcuda.prefix")


class RankReport(NamedTuple):
    """One rank's view of one sequence. Depths and positions count blocks."""

    in_time: int  # 0 once the sequence's timeout has passed.
    searched: int  # 1 once the stores have nothing more to add.
    longest: int  # The deepest hit that this rank could load.
    minus_longest: int  # Gives the ranks' maximum, and so tells whether all named the same depth.
    chain_depth: int  # How far the full-attention groups match.
    arrived: int  # During a load: every block before this position has arrived.
    reachable: int  # During a load: the position of the first block that will never arrive.


class LoadPart(NamedTuple):
    """Some of one group's blocks in a load."""

    positions: list[int]
    blocks: BlockRefs
    load: HitLoad

    def position(self, index: int, end: int) -> int:
        """The position in the prompt of this part's block `index`, or `end` past its last block."""
        return self.positions[index] if index < len(self.positions) else end


class Admission:
    """Finds and loads one sequence's hit. Every call needs the lock. Loads start after `after`."""

    def __init__(
        self, tiers: CacheTiers, seq: BatchSequence, deadline: float, after: Event
    ) -> None:
        self.seq, self._tiers, self._deadline, self._after = seq, tiers, deadline, after
        chain = seq._chain
        self._matcher = PrefixMatcher(tiers.groups, chain.keys, chain.deepest_hit)
        # A damaged block or a lack of room lowers this bound.
        self._max_depth = self._matcher.limit
        # Other ranks' reports lower this bound, until the next poll.
        self._poll_max_depth = self._max_depth
        self._junction = self._num_loaded = 0
        self._num_read = Counter[str]()  # How many of the loaded blocks came from each store.
        self._target = 0  # The depth that is being loaded.
        self._device_refs: list[BlockRefs] = []  # Holds the blocks of that hit which need no load.
        self.parts: list[LoadPart] = []
        self._search: Task[StoreMatch] | None = None
        self._unsearched = deque(tiers.readers)
        self.is_decided = False
        self._match_device()
        if tiers.readers and self._matcher.longest(True, self._depth) < self._max_depth:
            self._start_search()

    @property
    def _depth(self) -> int:
        return self.seq._hit_depth

    @property
    def _is_void(self) -> bool:
        """Whether the sequence has been closed, or a `reset` or `forget` has voided its hit."""
        return self.seq._scope.ended or self.seq._is_stale()

    @property
    def tag(self) -> int:
        """A hash of the prompt, by which ranks check that they report on the same sequences."""
        chain = self.seq._chain
        return (chain.tags[-1] if chain.tags else chain.root_tag) >> 32

    def begin_poll(self) -> None:
        """Decide at once if that needs no agreement, as when the GPU has the whole hit."""
        self._poll_max_depth = self._max_depth
        if self._is_void:
            self._stop_loading()
            self.is_decided = True
        elif not self.parts:
            self._match_device()
            self.is_decided = self._depth >= self._max_depth or not self._tiers.has_slower_tiers

    def report(self) -> RankReport:
        in_time = time.monotonic() < self._deadline
        if self.parts:
            arrived = min(p.position(p.load.count_arrived(), self._target) for p in self.parts)
            reachable = min(p.position(p.load.end, self._target) for p in self.parts)
            return RankReport(in_time, 0, 0, 0, 0, arrived, reachable)
        if self._search and self._search.done():
            if error := self._search.exception():
                log.warning("a search of a store failed, so it is a miss: %s", repr(error))
            else:
                self._matcher.add(self._search.result())
            self._search = None
        longest = self._matcher.longest(True, self._depth, self._poll_max_depth)
        if longest < self._poll_max_depth:  # The host may have lost what made a search needless.
            self._start_search()
        return RankReport(
            in_time, not self._search, longest, -longest, self._matcher.chain_depth(True), 0, 0
        )

    def decide(self, agreed: RankReport, loading: set[bytes]) -> bool:
        """Act on all ranks' reports, and return whether this poll must make another round.

        `loading` has the first key of each load under way. A sequence that needs the same blocks
        waits for that load, and starts none of its own.
        """
        if self._is_void:  # By a call of another thread during this poll.
            return False
        if self.parts:
            if agreed.in_time and agreed.arrived < agreed.reachable:
                return False
            loading -= self.first_keys()
            self._end_load(agreed)
            self.is_decided = not agreed.in_time or self._depth >= self._max_depth
            return not self.is_decided
        self._junction = max(self._junction, agreed.chain_depth)
        if not agreed.in_time or agreed.longest <= self._depth:
            self.is_decided = bool(agreed.searched or not agreed.in_time)
            return False
        if agreed.longest != -agreed.minus_longest:
            # A rank that named a deeper hit may lack the window or the state for this one.
            self._poll_max_depth = agreed.longest
            return True
        return self._start_load(agreed.longest, loading)

    def first_keys(self) -> set[bytes]:
        """The key at which each part of its load begins."""
        return {self.seq._chain.keys[part.positions[0]] for part in self.parts}

    def begin_running(self) -> None:
        """Make the sequence ready, and tell every tier of its hit."""
        seq, tiers, chain = self.seq, self._tiers, self.seq._chain
        tiers.lock.begin_change()
        self._stop_loading()
        if seq._is_stale():  # Its hit is from old weights, or is forgotten.
            seq._hold_hit(0)
            self._num_loaded, self._num_read = 0, Counter()
        depth = self._depth
        after = [event for blocks in seq._groups for event in blocks.refs.wait_list]
        seq._begin(self._junction, self._matcher.limit)
        tiers.count_tokens(chain, depth, self._num_loaded, self._num_read)
        for blocks in seq._groups if depth else ():
            group, copies = blocks.group, WriteThrough(blocks.group, tiers.writers)
            if not group.is_chain:
                copies.add_checkpoint(chain, depth, True)
            else:
                copies.add_hit(blocks, chain, depth, any(self._num_read.values()))
            copies.submit(tiers.idle_stream, after)

    def _start_search(self) -> None:
        """One store at a time: a slower one is asked only for what the faster ones lack."""
        if self._unsearched and not self._search:
            reader = self._unsearched[0]
            search = partial(self._matcher.search, reader, self._matcher.chain_depth(True))
            self._search = reader.start_search(search)
            self._unsearched.popleft()

    def _match_device(self) -> None:
        if (depth := self._matcher.longest(False, self._depth)) > self._depth:
            self.seq._hold_hit(depth)
        self._junction = max(self._junction, self._matcher.chain_depth(False))

    def _find_on_device(self, depth: int) -> tuple[list[BlockRefs], list[list[int]]]:
        """By group: references to the GPU's blocks of a hit, and the positions of the others."""
        keys, found, missing = self.seq._chain.keys, [], []
        for group in self._tiers.groups:
            refs, lacking, at = group.manager.new_refs(), list[int](), group.first_needed(depth)
            while (miss := refs.match(keys, at, depth, early=True)) < depth:
                at = depth if group.is_chain else miss + 1
                lacking += range(miss, at)
            found.append(refs)
            missing.append(lacking)
        return found, missing

    def _lacks_room(self, depth: int) -> bool:
        found, missing = self._find_on_device(depth)
        fits = self._tiers.capacity.fits(list(map(len, missing)))
        self._release(found)
        return not fits

    def _start_load(self, depth: int, loading: set[bytes]) -> bool:
        """Returns whether another round is needed, because only a shorter hit has room."""
        tiers, keys, scope = self._tiers, self.seq._chain.keys, self.seq._scope
        found, missing = self._find_on_device(depth)
        counts = list(map(len, missing))
        if not any(counts) or any(lacking and keys[lacking[0]] in loading for lacking in missing):
            self._release(found)  # A later poll finds the blocks on the GPU.
            return False
        if not tiers.capacity.fits(counts):
            self._release(found)
            too_deep = bisect_left(range(depth), True, self._depth + 1, key=self._lacks_room)
            self._max_depth = self._poll_max_depth = too_deep - 1
            self.is_decided = self._depth >= self._max_depth
            return not self.is_decided
        tiers.lock.begin_change()
        self._target, self._device_refs = depth, found
        scope.ref_lists.extend(found)
        for group, positions in zip(tiers.groups, missing, strict=True):
            tiers.capacity.start_taking(group.index, counts)
            head = HEAD_START_BYTES // group.cache.spec.block_bytes
            if not (loading or self.parts) and 0 < head < len(positions):
                self._add_part(group, positions[:head]).queue_from_host(head)
                positions = positions[head:]
            if positions:
                self._add_part(group, positions)
        loading |= self.first_keys()
        return False

    def _add_part(self, group: LayerGroup, positions: list[int]) -> HitLoad:
        self.seq._scope.ref_lists.append(blocks := group.manager.new_refs())
        blocks.take(len(positions), oldest=True)  # Queued steps may still use newly freed blocks.
        keys, after = self.seq._chain.keys, [self._after, *blocks.wait_list]
        load = HitLoad(self._tiers, group, keys, positions, blocks.ids(), after, self.seq._scope)
        self.parts.append(LoadPart(positions, blocks, load))
        return load

    def _end_load(self, agreed: RankReport) -> None:
        """Give keys to the blocks that have arrived on every rank, and hold the resulting hit."""
        chain, arrived, before = self.seq._chain, agreed.arrived, self._depth
        self._tiers.lock.begin_change()
        by_group = defaultdict[int, Counter[str]](Counter)
        for part in self.parts:
            count = bisect_left(part.positions, arrived)
            by_group[part.load.group.index].update(part.load.count_read(count))
            if part.load.group.is_chain:
                _set_keys(part.blocks.split(0, count), chain, part.positions[0])
            else:
                for at in part.positions[:count]:
                    _set_keys(part.blocks.split(0, 1), chain.only(at), 0)
        if agreed.reachable < self._target:
            self._max_depth = self._poll_max_depth = agreed.reachable
        self._stop_loading()
        self._match_device()
        self._num_loaded += (uncounted := self._depth - before)
        # In the statistics, a position counts for the slowest tier from which any group read it.
        for reader in reversed(self._tiers.readers):
            tier = reader.store.tier
            count = min(max(counts[tier] for counts in by_group.values()), uncounted)
            self._num_read[tier] += count
            uncounted -= count

    def _stop_loading(self) -> None:
        for part in self.parts:
            part.load.cancel()
        self._release([*self._device_refs, *(part.blocks for part in self.parts)])
        self.parts, self._device_refs = [], []
        if self._search and self.is_decided:
            self._search.cancel()

    def _release(self, ref_lists: list[BlockRefs]) -> None:
        for refs in ref_lists:
            refs.release()
        for group in self._tiers.groups:
            group.manager.collect_released(False)


def _set_keys(refs: BlockRefs, chain: KeyChain, start: int) -> None:
    refs.set_keys(chain, start)
    refs.release()
