"""CUDA graphs: capture work once, and replay it with no host code."""

cimport cython
from libc.stdint cimport uintptr_t

from ._backend cimport DEFAULT_STREAM, PER_THREAD_STREAM, REPLAY, new_command
from ._stream cimport Stream, Timeline


@cython.no_gc_clear
cdef class Graph:
    """The work queued on a stream inside `with device.capture(stream) as graph:`.

    It keeps alive the arrays that kvcuda's own calls used, but not other libraries' operands.
    """

    cdef Timeline timeline
    cdef Stream stream
    cdef uintptr_t handle
    cdef tuple written, read

    def __init__(self):
        raise TypeError("graphs come from Device.capture()")

    def __dealloc__(self):
        if self.handle:
            self.timeline.backend.destroy_graph(self.handle)

    def __enter__(self):
        if self.stream is None:
            raise RuntimeError("a graph is captured only once")
        self.stream.refuse_capture("another capture")
        self.timeline.backend.begin_capture(self.stream.handle)
        self.timeline.captures[self.stream.handle] = []
        return self

    def __exit__(self, kind, error, traceback):
        cdef Timeline timeline = self.timeline
        cdef Stream stream = self.stream
        if stream is None:
            raise RuntimeError("this graph is not capturing")
        self.stream, capture = None, stream.capture()
        for joined in list(timeline.captures):  # Other streams may have joined the capture.
            if timeline.captures.get(joined) is capture:
                del timeline.captures[joined]
        written = {id(operand): operand for operands, _ in capture for operand in operands}
        read = {id(operand): operand for _, operands in capture for operand in operands}
        capture.clear()
        try:
            handle = timeline.backend.end_capture(stream.handle)
        except RuntimeError:
            if kind is None:  # Otherwise the error that broke the capture says more.
                raise
            return
        if kind is None:
            self.handle = handle
            self.written, self.read = tuple(written.values()), tuple(read.values())
        else:
            timeline.backend.destroy_graph(handle)

    def replay(self, *, stream=None):
        """Queue the captured work."""
        if not self.handle:
            raise RuntimeError("this graph has no finished capture to replay")
        cdef Stream queue = self.timeline.resolve(stream)
        queue.refuse_capture("a replay")
        command = new_command(REPLAY)
        command.handle = self.handle
        queue.submit(&command, self.written, self.read + (self,))


def new_graph(Stream stream not None):
    if stream.handle in (DEFAULT_STREAM, PER_THREAD_STREAM):
        raise ValueError("a default stream cannot be captured; use one from Device.stream()")
    cdef Graph graph = Graph.__new__(Graph)
    graph.timeline, graph.stream = stream.timeline, stream
    return graph
