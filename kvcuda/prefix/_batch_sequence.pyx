"""The sequences of a Batch."""

cimport cython

from ._groups cimport GroupBlocks

from ._token_chain import NewTokens


@cython.final
cdef class BatchSequence(Sequence):
    """A Sequence with a row of a Batch, whose `commit` gives it blocks."""

    def __del__(self):
        self.leave_row()

    @property
    def num_cached(self):
        """The leading tokens whose KV was found, or has been received."""
        return max(self._hit_depth * self._chain.block_size, self.num_received)

    @property
    def blocks(self):
        """Its block ids by position, in the first group. Blocks given up show as padding."""
        cdef GroupBlocks blocks = self._groups[0]
        return [blocks.group.pad] * blocks.first + blocks.refs.ids()

    @property
    def stops(self):
        """The positions at which a chunk should end, so that recurrent states are saved."""
        if not any([(<GroupBlocks>blocks).group.is_state for blocks in self._groups]):
            return []
        positions = {n * self._chain.block_size for n in self.checkpoints}
        return sorted([position for position in positions if position > self.num_cached])

    def extend(self, tokens, *, extras_at=None):
        """Like `batch.extend`, with `extras_at`. No block changes, so it returns `len(blocks)`."""
        self.require_ready()
        self._chain.add(NewTokens(tokens, extras_at))
        cdef GroupBlocks blocks = self._groups[0]
        return blocks.first + blocks.refs.held.size()

    def truncate(self, num_tokens):
        raise ValueError(
            "the tokens of a Batch's sequence are final; to reject drafts, commit a smaller start"
        )

    def publish(self, num_tokens):
        """Count `num_tokens` as a start, without a step. Queue all work on the last step first."""
        self.require_ready()
        self.batch._publish(self, num_tokens)

    def fork(self):
        """Another sequence that goes on from here, in a row of its own. It is ready at once."""
        self.require_ready()
        return self.batch._fork(self)

    def close(self, label=None):
        """Give the row and the blocks up. It publishes nothing, and may be called again."""
        if self.is_closed:
            return
        self.set_label(label)
        self.is_closed = True
        self.end_soon()

    def _end(self):
        """The rest of `close`. Needs the lock."""
        self.leave_row()
        self.release_blocks()
        self._end_unheld_blocks()
        if self.num_published > self._hit_depth and not self._is_stale():
            self.tiers.add_resume_point(self._chain, self.num_published, self.ending)

    def _end_unheld_blocks(self):
        """Tell the eviction policies that the request has ended, for blocks that it does not hold.

        Those are the host's copies, and the windows and states from which its prompt or its next
        turn would resume. Needs the lock.
        """
        cdef GroupBlocks blocks
        keys, depth = self._chain.keys, self.num_published
        for blocks in self._groups:
            group = blocks.group
            if group.is_chain:
                group.host_manager.end_use(keys, 0, depth, self.ending)
                continue
            for end in min(self.checkpoints[1], depth), depth:
                group.manager.end_use(keys, group.first_needed(end), end, self.ending)
                group.host_manager.end_use(keys, group.first_needed(end), end, self.ending)

    def _hold_hit(self, int64_t depth):
        """Hold the blocks of a hit of `depth`, which the GPU must have. Needs the lock."""
        cdef GroupBlocks blocks
        cdef int64_t first
        for blocks in self._groups:
            refs, first = blocks.refs, blocks.group.first_needed(depth)
            if blocks.group.is_chain and depth >= self._hit_depth:
                refs.match(self._chain.keys, self._hit_depth, depth, True)
            else:
                refs.split(0).release()
                refs.match(self._chain.keys, first, depth, True)
            blocks.first = blocks.num_discarded = 0 if blocks.group.is_state else first
        self._hit_depth = depth

    def _begin(self, int64_t junction, int64_t resume):
        """Get ready to run from the hit that it holds, with these checkpoints. Needs the lock."""
        cdef GroupBlocks blocks
        for blocks in self._groups:
            blocks.refs.count_hits()
            for event in dict.fromkeys(blocks.refs.wait_list):
                self._scope.stream.follow(event)
            del blocks.refs.wait_list[:]
        self.checkpoints[0], self.checkpoints[1] = junction, resume
        self.num_published, self.is_ready = self._hit_depth, True
        self.start = self.end = self.num_cached

    @cython.cdivision(True)
    cdef void find_quiet_range(self) noexcept:
        """Work out which next steps would be quiet, after a commit.

        Only a commit that wrote tokens has made sure that the last block is not shared. So no step
        is quiet after an empty one.
        """
        cdef int64_t size = self._chain.block_size
        cdef int64_t before = (self.num_published + 1) * size
        for i in range(len(self._groups)):
            blocks = <GroupBlocks>self._groups[i]
            before = min(before, blocks.group.first_start_past(blocks.first))
        self.quiet_before = min(before, <int64_t>self.end + size) if self.start < self.end else 0
        self.quiet_above = (self.end - 1) // size * size
        self.quiet_until = self.quiet_above + size

    cdef int require_ready(self) except -1:
        self.require_open()
        if self.is_closed:
            raise ValueError("the sequence is closed")
        if not self.is_ready:
            raise ValueError("the sequence is not ready: poll() has not returned it yet")
        return 0

    cdef bint is_checkpoint(self, int64_t depth) noexcept:
        return depth > self._hit_depth and depth in (self.checkpoints[0], self.checkpoints[1])

    cdef int leave_row(self) except -1:
        if self.free_rows is not None and self.row >= 0:
            self.free_rows.append(self.row)
        self.row = -1
        return 0
