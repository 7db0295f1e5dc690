cimport cython
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libcpp.vector cimport vector

from ..paged._planes cimport Planes
from ._checksum cimport Checksum
from ._spill_table cimport SpillTable


@cython.final
cdef class BlockIds:
    cdef vector[int32_t] ids


@cython.final
cdef class CopyDescriptor:
    cdef Planes planes
    cdef uintptr_t kernel
    cdef vector[int32_t] blocks, host_blocks
    cdef tuple chunks
    cdef int64_t chunk_blocks, run_blocks, run_stride_bytes  # As in `Spacing`.
    cdef int64_t first_layer, num_layers
    cdef int64_t layer_bytes, block_bytes  # Of a block in `chunks`, which for packed is its body.
    cdef int64_t slice_bytes
    cdef bint is_staged  # False if `chunks` is device memory, which the kernel reaches directly.
    cdef public SpillTable spill_table  # None unless the blocks are packed.
    cdef Checksum checksum  # None unless `chunks` is a parcel.
    cdef list spill_owners  # Keeps the spills' memory alive while the transfer is queued.

    cdef char* address(self, int64_t host_block) noexcept
