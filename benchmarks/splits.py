"""What each way of splitting a decoder costs or gains, beside one rank.

SPLITSERVE_NUM_THREADS=1 python -m benchmarks.splits    each rank adds a core, as it would a device
python -m benchmarks.splits                             all have the same cores
"""

from functools import partial
from typing import Annotated, Any

import typer

from benchmarks.variants import Settle, Workloads, chosen, print_ratios, variants
from splitserve.settings import DEFAULT_MODEL
from splitserve.tools.bench.workloads import batch, prefill, single

FLAGS: dict[str, dict[str, Any]] = {
    "one rank": {},
    "--pp 2": {"pp": 2},
    "two hosts": {"pp": 2, "nnodes": 2},
    "--tp 2": {"tp": 2},
    "--pcp 2": {"pcp": 2},
}


def main(
    workloads: Workloads = None,
    model: str = DEFAULT_MODEL,
    rounds: int = 5,
    tokens: Annotated[int, typer.Option(help="The length of the prefill's prompt.")] = 4000,
    settle: Settle = 6,
) -> None:
    known = {"prefill": partial(prefill, tokens=tokens), "single": single, "batch": batch}
    names = chosen(workloads, known)
    text_only = {name: flags | {"num_encoders": 0} for name, flags in FLAGS.items()}
    with variants(model, text_only) as running:
        servers = [running.server(name, *names) for name in FLAGS]
        results = running.measure("splits", servers, rounds, settle, workloads=known)
    print_ratios(results)


if __name__ == "__main__":
    typer.run(main)
