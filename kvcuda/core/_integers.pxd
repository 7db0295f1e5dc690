from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector


cpdef int64_t read_int(value, str name, int64_t least, int64_t most) except? -1
cdef int read_ints(values, str name, int32_t least, int32_t most, vector[int32_t]& out) except -1
