"""Who holds which block, and under what key. Every tier of every cache has one of these managers.

A block is taken, evicted or retired only while it has no reference. A `BlockRefs` takes references
before any work is queued, and is released with an event. Until then it *holds* its blocks. What
happens after the release depends on who may get the blocks next:

- The host cannot wait in stream order. So by default the references last until a later call finds
  the event complete.
- A stream can. So a *fenced* manager gives the references up at once, and leaves the event on each
  block as a fence for its next user. Its contents then never depend on the device's progress.

Keys may form chains. A child refers to its parent while it is referenced itself, and no block is
evicted before its children. So a chain is never broken, and every idle block is evictable.

The cache's lock guards its managers. `BlockRefs.release`, `refresh` and `end_use` need none, so
that a destructor may call them at any time.
"""

from collections import deque

cimport cython
from cpython.dict cimport PyDict_GetItemWithError
from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.long cimport PyLong_AsLong
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from libcpp.algorithm cimport sort
from libcpp.utility cimport pair

from ..core._backend cimport PER_THREAD_STREAM
from ._policy cimport new_policy, prefetch_line

from ._errors import CacheFullError

MAX_BLOCKS = 1 << 26


cdef class Allocator:
    """Where managers that share one memory get their blocks. `_units` implements it."""

    cdef int64_t available(self, int group) noexcept:
        """How many blocks the group could take, evicting from any group."""
        return 0

    cdef tuple census(self, int group):
        """How many blocks the group has in use, and how many it could take with no eviction."""
        raise NotImplementedError

    cdef int32_t take(self, int group, bint oldest) except -1:
        """A block for the group, with no key and no reference. It evicts if it must."""
        raise NotImplementedError

    cdef void free(self, int group, int32_t block) noexcept:
        """The block has neither a key nor a reference any more."""

    cdef void count_in_use(self, int group, int32_t block, int change) noexcept:
        """The block has gained its first reference, or with -1 lost its last."""


cdef class KeyListener:
    """Hears of each key that a manager gains or loses.

    It is called in the middle of a change, so it must run no Python code, which could be
    interrupted or call the manager.
    """

    cdef int stored(self, KeyChain chain, int64_t at) except -1:
        raise NotImplementedError

    cdef int removed(self, key) except -1:
        raise NotImplementedError


@cython.final
@cython.no_gc
cdef class FenceRecord:
    """The blocks that have `event` as a fence, or are being filled until it completes."""

    cdef Event event
    cdef tuple alone  # `(event,)`, shared by all blocks that have no other fence.
    cdef vector[int32_t] blocks


cdef inline void put(list by_block, int32_t block, value) noexcept:
    """`by_block[block] = value`, without the call and the checks. A step does this very often."""
    cdef PyObject* old = PyList_GET_ITEM(by_block, block)
    Py_INCREF(value)
    PyList_SET_ITEM(by_block, block, value)
    Py_XDECREF(old)


cdef inline PyObject* log_block(list log, int32_t block, Event event) except NULL:
    """Note that `block` has `event`. Returns the event's FenceRecord, borrowed from the log."""
    if not len(log) or (<FenceRecord>PyList_GET_ITEM(log, len(log) - 1)).event is not event:
        log.append(new_fence_record(event))
    cdef PyObject* record = PyList_GET_ITEM(log, len(log) - 1)
    (<FenceRecord>record).blocks.push_back(block)
    return record


cdef FenceRecord new_fence_record(Event event):
    cdef FenceRecord record = FenceRecord.__new__(FenceRecord)
    record.event, record.alone = event, (event,)
    record.blocks.reserve(32)
    return record


