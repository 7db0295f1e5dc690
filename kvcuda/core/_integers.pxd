from libc.stdint cimport int64_t
from libcpp.vector cimport vector


cpdef int64_t read_int(value, str name, int64_t least, int64_t most) except? -1
cdef int read_ints(values, str name, int64_t least, int64_t most, vector[int64_t]& out) except -1
