"""Device and pinned memory. A free waits for the whole GPU, so dropped memory is kept for reuse.

Queued work owns its operands, so kvcuda has no work left on a dropped allocation, and any stream
can reuse it. But another library may still have work queued on an allocation that was exported. So
exported memory is never reused, only freed, since the free waits for that library's work too.
"""

cimport cython
from libc.stdint cimport uintptr_t

from ._backend cimport Backend

from ._host_memory import available_bytes

# `trim_excess` frees spare memory above IDLE_SPARE_BYTES if kvcuda has no work queued, when the
# free is unlikely to wait, and above MAX_SPARE_BYTES in any case.
cdef int64_t IDLE_SPARE_BYTES = 256 << 20
# Pinned memory may be spare on top of that limit, since packed offloads reserve from it.
cdef int64_t IDLE_SPARE_HOST_BYTES = 256 << 20
cdef int64_t MAX_SPARE_BYTES = <int64_t>4 << 30
# A spare chunk counts as at least this much, so that the limits also bound the number of chunks.
cdef int64_t SMALL_BYTES = 64 << 10
# From this size, checking the host's available memory costs little beside the pinning itself.
cdef int64_t LARGE_BYTES = 64 << 20

PAGE_BYTES = 2 << 20  # Pages come in multiples of this.


cdef int64_t size_class(int64_t nbytes) noexcept:
    """Round up, by at most a quarter or 2 MiB, so that similar requests share chunks."""
    cdef int64_t step = 512
    while step * 8 <= nbytes and step < 2 << 20:
        step *= 2
    return (max(nbytes, 1) + step - 1) & -step


cdef char* allocate_fresh(Backend backend, int64_t nbytes, bint on_host) except? NULL:
    """New memory from the backend, or NULL if there is too little.

    Linux would grant host memory past a container's limit, and kill the process that touches it.
    """
    if (on_host or backend.ordinal < 0) and nbytes >= LARGE_BYTES and nbytes > available_bytes():
        return NULL
    return backend.allocate(nbytes, on_host)


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Allocation:
    """A chunk of a MemoryPool, which becomes spare when this object is dropped."""

    def __dealloc__(self):
        if self.address:
            self.pool.add_spare(self.address, self.nbytes, self.on_host, self.exported)


@cython.final
@cython.no_gc
cdef class AllocationBatch:
    """Many pinned allocations of one size, without the cost of an object for each."""

    def __cinit__(self, MemoryPool pool not None, size_t count, int64_t nbytes):
        pool.timeline.backend.check_process()
        self.pool, self.nbytes = pool, size_class(nbytes)
        self.addresses.reserve(count)
        while self.addresses.size() < count:
            address = pool.take_spare(self.nbytes, True)
            if not address:
                fresh = pool.allocate(self.nbytes, True, False)
                address = fresh.address
                fresh.address = NULL
            self.addresses.push_back(address)

    def __dealloc__(self):
        self.clear()

    cdef Allocation take(self, size_t index):
        """Move one chunk out of the batch, into an Allocation of its own."""
        cdef Allocation allocation = Allocation.__new__(Allocation)
        allocation.pool, allocation.nbytes, allocation.on_host = self.pool, self.nbytes, True
        allocation.address = self.addresses[index]
        self.addresses[index] = NULL
        return allocation

    cdef void clear(self) noexcept:
        for address in self.addresses:
            if address:
                self.pool.add_spare(address, self.nbytes, True, False)
        self.addresses.clear()


@cython.final
@cython.no_gc
cdef class Pages:
    """Device memory that goes back to the driver as soon as it is dropped, without a wait.

    Its holder must therefore keep it until all work on it has ended, other libraries' too.
    """

    def __cinit__(self, MemoryPool pool not None, int64_t nbytes):
        self.pool, self.nbytes = pool, nbytes
        self.address = pool.timeline.backend.map_pages(nbytes)
        if not self.address:
            pool.trim()
            self.address = pool.timeline.backend.map_pages(nbytes)
        if not self.address:
            pool.refuse_shortage(nbytes)
        pool.paged_bytes += nbytes

    def __dealloc__(self):
        if self.address:
            self.pool.paged_bytes -= self.nbytes
            self.pool.timeline.backend.unmap_pages(self.address, self.nbytes)


@cython.final
@cython.no_gc
cdef class Pinning:
    """Pins a NumPy array of bytes in place. Unpinning waits for the GPU, so the pool defers it."""

    def __cinit__(self, MemoryPool pool not None, array):
        cdef char* address = <char*><uintptr_t>array.ctypes.data
        self.pool, self.nbytes, self.array = pool, array.nbytes, array
        pool.timeline.backend.pin(address, self.nbytes)
        self.address = address
        pool.pinned_bytes += self.nbytes

    def __dealloc__(self):
        if self.address and self.pool.timeline.backend.ordinal < 0:  # There is nothing to unpin.
            self.pool.pinned_bytes -= self.nbytes
        elif self.address:
            self.pool.dropped_pins.append((<uintptr_t>self.address, self.nbytes, self.array))


