cimport cython
from libcpp.mutex cimport mutex


cdef inline void acquire(mutex* lock) noexcept:
    """Lock a mutex while holding the GIL. Python's own locks read the clock, before 3.13."""
    if not lock.try_lock():
        with nogil:  # The holder may be waiting for the GIL.
            lock.lock()


@cython.final
cdef class Lock:
    cdef mutex mutex
    cdef unsigned long holder  # The id of the thread that holds the lock, or 0.
    cdef int depth, num_changes
    cdef bint reentrant
    cdef str owner
    cdef readonly str broken  # The error's message once the lock is broken, else None.

    cdef int enter(self, bint even_if_broken=*) except -1
    cpdef release(self)
    cpdef check(self)
    cpdef begin_change(self)
    cpdef end_change(self)
