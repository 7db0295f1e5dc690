cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from ._sequence cimport Sequence


@cython.final
cdef class BatchSequence(Sequence):
    cdef object batch
    cdef list free_rows  # The batch's. Its own row goes back there when it ends.
    cdef int32_t row  # -1 once it has.
    cdef bint is_ready, is_closed, has_state
    cdef bint needs_row_update  # A row of a table lacks some of its ids.
    cdef uint64_t last_call  # The last one that listed it, to tell if a call lists it twice.
    cdef readonly uint64_t _number  # Rises in the order in which its batch's sequences were made.
    cdef int32_t num_received  # Its tokens that a hit or a recv gave, or 0 without a recv.
    cdef int32_t start, end  # Its next start lies from the one to the other.
    cdef int32_t num_known  # Its tokens at its last commit. Later positions may hold drafts' KV.
    cdef bint is_at_start  # Its state is that of `start` and not of `end`, as after `publish`.
    # Most decode steps stay within a block. A step changes no block if its start is below
    # `quiet_before`, and its end is above `quiet_above` and no more than `quiet_until`.
    cdef int32_t quiet_before, quiet_above, quiet_until
    cdef int64_t checkpoints[2]  # The depths at which a later hit will need its windows and states.

    cdef inline bint mark_listed(self, batch, uint64_t call) noexcept:
        """Whether that call of that batch may take it. It may do so once."""
        if self.batch is not batch or self.is_closed or not self.is_ready or self.last_call == call:
            return False
        self.last_call = call
        return True

    cdef inline bint is_quiet(self, int64_t start, int64_t end) noexcept:
        return start < self.quiet_before and self.quiet_above < end <= self.quiet_until

    cdef void find_quiet_range(self) noexcept
    cdef int require_ready(self) except -1
    cdef bint is_checkpoint(self, int64_t depth) noexcept
    cdef int leave_row(self) except -1
