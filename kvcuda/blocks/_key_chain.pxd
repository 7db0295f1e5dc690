from cpython cimport array
from libc.stdint cimport int64_t, uint64_t


cdef class KeyChain:
    cdef readonly list keys
    cdef readonly array.array tags  # What the policy knows each key by.
    cdef readonly KeyChain whole  # After `only`: the chain that its key is from,
    cdef readonly int64_t offset  # and its position there.

    cpdef KeyChain only(self, int64_t at)

    cdef inline uint64_t tag(self, int64_t at) noexcept:
        return self.tags.data.as_ulonglongs[at]
