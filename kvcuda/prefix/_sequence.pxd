from libc.stdint cimport int64_t

from ..blocks._policy cimport Ending
from ..blocks._ref_scope cimport RefScope
from ..core._stream cimport Event
from ._token_chain cimport TokenChain
from ._groups cimport GroupBlocks


cdef enum:
    NEVER_CURRENT = -1  # The generation of a sequence whose KV was forgotten, or is in doubt.


cdef class Sequence:
    cdef object tiers
    cdef readonly RefScope _scope
    cdef readonly TokenChain _chain
    cdef readonly tuple _groups  # A GroupBlocks for each group.
    cdef int64_t generation  # The sequence is stale unless this equals the cache's generation.
    cdef public int64_t _hit_depth  # The length of its hit, in blocks.
    cdef int64_t num_published  # In blocks. Outside a Batch, it omits the hit until `publish`.
    cdef int64_t receiving_end  # A recv is writing its unpublished blocks before this position.
    cdef Event last_publish
    cdef Ending ending  # What `close` tells the eviction policies.
    cdef list listed  # The last result of `blocks`, since copying a list beats building one.
    cdef dict __dict__
    cdef object __weakref__

    cdef int setup(
        self, tiers, RefScope scope, TokenChain chain, int64_t generation, ref_lists
    ) except -1
    cpdef bint _is_stale(self) except -1
    cdef int require_open(self) except -1
    cdef int refuse_receiving(self) except -1
    cdef GroupBlocks only_group(self)
    cdef int set_label(self, label) except -1
    cdef int release_blocks(self) except -1
    cdef int end_soon(self) except -1
    cdef int copy_last(self) except -1
