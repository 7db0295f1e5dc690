"""An endpoint's thread, which owns all of its state. Other threads leave it commands.

It sleeps until a message, a command or the poller wakes it. Then it takes one *turn*, in which it
does all that can be done, and keeps the GIL throughout.
"""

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
from functools import partial

from ..core._lock import Lock, in_one_step
from ..metrics._recorder import Recorder, watch_transfer
from ._connections import Connections
from ._protocol import MAX_SESSIONS, as_reason
from ._resources import EndpointResources
from ._session_args import SessionArgs
from ._session_kv import SessionKV
from ._session_state import SessionState

IDLE_SECONDS = 60.0
CLOSE_SECONDS = 1.0  # How long closing waits for writes in flight.

log = logging.getLogger("kvcuda.transfer")

_open: set[Engine] = set()


class Engine:
    def __init__(self, resources: EndpointResources, recorder: Recorder | None) -> None:
        self.resources, self._recorder, self._process = resources, recorder, os.getpid()
        self.connections = Connections(resources, self._review_all)
        # Guards the next four. It is reentrant, since a finalizer may close the engine at any time.
        # `forget` and `reset` take it under a PrefixCache's lock, so never take that lock under it.
        self._lock = Lock("Endpoint", reentrant=True)
        self._commands: deque[Callable[[], object]] = deque()
        self._sessions: dict[SessionState, None] = {}
        self._open_keys: set[tuple[str, str, str]] = set()
        self._closed = ""  # Why the engine takes no more commands, or empty.
        self._woken: dict[SessionState, None] = {}  # Sessions to step in this turn.
        self._polled: dict[SessionState, None] = {}  # Sessions that wait for the device or wire.
        self._next_alarm = self._close_by = math.inf
        self._thread = threading.Thread(target=self._run, name="kvcuda-transfer", daemon=True)
        _open.add(self)
        self._thread.start()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("an Endpoint cannot be used after a fork; make one in the child")

    def refuse_nested_call(self) -> None:
        """Raise if this thread is inside the lock: a wait for the engine would then never end."""
        self._lock.refuse_holder()

    def tell(self, command: Callable[[], object], *along: Callable[[], object]) -> bool:
        """Queue a command for the engine's thread. Returns False if the engine is closed.

        The calls in `along` are made first, in one step with the queueing that no interrupt can
        divide. They must be compiled calls, since Python code could be interrupted.
        """
        self.check_process()
        with self._lock:
            if self._closed:
                return False
            in_one_step(*along, partial(self._commands.append, command), self.resources.bell.ring)
            return True

    def require(self, command: Callable[[], object]) -> None:
        """As `tell`, for a command that the caller waits for. Raises if the engine is closed."""
        self.refuse_nested_call()
        if not self.tell(command):
            raise ValueError(self._closed)

    def require_room(self, args: SessionArgs) -> None:
        self.check_process()
        with self._lock:
            if self._closed:
                raise ValueError(self._closed)
            for _, _, name in _keys_of(args) & self._open_keys:
                raise ValueError(
                    f"request {args.request_id!r} has a {args.direction} open with {name!r}"
                )
            if len(self._sessions) >= MAX_SESSIONS:
                raise RuntimeError(f"the endpoint has {MAX_SESSIONS:,} sessions open, the limit")

    def new_session(self, args: SessionArgs, kv: SessionKV) -> SessionState:
        return SessionState(args, kv, self.resources, self.connections.by_name, self._wake)

    def start(self, session: SessionState) -> None:
        with self._lock:
            self.require_room(session.args)
            self.tell(
                partial(self._admit, session),
                partial(self._sessions.setdefault, session, None),
                partial(self._open_keys.update, _keys_of(session.args)),
                *([session.kv.held.register] if session.kv.held else []),
            )

    def has_started(self, session: SessionState) -> bool:
        return session in self._sessions or session.admitted

    def close(self, wait: bool = True) -> None:
        if os.getpid() != self._process:
            return
        self.tell(self._begin_closing, partial(setattr, self, "_closed", "the endpoint is closed"))
        if wait:
            self._thread.join()

    def _open_sessions(self) -> list[SessionState]:
        with self._lock:
            return list(self._sessions)

    def _wake(self, session: SessionState) -> None:
        self._woken[session] = None

    def _admit(self, session: SessionState) -> None:
        self._next_alarm = min(self._next_alarm, session.alarm)
        session.admitted = True
        self._review(session)

    def _review(self, session: SessionState) -> None:
        """Fail a session whose peer was lost, and start its transfers with new peers."""
        for transfer in session.transfers:
            if cause := self.connections.lost.get(transfer.name):
                transfer.fail(cause)
        if session.status == "pending" and not all(each.attached for each in session.transfers):
            session.attach()

    def _review_all(self) -> None:
        for session in self._open_sessions():
            if session.admitted:
                self._review(session)

    def _begin_closing(self) -> None:
        self._close_by = time.monotonic() + CLOSE_SECONDS
        for session in self._open_sessions():
            session.abort("the endpoint was closed", "cancelled")
        for connection in self.connections.by_name.values():
            connection.outgoing.refuse(f"lost {self.resources.hello.name!r}: it was closed")

    def _run(self) -> None:
        try:
            seconds: float | None = IDLE_SECONDS
            while seconds is not None:
                for route, delivery in self.resources.channel.poll(seconds):
                    self.connections.handle(route, delivery)
                seconds = self._take_turn()
        except Exception as error:  # The device has failed, most likely.
            log.exception("%r has failed", self.resources.hello.name)
            with self._lock:
                self._closed = f"the endpoint has failed: {as_reason(error)}"
            for command in self._commands:  # So that nobody waits for an answer.
                with contextlib.suppress(Exception):
                    command()
            for session in self._open_sessions():
                session.abandon(self._closed)
                self._end(session)
        finally:
            self.connections.close(ConnectionError(self._closed))
            self._woken.clear()
            self._polled.clear()
            self.resources.close()
            _open.discard(self)

    def _take_turn(self) -> float | None:
        """Returns how long to sleep at most, or None once the endpoint has closed."""
        while self._commands:
            self._commands.popleft()()
        if time.monotonic() >= self._next_alarm:
            self._ring_alarms()
        self._woken |= self._polled
        self.connections.outbox.flush()
        while self._woken:
            self._step_woken()
        self.connections.sweep()
        events = [event for session in self._polled for event in session.awaited()]
        self.resources.poller.watch(events, any(session.is_moving for session in self._polled))
        now, wake_at = time.monotonic(), self._next_alarm
        if self._close_by < math.inf and not self._sessions:
            if self.connections.are_idle or now >= self._close_by:
                return None
            wake_at = self._close_by
        return min(max(wake_at - now, 0), IDLE_SECONDS)

    def _step_woken(self) -> None:
        stepping, self._woken = self._woken, {}
        for session in stepping:
            session.step()
        self.connections.outbox.flush()
        for session in stepping:
            if not session.ended and session.can_end:
                self._end(session)
            session.notify()
            if is_waiting := session.is_moving or any(session.awaited()):
                self._polled[session] = None
            else:
                self._polled.pop(session, None)
            if is_waiting and time.monotonic() < session.lingers_until:
                self._wake(session)
        self.resources.staging.wake_waiting()

    def _ring_alarms(self) -> None:
        now, self._next_alarm = time.monotonic(), math.inf
        for session in self._open_sessions():
            if session.admitted and session.alarm <= now:
                session.ring_alarm()
            self._next_alarm = min(self._next_alarm, session.alarm)

    def _end(self, session: SessionState) -> None:
        args = session.args
        for record in session.make_records():
            if self._recorder:
                watch_transfer(self._recorder, record)
        level = logging.INFO if session.reason else logging.DEBUG
        log.log(level, "%s of %r: %s", args.direction, args.request_id, session.reason or "ok")
        with self._lock:
            del self._sessions[session]
            self._open_keys -= _keys_of(args)
        session.end()


def _keys_of(args: SessionArgs) -> set[tuple[str, str, str]]:
    return {(args.direction, args.key, name) for name in args.peers}


@atexit.register
def _close_all() -> None:
    for wait in False, True:
        for engine in _open.copy():
            engine.close(wait)
