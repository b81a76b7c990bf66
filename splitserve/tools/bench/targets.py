"""The targets, and what a run's medians say about each."""

import statistics
from collections.abc import Iterable
from typing import Literal, Self

import msgspec

from splitserve.tools.bench.results import TRANSFORMERS, Results

MIN_ROUNDS = 5
"""With fewer, a server against itself can seem 40% apart."""

Verdict = Literal["met", "missed", "unequal work", "too few rounds", "failed requests"]


class Metric(msgspec.Struct, frozen=True):
    """Has a `lead` over the better peer to reach, a `ceiling` to stay under, or neither."""

    name: str
    unit: str
    lead: float | None = None
    ceiling: float | None = None
    relative_to: tuple[str | None, str] | None = None
    """The server (None for the same one) and the metric of which the ceiling is a multiple."""
    is_peak: bool = False
    """The ceiling applies to the highest round, and not to the median."""

    @property
    def higher_is_better(self) -> bool:
        return self.unit == "tokens/s"


METRICS = {
    metric.name: metric
    for metric in (
        Metric("single", "tokens/s", lead=1.1),
        Metric("batch", "tokens/s", lead=1.3),
        Metric("prefill", "tokens/s", lead=1.1),
        Metric("new-photo", "s", lead=1.4),
        Metric("seen-photo", "s", lead=1.1),
        Metric("stall", "s", lead=60),
        Metric("photos-busy", "s", ceiling=2.5, relative_to=(None, "photos-idle")),
        Metric("photos-idle", "s"),
        Metric("start", "s", ceiling=3, relative_to=(TRANSFORMERS, "start")),
        Metric("memory", "GiB", ceiling=2, is_peak=True),
        Metric("idle", "% of a core", ceiling=1),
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


class Row(msgspec.Struct, frozen=True):
    metric: Metric
    spreads: dict[str, Spread]
    score: float | None = None
    """What the target applies to: a ratio of medians, or with nothing `against`, a figure."""
    against: str | None = None
    verdict: Verdict | None = None


def judge(results: Results) -> list[Row]:
    rows = {name: _judge(results, metric) for name, metric in METRICS.items()}
    # Starving the encoder is no way to a short stall.
    if rows["stall"].verdict == "met" and rows["photos-busy"].verdict != "met":
        rows["stall"] = msgspec.structs.replace(rows["stall"], verdict="missed")
    return [row for row in rows.values() if row.spreads]


def _spread(results: Results, server: str, metric: str) -> Spread | None:
    samples = results.of(server, metric)
    return Spread.of(sample.value for sample in samples) if samples else None


def _judge(results: Results, metric: Metric) -> Row:
    subject = results.servers[0]
    names = dict.fromkeys([*results.servers, TRANSFORMERS])
    spreads = {name: found for name in names if (found := _spread(results, name, metric.name))}
    own, peers = spreads.get(subject), [name for name in spreads if name != subject]
    against: str | None
    if own and metric.lead and peers:
        sign = 1 if metric.higher_is_better else -1
        against = max(peers, key=lambda name: spreads[name].median ** sign)
        other = spreads[against]
        score = (own.median / other.median) ** sign
        met = score >= metric.lead
    elif own and metric.ceiling and metric.relative_to:
        server, name = metric.relative_to
        if not (base := _spread(results, server or subject, name)):
            return Row(metric, spreads)
        against, other, score = server or name, base, own.median / base.median
        met = score <= metric.ceiling
    elif own and metric.ceiling:
        against, other, score = None, own, own.high if metric.is_peak else own.median
        met = score <= metric.ceiling
    else:
        return Row(metric, spreads)
    doubt = _doubt(results, metric, min(own.count, other.count))
    return Row(metric, spreads, score, against, doubt or ("met" if met else "missed"))


def _doubt(results: Results, metric: Metric, rounds: int) -> Verdict | None:
    works = {(each.round, each.work) for each in results.samples if each.metric == metric.name}
    if len(works) > len({number for number, _ in works}):
        return "unequal work"
    if any(failure.workload == metric.name for failure in results.failures):
        return "failed requests"
    return "too few rounds" if rounds < MIN_ROUNDS else None
