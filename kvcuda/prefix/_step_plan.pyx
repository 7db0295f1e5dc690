"""Working out what a step would take and give up, without changing anything.

`fit` and `commit` both ask this, so they cannot disagree.
"""

cimport cython
from libc.stdint cimport uint32_t
from libcpp.unordered_set cimport unordered_set


cdef inline int64_t pair_key(int group, int32_t block) noexcept:
    return <int64_t>group << 32 | block


@cython.final
cdef class StepPlan:
    """One step's plan. BatchOps fills in and checks `seqs`, `batch` and `active` before `make`."""

    cdef int limit_tokens(self, int64_t most) except -1:
        """Drop trailing sequences until the step has at most `most` tokens."""
        cdef int32_t count = len(self.seqs)
        while self.num_tokens > most:
            count -= 1
            self.num_tokens -= self.batch[COUNTS][count]
        self.seqs = self.seqs[:count]
        while not self.active.empty() and self.active.back() >= count:
            self.active.pop_back()
        return 0

    cdef int64_t make(self, DeviceCapacity capacity, int64_t block_size, bint raising) except -1:
        """Plan the step, and return how many of its leading sequences have room.

        With `raising`, it raises CacheFullError unless all have.
        """
        cdef BatchSequence seq
        cdef GroupBlocks blocks
        cdef int64_t num_fitting = 0
        self.capacity = capacity
        self.needed.resize(capacity.num_supposed.size())
        try:
            for index in self.active:
                if not raising and capacity.fits(self.needed):
                    num_fitting = index
                seq = <BatchSequence>self.seqs[index]
                for blocks in seq._groups:
                    if blocks.group.is_state:
                        self.plan_state(index, seq, blocks)
                    else:
                        self.plan_pages(index, blocks, block_size)
            if capacity.fits(self.needed):
                return len(self.seqs)
            if raising:
                batch = (<BatchSequence>self.seqs[0]).batch
                raise capacity.refusal(self.needed, self.count_kept(), self.seqs, batch)
            return num_fitting
        finally:
            capacity.stop_supposing()

    @cython.cdivision(True)
    cdef void plan_pages(self, int32_t index, GroupBlocks blocks, int64_t block_size) noexcept:
        cdef uint32_t start = self.batch[STARTS][index], count = self.batch[COUNTS][index]
        cdef uint32_t size = block_size
        cdef const int32_t* held = blocks.refs.held.data() - blocks.first  # By position.
        cdef int32_t at, had = blocks.first + blocks.refs.held.size()
        cdef Change change = Change(index, blocks.group.index, 0, 0, 0, False)
        change.first = blocks.first if blocks.group.is_chain else blocks.group.first_live(start)
        change.end = (start + count + size - 1) // size
        change.kept = min(had, change.end)  # Later blocks hold only rejected drafts.
        for at in range(start // size, change.kept if count else 0):
            if self.is_shared(blocks, held[at]):
                change.kept, change.copies = at, at * size < start
                break
        if change.first == blocks.first and change.kept == change.end == had:
            return
        # A block that leaves the window may be published first, so it stays shared.
        for at in range(blocks.first, change.first):
            self.leave(blocks, held[at], True, False)
        for at in range(change.kept, had):
            self.leave(blocks, held[at], not (change.copies and at == change.kept), True)
        self.needed[change.group] += change.end - change.kept
        self.changes.push_back(change)

    cdef void plan_state(self, int32_t index, BatchSequence seq, GroupBlocks blocks) noexcept:
        """A first commit takes one slot, for the live state.

        It needs none if only this sequence holds the saved state of its hit, since that can become
        the live one.
        """
        if seq.has_state:
            return
        cdef Change change = Change(index, blocks.group.index, 0, 0, 1, False)
        if not blocks.refs.held.empty():
            saved, change.copies = blocks.refs.held[0], True
            self.leave(blocks, saved, False, True)
            num_leaving = self.leavers[pair_key(change.group, saved)].as_sharers
            if blocks.group.manager.entries[saved].holders == num_leaving:
                change.end = 0
        self.needed[change.group] += change.end
        self.changes.push_back(change)

    cdef bint is_shared(self, GroupBlocks blocks, int32_t block) noexcept:
        """Whether the block must be copied before a write, given the changes planned so far."""
        entry = &blocks.group.manager.entries[block]
        if entry.frozen or entry.holders == 1:
            return entry.frozen
        return entry.holders - self.leavers[pair_key(blocks.group.index, block)].as_sharers > 1

    cdef void leave(self, GroupBlocks blocks, int32_t block, bint at_once, bint as_sharer) noexcept:
        """Note that one holder would let go of the block. `Leavers` explains the two flags."""
        references = blocks.group.manager.entries[block].references
        if at_once and references == 1:
            self.capacity.suppose_free(blocks.group.index, block)
            return
        leavers = &self.leavers[pair_key(blocks.group.index, block)]
        leavers.at_once += at_once
        leavers.as_sharers += as_sharer
        if at_once and leavers.at_once == references:
            self.capacity.suppose_free(blocks.group.index, block)

    cdef vector[int64_t] count_kept(self) noexcept:
        """By group, the distinct blocks that the step's sequences would hold in an empty cache."""
        cdef unordered_map[int64_t, Change] changes
        cdef unordered_set[int64_t] seen
        cdef vector[int64_t] counts = vector[int64_t](self.needed.size())
        cdef GroupBlocks blocks
        cdef int64_t at, first, end
        for change in self.changes:
            changes[pair_key(change.group, change.index)] = change
        for index in range(len(self.seqs)):
            for blocks in (<BatchSequence>self.seqs[index])._groups:
                group = blocks.group.index
                first, end = blocks.first, blocks.first + blocks.refs.held.size()
                if changes.count(pair_key(group, index)):
                    change = changes[pair_key(group, index)]
                    first, end = change.first, change.kept
                    # In an empty cache, only a published block would be kept beside its copy.
                    if change.copies and not blocks.group.is_state:
                        source = blocks.refs.held[end - blocks.first]
                        end += blocks.group.manager.entries[source].frozen
                for at in range(first, end):
                    block = blocks.refs.held[at - blocks.first]
                    counts[group] += seen.insert(pair_key(group, block)).second
        return counts
