"""What a transfer session holds of a sequence, so that closing the sequence frees nothing early.

A receive into a Batch's sequence takes new blocks, and the sequence keeps its hit meanwhile. `poll`
hands the sequence those of the new blocks that have arrived on every rank.
"""

from collections import namedtuple

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from ..blocks._manager cimport BlockRefs
from ..core._integers cimport read_int
from ..core._stream cimport Event, Stream
from ._batch_sequence cimport BatchSequence
from ._groups cimport LayerGroup, GroupBlocks
from ._capacity cimport DeviceCapacity
from ._sequence cimport NEVER_CURRENT, Sequence
from ._step_update cimport StepUpdate
from ._token_chain cimport TokenChain

# One group's `blocks` in a session, of which the first begins at `first_token`. In a window, only
# the KV from `live_token` on counts. A state is one block, or none if there is nothing to move.
GroupPart = namedtuple("GroupPart", "blocks first_token live_token is_chain")


def shard_of(Sequence seq not None):
    """The `shard` that the sequence's PrefixCache was given."""
    seq.require_open()
    return seq.tiers.shard


@cython.final
cdef class SessionBlocks:
    """The blocks for a sequence's first `num_tokens`, which a session may use after `event`.

    `caches` are the endpoint's. A receive skips `num_cached` tokens. The endpoint calls `register`
    when the session starts and `end` when it is over. In a Batch, `poll` then calls `settle`.
    """

    cdef readonly Sequence seq
    cdef readonly bint is_send
    cdef readonly int64_t num_tokens, num_cached
    cdef readonly uint64_t prompt  # A digest of those tokens. It has 62 bits, and is never 0.
    cdef readonly list parts  # By group.
    cdef readonly Stream stream
    cdef readonly Event event
    cdef readonly tuple outcome  # What `end` was given, or None until then.
    cdef list ref_lists  # By group.
    cdef int64_t block_size
    cdef int64_t generation  # The sequence's, when the session began.
    cdef TokenChain chain  # A send's tokens. A copy, if the sequence could be truncated.
    cdef object fail  # The callback that `watch` was given, or None.

    def __cinit__(self, Sequence seq not None, caches, bint is_send, num_tokens):
        seq.require_open()
        tiers, batch = seq.tiers, (<BatchSequence>seq).batch if is_batched(seq) else None
        if list(caches) != [group.cache for group in tiers.groups]:
            raise ValueError("the sequence's blocks are not in this endpoint's cache")
        self.seq, self.is_send, self.stream = seq, is_send, seq._scope.stream
        self.block_size, self.parts, self.ref_lists = seq._chain.block_size, [], []
        self.stream.refuse_capture("a transfer")
        if batch is not None:
            batch._require_stream("a transfer")
        with tiers.lock:
            self.generation = seq.generation
            if is_send and seq._is_stale():
                raise ValueError(
                    f"the sequence cannot be sent, because {why_stale(seq)}; open its tokens "
                    "again, and recompute them"
                )
            if batch is None:
                tiers.collect_released()
                self.share_own_blocks(num_tokens)
            else:
                batch._catch_up()
                (<BatchSequence>seq).require_ready()
                if is_send:
                    self.share_live_blocks(<BatchSequence>seq, num_tokens)
                else:
                    self.take_blocks(<BatchSequence>seq, num_tokens)
            self.event = seq._scope.record()
            for blocks, part in zip(seq._groups, self.parts):
                if batch is not None and not is_send:  # Zeroing new blocks may outlast the session.
                    (<GroupBlocks>blocks).group.manager.guard(part.blocks, self.event)
        if is_send:
            self.chain = seq._chain.copy() if batch is None else seq._chain
        self.prompt = seq._chain.digest(self.num_tokens) >> 2 | 1

    def end(self, int64_t num_valid, bint has_whole_blocks):
        """Note that the session has finished with the blocks. Any thread may, without the lock.

        A receive has the KV of `num_valid` tokens. `has_whole_blocks` is false if a window's first
        block lacks tokens that lie before the window, as it may if the sender's blocks are smaller.
        """
        self.seq.tiers.sessions.discard(self)
        self.fail = None
        if not is_batched(self.seq):
            self.release()
            if not self.is_send:
                self.seq.receiving_end = 0
        self.outcome = num_valid, has_whole_blocks

    cpdef require_state(self):
        """Raise unless the live state is that of the session's tokens."""
        seq = <BatchSequence?>self.seq
        if (held := seq.start if seq.is_at_start else seq.end) != self.num_tokens:
            raise ValueError(f"num_tokens is {self.num_tokens}, but the state is that after {held}")

    def settle(self, int64_t num_valid, bint has_whole_blocks):
        """Act on the outcome that a Batch's ranks have agreed on. Needs the lock."""
        seq = <BatchSequence?>self.seq
        if not (self.is_send or seq._scope.ended):
            if seq.generation != self.generation:  # `forget` has declared the arriving KV bad.
                num_valid = 0
            if num_valid < self.num_tokens:
                num_valid -= num_valid % self.block_size
            if num_valid > self.num_cached:
                self.hand_over(seq, num_valid, has_whole_blocks)
            seq.is_ready = True
        self.release()

    def register(self):
        """Tell the cache, the Batch and the sequence that the session is starting."""
        seq = self.seq
        seq.tiers.sessions.add(self)
        if is_batched(seq):
            (<BatchSequence>seq).batch._sessions.append(self)
            (<BatchSequence>seq).is_ready = self.is_send
        elif not self.is_send:
            seq.receiving_end = self.blocks_for(self.num_tokens)

    def watch(self, fail):
        """After `register`: call `fail(reason)` if `forget` or `reset` makes a send's KV stale.

        `fail` must not wait, since it may be called under the cache's lock.
        """
        if self.is_send and self.outcome is None:
            self.fail = fail
            self.fail_if_stale()  # Another thread may have called `forget` or `reset` meanwhile.

    cpdef fail_if_stale(self):
        if (fail := self.fail) is not None and self.seq._is_stale():
            fail(why_stale(self.seq))

    def fail_if_forgotten(self, TokenChain bad not None, int64_t start):
        """Fail a send that includes the block with `bad`'s token at `start`."""
        if (fail := self.fail) is not None and self.num_tokens > start - start % self.block_size:
            if self.chain.shares_token(bad, start):
                fail("forget() has declared its KV bad")

    cpdef release(self):
        """Release the blocks. Before `register`, a session that fails to start needs no more."""
        for refs in self.ref_lists:
            (<BlockRefs>refs).release()

    cdef int64_t blocks_for(self, int64_t num_tokens) noexcept:
        return (num_tokens + self.block_size - 1) // self.block_size

    cdef int read_num_tokens(self, num_tokens, int64_t most) except -1:
        count = most if num_tokens is None else num_tokens
        self.num_tokens = read_int(count, "num_tokens", 0, most)
        return 0

    cdef int add_part(
        self, LayerGroup group, BlockRefs refs, int64_t first, int64_t live
    ) except -1:
        self.ref_lists.append(refs)
        self.parts.append(GroupPart(refs.ids(), first, max(first, live), group.is_chain))
        return 0

    cdef int share_own_blocks(self, num_tokens) except -1:
        """For a sequence outside a Batch, which already has blocks for all its tokens."""
        seq, blocks = self.seq, self.seq.only_group()
        self.read_num_tokens(num_tokens, seq.num_tokens)
        seq.refuse_receiving()
        cdef int64_t end = self.blocks_for(self.num_tokens)
        cdef int64_t first = 0 if self.is_send else min(max(seq.num_published, seq._hit_depth), end)
        ids, manager = blocks.refs.ids(first, end), blocks.group.manager
        for block in () if self.is_send else ids:
            if manager.entries[block].holders > 1 or manager.entries[block].frozen:
                raise ValueError("recv would write blocks that a fork or a send shares")
        self.num_cached = min(first * self.block_size, self.num_tokens)
        return self.add_part(blocks.group, manager.new_refs(ids), self.num_cached, 0)

    cdef int share_live_blocks(self, BatchSequence seq, num_tokens) except -1:
        """For a Batch's send: share the blocks as a fork would, so that commits write to copies."""
        cdef GroupBlocks blocks
        cdef int64_t first, live
        cdef int64_t final = max(seq.start, min(seq.end, seq.num_known))
        self.read_num_tokens(num_tokens, min(seq.num_tokens, final))
        cdef int64_t count = self.num_tokens, end = self.blocks_for(count)
        cdef int64_t least = 0
        for blocks in seq._groups:
            if blocks.group.is_state:
                self.require_state()
            elif blocks.first < blocks.first_whole:  # A recv filled only what was in sight then.
                least = max(least, <int64_t>seq.num_received)
            elif blocks.first:
                least = max(least, blocks.group.first_start_past(blocks.first - 1))
        if count < least:
            raise ValueError(
                f"num_tokens is {count}, but must be at least {least}: the window has moved past "
                "the KV that fewer tokens need"
            )
        for blocks in seq._groups:
            group, first = blocks.group, blocks.group.first_live(count)
            if group.is_state:
                ids = blocks.refs.ids()
            else:
                ids = blocks.refs.ids(first - blocks.first, end - blocks.first)
            live = group.first_seen(count) if first < blocks.first_whole else 0
            self.add_part(group, group.manager.new_refs(ids), first * self.block_size, live)
        seq.quiet_before = 0
        return 0

    cdef int take_blocks(self, BatchSequence seq, num_tokens) except -1:
        """For a Batch's receive: take new blocks for what the sequence's hit lacks."""
        cdef GroupBlocks blocks
        cdef vector[int64_t] firsts, needed, held
        cdef DeviceCapacity capacity = seq.tiers.capacity
        row_tokens = seq.batch.max_blocks * self.block_size
        self.read_num_tokens(num_tokens, min(seq.num_tokens, row_tokens))
        if seq.end != seq.num_cached or seq.end % self.block_size or seq.has_state:
            raise ValueError("recv needs a sequence that has only its hit, but this one has more")
        self.num_cached = min(seq.end, self.num_tokens)
        cdef int64_t count = self.num_tokens, depth = seq.end // self.block_size
        for blocks in seq._groups:
            firsts.push_back(max(depth, blocks.group.first_live(count)))
            size = 1 if blocks.group.is_state else self.blocks_for(count) - firsts.back()
            needed.push_back(size if self.num_cached < count else 0)
            held.push_back(blocks.refs.held.size())
        if not capacity.fits(needed):
            raise capacity.refusal(needed, held, (seq,), seq.batch)
        seq.tiers.lock.begin_change()
        update = StepUpdate(seq.tiers.groups, [], self.stream)
        for blocks in seq._groups:
            group, refs = blocks.group, blocks.group.manager.empty_refs()
            capacity.start_taking(group.index, needed)
            for _ in range(needed[group.index]):
                update.take_one(update.groups[group.index], refs, -1)
            first = min(firsts[group.index] * self.block_size, count)
            self.add_part(group, refs, first, group.first_seen(count))
        return update.copy()

    cdef int hand_over(self, BatchSequence seq, int64_t num_valid, bint has_whole_blocks) except -1:
        """Give the sequence the received blocks, and release those of its hit that they replace."""
        cdef GroupBlocks blocks
        cdef BlockRefs refs
        cdef int64_t first, passed, count
        for blocks, refs, part in zip(seq._groups, self.ref_lists, self.parts):
            first, count = blocks.group.first_live(num_valid), len(refs)
            if blocks.group.is_state:
                passed, seq.has_state = len(blocks.refs), True
            else:
                passed = min(first - blocks.first, len(blocks.refs))
                count = self.blocks_for(num_valid) - part.first_token // self.block_size
                blocks.first = blocks.num_discarded = first
                if not (blocks.group.is_chain or has_whole_blocks):
                    blocks.first_whole = first + 1
            blocks.refs.split(0, passed).release()
            for i in range(count):
                blocks.refs.add(refs.held[i])
            blocks.unchanged = 0
        seq.start = seq.end = seq.num_received = num_valid
        seq.needs_row_update, seq.quiet_before = True, 0
        return 0


cdef str why_stale(Sequence seq):
    if seq.generation == NEVER_CURRENT:
        return "forget() has declared its KV bad, or a failed call has left that in doubt"
    return "it was opened before reset(), so its KV may be from the old weights"


cdef inline bint is_batched(Sequence seq) noexcept:
    return type(seq) is BatchSequence
