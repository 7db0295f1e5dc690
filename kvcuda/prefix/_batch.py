"""`Batch`: opening sequences, and the work of `poll`. `_batch_ops` has the per-step calls."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from collections.abc import Sequence as ListOf
from operator import attrgetter
from typing import TYPE_CHECKING, cast

import numpy as np
from numpy.typing import NDArray

from ..core._stream import refuse_capture
from ._admission import Admission, RankReport
from ._batch_ops import BatchOps
from ._batch_sequence import BatchSequence
from ._cache import PrefixCache, read_seconds
from ._hit_load import HitLoad
from ._keys import ExtrasAt
from ._sequence import Sequence
from ._session_blocks import SessionBlocks

if TYPE_CHECKING:
    from ..core._integers import Integers
    from ..core._stream import StreamLike

Agree = Callable[[NDArray[np.int64]], NDArray[np.int64]]

# Each poll queues copies from the host until this much is under way. More could fill a stream's
# queue, which would block the caller.
MAX_QUEUED_BYTES, MAX_QUEUED_BLOCKS = 2 << 30, 1 << 16
PIECE_BYTES = 512 << 20  # The largest single copy. A timeout keeps only the copies that have ended.
WAIT_SECONDS = 0.0001  # Between the rounds of a poll that waits.
PENDING = -1  # A rank's count of valid tokens until its session ends. It wins the minimum.


class Batch(BatchOps):
    """Up to `max_rows` sequences of up to `max_blocks` blocks each, whose steps run on `stream`.

    `max_tokens` bounds the new tokens of a step. `agree(values)` returns the element-wise minimum
    of an int64 array over all ranks; with it, ranks that make the same calls get the same answers.
    """

    def __init__(
        self,
        prefix: PrefixCache,
        max_rows: int,
        max_blocks: int,
        *,
        stream: StreamLike = None,
        max_tokens: int | None = None,
        agree: Agree | None = None,
    ) -> None:
        if not isinstance(prefix, PrefixCache):
            raise TypeError(f"prefix must be a PrefixCache, not {type(prefix)}")
        if not (agree is None or callable(agree)):
            raise TypeError(f"agree must be a function of an int64 array, not {type(agree)}")
        self._prefix, self._tiers, self._agree = prefix, prefix._tiers, agree
        self._waiting: list[Admission] = []
        self._sessions: list[SessionBlocks] = []  # Until the ranks agree that they have ended.
        queue = self._tiers.device.borrow_stream(stream)
        refuse_capture(queue, "making a Batch")
        self._bind(self._tiers, queue, max_rows, max_blocks, max_tokens)
        with self._tiers.lock:
            self._tiers.require_open()
            self._tiers.prepare_for_batch(queue)
        # Loads wait for this event, since earlier work, such as a warm-up, may use any block.
        self._after_warm_up = queue.record()

    def __repr__(self) -> str:
        return f"Batch({self._prefix}, max_rows={self.max_rows}, max_blocks={self.max_blocks})"

    def open(
        self,
        tokens: Integers,
        salt: object = None,
        *,
        extras: object = None,
        extras_at: ExtrasAt = None,
        timeout: float | None = None,
    ) -> Sequence:
        """A sequence for a prompt, which `poll` returns once its hit is in place. It never waits.

        What has not arrived from the host or the disk `timeout` seconds from now is a miss. The
        other arguments are those of `PrefixCache.open`.
        """
        tiers = self._tiers
        self._require_stream("open()")
        deadline = time.monotonic() + (
            math.inf if timeout is None else read_seconds(timeout, "timeout")
        )
        generation = tiers.generation
        chain = self._prefix._read_prompt(tokens, salt, extras, extras_at)
        if chain.num_tokens > (most := self.max_blocks * tiers.block_size):
            raise ValueError(
                f"tokens has {chain.num_tokens} entries, but max_blocks={self.max_blocks} blocks "
                f"hold {most}"
            )
        with tiers.lock:
            self._catch_up()
            seq = self._new_sequence(chain, generation)
            tiers.lock.begin_change()
            self._waiting.append(Admission(tiers, seq, deadline, self._after_warm_up))
            return seq

    def _gather_ready(self, wait: bool) -> None:
        """Do the work of `poll`. The result goes to `_ready`, where an interrupt cannot lose it."""
        waiting = self._waiting.copy()
        if not (waiting or self._sessions or self._tiers.resume_points or self._ready):
            return
        for rounds in itertools.count():
            is_receiving, is_loading = self._settle_sessions(), not self._advance(waiting)
            if not (wait and (is_receiving or is_loading)):
                break
            # A load takes milliseconds, but a receive as long as another worker's prefill.
            time.sleep(WAIT_SECONDS * (1 if is_loading else min(1 + rounds // 8, 20)))
        with self._tiers.lock:
            self._tiers.require_open()
            self._catch_up()
            ready = [each for each in waiting if each.is_decided and not each.seq._scope.ended]
            for admission in ready:
                admission.begin_running()
            self._waiting = [each for each in self._waiting if not each.is_decided]
            found = {*self._ready, *(each.seq for each in ready)}
            still_open = [seq for seq in found if not seq._scope.ended]
            self._ready = sorted(still_open, key=attrgetter("_number"))

    def _settle_sessions(self) -> bool:
        """Settle the sessions that have ended on every rank. Returns whether a recv is awaited."""
        if not (sessions := self._sessions.copy()):
            return False
        outcomes = [each.outcome or (PENDING, False) for each in sessions]
        agreed = self._agree_on(outcomes, sum(each.prompt >> 32 for each in sessions))
        with self._tiers.lock:
            self._tiers.require_open()
            self._catch_up()
            pending = []
            for session, (num_valid, has_whole_blocks) in zip(sessions, agreed, strict=True):
                if num_valid == PENDING:
                    pending.append(session)
                    continue
                self._tiers.lock.begin_change()
                session.settle(num_valid, bool(has_whole_blocks))
                if not session.is_send:
                    self._ready.append(cast(BatchSequence, session.seq))
            self._sessions[: len(sessions)] = pending  # Other threads may have appended more.
        return any(not (each.is_send or each.seq._scope.ended) for each in self._sessions)

    def _advance(self, waiting: list[Admission]) -> bool:
        """Run rounds of reports, the same on every rank. Returns whether all hits are decided."""
        tiers = self._tiers
        with tiers.lock:
            tiers.require_open()
            self._catch_up()
            for admission in waiting:
                if not admission.is_decided:
                    admission.begin_poll()
            asking = [each for each in waiting if not each.is_decided]
            loading = {key for each in asking for key in each.first_keys()}
        while asking:
            with tiers.lock:
                reports = [each.report() for each in asking]
            agreed = self._agree_on(reports, sum(each.tag for each in asking))
            with tiers.lock:
                tiers.require_open()
                self._catch_up()
                pairs = zip(asking, map(RankReport._make, agreed), strict=True)
                asking = [each for each, report in pairs if each.decide(report, loading)]
        self._feed_loads(waiting)
        return all(each.is_decided for each in waiting)

    def _agree_on(self, reports: ListOf[ListOf[int]], checksum: int) -> ListOf[ListOf[int]]:
        """The minimum of all ranks' reports. `checksum` must be equal on every rank."""
        if self._agree is None:
            return reports
        ours = np.array([checksum, -checksum, *(n for row in reports for n in row)], np.int64)
        agreed = np.asarray(self._agree(ours.copy()))
        if agreed.shape != ours.shape or agreed.dtype.kind != "i" or (agreed > ours).any():
            raise ValueError(
                "agree must return the element-wise minimum over all ranks, as an int64 array of "
                f"shape {ours.shape}, but it returned {agreed!r:.100}"
            )
        if (agreed[:2] != ours[:2]).any():
            raise RuntimeError("the ranks are waiting for different prompts: their calls differed")
        rows: list[list[int]] = agreed[2:].reshape(len(reports), -1).tolist()
        return rows

    def _feed_loads(self, waiting: list[Admission]) -> None:
        """Start the reads from the stores, and top up the copies from the host, oldest first."""
        loads = [part.load for each in waiting for part in each.parts]
        room = MAX_QUEUED_BYTES
        for load in loads:
            load.start_reading()
            room -= sum(copy.num_blocks for copy in load.copies) * _queued_bytes(load)
        with self._tiers.lock:
            for load in loads:
                while room > 0:
                    piece = max(min(room, PIECE_BYTES) // _queued_bytes(load), 1)
                    if not (count := load.queue_from_host(piece)):
                        break
                    room -= count * _queued_bytes(load)


def _queued_bytes(load: HitLoad) -> int:
    """A block's bytes, raised for small blocks so that MAX_QUEUED_BLOCKS holds too."""
    return max(load.group.cache.spec.block_bytes, MAX_QUEUED_BYTES // MAX_QUEUED_BLOCKS)
