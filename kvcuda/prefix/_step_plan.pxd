cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from ._batch_sequence cimport BatchSequence
from ._groups cimport GroupBlocks
from ._capacity cimport DeviceCapacity


cdef enum:
    ROWS, STARTS, COUNTS  # The parts of `StepPlan.batch`, as a BlockTable takes them.


# What a step does to one sequence's blocks in one group. The sequence keeps the blocks at positions
# [first, kept), and takes new ones for [kept, end). Positions count blocks, and a state is block 0.
cdef struct Change:
    int32_t index  # The sequence's index in the step.
    int32_t group
    int32_t first, kept, end
    bint copies  # The block at `kept` is shared, so the first new one starts as its copy.


# How many of a block's holders would let go of it in this step.
cdef struct Leavers:
    int32_t at_once  # Those that do so before new blocks are taken, which may free the block.
    int32_t as_sharers  # Those that no longer need its bytes, so that the last holder may write.


@cython.final
cdef class StepPlan:
    cdef tuple seqs
    cdef vector[int32_t] batch[3]
    cdef vector[int32_t] active  # The indices of the sequences for which `is_quiet` is false.
    cdef int64_t num_tokens
    cdef vector[Change] changes
    cdef vector[int64_t] needed  # New blocks, by group.
    cdef unordered_map[int64_t, Leavers] leavers  # By group and block.
    cdef DeviceCapacity capacity

    cdef int limit_tokens(self, int64_t most) except -1
    cdef int64_t make(self, DeviceCapacity capacity, int64_t block_size, bint raising) except -1
    cdef void plan_pages(self, int32_t index, GroupBlocks blocks, int64_t block_size) noexcept
    cdef void plan_state(self, int32_t index, BatchSequence seq, GroupBlocks blocks) noexcept
    cdef bint is_shared(self, GroupBlocks blocks, int32_t block) noexcept
    cdef void leave(self, GroupBlocks blocks, int32_t block, bint at_once, bint as_sharer) noexcept
    cdef vector[int64_t] count_kept(self) noexcept
