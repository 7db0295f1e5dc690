cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t, uintptr_t
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

from ..core._backend cimport Backend
from ..core._stream cimport Event


cdef struct RawAddress:
    int segment
    uint64_t ordinal
    uintptr_t address


# The functions of NIXL's C interface that run for each write. They return 0, or 1 for "not yet".
cdef struct Functions:
    int (*create_xfer_dlist)(int segment, void** ranges) noexcept nogil
    int (*xfer_dlist_add_desc)(void* ranges, uintptr_t, size_t, uint64_t ordinal) noexcept nogil
    int (*destroy_xfer_dlist)(void* ranges) noexcept nogil
    int (*create_xfer_req)(
        void* agent, int operation, void* ours, void* theirs, const char* peer, void** request,
        void* options,
    ) noexcept nogil
    int (*post_xfer_req)(void* agent, void* request, void* options) noexcept nogil
    int (*get_xfer_status)(void* agent, void* request) noexcept nogil
    int (*release_xfer_req)(void* agent, void* request) noexcept nogil
    int (*destroy_xfer_req)(void* request) noexcept nogil
    int (*create_notif_map)(void** notes) noexcept nogil
    int (*get_notifs)(void* agent, void* notes, void* options) noexcept nogil
    int (*destroy_notif_map)(void* notes) noexcept nogil


@cython.final
cdef class NixlWrite:
    cdef RawAddress source, target
    cdef size_t nbytes
    cdef readonly bytes peer
    cdef const char* peer_text
    cdef Event after
    cdef void* request  # NIXL's, once it has been posted.
    cdef atomic[int] outcome
    cdef atomic[bint] is_unwanted, is_cut_off


@cython.final
cdef class WriteQueue:
    cdef Functions nixl
    cdef void* agent
    cdef Backend backend
    cdef mutex lock  # For `added`.
    cdef vector[PyObject*] added, running  # Borrowed from `kept`.
    cdef readonly list kept

    cdef bint advance(self) noexcept nogil
    cdef int step(self, PyObject* write, size_t position) noexcept nogil
    cdef int post(self, PyObject* write) noexcept nogil
