"""The order of an update: check, drain, overwrite the ranks, and let the encoders follow."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from functools import partial

from decoder_service.background import in_background
from decoder_service.executor.hosts.group import HostGroup
from decoder_service.startup import Components
from decoder_service.update.gate import Cohort, UpdateGate, cut_off
from decoder_service.update.staging import Staged, stage
from splitserve.protocol.errors import InvalidRequestError, OverloadedError, UnavailableError
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)

MOST_OPEN_UPDATES = 8
_LONGEST_NAME = 4096


class WeightUpdater:
    """Updates take turns, and each runs to its end even if its caller leaves."""

    def __init__(
        self,
        settings: DecoderSettings,
        hosts: HostGroup,
        served: Callable[[], Components],
        serve: Callable[[Components], None],
    ) -> None:
        self.gate = UpdateGate(settings.drain_timeout + settings.step_timeout)
        self.count = 0
        self._drain_timeout_s = settings.drain_timeout
        self._hosts, self._served, self._serve = hosts, served, serve
        self._open: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()
        self._held = ExitStack()  # the snapshot in use

    @property
    def busy(self) -> bool:
        return self._turn.locked()

    async def update(self, name: str, revision: str | None) -> None:
        if not 0 < len(name) <= _LONGEST_NAME:
            raise InvalidRequestError("model must be a folder on the server's host or a hub name.")
        if len(self._open) >= MOST_OPEN_UPDATES:
            raise OverloadedError(f"{MOST_OPEN_UPDATES} updates are open already; wait for them.")
        task = asyncio.create_task(self._update(name, revision))
        self._open.add(task)
        task.add_done_callback(self._ended)
        await asyncio.wait([task])
        if task.cancelled():
            raise UnavailableError("The server has stopped.")
        task.result()

    async def aclose(self) -> None:
        for task in self._open:
            task.cancel()
        await asyncio.gather(*self._open, return_exceptions=True)
        self._held.close()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._open.remove(task)
        if not task.cancelled() and (error := task.exception()):
            log.warning("An update failed. %s", error)

    async def _update(self, name: str, revision: str | None) -> None:
        async with self._turn, AsyncExitStack() as unused:
            began, served = time.monotonic(), self._served()
            staged = await in_background(partial(stage, served, name, revision))
            unused.callback(staged.snapshot.close)
            async with served.sleep.turn:
                tower_before = served.media.weights_digest
                async with self._hosts.updating(staged.for_followers):
                    await self._switch(served, staged)
                self._held.close()
                self._held.callback(staged.snapshot.close)
                unused.pop_all()
                digest, took_s = staged.snapshot.digest(), time.monotonic() - began
                log.info("Serving the weights of %s (%.12s), after %.1f s.", name, digest, took_s)
                # The caller may save over the folder next, so all must have read it by then.
                if not served.sleep.asleep:
                    await served.supervisor.until_running()
                if served.encoders and staged.tower.weights_digest != tower_before:
                    await served.encoders.until_towers_follow()

    async def _switch(self, served: Components, staged: Staged) -> None:
        """If this raises, the earlier weights are the served ones."""
        encoders, loop, awake = served.encoders, served.loop, not served.sleep.asleep
        if encoders:
            identity = await encoders.check_tower(staged.tower)
        async with AsyncExitStack() as paused:
            paused.enter_context(self.gate.closed())
            if awake:  # a sleep has done all this, and its requests cannot finish
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.gate.cohort.until_empty(), self._drain_timeout_s)
                await paused.enter_async_context(served.supervisor.ranks)
                paused.callback(loop.resume)
                await loop.pause()
            self.gate.cohort = Cohort()  # those still in preparation find that out when done
            loop.fail_all(cut_off())
            await served.pipeline.load_weights(staged.model, staged.new_tokenizer)
            if encoders:
                encoders.use_tower(staged.tower, identity)
                served.media.weights_digest = staged.tower.weights_digest
            self._serve(replace(served, model=staged.model, input_processor=staged.input_processor))
            self.count += 1
