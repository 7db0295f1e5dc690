cimport cython
from libc.stdint cimport int64_t, uint32_t, uintptr_t

from ..core._args cimport Divisor
from ..core._backend cimport Command
from ..core._view cimport View


@cython.final
cdef class Planes:
    cdef readonly object format
    cdef readonly tuple views
    cdef object __weakref__
    cdef View table
    cdef uint32_t vector_bytes, per_layer, piece_tokens
    cdef Divisor pieces  # To a page.
    cdef bint spans_heads  # Whether some vectors do.
    cdef int64_t num_blocks
    cdef int64_t page_vectors  # Of the largest plane.

    cdef Planes for_slots(self)
    cdef uintptr_t kernel(self, str operation) except 0
    cdef void shape_launch(self, Command* command, int64_t num_planes) noexcept
    cdef void shape_tiles(self, Command* command, int64_t num_planes) noexcept


cdef inline int64_t stride_of(View view, int axis) noexcept:
    """An axis of one element may have any stride, which must not narrow the vectors."""
    return view.stride[axis] if view.extent[axis] > 1 else 0


cdef inline int64_t alignment_bits(View view) noexcept:
    """The address, the strides and the length of a head, in bytes, ORed together."""
    cdef int64_t bits = <int64_t>view.data | view.extent[view.num_dims - 1] * view.element.itemsize
    cdef int axis
    for axis in range(view.num_dims - 1):
        bits |= stride_of(view, axis)
    return bits


cdef int require_compact_heads(View view, str name) except -1
cdef int refuse_overlap(View rows, str name, View other, str other_name) except -1
