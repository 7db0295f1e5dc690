"""Reading integer arguments, such as sizes, ids and slots, with errors that name them."""

import numpy as np

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check

ctypedef fused Integer:
    int32_t
    int64_t

cdef Py_ssize_t MAX_LENGTH = 1 << 26
cdef type NUMPY_ARRAY = np.ndarray
cdef object INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64)


cdef int refuse(value, str name, int64_t least, int64_t most) except -1:
    if isinstance(value, bool) or not PyIndex_Check(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    raise ValueError(f"{name} is {value}, but must be from {least} to {most}")


cdef inline bint convert(value, int64_t least, int64_t most, int64_t* out) except -1:
    cdef int overflow = 0
    if type(value) is not int and (isinstance(value, bool) or not PyIndex_Check(value)):
        return False
    out[0] = PyLong_AsLongLongAndOverflow(value, &overflow)
    return not overflow and least <= out[0] <= most


cpdef int64_t read_int(value, str name, int64_t least, int64_t most) except? -1:
    cdef int64_t number = 0
    if not convert(value, least, most, &number):
        refuse(value, name, least, most)
    return number


cdef int read_ints(values, str name, int32_t least, int32_t most, vector[int32_t]& out) except -1:
    """Copy a list, tuple, range or one-dimensional NumPy array over `out`."""
    cdef int64_t number = 0
    cdef bint is_array = not isinstance(values, (list, tuple)) and type(values) is not range
    if is_array:
        if not isinstance(values, NUMPY_ARRAY):
            raise TypeError(f"{name} must be a list or NumPy array of integers, not {type(values)}")
        if values.ndim != 1:
            raise ValueError(f"{name} has shape {values.shape}, but must have one dimension")
    if len(values) > MAX_LENGTH:
        raise ValueError(f"{name} has {len(values):,} entries, over the limit of {MAX_LENGTH:,}")
    if is_array:
        dtype = values.dtype
        if (dtype is INT64 or dtype is INT32) and read_buffer(values, least, most, out):
            return 0
        values = values.tolist()
    out.clear()
    for value in values:
        if not convert(value, least, most, &number):
            refuse(value, f"{name}[{out.size()}]", least, most)
        out.push_back(number)
    return 0


cdef bint read_buffer(values, int32_t least, int32_t most, vector[int32_t]& out) except -1:
    """The fast path, for compact int32 and int64. Returns False if it cannot vouch for them."""
    cdef Py_buffer buffer
    PyObject_GetBuffer(values, &buffer, PyBUF_STRIDES)
    try:
        if buffer.strides[0] != buffer.itemsize or <size_t>buffer.buf % buffer.itemsize:
            return False
        out.resize(buffer.shape[0])
        if buffer.itemsize == 8:
            return narrow(<int64_t*>buffer.buf, out.data(), buffer.shape[0], least, most)
        return narrow(<int32_t*>buffer.buf, out.data(), buffer.shape[0], least, most)
    finally:
        PyBuffer_Release(&buffer)


cdef inline bint narrow(
    const Integer* values, int32_t* out, Py_ssize_t count, int32_t least, int32_t most
) noexcept:
    """Both differences are positive only within range. With no branch, the loop is vectorised."""
    cdef Integer signs = 0
    cdef Py_ssize_t i
    for i in range(count):
        signs |= (values[i] - least) | (most - values[i])
        out[i] = <int32_t>values[i]
    return signs >= 0
