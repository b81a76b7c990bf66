"""The gRPC edge of the encoder. Generated messages stop here."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar, cast, get_args

import grpc
import msgspec

from encoder_service.api.uploads import Request, Uploads
from encoder_service.encoding import Encoding, UnfitGrantError, compute_batch
from encoder_service.media.documents.drawer import PageDrawer
from encoder_service.model import EncoderModel
from encoder_service.observer import METHODS, EncoderObserver
from encoder_service.profile import TowerProfiler
from encoder_service.regions import Regions
from encoder_service.sleep import AsleepError, EncoderSleep
from encoder_service.update import TowerUpdater
from encoder_service.work_queue import Job, WorkQueue
from shared.model.layout import PART_BYTES, Layout, MediaItem
from shared.region import BlocksBusyError, Grant, RevokedError
from shared.serving import rpc
from splitserve.protocol.errors import InvalidRequestError, SplitserveError
from splitserve.protocol.records import ProfileKind, WakeTag
from splitserve.settings import EncoderSettings
from splitserve.v1 import encoder_pb2 as pb

log = logging.getLogger(__name__)

T = TypeVar("T")

_SHORTEST_HEARTBEAT_MS = 10
_LONGEST_DECODER_ID = 64


class _OtherFingerprintError(Exception):
    grpc_status = "FAILED_PRECONDITION"


# What tells a decoder to do something else. Each names its status.
_REFUSALS = (AsleepError, BlocksBusyError, RevokedError, UnfitGrantError, _OtherFingerprintError)


class EncoderServicer:
    def __init__(
        self,
        model: EncoderModel,
        work: WorkQueue,
        regions: Regions,
        sleep: EncoderSleep,
        updater: TowerUpdater,
        profile: TowerProfiler,
        observer: EncoderObserver,
        on_work: Callable[[bool], None],
        settings: EncoderSettings,
    ) -> None:
        self._model, self._work, self._regions = model, work, regions
        self._sleep, self._updater, self._profile = sleep, updater, profile
        self._observer, self._on_work = observer, on_work
        most_bytes = settings.max_request_size
        # Apart, so that a full queue of encodes never keeps a Describe out.
        self._uploads = {method: Uploads(most_bytes) for method in METHODS}
        self._drawer = PageDrawer(settings.max_image_pixels)
        # Beside its decoder, an encoder would give each request a second line in the same log.
        self._log_level = logging.DEBUG if settings.host.startswith("unix:") else logging.INFO

    async def GetEncoderInfo(
        self, request: pb.GetEncoderInfoRequest, context: rpc.Context
    ) -> pb.EncoderInfo:
        decoder_id = request.decoder_id[:_LONGEST_DECODER_ID]
        self._sleep.hear_from(decoder_id, request.in_use, request.sleeping)
        return self._info(options_error=self._options_error(request.options_json))

    async def Describe(
        self, requests: AsyncIterator[pb.DescribeRequest], context: rpc.Context
    ) -> pb.Layout:
        async with self._admitted("Describe", requests, context) as (_, item):
            return pb.Layout(**msgspec.structs.asdict(await self._describe(item)))

    async def Encode(self, requests: AsyncIterator[pb.EncodeRequest], context: rpc.Context) -> None:
        async with self._admitted("Encode", requests, context) as (request, item):
            layout = await self._describe(item)
            self._sleep.require_awake()
            grant = Grant(request.grant.segment, request.grant.number, tuple(request.grant.blocks))
            mapping = self._regions.find(grant.segment)
            encoding = Encoding(self._model, self._observer, item, layout, grant, mapping)
            first, pieces = request.first_piece, len(layout.pieces)
            encoding.check_fit(first)
            with self._observer.queueing() as taken:
                job = Job(
                    name=(grant.segment, grant.number),
                    decode=encoding.decode,
                    compute=partial(compute_batch, self._model),
                    on_taken=taken,
                    priority=request.priority,
                    next_piece=first,
                    pieces=layout.pieces,
                )
                with self._work.queued(job):
                    for index in range(first, pieces):
                        rows = await self._next(job.results, request, pb.EncodeReply, context)
                        await self._acknowledge(index, rows, context)
            fields = {"kind": item.kind, "pieces": pieces - first, "transport": encoding.transport}
            log.log(self._log_level, "Encoded.", extra=fields)

    async def DrawPages(
        self, requests: AsyncIterator[pb.DrawPagesRequest], context: rpc.Context
    ) -> None:
        async with (
            self._admitted("DrawPages", requests, context) as (request, item),
            self._drawer.drawing(item.data) as drawings,
        ):
            done, page_count = 0, 1
            while done < page_count:
                page, page_count = await self._next(drawings, request, pb.DrawPagesReply, context)
                self._sleep.require_awake()
                layout = await self._describe(msgspec.structs.replace(item, data=page))
                for start in range(0, len(page), PART_BYTES):
                    await context.write(pb.DrawPagesReply(data=page[start : start + PART_BYTES]))
                end = pb.PageEnd(page_count=page_count, rows=layout.rows)
                await context.write(pb.DrawPagesReply(end=end))
                done += 1

    async def SetPriority(
        self, request: pb.SetPriorityRequest, context: rpc.Context
    ) -> pb.SetPriorityReply:
        name = request.segment, request.grant_number
        return pb.SetPriorityReply(queued=self._work.set_priority(name, request.priority))

    async def Sleep(self, request: pb.EncoderSleepRequest, context: rpc.Context) -> pb.EncoderInfo:
        level = request.level if request.HasField("level") else 1
        await _require_one_of("level", level, (1, 2), context)
        await _to_its_end(self._sleep.sleep(level), context)
        return self._info()

    async def Wake(self, request: pb.EncoderWakeRequest, context: rpc.Context) -> pb.EncoderInfo:
        for tag in request.tags:
            await _require_one_of("tag", tag, get_args(WakeTag), context)
        if not request.tags or "weights" in request.tags:
            await _to_its_end(self._sleep.wake(), context)
        return self._info()

    async def IdentifyTower(
        self, request: pb.IdentifyTowerRequest, context: rpc.Context
    ) -> pb.IdentifyTowerReply:
        await _to_its_end(self._updater.check_settings(dict(request.files)), context)
        tower_digest, fingerprint = self._model.identity_with(request.weights_digest)
        return pb.IdentifyTowerReply(tower_digest=tower_digest, fingerprint=fingerprint)

    async def UpdateWeights(
        self, request: pb.EncoderUpdateWeightsRequest, context: rpc.Context
    ) -> pb.EncoderInfo:
        sources = (request.model, request.revision or None), (request.folder, None)
        decoder_id = request.decoder_id[:_LONGEST_DECODER_ID]
        update = self._updater.update(request.weights_digest, sources, decoder_id, request.dry_run)
        await _to_its_end(update, context)
        return self._info()

    async def StartProfile(
        self, request: pb.EncoderStartProfileRequest, context: rpc.Context
    ) -> pb.EncoderStartProfileReply:
        kind = request.kind or "torch"
        await _require_one_of("kind", kind, get_args(ProfileKind), context)
        await _to_its_end(self._profile.start(cast(ProfileKind, kind)), context)
        return pb.EncoderStartProfileReply()

    async def StopProfile(self, request: object, context: rpc.Context) -> pb.EncoderTrace:
        trace = await _to_its_end(self._profile.stop(), context)
        return pb.EncoderTrace(data=trace or b"")

    def _info(self, options_error: str = "") -> pb.EncoderInfo:
        return pb.EncoderInfo(
            fingerprint=self._model.fingerprint,
            model_digest=self._model.digest,
            dtype=self._model.dtype,
            pid=os.getpid(),
            backlog_pieces=self._work.backlog_pieces,
            stalled_ms=int(self._work.stalled_s * 1000),
            users=self._sleep.users,
            sleep_level=self._sleep.level,
            wake_failure=self._sleep.failure,
            options_error=options_error,
            draws_pages=True,
            tower_digest=self._model.tower_digest,
            quantization=self._model.settings.quantization or "",
        )

    def _options_error(self, options_json: str) -> str:
        try:
            if options_json and (adapter := self._model.loaded):
                adapter.check_options(_options(options_json))
        except InvalidRequestError as error:
            return str(error)
        return ""

    async def _describe(self, item: MediaItem) -> Layout:
        return await self._work.read_header(partial(self._model.adapter.describe, item))

    async def _next(
        self,
        results: asyncio.Queue[T | Exception],
        request: pb.EncodeRequest | pb.DrawPagesRequest,
        reply: type[pb.EncodeReply | pb.DrawPagesReply],
        context: rpc.Context,
    ) -> T:
        """The next result, with heartbeats to the caller until it comes."""
        heartbeat_s = max(request.heartbeat_ms or 1000, _SHORTEST_HEARTBEAT_MS) / 1000
        while True:
            try:
                async with asyncio.timeout(heartbeat_s):
                    result = await results.get()
            except TimeoutError:
                heartbeat = pb.Heartbeat(stalled_ms=int(self._work.stalled_s * 1000))
                await context.write(reply(heartbeat=heartbeat))
                continue
            if isinstance(result, Exception):
                raise result
            return result

    async def _acknowledge(self, index: int, rows: bytes, context: rpc.Context) -> None:
        self._on_work(True)
        await context.write(pb.EncodeReply(piece=pb.Piece(index=index, rows=rows)))

    @asynccontextmanager
    async def _admitted(
        self,
        method: str,
        requests: AsyncIterator[Request],
        context: rpc.Context,
    ) -> AsyncIterator[tuple[Request, MediaItem]]:
        """Let a call in, and give whatever ends it the status that the proto names."""
        try:
            with self._observer.call(method, context):
                try:
                    async with self._uploads[method].received(requests) as (request, data):
                        yield request, self._item(request, data)
                except (SplitserveError, *_REFUSALS) as error:
                    log.log(self._log_level, "Refused.", extra={"outcome": error.grpc_status})
                    raise
                except grpc.aio.BaseError:  # the caller has left
                    raise
                except Exception:
                    log.exception("An item failed.")
                    raise SplitserveError("The encoder failed; its log has the cause.") from None
        except SplitserveError as error:
            await rpc.abort(context, error)
        except _REFUSALS as error:
            await context.abort(grpc.StatusCode[error.grpc_status], str(error))

    def _item(self, request: Request, data: bytes) -> MediaItem:
        if request.fingerprint != self._model.fingerprint:
            raise _OtherFingerprintError(
                f"This encoder's fingerprint is {self._model.fingerprint}; repeat the handshake."
            )
        self._sleep.require_awake()
        self._on_work(False)
        wire = request.item
        return MediaItem(wire.kind, data, wire.low_detail, _options(wire.options_json))


def _options(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        raise InvalidRequestError("mm_processor_kwargs must be a JSON object.") from None


async def _require_one_of(what: str, given: T, known: tuple[T, ...], context: rpc.Context) -> None:
    if given not in known:
        message = f"There is no {what} {given!r:.40}; use {' or '.join(map(str, known))}."
        await rpc.abort(context, InvalidRequestError(message))


async def _to_its_end(change: Awaitable[T], context: rpc.Context) -> T:
    """A change of state goes on even if its caller leaves."""
    try:
        return await asyncio.shield(change)
    except SplitserveError as error:
        await rpc.abort(context, error)
