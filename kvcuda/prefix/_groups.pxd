cimport cython
from libc.stdint cimport int32_t, int64_t

from ..blocks._manager cimport BlockRefs, BlockManager


cdef class LayerGroup:
    cdef readonly int index
    cdef readonly object cache, planes, host
    cdef readonly BlockManager manager
    cdef BlockManager host_manager
    cdef readonly int32_t pad  # What its table shows where a row has no block.
    cdef readonly bint is_chain, is_state

    cpdef int64_t first_needed(self, int64_t depth) noexcept
    cdef int64_t first_seen(self, int64_t start) noexcept
    cdef int64_t first_live(self, int64_t start) noexcept
    cdef int64_t end_of_sight(self, int64_t block) noexcept


@cython.final
cdef class GroupBlocks:
    cdef readonly LayerGroup group
    cdef readonly BlockRefs refs  # Its device blocks from position `first` on, or its state.
    cdef bint holds_host_copies  # As it does in a Batch.
    cdef BlockRefs host_refs  # Its chain's copies in the host tier.
    cdef int64_t first
    cdef int64_t first_whole  # A received block before this lacks tokens, and is never published.
    cdef int64_t unchanged  # Its table row or its list has the right ids before this position.
    cdef int64_t num_discarded  # A window's blocks before this position are no longer its concern.

    cdef inline int64_t first_shared(self, int64_t depth) noexcept:
        """The first of its blocks that it publishes for a hit of `depth`."""
        return max(self.first, self.first_whole, self.group.first_needed(depth))
