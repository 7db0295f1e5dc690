"""Where each packed block's spill lies: end to end with others, in a *slab* of host memory.

An offload reserves a slab from the device's pool for each block, since only the kernel learns the
spills' sizes. Those that it did not use go back. Slabs that are under half full are merged. The
packed tier brings slabs of its own, and moves every spill out of the pool's.

Queued work and views read spills in place, under a `SlabRef`. While a slab has a reference, its
memory is kept and no spill in it is overwritten, so a spill may be dropped or moved at any time.

The GIL is the only lock here. Allocating from the pool may let another thread run, and so may
making a container.
"""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.string cimport memmove
from libcpp.algorithm cimport find
from libcpp.vector cimport vector

from ..core._dtypes cimport as_dtype
from ..core._memory cimport Allocation, AllocationBatch, MemoryPool
from ..core._stream cimport Event
from ..core._view cimport View
from ._packing cimport SpillTable
from ._descriptor cimport CopyDescriptor

from ..core._pinned import require_host_room

cdef int64_t CHECKED_BYTES = 64 << 20  # Asking Linux what is available takes about 50 us.


cdef inline int64_t aligned(int64_t nbytes) noexcept:
    return (nbytes + 3) & -4  # The kernels read spills in words.


@cython.final
@cython.no_gc
cdef class SpillSlab:
    cdef object owner  # Gives the memory back when it is dropped.
    cdef char* address
    cdef int64_t device_offset  # From `address` to where kernels reach it.
    cdef int64_t nbytes, end, live_bytes  # Dropped spills leave gaps before `end`.
    cdef int64_t pool_bytes  # What it takes from the device's pool: 0 for the tier's own.
    cdef int64_t num_refs, num_writers
    cdef vector[int32_t] blocks  # In the order of their spills.


@cython.final
@cython.no_gc
cdef class SlabRef:
    cdef SpillSlab slab
    cdef bint writes

    def __cinit__(self, SpillSlab slab not None, bint writes):
        self.slab, self.writes = slab, writes
        slab.num_refs += 1
        slab.num_writers += writes

    def __dealloc__(self):
        if self.slab is not None:
            self.slab.num_refs -= 1
            self.slab.num_writers -= self.writes


@cython.final
cdef class Reservation:
    """Room for the largest spill of each block of one offload."""

    cdef AllocationBatch room
    cdef vector[int32_t] blocks
    cdef SpillTable spill_table
    cdef list slab_refs  # Of the slabs that were written, for retrieves that were queued behind it.
    cdef Event end
    cdef bint failed
    cdef int64_t number


cdef struct SpillEntry:
    char* address
    int64_t nbytes  # The most that it may be, while its offload is unsettled.
    int64_t offload, index  # That offload's number, or else 0, and the block's place in it.


