cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from ..core._args cimport IdArray
from ..core._memory cimport MemoryPool
from ..core._stream cimport Stream
from ..core._view cimport View


@cython.final
@cython.no_gc
cdef class Ids:
    """Ids as a call got them: checked values on the host, or an array on the device."""

    cdef MemoryPool pool
    cdef int64_t count
    cdef vector[int32_t] host  # Empty if the ids were given on the device.
    cdef View device  # For ids from the host, None until `on_device` uploads them.

    cdef View on_device(self, Stream stream)


cdef inline IdArray id_array(View ids) noexcept:
    return IdArray(ids.data, ids.stride[0], ids.element.itemsize)


cdef Ids read_ids(ids, MemoryPool pool, Stream stream, str name, int64_t limit)
cdef int check_ids(View view, str name) except -1
cdef int refuse_repeats(
    const vector[int32_t]& ids, str name, int64_t null_block, int64_t per_block
) except -1
