"""What it takes to run ranks somewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from decoder_service.worker.messages import Command, RankConfig, Report

OnReport = Callable[[int, Report], None]  # the rank's index and its report, on the event loop


class Executor(ABC):
    """One life of the ranks. A rank that dies is reported as `Failed`."""

    def __init__(self, configs: tuple[RankConfig, ...], on_report: OnReport) -> None:
        self._configs, self._on_report = configs, on_report

    @abstractmethod
    async def launch(self) -> None:
        """Set every rank going with its `RankConfig`, and do not wait for it."""

    @abstractmethod
    def broadcast(self, command: Command) -> None:
        """Queue `command` for every rank."""

    @abstractmethod
    async def halt(self) -> None:
        """End the ranks, in bounded time, also after a launch that did not finish."""


NewExecutor = Callable[[tuple[RankConfig, ...], OnReport], Executor]
