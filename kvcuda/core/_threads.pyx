"""Handing work to other threads and waiting for it, in ways that an interrupt cannot damage.

Python's own Condition, Event, Future and thread pool are written in Python, so Ctrl-C can leave
their locks held for good. These are compiled, and the GIL is their only lock. Their waits may be
interrupted, which changes nothing.
"""

import threading
from _thread import allocate_lock, start_new_thread
from concurrent.futures import CancelledError
from functools import partial
from queue import SimpleQueue
from time import monotonic
from types import GenericAlias

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.math cimport INFINITY

# A signal that arrives just as a thread goes to sleep does not wake it, so it sleeps in spells.
cdef double SPELL_SECONDS = 0.25
cdef set worker_states = set()  # Those that have threads.
cdef object this_thread = threading.local()  # `is_worker` is set on the threads of `Workers`.
cdef bint is_exiting = False


@cython.final
cdef class Waiters:
    """The threads that wait for something to change."""

    cdef list sleepers  # A held lock for each.

    def __cinit__(self):
        self.sleepers = []

    cpdef notify_all(self):
        while self.sleepers:
            self.sleepers.pop().release()

    cpdef bint wait_for(self, condition, double seconds=INFINITY) except -1:
        """Block until `condition()` holds, or for at most so long. Returns whether it does."""
        cdef double left, deadline = monotonic() + seconds
        while True:
            sleeper = allocate_lock()
            sleeper.acquire()
            self.sleepers.append(sleeper)  # Before the test, so that no change is missed.
            try:
                if condition():
                    return True
                if (left := deadline - monotonic()) <= 0:
                    return False
                PyErr_CheckSignals()  # One that came before the wait would not end it.
                sleeper.acquire(True, min(left, SPELL_SECONDS))
            finally:
                if sleeper in self.sleepers:
                    self.sleepers.remove(sleeper)


cdef class Promise:
    """A result or an error that another thread provides. Only the first one counts."""

    cdef Waiters waiters
    cdef bint is_done
    cdef object value, error

    def __cinit__(self):
        self.waiters = Waiters()

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def set_result(self, value):
        self.settle(value, None)

    def set_exception(self, error):
        self.settle(None, error)

    def done(self):
        return self.is_done

    cpdef bint wait(self, double seconds=INFINITY) except -1:
        return self.is_done or self.waiters.wait_for(self.done, seconds)

    def exception(self):
        self.wait()
        return self.error

    def result(self):
        self.wait()
        if self.error is not None:
            raise self.error
        return self.value

    cdef int settle(self, value, error) except -1:
        if not self.is_done:
            self.value, self.error, self.is_done = value, error, True
            self.waiters.notify_all()
        return 0


@cython.final
cdef class Task(Promise):
    """The promise of a function's outcome. The first thread that calls the task runs it."""

    cdef object function

    def __init__(self, function):
        self.function = function

    def __call__(self):
        function, self.function = self.function, None
        if function is not None:
            try:
                self.settle(function(), None)
            except BaseException as error:
                self.settle(None, error)

    def cancel(self):
        """It does nothing to a task that has started."""
        function, self.function = self.function, None
        if function is not None:
            self.settle(None, CancelledError())


@cython.final
cdef class ThreadStarter:
    cdef PyThread_type_lock pending
    cdef object thread, error

    def __cinit__(self):
        self.pending = PyThread_allocate_lock()
        if self.pending == NULL:
            raise MemoryError
        PyThread_acquire_lock(self.pending, WAIT_LOCK)

    def __dealloc__(self):
        if self.pending != NULL:
            PyThread_free_lock(self.pending)

    def __call__(self, target, name, daemon):
        try:
            self.thread = threading.Thread(target=target, name=name, daemon=daemon)
            self.thread.start()
        except BaseException as error:
            self.error = error
        PyThread_release_lock(self.pending)


def start_thread(target, str name, bint daemon):
    """Starting a Thread takes Python code, so a bare thread, which gets no signals, does it."""
    cdef ThreadStarter starter = ThreadStarter()
    start_new_thread(starter, (target, name, daemon))
    with nogil:
        PyThread_acquire_lock(starter.pending, WAIT_LOCK)
    if starter.error is not None:
        raise starter.error
    return starter.thread


@cython.final
cdef class WorkerState:
    """What the threads of `Workers` share. They must not keep the `Workers` themselves alive."""

    cdef object queue  # Tasks, and at the end None.
    cdef list threads
    cdef Py_ssize_t num_unfinished, num_alive
    cdef bint is_closed

    def __cinit__(self):
        self.queue, self.threads = SimpleQueue(), []

    def work(self):
        this_thread.is_worker = True
        while (task := self.queue.get()) is not None:
            task()
            task = None
            self.num_unfinished -= 1
        self.queue.put(None)  # For the next thread.
        self.leave()

    cdef int add_thread(self, str name) except -1:
        name = f"{name}_{self.num_alive}"
        self.num_alive += 1  # First, since other threads run while this one starts.
        worker_states.add(self)
        try:
            self.threads.append(start_thread(self.work, name, True))
        except BaseException:
            self.leave()
            raise
        return 0

    cdef int leave(self) except -1:
        self.num_alive -= 1
        if not self.num_alive:
            worker_states.discard(self)
        return 0

    cdef int close(self, bint wait) except -1:
        if not self.is_closed:
            self.is_closed = True
            self.queue.put(None)
        for thread in self.threads if wait else ():
            if thread is not threading.current_thread():
                thread.join()
        return 0


cdef class Workers:
    """Up to `limit` threads, started as they are needed. Exit waits for their tasks.

    Python handles signals on the main thread alone, so nothing interrupts a task.
    """

    cdef WorkerState state
    cdef Py_ssize_t limit
    cdef str name

    def __init__(self, Py_ssize_t limit, str name not None):
        self.state, self.limit, self.name = WorkerState(), limit, name

    def __del__(self):
        if self.state is not None:
            self.state.close(False)

    @property
    def num_unfinished(self):
        return self.state.num_unfinished

    cpdef bint offer(self, Task task) except -1:
        """Queue a task, unless it is closed, the process is exiting, or no thread will start."""
        state = self.state
        if not (state.is_closed or is_exiting):
            if state.num_alive < min(state.num_unfinished + 1, self.limit):
                try:
                    state.add_thread(self.name)
                except RuntimeError:  # The process has too many. Those that there are must do.
                    pass
        if state.is_closed or is_exiting or not state.num_alive:
            return False
        state.num_unfinished += 1
        state.queue.put(task)
        return True

    cpdef Task start(self, Task task):
        """Queue a task, or if that is refused run it now."""
        if not self.offer(task):
            task()
        return task

    def call(self, function, *args):
        """Wait for a call on one of the threads. If the wait is interrupted, the call goes on."""
        return self.start(Task(partial(function, *args))).result()

    def close(self, *, bint wait=True):
        """Take no more tasks. Those that it has still run."""
        self.state.close(wait)


def run_whole(function, *args):
    """As `Workers.call`, on a thread of its own. For slow calls that must not stop half way."""
    if hasattr(this_thread, "is_worker"):  # It needs no help, and `close` could not join it.
        return function(*args)
    cdef Workers workers = Workers(1, "kvcuda-call")
    cdef Task task = Task(partial(function, *args))
    try:
        return workers.start(task).result()
    finally:
        workers.state.close(task.is_done)


def _finish_all():
    global is_exiting
    is_exiting = True
    for state in list(worker_states):
        (<WorkerState>state).close(True)


# As concurrent.futures does: multiprocessing's children run these hooks, and not those of atexit.
threading._register_atexit(_finish_all)
