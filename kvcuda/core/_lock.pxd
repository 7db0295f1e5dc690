# A mutex for code that holds the GIL. Before Python 3.13, Python's own reads the clock each time.

from libcpp.mutex cimport mutex


cdef inline void acquire(mutex* lock) noexcept:
    if not lock.try_lock():
        with nogil:  # The holder may be waiting for the GIL.
            lock.lock()
