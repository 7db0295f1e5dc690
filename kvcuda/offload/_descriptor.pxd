cimport cython
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libcpp.vector cimport vector

from ..paged._planes cimport Planes
from ._checksum cimport Checksum
from ._packing cimport SpillTable


@cython.final
cdef class BlockIds:
    cdef vector[int32_t] ids


@cython.final
cdef class CopyDescriptor:
    cdef Planes planes
    cdef uintptr_t kernel
    cdef vector[int32_t] blocks, host_blocks
    cdef tuple chunks
    cdef int64_t chunk_blocks, run_blocks, run_stride_bytes
    cdef int64_t first_layer, num_layers, layer_bytes, block_bytes, slice_bytes
    cdef bint is_staged
    cdef public SpillTable spill_table  # None unless the blocks are packed.
    cdef Checksum checksum  # None unless the other end is a parcel.
    cdef list owners  # Of its spills.

    cdef char* address(self, int64_t host_block) noexcept
