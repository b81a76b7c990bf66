"""Brings up the engine's parts, side by side, and takes them down again."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from decoder_service.background import in_background
from decoder_service.encoder_client import EncoderClient, WantedTower
from decoder_service.engine.loop import StepLoop
from decoder_service.engine.recovery.supervisor import Supervisor
from decoder_service.engine.sleep import SleepController
from decoder_service.engine.watchdog import Watchdog
from decoder_service.executor import HostLostError, Pipeline, create_pipeline
from decoder_service.executor.hosts.executor import leading
from decoder_service.executor.hosts.group import HostGroup
from decoder_service.models.served import BLOCK_ROWS, ServedModel
from decoder_service.preprocess.documents import DocumentProcessor
from decoder_service.preprocess.input_processor import InputProcessor
from decoder_service.preprocess.media import MediaProcessor
from decoder_service.scheduler.blocks import BlockPool, NoRegion
from decoder_service.scheduler.drafts import DraftLimits
from decoder_service.scheduler.scheduler import Scheduler, SchedulerLimits
from decoder_service.telemetry import Observer
from shared.model.snapshot import TOWER_FILES, Files, only
from shared.model.tower_hash import TowerHash
from shared.region import Region
from splitserve.protocol.errors import StartupError, UnavailableError
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)

CPU_ROWS_AT_FULL_RATE = 32  # a longer step is no faster for each row, and only delays the streams
GPU_ROWS_AT_FULL_RATE = 128  # an estimate, which only limits drafts


@dataclass(frozen=True)
class Components:
    model: ServedModel
    input_processor: InputProcessor
    encoders: EncoderClient | None  # None for a model that takes only text
    pipeline: Pipeline
    loop: StepLoop
    supervisor: Supervisor
    sleep: SleepController
    documents: DocumentProcessor
    media: MediaProcessor
    tower_hash: TowerHash  # as at the start; every update has its names and shapes


@asynccontextmanager
async def start_components(
    settings: DecoderSettings, observer: Observer, hosts: HostGroup
) -> AsyncIterator[Components]:
    async with AsyncExitStack() as stack:
        model = await in_background(partial(ServedModel.open, settings))
        region = None
        if model.spec.media_kinds:
            region = Region.create(model.region_geometry(settings))
            stack.callback(region.close)

        executor = None
        if settings.nnodes > 1:
            executor = await stack.enter_async_context(leading(settings, model, hosts))
        pipeline = create_pipeline(
            settings,
            model.checkpoint,
            model.spec,
            dtype=model.dtype,
            max_model_len=model.max_length,
            segment=region.name if region else None,
            eos_tokens=model.eos_tokens,
            executor=executor,
        )
        stack.push_async_callback(pipeline.stop)
        starting = asyncio.create_task(_start_ranks(pipeline, hosts))
        stack.push_async_callback(_cancel, starting)

        await in_background(model.checkpoint.digest)
        tower_hash = await in_background(model.hash_tower)
        encoders = None
        if region:
            wanted = wanted_tower(model, tower_hash, model.files, settings.model)
            encoders = EncoderClient(settings, wanted, model.dtype, region)
            stack.push_async_callback(encoders.stop)
            await encoders.start()
        describe, digest = encoders.describe if encoders else None, tower_hash.hexdigest()
        media_inputs = MediaProcessor(settings, model.spec.media_kinds, digest, describe)
        input_processor = await asyncio.to_thread(InputProcessor, settings, model, media_inputs)
        await starting
        if (context := _context_that_fits(settings, model, pipeline)) < model.max_length:
            model = replace(model, max_length=context)
            input_processor = await asyncio.to_thread(InputProcessor, settings, model, media_inputs)
        if encoders:
            await _meet_encoders(settings, encoders)

        blocks = BlockPool(
            region.geometry.blocks if region else 0, BLOCK_ROWS, region or NoRegion()
        )
        scheduler = Scheduler(_limits(settings, model, pipeline), blocks, observer)
        segment, watchdog = region.name if region else "", Watchdog(settings.step_timeout)
        loop = StepLoop(scheduler, pipeline, encoders, segment, observer, watchdog)
        stack.push_async_callback(loop.stop)
        supervisor = Supervisor(loop, pipeline, hosts, settings.node_timeout)
        sleep = SleepController(loop, pipeline, encoders, supervisor)
        draw = encoders.draw_pages if encoders else None
        documents = DocumentProcessor(settings, model.spec.media_kinds, draw)
        parts = model, input_processor, encoders, pipeline, loop, supervisor, sleep, documents
        yield Components(*parts, media_inputs, tower_hash)


def wanted_tower(
    model: ServedModel, hashed: TowerHash, files: Files, name: str, from_update: bool = False
) -> WantedTower:
    """`name` is the folder or the hub name that was given, and `files` are those found there."""
    checkpoint = model.checkpoint
    on_hub = checkpoint.origin != Path(name).expanduser()
    return WantedTower(
        checkpoint_digest=checkpoint.digest(),
        weights_digest=hashed.hexdigest(),
        files=only(files, *TOWER_FILES),
        model=name if on_hub else str(checkpoint.origin.absolute()),
        revision=checkpoint.origin.name if on_hub else None,  # the cache's folders are commits
        folder=str(checkpoint.folder.absolute()),
        from_update=from_update,
    )


async def _start_ranks(pipeline: Pipeline, hosts: HostGroup) -> None:
    """No request waits yet, so the other hosts may take as long as they need."""
    while True:
        await hosts.until_complete()
        try:
            return await pipeline.start()
        except HostLostError as error:
            log.warning("%s", error)


async def _meet_encoders(settings: DecoderSettings, encoders: EncoderClient) -> None:
    """Those of `serve` start beside us: once ready, we have their fingerprint and their verdict
    on --mm-processor-kwargs. One that comes later ends no stream, and only media requests fail.
    """
    if any(name.startswith("unix:") for name in settings.encoder):
        with suppress(UnavailableError):
            await encoders.wait_for_fingerprint()
    if encoders.options_error:
        raise StartupError(encoders.options_error)


def _context_that_fits(settings: DecoderSettings, model: ServedModel, pipeline: Pipeline) -> int:
    held, context = pipeline.paging.longest(pipeline.kv_pages), model.max_length
    if held >= context:
        return context
    if settings.max_model_len or not held:
        raise StartupError(
            f"The KV cache holds {held} tokens, less than one context of {context}; raise "
            "--kv-cache-tokens or --kv-cache-size, or lower --max-model-len."
        )
    log.warning(
        "The context is lowered from the model's %d tokens to the %d that the KV cache holds. "
        "For more, give the cache more memory; to choose it yourself, set --max-model-len.",
        *(context, held),
    )
    return held


def _limits(settings: DecoderSettings, model: ServedModel, pipeline: Pipeline) -> SchedulerLimits:
    on_cpu, microbatches = pipeline.workers[0].device == "cpu", min(settings.pp, pipeline.depth)
    drafts = None
    if settings.speculate and any(cache.recurrent for cache in pipeline.paging.sliding):
        log.info("Speculation is off, because a recurrent state cannot drop a rejected draft.")
    elif settings.speculate:
        drafts = DraftLimits(
            tokens=settings.speculate,
            full_rate_rows=CPU_ROWS_AT_FULL_RATE if on_cpu else GPU_ROWS_AT_FULL_RATE,
            missed_turn=1 / microbatches if pipeline.depth > 1 else 0.0,
            has_experts=model.spec.experts is not None,
        )
    return SchedulerLimits(
        step_tokens=settings.max_num_batched_tokens,
        sequences=settings.max_num_seqs,
        kv_pages=pipeline.kv_pages,
        paging=pipeline.paging,
        prefix_cache=settings.prefix_cache,
        microbatches=microbatches,
        mixed_prefill_tokens=CPU_ROWS_AT_FULL_RATE if on_cpu else None,
        drafts=drafts,
    )


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
