"""The memory of a packed host cache's spills, which lie end to end in *slabs* of host memory.

Only the pack kernel learns a spill's size, so a spill goes through these steps:

1. `reserve` takes a slab for each block of an offload from the device's memory pool. Each slab can
   hold the largest spill.
2. `book_offload` makes those slabs the blocks' spills. The offload is now *unsettled*.
3. `settle`, after the offload has ended, reads the true sizes and returns the unused slabs.
4. Slabs that are under half full are *sparse*, and are merged.

The prefix cache's packed tier must stay within its budget. So it sets `own_slabs`, and calls
`leave_pool` to move every spill out of the pool's slabs, into slabs that the tier provides.

Queued retrieves and NumPy views read spills in place, and hold a `SlabRef` meanwhile. While a slab
has a reference, its memory is kept and none of its bytes is overwritten. So a spill can be dropped,
or copied to another slab, at any time.

The GIL is the only lock here. Allocating from the pool may let another thread run, and so may
making a container, which can start a garbage collection.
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
from ._descriptor cimport CopyDescriptor
from ._spill_table cimport SpillTable

from ..core._pinned import require_host_room

# A reservation that pins no more than this skips asking Linux for room, which takes about 50 us.
cdef int64_t CHECKED_BYTES = 64 << 20


cdef inline int64_t aligned(int64_t nbytes) noexcept:
    return (nbytes + 3) & -4  # The kernels read spills in words.


@cython.final
@cython.no_gc
cdef class SpillSlab:
    cdef object owner  # Gives the memory back when it is dropped.
    cdef char* address
    cdef int64_t device_offset  # Added to a host address to give the kernels' address.
    cdef int64_t nbytes, end, live_bytes  # Spills are added at `end`, and dropped ones leave gaps.
    cdef int64_t pool_bytes  # What the slab takes from the device's pool: 0 if it is the tier's.
    cdef int64_t num_refs, num_writers
    cdef vector[int32_t] blocks  # In the order of their spills.


@cython.final
@cython.no_gc
cdef class SlabRef:
    """Keeps a slab's bytes in place. One that `writes` also stops `leave_pool` copying them."""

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
    # A retrieve that is booked before the offload settles holds the reservation. These references
    # to the slabs that were written then keep that retrieve's spills in place.
    cdef list slab_refs
    cdef Event end  # None until the offload is queued.
    cdef bint failed
    cdef int64_t number


cdef struct SpillEntry:
    char* address
    int64_t nbytes  # 0 for no spill. While the offload is unsettled, the largest possible size.
    int64_t offload  # The number of the unsettled offload that writes the spill, or 0.
    int64_t index  # The block's index in that offload.


