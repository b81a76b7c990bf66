"""Async against synchronous scheduling, and two pipeline stages against one, on the same cores.

python -m benchmarks.pipeline
"""

from typing import Annotated, Any

import typer

from benchmarks.variants import Settle, variants
from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.comparison import compare

FLAGS: dict[str, dict[str, Any]] = {
    "default": {},
    "--no-async-scheduling": {"async_scheduling": False},
    "--pp 2": {"pp": 2},
}
WORKLOADS = "single", "batch", "prefill"


def main(
    workloads: Annotated[list[str] | None, typer.Argument()] = None,
    model: str = DEFAULT_MODEL,
    rounds: int = 5,
    settle: Settle = 6,
) -> None:
    if not set(workloads or ()) <= set(WORKLOADS):
        raise typer.BadParameter(f"choose from {', '.join(WORKLOADS)}")
    with variants(model, FLAGS) as running:
        servers = [running.server(name, *workloads or WORKLOADS) for name in FLAGS]
        results = running.measure("pipeline", servers, rounds, settle)
    if results.failures:
        raise typer.Exit(1)
    for row in compare(results):
        for name, spread in row.spreads.items():
            ratio = spread.median / row.spreads["default"].median
            print(f"{row.metric.name}, {name}: {ratio:.2f}x")


if __name__ == "__main__":
    typer.run(main)
