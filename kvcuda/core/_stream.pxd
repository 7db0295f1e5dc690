cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from ._backend cimport Backend, Command


cdef class Event
cdef class Stream
cdef class Timeline


@cython.no_gc
cdef class Region:
    cdef uintptr_t low, high  # It lies within [low, high).
    cdef Event ready  # Until this completes, another library may still be writing to it.
    cdef Stream producer  # Another library's stream, which must wait for our work on it.


@cython.final
@cython.no_gc
cdef class Event:
    cdef Stream stream
    cdef uintptr_t handle
    cdef int64_t serial
    cdef bint timing, retired, captured, is_import
    cdef list capture  # The `capture` of its stream, if it was recorded into our own graph.
    cdef tuple written, read

    cdef int join(self) except -1


@cython.final
@cython.no_gc_clear
cdef class Stream:
    cdef Timeline timeline
    cdef readonly uintptr_t handle
    cdef readonly int priority
    cdef bint owned
    cdef object lender
    cdef list pending  # Events of unfinished work, oldest first.
    cdef int64_t last_serial
    cdef mutex lock
    cdef object __weakref__

    cdef bint is_capturing(self) except -1
    cdef list capture(self)
    cdef int refuse_capture(self, str what) except -1
    cdef Event submit(self, const Command* command, tuple written, tuple read, bint timing=*)
    cdef Event mark(self, tuple written, tuple read)
    cdef int mark_import(self, Region region, Region memory) except -1
    cdef int follow(self, Event event) except -1
    cdef int follow_imports(self, tuple operands) except -1
    cdef int hold_producers(self, tuple operands, Event event) except -1
    cdef int sweep(self) except -1
    cdef int retire(self, int64_t serial) except -1


@cython.final
cdef class Timeline:
    cdef readonly Backend backend
    cdef readonly object device
    cdef readonly Stream default
    cdef Stream copier  # For copies that have finished when their call returns.
    cdef Stream exporter  # Named by CUDA Array Interface exports that have work pending.
    cdef set busy
    cdef dict borrowed
    cdef vector[uintptr_t] spare_events[2]  # Without and with timing.
    cdef readonly dict captures  # By handle, since several Streams may stand for one stream.
    cdef int64_t credit  # Calls until the next sweep.
    cdef int64_t num_imports  # Pending events that are some Region's `ready`.
    cdef bint has_producers  # Some Region has had a `producer`.

    cpdef Stream create(self, int priority)
    cpdef Stream borrow(self, theirs)
    cdef Stream lend(self, uintptr_t handle, lender)
    cpdef Stream resolve(self, stream)
    cpdef int sweep(self) except -1
    cdef list pending_on(self, Region region, bint reads)
