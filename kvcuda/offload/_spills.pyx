"""The spills of a packed host cache: reserved whole for an offload, and cut to size after it.

A block never keeps its spill for the next offload, so a queued retrieve can hold on to the one
that it was given. The GIL is the only lock here: just an allocation lets another thread run.
"""

import numpy as np

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ..core._dtypes cimport as_dtype
from ..core._memory cimport Allocation, Pool
from ..core._stream cimport Event
from ..core._view cimport View
from ._packing cimport Spillway
from ._route cimport Route

from ..core._pinned import require_host_room

cdef int64_t CHECKED_BYTES = 64 << 20  # Asking Linux what is available takes about 50 us.


@cython.final
@cython.no_gc
cdef class Spill:
    cdef Allocation memory  # None once nothing but queued work needs it.
    cdef int64_t nbytes  # All that it may take, until it is settled.
    cdef int64_t block
    cdef bint settled


@cython.final
cdef class Spills:
    cdef Pool pool
    cdef int64_t max_bytes
    cdef dict by_block
    cdef list unsettled  # The spills, the Spillway and the last event of each offload.
    cdef int64_t held_bytes

    def __init__(self, Pool pool not None, int64_t max_bytes):
        self.pool, self.max_bytes, self.by_block, self.unsettled = pool, max_bytes, {}, []

    @property
    def nbytes(self):
        self.settle()
        return self.held_bytes

    def reserve(self, Route route):
        """Give an offload room for the worst case. It changes nothing until `book`."""
        cdef Spill spill
        cdef int64_t count = route.blocks.size()
        self.settle()
        if (growth := count * self.max_bytes - self.pool.spare_host_bytes) > CHECKED_BYTES:
            require_host_room(growth, f"{count:,} blocks, in case they do not pack,")
        route.spillway = Spillway(self.pool, count, True)
        spills = []
        for i in range(count):
            spill = self.new_spill(route.host_blocks[i], self.max_bytes)
            route.spillway.add(i, spill.memory.address, spill.nbytes, spill.memory)
            spills.append(spill)
        return spills

    def book(self, list spills):
        """Make these their blocks' spills, in the order of the transfers."""
        for spill in spills:
            self.drop((<Spill>spill).block)
            self.by_block[(<Spill>spill).block] = spill
            self.held_bytes += (<Spill>spill).memory.nbytes

    def watch(self, list spills, Route route, Event end):
        """Settle an offload's spills after `end`. With None, it failed, and they stay whole."""
        self.unsettled.append((spills, route.spillway if end else None, end))

    def lend(self, Route route):
        """Give a retrieve its blocks' spills, in the order of the transfers."""
        cdef Spill spill
        spills = []
        for i in range(route.blocks.size() if self.by_block else 0):
            if (spill := self.by_block.get(route.host_blocks[i])) is not None:
                route.spillway.add(i, spill.memory.address, spill.nbytes, spill.memory)
                spills.append(spill)
        return spills

    def measure(self, list spills):
        """Their size, once their offloads have ended."""
        self.settle()
        return sum([(<Spill>spill).nbytes for spill in spills])

    def array(self, int64_t block):
        """A view of the spill of a block whose offload has ended, or None."""
        self.settle()
        cdef Spill spill = self.by_block.get(block)
        if spill is None:
            return None
        cdef View view = View.__new__(View)
        view.owner, view.data, view.element = spill.memory, spill.memory.address, as_dtype(np.uint8)
        view.rank, view.extent[0], view.stride[0] = 1, spill.nbytes, 1
        return view.host_array()

    def replace(self, int64_t block, int64_t nbytes):
        """Give an idle block a spill for the host to fill, or with 0 none."""
        self.settle()
        if not nbytes:
            return self.drop(block)
        spill = self.new_spill(block, nbytes)
        spill.settled = True
        self.book([spill])

    def clear(self):
        self.settle()
        for block in list(self.by_block):
            self.drop(block)

    cpdef int settle(self) except -1:
        """Give back what the offloads that have ended did not use."""
        cdef Spill spill
        cdef Spillway spillway
        cdef list waiting = [], loose = []
        if not self.unsettled:
            return 0
        self.pool.timeline.sweep()
        for entry in self.unsettled:
            spills, spillway, end = entry
            if end is not None and not (<Event>end).retired:
                waiting.append(entry)
                continue
            for i in range(len(<list>spills)):
                spill = (<list>spills)[i]
                spill.settled = True
                if spillway is not None:
                    spill.nbytes = spillway.count(i)
                if self.by_block.get(spill.block) is not spill:
                    self.release(spill)
                elif not spill.nbytes:
                    self.drop(spill.block)
                elif spill.nbytes <= self.max_bytes // 2:
                    loose.append(spill)
        self.unsettled = waiting
        for spill in loose:
            self.shrink(spill)
        return 0

    cdef Spill new_spill(self, int64_t block, int64_t nbytes):
        cdef Spill spill = Spill.__new__(Spill)
        spill.memory = self.pool.allocate(nbytes, True, False)
        spill.nbytes, spill.block = nbytes, block
        return spill

    cdef int shrink(self, Spill spill) except -1:
        try:
            memory = self.pool.allocate(spill.nbytes, True, False)
        except MemoryError:
            return 0
        if spill.memory is not None:  # Another thread may have dropped it meanwhile.
            memcpy(memory.address, spill.memory.address, spill.nbytes)
            self.held_bytes += memory.nbytes - spill.memory.nbytes
            spill.memory = memory
        return 0

    cdef object drop(self, int64_t block):
        cdef Spill spill = self.by_block.pop(block, None)
        if spill is not None and spill.settled:
            self.release(spill)

    cdef void release(self, Spill spill) noexcept:
        self.held_bytes -= spill.memory.nbytes
        spill.memory = None
