"""Noting events in a step, and encoding them for routers later.

A step only copies a block's hash and tokens into a log. The publisher's thread takes the whole log
and encodes it without the GIL. The GIL guards the log itself.
"""

cimport cython
from cpython.buffer cimport PyBUF_READ
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pythread cimport (
    NOWAIT_LOCK,
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.string cimport string
from libcpp.vector cimport vector

from ..blocks._key_chain cimport KeyChain
from ..blocks._manager cimport KeyListener
from ._token_chain cimport TokenChain
from ._msgpack cimport put_array, put_float, put_hash, put_int, put_ints, put_map, put_nil, put_text

from ._token_chain import digest_of


cdef extern from "pythread.h":
    int PyThread_acquire_lock_timed(PyThread_type_lock lock, long long micros, int signals) nogil


cdef enum:
    STORED, REMOVED, CLEARED

cdef enum:
    KEPT_BYTES = 1 << 24  # After a larger batch, the buffers are given back.


cdef struct Record:
    int32_t type, source
    int32_t num_blocks
    int32_t num_prompt_fields  # Its fields in `prompt_fields`, other than `lora_name`.
    int32_t prompt_bytes  # Its bytes in `prompt_fields`.
    bint has_parent, has_extra_keys
    uint64_t parent


cdef cppclass Log:
    vector[Record] records  # One for each event. The other members hold their parts, in order.
    vector[uint64_t] hashes
    vector[int32_t] tokens
    string prompt_fields  # Encoded already. Only a prompt with a salt or extras has any.


cdef cppclass SourceFields:
    string medium, kind
    int32_t group, window  # -1 and 0 for none.


cdef inline uint64_t hash_of(key) noexcept:
    cdef uint64_t first_bytes = 0
    memcpy(&first_bytes, PyBytes_AS_STRING(key), 8)
    return first_bytes


@cython.final
cdef class Wakeup:
    """A signal that one thread waits for. Unlike a `threading.Event`, waking needs no GIL."""

    cdef PyThread_type_lock lock  # Unlocked from `signal` until the waiter wakes.

    def __cinit__(self):
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError("there is no memory for a lock")
        PyThread_acquire_lock(self.lock, NOWAIT_LOCK)

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef void signal(self) noexcept:
        PyThread_acquire_lock(self.lock, NOWAIT_LOCK)  # A lock must not be released twice.
        PyThread_release_lock(self.lock)


@cython.final
cdef class EventLog:
    """The events that have not been sent. Only the publisher's thread calls `wait` and `take`."""

    cdef vector[Log] logs  # Two, so that one can be filled while the other is encoded.
    cdef Log* log  # The one that is being filled.
    cdef vector[SourceFields] sources
    cdef string payload
    cdef int64_t block_size, rank
    cdef Wakeup has_work, is_due

    def __cinit__(self, int64_t block_size, rank):
        self.block_size, self.rank = block_size, -1 if rank is None else rank
        self.logs.resize(2)
        self.log, self.has_work, self.is_due = &self.logs[0], Wakeup(), Wakeup()

    def new_source(self, str medium, int group, str kind, int window):
        """The listener of one tier of one group. A `group` of -1 leaves the group's fields out."""
        cdef SourceFields fields
        fields.medium, fields.kind = medium.encode(), kind.encode()
        fields.group, fields.window = group, window
        self.sources.push_back(fields)
        return EventSource(self, self.sources.size() - 1)

    def add_cleared(self):
        self.start(CLEARED, 0)

    def wait(self, double gather_seconds):
        """Block until `gather_seconds` after the log's first event, or until `hurry`."""
        with nogil:
            PyThread_acquire_lock(self.has_work.lock, WAIT_LOCK)
            PyThread_acquire_lock_timed(self.is_due.lock, <long long>(gather_seconds * 1e6), False)

    def hurry(self):
        self.is_due.signal()
        self.has_work.signal()

    def take(self, double timestamp):
        """Empty the log into a batch's payload, which lasts until the next call. None if empty."""
        cdef Log* log = self.log
        if log.records.empty():
            return None
        self.log = &self.logs[log == &self.logs[0]]
        try:
            with nogil:
                self.encode(log, timestamp)
        finally:
            clear_log(log)
        return PyMemoryView_FromMemory(<char*>self.payload.data(), self.payload.size(), PyBUF_READ)

    cdef inline Record* start(self, int type, int source) except NULL:
        if self.log.records.empty():
            self.has_work.signal()
        self.log.records.push_back(Record(type, source, 0, 0, 0, False, False, 0))
        return &self.log.records.back()

    cdef inline Record* last(self, int type, int source) noexcept:
        """The last event if it has this type and source, so that a block can be added to it."""
        if self.log.records.empty():
            return NULL
        record = &self.log.records.back()
        return record if record.type == type and record.source == source else NULL

    cdef int add_removed(self, int source, key) except -1:
        record = self.last(REMOVED, source)
        if record == NULL:
            record = self.start(REMOVED, source)
        self.log.hashes.push_back(hash_of(key))
        record.num_blocks += 1
        return 0

    cdef int add_stored(self, int source, TokenChain chain, int64_t at) except -1:
        # Hashing extras may release the GIL, so it comes before any change to the log.
        cdef list extra_keys = extra_keys_of(chain, at) if chain.extras or not at else None
        cdef uint64_t parent = hash_of(chain.keys[at - 1]) if at else 0
        log, record = self.log, self.last(STORED, source)
        if record == NULL or record.has_extra_keys or extra_keys or parent != log.hashes.back():
            record = self.start(STORED, source)
            record.has_parent, record.parent = at > 0, parent
            if extra_keys or chain.salt is not None or chain.adapter is not None:
                add_prompt_fields(log.prompt_fields, record, chain, extra_keys)
        cdef const int32_t* tokens = &chain.tokens[at * self.block_size]
        log.tokens.insert(log.tokens.end(), tokens, tokens + self.block_size)
        log.hashes.push_back(hash_of(chain.keys[at]))
        record.num_blocks += 1
        return 0

    cdef int encode(self, Log* log, double timestamp) except -1 nogil:
        cdef const uint64_t* hashes = log.hashes.data()
        cdef const int32_t* tokens = log.tokens.data()
        cdef const char* prompt_fields = log.prompt_fields.data()
        cdef size_t i
        cdef string* out = &self.payload
        out.clear()
        if out.capacity() > KEPT_BYTES:
            out.shrink_to_fit()
        put_array(out[0], 3)
        put_float(out[0], timestamp)
        put_array(out[0], log.records.size())
        for i in range(log.records.size()):
            record = &log.records[i]
            if record.type == CLEARED:
                put_map(out[0], 1)
                put_text(out[0], "type")
                put_text(out[0], "AllBlocksCleared")
                continue
            put_block_event(out[0], record, &self.sources[record.source], hashes)
            hashes += record.num_blocks
            if record.type == STORED:
                put_content(out[0], record, tokens, self.block_size, prompt_fields)
                tokens += record.num_blocks * self.block_size
                prompt_fields += record.prompt_bytes
        return put_nil(out[0]) if self.rank < 0 else put_int(out[0], self.rank)


@cython.final
cdef class EventSource(KeyListener):
    cdef EventLog log
    cdef int index

    def __cinit__(self, EventLog log not None, int index):
        self.log, self.index = log, index

    cdef int stored(self, KeyChain chain, int64_t at) except -1:
        if chain.whole is not None:
            chain, at = chain.whole, chain.offset + at
        return self.log.add_stored(self.index, <TokenChain?>chain, at)

    cdef int removed(self, key) except -1:
        return self.log.add_removed(self.index, key)

    def add_stored(self, KeyChain chain not None, int64_t at):
        self.stored(chain, at)

    def add_removed(self, bytes key not None):
        self.removed(key)


def model_digest_of(KeyChain chain not None):
    return (<TokenChain?>(chain if chain.whole is None else chain.whole)).model_digest


cdef list extra_keys_of(TokenChain chain, int64_t at):
    """A block's `extra_keys`, as in vLLM: each extra with its offset, then a first block's salt.

    Dynamo heeds an identifier only if it is 16 hex digits and 48 zeros.
    """
    keys = [
        (digest_of(extra)[:8].hex().encode().ljust(64, b"0"), offset)
        for offset, extra in chain.extras.get(at, ())
    ]
    return keys if at or chain.salt is None else [*keys, (chain.salt, None)]


cdef int add_prompt_fields(
    string& out, Record* record, TokenChain chain, list extra_keys
) except -1:
    """Dynamo takes a salt from SGLang's `cache_salt`, and llm-d from vLLM's `extra_keys`."""
    cdef size_t start = out.size()
    put_text(out, "lora_name")
    if chain.adapter is None:
        put_nil(out)
    else:
        put_text(out, chain.adapter)
    if chain.salt is not None:
        put_text(out, "cache_salt")
        put_text(out, chain.salt)
    if extra_keys:
        put_text(out, "extra_keys")
        put_array(out, 1)
        put_array(out, len(extra_keys))
        for text, offset in extra_keys:
            if offset is None:
                put_text(out, text)
            else:
                put_array(out, 2)
                put_text(out, text)
                put_int(out, offset)
    record.has_extra_keys = bool(extra_keys)
    record.num_prompt_fields = (chain.salt is not None) + record.has_extra_keys
    record.prompt_bytes = out.size() - start
    return 0


cdef int put_block_event(
    string& out, Record* record, SourceFields* source, const uint64_t* hashes
) except -1 nogil:
    """The map's header, and every field but those of `put_content`."""
    cdef bint is_stored = record.type == STORED, has_group = source.group >= 0
    cdef int i, num_fields = 3 + has_group
    if is_stored:
        num_fields += has_group + (source.window > 0) + 5 + record.num_prompt_fields
    put_map(out, num_fields)
    put_text(out, "type")
    if is_stored:
        put_text(out, "BlockStored")
    else:
        put_text(out, "BlockRemoved")
    put_text(out, "block_hashes")
    put_array(out, record.num_blocks)
    for i in range(record.num_blocks):
        put_hash(out, hashes[i])
    put_text(out, "medium")
    put_text(out, source.medium.c_str())
    if has_group:
        put_text(out, "group_idx")
        put_int(out, source.group)
    if is_stored and has_group:
        put_text(out, "kv_cache_spec_kind")
        put_text(out, source.kind.c_str())
    if is_stored and source.window:
        put_text(out, "kv_cache_spec_sliding_window")
        put_int(out, source.window)
    return 0


cdef int put_content(
    string& out, Record* record, const int32_t* tokens, int64_t block_size, const char* fields
) except -1 nogil:
    """A BlockStored's five fixed fields about its prompt, and any for a salt or extras."""
    put_text(out, "parent_block_hash")
    if record.has_parent:
        put_hash(out, record.parent)
    else:
        put_nil(out)
    put_text(out, "token_ids")
    put_ints(out, tokens, record.num_blocks * block_size)
    put_text(out, "block_size")
    put_int(out, block_size)
    put_text(out, "lora_id")
    put_nil(out)
    if record.prompt_bytes:
        out.append(fields, record.prompt_bytes)
    else:
        put_text(out, "lora_name")
        put_nil(out)
    return 0


cdef void clear_log(Log* log) noexcept:
    log.records.clear()
    log.hashes.clear()
    log.tokens.clear()
    log.prompt_fields.clear()
    if log.tokens.capacity() * sizeof(int32_t) > KEPT_BYTES:
        log.tokens.shrink_to_fit()
