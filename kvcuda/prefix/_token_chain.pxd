cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from ..blocks._key_chain cimport KeyChain


@cython.final
cdef class TokenChain(KeyChain):
    cdef vector[int32_t] tokens
    cdef readonly int64_t num_tokens, block_size
    cdef int64_t block_end  # The number of tokens that completes the next block.
    cdef dict extras  # By block: an (offset, encoded value) for each entry of `extras_at` in it.
    cdef bytes root  # The first block's parent: a digest of the model, the salt and the extras.
    cdef bytes model_digest
    cdef bytes salt, adapter  # As routers know them, in UTF-8. Each may be None.
    cdef readonly uint64_t root_tag
    cdef bytes encoded_extras

    cdef int append(self, const int32_t* tokens, int64_t count) except -1
    cdef uint64_t digest(self, int64_t num_tokens) except? 0
    cdef int add_key(self) except -1

    cdef inline int append_one(self, int32_t token) except -1:
        self.tokens.push_back(token)
        self.num_tokens += 1
        return self.add_key() if self.num_tokens == self.block_end else 0
