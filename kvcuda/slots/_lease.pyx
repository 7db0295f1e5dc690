"""The handle to leased slots."""

cimport cython
from libc.stdint cimport int32_t

from ..core._copy cimport copy, copy_strided
from ..core._dtypes cimport DType, as_dtype
from ..core._ndarray cimport alias, ndarray
from ..core._view cimport DEVICE, PINNED, View
from ._storage cimport Storage
from ._tenure cimport Tenure

cdef DType ADDRESS = as_dtype("uint64")


def new_lease(Tenure tenure, list places, Storage cached, Storage temporary):
    """A place is a slot of `cached`, or the complement of a slot of `temporary`."""
    cdef Lease lease = Lease.__new__(Lease)
    lease.tenure, lease.places, lease.cached, lease.temporary = tenure, places, cached, temporary
    tenure.operands.append((cached, temporary))
    return lease


@cython.final
cdef class Lease:
    """Slots that keep their bytes for all work queued on its stream before it is released."""

    cdef Tenure tenure
    cdef list places, views
    cdef Storage cached, temporary
    cdef ndarray table
    cdef object __weakref__

    def __init__(self):
        raise TypeError("leases come from SlotCache.lease()")

    def __repr__(self):
        return f"Lease(slots={self.slots}, released={self.tenure.ended})"

    def __enter__(self):
        self.require_held()
        return self

    def __exit__(self, *_):
        self.release()

    cpdef release(self):
        """End the lease once its stream gets here. It never waits, and may be called again."""
        self.tenure.end()
        self.cached = self.temporary = self.views = self.table = None

    cdef int require_held(self) except -1:
        if self.tenure.ended:
            raise ValueError("the lease has been released")
        return 0

    @property
    def slots(self):
        """Each key's slot, or -1 where a temporary buffer serves it."""
        return [max(<int32_t>place, -1) for place in self.places]

    @property
    def arrays(self):
        """Each key's bytes, as uint8[slot_bytes] on the device."""
        cdef int32_t place
        self.require_held()
        if self.views is None:
            self.views = [
                self.cached.array(place, self.tenure) if place >= 0
                else self.temporary.array(~place, self.tenure)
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
        stream, pool = self.tenure.stream, self.cached.pool
        stream._refuse_capture("the first use of a lease's addresses")
        staged.allocate_flat(pool, len(self.places), ADDRESS, PINNED)
        table.allocate_flat(pool, len(self.places), ADDRESS, DEVICE)
        for i, place in enumerate(self.places):
            storage = self.cached if place >= 0 else self.temporary
            (<char**>staged.data)[<Py_ssize_t>i] = storage.addresses[max(place, ~place)]
        if self.places and pool.timeline.backend.can_map:
            copy_strided(table, staged, stream)  # A kernel, since a copy would queue behind loads.
        else:
            copy(table, staged, stream)
        # The lease covers other libraries' use of the table, so its memory need not count as
        # exported, and can serve the next lease.
        self.tenure.operands.append(table.owner)
        handed = alias(table)
        handed.owner = table.owner, self.tenure
        return handed
