cimport cython
from libc.stdint cimport int64_t, uint32_t

from ..core._args cimport HeadArgs, HeadPart
from ..core._stream cimport Stream
from ..core._view cimport View
from ._rotation cimport Rotation


@cython.final
cdef class HeadLayer:
    cdef HeadPart k, v
    cdef int64_t alignment_bits  # Of the pages of K and V, but not of their scales.
    cdef tuple arrays


@cython.final
cdef class HeadKernels:
    cdef uint32_t page_format  # RAW for opaque rows.
    cdef bint is_scaled
    cdef list layers
    cdef View faults, k_scales, v_scales
    cdef HeadArgs args
    # Kernels come in tuples, as `launch` takes them.
    cdef list stores, rotations  # The specialised kernels, or None, by row format.
    cdef tuple any_format  # For other formats, if a head fits a warp's registers.
    cdef tuple any_head  # For all other heads, an element at a time.
    cdef tuple gathers
    cdef object without_norm  # None unless the pages are float16 or bfloat16.

    cdef int store(self, int index, View k, View v, View slots, Stream stream) except -1
    cdef int rotate_and_store(
        self, int index, Rotation rotation, View k, View v, View slots, Stream stream
    ) except -1
    cdef int gather(self, int index, View k, View v, View slots, Stream stream) except -1
    cdef int64_t describe(
        self, HeadArgs* args, HeadLayer layer, View k, View v, View slots
    ) noexcept
    cdef bint fits_lanes(
        self, HeadArgs* args, HeadLayer layer, int64_t row_bits, int quads
    ) noexcept
    cdef int launch(
        self, HeadArgs* args, tuple kernels, int64_t lanes, Stream stream, tuple written,
        tuple read, without_norm=*,
    ) except -1
