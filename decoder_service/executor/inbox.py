"""Collects the ranks' reports, one from each rank at a time."""

import asyncio
from collections import Counter, deque

from decoder_service.worker.messages import Acknowledged, Failed, Registered, Report

_CAUSE_WAIT_S = 0.5  # a rank's peers may notice its death before the engine does


class PipelineError(Exception):
    """A rank died, failed or overran its deadline. Only `stop` and a new `start` help."""


class HostLostError(PipelineError):
    """No `start` helps until that host is back."""


class _ReportQueues:
    def __init__(self, ranks: int) -> None:
        self.reports: list[deque[Report]] = [deque() for _ in range(ranks)]
        self.changed = asyncio.Event()


class Inbox:
    """The reports of one life of the ranks, so that a late one cannot reach the next life."""

    def __init__(self, ranks: int) -> None:
        self.steps = _ReportQueues(ranks)  # and the start
        self.answers = _ReportQueues(ranks)  # apart, since these are awaited while steps are
        self.answers_owed = 0
        self.builds_owed: Counter[bytes] = Counter()  # `Registered` reports, by key
        self._built = asyncio.Event()
        self.failed = asyncio.Event()
        self._cause: tuple[type[PipelineError], str] | None = None

    def error(self) -> PipelineError:
        """Once it has failed."""
        assert self._cause is not None
        kind, reason = self._cause
        return kind(reason)

    def deliver(self, rank: int, report: Report) -> None:
        if isinstance(report, Failed) and report.by_peer:
            asyncio.get_running_loop().call_later(_CAUSE_WAIT_S, self.fail, report.reason)
        elif isinstance(report, Failed):
            self.fail(report.reason, HostLostError if report.host_lost else PipelineError)
        elif isinstance(report, Registered):
            self.builds_owed -= Counter([report.key])
            self._built.set()
        else:
            lane = self.answers if isinstance(report, Acknowledged) else self.steps
            lane.reports[rank].append(report)
            if all(lane.reports):
                lane.changed.set()

    def fail(self, reason: str, kind: type[PipelineError] = PipelineError) -> None:
        self._cause = self._cause or (kind, reason)  # the first failure causes the others
        for event in (self.failed, self._built, self.steps.changed, self.answers.changed):
            event.set()

    async def until_built(self, key: bytes) -> None:
        """Or until the ranks are lost."""
        while self.builds_owed[key] and not self.failed.is_set():
            self._built.clear()
            await self._built.wait()

    async def collect(self, lane: _ReportQueues, timeout_s: float, overdue: str) -> list[Report]:
        """Every rank's oldest report. If this is cancelled, none is lost."""
        if not all(lane.reports):
            timer = asyncio.get_running_loop().call_later(timeout_s, self.fail, overdue)
            try:
                while not (all(lane.reports) or self.failed.is_set()):
                    lane.changed.clear()
                    await lane.changed.wait()
            finally:
                timer.cancel()
        if not all(lane.reports):
            raise self.error()
        return [reports.popleft() for reports in lane.reports]
