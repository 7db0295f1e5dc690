from cpython cimport array
from libc.stdint cimport int64_t, uint64_t


cdef class KeyChain:
    cdef readonly list keys
    cdef readonly array.array tags  # By key: the hash by which the eviction policy knows it.
    cdef readonly KeyChain whole  # For a result of `only`, the chain that its key is from.
    cdef readonly int64_t offset  # The key's position in `whole`.

    cpdef KeyChain only(self, int64_t at)

    cdef inline uint64_t tag(self, int64_t at) noexcept:
        return self.tags.data.as_ulonglongs[at]
