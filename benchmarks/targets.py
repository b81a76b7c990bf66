"""Holds runs against our targets on the CPU, and exits with 1 unless all of them are met.

    python -m benchmarks.targets [FOLDER]

It reads every results.json under the folder: those of `splitserve bench` beside llama.cpp and vLLM,
of `benchmarks.int8` and of `benchmarks.speculation`. The targets are for 2 cores of any CPU.
"""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from benchmarks.shares import shares
from splitserve.tools.bench.comparison import Comparison, compare, rounded
from splitserve.tools.bench.results import Results

LEADS = {  # by suite, over the best of the other servers
    "peers": {
        "single": 1.25,
        "batch": 1.5,
        "prefill": 1.2,
        "new-photo": 1.4,
        "seen-photo": 1.2,
        "stall": 100,
    },
    "int8": {"single": 1.25, "new-photo": 1.2},
    "copy": {"single": 2},
    "prose": {"single": 0.97, "batch": 0.97},
}
INT8_PHOTO_LEAD_OVER_FLOAT32 = 1.8  # with VNNI, where bfloat16 has no instructions of its own
CEILINGS = {
    "peers": {
        "photos-busy": 2.5,  # times the same photos on an idle server
        "start": 3,  # times transformers' import and load
        "memory": 2,  # GiB, in the highest round
        "idle": 1,  # % of a core
    }
}


class Verdict(msgspec.Struct):
    figure: str
    target: str
    outcome: str  # "met", "missed", or the caveat that voids the figure

    def __str__(self) -> str:
        return f"{self.figure}, target {self.target}: {self.outcome}"


def judge(results: Results) -> dict[str, Verdict]:
    """By metric, for those that have a target and all that it is measured against."""
    rows = {row.metric.name: _judge(row, results) for row in compare(results)}
    verdicts = {name: verdict for name, verdict in rows.items() if verdict}
    # Starving the encoder is no way to a short stall.
    stall, photos = verdicts.get("stall"), verdicts.get("photos-busy")
    if stall and stall.outcome == "met" and not (photos and photos.outcome == "met"):
        stall.outcome = "missed"
    return verdicts


def _leads(results: Results) -> dict[str, float]:
    leads, cpu = LEADS.get(results.suite, {}), set(results.instructions)
    vnni, bfloat16 = cpu & {"avx512_vnni", "avx_vnni"}, cpu & {"avx512_bf16", "amx_bf16"}
    if results.suite == "int8" and vnni and not bfloat16:
        return leads | {"new-photo": INT8_PHOTO_LEAD_OVER_FLOAT32}
    return leads


def _judge(row: Comparison, results: Results) -> Verdict | None:
    name, own = row.metric.name, row.spreads.get(results.servers[0])
    if row.ratio:
        value, unit = row.ratio, f"x {row.against}"
    elif own and name in ("memory", "idle"):
        value, unit = own.high if name == "memory" else own.median, f" {row.metric.unit}"
    else:
        return None
    if least := _leads(results).get(name):
        target, met = f"at least {least}", value >= least
    elif most := CEILINGS.get(results.suite, {}).get(name):
        target, met = f"at most {most}", value <= most
    else:
        return None
    return Verdict(rounded(value) + unit, target, row.caveat or ("met" if met else "missed"))


def announce(runs: Collection[Results], suites: Iterable[str] | None = None) -> bool:
    """Prints a line for each target of the suites, by default the runs' own. Were all met?"""
    outcomes = set()
    for suite in suites or dict.fromkeys(run.suite for run in runs):
        unmeasured = LEADS[suite] | CEILINGS.get(suite, {})
        for run in (run for run in runs if run.suite == suite):
            print(f"{run.setting} [{' '.join(run.instructions)}]")
            for name, verdict in judge(run).items():
                print(f"{suite}, {name}: {verdict}")
                outcomes.add(verdict.outcome)
                unmeasured.pop(name, None)
            for share in shares(run):
                print(f"{share.metric}: {share.fraction:.0%} of the machine's {share.limit}")
        for name in unmeasured:
            print(f"{suite}, {name}: not measured")
            outcomes.add("not measured")
    return outcomes == {"met"}


def main(path: Annotated[Path, typer.Argument(exists=True)] = Path("bench-results")) -> None:
    files = sorted(path.rglob("results.json")) if path.is_dir() else [path]
    runs = [msgspec.json.decode(file.read_bytes(), type=Results) for file in files]
    if not announce(runs, LEADS):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
