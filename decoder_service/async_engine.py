"""What the gRPC and HTTP edges call. Everything here runs on one event loop."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from itertools import chain
from typing import Literal, NoReturn

from msgspec.structs import replace

from decoder_service.encoder_client import EncoderClient
from decoder_service.engine.aborts import AbortedError, Aborts
from decoder_service.executor import Pipeline
from decoder_service.executor.hosts.group import HostGroup
from decoder_service.preprocess.limiter import RequestLimiter
from decoder_service.preprocess.ranges import check_token_ids
from decoder_service.scheduler.blocks import BlockPool
from decoder_service.scheduler.pages import PagePool
from decoder_service.scheduler.sequence import WaitReason
from decoder_service.startup import Components, start_components
from decoder_service.telemetry import Observer
from decoder_service.update.gate import cut_off
from decoder_service.update.updater import WeightUpdater
from shared.model.fingerprint import fingerprint
from shared.model.paging import CacheKind, Paging
from splitserve.protocol.errors import InvalidRequestError, NotFoundError, UnavailableError
from splitserve.protocol.records import (
    ModelInfo,
    PoolStatus,
    Reply,
    Request,
    State,
    Status,
    TokenizerInfo,
    Trace,
    Usage,
)
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)

_NOT_READY: dict[State, str] = {
    "starting": "The server is starting; try again when /ready says so.",
    "recovering": "The server is restarting its workers; requests wait for them.",
    "draining": "The server is shutting down.",
}
_STUCK = "The engine's step loop is stuck; restart the server."
_ANSWER_PREFIX = re.compile(r"^(chatcmpl-|cmpl-|resp_|msg_)")  # before the request's id


class AsyncEngine:
    def __init__(self, settings: DecoderSettings) -> None:
        self.alive = True
        self._settings = settings
        self._names = settings.served_model_name or (settings.model,)
        self.observer = Observer(self._names[0], self.status)
        self._limiter = RequestLimiter(settings)
        self._aborts = Aborts()
        self._hosts = HostGroup(settings.nnodes)
        self._updater = WeightUpdater(settings, self._hosts, self._started, self._serve)
        self._components: Components | None = None
        self._draining = False

    @property
    def state(self) -> State:
        if self._draining:
            return "draining"
        if self._components is None:
            return "starting"
        if self._components.sleep.asleep:
            return "sleeping"
        return "recovering" if self._components.supervisor.recovering else "ready"

    def unhealthy(self) -> str | None:
        """Why only a restart of the server would help."""
        if not self.alive:
            return "The engine has stopped."
        return _STUCK if self._stuck() else None

    def not_ready(self) -> str | None:
        if self._stuck():
            return _STUCK
        if self.state == "sleeping":
            asleep = " and ".join(self._started().sleep.asleep)
            return f"The server is sleeping ({asleep}); wake it with `splitserve wake`."
        if self.state in ("starting", "recovering") and (missing := self._hosts.missing()):
            return missing
        return _NOT_READY.get(self.state)

    async def run(self, on_ready: Callable[[], None]) -> NoReturn:
        """Starts, and serves until it is cancelled. However it ends, no stream is left waiting."""
        try:
            async with (
                start_components(self._settings, self.observer, self._hosts) as components,
                aclosing(components.input_processor),
                aclosing(self._updater),
            ):
                self._serve(components)
                on_ready()
                log.info("Ready, with the %s kernels.", components.pipeline.workers[0].kernels)
                try:
                    await components.supervisor.run()
                finally:
                    self._draining, self.alive = True, False
                    components.loop.fail_all(UnavailableError("The server has stopped."))
        finally:
            self.alive = False

    async def drain(self) -> None:
        """Refuses new requests, and waits up to --drain-timeout for the open ones."""
        self._draining = True
        await self._let_requests_finish()

    async def sleep(self, level: int) -> None:
        """Refuses new requests. Open ones get --drain-timeout, and the rest wait for the wake."""
        await self._started().sleep.sleep(level, self._let_requests_finish)

    async def wake(self, tags: tuple[str, ...]) -> None:
        await self._started().sleep.wake(tags)

    async def update_weights(self, model: str, revision: str | None = None) -> ModelInfo:
        """New requests wait. Open ones get --drain-timeout, and the rest an UnavailableError."""
        if self.state in ("starting", "draining"):
            raise UnavailableError(self.not_ready())
        await self._updater.update(model, revision)
        return self.model_info()

    def reset_prefix_cache(self) -> None:
        self._started().loop.scheduler.pages.forget()

    def abort(self, ids: Collection[str]) -> tuple[str, ...]:
        """Takes the ids of requests or of their answers, and returns those that were open."""
        if not ids:
            raise InvalidRequestError("request_ids is empty; name the requests to abort.")
        abort = self._aborts.abort
        return tuple(each for each in ids if abort(each) or abort(_ANSWER_PREFIX.sub("", each)))

    async def start_profile(self, kind: Literal["torch", "cuda"]) -> None:
        async with AsyncExitStack() as undo:  # all stages profile, or none
            for stage in self._stages():
                await stage.start_profile(kind)
                undo.push_async_callback(stage.stop_profile)
            undo.pop_all()

    async def stop_profile(self) -> tuple[Trace, ...]:
        traces = await asyncio.gather(*(stage.stop_profile() for stage in self._stages()))
        return tuple(chain.from_iterable(traces))

    async def generate(self, request: Request, request_id: str) -> AsyncGenerator[Reply, None]:
        """Closing the stream, at any point, frees all that the request holds."""
        components, gate = self._accept(request), self._updater.gate
        async with AsyncExitStack() as held:
            timeline = held.enter_context(self.observer.request(request))
            components.input_processor.check(request)
            reserve = held.enter_context(self._limiter.enter(request))
            try:
                with timeline.preparing():
                    async with self._aborts.interrupting(request_id):
                        await gate.until_open()
                        components, cohort = self._started(), held.enter_context(gate.joined())
                        processor, context = components.input_processor, components.model.max_length
                        request = await components.documents.with_pages(request, reserve, context)
                        generation, options = await processor.prepare(request, request_id)
                        if options is not None:
                            await held.enter_async_context(components.pipeline.registered(options))
            except AbortedError:
                for last in _aborted(range(request.choices), request.sampling.seed, Usage(0, 0, 0)):
                    yield replace(last, checkpoint_digest=components.model.checkpoint.digest())
                return
            if not self.alive:
                raise UnavailableError("The server has stopped.")
            if cohort is not gate.cohort:
                raise cut_off()
            log.debug("Queued.", extra={"request_id": request_id})
            self.observer.queued(timeline, generation)
            loop, digest = components.loop, components.model.checkpoint.digest()
            abort = partial(loop.fail, generation, AbortedError())
            held.enter_context(self._aborts.calling(request_id, abort))
            try:
                components.supervisor.check(generation)
                loop.add(generation)
                while (reply := await generation.next_reply()) is not None:
                    yield replace(reply, checkpoint_digest=digest)
            except AbortedError:
                unfinished = [
                    i for i in range(request.choices) if i not in generation.finish_reasons
                ]
                generation.finish_reasons.update(dict.fromkeys(unfinished, "abort"))
                seed = generation.sequences[0].sampler.seed
                for last in _aborted(unfinished, seed, generation.usage):
                    yield replace(last, checkpoint_digest=digest)
            finally:
                loop.remove(generation)

    async def count_tokens(self, request: Request) -> tuple[int, ...]:
        components = self._accept(request)
        with self._limiter.enter(request) as reserve:
            request = await components.documents.with_pages(request, reserve)
            return (await components.input_processor.prompt(request)).tokens

    def detokenize(self, tokens: Collection[int]) -> str:
        """Any thread may call it."""
        components = self._started()
        check_token_ids("tokens", tokens, components.model.spec.vocab_size)
        return components.input_processor.tokenizer.decode(tokens)

    def tokenizer_info(self) -> TokenizerInfo:
        return self._started().input_processor.tokenizer_info

    def model_info(self) -> ModelInfo:
        components = self._started()
        model, digest = components.model, components.model.checkpoint.digest()
        encoder = components.encoders and components.encoders.fingerprint
        parts = components.pipeline.build, encoder or "", components.input_processor.digest
        return ModelInfo(
            names=self._names,
            family=model.spec.family,
            dtype=model.dtype,
            max_model_len=model.max_length,
            vocab_size=model.spec.vocab_size,
            media_kinds=model.spec.media_kinds,
            fingerprint=fingerprint(digest, model.dtype, model.quantization or "", *parts),
            checkpoint_digest=digest,
            quantization=model.quantization or "",
        )

    def status(self) -> Status:
        if (components := self._components) is None:
            return Status(state=self.state, hosts=self._hosts.status())
        scheduler = components.loop.scheduler
        waits, held_back = scheduler.waits(), self._updater.gate.waiting
        waiting = {reason.value: waits[reason] for reason in WaitReason}
        kv_cache, held = _cache_status(scheduler.pages, components.pipeline.paging)
        return Status(
            state=self.state,
            running=len(scheduler.running) - waits[WaitReason.ENCODER],
            waiting=waiting | {"update": held_back} if held_back else waiting,
            preemptions=scheduler.preemptions,
            restarts=components.supervisor.restarts,
            encoders=components.encoders.status() if components.encoders else (),
            workers=components.pipeline.workers,
            kv_cache=kv_cache,
            region=_region_status(scheduler.blocks),
            checkpoint_digest=components.model.checkpoint.digest(),
            weight_updates=self._updater.count,
            updating=self._updater.busy,
            kv_cache_held=held,
            hosts=self._hosts.status(),
        )

    def _accept(self, request: Request) -> Components:
        if self.state not in ("ready", "recovering") or self._stuck():
            raise UnavailableError(self.not_ready())
        if request.model and request.model not in self._names:
            raise NotFoundError(
                f"The model {request.model[:200]!r} is not served here; "
                f"ask for {' or '.join(map(repr, self._names))}, or name none."
            )
        return self._started()

    def _stuck(self) -> bool:
        components = self._components
        return (
            components is not None
            and not components.supervisor.recovering
            and components.loop.watchdog.overdue
        )

    def _serve(self, components: Components) -> None:
        self._components = components

    def _started(self) -> Components:
        if self._components is None:
            raise UnavailableError(_NOT_READY["starting"])
        return self._components

    def _stages(self) -> list[Pipeline | EncoderClient]:
        components = self._started()
        if components.supervisor.recovering:
            raise UnavailableError(self._hosts.missing() or _NOT_READY["recovering"])
        return (
            [components.pipeline, components.encoders]
            if components.encoders
            else [components.pipeline]
        )

    async def _let_requests_finish(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._limiter.until_empty(), self._settings.drain_timeout)


def _aborted(choices: Sequence[int], seed: int | None, usage: Usage) -> Iterator[Reply]:
    for choice in choices:
        last = usage if choice == choices[-1] else None
        yield Reply(index=choice, finish_reason="abort", seed=seed or 0, usage=last)


def _cache_status(pool: PagePool, paging: Paging) -> tuple[PoolStatus, dict[str, int]]:
    """The pool, and its held pages by kind."""
    kinds = CacheKind.FULL, *(cache.kind for cache in paging.sliding)
    counts = *(pool.held_by_kind[kind] for kind in kinds), pool.cached, pool.free
    *held, cached, free = pages = paging.in_whole_pages(counts)
    status = PoolStatus(total=sum(pages), free=free, cached=cached, held=sum(held))
    return status, {kind.value: count for kind, count in zip(kinds, held, strict=True)}


def _region_status(pool: BlockPool) -> PoolStatus:
    return PoolStatus(
        total=pool.total,
        free=pool.free,
        cached=pool.cached,
        held=pool.held,
        quarantined=pool.quarantined,
    )
