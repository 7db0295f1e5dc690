"""Queueing a few commands without handing the GIL over.

A submit releases the GIL, because it blocks while its stream's queue is full. If another thread is
running Python, getting the GIL back then takes a whole switch interval, for every command.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from ._backend cimport Backend
from ._stream cimport Stream

cdef enum:
    SHORT_QUEUE = 128  # Pending events. A queue holds about 1,000 commands.


@cython.final
cdef class KeepGil:
    """Within this context, the thread's submits keep the GIL if these streams have little queued.

    Only kvcuda may use the streams: it cannot count other libraries' work, which could fill them.
    """

    cdef Backend backend
    cdef tuple streams

    def __cinit__(self, Stream first not None, *others):
        self.backend, self.streams = first.timeline.backend, (first, *others)

    def __enter__(self):
        for stream in self.streams:
            if len((<Stream?>stream).pending) >= SHORT_QUEUE:
                return
        self.backend.gil_keeper = PyThread_get_thread_ident()

    def __exit__(self, *_):
        self.backend.gil_keeper = 0
