"""An endpoint's progress thread, which owns all of its state. Other threads leave it commands."""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from ..metrics._recorder import Recorder
from ._connections import Connections
from ._home import Home
from ._job import Job, Request
from ._protocol import MAX_SESSIONS, as_reason

# Events and writes must be polled. A nap is a share of the time since anything happened: a small
# one while parcels are under way, and none at first, since the shortest outlasts a parcel.
NAP_SHARE, MOVING_NAP_SHARE = 1 / 32, 1 / 256
SPIN_SECONDS = 0.001
SHORTEST_NAP, LONGEST_NAP = 20e-6, 0.01
IDLE_SECONDS = 60.0
CLOSE_SECONDS = 1.0  # How long closing waits for writes in flight.

log = logging.getLogger("kvcuda.transfer")

_open: set[Engine] = set()
_unsafe_to_free: list[object] = []  # Staging of closed endpoints that a frozen peer may write to.


class Engine:
    def __init__(self, make_home: Callable[[], Home], recorder: Recorder | None) -> None:
        self._recorder, self._process = recorder, os.getpid()
        self._lock = threading.RLock()  # For the next four. A finalizer may take it at any time.
        self._commands: deque[Callable[[], object]] = deque()
        self._jobs: dict[Job, None] = {}
        self._claims: set[tuple[str, str, str]] = set()
        self._closed = ""  # Why.
        self._active: dict[Job, None] = {}
        self._next_deadline = self._leave_by = math.inf
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(make_home, started), name="kvcuda-transfer", daemon=True
        )
        self._thread.start()
        started.result()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("an Endpoint cannot be used after a fork; make one in the child")

    def tell(self, command: Callable[[], object]) -> bool:
        """Have the thread run a command, unless it is closed."""
        self.check_process()
        with self._lock:
            if not self._closed:
                self._commands.append(command)
                self.home.channel.wake()
            return not self._closed

    def require(self, command: Callable[[], object]) -> None:
        if not self.tell(command):
            raise ValueError(self._closed)

    def new_job(self, request: Request) -> Job:
        return Job(request, self.home, self.connections.peers, self._wake)

    def start(self, job: Job) -> None:
        request, claims = job.request, _claims_of(job.request)
        self.check_process()
        with self._lock:
            for _, _, name in claims & self._claims:
                raise ValueError(
                    f"request {request.request_id!r} has a {request.direction} open with {name!r}"
                )
            if len(self._jobs) >= MAX_SESSIONS:
                raise RuntimeError(f"the endpoint has {MAX_SESSIONS:,} sessions open, the limit")
            self.require(partial(self._admit, job))
            self._jobs[job] = None
            self._claims |= claims

    def close(self, wait: bool = True) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self.tell(self._begin_closing)
            self._closed = self._closed or "the endpoint is closed"
        if wait:
            self._thread.join()

    def _open_jobs(self) -> list[Job]:
        with self._lock:
            return list(self._jobs)

    def _wake(self, job: Job) -> None:
        self._active[job] = None

    def _admit(self, job: Job) -> None:
        self._next_deadline = min(self._next_deadline, job.request.deadline)
        job.admitted = True
        self._review(job)

    def _review(self, job: Job) -> None:
        """Bring a job up to date with who is connected."""
        for leg in job.legs:
            if not leg.is_certain and (cause := self.connections.lost.get(leg.name)):
                job.fail(cause)
        if job.status == "pending" and not all(leg.attached for leg in job.legs):
            job.attach()

    def _review_all(self) -> None:
        for job in self._open_jobs():
            if job.admitted:
                self._review(job)

    def _begin_closing(self) -> None:
        self._leave_by = time.monotonic() + CLOSE_SECONDS
        for job in self._open_jobs():
            job.fail("the endpoint was closed", "cancelled")

    def _run(self, make_home: Callable[[], Home], started: Future[None]) -> None:
        try:
            self.home = make_home()
        except BaseException as error:
            started.set_exception(error)
            return
        self.connections = Connections(self.home, self._review_all)
        _open.add(self)
        started.set_result(None)
        try:
            self._serve()
        except Exception as error:  # The device has failed, most likely.
            log.exception("%r has failed", self.home.hello.name)
            with self._lock:
                self._closed = f"the endpoint has failed: {as_reason(error)}"
            for command in self._commands:  # So that nobody waits for an answer.
                with contextlib.suppress(Exception):
                    command()
            for job in self._open_jobs():
                job.abandon(self._closed)
                self._end(job)
        finally:
            self._shut()

    def _serve(self) -> None:
        channel, nap, last_moved = self.home.channel, 0.0, time.monotonic()
        while True:
            arrivals = channel.poll(nap)
            moved = bool(arrivals or self._commands)
            for route, arrival in arrivals:
                self.connections.handle(route, arrival)
            while self._commands:
                self._commands.popleft()()
            self.home.wire.progress()
            stepping, self._active = self._active, {}
            for job in stepping:
                moved |= job.step()
                if job.can_end and not job.ended:
                    self._end(job)
                if job.is_busy:
                    self._wake(job)
            moved |= self.home.staging.wake_waiting()
            self.connections.sweep()
            if (now := time.monotonic()) >= self._next_deadline:
                self._expire(now)
            closing = self._leave_by < math.inf and not self._jobs
            if closing and (not self._active or now >= self._leave_by):
                return
            last_moved = now if moved else last_moved
            nap = 0.0 if moved else self._choose_nap(now, now - last_moved)

    def _choose_nap(self, now: float, still_for: float) -> float:
        if not self._active:
            return min(self._next_deadline - now, IDLE_SECONDS)
        is_moving = any(job.is_moving for job in self._active)
        if is_moving and still_for < SPIN_SECONDS:
            return 0.0
        share = MOVING_NAP_SHARE if is_moving else NAP_SHARE
        return min(max(still_for * share, SHORTEST_NAP), LONGEST_NAP)

    def _expire(self, now: float) -> None:
        self._next_deadline = math.inf
        for job in self._open_jobs():
            if job.request.deadline > now:
                self._next_deadline = min(self._next_deadline, job.request.deadline)
            elif job.admitted:
                job.time_out()

    def _end(self, job: Job) -> None:
        request = job.request
        job.records = [leg.record() for leg in job.legs]
        if self._recorder:
            for record in job.records:
                self._recorder._watch(record)
        level = logging.INFO if job.reason else logging.DEBUG
        log.log(level, "%s of %r: %s", request.direction, request.request_id, job.reason or "ok")
        with self._lock:
            del self._jobs[job]
            self._claims -= _claims_of(request)
        job.ended, job.owner = True, None
        job.notify()

    def _shut(self) -> None:
        home, connections = self.home, self.connections
        for peer in *connections.peers.values(), *connections.leaving:
            if peer.silent_from == math.inf and any(leg.grants for leg in peer.receiving.values()):
                log.warning("keeping the staging until exit, since %r may write to it", peer.name)
                _unsafe_to_free.append(home.wire.staging)
        connections.close(ConnectionError(self._closed))
        self._active.clear()
        home.close()
        _open.discard(self)


def _claims_of(request: Request) -> set[tuple[str, str, str]]:
    return {(request.direction, request.key, name) for name in request.peers}


@atexit.register
def _close_all() -> None:
    for wait in False, True:
        for engine in _open.copy():
            engine.close(wait)
