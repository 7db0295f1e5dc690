"""Collecting the records of finished transfers, off the caller's thread."""

from __future__ import annotations

import atexit
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..core._integers import read_int
from ..core._lock import Lock, in_one_step
from ..core._threads import run_whole, start_thread
from ..core._warn import WarnOnce
from . import _csv
from ._record import Measured, TransferRecord
from ._sources import MetricSource, MetricSources, Reading

if TYPE_CHECKING:
    from prometheus_client.registry import Collector

    from ._prometheus import TransferCollector

THREAD_NAME = "kvcuda-recorder"
POLL_SECONDS = 0.1
EXIT_SECONDS = 10.0  # How long exit waits for pending transfers.
MAX_BACKLOG = 1 << 16  # Records that wait for a slow disk. Beyond it they are dropped.


class Recorder:
    """Exports the records of one rank's transfers to CSV files in `folder`, and to Prometheus.

    A background thread exports them, and lives only while there are transfers to wait for.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, rank: int = 0) -> None:
        self._rank = read_int(rank, "rank", 0, 2**31 - 1)
        if folder == "":
            raise ValueError("folder is empty; give None for no files")
        self._folder = None if folder is None else _prepare(Path(folder).expanduser().absolute())
        self._collector: TransferCollector | None = None
        self._sources, self._warn_once = MetricSources(), WarnOnce()
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._waiting: deque[Measured | TransferRecord] = deque()
        self._running = False
        self._starting, self._flushing = Lock("Recorder"), Lock("Recorder")

    def collector(self) -> Collector:
        """A collector to register with `prometheus_client`. It counts from the first call on."""
        if self._collector is None:
            try:
                from ._prometheus import TransferCollector
            except ModuleNotFoundError as error:
                raise ModuleNotFoundError(
                    "collector() needs kvcuda's prometheus extra: pip install prometheus_client"
                ) from error
            self._collector = TransferCollector(self._rank, self.flush, self._sources)
        return self._collector

    def flush(self) -> None:
        """Export, now, the record of every transfer that has ended."""
        run_whole(partial(self._export, make_progress=True))

    def _reset_if_forked(self) -> None:
        """A fork has no recorder thread, and must not write its parent's records again."""
        if self._process != os.getpid():
            self._reset()

    def _watch(self, transfer: Measured | TransferRecord) -> None:
        self._reset_if_forked()
        if len(self._waiting) >= MAX_BACKLOG:
            self._warn(f"over {MAX_BACKLOG:,} are waiting")
            return
        with self._starting:
            self._waiting.append(transfer)
            if self._running:
                return
            # Not a daemon, so that exit waits for it, in multiprocessing's children too.
            start = partial(start_thread, self._run, THREAD_NAME, daemon=False)
            with suppress(RuntimeError):
                in_one_step(start, partial(setattr, self, "_running", True))
                return
            self._running = True
        # No thread could start, as after the main thread has returned. Export here, or at exit.
        self._run() if _is_exiting() else atexit.register(self._run)

    def _run(self) -> None:
        exit_seconds_left = EXIT_SECONDS
        while True:
            time.sleep(POLL_SECONDS)
            if exiting := _is_exiting():
                exit_seconds_left -= POLL_SECONDS
            self._export(make_progress=exiting, pending_too=exit_seconds_left <= 0)
            with self._flushing, self._starting:
                if not self._waiting:
                    self._running = False
                    return

    def _export(self, make_progress: bool, pending_too: bool = False) -> None:
        self._reset_if_forked()
        with self._flushing:
            ended: dict[str, list[TransferRecord]] = {}
            for _ in range(len(self._waiting)):
                entry = self._waiting.popleft()
                record = _read(entry, make_progress, pending_too)
                if record is None:
                    self._waiting.append(entry)
                    continue
                ended.setdefault(record.direction, []).append(record)
                if self._collector:
                    self._collector.observe(record)
            for direction, records in ended.items() if self._folder else ():
                try:
                    _csv.append(Path(f"{self._folder}/rank_{self._rank}_{direction}.csv"), records)
                except OSError as error:
                    self._warn(str(error))

    def _warn(self, cause: str) -> None:
        self._warn_once(f"kvcuda is dropping transfer records for {self._folder}: {cause}")


def watch_transfer(recorder: Recorder, transfer: Measured | TransferRecord) -> None:
    """Export a transfer's record once it has ended."""
    recorder._watch(transfer)


def add_metric_source(recorder: Recorder, read: Callable[[], Iterable[Reading]]) -> MetricSource:
    """Offer a cache's readings at each scrape, for as long as the caller keeps the result."""
    return recorder._sources.add(read)


def count_prompt_tokens(recorder: Recorder, by_tier: dict[str, int]) -> None:
    if recorder._collector:
        recorder._collector.count_tokens(by_tier)


def _read(
    entry: Measured | TransferRecord, make_progress: bool, pending_too: bool
) -> TransferRecord | None:
    """The entry's record, or None if the entry should wait for a later export."""
    if isinstance(entry, TransferRecord):
        return entry
    if not make_progress and entry._seems_pending():
        return None
    record = entry.record
    return record if pending_too or record.status != "pending" else None


def _is_exiting() -> bool:
    """Whether only recorders keep the process alive."""
    others = (thread for thread in threading.enumerate() if thread.name != THREAD_NAME)
    return not any(thread.is_alive() and not thread.daemon for thread in others)


def _prepare(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"cannot write transfer records to {folder}: {error.strerror}"
        raise OSError(error.errno, message) from error
    return folder


def choose_recorder(recorder: Recorder | None, rank: int | None) -> Recorder | None:
    """The given recorder, or else a new one for the folder that the environment names, if any."""
    if recorder is not None:
        if not isinstance(recorder, Recorder):
            raise TypeError(f"recorder must be a Recorder, not {type(recorder)}")
        if rank is not None:
            raise ValueError("a recorder has its own rank, so give one or the other")
        return recorder
    rank = read_int(0 if rank is None else rank, "rank", 0, 2**31 - 1)
    names = "KVCUDA_MEASURE_DIR", "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"
    folder = next(filter(None, map(os.environ.get, names)), None)
    return None if folder is None else Recorder(folder, rank=rank)
