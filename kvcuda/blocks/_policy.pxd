from libc.stdint cimport int16_t, int32_t, int64_t, uint32_t, uint64_t
from libcpp.set cimport set
from libcpp.utility cimport pair
from libcpp.vector cimport vector


cdef extern from *:
    void prefetch_line "__builtin_prefetch"(const void* address)


cdef struct Use:  # A block's last use.
    int64_t stamp  # Orders all uses.
    uint32_t time  # The policy's `now` at that use.
    int16_t cohort
    char is_candidate  # The block may be evicted.
    char is_counted  # Its cohort counts it among the keys that wait for a return.


cdef struct Ending:  # What is known of a request that has been closed.
    int32_t label  # From `EvictionPolicy.number_of`.
    int64_t num_new  # How many of its blocks have never been hit.


cdef class EvictionPolicy:
    cdef vector[Use] uses  # By block.
    cdef vector[set[pair[int64_t, int32_t]]] candidates  # By cohort: stamps and blocks.
    # The newest candidate, or -1. Its insertion into `candidates` is put off, since most are
    # withdrawn at once: a victim's parent is the next victim, and a window discards old blocks.
    cdef int32_t unsorted
    cdef int64_t stamps  # The last stamp given out.
    cdef uint32_t now  # The clock of ReusePolicy, which counts the keys admitted.
    cdef dict labels  # Each label's number, from 1. 0 stands for no label.

    cdef int number_of(self, label) except -1
    cdef void admit(self, int32_t block, uint64_t tag) noexcept
    cdef void reuse(self, int32_t block) noexcept
    cdef void refresh(self, int32_t block) noexcept
    cdef bint is_new(self, int32_t block) noexcept
    cdef void end_use(self, int32_t block, Ending ending, bint is_first) noexcept
    cdef void offer(self, int32_t block) noexcept
    cdef void withdraw(self, int32_t block) noexcept
    cdef void insert_unsorted(self) noexcept
    cdef int32_t choose(self) noexcept
    cdef void remember(self, int32_t block, uint64_t tag, int32_t parent) noexcept
    cdef void disregard(self, int32_t block) noexcept
    cdef void prefetch(self, uint64_t tag) noexcept


cdef EvictionPolicy new_policy(name, int64_t capacity)
