cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uintptr_t
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from ..core._args cimport BatchRow, CommitArgs
from ..core._memory cimport MemoryPool
from ..core._stream cimport Event, Stream
from ..core._view cimport View
from ._step cimport Step, StepBuffers


cdef enum:
    MAX_COUNT = 1 << 30  # Of entries, of a row's positions, and of a step's tokens.


cdef inline int64_t default_max_tokens(int64_t capacity) noexcept:
    return min(max(capacity, 1 << 16), 1 << 20)


cdef struct Row:
    int32_t place  # The row's index in `ids`, and in the device's table.
    int32_t first  # The blocks before this one have left a sliding window, and show as padding.
    int32_t length
    int32_t num_sent  # The device already has the ids before this index.
    uint32_t last_batch  # The stamp of the last batch with this row, to tell if one has it twice.


cdef struct Removed:  # An id that a row has lost since the last commit.
    int32_t place, index, block


cdef struct Totals:
    int64_t ids, tokens, indices
    int32_t longest  # The most entries or tokens of one row.


@cython.final
cdef class BlockTable:
    cdef readonly int64_t max_rows, max_blocks, block_size, max_tokens
    cdef readonly int32_t pad
    cdef readonly object device
    cdef MemoryPool pool
    cdef vector[Row] rows
    cdef vector[vector[int32_t]] ids  # By place.
    cdef vector[vector[int32_t]] scratch  # `commit` borrows these, so as not to allocate.
    cdef vector[int32_t] changed  # The rows with new ids, in the diff that is being written.
    cdef uint32_t num_batches

    # The last step's size, so that a commit clears only what that step wrote.
    cdef int64_t shown_rows, shown_tokens, shown_longest

    # The last step's rows and the ids that they have lost since, from which csr_host is built.
    cdef int64_t num_commits
    cdef View last_diff
    cdef vector[Removed] removed

    cdef StepBuffers buffers
    cdef tuple written
    cdef CommitArgs args
    cdef uintptr_t kernel
    cdef list in_flight  # The events of commits that may not have run yet.
    cdef mutex committing
    cdef unsigned long committer  # The thread that holds `committing`, or 0.
    cdef object __weakref__

    # For a Batch: the parts of `commit`, so that it can check everything before it changes any row.
    cdef Step new_step(self, int64_t size, pad_rows, pad_tokens)
    cdef int check_tokens(self, Step step, int64_t num_tokens) except -1
    cdef int wait_for_queue(self) except -1
    cdef Event launch(self, const vector[int32_t]* batch, Step step, Stream stream)
    cdef void set_row(
        self, int32_t row_id, int32_t first, const vector[int32_t]& blocks, int32_t unchanged
    ) noexcept

    cdef Row* row(self, row, str name) except NULL
    cdef void shorten(self, Row* row, int32_t length) noexcept
    cdef int order_after_last(self, Stream stream) except -1
    cdef Event send(self, const vector[int32_t]* batch, Step step, Stream stream)
    cdef int64_t write_entries(
        self, BatchRow* entries, int64_t grid, const vector[int32_t]* batch, Totals* totals
    ) except -1
    cdef uint32_t new_stamp(self) noexcept
    cdef int refuse_row(
        self, int32_t row_id, int64_t start, int64_t count, uint32_t stamp
    ) except -1
    cdef void write_ids(self, int32_t* ids, int64_t num_changed) noexcept
