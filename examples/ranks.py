"""Tensor-parallel ranks as processes, with collectives over pipes. A real runtime has NCCL."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


class Ranks:
    """One rank's view of the group. Rank 0 has a pipe to each other rank, and relays for them."""

    def __init__(self, rank: int = 0, size: int = 1, pipes: Sequence[Connection] = ()) -> None:
        self.rank, self.size, self.pipes = rank, size, pipes

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in order. A rank that has died or failed makes it raise."""
        try:
            if self.rank:
                self.pipes[0].send(value)
                return list(self.pipes[0].recv())
            values = [value]
            for rank, pipe in enumerate(self.pipes, 1):
                values.append(pipe.recv())
                if isinstance(values[-1], Exception):
                    raise RuntimeError(f"rank {rank} failed: {values[-1]}")
            for pipe in self.pipes:
                pipe.send(values)
            return values
        except (EOFError, ConnectionError):
            raise RuntimeError("another rank has died") from None

    def agree(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """The collective that `kv.Batch` needs: the minimum over all ranks, element by element."""
        return np.asarray(np.min(self.all_gather(values), axis=0))


def follow(ranks: Ranks) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Rank 0 gets Ctrl-C too, and ends this process.
    try:
        work: Any = ranks.all_gather(None)[0]
        work(ranks)
        ranks.all_gather(None)
    except Exception as error:
        with suppress(ConnectionError):
            ranks.pipes[0].send(RuntimeError(f"{type(error).__name__}: {error}"))


def run_ranks(size: int, lead: Callable[[Ranks], T], others: Callable[[Ranks], Any]) -> T:
    """Run `lead` here as rank 0, and `others` in a new process for each other rank."""
    context, pipes = multiprocessing.get_context("spawn"), []
    if size > 1:
        # NumPy's idle threads spin, so new ranks that each used every core would starve each other.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // size, 1)))
    with ExitStack() as stack:
        for rank in range(1, size):
            ours, theirs = context.Pipe()
            process = context.Process(target=follow, args=(Ranks(rank, size, [theirs]),))
            process.start()
            theirs.close()  # The rank now holds the only copy, so its death closes the pipe.
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        ranks = Ranks(0, size, pipes)
        # `others` may be large, so as an argument of a rank that died it could block `start`.
        ranks.all_gather(others)
        result = lead(ranks)
        ranks.all_gather(None)  # Every rank has finished its writes to the disk.
        return result