@cython.final
cdef class BlockManager:
    """The keys, references and fences of one tier's blocks, which start as `range(num_blocks)`."""

    def __init__(self, int64_t num_blocks=0, policy="lru"):
        self.policy = new_policy(policy, num_blocks)
        self.index, self.keys, self.filled_by, self.released, self.waiting = {}, [], [], [], {}
        self.fences, self.fence_log = [], []
        self.add(range(num_blocks))

    def __len__(self):
        return len(self.index)

    def __contains__(self, key):
        return key in self.index

    cpdef int64_t num_idle(self) noexcept:
        """How many blocks could be taken without `cut_chains`."""
        if self.allocator is not None:
            return self.allocator.available(self.group)
        return self.unused.size() + self.num_cached

    cpdef int64_t num_available(self) noexcept:
        """How many blocks could be taken, with `cut_chains` if need be."""
        if self.waiting or self.allocator is not None:
            return self.num_idle()
        return self.size - self.num_held

    def census(self):
        """How many blocks are in use, cached and free. A pool's empty units count in each group."""
        if self.allocator is None:
            free = self.unused.size()
            return self.size - self.num_cached - free, self.num_cached, free
        in_use, free = self.allocator.census(self.group)
        return in_use, self.num_cached, free

    def is_in_use(self, int32_t block):
        """Whether the block has a key or a reference."""
        return bool(self.entries.at(block).has_key or self.entries.at(block).references)

    def depth(self, list keys, Py_ssize_t count):
        """How many of a chain's first `count` keys are here, filled or not."""
        cdef Py_ssize_t low = 0, middle
        while low < count:
            middle = (low + count) // 2
            if keys[middle] in self.index:
                low = middle + 1
            else:
                count = middle
        return low

    def new_refs(self, blocks=()):
        """References to these blocks, which must be referenced already."""
        refs = self.empty_refs()
        for block in blocks:
            if not self.entries.at(block).references:
                raise RuntimeError(f"block {block} is not held, so it cannot be shared")
            refs.add(block)
        return refs

    cdef BlockRefs empty_refs(self):
        cdef BlockRefs refs = BlockRefs.__new__(BlockRefs)
        refs.manager, refs.wait_list = self, []
        return refs

    def keep_origins(self):
        """Record the chain of each key, for `origins`. Call it before any block has a key."""
        self.chains = [None] * len(self.keys)

    def origins(self):
        """The chain that each key came with, or None without `keep_origins`."""
        if self.chains is not None:
            return {key: self.chains[block] for key, block in self.index.copy().items()}

    def use_fences(self):
        """Become a fenced manager, for good."""
        self.fenced = True
        self.released[:0] = [refs for queue in self.waiting.values() for refs in queue]
        for queue in self.waiting.values():
            for refs in queue:
                for block in (<BlockRefs>refs).held:
                    self.hold(block, 1)  # `collect_released` is about to see their release again.
        self.waiting = {}
        self.collect_released()

    cpdef collect_released(self, bint poll=True):
        """Drop released references whose work has ended. Only `poll` queries the device."""
        cdef BlockRefs refs
        for block in self.dropped:
            self.drop(block, None)
        self.dropped.clear()
        if self.released:
            released, self.released = self.released, []
            for refs in released:
                for block in refs.held:
                    self.hold(block, -1)
                if refs.until is None or self.fenced:
                    self.settle(refs)
                elif (queue := self.waiting.get(refs.until.stream)) is not None:
                    queue.append(refs)
                else:
                    self.waiting[refs.until.stream] = deque([refs])
        if self.fenced:
            self.clear_fences()
            return
        cdef bint emptied = False
        for queue in self.waiting.values():
            while queue and has_ended(queue[0], poll):
                self.settle(queue.popleft())
            emptied |= not queue
        if emptied:
            self.waiting = {stream: queue for stream, queue in self.waiting.items() if queue}

    def oldest_event(self):
        """An event that `collect_released` is waiting for, or None."""
        return (<BlockRefs>next(iter(self.waiting.values()))[0]).until if self.waiting else None

    cpdef guard(self, list blocks, Event event):
        """Keep blocks that are held now from being rewritten before `event`."""
        if not self.fenced:
            return self.new_refs(blocks).release(event)
        for block in blocks:
            self.fence(block, event)

    cdef int fill_by(self, int32_t block, Event event) except -1:
        """In a fenced manager, make a hit on a block that has a key wait for `event`."""
        log_block(self.fence_log, block, event)
        put(self.filled_by, block, event)
        return 0

    cdef int fence(self, int32_t block, Event event) except -1:
        """Make whoever takes the block next wait for `event`."""
        cdef PyObject* record = log_block(self.fence_log, block, event)
        cdef PyObject* earlier = PyList_GET_ITEM(self.fences, block)
        cdef PyObject* other
        cdef tuple events = (<FenceRecord>record).alone
        if earlier != <PyObject*>None:
            for i in range(PyTuple_GET_SIZE(<object>earlier)):
                other = PyTuple_GET_ITEM(<object>earlier, i)
                if not ((<Event>other).retired or implies(event, <Event>other)):
                    events += (<Event>other,)
        put(self.fences, block, events)
        return 0

    cdef int clear_fences(self) except -1:
        """Drop the events that are known to be complete, so that their handles are reused."""
        cdef FenceRecord record
        cdef Py_ssize_t count = 0
        for record in self.fence_log:
            if not record.event.retired:
                break
            count += 1
            for block in record.blocks:
                if PyList_GET_ITEM(self.filled_by, block) == <PyObject*>record.event:
                    put(self.filled_by, block, None)
                events = PyList_GET_ITEM(self.fences, block)
                if events == <PyObject*>record.alone:
                    put(self.fences, block, None)
                elif events != <PyObject*>None:
                    put(self.fences, block, unfinished(<tuple>events))
        if count:
            del self.fence_log[:count]
        return 0

    cdef int drop(self, int32_t block, Event event) except -1:
        """Drop one reference to a block at once. Only a fenced manager takes an `event`."""
        if event is not None:
            self.fence(block, event)
        self.hold(block, -1)
        self.unrefer(block)
        return 0

    cdef int32_t find(self, key) except -2:
        cdef PyObject* block = PyDict_GetItemWithError(self.index, key)
        return -1 if block == NULL else PyLong_AsLong(<object>block)

    def forget(self, key, int32_t block):
        """Drop `key`, which has no children, if `block` still has it. The bytes stay."""
        if self.index.get(key) == block:
            self.drop_key(block)

    def forget_family(self, key):
        """Drop a key and its descendants, held or not, and return the keys that were dropped."""
        removed = []
        if (block := self.find(key)) >= 0:
            self.drop_family(block, False, removed)
        return removed

    cpdef end_use(self, list keys, int64_t start, int64_t stop, Ending ending):
        """Like `BlockRefs.end_use`, for those of `keys[start:stop]` that are here, held or not."""
        for at in range(start, stop if self.index else start):
            if (block := self.find(keys[at])) < 0:
                continue
            is_candidate = self.policy.uses[self.policy_offset + block].is_candidate
            if is_candidate:
                self.policy.withdraw(self.policy_offset + block)
            self.policy.end_use(self.policy_offset + block, ending, at == start)
            if is_candidate:
                self.policy.offer(self.policy_offset + block)

    cdef int discard(self, key) except -1:
        """Free the block of a key with no children, unless it is in use or marked as kept."""
        block = self.find(key)
        if block >= 0 and not (self.entries[block].references or self.entries[block].kept):
            self.policy.disregard(self.policy_offset + block)
            self.drop_key(block)
        return 0

    def clear(self, keep=()):
        """Drop every key except `keep`. Kept keys must have no parent, or would go with it."""
        for key in list(self.index):
            if key not in keep and (block := self.find(key)) >= 0:
                self.drop_family(block, False)

    def add(self, blocks):
        """Bring new or retired blocks into use. They are taken in the order given."""
        cdef Py_ssize_t size = max(len(self.keys), max(blocks, default=-1) + 1)
        blanks = [None] * (size - len(self.keys))
        self.entries.resize(size, BlockEntry(0, 0, 0, -1, -1, -1, -1, False, False, False, False))
        self.policy.uses.resize(size)
        self.keys += blanks
        self.filled_by += blanks
        self.fences += blanks
        if self.chains is not None:
            self.chains += blanks
        for block in reversed(blocks):
            self.unused.push_back(block)
        self.size += len(blocks)

    def retirable(self):
        """The blocks with no reference: first the free ones, then the least recently used."""
        cdef vector[pair[int64_t, int32_t]] idle
        for block in range(self.entries.size()):
            if self.entries[block].has_key and not self.entries[block].references:
                idle.push_back(pair[int64_t, int32_t](self.policy.uses[block].stamp, block))
        sort(idle.begin(), idle.end())
        return [block for block in self.unused] + [entry.second for entry in idle]

    def retire(self, blocks):
        """Take blocks out of use. They must have no references and no children."""
        retired = set(blocks)
        for block in retired:
            if self.entries.at(block).has_key:
                self.evict(block)
        left = [kept for kept in self.unused if kept not in retired]
        self.unused.clear()
        for block in left:
            self.unused.push_back(block)
        self.size -= len(retired)

    cdef int set_key(
        self, int32_t block, KeyChain chain, int64_t at, int32_t parent, filled_by
    ) except -1:
        """Give `block` the key `chain.keys[at]`, under the block `parent`, or -1 for none.

        The block must be referenced and have no key, and no other block may have this key.
        """
        key, tag = chain.keys[at], chain.tag(at)
        self.index[key] = block
        put(self.keys, block, key)
        put(self.filled_by, block, filled_by)
        if self.chains is not None:
            put(self.chains, block, chain)
        entry = &self.entries[block]
        entry.tag, entry.parent = tag, parent
        entry.has_key, entry.frozen, entry.foreign = True, True, False
        self.policy.admit(self.policy_offset + block, tag)
        if parent >= 0:
            self.refer(parent)
            entry.next_sibling = self.entries[parent].first_child
            if entry.next_sibling >= 0:
                self.entries[entry.next_sibling].prev_sibling = block
            self.entries[parent].first_child = block
        return 0 if self.listener is None else self.listener.stored(chain, at)

    cdef void hold(self, int32_t block, int32_t change) noexcept:
        self.entries[block].holders += change
        if self.entries[block].holders == (change > 0):
            self.num_held += change

    cdef void refer(self, int32_t block) noexcept:
        """Add a reference. A block's first reference also adds one to its parent."""
        while block >= 0:
            entry = &self.entries[block]
            entry.references += 1
            if entry.references > 1:
                return
            if self.allocator is not None:
                self.allocator.count_in_use(self.group, block, 1)
            if not entry.has_key:
                return
            self.num_cached -= 1
            if entry.first_child < 0:
                self.policy.withdraw(self.policy_offset + block)
            block = entry.parent

    cdef void unrefer(self, int32_t block) noexcept:
        while block >= 0:
            entry = &self.entries[block]
            entry.references -= 1
            if entry.references:
                return
            if self.allocator is not None:
                self.allocator.count_in_use(self.group, block, -1)
            if not entry.has_key:
                self.free(block)
                return
            self.num_cached += 1
            if entry.first_child < 0:
                self.policy.offer(self.policy_offset + block)
            block = entry.parent

    cdef void free(self, int32_t block) noexcept:
        self.entries[block].frozen = False
        if self.allocator is None:
            self.unused.push_back(block)
        else:
            self.allocator.free(self.group, block)

    cdef int settle(self, BlockRefs refs) except -1:
        """Drop the references of a released BlockRefs. If fenced, its event becomes a fence."""
        cdef Event running = refs.until if self.fenced else None
        for block in refs.held:
            if running is not None:
                self.fence(block, running)
            if self.filled_by[block] is refs:
                self.filled_by[block] = running
            self.unrefer(block)
        return 0

    cdef int cut_chains(self) except -1:
        """Drop the key of each held block whose parent is not held, so the parent can be evicted.

        Two sequences that computed the same block may keep a copy each, and only one copy has the
        key. The other sequence's later blocks are children of that copy without holding it, and
        must not keep it for ever. Their descendants lose their keys too.
        """
        self.num_cuts += 1
        for block in range(<int32_t>self.entries.size()):
            parent = self.entries[block].parent
            if parent >= 0 and self.entries[block].holders and not self.entries[parent].holders:
                self.drop_family(block, False)
        return 0

    cdef int evict(self, int32_t block) except -1:
        cdef int32_t parent = self.entries[block].parent
        if parent >= 0:  # The parent is the likely next victim, and not in the processor's cache.
            self.policy.prefetch(self.entries[parent].tag)
            prefetch_line(PyList_GET_ITEM(self.keys, parent))
            if self.entries[parent].parent >= 0:
                prefetch_line(&self.entries[self.entries[parent].parent])
            parent += self.policy_offset
        self.policy.remember(self.policy_offset + block, self.entries[block].tag, parent)
        self.num_evictions += 1
        return self.drop_key(block)

    cdef int drop_family(self, int32_t top, bint evicting, list removed=None) except -1:
        """Drop the keys of a block and of all its descendants, leaves first."""
        cdef int32_t block = top, parent
        while self.entries[top].has_key:
            while self.entries[block].first_child >= 0:
                block = self.entries[block].first_child
            parent = self.entries[block].parent
            if removed is not None:
                removed.append(self.keys[block])
            if evicting:
                self.evict(block)
            else:
                self.drop_key(block)
            block = parent
        return 0

    cdef int drop_key(self, int32_t block) except -1:
        key = self.keys[block]  # Keeps the key's destructor from running in mid-change.
        del self.index[key]
        if self.chains is not None:
            put(self.chains, block, None)
        put(self.keys, block, None)
        put(self.filled_by, block, None)
        if self.lost_keys is not None:
            self.lost_keys.append(block)
        entry = &self.entries[block]
        cdef int32_t parent = entry.parent
        if entry.next_sibling >= 0:
            self.entries[entry.next_sibling].prev_sibling = entry.prev_sibling
        if entry.prev_sibling >= 0:
            self.entries[entry.prev_sibling].next_sibling = entry.next_sibling
        elif parent >= 0:
            self.entries[parent].first_child = entry.next_sibling
        entry.has_key = entry.kept = False
        entry.parent = entry.next_sibling = entry.prev_sibling = -1
        if not entry.references:
            self.policy.withdraw(self.policy_offset + block)
            self.num_cached -= 1
            self.free(block)
        if parent >= 0:
            if entry.references:
                self.unrefer(parent)
            elif self.entries[parent].first_child < 0 and not self.entries[parent].references:
                self.policy.offer(self.policy_offset + parent)
        return 0 if self.listener is None else self.listener.removed(key)


