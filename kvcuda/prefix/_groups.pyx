"""The kinds of layers: what a hit needs of each, and what a running sequence may give up.

A hit's *depth* is its length in blocks. Each group needs the blocks from `first_needed(depth)` up
to `depth`. A state counts as the block at whose end it was saved.
"""

cimport cython
from libc.stdint cimport INT64_MAX

from ..paged._base import planes_of
from ..paged._states import StateCache


def new_group(int index, cache, BlockManager manager not None, host):
    if isinstance(cache, StateCache):
        return StateGroup(index, cache, manager, host)
    return (WindowGroup if cache.spec.window else FullGroup)(index, cache, manager, host)


cdef class LayerGroup:
    """One cache, with its blocks on the device in `manager` and on the host in `host`."""

    def __init__(self, int index, cache, BlockManager manager not None, host):
        self.index, self.cache, self.manager, self.host = index, cache, manager, host
        self.planes, self.host_manager = planes_of(cache), host.manager
        self.pad = cache.null_block or 0
        if cache.null_block is not None and manager.allocator is None:
            manager.retire([cache.null_block])

    cpdef int64_t first_needed(self, int64_t depth) noexcept:
        return 0

    cdef int64_t first_seen(self, int64_t start) noexcept:
        """The first token that a step from `start` attends to."""
        return 0

    cdef int64_t first_live(self, int64_t start) noexcept:
        """The position of the first block that a step from `start` attends to."""
        return 0

    cdef int64_t first_start_past(self, int64_t block) noexcept:
        """The least start from which a step does not attend to the block at position `block`."""
        return INT64_MAX


@cython.final
cdef class FullGroup(LayerGroup):
    """Attends to every token. In every tier its blocks form chains: none outlives its parent."""

    def __init__(self, index, cache, manager, host):
        super().__init__(index, cache, manager, host)
        self.is_chain = True


@cython.final
cdef class WindowGroup(LayerGroup):
    """Attends to the last `window` tokens. Tables show a zeroed block for earlier ones."""

    cdef int64_t window, block_size

    def __init__(self, index, cache, BlockManager manager, host):
        super().__init__(index, cache, manager, host)
        self.window, self.block_size = cache.spec.window, cache.spec.block_size
        if cache.null_block is None:
            if cache.num_blocks < 2:
                raise ValueError(f"group {index} has 1 block, but a window needs one for padding")
            self.pad = cache.num_blocks - 1
            manager.retire([self.pad])

    cpdef int64_t first_needed(self, int64_t depth) noexcept:
        return self.first_live(depth * self.block_size)

    cdef int64_t first_seen(self, int64_t start) noexcept:
        return max(start - self.window + 1, 0)

    @cython.cdivision(True)
    cdef int64_t first_live(self, int64_t start) noexcept:
        return self.first_seen(start) // self.block_size

    cdef int64_t first_start_past(self, int64_t block) noexcept:
        return (block + 1) * self.block_size + self.window - 1


@cython.final
cdef class StateGroup(LayerGroup):
    """Has one state that sums up every token. A hit needs one that was saved exactly there."""

    def __init__(self, index, cache, manager, host):
        super().__init__(index, cache, manager, host)
        self.is_state, self.pad = True, -1

    cpdef int64_t first_needed(self, int64_t depth) noexcept:
        return max(depth - 1, 0)


@cython.final
cdef class GroupBlocks:
    """What one sequence holds in one group."""

    def __cinit__(self, LayerGroup group not None, BlockRefs refs not None):
        self.group, self.refs = group, refs
