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

from ._lock cimport Lock

# A signal that arrives just as a thread goes to sleep does not wake it, so each sleep is short.
cdef double MAX_SLEEP_SECONDS = 0.25
cdef set worker_states = set()  # Each WorkerState that has live threads.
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
        """Block until `condition()` holds, or for at most `seconds`. Returns whether it holds."""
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
                PyErr_CheckSignals()  # A signal that is already pending would not end the sleep.
                sleeper.acquire(True, min(left, MAX_SLEEP_SECONDS))
            finally:
                if sleeper in self.sleepers:
                    self.sleepers.remove(sleeper)


cdef class Promise:
    """A result or an error that another thread provides. Only the first to be set counts."""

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
        """Fail the task with CancelledError, unless it has started."""
        function, self.function = self.function, None
        if function is not None:
            self.settle(None, CancelledError())


@cython.final
cdef class ThreadStarter:
    """What the bare thread of `start_thread` runs. It releases `pending` when it is done."""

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
    """Start a `threading.Thread` in a way that an interrupt cannot leave half done.

    `Thread.start` is Python code, so it runs on a bare `_thread` thread, which gets no signals.
    """
    cdef ThreadStarter starter = ThreadStarter()
    start_new_thread(starter, (target, name, daemon))
    with nogil:
        PyThread_acquire_lock(starter.pending, WAIT_LOCK)
    if starter.error is not None:
        raise starter.error
    return starter.thread


@cython.final
cdef class WorkerState:
    """What the threads of a `Workers` share, kept apart so that the `Workers` can be dropped."""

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
        self.num_alive += 1  # Count it first, since other threads run while it starts.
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
    cdef Lock lock  # Keeps an `offer` from counting on a thread that may yet fail to start.
    cdef Py_ssize_t limit
    cdef str name

    def __init__(self, Py_ssize_t limit, str name not None):
        self.state, self.limit, self.name = WorkerState(), limit, name
        self.lock = Lock("Workers", reentrant=True)

    def __del__(self):
        if self.state is not None:
            self.state.close(False)

    @property
    def num_unfinished(self):
        return self.state.num_unfinished

    cpdef bint offer(self, Task task) except -1:
        """Queue a task. Returns False after `close`, at exit, or if no thread will start."""
        state = self.state
        with self.lock:
            if not (state.is_closed or is_exiting):
                if state.num_alive < min(state.num_unfinished + 1, self.limit):
                    try:
                        state.add_thread(self.name)
                    except RuntimeError:  # No more can start, so make do with the running threads.
                        pass
            if state.is_closed or is_exiting or not state.num_alive:
                return False
            state.num_unfinished += 1
            state.queue.put(task)
        return True

    cpdef Task start(self, Task task):
        """Queue a task, or if `offer` refuses it, run it now on the calling thread."""
        if not self.offer(task):
            task()
        return task

    def call(self, function, *args):
        """Wait for a call on one of the threads. If the wait is interrupted, the call goes on."""
        return self.start(Task(partial(function, *args))).result()

    def close(self, *, bint wait=True):
        """Take no more tasks. Queued tasks still run."""
        self.state.close(wait)


def run_whole(function, *args):
    """As `Workers.call`, on a thread of its own. For slow calls that must not stop half way."""
    # A worker gets no signals. And if `function` closes that worker's pool, another thread would
    # deadlock in joining it.
    if hasattr(this_thread, "is_worker"):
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
