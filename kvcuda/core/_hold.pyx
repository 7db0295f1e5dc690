"""Stalling a stream from the host, for tests."""

from libc.stdint cimport uint32_t
from posix.unistd cimport usleep

from ._backend cimport WAIT_FLAG, new_command
from ._memory cimport Allocation, MemoryPool
from ._stream cimport Stream


cdef class StreamGate:
    """Holds back the work that is queued on a stream after `close`, until the gate is opened."""

    cdef Stream stream
    cdef Allocation memory
    cdef volatile uint32_t* flag
    cdef volatile bint has_watchdog

    def __init__(self, Stream stream not None):
        stream.refuse_capture("hold()")
        cdef MemoryPool pool = stream.device._pool
        self.memory = pool.allocate(sizeof(uint32_t), True, True)
        self.flag = <uint32_t*>self.memory.address
        self.stream, self.flag[0] = stream, 0

    def close(self):
        """Stall the stream, but only once a watchdog thread is inside `open_after`.

        This call may itself need the watchdog: if another thread frees memory, the free waits for
        the stalled stream, and meanwhile blocks the driver calls that are left here.
        """
        with nogil:
            while not self.has_watchdog:
                usleep(20)
        command = new_command(WAIT_FLAG)
        command.src = self.memory.address
        self.stream.submit(&command, (), (self.memory,))

    def open(self):
        self.flag[0] = 1

    def open_after(self, double seconds):
        """Block until the gate is open. After `seconds`, open it and return True.

        This runs without the GIL, which a thread that is stuck behind the gate may be holding.
        """
        cdef bint expired
        with nogil:
            self.has_watchdog = True
            while seconds > 0 and not self.flag[0]:
                usleep(500)
                seconds -= 0.0005
            expired = not self.flag[0]
            self.flag[0] = 1
        return expired