cdef inline bint has_ended(BlockRefs refs, bint poll) except -1:
    return refs.until.retired or poll and refs.until.done()


cdef inline bint implies(Event later, Event earlier) noexcept:
    """Whether a wait for `later` is also a wait for `earlier`."""
    in_order = earlier.stream is later.stream and later.stream.handle != PER_THREAD_STREAM
    return later is earlier or in_order and earlier.serial <= later.serial


cdef tuple unfinished(tuple events):
    return tuple([event for event in events if not (<Event>event).retired]) or None


@cython.final
@cython.no_gc_clear
cdef class BlockRefs:
    """References to blocks, in order. If destroyed unreleased, it gives them up with no event.

    After `set_keys`, its blocks count as being filled until its references have ended. Meanwhile
    they are misses, with two exceptions. If `ready` is set, a reader hits and must wait for
    `ready`. After the release, a reader that passes `early` hits and must wait for the event.

    `wait_list` collects what must end before the blocks that were added here may be used.
    """

    def __dealloc__(self):
        if self.manager is not None:
            for block in self.held:
                self.manager.dropped.push_back(block)

    def __len__(self):
        return self.held.size()

    cdef BlockManager owner(self):
        if self.manager is None:
            raise RuntimeError("the references have been released")
        return self.manager

    cdef void add(self, int32_t block) noexcept:
        self.held.push_back(block)
        self.manager.refer(block)
        self.manager.hold(block, 1)

    cdef int add_to_wait_list(self, ready) except -1:
        if type(ready) is Event and (<Event>ready).retired:
            return 0
        if not self.wait_list or self.wait_list[-1] is not ready:
            self.wait_list.append(ready)
        return 0

    def ids(self, Py_ssize_t start=0, stop=None):
        cdef Py_ssize_t end = self.held.size() if stop is None else stop
        return [self.held.at(i) for i in range(start, end)]

    cpdef Py_ssize_t match(
        self, list keys, Py_ssize_t start=0, stop=None, bint early=False
    ) except -1:
        """Add the blocks of `keys[start:stop]`, up to the first miss, and return its position."""
        manager = self.owner()
        cdef Py_ssize_t i, end = len(keys) if stop is None else stop
        for i in range(start, end):
            block = manager.find(keys[i])
            if block < 0 or not self.add_filled(block, early):
                return i
        return max(start, end)

    cdef bint add_filled(self, int32_t block, bint early) except -1:
        """Add a block that has a key, unless it is a miss because it is still being filled."""
        ready = self.manager.filled_by[block]
        if type(ready) is BlockRefs:
            filling = <BlockRefs>ready
            ready = filling.until if early and filling.ready is None else filling.ready
            if ready is None and not (early and filling.manager is None):
                return False
        if ready is not None:
            self.add_to_wait_list(ready)
        self.add(block)
        return True

    cpdef take(self, int64_t count, bint oldest=False):
        """Add blocks that have no key, evicting if there are too few.

        The block that was freed last goes first. With `oldest`, the one freed first does, since it
        is the least likely to have a fence.
        """
        manager = self.owner()
        if count > (free := manager.num_available()):
            message = f"too few blocks are idle: {count:,} needed, {free:,} idle"
            raise CacheFullError(message, needed=count, free=free, can_retry=count <= manager.size)
        for _ in range(count):
            block = self.take_one(oldest)
            if manager.fences[block] is not None:
                for event in <tuple>manager.fences[block]:
                    self.add_to_wait_list(event)

    cdef int32_t take_one(self, bint oldest) except -1:
        """Like `take`, for a caller who has checked that there is room and waits for the fences."""
        cdef int32_t block
        manager = self.owner()
        if manager.allocator is not None:
            block = manager.allocator.take(manager.group, oldest)
        else:
            if not manager.num_idle():
                manager.cut_chains()
            if not manager.num_idle():
                raise RuntimeError("a block was taken from a full manager: a bug in kvcuda")
            if manager.unused.empty():
                manager.evict(manager.policy.choose())
            block = pop(manager.unused, oldest)
        self.add(block)
        return block

    def split(self, Py_ssize_t start, stop=None):
        """Move the blocks from `start` to `stop` into a BlockRefs of their own."""
        cdef BlockRefs other = self.owner().empty_refs()
        cdef Py_ssize_t end = self.held.size() if stop is None else stop
        if not 0 <= start <= end <= <Py_ssize_t>self.held.size():
            raise IndexError(f"{self.held.size()} references have none from {start} to {end}")
        other.held.assign(self.held.begin() + start, self.held.begin() + end)
        self.held.erase(self.held.begin() + start, self.held.begin() + end)
        return other

    def set_keys(self, chain, Py_ssize_t start=0):
        """Give the blocks a chain's keys, from `start` on. A key that is cached already stays."""
        cdef KeyChain source = chain if isinstance(chain, KeyChain) else KeyChain(chain)
        manager, keys = self.owner(), source.keys
        cdef int32_t parent = manager.find(keys[start - 1]) if start else -1
        cdef Py_ssize_t i
        if start and parent < 0:
            return
        for i in range(start, start + len(self)):
            key, block = keys[i], self.held[i - start]
            if manager.entries[block].has_key and manager.keys[block] != key:
                raise RuntimeError(f"block {block} has another key")
            if (cached := manager.find(key)) < 0:
                manager.set_key(block, source, i, parent, self)
            parent = block if cached < 0 else cached

    cpdef count_hits(self):
        """Tell the policy that the keys of these blocks were asked for."""
        manager = self.owner()
        for block in self.held:
            if manager.entries[block].has_key:
                manager.policy.reuse(manager.policy_offset + block)

    cpdef refresh(self):
        """Tell the policy that these blocks were in use until now."""
        if self.manager is not None:
            for block in self.held:
                self.manager.policy.refresh(self.manager.policy_offset + block)

    cdef int64_t count_new(self) noexcept:
        """How many of these blocks have a key that has never been hit."""
        cdef int64_t count = 0
        if self.manager is not None:
            policy, offset = self.manager.policy, self.manager.policy_offset
            for block in self.held:
                count += self.manager.entries[block].has_key and policy.is_new(offset + block)
        return count

    cdef void end_use(self, Ending ending) noexcept:
        """Tell the policy that the request which used these blocks has been closed."""
        if self.manager is not None:
            policy, offset = self.manager.policy, self.manager.policy_offset
            for block in self.held:
                if self.manager.entries[block].has_key:
                    policy.end_use(offset + block, ending, block == self.held[0])

    def close(self, label=None):
        """End and release a request that has only these blocks."""
        self.end_use(Ending(self.owner().policy.number_of(label), self.count_new()))
        self.release()

    cpdef release(self, Event event=None):
        """Give up the references once `event` has completed. A second release does nothing."""
        manager, self.manager = self.manager, None
        if manager is not None:
            self.until = event
            manager.released.append(self)
