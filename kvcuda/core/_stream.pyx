"""Streams, events, and the one rule of lifetime: queued work owns its operands.

Everything that kvcuda queues goes through `Stream.submit`, which records an event after it. That
event holds the operands until a later call finds it complete, so no thread has to watch. The same
events say which queued work touches an array.

Sets and dicts that threads share are walked by way of `list(x)`, which runs no Python code. Before
Python 3.12, `tuple(x)`, `list(x.items())` and `x.copy()` may start a garbage collection midway, in
which a destructor or another thread changes `x`.
"""

cimport cython
from cpython.number cimport PyIndex_Check
from cpython.ref cimport Py_INCREF
from libc.stdint cimport INT64_MAX

from ._backend cimport DEFAULT_STREAM, NOTHING, PER_THREAD_STREAM, WAIT_EVENT, new_command
from ._integers cimport read_int
from ._lock cimport acquire

cdef enum:
    # Querying a finished event costs a third of a launch, so kvcuda sweeps once in this many
    # submits. A call uses up more of `Timeline.credit` if its operands should be released sooner.
    SWEEP_CREDIT = 64
    MAX_BORROWED = 256


@cython.no_gc
cdef class Region:
    """An operand that occupies memory."""


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Event:
    """A point in a stream's work. `Stream.record` makes one."""

    def __init__(self):
        raise TypeError("events come from Stream.record()")

    def __dealloc__(self):
        if self.handle:
            self.stream.timeline.spare_events[self.timing].push_back(self.handle)

    def done(self):
        """Whether the work before this point has finished. Never blocks."""
        refuse_captured(self)
        if not self.retired and self.stream.timeline.backend.is_done(self.handle, True):
            self.stream.retire(self.serial)
        return self.retired

    def synchronize(self):
        """Block until the work before this point has finished."""
        refuse_captured(self)
        self.join()
        self.stream.timeline.sweep()

    def elapsed_ms(self, Event start not None):
        """Milliseconds from `start` to this event, after waiting for both."""
        if not (self.timing and start.timing):
            raise ValueError("elapsed_ms needs two events from record(timing=True)")
        if start.stream.timeline is not self.stream.timeline:
            raise ValueError(f"start is on {start.stream.device}, not on {self.stream.device}")
        start.synchronize()
        self.synchronize()
        return self.stream.timeline.backend.elapsed_ms(start.handle, self.handle)

    cdef int join(self) except -1:
        if not self.retired:
            self.stream.timeline.backend.wait(self.handle)
            self.stream.retire(self.serial)
        return 0


def is_retired(Event event not None):
    """Whether the event is known to be complete, without asking the device."""
    return event.retired


def peek_done(Event event not None):
    """Like `Event.done`, but it does not make the host device run anything."""
    return event.retired or event.stream.timeline.backend.is_done(event.handle, False)


cdef int refuse_captured(Event event) except -1:
    if event.captured:
        raise RuntimeError("this event was recorded into a CUDA graph, so the host cannot see it")
    return 0


