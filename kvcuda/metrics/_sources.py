"""Numbers that a cache keeps itself, and that are read only when somebody scrapes them."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..core._lock import Lock


class Series(NamedTuple):
    """A metric, and the names of its labels."""

    name: str
    text: str
    labels: tuple[str, ...] = ()
    is_counter: bool = False


class Reading(NamedTuple):
    series: Series
    labels: tuple[str, ...]
    value: int


Values = Counter[tuple[Series, tuple[str, ...]]]


class MetricSource:
    """One cache's readings. `MetricSources` holds it weakly, so the cache must keep it."""

    def __init__(self, sources: MetricSources, read: Callable[[], Iterable[Reading]]) -> None:
        self._sources, self.read = sources, read
        self.counted = Values()  # The counters' values at the last reading.

    def retire(self) -> None:
        """Take a last reading. The cache's counters stay in the totals, but not its gauges."""
        self._sources.remove(self)


class MetricSources:
    """The sums over all the caches of a recorder. No counter falls when a cache closes."""

    def __init__(self) -> None:
        self._live: list[weakref.ref[MetricSource]] = []
        self._totals, self._lock = Values(), Lock("Recorder")

    def add(self, read: Callable[[], Iterable[Reading]]) -> MetricSource:
        source = MetricSource(self, read)
        with self._lock:
            self._live = [ref for ref in self._live if ref()] + [weakref.ref(source)]
        return source

    def remove(self, source: MetricSource) -> None:
        with self._lock:
            self._take_readings(source, Values())
            self._live = [ref for ref in self._live if ref() is not source]

    def read(self) -> Values:
        values = Values()
        with self._lock:
            for source in filter(None, (ref() for ref in self._live)):
                self._take_readings(source, values)
            values.update(self._totals)
        return values

    def _take_readings(self, source: MetricSource, gauges: Values) -> None:
        for series, labels, value in source.read():
            if series.is_counter:
                self._totals[series, labels] += value - source.counted[series, labels]
                source.counted[series, labels] = value
            else:
                gauges[series, labels] += value
