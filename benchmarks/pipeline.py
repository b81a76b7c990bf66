"""Async against synchronous scheduling, and two pipeline stages against one, on the same cores.

python -m benchmarks.pipeline
"""

import asyncio
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import typer

from splitserve.launcher import launch
from splitserve.settings import DEFAULT_MODEL, ServerSettings
from splitserve.tools.bench.comparison import compare
from splitserve.tools.bench.report import progress_line
from splitserve.tools.bench.results import Results, describe_machine
from splitserve.tools.bench.rounds import BenchPlan, BenchRun, Server

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "--no-async-scheduling": {"async_scheduling": False},
    "--pp 2": {"pp": 2},
}
WORKLOADS = frozenset({"single", "batch", "prefill"})


def main(model: str = DEFAULT_MODEL, rounds: int = 5) -> None:
    results = Results(model, describe_machine(), list(VARIANTS))
    with contextlib.ExitStack() as stack:
        servers = []
        for name, flags in VARIANTS.items():
            settings = ServerSettings(
                model=model, grpc_port=0, http_port=0, log_level="warning", **flags
            )
            servers.append(Server(name, stack.enter_context(launch(settings)).http_url, WORKLOADS))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        plan = BenchPlan(tuple(servers), model, rounds, folder, limits=False)
        asyncio.run(BenchRun(plan, results).execute())
    if results.failures:
        raise SystemExit(progress_line(results.failures[0]).plain)
    for row in compare(results):
        for name, spread in row.spreads.items():
            ratio = spread.median / row.spreads["default"].median
            print(f"{row.metric.name}, {name}: {spread} {row.metric.unit}, {ratio:.2f}x")


if __name__ == "__main__":
    typer.run(main)
