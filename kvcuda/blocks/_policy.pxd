from libc.stdint cimport int16_t, int32_t, int64_t, uint32_t, uint64_t
from libcpp.set cimport set
from libcpp.utility cimport pair
from libcpp.vector cimport vector


cdef extern from *:
    void prefetch_line "__builtin_prefetch"(const void* address)


cdef struct Use:
    int64_t stamp  # Orders all uses.
    uint32_t time  # Admissions until then.
    int16_t cohort
    char is_candidate
    char is_counted  # Its cohort counts it among the keys that wait for a return.


cdef struct Ending:  # What is known of a request that has been closed.
    int32_t label  # Its number.
    int64_t num_new  # Its blocks that had never been asked for before.


cdef class EvictionPolicy:
    cdef vector[Use] uses  # Each block's last.
    cdef vector[set[pair[int64_t, int32_t]]] candidates  # By cohort: stamps and blocks.
    # The last candidate, or -1. It joins its set only when it must, since most are gone by then: a
    # victim's parent is the next victim, and a block that a window has passed is discarded.
    cdef int32_t unsorted
    cdef int64_t stamps
    cdef uint32_t now
    cdef dict labels  # Their numbers, from 1. 0 stands for none.

    cdef int number_of(self, label) except -1
    cdef void admit(self, int32_t block, uint64_t key_hash) noexcept
    cdef void reuse(self, int32_t block) noexcept
    cdef void refresh(self, int32_t block) noexcept
    cdef bint is_new(self, int32_t block) noexcept
    cdef void end_use(self, int32_t block, Ending ending, bint is_first) noexcept
    cdef void offer(self, int32_t block) noexcept
    cdef void withdraw(self, int32_t block) noexcept
    cdef void sort_last(self) noexcept
    cdef int32_t choose(self) noexcept
    cdef void remember(self, int32_t block, uint64_t key_hash, int32_t parent) noexcept
    cdef void disregard(self, int32_t block) noexcept
    cdef void prefetch(self, uint64_t key_hash) noexcept


cdef EvictionPolicy new_policy(name, int64_t capacity)
