"""Carrying out a step's plan: publishing, giving up, taking and copying blocks.

The order matters. Windows publish first, since their old blocks may be reused in the same step.
Full-attention groups publish after new blocks are taken: a sequence that switches to a cached copy
holds a block that the plan counted as evictable.
"""

cimport cython

from ._sequence cimport NEVER_CURRENT
from ._token_chain cimport TokenChain
from ._write_through cimport WriteThrough

from ..paged._copies import copy_or_zero


@cython.final
cdef class GroupUpdate:
    """One group's part of a StepUpdate."""

    def __cinit__(self, LayerGroup group not None):
        self.group, self.copied = group, group.manager.empty_refs()
        self.sources, self.targets, self.saves = [], [], []


@cython.final
cdef class StepUpdate:
    """The changes of one `commit`, `publish` or `fork`, which holds the lock throughout."""

    def __cinit__(self, tuple groups, list writers, Stream stream):
        self.writers, self.stream, self.publishers = writers, stream, []
        self.groups = [GroupUpdate(group) for group in groups]

    cdef Event earlier_work(self):
        """An event after the earlier steps, which is recorded only if it is needed.

        Windows and pools need it, because their blocks may get a new user within this call. All
        other blocks are fenced at the end, by the event of the table's launch.
        """
        if self.before is None:
            self.before = self.stream.mark((), ())
        return self.before

    @cython.cdivision(True)
    cdef int start_at(self, BatchSequence seq, int64_t start, int64_t generation) except -1:
        """Note a start, and which blocks that lets the sequence publish."""
        seq.start = start
        cdef int64_t final = min(start, seq._chain.num_tokens), size = seq._chain.block_size
        if final >= (seq.num_published + 1) * size and seq.generation == generation:
            self.publishers.append(seq)
            self.old_depths.push_back(seq.num_published)
            self.prefetch(seq._chain.tag(seq.num_published))
            seq.num_published = final // size
        elif self.at_checkpoint and seq.num_published and seq.generation == generation:
            self.publishers.append(seq)
            self.old_depths.push_back(seq.num_published)
        return 0

    cdef void prefetch(self, uint64_t tag) noexcept:
        """Bring the policies' entries for a new key into the CPU's cache before they are needed."""
        group = (<GroupUpdate>self.groups[0]).group
        group.manager.policy.prefetch(tag)
        group.host_manager.policy.prefetch(tag)

    cdef int publish_windows(self) except -1:
        """Publish the window blocks that a hit at the new depth, or at a checkpoint, would need.

        Only those of checkpoints are also written to the slower tiers.
        """
        cdef GroupUpdate update
        cdef BatchSequence seq
        cdef WriteThrough copies
        cdef int64_t depth
        for update in self.groups:
            if update.group.is_chain or update.group.is_state:
                continue
            checkpoints = []
            for i in range(self.old_depths.size()):
                seq, old = <BatchSequence>self.publishers[i], self.old_depths[i]
                blocks = <GroupBlocks>seq._groups[update.group.index]
                for depth in seq.checkpoints:
                    if old < depth <= seq.num_published:
                        self.set_window_keys(seq, blocks, old, depth)
                        checkpoints.append((seq._chain, depth))
                self.set_window_keys(seq, blocks, old, seq.num_published)
                if self.at_checkpoint:
                    checkpoints.append((seq._chain, seq.num_published))
            if checkpoints:
                copies = WriteThrough(update.group, self.writers)
                for chain, depth in checkpoints:
                    copies.add_checkpoint(chain, depth, False)
                copies.submit(self.stream, [])
        return 0

    cdef int set_window_keys(
        self, BatchSequence seq, GroupBlocks blocks, int64_t old_depth, int64_t depth
    ) except -1:
        manager, chain = blocks.group.manager, seq._chain
        cdef int64_t at
        for at in range(max(old_depth, blocks.first_shared(depth)), depth):
            block = blocks.refs.held[at - blocks.first]
            if not manager.entries[block].frozen and manager.find(chain.keys[at]) < 0:
                manager.set_key(block, chain, at, -1, None)
                manager.fill_by(block, self.earlier_work())
        return 0

    cdef int release_blocks(self, StepPlan plan) except -1:
        """Give up blocks that have left a window, hold only rejected drafts, or stay a fork's."""
        cdef BatchSequence seq
        cdef int64_t at
        for change in plan.changes:
            seq = <BatchSequence>plan.seqs[change.index]
            blocks = <GroupBlocks>seq._groups[change.group]
            manager, held = blocks.group.manager, &blocks.refs.held
            seq.needs_row_update, blocks.unchanged = True, min(blocks.unchanged, change.kept)
            if blocks.group.is_state:
                continue
            while blocks.first + <int64_t>held.size() > change.kept + change.copies:
                self.drop(blocks.group, held.back())
                held.pop_back()
            if change.first > blocks.first:
                for at in range(change.first - blocks.first):
                    manager.policy.refresh(manager.policy_offset + held[0][at])
                    self.drop(blocks.group, held[0][at])
                held.erase(held.begin(), held.begin() + change.first - blocks.first)
                blocks.first = change.first
                self.discard_passed(seq, blocks)
        return 0

    cdef int drop(self, LayerGroup group, int32_t block) except -1:
        """Give up one block. In a pool, fence it at once: another group may take its unit next."""
        if group.manager.allocator is not None:
            return group.manager.drop(block, self.earlier_work())
        (<GroupUpdate>self.groups[group.index]).dropped.push_back(block)
        return group.manager.drop(block, None)

    cdef int discard_passed(self, BatchSequence seq, GroupBlocks blocks) except -1:
        """Free the cached blocks that its window has passed, since no hit would end there."""
        cdef int64_t passed = min(blocks.first, blocks.group.first_needed(seq.num_published))
        while blocks.num_discarded < passed:
            blocks.group.manager.discard(seq._chain.keys[blocks.num_discarded])
            blocks.num_discarded += 1
        return 0

    cdef int take(self, StepPlan plan) except -1:
        cdef GroupUpdate update
        cdef int32_t source
        for update in self.groups:
            plan.capacity.start_taking(update.group.index, plan.needed)
            for change in plan.changes:
                if change.group != update.group.index or change.end == change.kept:
                    continue
                seq = <BatchSequence>plan.seqs[change.index]
                refs, source = (<GroupBlocks>seq._groups[change.group]).refs, -1
                if change.copies:
                    source = refs.held.back()
                    update.copied.held.push_back(source)
                    refs.held.pop_back()
                for _ in range(change.kept, change.end):
                    self.take_one(update, refs, source)
                    source = -1
        for change in plan.changes:
            update, seq = self.groups[change.group], <BatchSequence>plan.seqs[change.index]
            if update.group.is_state:
                seq.has_state = True
                if not change.end:
                    self.restore_state(update, seq._groups[change.group])
        return 0

    cdef int32_t take_one(self, GroupUpdate update, BlockRefs refs, int32_t source) except -1:
        """Add a new block to `refs`, which `copy` will fill from `source`.

        A `source` of -1 zeroes a state, or a block with another group's bytes, and skips any other.
        """
        block = refs.take_one(False)
        entry = &update.group.manager.entries[block]
        if source >= 0 or entry.foreign or update.group.is_state:
            update.sources.append(source)
            update.targets.append(block)
            entry.foreign = False
        self.wait_for_fences(update.group.manager, block)
        return block

    cdef int wait_for_fences(self, BlockManager manager, int32_t block) except -1:
        """Make the stream wait for a block's earlier users. Most blocks share the same fences."""
        fences = manager.fences[block]
        if fences is not None and fences is not self.last_fences:
            for event in <tuple>fences:
                if not (<Event>event).retired:
                    self.stream.follow(event)
            self.last_fences = fences
        return 0

    cdef int restore_state(self, GroupUpdate update, GroupBlocks blocks) except -1:
        """Copy the saved state that only this sequence holds. With no room, use it in place."""
        manager, saved = update.group.manager, blocks.refs.held[0]
        if manager.num_available():
            update.copied.held.push_back(saved)
            blocks.refs.held.clear()
            self.take_one(update, blocks.refs, saved)
            return 0
        if manager.entries[saved].has_key:
            manager.drop_key(saved)
        manager.entries[saved].frozen = False
        return self.wait_for_fences(manager, saved)

    cdef int save_states(self, BatchSequence seq) except -1:
        """Copy a publisher's live states, if its start is at a checkpoint and there is room."""
        cdef GroupUpdate update
        cdef int64_t depth = seq.num_published
        if not (seq.has_state and seq.start == depth * seq._chain.block_size):
            return 0
        if not (self.at_checkpoint or seq.is_checkpoint(depth)):
            return 0
        for update in self.groups:
            if not update.group.is_state:
                continue
            manager = update.group.manager
            live = (<GroupBlocks>seq._groups[update.group.index]).refs
            key = seq._chain.keys[depth - 1]
            if manager.find(key) >= 0:
                update.saves.append((seq._chain, depth, -1))
            elif manager.num_available():
                block = self.take_one(update, update.copied, live.held[0])
                update.saves.append((seq._chain, depth, block))
        return 0

    cdef int copy(self) except -1:
        cdef GroupUpdate update
        for update in self.groups:
            if update.targets:
                copy_or_zero(update.group.planes, update.sources, update.targets, self.stream)
        return 0

    cdef int publish_blocks(self) except -1:
        """Make the publishers' new blocks hits, or switch to the copies that already are."""
        cdef BatchSequence seq
        cdef GroupBlocks blocks
        cdef int64_t at, first
        for i in range(self.old_depths.size()):
            seq = <BatchSequence>self.publishers[i]
            for blocks in seq._groups:
                if blocks.group.is_state:
                    continue
                first = blocks.first_shared(seq.num_published)
                for at in range(max(first, self.old_depths[i]), seq.num_published):
                    if not self.publish_block(seq, blocks, at):
                        seq.generation = NEVER_CURRENT
                        break
                if not blocks.group.is_chain:
                    self.discard_passed(seq, blocks)
                self.wait_for(blocks.refs)
        return 0

    cdef bint publish_block(self, BatchSequence seq, GroupBlocks blocks, int64_t at) except -1:
        """Publish one block, and return whether that was possible.

        That fails if a fork has published the same block for other tokens. One of the two sequences
        has then promised KV that it never computed.
        """
        manager, refs, key = blocks.group.manager, blocks.refs, seq._chain.keys[at]
        cdef int32_t own = refs.held[at - blocks.first], cached = manager.find(key), parent = -1
        if cached < 0:
            if manager.entries[own].has_key:
                return False
            if blocks.group.is_chain and at:
                parent = refs.held[at - 1]
            manager.set_key(own, seq._chain, at, parent, None)
            (<GroupUpdate>self.groups[blocks.group.index]).published.push_back(own)
        elif cached != own:
            if not refs.add_filled(cached, True):
                return False
            refs.held.pop_back()
            refs.held[at - blocks.first] = cached
            manager.policy.reuse(manager.policy_offset + cached)  # Recomputing it counts as a use.
            self.drop(blocks.group, own)
            seq.needs_row_update, blocks.unchanged = True, min(blocks.unchanged, at)
        return True

    cdef int wait_for(self, BlockRefs refs) except -1:
        if len(refs.wait_list):
            for event in refs.wait_list:
                self.stream.follow(event)
            del refs.wait_list[:]
        return 0

    cdef int fence_blocks(self, Event event) except -1:
        cdef GroupUpdate update
        for update in self.groups:
            manager = update.group.manager
            for block in update.published:
                manager.fill_by(block, event)
            for block in update.dropped:
                manager.fence(block, event)
        return 0

    cdef int finish(self, Event event) except -1:
        """Fence the blocks, publish the saved states, and write new blocks to the slower tiers.

        `event` follows all the work that this call has queued.
        """
        cdef GroupUpdate update
        cdef WriteThrough copies
        cdef BatchSequence seq
        cdef int32_t block
        self.fence_blocks(event)
        for update in self.groups:
            manager = update.group.manager
            for chain, depth, block in update.saves:
                key = (<TokenChain>chain).keys[depth - 1]
                if block >= 0 and manager.find(key) < 0:
                    manager.set_key(block, chain, depth - 1, -1, event)
            if not update.copied.held.empty():
                update.copied.release(event)
        for update in self.groups:
            if not (update.saves or update.group.is_chain and self.publishers):
                continue
            if not (update.saves or self.writers or update.group.host_manager.size):
                continue
            copies = WriteThrough(update.group, self.writers)
            for chain, depth, _ in update.saves:
                copies.add_checkpoint(chain, depth, False)
            for i in range(self.old_depths.size() if update.group.is_chain else 0):
                seq = <BatchSequence>self.publishers[i]
                if seq.generation != NEVER_CURRENT and self.old_depths[i] < seq.num_published:
                    blocks = seq._groups[update.group.index]
                    copies.add_chain(blocks, seq._chain, self.old_depths[i], seq.num_published)
            copies.submit(self.stream, [event])
        return 0
