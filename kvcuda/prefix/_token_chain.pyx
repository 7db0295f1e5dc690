"""A sequence's tokens, and the keys of its whole blocks.

A key is a SHA-256 digest that covers the model and the shard. A block also has a *tag*, a quick
hash of the prompt alone. The eviction policy goes by tags, so that every rank evicts alike.
"""

from collections.abc import Mapping
from hashlib import sha256

cimport cython
from cpython cimport array
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport INT32_MAX, uint32_t
from libc.string cimport memcpy

from ..core._integers cimport read_int, read_ints

from ._keys import encode, router_names


cdef extern from "sha256.h":
    bint has_sha_instructions()
    void sha256_digest(const void* message, size_t size, void* digest)


cdef bint HAS_SHA_INSTRUCTIONS = has_sha_instructions()

cdef enum:
    KEY_BYTES = 32
    TOKEN_BYTES = 4


cdef inline uint64_t mix(uint64_t state, uint64_t value) noexcept:
    state = (state ^ value) * 0x9E3779B97F4A7C15ULL
    return state ^ state >> 29


cpdef bytes digest_of(bytes content):
    if not HAS_SHA_INSTRUCTIONS:
        return sha256(content).digest()
    cdef bytes digest = PyBytes_FromStringAndSize(NULL, KEY_BYTES)
    sha256_digest(PyBytes_AS_STRING(content), len(content), PyBytes_AS_STRING(digest))
    return digest


cdef uint64_t tag_of(bytes content):
    return int.from_bytes(digest_of(content)[:8], "little")


@cython.final
cdef class NewTokens:
    """Checked tokens, and the extras that belong at some of them."""

    cdef vector[int32_t] tokens
    cdef list extras

    def __init__(self, tokens, extras_at):
        read_ints(tokens, "tokens", 0, INT32_MAX, self.tokens)
        if not (extras_at is None or isinstance(extras_at, Mapping)):
            raise TypeError(f"extras_at must be a dict by token index, not {type(extras_at)}")
        if extras_at and self.tokens.empty():
            raise ValueError("extras_at has an index, but there are no tokens")
        cdef int64_t last = <int64_t>self.tokens.size() - 1
        self.extras = sorted([
            (read_int(index, "an index in extras_at", 0, last), encode(extra, "extras_at"))
            for index, extra in (extras_at or {}).items()
        ])

    def __len__(self):
        return self.tokens.size()


@cython.final
cdef class TokenChain(KeyChain):
    """Only `truncate` removes keys, so other threads may read those that have been published."""

    def __init__(self, bytes model_digest, int64_t block_size, salt, extras):
        context, self.encoded_extras = encode(salt, "salt"), encode(extras, "extras")
        context += self.encoded_extras
        self.root, self.root_tag = digest_of(model_digest + context), tag_of(context)
        self.keys, self.tags, self.extras = [], array.array("Q"), {}
        self.block_size = self.block_end = block_size
        self.model_digest = model_digest
        if salt is not None or extras is not None:
            self.salt, self.adapter = router_names(salt, extras)

    @property
    def deepest_hit(self):
        """The most blocks that a hit may have. The last token must be run to give the next one."""
        return max(self.num_tokens - 1, 0) // self.block_size

    def copy(self):
        cdef TokenChain other = TokenChain.__new__(TokenChain)
        other.keys, other.tags, other.tokens = self.keys.copy(), self.tags[:], self.tokens
        other.extras, other.root, other.root_tag = self.extras.copy(), self.root, self.root_tag
        other.num_tokens, other.block_size = self.num_tokens, self.block_size
        other.block_end, other.model_digest = self.block_end, self.model_digest
        other.salt, other.adapter = self.salt, self.adapter
        other.encoded_extras = self.encoded_extras
        return other

    def add(self, NewTokens new_tokens not None):
        for index, content in new_tokens.extras:
            block, offset = divmod(self.num_tokens + index, self.block_size)
            self.extras[block] = (*self.extras.get(block, ()), (offset, content))
        if self.tokens.empty():  # With room to spare, or the first decode step would copy it all.
            self.tokens.reserve(new_tokens.tokens.size() * 5 // 4)
        self.append(new_tokens.tokens.data(), new_tokens.tokens.size())

    def shares_token(self, TokenChain other not None, int64_t index):
        """Whether both chains have the token at `index`, in the same block.

        A partial block has no key, so two blocks count as the same if they have the same parent,
        and the same tokens and extras as far as both go.
        """
        cdef int64_t i, block = index // self.block_size, first = block * self.block_size
        cdef int64_t end = min(self.num_tokens, other.num_tokens, first + self.block_size)
        if end <= index or self.root != other.root:
            return False
        if block and self.keys[block - 1] != other.keys[block - 1]:
            return False
        for i in range(first, end):
            if self.tokens[i] != other.tokens[i]:
                return False
        return extras_before(self, block, end - first) == extras_before(other, block, end - first)

    def truncate(self, int64_t num_tokens):
        block, offset = divmod(num_tokens, self.block_size)
        del self.keys[block:], self.tags[block:]
        self.tokens.resize(num_tokens)
        self.num_tokens, self.block_end = num_tokens, (block + 1) * self.block_size
        kept = extras_before(self, block, offset)
        self.extras = {i: extras for i, extras in self.extras.items() if i < block}
        if kept:
            self.extras[block] = kept

    cdef int append(self, const int32_t* tokens, int64_t count) except -1:
        self.tokens.insert(self.tokens.end(), tokens, tokens + count)
        self.num_tokens += count
        while self.num_tokens >= self.block_end:
            self.add_key()
        return 0

    cdef uint64_t digest(self, int64_t num_tokens) except? 0:
        """A hash of the first tokens and their extras. Unlike a tag, it ignores the block size."""
        cdef uint64_t digest = tag_of(self.encoded_extras)
        for i in range(num_tokens):
            digest = mix(digest, <uint32_t>self.tokens[i])
        for block in sorted(self.extras):
            for offset, extra in self.extras[block]:
                if (at := block * self.block_size + offset) < num_tokens:
                    digest = mix(mix(digest, at), tag_of(extra))
        return digest

    cdef int add_key(self) except -1:
        """Hash the next block. Its tokens are little-endian in memory wherever CUDA runs."""
        cdef int64_t i, block = len(self.keys), size = self.block_size
        cdef const int32_t* tokens = &self.tokens[block * size]
        cdef bytes parent = self.keys[block - 1] if block else self.root
        cdef bytes content = PyBytes_FromStringAndSize(NULL, KEY_BYTES + size * TOKEN_BYTES)
        memcpy(PyBytes_AS_STRING(content), PyBytes_AS_STRING(parent), KEY_BYTES)
        memcpy(PyBytes_AS_STRING(content) + KEY_BYTES, tokens, size * TOKEN_BYTES)
        cdef uint64_t tag = self.tag(block - 1) if block else self.root_tag
        for i in range(size):
            tag = mix(tag, <uint32_t>tokens[i])
        if self.extras and block in self.extras:
            extras = b"".join(
                [at.to_bytes(TOKEN_BYTES, "little") + extra for at, extra in self.extras[block]]
            )
            content, tag = content + extras, mix(tag, tag_of(extras))
        key = digest_of(content)
        array.resize_smart(self.tags, block + 1)
        self.tags.data.as_ulonglongs[block] = tag
        self.keys.append(key)
        self.block_end += size
        return 0


cdef tuple extras_before(TokenChain chain, int64_t block, int64_t offset):
    """The extras of a block's first `offset` tokens."""
    return tuple([extra for extra in chain.extras.get(block, ()) if extra[0] < offset])
