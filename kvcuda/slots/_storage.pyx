"""The address and the owner of each slot's memory, for `lease` to read without Python."""

from libc.stdint cimport uintptr_t

from ..core._dtypes cimport DType, as_dtype
from ..core._memory cimport Pages, Pinning
from ..core._view cimport DEVICE, PINNED

cdef DType BYTE = as_dtype("uint8")


cdef class SlotStorage:
    """The base of SlotTier."""

    def __init__(self, MemoryPool pool not None, int64_t slot_bytes, bint on_host):
        self.pool, self.slot_bytes, self.on_host, self.owners = pool, slot_bytes, on_host, []
        self.manager = BlockManager()

    def assign(self, slots, int64_t stride_bytes, memory):
        """Lay a range of slots out in Pages or a Pinning, or with None release their memory."""
        cdef char* address = NULL
        if memory is not None:
            address = (<Pinning?>memory).address if self.on_host else (<Pages?>memory).address
        self.addresses.resize(max(self.addresses.size(), slots.stop))
        self.owners[slots.start:slots.stop] = [memory] * len(slots)
        for slot in slots:
            self.addresses[slot] = address
            address += stride_bytes

    cdef ndarray lend(self, int32_t slot, keeper):
        """A slot's bytes. The array keeps its memory alive, and `keeper` too."""
        cdef ndarray array = ndarray.__new__(ndarray)
        array.pool, array.element, array.owner = self.pool, BYTE, (self.owners[slot], keeper)
        array.place = PINNED if self.on_host else DEVICE
        array.data, array.num_dims = self.addresses[slot], 1
        array.extent[0], array.stride[0] = self.slot_bytes, 1
        array.low, array.high = <uintptr_t>array.data, <uintptr_t>array.data + self.slot_bytes
        return array

    def array(self, int32_t slot):
        return self.lend(slot, None)

    def numpy(self, int32_t slot):
        """A NumPy view of a pinned slot. Unlike `ndarray.numpy`, it waits for no queued work."""
        return self.lend(slot, None).host_array()
