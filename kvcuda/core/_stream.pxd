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
    cdef uintptr_t low, high  # All its bytes are at addresses in [low, high).
    cdef Event ready  # Until this completes, another library may still be writing to it.
    cdef Stream producer  # Another library's stream, which must wait for our work on it.


@cython.final
@cython.no_gc
cdef class Event:
    cdef Stream stream
    cdef uintptr_t handle
    cdef int64_t serial  # Its place in the stream's order.
    cdef bint timing
    cdef bint retired  # It is known to be complete, and has left `Stream.pending`.
    cdef bint captured  # It was recorded into a graph, whether ours or another library's.
    cdef bint is_import  # It counts in `Timeline.num_imports`.
    cdef list capture  # The `capture` of its stream, if it was recorded into our own graph.
    cdef tuple written, read  # The operands that it keeps alive.

    cdef int join(self) except -1


@cython.final
@cython.no_gc_clear
cdef class Stream:
    cdef Timeline timeline
    cdef readonly uintptr_t handle
    cdef readonly int priority
    cdef bint owned  # kvcuda created the handle, and destroys it.
    cdef object foreign_owner  # Keeps a borrowed stream alive.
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
    cdef int make_producers_wait(self, tuple operands, Event event) except -1
    cdef int sweep(self) except -1
    cdef int retire(self, int64_t serial) except -1


@cython.final
cdef class Timeline:
    cdef readonly Backend backend
    cdef readonly object device
    cdef readonly Stream default
    cdef Stream copier  # For copies that have finished when their call returns.
    cdef Stream exporter  # Named by CUDA Array Interface exports that have work pending.
    cdef set busy  # The Streams that have pending events.
    cdef dict borrowed  # A cache for `resolve`: other libraries' streams, by handle.
    cdef vector[uintptr_t] spare_events[2]  # Without and with timing.
    # For each stream that our own graphs are capturing, the list of (written, read) so far. The key
    # is the handle, since several Streams may stand for one stream.
    cdef readonly dict captures
    cdef int64_t credit  # Calls until the next sweep.
    cdef int64_t num_imports  # Pending events that are some Region's `ready`.
    cdef bint has_producers  # Some Region has had a `producer`.

    cpdef Stream create(self, int priority)
    cpdef Stream borrow(self, theirs)
    cdef Stream wrap_handle(self, uintptr_t handle, foreign_owner)
    cpdef Stream resolve(self, stream)
    cpdef int sweep(self) except -1
    cdef list pending_on(self, Region region, bint reads)
