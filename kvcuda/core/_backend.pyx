"""All that kvcuda asks of a device. `_cuda` and `_host` implement it."""

from contextlib import nullcontext


cdef class Backend:
    """Raw handles, with no ownership. Any method may be called from any thread."""

    cpdef int check_process(self) except -1:
        """Raise if this process is a fork that cannot use the device."""
        return 0

    def as_current(self):
        """A context manager within which this is the thread's current device."""
        return nullcontext()

    def adopt_thread(self):
        """Keep this device current on the calling thread, as `poll` and NIXL's calls need.

        It cannot be undone, so it is only for threads that kvcuda started.
        """

    cpdef int synchronize(self) except -1:
        """Block until every stream is idle, other libraries' too."""
        raise NotImplementedError

    cdef char* allocate(self, size_t nbytes, bint on_host) except? NULL:
        """Device or pinned memory, aligned to 256 bytes, or NULL if there is too little."""
        raise NotImplementedError

    def measure_memory(self):
        """The device's free bytes, and its total."""
        raise NotImplementedError

    cdef int deallocate(self, char* address, bint on_host) except -1:
        """May block until the whole device is idle."""
        raise NotImplementedError

    cdef char* map_pages(self, size_t nbytes) except? NULL:
        """Device memory in whole pages of 2 MiB, or NULL if there is too little."""
        raise NotImplementedError

    cdef int unmap_pages(self, char* address, size_t nbytes) except -1:
        """This does not wait for the device, so no queued work may still use the pages."""
        raise NotImplementedError

    cdef int pin(self, char* address, size_t nbytes) except -1:
        raise NotImplementedError

    def device_address(self, uintptr_t pinned):
        """The address at which kernels reach memory that `pin` was given. Needs `can_map`."""
        return pinned

    cdef int unpin(self, char* address) except -1:
        """May block until the whole device is idle."""
        raise NotImplementedError

    cdef uintptr_t create_stream(self, int priority) except 0:
        raise NotImplementedError

    cdef int destroy_stream(self, uintptr_t stream) except -1:
        raise NotImplementedError

    cdef object stream_priority(self, uintptr_t stream):
        """The priority of a stream of this device, or None for any other stream."""
        raise NotImplementedError

    cdef bint is_capturing(self, uintptr_t stream) except -1:
        """Raises if work on this stream would break another stream's capture."""
        raise NotImplementedError

    cdef int submit(self, uintptr_t stream, const Command* command, uintptr_t event) except -1:
        """Queue a command, then record `event` unless it is 0. Blocks while the queue is full."""
        raise NotImplementedError

    cdef uintptr_t create_event(self, bint timing) except 0:
        raise NotImplementedError

    cdef bint is_done(self, uintptr_t event, bint make_progress) except -1:
        """With `make_progress`, the host device runs the event's work, so that polling ends."""
        raise NotImplementedError

    cdef bint poll(self, uintptr_t event) noexcept nogil:
        """`is_done` without the GIL, after `adopt_thread`. Also true if the device has failed."""
        return True

    cdef int wait(self, uintptr_t event) except -1:
        raise NotImplementedError

    cdef double elapsed_ms(self, uintptr_t start, uintptr_t end) except? -1:
        raise NotImplementedError

    cdef int begin_capture(self, uintptr_t stream) except -1:
        raise NotImplementedError

    cdef uintptr_t end_capture(self, uintptr_t stream) except 0:
        """Returns a graph that is ready to replay."""
        raise NotImplementedError

    cdef int destroy_graph(self, uintptr_t graph) except -1:
        raise NotImplementedError
