cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from ..core._stream cimport Event
from ._policy cimport Policy


cdef class Claim


cdef struct Entry:
    int32_t references  # Claims, and children that are referenced.
    int32_t holders  # Claims that `reap` has not seen released.
    int32_t parent  # -1 for none.
    int32_t children
    bint named


@cython.final
cdef class Ledger:
    cdef Policy policy
    cdef vector[Entry] entries
    cdef vector[int32_t] unused  # Slots with no key and no reference. The last goes first.
    cdef int64_t num_idle  # Slots with a key and no reference.
    cdef dict index  # Slots by key.
    cdef list keys, fillers  # By slot.
    cdef list released  # Claims that `reap` has not seen.
    cdef vector[int32_t] dropped  # The slots of claims that nobody released.
    cdef dict waiting  # By stream: released claims, oldest first.
    cdef readonly int64_t size, num_held

    cdef Claim new_claim(self)
    cpdef reap(self, bint poll=*)
    cdef void hold(self, int32_t slot, int32_t change) noexcept
    cdef void refer(self, int32_t slot) noexcept
    cdef void unrefer(self, int32_t slot) noexcept
    cdef int settle(self, Claim claim) except -1
    cdef int cut_loose(self) except -1
    cdef int evict(self, int32_t slot) except -1
    cdef int unname(self, int32_t slot) except -1


@cython.final
@cython.no_gc_clear
cdef class Claim:
    cdef Ledger ledger  # None once it is released.
    cdef vector[int32_t] held
    cdef Event until
    cdef public object arrival
    cdef readonly list arrivals

    cdef Ledger owner(self)
    cdef void add(self, int32_t slot) noexcept
    cpdef Py_ssize_t match(self, list keys, Py_ssize_t start=*, stop=*) except -1
    cpdef count_hits(self)
    cpdef release(self, Event event=*)
