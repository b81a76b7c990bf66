"""The decoder's process, until a signal ends it: the engine and its edges, or a follower."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from typing import NoReturn

from decoder_service.api import serving
from decoder_service.async_engine import AsyncEngine
from decoder_service.executor.hosts.follower import Follower
from shared import heap
from shared.telemetry import tracing
from splitserve.settings import DecoderSettings


def run(settings: DecoderSettings, on_listening: Callable[[str, str], None]) -> None:
    """Serves until SIGTERM, which drains first, or SIGINT or a second signal, which do not.

    `on_listening` gets the gRPC address and the HTTP URL, before the model is loaded. A host other
    than 0 has neither.
    """
    if settings.node_rank:
        asyncio.run(_follow(settings))
        return
    with tracing.exporting("decoder"):
        asyncio.run(_serve(settings, on_listening))


async def _serve(settings: DecoderSettings, on_listening: Callable[[str, str], None]) -> None:
    engine, signals = AsyncEngine(settings), _Signals()
    async with serving(engine, settings) as addresses:
        on_listening(*addresses)
        heap.begin_loading()
        await signals.end(engine.run(on_ready=heap.end_loading), engine.drain)


async def _follow(settings: DecoderSettings) -> None:
    follower = Follower(settings)
    await _Signals().end(follower.run(), follower.drain)


class _Signals:
    def __init__(self) -> None:
        terminated, stop = self._terminated, self._stop = asyncio.Event(), asyncio.Event()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(
            signal.SIGTERM, lambda: (stop if terminated.is_set() else terminated).set()
        )

    async def end(
        self, service: Coroutine[None, None, NoReturn], drain: Callable[[], Awaitable[None]]
    ) -> None:
        """Runs `service` until they say so, or it fails."""

        async def drain_when_told() -> None:
            await self._terminated.wait()
            await drain()

        running = asyncio.create_task(service)
        tasks = [running, *map(asyncio.create_task, (drain_when_told(), self._stop.wait()))]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if not running.cancelled():
            running.result()  # raises what ended it
