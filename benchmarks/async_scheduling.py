"""Async against synchronous scheduling, on the same cores.

python -m benchmarks.async_scheduling
"""

from typing import Any

import typer

from benchmarks.variants import Settle, Workloads, chosen, print_ratios, variants
from splitserve.settings import DEFAULT_MODEL

FLAGS: dict[str, dict[str, Any]] = {
    "default": {},
    "--no-async-scheduling": {"async_scheduling": False},
}
WORKLOADS = "single", "batch", "prefill"


def main(
    workloads: Workloads = None,
    model: str = DEFAULT_MODEL,
    rounds: int = 5,
    settle: Settle = 6,
) -> None:
    names = chosen(workloads, WORKLOADS)
    with variants(model, FLAGS) as running:
        servers = [running.server(name, *names) for name in FLAGS]
        results = running.measure("async_scheduling", servers, rounds, settle)
    print_ratios(results)


if __name__ == "__main__":
    typer.run(main)