@cython.final
cdef class Spills:
    """The spills of `num_blocks` blocks, each of at most `max_bytes`."""

    cdef MemoryPool pool
    cdef int64_t max_bytes
    cdef int64_t held_bytes  # Of the pool's memory, in reservations and in slabs that have spills.
    cdef int64_t last_number  # Of the last offload that was booked.
    cdef vector[SpillEntry] entries  # By block.
    cdef dict slabs  # By block, the slab of each settled spill.
    cdef dict unsettled  # Reservations, by number.
    cdef dict sparse  # The slabs that are under half full, as keys.
    cdef dict to_move  # With `own_slabs`, the blocks whose spills are still in the pool, as keys.
    cdef SpillSlab open_slab  # The slab that got the last moved spill, and is tried first.
    cdef public bint own_slabs

    def __init__(self, MemoryPool pool not None, int64_t num_blocks, int64_t max_bytes):
        self.pool, self.max_bytes = pool, max_bytes
        self.slabs, self.unsettled, self.sparse, self.to_move = {}, {}, {}, {}
        self.entries.resize(num_blocks)

    @property
    def nbytes(self):
        self.settle()
        return self.held_bytes

    def reserve(self, CopyDescriptor desc):
        """Give an offload room for the largest spills. No block changes until `book_offload`."""
        cdef int64_t count = desc.blocks.size()
        self.settle()
        if (growth := self.pool.shortfall(count, self.max_bytes)) > CHECKED_BYTES:
            require_host_room(growth, f"{count:,} blocks, in case they do not pack,")
        cdef Reservation reservation = Reservation.__new__(Reservation)
        try:
            reservation.room = AllocationBatch(self.pool, count, self.max_bytes)
        except MemoryError:
            self.pool.trim()  # Free the slabs that were pinned before memory ran out.
            raise
        reservation.blocks, reservation.slab_refs = desc.host_blocks, []
        reservation.spill_table = desc.spill_table = SpillTable(self.pool, count, True)
        for i in range(count):
            desc.spill_table.set_spill(i, reservation.room.addresses[i], self.max_bytes)
        desc.spill_owners.append(reservation)
        return reservation

    def book_offload(self, Reservation reservation):
        """Replace the spills of the offload's blocks with the reserved slabs.

        This and `book_retrieve` are called under the link's lock, so that each transfer sees the
        spills as the transfers before it leave them.
        """
        self.last_number = reservation.number = self.last_number + 1
        self.unsettled[reservation.number] = reservation
        self.held_bytes += reservation.room.nbytes * reservation.blocks.size()
        for i in range(reservation.blocks.size()):
            self.remove(reservation.blocks[i])
            spill = SpillEntry(reservation.room.addresses[i], self.max_bytes, reservation.number, i)
            self.entries[reservation.blocks[i]] = spill

    def set_end(self, Reservation reservation, Event end):
        """Let the offload settle after `end`. None says that it failed, and leaves no spills."""
        reservation.end, reservation.failed = end, end is None

    def book_retrieve(self, CopyDescriptor desc):
        """Fill in a retrieve's spill table, and make the retrieve keep those spills in place."""
        cdef Reservation last = None
        for i in range(desc.blocks.size()):
            spill = self.entries[desc.host_blocks[i]]
            desc.spill_table.set_spill(i, spill.address, spill.nbytes)
            if spill.offload:
                if last is None or last.number != spill.offload:
                    last = self.unsettled[spill.offload]
                    desc.spill_owners.append(last)
                desc.spill_table.count_later(last.spill_table, spill.index)
            elif spill.nbytes:
                slab = <SpillSlab>self.slabs[desc.host_blocks[i]]
                desc.spill_owners.append(SlabRef.__new__(SlabRef, slab, False))
                desc.spill_table.set_spill(i, spill.address + slab.device_offset, spill.nbytes)
                desc.spill_table.known_bytes += spill.nbytes

    def array(self, int64_t block, bint writes=False):
        """A view of a block's spill, or None if it has none. Its offload must have ended."""
        if self.entries.at(block).offload:
            self.settle()
        cdef View view = View.__new__(View)
        if block not in self.slabs:
            return None
        view.owner = SlabRef.__new__(SlabRef, self.slabs[block], writes)
        view.data, view.extent[0] = self.entries[block].address, self.entries[block].nbytes
        view.num_dims, view.stride[0], view.element = 1, 1, as_dtype(np.uint8)
        return view.host_array()

    def replace(self, int64_t block, int64_t nbytes):
        """Give a block a new spill, and return a view to fill. For 0 bytes, return None."""
        if nbytes:
            memory = self.pool.allocate(self.max_bytes, True, False)
            self.put(block, self.new_pool_slab(memory), nbytes)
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
        """Move spills from the pool's slabs into the tier's. Returns False if those run out.

        `take_slab()` returns the bytes of one more slab and their owner, or None. It may evict
        blocks, and so drop spills. A spill that the host is still filling stays in the pool.
        """
        cdef SpillSlab fresh = None
        try:
            for block in list(self.to_move):
                while block in self.to_move and not (<SpillSlab>self.slabs[block]).num_writers:
                    slab = fresh or self.slab_with_room(self.entries[block].nbytes)
                    if slab is not None:
                        self.move(block, slab)
                        fresh = None
                    elif taken := take_slab():
                        fresh = new_tier_slab(taken[0], taken[1], self.pool)
                    else:
                        return False
            return True
        finally:
            self.merge_sparse()

    cpdef int settle(self) except -1:
        """Settle every offload that has ended, and merge the sparse slabs."""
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
            is_last = self.entries[block].offload == number  # Not dropped or overwritten since.
            if is_last:
                self.remove(block)
            if not ended.failed and (nbytes := ended.spill_table.written_bytes(i)):
                slab = self.new_pool_slab(ended.room.take(i))
                ended.slab_refs.append(SlabRef.__new__(SlabRef, slab, False))
                if is_last:
                    self.put(block, slab, nbytes)
        # Part of a failed offload may still be running. Its descriptor keeps the room until then.
        if not ended.failed:
            ended.room.clear()
        ended.end = None
        return 0

    cdef SpillSlab new_pool_slab(self, Allocation memory):
        cdef SpillSlab slab = SpillSlab.__new__(SpillSlab)
        slab.owner, slab.address = memory, memory.address
        slab.nbytes, slab.pool_bytes = self.max_bytes, memory.nbytes
        return slab

    cdef SpillSlab slab_with_room(self, int64_t nbytes):
        """A slab of the tier's with `nbytes` free at its end, or None.

        Any sparse slab has room once its gaps are closed: a spill is under half of a tier's slab.
        """
        cdef SpillSlab slab = self.open_slab
        if slab is not None and slab.end + nbytes <= slab.nbytes:
            return slab
        for slab in self.sparse:
            if not slab.num_refs:
                self.close_gaps(slab)
                return slab
        return None

    cdef int merge_sparse(self) except -1:
        """Merge the sparse slabs that nothing reads. Any two fit in one, so none is allocated."""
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
            spill = &self.entries[block]
            spill.address = <char*>memmove(slab.address + slab.end, spill.address, spill.nbytes)
            slab.end += aligned(spill.nbytes)

    cdef int move(self, int32_t block, SpillSlab slab) except -1:
        memmove(slab.address + slab.end, self.entries[block].address, self.entries[block].nbytes)
        self.open_slab = slab
        return self.put(block, slab, self.entries[block].nbytes)

    cdef int put(self, int32_t block, SpillSlab slab, int64_t nbytes) except -1:
        """Make the slab's next bytes the block's spill."""
        self.remove(block)
        self.entries[block] = SpillEntry(slab.address + slab.end, nbytes, 0, 0)
        self.slabs[block] = slab
        if slab.blocks.empty():
            self.held_bytes += slab.pool_bytes
        slab.blocks.push_back(block)
        slab.end += aligned(nbytes)
        slab.live_bytes += aligned(nbytes)
        if self.own_slabs and slab.pool_bytes:
            self.to_move[block] = None
            return 0
        return self.update_sparse(slab)

    cdef int remove(self, int32_t block) except -1:
        cdef int64_t nbytes = self.entries.at(block).nbytes
        self.entries[block] = SpillEntry(NULL, 0, 0, 0)
        cdef SpillSlab slab = self.slabs.pop(block, None) if nbytes else None
        if slab is None:
            return 0
        slab.blocks.erase(find(slab.blocks.begin(), slab.blocks.end(), block))
        slab.live_bytes -= aligned(nbytes)
        self.to_move.pop(block, None)
        if slab.blocks.empty():
            self.held_bytes -= slab.pool_bytes
            if slab is self.open_slab:
                self.open_slab = None
        return self.update_sparse(slab)

    cdef int update_sparse(self, SpillSlab slab) except -1:
        if 0 < 2 * slab.live_bytes < slab.nbytes:
            self.sparse[slab] = None
        else:
            self.sparse.pop(slab, None)
        return 0


cdef SpillSlab new_tier_slab(memory, owner, MemoryPool pool):
    """A slab over `memory`, a NumPy array of pinned bytes that stays ours while `owner` lives."""
    cdef SpillSlab slab = SpillSlab.__new__(SpillSlab)
    cdef int64_t start = memory.ctypes.data, end = start + len(memory)
    slab.owner, slab.address = (memory, owner), <char*><uintptr_t>aligned(start)
    slab.device_offset = pool.timeline.backend.device_address(start) - start
    slab.nbytes = (end & -4) - aligned(start)
    return slab
