cimport cython
from libc.stdint cimport int64_t

from ..core._view cimport View


@cython.final
cdef class StepBuffers:
    cdef View block_table, seq_lens, slot_mapping, positions, query_starts
    cdef View indptr, indices, last_page_len
    cdef bint has_states  # The table's one block a row is a recurrent state's slot.


@cython.final
cdef class Step:
    cdef StepBuffers buffers
    cdef object table
    cdef int64_t number  # Of its commit, among its table's.
    cdef int64_t num_rows, num_tokens, num_indices
    cdef tuple other_groups, host_csr

    cdef int require_pages(self, str name) except -1
