"""The leader's end of one follower's stream."""

import asyncio
from collections.abc import Callable

from msgspec import msgpack, structs

from decoder_service.executor.executor import OnReport
from decoder_service.executor.hosts.messages import (
    FromFollower,
    FromLeader,
    HaltRanks,
    Hello,
    Holding,
    HoldUpdates,
    LaunchRanks,
    RankReport,
    WeightUpdate,
)
from decoder_service.executor.inbox import HostLostError
from decoder_service.executor.pipeline import START_TIMEOUT_S
from decoder_service.worker.messages import Failed, RankConfig, Ready


class FollowerLink:
    def __init__(self, hello: Hello) -> None:
        self.hello = hello
        self.outbox: asyncio.Queue[bytes] = asyncio.Queue()  # the pipeline's depth bounds it
        self.closed = asyncio.Event()
        self._life = 0
        self._on_report: OnReport | None = None  # while its ranks live
        self._holds_asked = 0
        self._holds: dict[int, Callable[[Holding | None], None]] = {}  # those that are awaited

    def __str__(self) -> str:
        return f"{self.hello.node_rank} ({self.hello.hostname:.255}, {self.hello.address:.64})"

    def send(self, message: FromLeader) -> None:
        if not self.closed.is_set():
            self.outbox.put_nowait(msgpack.encode(message))

    def launch(self, configs: tuple[RankConfig, ...], on_report: OnReport) -> None:
        self._life, self._on_report = self._life + 1, on_report
        self.send(LaunchRanks(self._life, configs))

    def halt(self) -> None:
        self._on_report = None
        self.send(HaltRanks())

    def hold(self, updates: tuple[WeightUpdate, ...]) -> int:
        self._holds_asked += 1
        self.send(HoldUpdates(self._holds_asked, updates))
        return self._holds_asked

    async def confirm(self, updates: tuple[WeightUpdate, ...]) -> str | None:
        """Like `hold`, but waits. Returns why the follower does not have them."""
        answers: asyncio.Queue[Holding | None] = asyncio.Queue()
        number = self.hold(updates)
        self._holds[number] = answers.put_nowait
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                answer = None if self.closed.is_set() else await answers.get()
        except TimeoutError:
            return f"It did not read the weights in {START_TIMEOUT_S:g} s."
        finally:
            del self._holds[number]
        if answer is None:
            raise HostLostError(self._loss())
        return answer.refusal

    def receive(self, message: FromFollower) -> None:
        if isinstance(message, Holding) and message.number in self._holds:
            self._holds[message.number](message)
        elif isinstance(message, RankReport) and message.life == self._life and self._on_report:
            report = message.report
            if isinstance(report, Failed):
                report = structs.replace(report, reason=f"On host {self}: {report.reason}")
            elif isinstance(report, Ready):
                status = structs.replace(report.status, node_rank=self.hello.node_rank)
                report = structs.replace(report, status=status)
            self._on_report(message.rank, report)

    def close(self) -> None:
        self.closed.set()
        for answer in self._holds.values():
            answer(None)
        if self._on_report is not None:
            self._on_report(0, Failed(self._loss(), host_lost=True))

    def _loss(self) -> str:
        return f"Host {self} was lost."
