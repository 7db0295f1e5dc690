"""The lock that keeps an interrupted call from leaving a half-changed object in use.

A signal's handler may raise in any Python frame, but never in compiled code. A `with lock:` block
is a *section*: first checks, then `begin_change()`, then changes. An exception before that call has
changed nothing. One after it *breaks* the lock, whatever its type, and all later sections raise.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident


@cython.final
cdef class Lock:
    """`owner` names what it guards, for messages. A wait for it cannot be interrupted."""

    def __init__(self, str owner not None, *, bint reentrant=False):
        self.owner, self.reentrant = owner, reentrant

    def __enter__(self):
        self.enter()

    @property
    def __exit__(self):
        return LockExit.__new__(LockExit, self)

    @property
    def even_if_broken(self):
        """For `with`, in calls that only let go of things, such as `close`."""
        return EvenIfBroken.__new__(EvenIfBroken, self)

    def acquire(self, bint blocking=True):
        """Take it even if it is broken. Only compiled code can be sure to reach its `release`."""
        if blocking:
            self.enter(True)
        elif self.holder or not self.mutex.try_lock():
            return False
        else:
            self.holder, self.depth = PyThread_get_thread_ident(), 1
        return True

    def locked(self):
        return self.holder != 0

    def refuse_holder(self):
        """Raise if this thread holds it, before a wait for another thread that will need it."""
        if own_depth(self):
            raise RuntimeError(
                f"the {self.owner} was called from within one of its own calls, by a signal "
                "handler or a destructor"
            )

    cdef int enter(self, bint even_if_broken=False) except -1:
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.holder != thread:
            acquire(&self.mutex)
        elif not self.reentrant:
            self.refuse_holder()
        self.holder = thread
        self.depth += 1
        if self.broken is not None and not even_if_broken:
            self.release()
            self.check()
        return 0

    cpdef release(self):
        self.depth -= 1
        if not self.depth:
            self.holder = self.num_changes = 0
            self.mutex.unlock()

    cpdef check(self):
        """Raise if it is broken. This does not need the lock."""
        if self.broken is not None:
            raise RuntimeError(self.broken)

    cpdef begin_change(self):
        """Until the section ends, an exception leaves the owner half changed."""
        if self.holder != <unsigned long>PyThread_get_thread_ident():
            raise RuntimeError(f"the {self.owner} was changed without its lock: a bug in kvcuda")
        self.num_changes += 1

    cpdef end_change(self):
        """The last change that began is complete or undone, and more checks may follow."""
        self.num_changes -= 1


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class LockExit:
    """The `__exit__` of one `with` statement, which Python fetches before it enters.

    Python skips the call if an exception arrives just before it, but still drops this object.
    """

    cdef Lock lock  # None once the section has ended.
    cdef int outer_depth

    def __cinit__(self, Lock lock not None):
        self.lock, self.outer_depth = lock, own_depth(lock)

    def __call__(self, kind, _error, _traceback):
        self.end(None if kind is None else kind.__name__)

    def __dealloc__(self):
        if self.lock is not None and own_depth(self.lock) > self.outer_depth:
            self.end("an exception")

    cdef int end(self, str cause) except -1:
        lock, self.lock = self.lock, None
        if cause is not None and lock.num_changes and lock.broken is None:
            lock.broken = (
                f"the {lock.owner} is broken: a call was interrupted by {cause} half way through "
                "a change; close it, and make a new one"
            )
        lock.release()
        return 0


@cython.final
cdef class EvenIfBroken:
    cdef Lock lock

    def __cinit__(self, Lock lock not None):
        self.lock = lock

    def __enter__(self):
        self.lock.enter(True)

    @property
    def __exit__(self):
        return LockExit.__new__(LockExit, self.lock)


cdef inline int own_depth(Lock lock) noexcept:
    return lock.depth if lock.holder == <unsigned long>PyThread_get_thread_ident() else 0


def in_one_step(*calls):
    """Make these calls, which must all be compiled, so that no interrupt comes between them."""
    for call in calls:
        call()
