"""Records and readings as Prometheus metrics."""

from collections.abc import Callable, Iterator

from prometheus_client import Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from ._record import TransferRecord
from ._sources import MetricSources, Series

_SECONDS = [scale * 10.0**power for power in range(-4, 2) for scale in (1, 2.5, 5)]
_GIGABITS = [1, 2.5, 5, 10, 25, 50, 100, 200, 300, 400, 800, 1600]


class TransferCollector(Collector):
    def __init__(self, rank: int, refresh: Callable[[], None], sources: MetricSources) -> None:
        self._rank, self._refresh, self._sources = rank, refresh, sources
        labels = ["rank", "direction", "peer"]

        def counter(name: str, text: str) -> Counter:
            return Counter(f"kvcuda_{name}", text, [*labels, "status"], registry=None)

        def histogram(name: str, text: str, buckets: list[float]) -> Histogram:
            return Histogram(
                f"kvcuda_transfer_{name}", text, labels, buckets=buckets, registry=None
            )

        self._count = counter("transfers", "Transfers that have ended")
        self._bytes = counter("transfer_bytes", "Bytes of KV in transfers that have ended")
        self._link_bytes = counter("transfer_link_bytes", "What crossed the link, packed or not")
        self._delay = histogram("delay_seconds", "Time until a transfer started", _SECONDS)
        self._duration = histogram("duration_seconds", "Time that a transfer ran", _SECONDS)
        self._bandwidth = histogram("bandwidth_gbps", "A transfer's gigabits a second", _GIGABITS)
        self._tokens = Counter(
            "kvcuda_prefix_tokens",
            "Prompt tokens, by the tier that had their KV",
            ["rank", "tier"],
            registry=None,
        )

    def count_tokens(self, by_tier: dict[str, int]) -> None:
        for tier, count in by_tier.items():
            self._tokens.labels(self._rank, tier).inc(count)

    def observe(self, record: TransferRecord) -> None:
        labels = self._rank, record.direction, record.peer
        self._count.labels(*labels, record.status).inc()
        self._bytes.labels(*labels, record.status).inc(record.nbytes)
        self._link_bytes.labels(*labels, record.status).inc(record.link_bytes or 0)
        for histogram, value, unit in (
            (self._delay, record.delay_ms, 1e-3),
            (self._duration, record.duration_ms, 1e-3),
            (self._bandwidth, record.bandwidth_gbps, 1),
        ):
            if value is not None:
                histogram.labels(*labels).observe(value * unit)

    def collect(self) -> Iterator[Metric]:
        self._refresh()
        counters = self._count, self._bytes, self._link_bytes, self._tokens
        for metric in *counters, self._delay, self._duration, self._bandwidth:
            yield from metric.collect()
        families: dict[Series, CounterMetricFamily | GaugeMetricFamily] = {}
        for (series, labels), value in self._sources.read().items():
            if series not in families:
                kind = CounterMetricFamily if series.is_counter else GaugeMetricFamily
                names = "rank", *series.labels
                families[series] = kind(f"kvcuda_{series.name}", series.text, labels=names)
            families[series].add_metric([str(self._rank), *labels], value)
        yield from families.values()
