cimport cython
from libc.stdint cimport int32_t, int64_t

from ..blocks._manager cimport BlockRefs, BlockManager
from ..core._stream cimport Stream
from ._token_chain cimport TokenChain
from ._groups cimport LayerGroup, GroupBlocks


@cython.final
cdef class WriteThrough:
    cdef LayerGroup group
    cdef list writers  # One for each store.
    cdef BlockManager host_manager
    cdef bint is_packed
    cdef BlockRefs target  # The host's blocks that the transfer fills.
    cdef list sources  # The GPU's blocks that the transfer reads, in the order of `target`.
    cdef list all_host_refs  # The sequences' references to `target`, to release if it fails.
    cdef list after  # The events that the transfer waits for.
    cdef list chains  # (chain, first new block, end) for the stores' writers.
    cdef list overflow_keys, overflow_blocks  # New blocks for which the host had no room.

    cpdef add_chain(self, GroupBlocks blocks, TokenChain chain, int64_t first_new, int64_t end)
    cpdef add_checkpoint(self, TokenChain chain, int64_t depth, bint is_hit)
    cpdef submit(self, Stream stream, list after)
    cdef int64_t take(self, int64_t count) except -1
    cdef int set_key(self, int64_t i, TokenChain chain, int64_t at, int32_t parent) except -1
    cdef int save(self, Stream stream) except -1
