"""NIXL's writes, which the poller's thread posts and polls without the GIL."""

cimport cython

cdef enum:
    PENDING
    ENDED  # The write has landed, or was cancelled before it started.
    LOST  # The write has failed, and some of its bytes may land at any time.

cdef enum:
    NIXL_WRITE = 1
    NIXL_IN_PROGRESS = 1
    MAX_POSTED = 2  # To one peer. With more, TCP finishes them together, and both ends wait.


@cython.final
cdef class NixlWrite:
    """One parcel's write, which is posted once the event `after` has completed."""

    def __cinit__(self, source, target, size_t nbytes, bytes peer not None, Event after not None):
        self.source.segment, self.source.ordinal, self.source.address = source
        self.target.segment, self.target.ordinal, self.target.address = target
        self.nbytes, self.peer, self.peer_text, self.after = nbytes, peer, peer, after

    @property
    def event(self):
        """None, since the poller rings by itself when a write ends."""
        return None

    @property
    def is_lost(self):
        return self.outcome.load() == LOST

    def done(self):
        return self.outcome.load() != PENDING

    def cancel(self, bint even_if_started):
        self.is_unwanted.store(True)
        if even_if_started:
            self.is_cut_off.store(True)


@cython.final
cdef class WriteQueue:
    """The writes of one agent. Those to one peer start in the order they were added."""

    def __cinit__(self, agent, Backend backend not None):
        cdef uintptr_t address
        names = (  # As in `Functions`.
            "create_xfer_dlist xfer_dlist_add_desc destroy_xfer_dlist create_xfer_req "
            "post_xfer_req get_xfer_status release_xfer_req destroy_xfer_req create_notif_map "
            "get_notifs destroy_notif_map"
        )
        for i, name in enumerate(names.split()):
            (<uintptr_t*>&self.nixl)[i] = agent.address_of(name)
        address = agent.handle.value
        self.agent, self.backend, self.kept = <void*>address, backend, []

    def add(self, NixlWrite write not None):
        self.kept = [each for each in self.kept if (<NixlWrite>each).outcome.load() == PENDING]
        self.kept.append(write)
        self.lock.lock()
        self.added.push_back(<PyObject*>write)
        self.lock.unlock()

    cdef bint advance(self) noexcept nogil:
        """Let peers' writes land, and move ours along until one ends. Returns whether one did."""
        cdef void* notes = NULL
        cdef size_t i = 0
        cdef int outcome
        if not self.nixl.create_notif_map(&notes):  # Asking for notifications drives UCX.
            self.nixl.get_notifs(self.agent, notes, NULL)
            self.nixl.destroy_notif_map(notes)
        self.lock.lock()
        self.running.insert(self.running.end(), self.added.begin(), self.added.end())
        self.added.clear()
        self.lock.unlock()
        while i < self.running.size():
            write = self.running[i]
            outcome = self.step(write, i)
            if outcome == PENDING:
                i += 1
                continue
            if (<NixlWrite>write).request:
                self.nixl.release_xfer_req(self.agent, (<NixlWrite>write).request)
                self.nixl.destroy_xfer_req((<NixlWrite>write).request)
            self.running.erase(self.running.begin() + i)
            (<NixlWrite>write).outcome.store(outcome)  # After this, `add` may free the write.
            return True  # At once, so that a slow post cannot delay waking the engine.
        return False

    cdef int step(self, PyObject* write, size_t position) noexcept nogil:
        cdef int status, num_posted = 0
        cdef size_t i
        if (<NixlWrite>write).request:
            status = self.nixl.get_xfer_status(self.agent, (<NixlWrite>write).request)
        elif (<NixlWrite>write).is_unwanted.load():
            return ENDED
        else:
            for i in range(position):
                if (<NixlWrite>self.running[i]).peer_text == (<NixlWrite>write).peer_text:
                    num_posted += 1
                    if num_posted == MAX_POSTED or not (<NixlWrite>self.running[i]).request:
                        return PENDING
            if not self.backend.poll((<NixlWrite>write).after.handle):
                return PENDING
            status = self.post(write)
        if status == NIXL_IN_PROGRESS and not (<NixlWrite>write).is_cut_off.load():
            return PENDING
        return LOST if status else ENDED

    cdef int post(self, PyObject* write) noexcept nogil:
        """Start the write. NIXL itself refuses a range that the peer has not registered."""
        cdef void* ours = NULL
        cdef void* theirs = NULL
        cdef RawAddress source = (<NixlWrite>write).source, target = (<NixlWrite>write).target
        cdef size_t nbytes = (<NixlWrite>write).nbytes
        cdef void** request = &(<NixlWrite>write).request
        cdef const char* peer = (<NixlWrite>write).peer_text
        cdef int status = (
            self.nixl.create_xfer_dlist(source.segment, &ours)
            or self.nixl.create_xfer_dlist(target.segment, &theirs)
            or self.nixl.xfer_dlist_add_desc(ours, source.address, nbytes, source.ordinal)
            or self.nixl.xfer_dlist_add_desc(theirs, target.address, nbytes, target.ordinal)
            or self.nixl.create_xfer_req(self.agent, NIXL_WRITE, ours, theirs, peer, request, NULL)
            or self.nixl.post_xfer_req(self.agent, request[0], NULL)
        )
        self.nixl.destroy_xfer_dlist(ours)
        self.nixl.destroy_xfer_dlist(theirs)
        return status