@cython.final
cdef class MemoryPool:
    """One device's caching allocator, for its own memory and for pinned memory."""

    def __init__(self, Timeline timeline):
        self.timeline, self.dropped_pins = timeline, []

    cdef Allocation allocate(self, int64_t nbytes, bint on_host, bint may_trim):
        """Without `may_trim`, only running out of memory makes this wait for the device."""
        backend = self.timeline.backend
        backend.check_process()
        cdef Allocation allocation = Allocation.__new__(Allocation)
        nbytes = size_class(nbytes)
        allocation.pool, allocation.nbytes, allocation.on_host = self, nbytes, on_host
        allocation.address = self.take_spare(nbytes, on_host)
        # Finished work may still hold a chunk of this size. A small one is not worth a sweep.
        if not allocation.address and nbytes > SMALL_BYTES:
            self.timeline.sweep()
            allocation.address = self.take_spare(nbytes, on_host)
        if allocation.address:
            return allocation

        if may_trim:
            self.trim_excess()
        self.num_driver_allocations += 1
        allocation.address = allocate_fresh(backend, nbytes, on_host)
        if not allocation.address:
            self.trim()
            allocation.address = allocate_fresh(backend, nbytes, on_host)
        if not allocation.address and on_host:
            raise MemoryError(
                f"cannot pin {nbytes:,} bytes of host memory for {self.timeline.device}; "
                f"{available_bytes():,} are available"
            )
        if not allocation.address:
            self.refuse_shortage(nbytes)
        return allocation

    cdef int refuse_shortage(self, int64_t nbytes) except -1:
        raise MemoryError(
            f"{self.timeline.device} is out of memory: {nbytes:,} bytes are needed, and "
            f"{self.timeline.device.free_bytes:,} are free"
        )

    def require_room(self, int64_t nbytes):
        """Raise unless the device has that much free, so that a large request fails quickly."""
        if nbytes > self.timeline.device.free_bytes:
            self.trim()
            if nbytes > self.timeline.device.free_bytes:
                self.refuse_shortage(nbytes)

    cdef char* take_spare(self, int64_t nbytes, bint on_host) noexcept:
        cdef vector[SpareChunk]* chunks = &self.spare[nbytes * 2 + on_host]
        if chunks.empty():
            return NULL
        address = chunks.back().address
        chunks.pop_back()
        self.spare_bytes -= max(nbytes, SMALL_BYTES)
        self.spare_host_bytes -= nbytes * on_host
        return address

    cdef int64_t shortfall(self, size_t count, int64_t nbytes) noexcept:
        """The bytes that an AllocationBatch would have to pin, beyond the spare ones."""
        nbytes = size_class(nbytes)
        return (count - min(count, self.spare[nbytes * 2 + True].size())) * nbytes

    cdef void add_spare(self, char* address, int64_t nbytes, bint on_host, bint exported) noexcept:
        self.spare[0 if exported else nbytes * 2 + on_host].push_back(SpareChunk(address, on_host))
        self.spare_bytes += max(nbytes, SMALL_BYTES)
        self.spare_host_bytes += nbytes * (on_host and not exported)

    cpdef int unpin_dropped(self) except -1:
        """Unpin the arrays of dropped Pinnings. Waits for the device if there are any."""
        self.timeline.sweep()
        while self.dropped_pins:
            entry = self.dropped_pins.pop()  # Keeps the array alive during the unpin.
            self.timeline.backend.unpin(<char*><uintptr_t>entry[0])
            self.pinned_bytes -= entry[1]
        return 0

    cpdef int trim(self) except -1:
        """Free all spare memory. Waits for the device if there is any."""
        cdef unordered_map[int64_t, vector[SpareChunk]] to_free
        self.unpin_dropped()
        to_free.swap(self.spare)  # Other threads may use the pool while a free waits.
        self.spare_bytes = self.spare_host_bytes = 0
        for entry in to_free:
            for chunk in entry.second:
                self.timeline.backend.deallocate(chunk.address, chunk.on_host)
        return 0

    cpdef int trim_excess(self) except -1:
        idle_bytes = IDLE_SPARE_BYTES + min(self.spare_host_bytes, IDLE_SPARE_HOST_BYTES)
        if self.spare_bytes > (MAX_SPARE_BYTES if self.timeline.busy else idle_bytes):
            self.trim()
        return self.unpin_if_idle()

    cpdef int unpin_if_idle(self) except -1:
        return self.unpin_dropped() if self.dropped_pins and not self.timeline.busy else 0
