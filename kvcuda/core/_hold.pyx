"""Stalling a stream from the host, for tests."""

from libc.stdint cimport uint32_t
from posix.unistd cimport usleep

from ._backend cimport WAIT_FLAG, new_command
from ._memory cimport Allocation, MemoryPool
from ._stream cimport Stream


cdef class StreamGate:
    """Holds back what is queued on a stream after `close`, until it is opened."""

    cdef Stream stream
    cdef Allocation memory
    cdef volatile uint32_t* flag
    cdef volatile bint watched

    def __init__(self, Stream stream not None):
        stream.refuse_capture("hold()")
        cdef MemoryPool pool = stream.device._pool
        self.memory = pool.allocate(sizeof(uint32_t), True, True)
        self.flag = <uint32_t*>self.memory.address
        self.stream, self.flag[0] = stream, 0

    def close(self):
        """Waits for a thread to enter `open_after`, since this very call may get stuck.

        Another thread's free waits for the stalled stream, and holds up other calls to the driver.
        """
        with nogil:
            while not self.watched:
                usleep(20)
        command = new_command(WAIT_FLAG)
        command.src = self.memory.address
        self.stream.submit(&command, (), (self.memory,))

    def open(self):
        self.flag[0] = 1

    def open_after(self, double seconds):
        """Block until the gate is open. Returns whether it took this call to open it.

        It needs no GIL, which a thread that is stuck behind the gate may be holding.
        """
        cdef bint expired
        with nogil:
            self.watched = True
            while seconds > 0 and not self.flag[0]:
                usleep(500)
                seconds -= 0.0005
            expired = not self.flag[0]
            self.flag[0] = 1
        return expired
