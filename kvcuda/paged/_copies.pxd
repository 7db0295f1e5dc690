cimport cython
from libc.stdint cimport int64_t, uint32_t, uintptr_t

from ..core._args cimport CopyBlocksArgs, CopySlotsArgs
from ..core._memory cimport MemoryPool
from ..core._stream cimport Stream
from ..core._view cimport View
from ._planes cimport Planes


@cython.final
cdef class Copies:
    cdef MemoryPool pool
    cdef Planes planes, slot_planes
    cdef tuple written  # Every plane, and the faults.
    cdef list captured_scratch  # Scratch that another library's graph uses: see `take_scratch`.
    cdef CopyBlocksArgs block_args
    cdef CopySlotsArgs slot_args
    cdef uintptr_t block_kernel, slot_kernel

    cdef int copy_blocks(self, src, dst, Stream stream) except -1
    cdef int copy_slots(self, src, dst, Stream stream) except -1
    cdef View take_scratch(self, int64_t nbytes, Stream stream)
