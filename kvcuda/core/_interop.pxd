from ._memory cimport MemoryPool
from ._stream cimport Stream
from ._view cimport View


cpdef object device_of(array, str name)
cdef object adopt(array, MemoryPool pool, Stream stream, str name, bint in_place=*)
cdef View as_input(array, MemoryPool pool, Stream stream, str name, list_dtype)
cdef int refuse_host_data(array, str name, where) except -1
cdef View as_output(array, MemoryPool pool, Stream stream, str name)
cdef (int, int) dlpack_device(View view) noexcept
cdef int order_consumer(View view, Stream stream) except -1
cdef dict cuda_array_interface(View view)
