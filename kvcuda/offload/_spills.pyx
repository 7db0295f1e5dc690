"""The spills of a packed host cache: reserved whole for an offload, and cut to size after it.

A block never keeps its spill for the next offload, so a queued retrieve can hold on to the one
that it was given. Few blocks of real KV have one, so only those cost an object. The GIL is the
only lock here. Allocating from the pool may let another thread run, and so may making a container.
"""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from ..core._dtypes cimport as_dtype
from ..core._memory cimport Allocation, Batch, Pool
from ..core._stream cimport Event
from ..core._view cimport View
from ._packing cimport Spillway
from ._route cimport Route

from ..core._pinned import require_host_room

cdef int64_t CHECKED_BYTES = 64 << 20  # Asking Linux what is available takes about 50 us.


@cython.final
@cython.no_gc
cdef class Spill:
    cdef Allocation memory
    cdef int64_t nbytes


@cython.final
cdef class Reservation:
    """The largest spill for each block of one offload."""

    cdef Batch slots
    cdef vector[int32_t] blocks
    cdef Spillway spillway
    cdef list used  # The slots that were written, for retrieves that were queued behind it.
    cdef Event end
    cdef bint failed
    cdef int64_t number


cdef struct Writer:
    int64_t number  # Of the block's last offload while that is unsettled, and otherwise 0.
    int64_t index


@cython.final
cdef class Spills:
    cdef Pool pool
    cdef int64_t max_bytes, held_bytes, last_number
    cdef dict settled  # Spills, by block.
    cdef dict unsettled  # Reservations, by number.
    cdef vector[Writer] writers

    def __init__(self, Pool pool not None, int64_t num_blocks, int64_t max_bytes):
        self.pool, self.max_bytes, self.settled, self.unsettled = pool, max_bytes, {}, {}
        self.writers.resize(num_blocks)

    @property
    def nbytes(self):
        self.settle()
        return self.held_bytes

    def reserve(self, Route route):
        """Give an offload room for the worst case. Nothing changes until it is booked."""
        cdef int64_t count = route.blocks.size()
        self.settle()
        if (growth := self.pool.shortfall(count, self.max_bytes)) > CHECKED_BYTES:
            require_host_room(growth, f"{count:,} blocks, in case they do not pack,")
        cdef Reservation reservation = Reservation.__new__(Reservation)
        try:
            reservation.slots = Batch(self.pool, count, self.max_bytes)
        except MemoryError:
            self.pool.trim()  # What it did get.
            raise
        reservation.blocks, reservation.used = route.host_blocks, []
        reservation.spillway = route.spillway = Spillway(self.pool, count, True)
        for i in range(count):
            route.spillway.point(i, reservation.slots.addresses[i], self.max_bytes)
        route.owners.append(reservation)
        return reservation

    def book(self, Reservation reservation):
        """Make it its blocks' last offload. This and `lend` go in the order of the transfers."""
        self.last_number = reservation.number = self.last_number + 1
        self.unsettled[reservation.number] = reservation
        self.held_bytes += reservation.slots.nbytes * reservation.blocks.size()
        for i in range(reservation.blocks.size()):
            self.drop(reservation.blocks[i])
            self.writers[reservation.blocks[i]] = Writer(reservation.number, i)

    def watch(self, Reservation reservation, Event end):
        """Settle it after `end`. With None the offload failed, and its spills stay whole."""
        reservation.end, reservation.failed = end, end is None

    def lend(self, Route route):
        """Give a retrieve its blocks' spills."""
        cdef Spill spill
        cdef Reservation last = None
        spillway = route.spillway
        for i in range(route.blocks.size()):
            writer = self.writers[route.host_blocks[i]]
            if writer.number:
                if last is None or last.number != writer.number:
                    last = self.unsettled[writer.number]
                    route.owners.append(last)
                spillway.point(i, last.slots.addresses[writer.index], self.max_bytes)
                spillway.count_later(last.spillway, writer.index)
            elif self.settled and (spill := self.settled.get(route.host_blocks[i])) is not None:
                route.owners.append(spill.memory)
                spillway.point(i, spill.memory.address, spill.nbytes)
                spillway.known_bytes += spill.nbytes

    def array(self, int64_t block):
        """A view of the spill of a block whose offload has ended, or None."""
        self.settle()
        cdef Spill spill = self.settled.get(block)
        if spill is None:
            return None
        cdef View view = View.__new__(View)
        view.owner, view.data, view.element = spill.memory, spill.memory.address, as_dtype(np.uint8)
        view.rank, view.extent[0], view.stride[0] = 1, spill.nbytes, 1
        return view.host_array()

    def replace(self, int64_t block, int64_t nbytes):
        """Give a block a spill for the host to fill, or with 0 none. Queued work keeps the old."""
        self.settle()
        cdef Allocation memory = self.allocate(nbytes) if nbytes else None
        self.drop(block)
        self.writers.at(block).number = 0
        if nbytes:
            self.keep(block, memory, nbytes)

    def clear(self):
        self.settle()
        for block in list(self.settled):
            self.drop(block)

    cpdef int settle(self) except -1:
        """Give back what the offloads that have ended did not use."""
        cdef Reservation each
        cdef dict loose = {}
        if self.unsettled:
            self.pool.timeline.sweep()
        for each in list(self.unsettled.values()):
            if each.failed or each.end is not None and each.end.retired:
                self.take_used(each, loose)
        for block, spill in loose.items():
            self.shrink(block, spill)
        return 0

    cdef int take_used(self, Reservation reservation, dict loose) except -1:
        """Adds to `loose` the spills that have much more memory than they need."""
        cdef int64_t nbytes
        if self.unsettled.pop(reservation.number, None) is None:
            return 0
        self.held_bytes -= reservation.slots.nbytes * reservation.blocks.size()
        for i in range(reservation.blocks.size()):
            block = reservation.blocks[i]
            nbytes = self.max_bytes if reservation.failed else reservation.spillway.count(i)
            if nbytes:
                reservation.used.append(reservation.slots.take(i))
            if self.writers[block].number == reservation.number:
                self.writers[block].number = 0
                if nbytes:
                    spill = self.keep(block, reservation.used[-1], nbytes)
                    if nbytes <= self.max_bytes // 4:
                        loose[block] = spill
        reservation.slots.clear()
        reservation.end = None
        return 0

    cdef int shrink(self, int64_t block, Spill spill) except -1:
        try:
            memory = self.allocate(spill.nbytes)
        except MemoryError:
            return 0
        if self.settled.get(block) is spill:  # Another thread may have replaced it meanwhile.
            memcpy(memory.address, spill.memory.address, spill.nbytes)
            self.drop(block)
            self.keep(block, memory, spill.nbytes)
        return 0

    cdef Allocation allocate(self, int64_t nbytes):
        """Sizes are few, since the pool keeps as many of each as there ever were."""
        cdef int64_t size = self.max_bytes
        while size // 4 >= nbytes and size * 16 >= self.max_bytes:
            size //= 4
        return self.pool.allocate(size, True, False)

    cdef Spill keep(self, int64_t block, Allocation memory, int64_t nbytes):
        cdef Spill spill = Spill.__new__(Spill)
        spill.memory, spill.nbytes = memory, nbytes
        self.settled[block] = spill
        self.held_bytes += memory.nbytes
        return spill

    cdef int drop(self, int64_t block) except -1:
        if self.settled and (spill := self.settled.pop(block, None)) is not None:
            self.held_bytes -= (<Spill>spill).memory.nbytes
        return 0
