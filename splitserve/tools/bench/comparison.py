"""What a run's medians say about the server under test, beside its peers."""

import statistics
from collections.abc import Iterable
from typing import Literal, Self

import msgspec

from splitserve.tools.bench.results import TRANSFORMERS, Results

MIN_ROUNDS = 5
"""With fewer, a server against itself can seem 40% apart."""

Caveat = Literal["unequal work", "too few rounds", "failed requests", "speculation was on"]


class Metric(msgspec.Struct, frozen=True):
    name: str
    unit: str
    against_peers: bool = False
    relative_to: tuple[str | None, str] | None = None
    """The server (None for the same one) and the metric of which this is shown as a multiple."""

    @property
    def higher_is_better(self) -> bool:
        return self.unit == "tokens/s"


METRICS = {
    metric.name: metric
    for metric in (
        Metric("single", "tokens/s", against_peers=True),
        Metric("batch", "tokens/s", against_peers=True),
        Metric("prefill", "tokens/s", against_peers=True),
        Metric("new-photo", "s", against_peers=True),
        Metric("seen-photo", "s", against_peers=True),
        Metric("stall", "s", against_peers=True),
        Metric("photos-busy", "s", relative_to=(None, "photos-idle")),
        Metric("photos-idle", "s"),
        Metric("start", "s", relative_to=(TRANSFORMERS, "start")),
        Metric("memory", "GiB"),
        Metric("idle", "% of a core"),
    )
}


class Spread(msgspec.Struct, frozen=True):
    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, values: Iterable[float]) -> Self:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1], len(ordered))

    def __str__(self) -> str:
        return f"{rounded(self.median)} ({rounded(self.low)} to {rounded(self.high)})"


def rounded(value: float) -> str:
    """Three significant digits, and no exponent for large numbers."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


class Comparison(msgspec.Struct, frozen=True):
    metric: Metric
    spreads: dict[str, Spread]
    """By server."""
    ratio: float | None = None
    """Of medians: the lead over the best peer, or the multiple of what it is `relative_to`."""
    against: str | None = None
    caveat: Caveat | None = None


def compare(results: Results) -> list[Comparison]:
    """One for each metric that was measured."""
    rows = (_compare(results, metric) for metric in METRICS.values())
    return [row for row in rows if row.spreads]


def _spread(results: Results, server: str, metric: str) -> Spread | None:
    samples = results.of(server, metric)
    return Spread.of(sample.value for sample in samples) if samples else None


def _compare(results: Results, metric: Metric) -> Comparison:
    subject = results.servers[0]
    names = dict.fromkeys([*results.servers, TRANSFORMERS])
    spreads = {name: found for name in names if (found := _spread(results, name, metric.name))}
    if not (own := spreads.get(subject)):
        return Comparison(metric, spreads)
    against, other, sign = None, None, 1
    if metric.against_peers and (peers := [name for name in spreads if name != subject]):
        sign = 1 if metric.higher_is_better else -1
        against = max(peers, key=lambda name: spreads[name].median ** sign)
        other = spreads[against]
    elif metric.relative_to:
        server, name = metric.relative_to
        against, other = server or name, _spread(results, server or subject, name)
    if not other:
        return Comparison(metric, spreads, caveat=_caveat(results, metric, own.count))
    caveat = _caveat(results, metric, min(own.count, other.count))
    return Comparison(metric, spreads, (own.median / other.median) ** sign, against, caveat)


def _caveat(results: Results, metric: Metric, rounds: int) -> Caveat | None:
    works = {(each.round, each.work) for each in results.samples if each.metric == metric.name}
    if len(works) > len({number for number, _ in works}):
        return "unequal work"
    if any(failure.workload == metric.name for failure in results.failures):
        return "failed requests"
    if any(each.drafted for each in results.samples if each.metric == metric.name):
        return "speculation was on"
    return "too few rounds" if rounds < MIN_ROUNDS else None
