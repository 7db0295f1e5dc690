"""Reading integer arguments, such as sizes, ids and slots, with errors that name them."""

cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyIndex_Check

ctypedef fused Integer:
    int32_t
    int64_t

cdef Py_ssize_t MAX_LENGTH = 1 << 26

cnp.import_array()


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
    cdef bint is_array = cnp.PyArray_Check(values)
    if is_array and cnp.PyArray_NDIM(values) != 1:
        raise ValueError(f"{name} has shape {values.shape}, but must have one dimension")
    if not is_array and not isinstance(values, (list, tuple)) and type(values) is not range:
        raise TypeError(f"{name} must be a list or NumPy array of integers, not {type(values)}")
    if len(values) > MAX_LENGTH:
        raise ValueError(f"{name} has {len(values):,} entries, over the limit of {MAX_LENGTH:,}")
    if is_array:
        if read_array(<cnp.ndarray>values, least, most, out):
            return 0
        values = values.tolist()
    out.clear()
    for value in values:
        if not convert(value, least, most, &number):
            refuse(value, f"{name}[{out.size()}]", least, most)
        out.push_back(number)
    return 0


def ints_as_bytes(values, str name, int32_t least, int32_t most):
    """The bytes of `values` as int32, which is little-endian wherever CUDA runs."""
    cdef vector[int32_t] out
    read_ints(values, name, least, most, out)
    return (<char*>out.data())[:out.size() * sizeof(int32_t)]


cdef bint read_array(
    cnp.ndarray values, int32_t least, int32_t most, vector[int32_t]& out
) except -1:
    """The fast path, for compact int32 and int64. False means that the slow path must decide."""
    cdef int kind = cnp.PyArray_TYPE(values)
    if kind != cnp.NPY_INT64 and kind != cnp.NPY_INT32 or not cnp.PyArray_ISCARRAY_RO(values):
        return False
    out.resize(cnp.PyArray_DIM(values, 0))
    if kind == cnp.NPY_INT64:
        return narrow(<int64_t*>cnp.PyArray_DATA(values), out.data(), out.size(), least, most)
    return narrow(<int32_t*>cnp.PyArray_DATA(values), out.data(), out.size(), least, most)


cdef inline bint narrow(
    const Integer* values, int32_t* out, Py_ssize_t count, int32_t least, int32_t most
) noexcept:
    """Copy `values` to `out`, and return True only if all are from `least` to `most`.

    A value out of range makes one difference negative. With no branch, the loop is vectorised.
    """
    cdef Integer signs = 0
    cdef Py_ssize_t i
    for i in range(count):
        signs |= (values[i] - least) | (most - values[i])
        out[i] = <int32_t>values[i]
    return signs >= 0
