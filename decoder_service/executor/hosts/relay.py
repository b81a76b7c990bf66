"""A follower's end of its stream: carries out what the leader says, for as long as that lasts."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import NoReturn

import grpc
from msgspec import structs

from decoder_service.executor.hosts.messages import (
    FromFollower,
    FromLeader,
    HaltRanks,
    Holding,
    HoldUpdates,
    LaunchRanks,
    RankReport,
)
from decoder_service.executor.hosts.weights import FollowerWeights, ReadFromLeader
from decoder_service.executor.processes import ProcessExecutor
from decoder_service.worker.messages import Acknowledged, Failed, LoadWeights, Ready, Report
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import StartupError
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)


class Relay:
    def __init__(
        self, settings: DecoderSettings, weights: FollowerWeights, read: ReadFromLeader
    ) -> None:
        self.was_answered = False
        self._settings, self._weights, self._read = settings, weights, read
        # The pipeline's depth bounds the first, and updates take turns.
        self.outbox: asyncio.Queue[FromFollower] = asyncio.Queue()
        self._holds: asyncio.Queue[HoldUpdates] = asyncio.Queue()
        self._ranks: ProcessExecutor | None = None
        self._checkpoint: Checkpoint | None = None  # the one that they were last told to read
        self._changed: StartupError | None = None
        self._halted = asyncio.Event()
        self._halted.set()

    async def run(self, incoming: AsyncIterable[FromLeader]) -> None:
        """Until the stream ends. No rank outlasts it."""
        holding = asyncio.create_task(self._hold_updates())
        try:
            async for message in incoming:
                if not self.was_answered:
                    log.info("Reached host 0.")
                    self.was_answered = True
                await self._carry_out(message)
        finally:
            holding.cancel()
            await self._halt()
            await asyncio.wait([holding])
            if self._changed:
                raise self._changed

    async def outgoing(self) -> AsyncIterator[FromFollower]:
        """It ends, and this process with it, if the ranks may have read other weights."""
        while True:
            message = await self.outbox.get()
            if isinstance(message, RankReport) and isinstance(message.report, Ready | Acknowledged):
                try:
                    await asyncio.to_thread(self._require_same_checkpoint)
                except StartupError as error:
                    self._changed = error
                    return
            yield message

    async def until_halted(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._halted.wait(), timeout_s)

    async def _carry_out(self, message: FromLeader) -> None:
        if isinstance(message, HoldUpdates):
            self._holds.put_nowait(message)
        elif isinstance(message, LaunchRanks):
            await self._launch(message)
        elif isinstance(message, HaltRanks):
            await self._halt()
        elif self._ranks is not None:
            if isinstance(message, LoadWeights):
                message = structs.replace(message, folder=self._own_folder(message.folder))
            self._ranks.broadcast(message)

    async def _launch(self, launch: LaunchRanks) -> None:
        first, own = launch.configs[0], self._settings
        settings = structs.replace(
            first.settings, device=own.device, log_level=own.log_level, log_format=own.log_format
        )
        folder = self._own_folder(first.folder)
        configs = tuple(
            structs.replace(c, settings=settings, folder=folder) for c in launch.configs
        )

        def on_report(rank: int, report: Report) -> None:
            if isinstance(report, Failed) and self._ranks is ranks:
                log.warning("%s", report.reason)
            self.outbox.put_nowait(RankReport(launch.life, first.shard.index + rank, report))

        stages = dict.fromkeys(str(config.shard.stage) for config in configs)
        log.info("Starting the workers of stage %s.", ", ".join(stages))
        ranks = self._ranks = ProcessExecutor(configs, on_report)
        self._halted.clear()
        await ranks.launch()

    async def _halt(self) -> None:
        ranks, self._ranks, self._checkpoint = self._ranks, None, None
        if ranks is not None:
            await ranks.halt()
            self._halted.set()

    async def _hold_updates(self) -> NoReturn:
        while True:
            asked, refusal = await self._holds.get(), None
            try:
                await self._weights.hold(asked.updates, self._read)
            except (StartupError, OSError) as error:
                refusal = str(error)
            except grpc.aio.AioRpcError as error:
                refusal = f"The copy from host 0 failed ({error.details()})."
            self.outbox.put_nowait(Holding(asked.number, refusal))

    def _own_folder(self, leaders: str) -> str:
        self._checkpoint = self._weights.in_place_of(leaders)
        return str(self._checkpoint.folder)

    def _require_same_checkpoint(self) -> None:
        if (checkpoint := self._checkpoint) is not None and checkpoint.has_changed():
            raise StartupError(
                f"The checkpoint in '{checkpoint.origin}' has changed; restore it, and start this "
                "host again."
            )
