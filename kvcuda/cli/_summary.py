"""Percentiles by rank and peer, and the slowest requests."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ._folder import RecordSource
from ._records import Row

MAX_TRANSFERS = 2**23
MAX_GROUPS = 2**16
DELAY_PERCENTILES = 50, 90, 99
BANDWIDTH_PERCENTILES = 50, 10, 1  # The slow tail is the low one.

_ROUNDED_ID = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")  # What a spreadsheet leaves of a long id.


class PeerTotals:
    """The transfers of one rank, in one direction, with one peer."""

    def __init__(self, source: RecordSource, peer: str) -> None:
        self.source, self.peer = source, peer
        self.statuses: Counter[str] = Counter()
        self._delays, self._bandwidths = array("d"), array("d")
        self._bytes = self._link_bytes = 0.0

    def add(self, row: Row) -> None:
        self.statuses[row.status] += 1
        if not math.isnan(row.delay_ms):
            self._delays.append(row.delay_ms)
        if row.bandwidth_gbps > 0:  # It is 0 for a transfer that was empty or too short to time.
            self._bandwidths.append(row.bandwidth_gbps)
        if row.nbytes > 0 and row.link_bytes >= 0:
            self._bytes += row.nbytes
            self._link_bytes += row.link_bytes

    @property
    def delay_ms(self) -> dict[str, float | None]:
        return percentiles(self._delays, DELAY_PERCENTILES)

    @property
    def bandwidth_gbps(self) -> dict[str, float | None]:
        return percentiles(self._bandwidths, BANDWIDTH_PERCENTILES)

    @property
    def link_share(self) -> float | None:
        """The bytes that crossed the link over those that were moved: below 1 if packed."""
        return self._link_bytes / self._bytes if self._bytes else None


class SlowTransfer(NamedTuple):
    total_ms: float
    source: RecordSource
    row: Row


class Summary:
    """The totals of all files, with only as many single transfers as `slowest` needs."""

    def __init__(self, num_slowest: int) -> None:
        self.groups: list[PeerTotals] = []
        self.num_transfers = 0
        self._num_slowest = num_slowest
        self._slowest: dict[object, SlowTransfer] = {}

    def add(self, source: RecordSource, rows: Iterable[Row]) -> None:
        groups: dict[str, PeerTotals] = {}
        for row in rows:
            self.num_transfers += 1
            if self.num_transfers > MAX_TRANSFERS:
                raise ValueError(f"there are over {MAX_TRANSFERS:,} transfers, which is the limit")
            if row.peer not in groups:
                if len(self.groups) + len(groups) == MAX_GROUPS:
                    raise ValueError(f"the table would have over {MAX_GROUPS:,} rows, the limit")
                groups[row.peer] = PeerTotals(source, row.peer)
            groups[row.peer].add(row)
            if not math.isnan(row.duration_ms):
                self._track_slowest(source, row)
        self.groups += (groups[peer] for peer in sorted(groups, key=lambda p: (len(p), p)))

    def slowest(self) -> list[SlowTransfer]:
        """The slowest requests first: for each request and direction, its slowest transfer."""
        return sorted(self._slowest.values(), key=_descending)[: self._num_slowest]

    def _track_slowest(self, source: RecordSource, row: Row) -> None:
        total_ms = row.duration_ms + (0 if math.isnan(row.delay_ms) else row.delay_ms)
        is_named = row.request_id and not _ROUNDED_ID.fullmatch(row.request_id)
        key = (source.direction, row.request_id) if is_named else self.num_transfers
        if key not in self._slowest or total_ms > self._slowest[key].total_ms:
            self._slowest[key] = SlowTransfer(total_ms, source, row)
        if len(self._slowest) > 2 * self._num_slowest:
            ranked = sorted(self._slowest.items(), key=lambda item: _descending(item[1]))
            self._slowest = dict(ranked[: self._num_slowest])


def _descending(slow: SlowTransfer) -> float:
    return -slow.total_ms


def percentiles(values: Sequence[float], wanted: Sequence[int]) -> dict[str, float | None]:
    found = np.percentile(values, wanted).tolist() if values else [None] * len(wanted)
    return {f"p{percent}": value for percent, value in zip(wanted, found, strict=True)}
