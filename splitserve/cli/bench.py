"""`splitserve bench`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from splitserve.protocol.errors import SplitserveError
from splitserve.settings import DEFAULT_MODEL

_Pairs = list[str] | None


def bench(
    servers: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME=URL...",
            help="OpenAI-compatible servers: first the one under test, then its peers.",
        ),
    ],
    model: Annotated[str, typer.Option(help="The model that every server serves.")] = DEFAULT_MODEL,
    workloads: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Some of start, single, batch, prefill, new-photo, seen-photo, stall and idle.",
            show_default="all",
        ),
    ] = None,
    only: Annotated[
        _Pairs, typer.Option(metavar="NAME=A,B", help="Give a server only these workloads.")
    ] = None,
    launch: Annotated[
        _Pairs,
        typer.Option(
            metavar="NAME=COMMAND",
            help="Start and stop a server with this command. Adds its start, memory and idle CPU.",
        ),
    ] = None,
    pid: Annotated[
        _Pairs,
        typer.Option(
            metavar="NAME=PID", help="A running server's process. Adds its memory and idle CPU."
        ),
    ] = None,
    key: Annotated[
        _Pairs, typer.Option(metavar="NAME=KEY", help="The API key for a server.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Trust no fewer than five.")] = 5,
    limits: Annotated[
        bool, typer.Option(help="Measure this machine's read bandwidth and matrix rate.")
    ] = True,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds that one request or one start may take.")
    ] = 900,
    output: Annotated[
        Path, typer.Option(file_okay=False, help="The folder for results.json and plot.png.")
    ] = Path("bench-results"),
) -> None:
    """Compare servers by URL, on the same requests, in interleaved rounds."""
    if missing := [name for name in ("matplotlib", "psutil") if not find_spec(name)]:
        raise SplitserveError(f"bench needs {missing[0]}; install splitserve's `bench` extra.")

    import asyncio

    from rich.console import Console

    from splitserve.tools.bench.arguments import parse_servers
    from splitserve.tools.bench.plot import plot
    from splitserve.tools.bench.report import progress_line, report
    from splitserve.tools.bench.results import Results, cpu_instructions, describe_machine
    from splitserve.tools.bench.rounds import BenchPlan, BenchRun

    parsed = parse_servers(servers, workloads, only or (), launch or (), pid or (), key or ())
    if (output / "results.json").exists():
        raise SplitserveError(f"{output} holds an earlier run; move it, or give another --output.")
    output.mkdir(parents=True, exist_ok=True)
    plan = BenchPlan(parsed, model, rounds, output, timeout, limits)
    names = [server.name for server in parsed]
    results = Results(model, describe_machine(), names, instructions=cpu_instructions())
    progress = Console(stderr=True, soft_wrap=True)
    try:
        asyncio.run(
            BenchRun(plan, results, lambda event: progress.print(progress_line(event))).execute()
        )
    finally:
        if results.samples:
            console = Console()
            if not console.is_terminal:
                console.width = 1000  # a table in a file is never folded
            console.print(report(results))
            plot(results, output / "plot.png")
    if results.failures:
        raise SplitserveError(f"{len(results.failures)} of the measurements failed; see above.")
    if not results.samples:
        raise SplitserveError("Nothing was measured: start needs --launch, and idle that or --pid.")
