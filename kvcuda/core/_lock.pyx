"""The lock that keeps an interrupted call from leaving a half-changed object in use.

A signal's handler may raise in any Python frame, but never in compiled code. A `with lock:` block
is a *section*: first checks, then `begin_change()`, then changes. An exception before that call has
changed nothing. One after it *breaks* the lock, whatever its type, and all later sections raise.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident


@cython.final
cdef class Lock:
    """A mutex whose wait cannot be interrupted. `owner` names the guarded object in errors."""

    def __init__(self, str owner not None, *, bint reentrant=False):
        self.owner, self.reentrant = owner, reentrant

    def __enter__(self):
        self.enter()

    @property
    def __exit__(self):
        return LockExit.__new__(LockExit, self)

    @property
    def even_if_broken(self):
        """For `with`, in calls that only release resources, such as `close`."""
        return EvenIfBroken.__new__(EvenIfBroken, self)

    def acquire(self, bint blocking=True):
        """Take the lock even if it is broken.

        Call this from compiled code only: in Python, an interrupt could skip the `release`.
        """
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
        """Raise if this thread holds the lock. Use before a wait for a thread that needs it."""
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
        """Raise if the lock is broken. The caller need not hold it."""
        if self.broken is not None:
            raise RuntimeError(self.broken)

    cpdef begin_change(self):
        """From here to `end_change` or the end of the section, an exception breaks the lock."""
        if self.holder != <unsigned long>PyThread_get_thread_ident():
            raise RuntimeError(f"the {self.owner} was changed without its lock: a bug in kvcuda")
        self.num_changes += 1

    cpdef end_change(self):
        """Mark the latest change as complete or undone, so that later checks may raise safely."""
        self.num_changes -= 1


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class LockExit:
    """The `__exit__` of one `with` statement, which Python fetches before it enters.

    If an interrupt arrives just before `__exit__`, Python skips that call but still drops this
    object, so `__dealloc__` releases the lock.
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
    """The context manager of `Lock.even_if_broken`."""

    cdef Lock lock

    def __cinit__(self, Lock lock not None):
        self.lock = lock

    def __enter__(self):
        self.lock.enter(True)

    @property
    def __exit__(self):
        return LockExit.__new__(LockExit, self.lock)


cdef inline int own_depth(Lock lock) noexcept:
    """How many times the calling thread holds the lock."""
    return lock.depth if lock.holder == <unsigned long>PyThread_get_thread_ident() else 0


def in_one_step(*calls):
    """Make these calls with no interrupt between them. Each must be of compiled code."""
    for call in calls:
        call()
