cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from ._sequence cimport Sequence


@cython.final
cdef class BatchSequence(Sequence):
    cdef object batch
    cdef list free_rows  # The batch's list, to which `row` returns when the sequence ends.
    cdef int32_t row  # -1 once the sequence has ended.
    cdef bint is_ready, is_closed
    cdef bint has_state  # Its state groups hold live states, and not the saved ones of its hit.
    cdef bint needs_row_update  # Its blocks have changed since its rows of the tables were set.
    cdef uint64_t last_call  # The number of the last call that listed it, to detect duplicates.
    cdef readonly uint64_t _number  # Rises in the order in which its batch's sequences were made.
    cdef int32_t num_received  # Its `num_cached` after a recv, or 0 if it has received nothing.
    cdef int32_t start, end  # Its last start and its last step's end, which bound its next start.
    cdef int32_t num_known  # Its tokens at its last commit. Later positions may hold drafts' KV.
    cdef bint is_at_start  # Its state is that of `start` and not of `end`, as after `publish`.
    # A step is *quiet* if it takes, copies, publishes and gives up no block, as most decode steps
    # do. That holds if start < quiet_before and quiet_above < end <= quiet_until. Setting
    # `quiet_before` to 0 makes the next step go through StepPlan.
    cdef int32_t quiet_before, quiet_above, quiet_until
    # The depths at which later hits will need its windows and states: the junction, and the depth
    # from which the same prompt would resume.
    cdef int64_t checkpoints[2]

    cdef inline bint mark_listed(self, batch, uint64_t call) noexcept:
        """Note that `call` lists this sequence. Returns False if `batch` must refuse it."""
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
