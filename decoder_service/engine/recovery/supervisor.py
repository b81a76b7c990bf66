"""Replaces the ranks when one has crashed or hung, and gives up when that does not help."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from typing import NoReturn

from decoder_service.engine.loop import StepLoop
from decoder_service.engine.recovery.blocklist import CrashBlocklist
from decoder_service.engine.request import EngineRequest
from decoder_service.executor import HostLostError, Pipeline, PipelineError
from decoder_service.executor.hosts.group import HostGroup
from splitserve.protocol.errors import (
    InvalidRequestError,
    SplitserveError,
    StartupError,
    UnavailableError,
)

log = logging.getLogger(__name__)

CRASHES_BEFORE_FAILURE = 4  # the last two of them with nothing else in flight
MOST_FAILED_STARTS = 10
# With no token sampled between any of them. A fatal request causes four, so this takes ten.
CRASH_LOOP_COUNT = 40
CRASH_LOOP_WINDOW_S = 24 * 3600.0


class Supervisor:
    def __init__(
        self, loop: StepLoop, pipeline: Pipeline, hosts: HostGroup, host_timeout_s: float
    ) -> None:
        self.recovering = False
        self.restarts = 0
        self.ranks = asyncio.Lock()  # while another holds it, no restart is under way or begins
        self._changed = asyncio.Event()  # the ranks are back, or a host is overdue
        self._loop = loop
        self._pipeline = pipeline
        self._hosts, self._host_timeout_s = hosts, host_timeout_s
        self._host_overdue = False
        self._crashes: deque[float] = deque(maxlen=CRASH_LOOP_COUNT)
        self._tokens_sampled = 0
        self._blocklist = CrashBlocklist()

    def check(self, request: EngineRequest) -> None:
        """Refuses a request that has lately crashed the ranks, and any while a host is overdue."""
        self._require_hosts()
        if request.sequences[0] in self._blocklist:
            raise _fatal()

    async def run(self) -> NoReturn:
        """Raises SplitserveError on a crash loop."""
        while True:
            try:
                await self._loop.run()
            except PipelineError as error:
                self.recovering = True
                self._forget_ranks()
                await self._restart(error)
                self.recovering = False
                self._announce_change()

    async def until_running(self) -> None:
        """Returns once ranks that were stopped or lost are back, unless a host is overdue."""
        while self.recovering or not self._pipeline.workers:
            self._require_hosts()
            await self._changed.wait()

    def _announce_change(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _require_hosts(self) -> None:
        if self._host_overdue and (missing := self._hosts.missing()):
            raise UnavailableError(missing)

    def _forget_ranks(self) -> None:
        for sequence, request in self._loop.forget_ranks():
            sequence.crashes += 1
            if sequence.crashes >= CRASHES_BEFORE_FAILURE and not sequence.finished:
                self._blocklist.add(sequence)
                self._loop.fail(request, _fatal())

    async def _restart(self, cause: Exception) -> None:
        build, kv_pages = self._pipeline.build, self._loop.scheduler.pages.total
        if not isinstance(cause, HostLostError):  # ending this host would not mend another
            self._count_crash(cause)
        reason, failed_starts = str(cause), 0
        patience_ends = asyncio.get_running_loop().time() + self._host_timeout_s
        while failed_starts < MOST_FAILED_STARTS:
            try:
                async with self.ranks:
                    log.warning("Restarting the workers. %s", reason)
                    await self._pipeline.start()
                break
            except StartupError as error:
                reason, failed_starts = str(error), failed_starts + 1
            except HostLostError as error:
                log.warning("The workers wait for their hosts. %s", error)
                await self._wait_for_hosts(patience_ends)
                reason = "Every host has joined."
        else:
            raise SplitserveError(f"The workers failed {MOST_FAILED_STARTS} starts. {reason}")
        if self._pipeline.build != build or self._pipeline.kv_pages < kv_pages:
            raise SplitserveError("The workers came back with other kernels or less memory.")
        self.restarts += 1

    async def _wait_for_hosts(self, patience_ends: float) -> None:
        """For as long as it takes. Requests wait only until `patience_ends`."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(patience_ends):
                await self._hosts.until_complete()
        if missing := self._hosts.missing():
            log.error("Refusing requests, after --node-timeout. %s", missing)
            self._host_overdue = True
            self._loop.fail_all(UnavailableError(missing))
            self._announce_change()
            await self._hosts.until_complete()
            self._host_overdue = False

    def _count_crash(self, cause: Exception) -> None:
        if self._tokens_sampled != self._loop.tokens_sampled:
            self._tokens_sampled = self._loop.tokens_sampled
            self._crashes.clear()
        now = time.monotonic()
        self._crashes.append(now)
        if len(self._crashes) == CRASH_LOOP_COUNT and now - self._crashes[0] < CRASH_LOOP_WINDOW_S:
            raise SplitserveError(f"The workers crashed {CRASH_LOOP_COUNT} times in a row. {cause}")


def _fatal() -> InvalidRequestError:
    """Not a server error, which clients would retry."""
    return InvalidRequestError(
        f"A worker crashed {CRASHES_BEFORE_FAILURE} times in a row on this request; change it, "
        "and see the server's log."
    )
