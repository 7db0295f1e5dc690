cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.deque cimport deque as Deque
from libcpp.vector cimport vector

from ..core._stream cimport Event
from ._key_chain cimport KeyChain
from ._policy cimport Ending, EvictionPolicy


cdef class BlockRefs


cdef struct BlockEntry:
    uint64_t tag  # The hash by which the policy knows the key. The same in every process.
    int32_t references  # The BlockRefs that list the block, plus its referenced children.
    int32_t holders  # Those BlockRefs, less the ones that `collect_released` has seen released.
    int32_t parent, first_child, next_sibling, prev_sibling  # -1 for none.
    char has_key
    char frozen  # It has been published, so its holders must copy it to write.
    char kept  # A hit is expected to need it, so `discard` spares it.
    char foreign  # Its bytes may be those of another group's blocks.


cdef inline int32_t pop(Deque[int32_t]& freed, bint oldest) noexcept:
    cdef int32_t item = freed.front() if oldest else freed.back()
    if oldest:
        freed.pop_front()
    else:
        freed.pop_back()
    return item


cdef class Allocator:
    cdef int64_t available(self, int group) noexcept
    cdef tuple census(self, int group)
    cdef int32_t take(self, int group, bint oldest) except -1
    cdef void free(self, int group, int32_t block) noexcept
    cdef void count_in_use(self, int group, int32_t block, int change) noexcept


cdef class KeyListener:
    cdef int stored(self, KeyChain chain, int64_t at) except -1
    cdef int removed(self, key) except -1


@cython.final
cdef class BlockManager:
    cdef EvictionPolicy policy
    cdef vector[BlockEntry] entries
    cdef Deque[int32_t] unused  # Blocks with no key and no reference, in the order they were freed.
    cdef readonly int64_t num_cached  # Blocks with a key and no reference.
    cdef readonly int64_t num_evictions  # Keys that were dropped to make room.
    cdef dict index  # Blocks by key.
    cdef list keys  # By block.
    cdef list filled_by  # By block: the BlockRefs filling it, or if `fenced` that work's Event.
    cdef list released  # Released BlockRefs that `collect_released` has not seen yet.
    cdef vector[int32_t] dropped  # The blocks of BlockRefs that were destroyed without a release.
    cdef dict waiting  # By stream: released BlockRefs whose events are pending, oldest first.
    cdef list fences  # By block: None, or a tuple of the events that its next user must wait for.
    cdef list fence_log  # FenceRecords, oldest first, so that completed events can be cleared.
    cdef readonly bint fenced
    cdef readonly int64_t size, num_held  # Blocks in all, and blocks with a holder.
    cdef readonly int64_t num_cuts  # Calls of `cut_chains`.
    cdef public list lost_keys  # If set, each block that loses its key is appended.
    cdef public KeyListener listener
    cdef list chains  # After `keep_origins`, by block: the chain that its key came with.

    # Where several groups share one memory and one policy:
    cdef Allocator allocator
    cdef int group
    cdef int32_t policy_offset  # Added to a block's id to give its index in the policy.

    cdef BlockRefs empty_refs(self)
    cpdef int64_t num_idle(self) noexcept
    cpdef int64_t num_available(self) noexcept
    cpdef collect_released(self, bint poll=*)
    cpdef guard(self, list blocks, Event event)
    cdef int fill_by(self, int32_t block, Event event) except -1
    cdef int fence(self, int32_t block, Event event) except -1
    cdef int clear_fences(self) except -1
    cdef int drop(self, int32_t block, Event event) except -1
    cdef int32_t find(self, key) except -2
    cpdef end_use(self, list keys, int64_t start, int64_t stop, Ending ending)
    cdef int discard(self, key) except -1
    cdef int set_key(
        self, int32_t block, KeyChain chain, int64_t at, int32_t parent, filled_by
    ) except -1
    cdef void hold(self, int32_t block, int32_t change) noexcept
    cdef void refer(self, int32_t block) noexcept
    cdef void unrefer(self, int32_t block) noexcept
    cdef void free(self, int32_t block) noexcept
    cdef int settle(self, BlockRefs refs) except -1
    cdef int cut_chains(self) except -1
    cdef int evict(self, int32_t block) except -1
    cdef int drop_family(self, int32_t top, bint evicting, list removed=*) except -1
    cdef int drop_key(self, int32_t block) except -1


@cython.final
@cython.no_gc_clear
cdef class BlockRefs:
    cdef BlockManager manager  # None once it is released.
    cdef vector[int32_t] held
    cdef Event until  # The event that it was released with.
    cdef public object ready  # If set, what a hit on a block that it fills must wait for.
    cdef readonly list wait_list
    cdef object __weakref__

    cdef BlockManager owner(self)
    cdef void add(self, int32_t block) noexcept
    cdef int add_to_wait_list(self, ready) except -1
    cdef bint add_filled(self, int32_t block, bint early) except -1
    cdef int32_t take_one(self, bint oldest) except -1
    cpdef Py_ssize_t match(self, list keys, Py_ssize_t start=*, stop=*, bint early=*) except -1
    cpdef take(self, int64_t count, bint oldest=*)
    cpdef count_hits(self)
    cpdef refresh(self)
    cdef int64_t count_new(self) noexcept
    cdef void end_use(self, Ending ending) noexcept
    cpdef release(self, Event event=*)
