"""Reading integer arguments, such as sizes, ids and slots, with errors that name them."""

import numpy as np

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check
from libc.stdint cimport int32_t
from libc.string cimport memcpy

cdef object NUMPY_ARRAY = np.ndarray, INT32 = np.dtype(np.int32), INT64 = np.dtype(np.int64)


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


cdef int read_ints(values, str name, int64_t least, int64_t most, vector[int64_t]& out) except -1:
    """Copy a list, tuple, range or one-dimensional NumPy array into the empty `out`."""
    cdef int64_t number = 0
    if isinstance(values, NUMPY_ARRAY):
        if values.ndim != 1:
            raise ValueError(f"{name} has shape {values.shape}, but must have one dimension")
        dtype = values.dtype
        if dtype is INT64 or dtype is INT32:
            return read_buffer(values, name, least, most, out)
        values = values.tolist()
    elif not isinstance(values, (list, tuple, range)):
        raise TypeError(f"{name} must be a list or a NumPy array of integers, not {type(values)}")
    out.reserve(min(len(values), 1 << 20))
    for value in values:
        if not convert(value, least, most, &number):
            refuse(value, f"{name}[{out.size()}]", least, most)
        out.push_back(number)
    return 0


cdef int read_buffer(values, str name, int64_t least, int64_t most, vector[int64_t]& out) except -1:
    cdef Py_buffer buffer
    cdef Py_ssize_t i
    cdef int32_t narrow = 0
    PyObject_GetBuffer(values, &buffer, PyBUF_RECORDS_RO)
    try:
        out.resize(buffer.shape[0])
        for i in range(buffer.shape[0]):
            if buffer.itemsize == 8:
                memcpy(&out[i], <char*>buffer.buf + i * buffer.strides[0], 8)
            else:
                memcpy(&narrow, <char*>buffer.buf + i * buffer.strides[0], 4)
                out[i] = narrow
            if not least <= out[i] <= most:
                refuse(out[i], f"{name}[{i}]", least, most)
    finally:
        PyBuffer_Release(&buffer)
    return 0
