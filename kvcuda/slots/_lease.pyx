"""The compiled fast path of `SlotCache.lease`, and the `Lease` that it returns."""

from collections.abc import Iterable

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from ..blocks._manager cimport BlockRefs
from ..blocks._ref_scope cimport RefScope
from ..core._copy cimport copy, copy_strided
from ..core._dtypes cimport DType, as_dtype
from ..core._lock cimport Lock
from ..core._ndarray cimport alias, ndarray
from ..core._stream cimport Timeline
from ..core._view cimport DEVICE, PINNED, View
from ._storage cimport SlotStorage

cdef DType ADDRESS = as_dtype("uint64")


def list_keys(keys):
    if isinstance(keys, ndarray):
        keys = keys.numpy()
    if hasattr(keys, "tolist"):
        keys = keys.tolist()
    if isinstance(keys, (str, bytes)) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a list of keys, not {keys!r}")
    return list(keys)


cdef class SlotCacheOps:
    """The base of SlotCache. It serves hits, and leaves the rest to `_find_places`."""

    cdef readonly Timeline _timeline
    cdef readonly Lock _lock  # Never held while a load runs or an event is awaited.
    cdef public SlotStorage _cached, _temporary
    cdef public int64_t _hits

    def __init__(self, Timeline timeline not None):
        self._timeline, self._lock = timeline, Lock("SlotCache")

    def lease(self, keys, *, stream=None):
        """Hold the keys' bytes on the device for the work that is queued on `stream` from now on.

        It blocks while `load` runs for the missing keys. The stream waits for their copies.
        """
        cdef list listed = keys if type(keys) is list else list_keys(keys)
        cdef Lease lease = Lease.__new__(Lease)
        lease.scope = RefScope.__new__(RefScope, self._timeline, stream, "a lease")
        self._lock.enter()
        try:
            lease.cached, lease.temporary = self._cached, self._temporary
            lease.scope.operands.append(lease.cached)
            refs = self.hold_all(listed)
        finally:
            self._lock.release()
        if refs is None:
            lease.scope.operands.append(lease.temporary)
            lease.places = self._find_places(listed, lease.scope)
        else:
            lease.scope.ref_lists.append(refs)
            lease.places = refs.held
        return lease

    cdef BlockRefs hold_all(self, list keys):
        """References to the keys' slots, or None unless all are filled."""
        manager = self._cached.manager
        manager.collect_released(False)
        refs = manager.empty_refs()
        refs.held.reserve(len(keys))
        if not keys or refs.match(keys) < len(keys) or refs.wait_list:
            return None
        refs.count_hits()
        self._hits += len(keys)
        return refs


@cython.final
cdef class Lease:
    """Slots that keep their bytes for all work queued on its stream before it is released."""

    cdef RefScope scope
    cdef vector[int32_t] places  # By key: a slot of `cached`, or `~slot` of `temporary`.
    cdef list views
    cdef SlotStorage cached, temporary
    cdef ndarray table
    cdef object __weakref__

    def __init__(self):
        raise TypeError("leases come from SlotCache.lease()")

    def __repr__(self):
        return f"Lease(slots={self.slots}, released={self.scope.ended})"

    def __enter__(self):
        self.require_held()
        return self

    def __exit__(self, _type, _error, _traceback, /):
        self.release()

    cpdef release(self):
        """End the lease once its stream gets here. It never waits, and may be called again."""
        self.scope.end()
        self.cached = self.temporary = self.views = self.table = None

    cdef int require_held(self) except -1:
        if self.scope.ended:
            raise ValueError("the lease has been released")
        return 0

    @property
    def slots(self):
        """Each key's slot, or -1 where a temporary buffer serves it."""
        return [max(place, -1) for place in self.places]

    @property
    def arrays(self):
        """Each key's bytes, as uint8[slot_bytes] on the device."""
        cdef int32_t place
        self.require_held()
        if self.views is None:
            self.views = [
                self.cached.lend(place, self.scope) if place >= 0
                else self.temporary.lend(~place, self.scope)
                for place in self.places
            ]
        return self.views

    @property
    def addresses(self):
        """The address of each key's bytes, as uint64 on the device. The lease's stream fills it."""
        self.require_held()
        if self.table is None:
            self.table = self.new_table()
        return self.table

    cdef ndarray new_table(self):
        cdef ndarray table = ndarray.__new__(ndarray)
        cdef View staged = View.__new__(View)
        cdef int32_t place
        stream, pool = self.scope.stream, self.cached.pool
        stream.refuse_capture("the first use of a lease's addresses")
        staged.allocate_flat(pool, self.places.size(), ADDRESS, PINNED)
        table.allocate_flat(pool, self.places.size(), ADDRESS, DEVICE)
        for i in range(self.places.size()):
            place = self.places[i]
            storage = self.cached if place >= 0 else self.temporary
            (<char**>staged.data)[i] = storage.addresses[max(place, ~place)]
        if self.places.size() and pool.timeline.backend.can_map:
            copy_strided(table, staged, stream)  # A kernel, since a copy would queue behind loads.
        else:
            copy(table, staged, stream)
        # The lease covers other libraries' use of the table, so its memory need not count as
        # exported, and can serve the next lease.
        self.scope.operands.append(table.owner)
        handed = alias(table)
        handed.owner = table.owner, self.scope
        return handed
