"""Runs the encoder service."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import NoReturn

from encoder_service.api.servicer import EncoderServicer
from encoder_service.families import check_config
from encoder_service.memory_budget import check_memory_budget
from encoder_service.model import EncoderModel
from encoder_service.observer import EncoderObserver
from encoder_service.profile import TowerProfiler
from encoder_service.regions import Regions
from encoder_service.sleep import EncoderSleep
from encoder_service.update import TowerUpdater
from encoder_service.work_queue import BatchLimits, WorkQueue
from shared import heap
from shared.model.checkpoint import Checkpoint
from shared.ops.tuning import choose_tiles
from shared.serving import listening, rpc
from shared.telemetry import tracing
from splitserve.protocol.records import State
from splitserve.settings import EncoderSettings
from splitserve.v1 import encoder_pb2_grpc

log = logging.getLogger(__name__)

_SERVICE = "splitserve.v1.Encoder"
_LONGEST_STALL_S = 600.0


def run(
    settings: EncoderSettings,
    on_listening: Callable[[str, str], None],
    on_work: Callable[[bool], None] = lambda finished: None,
) -> None:
    """Serve until SIGTERM or SIGINT.

    `on_listening` gets the gRPC address and the HTTP URL once calls can be served. `on_work` gets
    False before a file is touched, and True for each piece that is finished.
    """
    public = not settings.host.startswith("unix:")
    if public:  # fail now, not after a download
        listening.bind(settings.host, settings.grpc_port, "--grpc-port").close()
        listening.bind(settings.host, settings.http_port, "--http-port").close()
        listening.tls_files(settings)

    async def serve_until_signal(model: EncoderModel) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(model, settings, on_work, http=public) as addresses:
            on_listening(*addresses)
            await stop.wait()

    with tracing.exporting("encoder"):
        model = _load(settings)
        with closing(model.device):
            asyncio.run(serve_until_signal(model))


@asynccontextmanager
async def serving(
    model: EncoderModel,
    settings: EncoderSettings,
    on_work: Callable[[bool], None] = lambda finished: None,
    http: bool = False,
) -> AsyncIterator[tuple[str, str]]:
    """Serve on the current loop, at the gRPC address and the HTTP URL that are yielded.

    Without `http` the URL is empty. On exit, open calls get to drain.
    """
    work, regions, draining = WorkQueue(BatchLimits.of(model.batch_rows)), Regions(), False
    sleep, profile = EncoderSleep(model, work), TowerProfiler(model.device, work)
    model_name = next(iter(settings.served_model_name), settings.model)
    observer = EncoderObserver(model_name, lambda: work.backlog_pieces, lambda: sleep.level)

    def state() -> State:
        return "draining" if draining else "sleeping" if sleep.level else "ready"

    server = rpc.create_server(settings, [_SERVICE], lambda name: not name or state() == "ready")
    updater = TowerUpdater(model, sleep)
    parts = model, work, regions, sleep, updater, profile, observer
    servicer = EncoderServicer(*parts, on_work, settings)
    encoder_pb2_grpc.add_EncoderServicer_to_server(servicer, server)
    async with AsyncExitStack() as stack:
        stack.callback(updater.close)
        url = ""
        if http:
            from encoder_service.api.probes import create_app
            from shared.serving.http_server import serving_http

            app = create_app(state, observer.metrics)
            url = await stack.enter_async_context(serving_http(app, settings, settings.http_port))
        address = rpc.listen(server, settings, settings.grpc_port)
        await server.start()
        async with asyncio.TaskGroup() as group:  # if one of these fails, the service ends
            chores = work.run(), regions.run(), sleep.run(), _exit_when_stuck(work)
            tasks = [group.create_task(chore) for chore in chores]
            try:
                yield address, url
            finally:
                draining = True
                await server.stop(settings.drain_timeout)
                if model.device.profiler.running:  # it can end only on the tower's thread
                    await profile.stop()
                for task in tasks:
                    task.cancel()


def _load(settings: EncoderSettings) -> EncoderModel:
    began = time.monotonic()
    check = partial(check_config, quantization=settings.quantization)
    checkpoint = Checkpoint.resolve(settings.model, settings.revision, check)
    log.info("Loading the encoder of %s.", settings.model)
    heap.begin_loading()
    model = EncoderModel.load(checkpoint, settings)
    heap.end_loading()
    check_memory_budget(model)  # on a GPU this runs the largest batch, which shows the shapes
    if not settings.enforce_eager:
        choose_tiles(model.device, model.ops, decoding=False)
    precision = settings.quantization or model.dtype
    log.info("Loaded the encoder in %s, in %.1f s.", precision, time.monotonic() - began)
    return model


async def _exit_when_stuck(work: WorkQueue) -> NoReturn:
    """A stuck thread cannot be stopped, but whoever supervises us replaces a dead process."""
    looks = 0  # it takes two in a row, since a process that was paused seems stalled for a moment
    while looks < 2:
        await asyncio.sleep(_LONGEST_STALL_S / 10)
        looks = looks + 1 if work.stalled_s > _LONGEST_STALL_S else 0
    log.error("Exiting, since one file or layer has taken over %.0f s.", _LONGEST_STALL_S)
    os._exit(1)
