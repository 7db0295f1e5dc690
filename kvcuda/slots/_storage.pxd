from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from ..core._memory cimport MemoryPool
from ..core._ndarray cimport ndarray
from ..blocks._manager cimport BlockManager


cdef class SlotStorage:
    cdef MemoryPool pool
    cdef readonly BlockManager manager
    cdef readonly int64_t slot_bytes
    cdef readonly bint on_host
    cdef vector[char*] addresses  # By slot.
    cdef list owners  # By slot: the Pages or the Pinning that it lies in.

    cdef ndarray lend(self, int32_t slot, keeper)
