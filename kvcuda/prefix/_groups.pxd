cimport cython
from libc.stdint cimport int32_t, int64_t

from ..blocks._manager cimport BlockRefs, BlockManager


cdef class LayerGroup:
    cdef readonly int index
    cdef readonly object cache, planes, host
    cdef readonly BlockManager manager
    cdef BlockManager host_manager
    cdef readonly int32_t pad  # What its table shows where a row has no block.
    cdef readonly bint is_chain  # Full attention: each block's key has the one before as a parent.
    cdef readonly bint is_state

    cpdef int64_t first_needed(self, int64_t depth) noexcept
    cdef int64_t first_seen(self, int64_t start) noexcept
    cdef int64_t first_live(self, int64_t start) noexcept
    cdef int64_t first_start_past(self, int64_t block) noexcept


@cython.final
cdef class GroupBlocks:
    cdef readonly LayerGroup group
    # Positions count blocks.
    cdef readonly BlockRefs refs  # The GPU's blocks from position `first` on, or the one state.
    cdef bint holds_host_copies  # Whether it keeps `host_refs`, as a Batch's sequences do.
    cdef BlockRefs host_refs  # The copies of its chain in the host tier.
    cdef int64_t first  # Above 0 only in a window group.
    cdef int64_t first_whole  # A received block before this lacks tokens, and is never published.
    cdef int64_t unchanged  # The table's row, or `Sequence.listed`, is up to date before this.
    cdef int64_t num_discarded  # `discard_passed` has dealt with the window's blocks before this.

    cdef inline int64_t first_shared(self, int64_t depth) noexcept:
        """The position of the first block that it can publish for a hit of `depth`."""
        return max(self.first, self.first_whole, self.group.first_needed(depth))
