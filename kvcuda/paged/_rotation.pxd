cimport cython
from libc.stdint cimport int64_t

from ..core._stream cimport Stream
from ..core._view cimport View


@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class Rotation:
    cdef View q, positions, cos_sin
    cdef View q_weight, k_weight  # None without a norm.
    cdef float eps
    cdef bint interleaved


cdef Rotation read_rotation(
    View q, positions, cos_sin, q_weight, k_weight, eps, interleaved, int64_t tokens, int64_t width,
    Stream stream,
)
