"""Calling a shared store, which may raise or never return, without waiting long for it.

Each call runs on a daemon thread of its own, so its caller can give up and the process can exit.
A failure that took long makes the store *down*: calls are then refused at once, or every request
would wait as long, until a probe in the background succeeds. A quick failure needs no such care.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

from ..core._warn import WarnOnce
from ._store import StoreDown

SLOW_FAILURE_SECONDS = 0.5
PROBE_SECONDS = 0.25  # Between probes that fail.
LOST_SECONDS = 30.0  # A call may never return, so after this long a new probe is made beside it.
MAX_OVERDUE = 64  # Calls that were given up and still run. With that many, probes wait for one.

T = TypeVar("T")
log = logging.getLogger("kvcuda.prefix")


class StoreCall(Generic[T]):
    """Runs `function` at once. `future` ends only when that has, and its buffers are free."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.future: Future[T] = Future()
        self.began = time.monotonic()
        self.seconds = 0.0  # How long it ran.
        self.is_reported = False
        if not _start_daemon(partial(self._run, function)):
            self._run(function)

    def _run(self, function: Callable[[], T]) -> None:
        try:
            result = function()
        except BaseException as error:
            self.seconds = time.monotonic() - self.began
            self.future.set_exception(error)
        else:
            self.future.set_result(result)


class StoreCaller:
    """Makes the calls of one store, and counts its errors. Any thread may use it."""

    def __init__(self, name: str, probe: Callable[[], object]) -> None:
        self._name, self._probe = name, probe
        self.num_errors, self.is_down = 0, False
        self._overdue: set[Future[Any]] = set()
        self._lock, self._closed, self._warn_once = threading.Lock(), threading.Event(), WarnOnce()

    @property
    def has_overdue(self) -> bool:
        return bool(self._overdue)

    def start(self, function: Callable[[], T]) -> StoreCall[T]:
        if self.is_down:
            raise StoreDown
        return StoreCall(function)

    def finish(self, call: StoreCall[T], timeout: float) -> T:
        """Its result, or StoreDown by `timeout` seconds after its start. Several may wait."""
        left = min(call.began + timeout - time.monotonic(), threading.TIMEOUT_MAX)
        try:
            error = call.future.exception(left)
        except TimeoutError:
            self._fail(call, f"it did not answer in {timeout:g} s", is_slow=True)
            raise StoreDown from None
        if error is None:
            return call.future.result()
        self._fail(call, repr(error), is_slow=call.seconds >= SLOW_FAILURE_SECONDS)
        raise StoreDown

    def report(self, cause: str) -> None:
        with self._lock:
            self.num_errors += 1
        self._warn_once(f"kvcuda is missing blocks of the shared store {self._name}: {cause}")

    def close(self) -> None:
        self._closed.set()

    def _fail(self, call: StoreCall[T], cause: str, is_slow: bool) -> None:
        with self._lock:
            if call.is_reported:
                return
            call.is_reported, goes_down = True, is_slow and not self.is_down
            self.is_down |= is_slow
        self._note_overdue(call.future)
        if goes_down and not _start_daemon(partial(self._await_return, call)):
            self.is_down = False  # Nothing would find that it is back, so go on trying it.
        self.report(cause)

    def _note_overdue(self, future: Future[T]) -> None:
        if not future.done():
            self._overdue.add(future)
            future.add_done_callback(self._overdue.discard)

    def _await_return(self, call: StoreCall[Any]) -> None:
        """The call that failed counts as the first probe, since it may just have been late."""
        while True:
            with suppress(TimeoutError):
                if call.future.exception(LOST_SECONDS) is None:
                    break
            self._note_overdue(call.future)
            while len(self._overdue) >= MAX_OVERDUE and not self._closed.is_set():
                wait(list(self._overdue), LOST_SECONDS, "FIRST_COMPLETED")
            if self._closed.wait(PROBE_SECONDS):
                return
            call = StoreCall(self._probe)
        self.is_down = False
        log.info("the shared store %s answers again", self._name)


def _start_daemon(target: Callable[[], None]) -> bool:
    try:
        threading.Thread(target=target, name="kvcuda-shared", daemon=True).start()
    except RuntimeError:  # The main thread has returned, or the process has too many threads.
        return False
    return True
