"""The thread that polls what cannot be waited for: the device's events, and NIXL.

It does so without the GIL, and rings the engine's bell when something has ended. So parcels keep
moving while the engine waits for its turn beside the user's Python.
"""

import threading
from collections import deque
from concurrent.futures import Future

cimport cython
from libc.stdint cimport uintptr_t
from libcpp.atomic cimport atomic
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ..core._backend cimport Backend
from ..core._stream cimport Event
from ._doorbell cimport Doorbell
from ._writes cimport WriteQueue

# Between polls the thread naps for a share of the time since anything happened, so a long wait
# costs little CPU. While parcels are under way it spins first, since any nap outlasts a parcel.
cdef double SPIN_SECONDS = 0.001
cdef double MOVING_NAP_SHARE = 1 / 256.0, SHORTEST_MOVING_NAP = 20e-6, LONGEST_MOVING_NAP = 0.01
cdef double STREAM_NAP_SHARE = 1 / 8.0, SHORTEST_STREAM_NAP = 100e-6, LONGEST_STREAM_NAP = 0.002
cdef double IDLE_NAP = 0.5  # UCX answers its peers' keepalives only when it is driven.


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


@cython.final
cdef class Poller:
    """The thread starts at the first use. Only one thread at a time may call these methods."""

    cdef Backend backend
    cdef Doorbell engine_bell, own_bell
    cdef WriteQueue writes
    cdef object thread, calls
    cdef list events  # Keeps the handles in `watched` from being reused.
    cdef bint is_stopping
    cdef atomic[bint] has_calls
    cdef mutex lock  # Guards the next three.
    cdef vector[uintptr_t] watched
    cdef bint is_moving
    cdef double last_change

    def __cinit__(self, Backend backend not None, Doorbell bell not None):
        self.backend, self.engine_bell, self.own_bell = backend, bell, Doorbell()
        self.calls, self.events = deque(), []

    def watch(self, list events, bint is_moving):
        """Ring the engine's doorbell once any of `events` completes. They replace earlier ones.

        `is_moving` says that parcels are under way, to us or from us.
        """
        cdef Event event
        cdef dict oldest = {}  # A stream's later events complete after its oldest.
        for event in events:
            if event.serial <= (<Event>oldest.setdefault(event.stream, event)).serial:
                oldest[event.stream] = event
        if not (oldest or is_moving or self.events or self.is_moving):
            return
        self.events = list(oldest.values())
        self.lock.lock()
        self.watched.clear()
        for event in self.events:
            self.watched.push_back(event.handle)
        self.is_moving = is_moving
        self.lock.unlock()
        self.wake()

    def call(self, function):
        """Run `function` on the poller's thread, once the cancelled writes have ended."""
        future = Future()
        self.calls.append((function, future))
        self.has_calls.store(True)
        self.wake()
        return future

    def drive(self, WriteQueue writes):
        """Start to post and poll `writes`, or stop with None. Call it through `call`."""
        self.writes = writes

    cpdef wake(self):
        self.lock.lock()
        self.last_change = now()
        self.lock.unlock()
        self.own_bell.ring()
        if self.thread is None:
            self.thread = threading.Thread(target=self._run, name="kvcuda-poller", daemon=True)
            self.thread.start()

    def close(self):
        if self.thread is not None:
            self.call(self._stop)
            self.thread.join()
        self.events = []

    def _stop(self):
        self.is_stopping = True

    def _run(self):
        self.backend.adopt_thread()
        while not self.is_stopping:
            with nogil:
                self.poll_until_called()
            self.has_calls.store(False)
            while self.calls:
                function, future = self.calls.popleft()
                with nogil:
                    while self.advance_writes():
                        pass
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

    cdef bint advance_writes(self) noexcept nogil:
        if self.writes is None or not self.writes.advance():
            return False
        self.engine_bell.ring()
        return True

    cdef void poll_until_called(self) noexcept nogil:
        cdef vector[uintptr_t] watched
        cdef double still_for, last_ended = 0
        cdef bint is_moving
        while not self.has_calls.load():
            if self.advance_writes():
                last_ended = now()
                continue
            self.lock.lock()
            watched, is_moving = self.watched, self.is_moving
            still_for = now() - max(self.last_change, last_ended)
            self.lock.unlock()
            for handle in watched:
                if self.backend.poll(handle):
                    self.stop_watching()  # The engine's turn ends with a new list.
                    self.engine_bell.ring()
                    break
            if is_moving or self.writes is not None and not self.writes.running.empty():
                if still_for > SPIN_SECONDS:
                    self.nap(still_for * MOVING_NAP_SHARE, SHORTEST_MOVING_NAP, LONGEST_MOVING_NAP)
            elif not watched.empty():
                self.nap(still_for * STREAM_NAP_SHARE, SHORTEST_STREAM_NAP, LONGEST_STREAM_NAP)
            else:
                self.own_bell.sleep(IDLE_NAP)

    cdef void stop_watching(self) noexcept nogil:
        self.lock.lock()
        self.watched.clear()
        self.lock.unlock()

    cdef void nap(self, double seconds, double shortest, double longest) noexcept nogil:
        self.own_bell.sleep(min(max(seconds, shortest), longest))
