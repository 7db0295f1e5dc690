"""Passing published blocks on to the slower tiers, in one transfer however many there are."""

cimport cython

from ..stores._host import NoRoom


@cython.final
cdef class WriteThrough:
    """Collects one group's blocks during a call, under the lock. `submit` must follow."""

    def __cinit__(self, LayerGroup group not None, list writers):
        self.group, self.writers, self.host_manager = group, writers, group.host_manager
        self.target = self.host_manager.empty_refs()
        self.sources, self.all_host_refs, self.after, self.chains = [], [], [], []
        self.overflow_keys, self.overflow_blocks = [], []
        self.is_packed = group.host.packed
        self.host_manager.collect_released(False)
        if self.is_packed:
            group.host.settle()

    cpdef add_chain(self, GroupBlocks blocks, TokenChain chain, int64_t first_new, int64_t end):
        """Add a sequence's first `end` blocks, of which those from `first_new` on are new.

        A Batch's sequence holds the host's copies of its chain. So no search is needed for the
        first block that the host lacks, and the chain's tail is not evicted between two steps only
        to be copied again.
        """
        cdef BlockRefs host_refs = blocks.host_refs
        cdef int64_t i, depth = 0
        if self.host_manager.size:
            if not blocks.holds_host_copies:
                host_refs = self.host_manager.empty_refs()
                depth = self.host_manager.depth(chain.keys, end)
                if 0 < depth < end:
                    host_refs.add(self.host_manager.find(chain.keys[depth - 1]))
            else:
                if host_refs is None or host_refs.manager is None:
                    host_refs = blocks.host_refs = self.group.host.new_sequence_refs()
                depth = host_refs.held.size()
                while depth < end:
                    if (host_block := self.host_manager.find(chain.keys[depth])) < 0:
                        break
                    host_refs.add(host_block)
                    depth += 1
            if depth < end:
                first = self.take(end - depth)
                for i in range(first, <int64_t>self.target.held.size()):
                    self.set_key(i, chain, depth, host_refs.held.back() if depth else -1)
                    self.sources.append(blocks.refs.held[depth])
                    host_refs.add(self.target.held[i])
                    depth += 1
                self.all_host_refs.append(host_refs)
        if self.writers:
            self.chains.append((chain, first_new, end))
            for i in range(max(depth, first_new), end):
                self.overflow_keys.append(chain.keys[i])
                self.overflow_blocks.append(blocks.refs.held[i])

    def add_hit(self, GroupBlocks blocks, TokenChain chain, int64_t depth, bint from_store):
        """Count a hit as a use in the slower tiers. If a store gave it, copy it to the host too."""
        self.group.host.count_hits(chain.keys, 0, depth)
        if from_store:
            self.add_chain(blocks, chain, depth, depth)
        elif self.writers:
            self.chains.append((chain, depth, depth))

    cpdef add_checkpoint(self, TokenChain chain, int64_t depth, bint is_hit):
        """Add the window or the state that a hit of `depth` needs, as far as the GPU has it."""
        cdef int64_t i
        manager = self.group.manager
        # Hold the blocks that the host has already, or making room for the rest could evict them.
        cdef BlockRefs on_host = self.host_manager.empty_refs()
        for i in range(self.group.first_needed(depth), depth):
            on_host.match(chain.keys, i, i + 1, True)
        if is_hit:
            on_host.count_hits()
        on_host.refresh()
        for i in range(self.group.first_needed(depth), depth):
            key = chain.keys[i]
            if (block := manager.find(key)) < 0:
                continue
            manager.entries[block].kept = True
            if (filling := manager.filled_by[block]) is not None:
                self.after.append(filling)
            if self.host_manager.find(key) < 0:
                if (first := self.take(1)) < len(self.target):
                    self.set_key(first, chain, i, -1)
                    self.sources.append(block)
                elif not is_hit:
                    self.overflow_keys.append(key)
                    self.overflow_blocks.append(block)
            if self.writers:
                self.chains.append((chain.only(i), int(is_hit), 1))
        on_host.release()

    cdef int64_t take(self, int64_t count) except -1:
        """Add up to `count` of the host's blocks to `target`, and return the index of the first."""
        cdef BlockRefs fresh
        cdef int64_t first = self.target.held.size()
        if self.is_packed or self.host_manager.num_idle() < count:
            fresh = self.group.host.take(count)
            for host_block in fresh.held:
                self.target.add(host_block)
        else:  # The host has nothing to tidy or wait for, so spare the step a call into Python.
            self.target.take(count)
        return first

    cdef int set_key(self, int64_t i, TokenChain chain, int64_t at, int32_t parent) except -1:
        """Make `target`'s block `i` the host's copy of the chain's block `at`."""
        host_block = self.target.held[i]
        return self.host_manager.set_key(host_block, chain, at, parent, self.target)

    cpdef submit(self, Stream stream, list after):
        """Queue the copies, to start after `after`. `stream` waits only if that fails half way."""
        self.after += after
        try:
            if self.sources:
                self.save(stream)
            for writer in self.writers if self.overflow_keys else ():
                if event := writer.copy(
                    self.group.index, self.overflow_keys, self.overflow_blocks, stream, self.after
                ):
                    self.group.manager.guard(self.overflow_blocks, event)
        finally:
            for writer in self.writers if self.chains else ():
                writer.add(self.group.index, self.chains)

    cdef int save(self, Stream stream) except -1:
        """Queue the copy to the host. If that fails, take the keys back from `target`."""
        host_blocks = self.target.ids()
        try:
            event = self.group.host.save(self.sources, self.target, stream, self.after)
        except BaseException as error:
            self.group.manager.guard(self.sources, stream.record())
            for host_block in reversed(host_blocks):
                self.host_manager.drop_key(host_block)
            for host_refs in self.all_host_refs:
                host_refs.release()
            if isinstance(error, NoRoom):
                return 0
            raise
        self.group.manager.guard(self.sources, event)
        for writer in self.writers:
            writer.hold(self.host_manager.new_refs(host_blocks))
        return 0
