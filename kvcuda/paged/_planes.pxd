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
    cdef View table  # On the device: a Plane for each view.
    cdef uint32_t vector_bytes, per_layer, piece_tokens
    cdef Divisor pieces  # In a block: more than 1 if the format has fewer tokens than the views.
    cdef bint spans_heads  # Whether a vector may hold bytes of two heads.
    cdef int64_t num_blocks
    cdef int64_t page_vectors  # Of the largest plane.

    cdef Planes for_slots(self)
    cdef uintptr_t kernel(self, str operation) except 0
    cdef void shape_launch(self, Command* command, int64_t num_planes) noexcept
    cdef void shape_tiles(self, Command* command, int64_t num_planes) noexcept


cdef inline int64_t stride_of(View view, int axis) noexcept:
    """The stride in bytes, or 0 for an axis of one element, which must not narrow vectors."""
    return view.stride[axis] if view.extent[axis] > 1 else 0


cdef inline int64_t alignment_bits(View view) noexcept:
    """The address, the strides and the length of a head, in bytes, ORed together.

    The lowest set bit is then the widest vector that is aligned everywhere in the array.
    """
    cdef int64_t bits = <int64_t>view.data | view.extent[view.num_dims - 1] * view.element.itemsize
    cdef int axis
    for axis in range(view.num_dims - 1):
        bits |= stride_of(view, axis)
    return bits


cdef int require_compact_heads(View view, str name) except -1
cdef int refuse_overlap(View rows, str name, View other, str other_name) except -1
