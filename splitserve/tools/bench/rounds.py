"""The order of a run: each workload goes to every server before the next one begins."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from splitserve.tools.bench import probes
from splitserve.tools.bench.endpoint import BenchError, Endpoint
from splitserve.tools.bench.processes import Launch, ProcessTree, until_quiet
from splitserve.tools.bench.results import TRANSFORMERS, Failure, Measurement, Results
from splitserve.tools.bench.workloads import (
    START,
    WORKLOADS,
    Figure,
    Turn,
    Workload,
    count_template_tokens,
)


class Server(msgspec.Struct, frozen=True):
    name: str
    url: str
    workloads: frozenset[str]
    command: str | None = None
    pid: int | None = None
    key: str | None = None


class BenchPlan(msgspec.Struct, frozen=True):
    servers: tuple[Server, ...]
    model: str
    rounds: int
    folder: Path
    timeout_s: float = 600
    limits: bool = True
    quiet_timeout_s: float = 6


@dataclass
class _Contender:
    server: Server
    endpoint: Endpoint
    launch: Launch | None
    processes: ProcessTree | None


@dataclass
class BenchRun:
    """Carries out a plan. `results` and its file are complete after every measurement."""

    plan: BenchPlan
    results: Results
    on_progress: Callable[[Measurement | Failure], None] = lambda _: None
    workloads: Mapping[str, Workload] = field(default_factory=WORKLOADS.copy)
    _contenders: list[_Contender] = field(default_factory=list, init=False)
    # Servers outlive runs, and must not find an earlier run's inputs in their caches.
    _seed: str = field(default_factory=secrets.token_hex, init=False)

    async def execute(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            for index, server in enumerate(self.plan.servers):
                with _naming(server):
                    self._contenders.append(await self._connect(stack, index, server))
            for number in range(1, self.plan.rounds + 1):
                await self._start_round(number)
            template_tokens = [await self._warm_up(each) for each in self._contenders]
            for number in range(1, self.plan.rounds + 1):
                await self._request_round(number, template_tokens[0])

    async def _connect(
        self, stack: contextlib.AsyncExitStack, index: int, server: Server
    ) -> _Contender:
        endpoint = Endpoint(server.url, self.plan.model, self.plan.timeout_s, server.key)
        await stack.enter_async_context(endpoint)
        if server.command:
            launch = Launch(server.command, self.plan.folder / f"server-{index + 1}.log")
            stack.callback(launch.stop)
            return _Contender(server, endpoint, launch, None)
        if not await endpoint.is_ready():
            raise BenchError(f"nothing is ready at {endpoint.url}; start it, or give --launch")
        processes = None if server.pid is None else ProcessTree(server.pid)
        return _Contender(server, endpoint, None, processes)

    async def _start_round(self, number: int) -> None:
        """Starts come before all else, and each server's last one stays up for the requests."""
        timed = [each for each in self._taking(START, number) if each.launch]
        for each in timed:
            self._record(number, each.server.name, [Figure(START, await self._start(each))])
        if timed:
            with self._noting_failure(number, TRANSFORMERS, START):
                seconds = probes.transformers_start_s(self.plan.model, self.plan.timeout_s)
                self._record(number, TRANSFORMERS, [Figure(START, seconds)])

    async def _start(self, contender: _Contender) -> float:
        assert contender.launch
        with _naming(contender.server):
            seconds, contender.processes = await contender.launch.start(contender.endpoint)
        return seconds

    async def _warm_up(self, contender: _Contender) -> int:
        if contender.launch and not contender.processes:
            await self._start(contender)
        with _naming(contender.server):
            return await count_template_tokens(contender.endpoint, self._seed)

    async def _request_round(self, number: int, template_tokens: int) -> None:
        if self.plan.limits:
            with self._noting_failure(number, "this machine", "limits"):
                self.results.limits.append(probes.machine_limits(self.plan.timeout_s))
                self.results.kernels = self.results.limits[-1].kernels
        seed, subject = f"{self._seed}/{number}", self._contenders[0]
        turns = {
            each.server: Turn(each.endpoint, seed, template_tokens, each.processes, each is subject)
            for each in self._contenders
        }
        for name, workload in self.workloads.items():
            for each in self._taking(name, number):
                with self._noting_failure(number, each.server.name, name):
                    await until_quiet(self.plan.quiet_timeout_s)
                    self._record(number, each.server.name, await workload(turns[each.server]))

    def _taking(self, workload: str, number: int) -> list[_Contender]:
        """Who runs the workload. Each round another goes first."""
        taking = [each for each in self._contenders if workload in each.server.workloads]
        first = (number - 1) % max(len(taking), 1)
        return taking[first:] + taking[:first]

    def _record(self, number: int, server: str, figures: Sequence[Figure]) -> None:
        for each in figures:
            self.results.samples.append(
                Measurement(number, server, each.metric, each.value, each.work, each.drafted)
            )
            self._publish(self.results.samples[-1])

    @contextlib.contextmanager
    def _noting_failure(self, number: int, server: str, workload: str) -> Iterator[None]:
        try:
            yield
        except BenchError as error:
            self.results.failures.append(Failure(number, server, workload, str(error)))
            self._publish(self.results.failures[-1])

    def _publish(self, event: Measurement | Failure) -> None:
        self.results.save(self.plan.folder / "results.json")
        self.on_progress(event)


@contextlib.contextmanager
def _naming(server: Server) -> Iterator[None]:
    try:
        yield
    except BenchError as error:
        raise BenchError(f"{server.name}: {error}") from None
