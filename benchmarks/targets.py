"""Holds a run of `splitserve bench` against our targets, and exits with 1 unless all are met.

    python -m benchmarks.targets [bench-results/results.json]

The targets are for SmolVLM-256M on 2 cores of any CPU, beside llama.cpp and vLLM.
"""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from benchmarks.shares import shares
from splitserve.tools.bench.comparison import Comparison, compare, rounded
from splitserve.tools.bench.results import Results

LEADS = {  # over the best peer
    "single": 1.25,
    "batch": 1.5,
    "prefill": 1.2,
    "new-photo": 1.4,
    "seen-photo": 1.2,
    "stall": 100,
}
CEILINGS = {
    "photos-busy": 2.5,  # times the same photos on an idle server
    "start": 3,  # times transformers' import and load
    "memory": 2,  # GiB, in the highest round
    "idle": 1,  # % of a core
}


class Verdict(msgspec.Struct):
    figure: str
    target: str
    outcome: str  # "met", "missed", or the caveat that voids the figure


def judge(results: Results) -> dict[str, Verdict]:
    """By metric, for those that have a target and all that it is measured against."""
    rows = {row.metric.name: _judge(row, results.servers[0]) for row in compare(results)}
    verdicts = {name: verdict for name, verdict in rows.items() if verdict}
    # Starving the encoder is no way to a short stall.
    stall, photos = verdicts.get("stall"), verdicts.get("photos-busy")
    if stall and stall.outcome == "met" and not (photos and photos.outcome == "met"):
        stall.outcome = "missed"
    return verdicts


def _judge(row: Comparison, subject: str) -> Verdict | None:
    name, own = row.metric.name, row.spreads.get(subject)
    if row.ratio:
        value, unit = row.ratio, f"x {row.against}"
    elif own and name in ("memory", "idle"):
        value, unit = own.high if name == "memory" else own.median, f" {row.metric.unit}"
    else:
        return None
    if name in LEADS:
        target, met = f"at least {LEADS[name]}", value >= LEADS[name]
    else:
        target, met = f"at most {CEILINGS[name]}", value <= CEILINGS[name]
    return Verdict(rounded(value) + unit, target, row.caveat or ("met" if met else "missed"))


def main(file: Annotated[Path, typer.Argument()] = Path("bench-results/results.json")) -> None:
    results = msgspec.json.decode(file.read_bytes(), type=Results)
    verdicts = judge(results)
    for name, verdict in verdicts.items():
        print(f"{name}: {verdict.figure}, target {verdict.target}: {verdict.outcome}")
    for share in shares(results):
        print(f"{share.metric}: {share.fraction:.0%} of the machine's {share.limit}")
    if {verdict.outcome for verdict in verdicts.values()} != {"met"}:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
