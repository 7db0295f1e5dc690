# distutils: sources = kernels_src/host_kernels.cpp
"""The backend for the host device: the GPU's kernels, run as late as CUDA's rules allow.

Nothing runs until someone waits for it, and then only what that wait depends on. So a program
that lacks a wait reads stale data here every time, where a GPU would hide it on most days.
Work runs on the waiting thread, under the GIL, which is also this module's only lock.
"""

import time
from collections import deque
from itertools import count

cimport cython
from libc.stdint cimport uint32_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memmove, memset
from libcpp.map cimport map
from libcpp.string cimport string
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stdlib cimport posix_memalign
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ._backend cimport (
    COPY,
    COPY_ROWS,
    DEFAULT_STREAM,
    LAUNCH,
    NOTHING,
    PER_THREAD_STREAM,
    REPLAY,
    WAIT_EVENT,
    WAIT_FLAG,
    ZERO,
    Backend,
    Command,
    Rows,
)

from ._host_memory import available_bytes, total_bytes


cdef extern from "host_kernels.h":
    ctypedef void (*HostKernel)(const void*) noexcept
    map[string, HostKernel]& host_kernels()
    void run_host_kernel(HostKernel, const unsigned*, unsigned, const void*) except +


cdef Py_ssize_t QUEUE_DEPTH = 1020  # As on a GPU, a submit to a full queue blocks the caller.
cdef double POLL_SECONDS = 0.0002


cdef void copy_rows(const Rows* pieces, size_t length) noexcept:
    for i in range(length):
        rows = &pieces[i]
        for y in range(rows.height):
            memmove(rows.dst + y * rows.dst_pitch, rows.src + y * rows.src_pitch, rows.width)


