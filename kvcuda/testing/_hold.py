"""Stalling a stream, so that a race goes the wrong way every time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..core._hold import StreamGate
from ..core._stream import Stream


@contextmanager
def hold(stream: Stream, timeout: float = 10.0) -> Iterator[None]:
    """Keep work that is queued on `stream` inside the block from running until the block ends.

    After `timeout` seconds the stream is let go, so that a wait for it cannot hang, and the end of
    the block raises TimeoutError.
    """
    if not isinstance(stream, Stream):
        raise TypeError(f"hold takes a Stream, not {type(stream)}; see Device.borrow_stream()")
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}, but must be above 0 seconds")
    gate = StreamGate(stream)
    expired: list[bool] = []
    watchdog = threading.Thread(
        target=lambda: expired.append(gate.open_after(timeout)), name="kvcuda-hold", daemon=True
    )
    try:
        watchdog.start()
        gate.close()
        yield
    finally:
        gate.open()
        watchdog.join()
        if any(expired):
            raise TimeoutError(
                f"{stream} was held for over {timeout} s and had to be let go: something inside "
                "the block probably waited for it"
            )
