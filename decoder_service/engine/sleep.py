"""Takes both services' memory away and gives it back, without losing a request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from decoder_service.encoder_client import EncoderClient
from decoder_service.engine.loop import StepLoop
from decoder_service.engine.recovery.supervisor import Supervisor
from decoder_service.executor import Pipeline, PipelineError
from splitserve.protocol.errors import InvalidRequestError, UnavailableError

log = logging.getLogger(__name__)

TAGS = ("weights", "kv_cache")


class SleepController:
    """Calls take turns, also with updates of the weights, and must not be cancelled halfway.

    A rank that is lost in its sleep is replaced at the wake: the memory is not ours until then.
    """

    def __init__(
        self,
        loop: StepLoop,
        pipeline: Pipeline,
        encoders: EncoderClient | None,
        supervisor: Supervisor,
    ) -> None:
        self.asleep: tuple[str, ...] = ()  # the tags that have yet to wake
        self.turn = asyncio.Lock()
        self._loop = loop
        self._pipeline = pipeline
        self._encoders = encoders
        self._ranks = supervisor.ranks

    async def sleep(self, level: int, drain: Callable[[], Awaitable[None]]) -> None:
        if level not in (1, 2):
            raise InvalidRequestError(f"The sleep level must be 1 or 2, not {level}.")
        async with self.turn:
            if not self.asleep:
                self.asleep = TAGS
                await drain()
                await self._ranks.acquire()
                await self._loop.pause()
            await self._release(level)

    async def wake(self, tags: tuple[str, ...]) -> None:
        if unknown := [tag for tag in tags if tag not in TAGS]:
            raise InvalidRequestError(
                f"There is no tag {unknown[0][:40]!r}; use {' or '.join(TAGS)}."
            )
        async with self.turn:
            await self._wake(tags or TAGS)

    async def _release(self, level: int) -> None:
        self.asleep = TAGS
        await self._or_stop_ranks(self._pipeline.sleep(level))
        if self._encoders:
            await self._encoders.sleep(level)
        log.info("Asleep at level %d.", level)

    async def _wake(self, tags: tuple[str, ...]) -> None:
        if not (tags := tuple(tag for tag in self.asleep if tag in tags)):
            return
        await self._or_stop_ranks(self._pipeline.wake(tags))
        if self._encoders:
            try:
                await self._encoders.wake(tags)
            except UnavailableError:
                await self._release(self._encoders.sleep_level)
                raise
        self.asleep = tuple(tag for tag in self.asleep if tag not in tags)
        if not self.asleep:
            self._ranks.release()
            self._loop.resume()
            log.info("Awake.")

    async def _or_stop_ranks(self, change: Awaitable[None]) -> None:
        """A hung rank would keep its memory. The supervisor sees the loss too."""
        try:
            await change
        except PipelineError:
            await self._pipeline.stop()
