"""Runs a single rank on a thread of the engine's process."""

import asyncio
import queue
import threading
from contextlib import suppress

from decoder_service.executor.executor import Executor, OnReport
from decoder_service.tokenizer.grammar import RANK_STACK_BYTES, start_thread
from decoder_service.worker.messages import Command, Failed, RankConfig, Report

_HALT_TIMEOUT_S = 10.0


class InprocExecutor(Executor):
    def __init__(self, configs: tuple[RankConfig, ...], on_report: OnReport) -> None:
        super().__init__(configs, on_report)
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        # A thread cannot be killed. One that hangs is left behind, and must not hold up the exit.
        self._thread: threading.Thread | None = None

    async def launch(self) -> None:
        self._thread = start_thread("rank", self._run, RANK_STACK_BYTES)

    def broadcast(self, command: Command) -> None:
        self._commands.put(command)

    async def halt(self) -> None:
        self._commands.put(None)
        if self._thread is not None:
            await asyncio.to_thread(self._thread.join, _HALT_TIMEOUT_S)

    def _run(self) -> None:
        try:
            from decoder_service.worker.serve import serve  # torch, which only this executor needs

            serve(self._configs[0], self._commands, self._report)
        finally:
            self._report(Failed("The worker's thread ended; its log says why."))

    def _report(self, report: Report) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._on_report, 0, report)
