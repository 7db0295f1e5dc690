from libc.stdint cimport uintptr_t


cdef enum Action:
    NOTHING     # Only record the event.
    LAUNCH      # Run kernel `handle` on the `nbytes` of arguments at `src`.
    COPY        # Copy `nbytes` from `src` to `dst`.
    COPY_ROWS   # Do the copies in the array of Rows at `src`, which takes `nbytes`, in any order.
    ZERO        # Clear `nbytes` at `dst`.
    WAIT_EVENT  # Wait for event `handle`, as it was last recorded.
    WAIT_FLAG   # Wait until the host has written 1 to the 32 bits at `src`.
    REPLAY      # Run graph `handle`.


cdef struct Rows:  # A 2D copy: `height` rows of `width` bytes.
    char* dst
    const char* src
    size_t width, height, dst_pitch, src_pitch


cdef struct Command:
    Action action
    uintptr_t handle
    const char* src
    char* dst
    size_t nbytes
    unsigned grid[3]
    unsigned threads
    bint overlap  # Allow a dependent launch. The kernel must call wait_for_producer().


cdef enum:  # The handles CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
    DEFAULT_STREAM = 1
    PER_THREAD_STREAM = 2


cdef class Backend:
    cdef readonly int ordinal  # -1 for the host device.
    cdef readonly str name
    cdef readonly str bus_id  # As in /sys/bus/pci/devices, or None.
    cdef readonly int lowest_priority, highest_priority
    cdef readonly dict kernels  # Handles by name.
    cdef public bint can_map  # Kernels reach pinned memory at its host address.
    cdef unsigned long gil_keeper  # The thread whose submits keep the GIL, or 0. See KeepGil.

    cpdef int check_process(self) except -1
    cpdef int synchronize(self) except -1

    cdef char* allocate(self, size_t nbytes, bint on_host) except? NULL
    cdef int deallocate(self, char* address, bint on_host) except -1
    cdef char* map_pages(self, size_t nbytes) except? NULL
    cdef int unmap_pages(self, char* address, size_t nbytes) except -1
    cdef int pin(self, char* address, size_t nbytes) except -1
    cdef int unpin(self, char* address) except -1

    cdef uintptr_t create_stream(self, int priority) except 0
    cdef int destroy_stream(self, uintptr_t stream) except -1
    cdef object stream_priority(self, uintptr_t stream)
    cdef bint is_capturing(self, uintptr_t stream) except -1
    cdef int submit(self, uintptr_t stream, const Command* command, uintptr_t event) except -1

    cdef uintptr_t create_event(self, bint timing) except 0
    cdef bint is_done(self, uintptr_t event, bint make_progress) except -1
    cdef bint poll(self, uintptr_t event) noexcept nogil
    cdef int wait(self, uintptr_t event) except -1
    cdef double elapsed_ms(self, uintptr_t start, uintptr_t end) except? -1

    cdef int begin_capture(self, uintptr_t stream) except -1
    cdef uintptr_t end_capture(self, uintptr_t stream) except 0
    cdef int destroy_graph(self, uintptr_t graph) except -1


cdef inline Command new_command(Action action) noexcept:
    return Command(action, 0, NULL, NULL, 0, [1, 1, 1], 0, False)


cdef inline Command new_launch(
    uintptr_t kernel, const void* args, size_t nbytes, unsigned blocks, unsigned threads
) noexcept:
    return Command(LAUNCH, kernel, <const char*>args, NULL, nbytes, [blocks, 1, 1], threads, False)
