"""The keys that a manager gives to blocks."""

from cpython cimport array
from libc.stdint cimport int64_t, uint64_t


cdef class KeyChain:
    """Keys of which each is the parent of the next. Here a key's tag is its Python hash."""

    def __init__(self, list keys not None):
        self.keys = keys
        self.tags = array.array("Q", [<uint64_t><int64_t>hash(key) for key in keys])

    cpdef KeyChain only(self, int64_t at):
        """One key as a chain of its own, for a window's block or a state, which has no parent."""
        cdef KeyChain one = KeyChain.__new__(KeyChain)
        one.keys, one.tags = [self.keys[at]], self.tags[at : at + 1]
        one.whole, one.offset = self if self.whole is None else self.whole, self.offset + at
        return one