@cython.final
@cython.no_gc_clear
cdef class Stream:
    """An ordered queue of work. `Device.stream` and `Device.borrow_stream` make one."""

    def __init__(self):
        raise TypeError("streams come from Device.stream() or Device.borrow_stream()")

    def __dealloc__(self):
        if self.owned:
            self.timeline.backend.destroy_stream(self.handle)

    def __repr__(self):
        return f"Stream({self.handle:#x}, priority={self.priority}, device={self.device})"

    def __cuda_stream__(self):
        return 0, self.handle

    @property
    def device(self):
        return self.timeline.device

    def record(self, *, bint timing=False):
        """An event that completes once all work queued so far has."""
        command = new_command(NOTHING)
        return self.submit(&command, (), (), timing)

    def wait(self, awaited):
        """Make later work wait for an event, a transfer, or what another stream has queued.

        For a transfer session, block the host until its work is queued, and raise if it fails.
        """
        if isinstance(awaited, Stream):
            awaited = awaited.record()
        elif not isinstance(awaited, Event) and hasattr(awaited, "_event_for_stream"):
            self.refuse_capture("a wait for a transfer")
            if (awaited := awaited._event_for_stream()) is None:
                return
        awaited = getattr(awaited, "event", awaited)
        if not isinstance(awaited, Event):
            raise TypeError(f"can wait for an Event, a Stream or a transfer, not {type(awaited)}")
        cdef Event event = awaited
        if event.stream.timeline.backend.ordinal < 0 or self.timeline.backend.ordinal < 0:
            if event.stream.timeline is not self.timeline:
                raise ValueError(f"the event is on {event.stream.device}, not on {self.device}")
        if not event.captured:
            self.refuse_capture("a wait for an event from outside the graph")
        elif not event.stream.is_capturing() or event.capture is not event.stream.capture():
            raise RuntimeError("this event belongs to a CUDA graph whose capture has ended")
        elif event.capture is not None:
            self.timeline.captures[self.handle] = event.capture  # This stream joins the capture.
        self.follow(event)

    def synchronize(self):
        """Block until all work queued so far has finished, whoever queued it."""
        self.refuse_capture("synchronize()")
        self.record().synchronize()

    cdef bint is_capturing(self) except -1:
        return self.timeline.backend.is_capturing(self.handle)

    cdef list capture(self):
        """The list in which a kvcuda Graph collects operands, or None if none captures here."""
        return self.timeline.captures.get(self.handle)

    cdef int refuse_capture(self, str what) except -1:
        if self.is_capturing():
            raise RuntimeError(f"{what} cannot be captured in a CUDA graph")
        return 0

    cdef Event submit(self, const Command* command, tuple written, tuple read, bint timing=False):
        """Queue a command, and keep `written` and `read` alive until it has run.

        Returns the event recorded after the command. Under capture nothing runs yet: a kvcuda Graph
        keeps the operands, and with another library's graph the user must. There is then no event,
        and the result is None, unless the command is NOTHING.
        """
        cdef Timeline timeline = self.timeline
        cdef Backend backend = timeline.backend
        # This handle is a different stream on each thread, so its events have no common order.
        # Give each its own Stream, or retiring one would retire the earlier ones too.
        if self.handle == PER_THREAD_STREAM and self.pending:
            return timeline.wrap_handle(self.handle, None).submit(command, written, read, timing)
        cdef bint capturing = backend.is_capturing(self.handle)
        if timeline.num_imports:
            self.follow_imports(written)
            self.follow_imports(read)
        if capturing and command.action != NOTHING:
            backend.submit(self.handle, command, 0)
            if (capture := self.capture()) is not None:
                capture.append((written, read))
            return None

        cdef Event event = Event.__new__(Event)
        cdef vector[uintptr_t]* spare = &timeline.spare_events[timing]
        event.stream, event.timing = self, timing
        if spare.empty():
            event.handle = backend.create_event(timing)
        else:
            event.handle = spare.back()
            spare.pop_back()
        if capturing:
            event.captured, event.capture = True, self.capture()
            backend.submit(self.handle, command, event.handle)
            return event

        event.written, event.read = written, read
        acquire(&self.lock)  # The backend lets other threads run, and `pending` must stay in order.
        try:
            backend.submit(self.handle, command, event.handle)
            self.last_serial += 1
            event.serial = self.last_serial
            if not self.pending:
                timeline.busy.add(self)
            self.pending.append(event)
        finally:
            self.lock.unlock()
        if timeline.has_producers:
            self.make_producers_wait(written, event)
            self.make_producers_wait(read, event)
        timeline.credit -= 1
        if timeline.credit <= 0:
            timeline.sweep()
        return event

    cdef Event mark(self, tuple written, tuple read):
        """Record an event that holds these operands, for work that anyone has queued already."""
        command = new_command(NOTHING)
        return self.submit(&command, written, read)

    cdef int mark_import(self, Region region, Region memory) except -1:
        """Make work on `region`, on any stream, wait for what this stream has queued.

        That work also counts as a write to `memory`, which is another view of the same bytes.
        """
        region.ready = event = self.mark((memory,), ())
        if not event.retired:
            event.is_import = True
            self.timeline.num_imports += 1
        return 0

    cdef int follow(self, Event event) except -1:
        """Make later work wait for `event`."""
        if event.retired or event.stream is self and self.handle != PER_THREAD_STREAM:
            return 0
        if not event.captured and self.is_capturing():
            return event.join()  # A graph cannot wait for it, but its replays all come later.
        command = new_command(WAIT_EVENT)
        command.handle = event.handle
        return self.timeline.backend.submit(self.handle, &command, 0)

    cdef int follow_imports(self, tuple operands) except -1:
        """Make later work wait for the `ready` event of each operand that has one."""
        for operand in operands:
            if isinstance(operand, Region) and (<Region>operand).ready is not None:
                event = (<Region>operand).ready
                if event.retired or self.timeline.backend.is_done(event.handle, False):
                    (<Region>operand).ready = None
                else:
                    self.follow(event)
        return 0

    cdef int make_producers_wait(self, tuple operands, Event event) except -1:
        """Keep the streams that lent these operands from touching them before `event`."""
        cdef Stream last_producer = None
        for operand in operands:
            if isinstance(operand, Region) and (<Region>operand).producer is not None:
                if (<Region>operand).producer is not last_producer:  # Most operands share one.
                    last_producer = (<Region>operand).producer
                    last_producer.follow(event)
        return 0

    cdef int sweep(self) except -1:
        """Retire finished work. To save queries, search back from the newest in growing steps."""
        cdef Event event
        cdef Py_ssize_t back = 1, count = len(self.pending)
        while count:
            event = self.pending[max(count - back, 0)]
            if self.timeline.backend.is_done(event.handle, False):
                return self.retire(event.serial)
            if back >= count:
                break
            back *= 4
        return 0

    cdef int retire(self, int64_t serial) except -1:
        """Drop the operands of work up to `serial`. Their destructors may call kvcuda again."""
        cdef list finished = []
        for event in self.pending:
            if (<Event>event).serial > serial:
                break
            (<Event>event).retired = True
            self.timeline.num_imports -= (<Event>event).is_import
            finished.append(event)
        del self.pending[:len(finished)]
        if not self.pending:
            self.timeline.busy.discard(self)
        for event in finished:
            (<Event>event).written = (<Event>event).read = None
        return 0


