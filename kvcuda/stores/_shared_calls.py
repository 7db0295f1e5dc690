"""Calling a shared store, which may raise or never return, without waiting long for it.

Every call runs on a daemon thread, so its caller can give up and the process can exit. If no
thread can be had, the call fails: on the caller's own thread it would have no timeout.

A failure that took long marks the store as *down*. Calls are then refused at once, so that not
every request waits as long, until a probe in the background succeeds. A quick failure delays
nobody, so the next call simply tries again.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from ..core._threads import start_thread
from ..core._warn import WarnOnce
from ._store import StoreDown

SLOW_FAILURE_SECONDS = 0.5
PROBE_SECONDS = 0.25  # The pause before each probe.
LOST_SECONDS = 30.0  # A call may never return, so after this long a new probe is made beside it.
MAX_OVERDUE = 64  # Calls that timed out and still run. At this limit, probes wait for one to end.

T = TypeVar("T")
log = logging.getLogger("kvcuda.prefix")


class StoreCall(Generic[T]):
    """One call of the store. `future` ends only when the call has, and its buffers are free."""

    def __init__(self) -> None:
        self.future: Future[T] = Future()
        self.began = time.monotonic()
        self.seconds_to_fail = 0.0
        self.is_reported = False  # Several threads may wait for a call, but its error counts once.


# Each item is a call and the function that makes it. None tells the threads to end.
CallQueue = SimpleQueue[tuple[StoreCall[Any], Callable[[], object]] | None]


class CallThreads:
    """Daemon threads that run one call each at a time, and stay for the next until `close`.

    The first starts at once, because the last writes come during exit, when Python 3.12.0 to 3.12.2
    start no thread. `Workers` would not do: exit waits for its tasks, and a task may queue behind
    one that hangs.
    """

    def __init__(self) -> None:
        self._queue: CallQueue = SimpleQueue()
        self._idle = threading.Semaphore(0)  # Counts the threads that have no call.
        self._lock, self._is_closed = threading.Lock(), False
        if self._add_thread():
            self._idle.release()

    def __del__(self) -> None:
        if hasattr(self, "_queue"):  # An interrupt may have cut `__init__` short.
            self._queue.put(None)

    def start(self, function: Callable[[], T]) -> StoreCall[T] | None:
        """Run `function` now. None if this is closed, or no thread is idle and none will start."""
        with self._lock:
            if self._is_closed or not (self._idle.acquire(blocking=False) or self._add_thread()):
                return None
            call: StoreCall[T] = StoreCall()
            self._queue.put((call, function))
            return call

    def close(self) -> None:
        """End each thread once its call has returned, without waiting for that."""
        with self._lock:
            self._is_closed = True
            self._queue.put(None)

    def _add_thread(self) -> bool:
        # The thread gets no reference to `self`, so that `__del__` can end it.
        return _start_daemon(partial(_serve, self._queue, self._idle))


class StoreCaller:
    """Makes the calls of one store, and counts its errors. Any thread may use it."""

    def __init__(self, name: str, probe: Callable[[], object]) -> None:
        self._name, self._probe = name, probe
        self.num_errors, self.is_down = 0, False
        self._overdue: set[Future[Any]] = set()
        self._lock, self._closed, self._warn_once = threading.Lock(), threading.Event(), WarnOnce()
        self._threads = CallThreads()

    @property
    def has_overdue(self) -> bool:
        """Whether a call that timed out is still running."""
        return bool(self._overdue)

    def start(self, function: Callable[[], T]) -> StoreCall[T]:
        """Start `function` on another thread, or raise StoreDown and never call it."""
        if self.is_down:
            raise StoreDown
        if call := self._threads.start(function):
            return call
        if not self._closed.is_set():
            self.report("no thread can be started to call it")
        raise StoreDown

    def finish(self, call: StoreCall[T], timeout: float) -> T:
        """The call's result. StoreDown if it fails, or lasts `timeout` seconds from its start."""
        left = min(call.began + timeout - time.monotonic(), threading.TIMEOUT_MAX)
        try:
            error = call.future.exception(left)
        except TimeoutError:
            self._fail(call, f"it did not answer in {timeout:g} s", is_slow=True)
            raise StoreDown from None
        if error is None:
            return call.future.result()
        self._fail(call, repr(error), is_slow=call.seconds_to_fail >= SLOW_FAILURE_SECONDS)
        raise StoreDown

    def report(self, cause: str) -> None:
        """Count an error, and warn if it is the first."""
        with self._lock:
            self.num_errors += 1
        self._warn_once(f"kvcuda is missing blocks of the shared store {self._name}: {cause}")

    def close(self) -> None:
        self._closed.set()
        self._threads.close()

    def _fail(self, call: StoreCall[T], cause: str, is_slow: bool) -> None:
        with self._lock:
            if call.is_reported:
                return
            call.is_reported, goes_down = True, is_slow and not self.is_down
            self.is_down |= is_slow
        self._note_overdue(call.future)
        if goes_down and not _start_daemon(partial(self._probe_until_up, call)):
            self.is_down = False  # No probe would find that the store is back, so keep trying it.
        self.report(cause)

    def _note_overdue(self, future: Future[T]) -> None:
        if not future.done():
            self._overdue.add(future)
            future.add_done_callback(self._overdue.discard)

    def _probe_until_up(self, call: StoreCall[Any] | None) -> None:
        """The call that failed counts as the first probe, since it may just have been late."""
        while not (call and self._succeeds(call)):
            while len(self._overdue) >= MAX_OVERDUE and not self._closed.is_set():
                wait(list(self._overdue), LOST_SECONDS, "FIRST_COMPLETED")
            if self._closed.wait(PROBE_SECONDS):
                return
            call = self._threads.start(self._probe)
        self.is_down = False
        log.info("the shared store %s answers again", self._name)

    def _succeeds(self, probe: StoreCall[Any]) -> bool:
        with suppress(TimeoutError):
            return probe.future.exception(LOST_SECONDS) is None
        self._note_overdue(probe.future)
        return False


def _serve(queue: CallQueue, idle: threading.Semaphore) -> None:
    while item := queue.get():
        _run(*item, idle)
        del item  # An idle thread must keep neither the store nor the call's buffers alive.
    queue.put(None)  # For the next thread.


def _run(call: StoreCall[T], function: Callable[[], T], idle: threading.Semaphore) -> None:
    try:
        try:
            result = function()
        finally:
            idle.release()  # Before the caller wakes, so that its next call finds this thread idle.
    except BaseException as error:
        call.seconds_to_fail = time.monotonic() - call.began
        call.future.set_exception(error)
    else:
        call.future.set_result(result)


def _start_daemon(target: Callable[[], None]) -> bool:
    try:
        start_thread(target, "kvcuda-shared", daemon=True)
    except RuntimeError:  # The process is exiting, or has too many threads.
        return False
    return True
