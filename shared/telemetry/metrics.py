"""One service's Prometheus metrics, each labelled with the model's name."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from math import inf

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# The boundaries that the gen_ai conventions advise for a request, and two more for a slow CPU.
SECONDS = tuple(0.01 * 2**power for power in range(16))

# One number, or one for each combination of the labels' values.
Reading = float | Mapping[tuple[str, ...], float]


class Tally(Collector):
    """A histogram for one thread. Unlike the library's, it counts many equal values at once."""

    def __init__(self, name: str, meaning: str, buckets: Sequence[float]) -> None:
        self._name, self._meaning, self._bounds = name, meaning, (*buckets, inf)
        self._counts, self._sum = [0] * len(self._bounds), 0.0

    def add(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def collect(self) -> Iterator[Metric]:
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(self._name, self._meaning, list(buckets), self._sum)


class Metrics(Collector):
    def __init__(self, model_name: str) -> None:
        self._model = {"model_name": model_name}
        self._registry = CollectorRegistry()
        self._readings: list[tuple[str, str, Callable[[], Reading], tuple[str, ...]]] = []
        ProcessCollector(registry=self._registry)

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, registry=self._registry)

    def histogram(
        self, name: str, meaning: str, *labels: str, buckets: Sequence[float] = SECONDS
    ) -> Histogram:
        return Histogram(name, meaning, labels, registry=self._registry, buckets=buckets)

    def tally(self, name: str, meaning: str, buckets: Sequence[float]) -> Tally:
        self._registry.register(tally := Tally(name, meaning, buckets))
        return tally

    def reading(self, name: str, meaning: str, read: Callable[[], Reading], *labels: str) -> None:
        """A value that is read at each scrape: a gauge, or a counter if it ends in `_total`."""
        self._readings.append((name, meaning, read, labels))

    def render(self) -> bytes:
        """The body of /metrics. Call it on the thread that owns what the readings read."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for family in (*self._registry.collect(), *self._read()):
            family.samples = [
                sample._replace(labels=self._model | sample.labels)
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family

    def _read(self) -> Iterator[Metric]:
        for name, meaning, read, labels in self._readings:
            stem = name.removesuffix("_total")
            family = Metric(stem, meaning, "gauge" if stem == name else "counter")
            reading = read()
            for key, value in reading.items() if isinstance(reading, Mapping) else [((), reading)]:
                family.add_sample(name, dict(zip(labels, key, strict=True)), value)
            yield family
