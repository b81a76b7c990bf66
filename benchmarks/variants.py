"""Servers that differ in their flags, measured in turns as `splitserve bench` measures peers."""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from splitserve import Client
from splitserve.launcher import Launcher
from splitserve.settings import ServerSettings
from splitserve.tools.bench.comparison import compare
from splitserve.tools.bench.endpoint import BenchError
from splitserve.tools.bench.report import progress_line, report
from splitserve.tools.bench.results import (
    Failure,
    Measurement,
    Results,
    cpu_instructions,
    describe_machine,
)
from splitserve.tools.bench.rounds import BenchPlan, BenchRun, Server
from splitserve.tools.bench.workloads import WORKLOADS, Workload

Output = Annotated[Path | None, typer.Option(help="Keep the results under this folder.")]
Settle = Annotated[float, typer.Option(help="The most seconds to wait for a quiet machine.")]
Workloads = Annotated[list[str] | None, typer.Argument(help="Those to run; default: all.")]


def chosen(asked: Workloads, known: Collection[str]) -> Collection[str]:
    if not set(asked or ()) <= set(known):
        raise typer.BadParameter(f"choose from {', '.join(known)}")
    return asked or known


def settings_for(model: str, **flags: Any) -> ServerSettings:
    """Without drafts unless asked: under `ignore_eos` a model repeats itself, and they all hit."""
    flags = {"speculate": 0} | flags
    return ServerSettings(model=model, grpc_port=0, http_port=0, log_level="warning", **flags)


class Variants:
    def __init__(self, model: str, launched: Mapping[str, Launcher]) -> None:
        self._model = model
        self._launched = launched

    def server(self, name: str, *workloads: str) -> Server:
        return Server(name, self._launched[name].http_url, frozenset(workloads))

    def measure(
        self,
        suite: str,
        servers: Sequence[Server],
        rounds: int,
        settle_s: float,
        output: Path | None = None,
        workloads: Mapping[str, Workload] = WORKLOADS,
    ) -> Results:
        """Prints each figure and then their table. The first server is the one under test."""
        with Client(self._launched[servers[0].name].grpc_address) as client:
            kernels = client.status().workers[0].kernels
        results = Results(
            self._model,
            describe_machine(),
            [server.name for server in servers],
            instructions=cpu_instructions(),
            kernels=kernels,
            suite=suite,
        )
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(output or temporary, suite)
            folder.mkdir(parents=True, exist_ok=True)
            plan = BenchPlan(
                tuple(servers), self._model, rounds, folder, limits=False, quiet_timeout_s=settle_s
            )
            run = BenchRun(plan, results, _show_progress, workloads)
            try:
                asyncio.run(run.execute())
            except BenchError as error:
                raise SystemExit(str(error)) from None
        Console(width=200).print(report(results))
        return results


def print_ratios(results: Results) -> None:
    """Each server's medians, as multiples of the first one's. If a request failed, it exits."""
    if results.failures:
        raise typer.Exit(1)
    for row in compare(results):
        for name, spread in row.spreads.items():
            ratio = spread.median / row.spreads[results.servers[0]].median
            print(f"{row.metric.name}, {name}: {ratio:.2f}x")


def _show_progress(event: Measurement | Failure) -> None:
    Console(stderr=True, soft_wrap=True).print(progress_line(event))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextlib.contextmanager
def variants(model: str, flags: Mapping[str, Mapping[str, Any]]) -> Iterator[Variants]:
    """A server for each name in `flags`, all started at once. Hosts meet on loopback."""
    with contextlib.ExitStack() as stack:
        launched = {}
        for name, each in flags.items():
            leader = settings_for(model, **each, master_port=_free_port())
            for node_rank in range(1, leader.nnodes):
                stack.enter_context(Launcher(replace(leader, node_rank=node_rank)))
            launched[name] = stack.enter_context(Launcher(leader))
        for launcher in launched.values():
            launcher.wait_until_ready()
        yield Variants(model, launched)
