"""The decoder service's process: the engine and its two edges, until a signal ends it."""

import asyncio
import signal
from collections.abc import Callable

from decoder_service.api import serving
from decoder_service.async_engine import AsyncEngine
from shared import heap
from shared.telemetry import tracing
from splitserve.settings import DecoderSettings


def run(settings: DecoderSettings, on_listening: Callable[[str, str], None]) -> None:
    """Serves until SIGTERM, which drains first, or SIGINT or a second signal, which do not.

    `on_listening` gets the gRPC address and the HTTP URL, before the model is loaded.
    """
    with tracing.exporting("decoder"):
        asyncio.run(_serve(settings, on_listening))


async def _serve(settings: DecoderSettings, on_listening: Callable[[str, str], None]) -> None:
    engine = AsyncEngine(settings)
    terminated, stop = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(
        signal.SIGTERM, lambda: (stop if terminated.is_set() else terminated).set()
    )

    async def drain() -> None:
        await terminated.wait()
        await engine.drain()

    async with serving(engine, settings) as addresses:
        on_listening(*addresses)
        heap.begin_loading()
        running = asyncio.create_task(engine.run(on_ready=heap.end_loading))
        tasks = [running, asyncio.create_task(drain()), asyncio.create_task(stop.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        if not running.cancelled():
            running.result()  # raises what ended it
