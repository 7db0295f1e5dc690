"""References to blocks that last until the user's stream has finished the work that uses them."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from ..core._backend cimport PER_THREAD_STREAM
from ..core._stream cimport Event, Timeline
from ._manager cimport BlockRefs

cdef list postponed = []  # Scopes that ended when their stream could not record an event.


@cython.final
cdef class RefScope:
    """The references of a lease or a sequence. An abandoned scope ends when it is collected.

    `operands` are kept alive for as long as the references are held.
    """

    def __cinit__(self, Timeline timeline not None, stream, str what):
        self.ended = True
        self.stream, self.stream_owner = timeline.resolve(stream), stream
        self.stream.refuse_capture(what)
        self.thread, self.ref_lists, self.operands = PyThread_get_thread_ident(), [], []
        self.ended = False

    def __del__(self):
        if self.ended:
            return
        # The garbage collector may run inside the lock's holder, so waiting could deadlock.
        if self.stream.lock.try_lock():
            self.stream.lock.unlock()
            self.end()
        else:
            self.ended = True
            postponed.append(self)

    def another(self, str what):
        """A new scope on the same stream."""
        return RefScope(self.stream.timeline, self.stream_owner, what)

    cpdef end(self):
        """Release the references after what the stream has queued. Only the first call counts."""
        if not self.ended:
            self.ended = True
            if self.ref_lists and not self.release():
                postponed.append(self)

    cpdef Event record(self):
        """An event after the work that the scope's thread has queued, whichever thread asks."""
        stream = self.stream
        if stream.handle == PER_THREAD_STREAM and self.thread != PyThread_get_thread_ident():
            # The legacy default stream waits for every thread's stream.
            stream.follow(stream.timeline.default.mark((), ()))
        return stream.mark((), tuple(self.operands))

    cdef bint release(self) except -1:
        """False, with nothing released, if the stream cannot record an event now."""
        try:
            if self.stream.is_capturing():
                return False
            event = self.record()
        except RuntimeError:  # Another stream's capture is in the way, or the device has failed.
            return False
        for refs in self.ref_lists:
            (<BlockRefs>refs).release(event)
        del self.ref_lists[:], self.operands[:]
        return True


def end_postponed():
    """Release the postponed scopes that can be. Call this before looking for idle blocks."""
    global postponed
    if postponed:
        scopes, postponed = postponed, []
        for scope in scopes:
            if not (<RefScope>scope).release():
                postponed.append(scope)
