"""A request's tokens and blocks. One from `PrefixCache.open` has blocks for all its tokens.

`_batch_sequence` has the kind that a Batch opens, which takes its blocks a step at a time.
"""

from ..blocks._manager cimport BlockRefs
from ..core._integers cimport read_int
from ._write_through cimport WriteThrough

from ._allocation import take_blocks, with_room
from ._token_chain import NewTokens


def new_sequence(tiers, RefScope scope, TokenChain chain, int64_t generation, BlockRefs refs):
    cdef Sequence seq = Sequence.__new__(Sequence)
    seq.setup(tiers, scope, chain, generation, [refs])
    return seq


cdef class Sequence:
    """Tokens, and the blocks for their KV. A Batch or `PrefixCache.open` makes one.

    It is for one thread at a time. The blocks are its own for all work queued on its stream before
    it is closed. Those that were hits or have been published are shared, and must not be written.
    """

    def __init__(self):
        raise TypeError("sequences come from Batch.open() or PrefixCache.open()")

    cdef int setup(
        self, tiers, RefScope scope, TokenChain chain, int64_t generation, ref_lists
    ) except -1:
        self.tiers, self._scope, self._chain, self.generation = tiers, scope, chain, generation
        self._groups = tuple(map(GroupBlocks, tiers.groups, ref_lists))
        self.listed = []
        scope.ref_lists += ref_lists
        tiers.add_sequence(self)
        return 0

    @property
    def num_cached(self):
        """The leading tokens whose KV was found. The last token of a prompt never is."""
        return self._hit_depth * self._chain.block_size

    @property
    def num_tokens(self):
        return self._chain.num_tokens

    @property
    def blocks(self):
        """The block ids for all its tokens."""
        blocks = self.only_group()
        self.listed[blocks.unchanged:] = blocks.refs.ids(blocks.unchanged)
        blocks.unchanged = len(self.listed)
        return self.listed.copy()

    @property
    def stops(self):
        """The positions at which a chunk should end, so that recurrent states are saved."""
        return []

    def extend(self, tokens, *, extras_at=None):
        """Add tokens, and return the index of the first of `blocks` that is new or has changed.

        A last block that a fork shares is replaced by a copy, which is queued on the stream. With
        too few free blocks, it raises CacheFullError and changes nothing.
        """
        self.require_open()
        new_tokens = NewTokens(tokens, extras_at)
        cdef GroupBlocks blocks = self.only_group()
        cdef int64_t size = self._chain.block_size, first = len(blocks.refs)
        cdef int64_t total = (self.num_tokens + len(new_tokens) + size - 1) // size
        cdef bint writes_last = len(new_tokens) and self.num_tokens % size
        manager = blocks.group.manager

        def shares_last():
            if not writes_last:
                return False
            last = manager.entries[blocks.refs.held.back()]
            own_holders = 1 + (first <= self.receiving_end)  # A recv into it is no other user.
            return bool(last.holders > own_holders or last.frozen)

        def grow(_):
            copies = shares_last()
            if copies:
                self.copy_last()
            take_blocks(self.tiers, blocks.refs, total - first, self._scope.stream)
            self._chain.add(new_tokens)
            return first - copies

        if total > first or shares_last():
            return with_room(
                self.tiers, lambda: (total - first + shares_last(), manager.new_refs()), grow, total
            )
        self._chain.add(new_tokens)
        return first

    def truncate(self, num_tokens):
        """Keep only the first `num_tokens`, as when drafts are rejected, and the blocks for those.

        It cannot go below what was a hit or has been published.
        """
        self.require_open()
        cdef int64_t size = self._chain.block_size
        shared = max(self.num_published, self._hit_depth) * size
        if (count := read_int(num_tokens, "num_tokens", 0, self.num_tokens)) < shared:
            raise ValueError(f"num_tokens is {count}, but the first {shared} are published")
        if count < min(self.num_tokens, self.receiving_end * size):
            self.refuse_receiving()
        blocks, stream = self.only_group(), self._scope.stream
        refs = blocks.refs
        if (kept := (count + size - 1) // size) < len(refs):
            stream.refuse_capture("truncate()")
            with self.tiers.lock:
                event = self._scope.record()
                refs.split(kept).release(event)
            blocks.unchanged = min(blocks.unchanged, kept)
        self._chain.truncate(count)

    def publish(self, num_tokens):
        """Share the whole blocks of the first `num_tokens`, whose KV is queued on the stream.

        They become hits once the stream gets here, and go on to the host and the disk.
        """
        self.require_open()
        cdef int64_t end = read_int(num_tokens, "num_tokens", 0, self.num_tokens)
        end //= self._chain.block_size
        cdef int64_t i, first_new = max(self.num_published, self._hit_depth)
        if end <= self.num_published:
            return
        if end > first_new:
            self.refuse_receiving()
        tiers, blocks, stream = self.tiers, self.only_group(), self._scope.stream
        stream.refuse_capture("publish()")
        with tiers.lock:
            tiers.require_open()
            if self._is_stale():
                return
            tiers.collect_released()
            self.last_publish = self._scope.record()
            tiers.lock.begin_change()
            for i in range(first_new, end):
                blocks.group.manager.entries[blocks.refs.held[i]].frozen = True
            self._set_keys(end)
            copies = WriteThrough(blocks.group, tiers.writers)
            copies.add_chain(blocks, self._chain, min(first_new, end), end)
            copies.submit(stream, [self.last_publish])
        self.num_published = end

    def _set_keys(self, int64_t end):
        """Give its first `end` blocks the keys that the device lacks. Needs the lock."""
        blocks, keys = self.only_group(), self._chain.keys
        manager = blocks.group.manager
        cdef int64_t depth = manager.depth(keys, end)
        if depth and manager.find(keys[depth - 1]) != blocks.refs.held[depth - 1]:
            self.tiers.twins[self] = None
        filling = manager.new_refs(blocks.refs.ids(depth, end))
        filling.set_keys(self._chain, depth)
        filling.release(None if self.last_publish.retired else self.last_publish)

    def _set_keys_again(self):
        """Give its own blocks their keys, in case a twin's copies were evicted. Needs the lock."""
        if not (self._scope.ended or self._is_stale()):
            self._set_keys(self.num_published)

    def fork(self):
        """Another sequence with these tokens and blocks, on this stream. It takes no free block.

        Queue the KV of the tokens so far before either is extended.
        """
        self.require_open()
        self.refuse_receiving()
        scope, blocks = self._scope.another("fork()"), self.only_group()
        cdef Sequence other
        chain = self._chain.copy()
        with self.tiers.lock:
            refs = blocks.group.manager.new_refs(blocks.refs.ids())
            other = new_sequence(self.tiers, scope, chain, self.generation, refs)
        other._hit_depth, other.num_published = self._hit_depth, self.num_published
        other.last_publish = self.last_publish
        return other

    def close(self, label=None):
        """Give the blocks up once the stream gets here. It never waits, and may be called again.

        `label` is one of up to 16 strings of the runtime's choice, such as why the request ended.
        The eviction policy learns how often and how soon the blocks of each are asked for again.
        """
        if not self._scope.ended:
            self.set_label(label)
            self.release_blocks()
            if self.only_group().group.host_manager.size:
                self.end_soon()

    cpdef bint _is_stale(self) except -1:
        """Whether its KV may be bad or from old weights, and so must not be published or sent."""
        return self.generation != self.tiers.generation

    def _mark_stale(self):
        self.generation = NEVER_CURRENT

    def _end(self):
        """The rest of `close`: tell the host's eviction policy. Needs the lock."""
        depth = max(self.num_published, self._hit_depth)
        self.only_group().group.host_manager.end_use(self._chain.keys, 0, depth, self.ending)

    def __enter__(self):
        self.require_open()
        return self

    def __exit__(self, *_):
        self.close()

    def __repr__(self):
        return f"Sequence(num_tokens={self.num_tokens}, num_cached={self.num_cached})"

    cdef int require_open(self) except -1:
        self.tiers.require_open()
        if self._scope.ended:
            raise ValueError("the sequence is closed")
        return 0

    cdef int refuse_receiving(self) except -1:
        if self.receiving_end:
            raise ValueError("a recv is still writing the sequence's blocks; wait for it first")
        return 0

    cdef GroupBlocks only_group(self):
        return <GroupBlocks>self._groups[0]

    cdef int set_label(self, label) except -1:
        """The first group's policy numbers the labels for every group and tier."""
        self.ending.label = self.only_group().group.manager.policy.number_of(label)
        return 0

    cdef int release_blocks(self) except -1:
        cdef GroupBlocks blocks
        if not self._scope.ended:
            for blocks in self._groups:
                self.ending.num_new = max(self.ending.num_new, blocks.refs.count_new())
            for blocks in self._groups:
                blocks.refs.end_use(self.ending)
                if blocks.host_refs is not None:
                    blocks.host_refs.release()
            self._scope.end()
        return 0

    cdef int end_soon(self) except -1:
        """Call `_end` now, or leave that to the cache's next call.

        Waiting for the lock could deadlock, since a destructor may have interrupted its holder.
        Every call ends the queued sequences first, so the result is the same either way.
        """
        tiers = self.tiers
        tiers.closing.append(self)
        if tiers.lock.acquire(blocking=False):
            try:
                tiers.end_closed()
            finally:
                tiers.lock.release()
        return 0

    cdef int copy_last(self) except -1:
        """Replace its last block, which is shared, by a copy of its own. Needs the lock."""
        blocks, stream = self.only_group(), self._scope.stream
        refs, last = blocks.refs, len(blocks.refs) - 1
        stream.refuse_capture("extending a fork")
        take_blocks(self.tiers, refs, 1, stream)
        try:
            blocks.group.cache.copy_blocks(
                refs.ids(last, last + 1), refs.ids(last + 1), stream=stream
            )
            event = stream.record()
        except BaseException:
            refs.split(last + 1).release()
            self.tiers.lock.end_change()
            raise
        refs.split(last, last + 1).release(event)
        blocks.unchanged = min(blocks.unchanged, last)
        return 0