@cython.no_gc
cdef class HostTask:
    """One submitted command. An event stands for the task after which it was last recorded."""

    cdef Command command
    cdef bytes args
    cdef list replayed
    cdef HostTask awaited
    cdef HostQueue queue
    cdef list capture  # Set instead of `queue` if the task went into a graph.
    cdef dict progress  # A copy of its queue's `progress`, taken when the task was captured.
    cdef bint done
    cdef double done_ms

    cdef bint run(self) except -1:
        """Run the command, or return False if it must wait for a stream that `hold` stalls."""
        cdef Command* command = &self.command
        cdef timespec now
        if command.action == WAIT_EVENT and not self.awaited.advance():
            return False
        if command.action == WAIT_FLAG and (<const uint32_t*>command.src)[0] != 1:
            return False
        if command.action == LAUNCH:
            run_host_kernel(
                <HostKernel>command.handle, command.grid, command.threads, <char*>self.args
            )
        elif command.action == COPY:
            memmove(command.dst, command.src, command.nbytes)
        elif command.action == COPY_ROWS:
            copy_rows(<Rows*><char*>self.args, command.nbytes // sizeof(Rows))
        elif command.action == ZERO:
            memset(command.dst, 0, command.nbytes)
        elif command.action == REPLAY:
            for task in self.replayed:
                (<HostTask>task).run()
        clock_gettime(CLOCK_MONOTONIC, &now)
        self.done_ms = now.tv_sec * 1e3 + now.tv_nsec * 1e-6
        return True

    cdef bint advance(self) except -1:
        """Run the queue up to and including this task, or return False if it is stalled first."""
        cdef HostTask first
        while not self.done:
            first = self.queue.tasks[0]
            if not first.run():
                return False
            first.done = True
            first.awaited = None
            self.queue.tasks.popleft()
        return True

    cdef int finish(self) except -1:
        while not self.advance():
            time.sleep(POLL_SECONDS)
        return 0


@cython.no_gc
cdef class HostQueue:
    """One stream's tasks that have not run yet."""

    cdef object tasks
    cdef int priority
    cdef list capture  # The tasks captured so far, shared by all streams in the capture; or None.
    # By stream, how far into `capture` this queue is ordered after that stream's work. It tells
    # `end_capture` whether every stream that forked has been joined.
    cdef dict progress

    def __cinit__(self, int priority):
        self.tasks = deque()
        self.priority = priority


cdef class HostBackend(Backend):
    cdef object handles
    cdef dict queues, events, graphs
    cdef list orphans  # The queues of destroyed streams, whose work must still run.

    def __init__(self):
        self.ordinal = -1
        self.name = "host"
        self.lowest_priority, self.highest_priority = 0, -5
        self.can_map = True
        self.kernels = {}
        for kernel in host_kernels():
            self.kernels[kernel.first.decode()] = <uintptr_t>kernel.second
        self.handles = count(PER_THREAD_STREAM + 1)
        self.queues = {DEFAULT_STREAM: HostQueue(0), PER_THREAD_STREAM: HostQueue(0)}
        self.events = {}
        self.graphs = {}
        self.orphans = []

    cdef HostQueue queue(self, uintptr_t stream):
        queue = self.queues.get(stream)
        if queue is None:
            raise ValueError(f"stream {stream:#x} has been destroyed")
        return queue

    cpdef int synchronize(self) except -1:
        cdef HostQueue queue
        for queue in [*self.queues.values(), *self.orphans]:
            if queue.tasks:
                (<HostTask>queue.tasks[-1]).finish()
        return 0

    cdef char* allocate(self, size_t nbytes, bint on_host) except? NULL:
        cdef void* address = NULL
        if posix_memalign(&address, 256, nbytes):
            return NULL
        return <char*>address

    def measure_memory(self):
        return available_bytes(), total_bytes()

    cdef int deallocate(self, char* address, bint on_host) except -1:
        free(address)
        return 0

    cdef char* map_pages(self, size_t nbytes) except? NULL:
        address = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if address == MAP_FAILED:
            return NULL
        return <char*>address

    cdef int unmap_pages(self, char* address, size_t nbytes) except -1:
        munmap(address, nbytes)
        return 0

    cdef int pin(self, char* address, size_t nbytes) except -1:
        return 0

    cdef int unpin(self, char* address) except -1:
        return 0

    cdef uintptr_t create_stream(self, int priority) except 0:
        stream = next(self.handles)
        self.queues[stream] = HostQueue(priority)
        return stream

    cdef int destroy_stream(self, uintptr_t stream) except -1:
        self.orphans = [queue for queue in self.orphans if (<HostQueue>queue).tasks]
        self.orphans.append(self.queues.pop(stream))
        return 0

    cdef object stream_priority(self, uintptr_t stream):
        return self.queue(stream).priority if stream in self.queues else None

    cdef bint is_capturing(self, uintptr_t stream) except -1:
        return self.queue(stream).capture is not None

    cdef int submit(self, uintptr_t stream, const Command* command, uintptr_t event) except -1:
        cdef HostQueue queue = self.queue(stream)
        cdef HostTask task = HostTask()
        task.command = command[0]
        if command.action in (LAUNCH, COPY_ROWS):
            task.args = command.src[:command.nbytes]
        elif command.action == REPLAY:
            task.replayed = self.graphs[command.handle]
        elif command.action == WAIT_EVENT:
            task.awaited = self.events[command.handle]
            if task.awaited.capture is not None:
                # The stream joins the capture. A graph runs in the order it was captured in.
                if queue.capture is None:
                    queue.capture, queue.progress = task.awaited.capture, {}
                for other, reached in task.awaited.progress.items():
                    queue.progress[other] = max(reached, queue.progress.get(other, 0))
                task.command.action, task.awaited = NOTHING, None
        if queue.capture is not None:
            task.capture = queue.capture
            if task.command.action != NOTHING:
                queue.capture.append(task)
                queue.progress[stream] = len(queue.capture)
            task.progress = dict(queue.progress)
        else:
            while len(queue.tasks) >= QUEUE_DEPTH:
                (<HostTask>queue.tasks[0]).finish()
            task.queue = queue
            queue.tasks.append(task)
        if event:
            self.events[event] = task
        return 0

    cdef uintptr_t create_event(self, bint timing) except 0:
        return next(self.handles)

    cdef bint is_done(self, uintptr_t event, bint make_progress) except -1:
        cdef HostTask task = self.events[event]
        return task.advance() if make_progress else task.done

    cdef bint poll(self, uintptr_t event) noexcept nogil:
        with gil:
            try:
                return self.is_done(event, True)
            except Exception:
                return True

    cdef int wait(self, uintptr_t event) except -1:
        return (<HostTask>self.events[event]).finish()

    cdef double elapsed_ms(self, uintptr_t start, uintptr_t end) except? -1:
        return (<HostTask>self.events[end]).done_ms - (<HostTask>self.events[start]).done_ms

    cdef int begin_capture(self, uintptr_t stream) except -1:
        queue = self.queue(stream)
        queue.capture, queue.progress = [], {}
        return 0

    cdef uintptr_t end_capture(self, uintptr_t stream) except 0:
        cdef HostQueue queue
        cdef list capture = self.queue(stream).capture
        cdef dict joined = self.queue(stream).progress
        cdef bint has_unjoined_work = False
        for other in list(self.queues):
            if (queue := self.queues.get(other)) is not None and queue.capture is capture:
                queue.capture = None
                has_unjoined_work |= queue.progress.get(other, 0) > joined.get(other, 0)
        for task in capture:
            (<HostTask>task).capture = None
        if has_unjoined_work:
            raise RuntimeError("the capture ended with unjoined work on a stream that it forked")
        graph = next(self.handles)
        self.graphs[graph] = capture
        return graph

    cdef int destroy_graph(self, uintptr_t graph) except -1:
        del self.graphs[graph]
        return 0
