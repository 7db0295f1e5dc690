from ._memory cimport MemoryPool
from ._stream cimport Stream
from ._view cimport View


cdef int copy(View dst, View src, Stream stream) except -1
cdef int copy_strided(View dst, View src, Stream stream) except -1
cdef View to_device(View pinned, Stream stream)
cdef View stage(array, MemoryPool pool, Stream stream, str name)
cdef int wait_for_view(View view, bint reads) except -1
cdef int upload(View dst, array) except -1
cdef int clear(View dst) except -1
cdef object download(View src)