def is_capturing(Stream stream not None):
    """Whether the stream is capturing a graph, kvcuda's or another library's."""
    return stream.is_capturing()


def refuse_capture(Stream stream not None, str what):
    """Raise if the stream is capturing a graph. `what` names the call in the message."""
    stream.refuse_capture(what)


cdef uintptr_t handle_of(stream) except 0:
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        _, stream = protocol()
    if isinstance(stream, bool) or not PyIndex_Check(stream):
        raise TypeError(
            "stream must be a Stream, a raw handle or an object with __cuda_stream__, "
            f"not {type(stream)}"
        )
    return read_int(stream, "the handle of stream", 0, INT64_MAX) or DEFAULT_STREAM


cdef inline bint touches(tuple operands, Region region) noexcept:
    for operand in operands:
        if isinstance(operand, Region):
            if (<Region>operand).low < region.high and region.low < (<Region>operand).high:
                return True
    return False


@cython.final
cdef class Timeline:
    """All the work that kvcuda has queued on one device."""

    def __init__(self, Backend backend, device):
        Py_INCREF(self)  # Never torn down: at exit, queued work still needs its operands.
        self.backend, self.device = backend, device
        self.busy, self.borrowed, self.captures = set(), {}, {}
        self.default = self.wrap_handle(DEFAULT_STREAM, None)
        self.copier = self.create(backend.highest_priority)

    cpdef Stream create(self, int priority):
        stream = self.wrap_handle(self.backend.create_stream(priority), None)
        stream.owned = True
        return stream

    cpdef Stream borrow(self, theirs):
        """A Stream that keeps `theirs` alive."""
        if theirs is None or isinstance(theirs, Stream):
            return self.resolve(theirs)
        return self.wrap_handle(handle_of(theirs), theirs)

    cdef Stream wrap_handle(self, uintptr_t handle, foreign_owner):
        """A new Stream that does not own `handle`."""
        priority = self.backend.stream_priority(handle)
        if priority is None:
            raise ValueError(f"stream {handle:#x} is not a stream of {self.device}")
        cdef Stream stream = Stream.__new__(Stream)
        stream.timeline, stream.handle, stream.priority = self, handle, priority
        stream.foreign_owner = foreign_owner
        stream.pending = []
        return stream

    cpdef Stream resolve(self, stream):
        """The Stream for a call's `stream=`. Unlike `borrow`, it does not keep that alive."""
        if type(stream) is Stream:
            if (<Stream>stream).timeline is not self:
                raise ValueError(f"stream is on {stream.device}, but the work is on {self.device}")
            return <Stream>stream
        if stream is None:
            return self.default
        cdef uintptr_t handle = handle_of(stream)
        if handle == DEFAULT_STREAM:
            return self.default
        known = self.borrowed.get(handle)
        if known is None:
            if len(self.borrowed) >= MAX_BORROWED:
                self.borrowed.clear()
            known = self.borrowed[handle] = self.wrap_handle(handle, None)
        return known

    cpdef int sweep(self) except -1:
        self.credit = SWEEP_CREDIT
        for stream in list(self.busy):
            (<Stream>stream).sweep()
        return 0

    cdef list pending_on(self, Region region, bint reads):
        """Events that cover all queued writes to a region, and with `reads` all its reads too."""
        cdef Event event
        found = []
        if region.low == region.high:
            return found
        for stream in list(self.busy):
            for event in reversed((<Stream>stream).pending):
                if touches(event.written, region) or reads and touches(event.read, region):
                    found.append(event)
                    break
        return found
