"""Lets a test run alone, while pytest-xdist's other workers wait between two tests."""

import fcntl
import os


class Turns:
    """A readers-writer lock between the processes that name one folder. Each test enters it."""

    def __init__(self, folder):
        self._queue, self._running = (
            os.open(folder / f"{name}.lock", os.O_CREAT | os.O_RDWR)
            for name in ("queue", "running")
        )

    def __enter__(self):
        self._take(fcntl.LOCK_SH)

    def __exit__(self, *_):
        fcntl.flock(self._running, fcntl.LOCK_UN)

    def run_alone(self):
        """Wait for the other tests to end. None starts until this one has ended."""
        fcntl.flock(self._running, fcntl.LOCK_UN)  # Or two that ask at once would deadlock.
        self._take(fcntl.LOCK_EX)

    def _take(self, mode):
        # flock lets new readers pass a waiting writer. The writer holds the queue to stop them.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._running, mode)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