@cython.final
cdef class Spills:
    cdef MemoryPool pool
    cdef int64_t max_bytes, held_bytes, last_number
    cdef vector[SpillEntry] table  # By block.
    cdef dict slabs  # By block, of the spills that are settled.
    cdef dict unsettled  # Reservations, by number.
    cdef dict sparse  # The slabs that are under half full, as keys.
    cdef dict in_pool  # With `own_slabs`, the blocks whose spills have yet to move, as keys.
    cdef SpillSlab filling  # Where the last spill was moved to.
    cdef public bint own_slabs

    def __init__(self, MemoryPool pool not None, int64_t num_blocks, int64_t max_bytes):
        self.pool, self.max_bytes = pool, max_bytes
        self.slabs, self.unsettled, self.sparse, self.in_pool = {}, {}, {}, {}
        self.table.resize(num_blocks)

    @property
    def nbytes(self):
        self.settle()
        return self.held_bytes

    def reserve(self, CopyDescriptor desc):
        """Give an offload room for the worst case. Nothing changes until it is booked."""
        cdef int64_t count = desc.blocks.size()
        self.settle()
        if (growth := self.pool.shortfall(count, self.max_bytes)) > CHECKED_BYTES:
            require_host_room(growth, f"{count:,} blocks, in case they do not pack,")
        cdef Reservation reservation = Reservation.__new__(Reservation)
        try:
            reservation.room = AllocationBatch(self.pool, count, self.max_bytes)
        except MemoryError:
            self.pool.trim()  # What it did get.
            raise
        reservation.blocks, reservation.slab_refs = desc.host_blocks, []
        reservation.spill_table = desc.spill_table = SpillTable(self.pool, count, True)
        for i in range(count):
            desc.spill_table.point(i, reservation.room.addresses[i], self.max_bytes)
        desc.owners.append(reservation)
        return reservation

    def book(self, Reservation reservation):
        """Make it its blocks' last offload. This and `lend` go in the order of the transfers."""
        self.last_number = reservation.number = self.last_number + 1
        self.unsettled[reservation.number] = reservation
        self.held_bytes += reservation.room.nbytes * reservation.blocks.size()
        for i in range(reservation.blocks.size()):
            self.remove(reservation.blocks[i])
            spill = SpillEntry(reservation.room.addresses[i], self.max_bytes, reservation.number, i)
            self.table[reservation.blocks[i]] = spill

    def watch(self, Reservation reservation, Event end):
        """Settle it after `end`. With None the offload failed, and its blocks have no spills."""
        reservation.end, reservation.failed = end, end is None

    def lend(self, CopyDescriptor desc):
        """Give a retrieve its blocks' spills."""
        cdef Reservation last = None
        for i in range(desc.blocks.size()):
            spill = self.table[desc.host_blocks[i]]
            desc.spill_table.point(i, spill.address, spill.nbytes)
            if spill.offload:
                if last is None or last.number != spill.offload:
                    last = self.unsettled[spill.offload]
                    desc.owners.append(last)
                desc.spill_table.count_later(last.spill_table, spill.index)
            elif spill.nbytes:
                slab = <SpillSlab>self.slabs[desc.host_blocks[i]]
                desc.owners.append(SlabRef.__new__(SlabRef, slab, False))
                desc.spill_table.point(i, spill.address + slab.device_offset, spill.nbytes)
                desc.spill_table.known_bytes += spill.nbytes

    def array(self, int64_t block, bint writes=False):
        """A view of the spill of a block whose offload has ended, or None."""
        if self.table.at(block).offload:
            self.settle()
        cdef View view = View.__new__(View)
        if block not in self.slabs:
            return None
        view.owner = SlabRef.__new__(SlabRef, self.slabs[block], writes)
        view.data, view.extent[0] = self.table[block].address, self.table[block].nbytes
        view.num_dims, view.stride[0], view.element = 1, 1, as_dtype(np.uint8)
        return view.host_array()

    def replace(self, int64_t block, int64_t nbytes):
        """Give a block a new spill, and return a view for the host to fill. With 0 it has none."""
        if nbytes:
            self.put(block, self.pool_slab(self.pool.allocate(self.max_bytes, True, False)), nbytes)
        else:
            self.remove(block)
        return self.array(block, True)

    def drop(self, blocks):
        for block in blocks:
            self.remove(block)

    def clear(self):
        self.settle()
        self.drop(list(self.slabs))

    def leave_pool(self, take_slab):
        """Move the spills into own slabs, and return whether there were enough.

        `take_slab()` gives the bytes of one more and their owner, or None. It may drop spills.
        """
        cdef SpillSlab fresh = None
        try:
            for block in list(self.in_pool):
                while block in self.in_pool and not (<SpillSlab>self.slabs[block]).num_writers:
                    slab = fresh or self.slab_with_room(self.table[block].nbytes)
                    if slab is not None:
                        self.move(block, slab)
                        fresh = None
                    elif taken := take_slab():
                        fresh = own_slab(taken[0], taken[1], self.pool)
                    else:
                        return False
            return True
        finally:
            self.merge_sparse()

    cpdef int settle(self) except -1:
        """Give back what the offloads that have ended did not use."""
        if self.unsettled:
            self.pool.timeline.sweep()
            for number in list(self.unsettled):
                self.settle_offload(number)
        return self.merge_sparse()

    cdef int settle_offload(self, int64_t number) except -1:
        cdef Reservation ended = self.unsettled.get(number)
        if ended is None or not (ended.failed or ended.end is not None and ended.end.retired):
            return 0
        del self.unsettled[number]
        self.held_bytes -= ended.room.nbytes * ended.blocks.size()
        for i in range(ended.blocks.size()):
            block = ended.blocks[i]
            is_last = self.table[block].offload == number
            if is_last:
                self.remove(block)
            if not ended.failed and (nbytes := ended.spill_table.count(i)):
                slab = self.pool_slab(ended.room.take(i))
                ended.slab_refs.append(SlabRef.__new__(SlabRef, slab, False))
                if is_last:
                    self.put(block, slab, nbytes)
        if not ended.failed:  # Or queued work may still write there, and its descriptor owns it.
            ended.room.clear()
        ended.end = None
        return 0

    cdef SpillSlab pool_slab(self, Allocation memory):
        cdef SpillSlab slab = SpillSlab.__new__(SpillSlab)
        slab.owner, slab.address = memory, memory.address
        slab.nbytes, slab.pool_bytes = self.max_bytes, memory.nbytes
        return slab

    cdef SpillSlab slab_with_room(self, int64_t nbytes):
        """One of the own slabs. A sparse one will do, since no spill takes half of one."""
        cdef SpillSlab slab = self.filling
        if slab is not None and slab.end + nbytes <= slab.nbytes:
            return slab
        for slab in self.sparse:
            if not slab.num_refs:
                self.close_gaps(slab)
                return slab
        return None

    cdef int merge_sparse(self) except -1:
        """Any two fit in one, so this needs no memory."""
        cdef SpillSlab slab, target = None
        if len(self.sparse) < 2:
            return 0
        for slab in list(self.sparse):
            if slab.num_refs or slab not in self.sparse:
                continue
            if target not in self.sparse:
                target = slab
                continue
            self.close_gaps(target)
            while not slab.blocks.empty():
                self.move(slab.blocks.back(), target)
        return 0

    cdef void close_gaps(self, SpillSlab slab) noexcept:
        slab.end = 0
        for block in slab.blocks:
            spill = &self.table[block]
            spill.address = <char*>memmove(slab.address + slab.end, spill.address, spill.nbytes)
            slab.end += aligned(spill.nbytes)

    cdef int move(self, int32_t block, SpillSlab slab) except -1:
        memmove(slab.address + slab.end, self.table[block].address, self.table[block].nbytes)
        self.filling = slab
        return self.put(block, slab, self.table[block].nbytes)

    cdef int put(self, int32_t block, SpillSlab slab, int64_t nbytes) except -1:
        """Make the slab's next bytes the block's spill."""
        self.remove(block)
        self.table[block] = SpillEntry(slab.address + slab.end, nbytes, 0, 0)
        self.slabs[block] = slab
        if slab.blocks.empty():
            self.held_bytes += slab.pool_bytes
        slab.blocks.push_back(block)
        slab.end += aligned(nbytes)
        slab.live_bytes += aligned(nbytes)
        if self.own_slabs and slab.pool_bytes:
            self.in_pool[block] = None
            return 0
        return self.review(slab)

    cdef int remove(self, int32_t block) except -1:
        cdef int64_t nbytes = self.table.at(block).nbytes
        self.table[block] = SpillEntry(NULL, 0, 0, 0)
        cdef SpillSlab slab = self.slabs.pop(block, None) if nbytes else None
        if slab is None:
            return 0
        slab.blocks.erase(find(slab.blocks.begin(), slab.blocks.end(), block))
        slab.live_bytes -= aligned(nbytes)
        self.in_pool.pop(block, None)
        if slab.blocks.empty():
            self.held_bytes -= slab.pool_bytes
            if slab is self.filling:
                self.filling = None
        return self.review(slab)

    cdef int review(self, SpillSlab slab) except -1:
        if 0 < 2 * slab.live_bytes < slab.nbytes:
            self.sparse[slab] = None
        else:
            self.sparse.pop(slab, None)
        return 0


cdef SpillSlab own_slab(memory, owner, MemoryPool pool):
    cdef SpillSlab slab = SpillSlab.__new__(SpillSlab)
    cdef int64_t start = memory.ctypes.data, end = start + len(memory)
    slab.owner, slab.address = (memory, owner), <char*><uintptr_t>aligned(start)
    slab.device_offset = pool.timeline.backend.device_address(start) - start
    slab.nbytes = (end & -4) - aligned(start)
    return slab
