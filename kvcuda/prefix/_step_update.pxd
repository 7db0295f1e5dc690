cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from ..blocks._manager cimport BlockRefs, BlockManager
from ..core._stream cimport Event, Stream
from ._batch_sequence cimport BatchSequence
from ._groups cimport LayerGroup, GroupBlocks
from ._step_plan cimport Change, StepPlan


@cython.final
cdef class GroupUpdate:
    cdef LayerGroup group
    cdef BlockRefs copied  # Holds the sources of copies, and saved states, until the step ends.
    cdef list sources, targets  # The blocks that one launch will copy. A source of -1 is zeros.
    cdef vector[int32_t] published, dropped  # Their next users must wait for the call's last event.
    cdef list saves  # (chain, depth, block) of each saved state. -1 is a state cached already.


@cython.final
cdef class StepUpdate:
    cdef list writers  # One for each store.
    cdef Stream stream
    cdef Event before  # What `earlier_work` returns, once it has been recorded.
    cdef object last_fences  # The events that the stream was last made to wait for.
    cdef list groups  # A GroupUpdate for each group.
    cdef list publishers  # The sequences that publish blocks in this call.
    cdef vector[int64_t] old_depths  # How many blocks each publisher had published before.
    cdef bint at_checkpoint  # Whether each publisher's new depth is a checkpoint, as in `publish`.

    cdef Event earlier_work(self)
    cdef int start_at(self, BatchSequence seq, int64_t start, int64_t generation) except -1
    cdef void prefetch(self, uint64_t tag) noexcept
    cdef int publish_windows(self) except -1
    cdef int set_window_keys(
        self, BatchSequence seq, GroupBlocks blocks, int64_t old_depth, int64_t depth
    ) except -1
    cdef int release_blocks(self, StepPlan plan) except -1
    cdef int drop(self, LayerGroup group, int32_t block) except -1
    cdef int discard_passed(self, BatchSequence seq, GroupBlocks blocks) except -1
    cdef int take(self, StepPlan plan) except -1
    cdef int32_t take_one(self, GroupUpdate update, BlockRefs refs, int32_t source) except -1
    cdef int wait_for_fences(self, BlockManager manager, int32_t block) except -1
    cdef int restore_state(self, GroupUpdate update, GroupBlocks blocks) except -1
    cdef int save_states(self, BatchSequence seq) except -1
    cdef int copy(self) except -1
    cdef int publish_blocks(self) except -1
    cdef bint publish_block(self, BatchSequence seq, GroupBlocks blocks, int64_t at) except -1
    cdef int wait_for(self, BlockRefs refs) except -1
    cdef int fence_blocks(self, Event event) except -1
    cdef int finish(self, Event event) except -1
