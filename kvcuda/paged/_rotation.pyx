"""Checks the arguments that `rotate_and_store` has beyond a store's."""

import numpy as np

cimport cython
from libc.float cimport FLT_MAX

from ..core._args cimport BFLOAT16, FLOAT16, FLOAT32, MAX_INDEX
from ..core._interop cimport as_input
from ._ids cimport Ids, read_ids
from ._planes cimport require_compact_heads, stride_of

cdef object LIST_DTYPE = np.dtype(np.float32)


@cython.final
@cython.no_gc
@cython.freelist(2)
cdef class Rotation:
    pass


cdef Rotation read_rotation(
    View q, positions, cos_sin, q_weight, k_weight, eps, interleaved, int64_t tokens, int64_t width,
    Stream stream,
):
    """Check the arguments for `tokens` slots and heads of `width`, and put them on the device."""
    cdef Rotation rotation = Rotation.__new__(Rotation)
    check_queries(q, tokens, width)
    if interleaved not in (False, True):
        raise TypeError(f"interleaved is {interleaved!r}, but must be True or False")
    rotation.q, rotation.eps, rotation.interleaved = q, read_eps(eps), interleaved
    rotation.cos_sin = as_input(cos_sin, q.pool, stream, "cos_sin", LIST_DTYPE)
    check_cos_sin(rotation.cos_sin, width)
    rotation.q_weight = read_weight(q_weight, "q_weight", q, stream)
    rotation.k_weight = read_weight(k_weight, "k_weight", q, stream)
    cdef Ids ids = read_ids(positions, q.pool, stream, "positions", rotation.cos_sin.extent[0])
    if ids.count < tokens:
        raise ValueError(f"positions has {ids.count} entries, but there are {tokens} slots")
    rotation.positions = ids.on_device(stream)
    return rotation


cdef int check_queries(View q, int64_t tokens, int64_t width) except -1:
    if q.element.format not in (FLOAT32, FLOAT16, BFLOAT16):
        raise TypeError(f"q is {q.element}, but must be float32, float16 or bfloat16")
    if q.num_dims != 3 or q.extent[2] != width or q.extent[1] > MAX_INDEX:
        raise ValueError(
            f"q has shape {q.get_shape()}, but this cache needs (tokens, query heads, {width})"
        )
    if q.extent[0] < tokens:
        raise ValueError(f"q has {q.extent[0]} rows, but there are {tokens} slots")
    return require_compact_heads(q, "q")


cdef float read_eps(eps) except -1:
    cdef double value
    try:
        value = eps
    except TypeError:
        raise TypeError(f"eps must be a number, not {type(eps)}") from None
    if not 0 <= value <= FLT_MAX:
        raise ValueError(f"eps is {eps}, but must be a float32 of at least 0")
    return value


cdef int check_cos_sin(View table, int64_t width) except -1:
    if table.element.format != FLOAT32:
        raise TypeError(f"cos_sin is {table.element}, but must be float32")
    cdef bint has_rows = table.num_dims == 2 and 1 <= table.extent[0] <= MAX_INDEX
    if not has_rows or table.extent[1] % 2 or not 2 <= table.extent[1] <= width:
        raise ValueError(
            f"cos_sin has shape {table.get_shape()}, but must be (positions, R), with a position "
            f"or more, and an even R from 2 to the head size {width}"
        )
    if not 0 <= stride_of(table, 0) <= MAX_INDEX:
        raise ValueError(
            f"cos_sin has {table.stride[0]:,} bytes from row to row, but must have 0 to "
            f"{MAX_INDEX:,}"
        )
    return require_compact_heads(table, "cos_sin")


cdef View read_weight(weight, str name, View q, Stream stream):
    if weight is None:
        return None
    cdef View view = as_input(weight, q.pool, stream, name, LIST_DTYPE)
    if view.element is not q.element and view.element.format != FLOAT32:
        raise TypeError(f"{name} is {view.element}, but must be float32, or {q.element} as q is")
    if view.num_dims != 1 or view.extent[0] != q.extent[2]:
        raise ValueError(f"{name} has shape {view.get_shape()}, but must have ({q.extent[2]},)")
    require_compact_heads(view, name)
    return view
