from cuda.bindings cimport cydriver as cu


cdef int fail(cu.CUresult status, str doing) except -1
cdef bint is_forked() noexcept
cdef int refuse_fork() except -1


cdef inline int check(cu.CUresult status, str doing) except -1:
    return 0 if status == cu.CUDA_SUCCESS else fail(status, doing)
