"""Waking a thread. Unlike `os.eventfd_write`, ringing neither needs the GIL nor gives it up."""

cimport cython
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint64_t
from posix.time cimport timespec
from posix.unistd cimport close


cdef extern from "<sys/eventfd.h>" nogil:
    enum:
        EFD_CLOEXEC, EFD_NONBLOCK

    int eventfd(unsigned initial, int flags)
    int eventfd_read(int descriptor, uint64_t* count)
    int eventfd_write(int descriptor, uint64_t count)


cdef extern from "<poll.h>" nogil:
    enum:
        POLLIN

    struct pollfd:
        int fd
        short events, revents

    int ppoll(pollfd* descriptors, size_t count, const timespec* timeout, const void* signals)


@cython.final
cdef class Doorbell:
    """Its `descriptor` is readable from a `ring` until the next `clear`."""

    def __cinit__(self):
        self.descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)
        if self.descriptor < 0:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        close(self.descriptor)

    cpdef void ring(self) noexcept nogil:
        eventfd_write(self.descriptor, 1)

    cpdef void clear(self) noexcept nogil:
        cdef uint64_t count
        eventfd_read(self.descriptor, &count)

    def wait(self, double seconds):
        """Block until the doorbell rings or `seconds` pass, and clear it."""
        with nogil:
            self.sleep(seconds)

    cdef void sleep(self, double seconds) noexcept nogil:
        cdef pollfd watched = pollfd(self.descriptor, POLLIN, 0)
        cdef timespec timeout
        timeout.tv_sec = <long>seconds
        timeout.tv_nsec = <long>((seconds - timeout.tv_sec) * 1e9)
        if ppoll(&watched, 1, &timeout, NULL) > 0:
            self.clear()
