"""The dtypes that an array can have, and what DLPack and the kernels call them."""

import ml_dtypes
import numpy as np

cimport cython

from ._args cimport BFLOAT16, E4M3, E5M2, FLOAT16, FLOAT32, RAW


@cython.final
cdef class DType:
    """An element type. There is one instance for each dtype, so compare them with `is`."""

    def __init__(self, dtype, int dlpack_code, Format format=RAW):
        self.numpy = np.dtype(dtype)
        self.itemsize = self.numpy.itemsize
        self.dlpack_code, self.format = dlpack_code, format

    def __str__(self):
        return self.numpy.name


cdef list ALL = [
    DType(ml_dtypes.bfloat16, 4, BFLOAT16),
    DType(np.float16, 2, FLOAT16),
    DType(np.float32, 2, FLOAT32),
    DType(ml_dtypes.float8_e4m3fn, 10, E4M3),
    DType(ml_dtypes.float8_e5m2, 12, E5M2),
    DType(np.float64, 2),
    *[DType(f"int{bits}", 0) for bits in (64, 32, 16, 8)],
    *[DType(f"uint{bits}", 1) for bits in (64, 32, 16, 8)],
    DType(np.bool_, 6),
]
cdef dict BY_NUMPY = {known.numpy: known for known in ALL}


cpdef DType as_dtype(dtype, str name="dtype"):
    for known in ALL:  # The fast path, for an array's own dtype.
        if (<DType>known).numpy is dtype:
            return <DType>known
    try:
        return BY_NUMPY[np.dtype(dtype) if dtype is not None else None]
    except (TypeError, KeyError):
        names = ", ".join([str(known) for known in ALL])
        raise TypeError(f"{name} is {dtype!r}, but must be one of {names}") from None


cdef DType from_dlpack(int code, int bits):
    for known in ALL:
        if (<DType>known).dlpack_code == code and (<DType>known).itemsize * 8 == bits:
            return known
    return None
