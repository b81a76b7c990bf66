"""The calls about a file, on one encoder's link. Generated messages stop here."""

import asyncio
import io
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import grpc
import msgspec

from decoder_service.encoder_client.link import CONNECTING, HUNG, UNREACHABLE, EncoderLink
from decoder_service.encoder_client.priority import Priority
from shared.model.layout import PART_BYTES, DrawnPage, Layout, MediaItem
from shared.region import BlocksBusyError, Grant
from shared.telemetry import tracing
from splitserve.protocol.errors import InvalidRequestError, OverloadedError, SplitserveError
from splitserve.v1 import encoder_pb2 as pb

Upload = pb.DescribeRequest | pb.EncodeRequest | pb.DrawPagesRequest

_END_WAIT_S = 1.0
_NOT_QUEUED_WAIT_S = 0.05


class EncoderRefusedError(Exception):
    """The encoder did not take the call, and another may."""


class EncoderLostError(Exception):
    """The encoder died or hung while it had the call."""


async def describe(link: EncoderLink, item: MediaItem) -> Layout:
    request = pb.DescribeRequest(fingerprint=link.fingerprint, item=_header(item))
    call = link.stub.Describe(timeout=link.timeout_s, metadata=_metadata(link))
    with _translating(link, call):
        await _send(link, call, request, item.data)
        it = await call
    return Layout(
        placeholder=it.placeholder,
        text=it.text,
        row_token=it.row_token,
        row_width=it.row_width,
        pieces=tuple(it.pieces),
        bidirectional=it.bidirectional,
        rotary=tuple(it.rotary),
        advances=tuple(it.advances),
    )


async def encode(
    link: EncoderLink,
    item: MediaItem,
    layout: Layout,
    grant: Grant,
    pieces: range,
    priority: Priority,
) -> AsyncGenerator[bytes, None]:
    """Yields once for each of `pieces`: its rows, or nothing if they are in the region."""
    request = pb.EncodeRequest(
        fingerprint=link.fingerprint,
        item=_header(item),
        grant=pb.Grant(segment=grant.segment, number=grant.number, blocks=grant.blocks),
        first_piece=pieces.start,
        priority=_int64(priority.value),
        heartbeat_ms=_heartbeat_ms(link),
    )
    call = link.stub.Encode(metadata=_metadata(link))
    following = asyncio.create_task(_follow_priority(link, grant, priority, priority.value))
    call.add_done_callback(lambda _: following.cancel())
    with _translating(link, call):
        await _send(link, call, request, item.data)
        for index in pieces:
            reply = await _next_reply(link, call)
            if reply is None or reply.piece.index != index:
                raise SplitserveError(f"The encoder at {link.address} left out a piece.")
            yield reply.piece.rows
        if pieces.stop == len(layout.pieces):  # or the encoder would count the call as cancelled
            with suppress(TimeoutError, grpc.aio.AioRpcError):
                async with asyncio.timeout(_END_WAIT_S):
                    await call.read()


async def draw_pages(link: EncoderLink, item: MediaItem) -> AsyncGenerator[DrawnPage, None]:
    if not link.draws_pages:
        raise InvalidRequestError(
            f"The encoder at {link.address} is of an older release, which reads no documents; "
            "upgrade it, or send each page as a picture."
        )
    request = pb.DrawPagesRequest(
        fingerprint=link.fingerprint, item=_header(item), heartbeat_ms=_heartbeat_ms(link)
    )
    call = link.stub.DrawPages(metadata=_metadata(link))
    with _translating(link, call):
        await _send(link, call, request, item.data)
        file = io.BytesIO()
        while (reply := await _next_reply(link, call)) is not None:
            file.write(reply.data)
            if reply.HasField("end"):
                yield DrawnPage(file.getvalue(), reply.end.rows, reply.end.page_count)
                file = io.BytesIO()


async def _follow_priority(link: EncoderLink, grant: Grant, priority: Priority, told: int) -> None:
    # An older encoder has no such call. If one is lost, the Encode call sees to it.
    with suppress(grpc.aio.AioRpcError):
        while True:
            value = await priority.other_than(told)
            request = pb.SetPriorityRequest(
                segment=grant.segment, grant_number=grant.number, priority=_int64(value)
            )
            reply = await link.stub.SetPriority(
                request, timeout=link.timeout_s, metadata=link.metadata
            )
            if reply.queued:
                told = value
            else:
                await asyncio.sleep(_NOT_QUEUED_WAIT_S)


async def _next_reply(link: EncoderLink, call: Any) -> Any:
    """None at the end. Waits for as long as the encoder shows that it is getting on."""
    while True:
        async with asyncio.timeout(link.timeout_s):
            reply = await call.read()
        if reply is grpc.aio.EOF:
            return None
        if not reply.HasField("heartbeat"):
            return reply
        if reply.heartbeat.stalled_ms > link.timeout_s * 1000:
            raise TimeoutError


async def _send(link: EncoderLink, call: Any, first: Upload, data: bytes) -> None:
    """In parts, since copying a whole video would hold up every stream. Then close our side."""
    # A write fails when the call has ended, and the call's status says why.
    with suppress(grpc.aio.AioRpcError, grpc.aio.InternalError, asyncio.InvalidStateError):
        for start in range(0, len(data) or 1, PART_BYTES):
            request = type(first)() if start else first
            request.item.data = data[start : start + PART_BYTES]
            async with asyncio.timeout(link.timeout_s):
                await call.write(request)
        async with asyncio.timeout(link.timeout_s):
            await call.done_writing()


@contextmanager
def _translating(link: EncoderLink, call: grpc.aio.Call) -> Iterator[None]:
    """Turns what ends the call into our errors, and ends it if we leave first."""
    try:
        yield
    except TimeoutError:
        link.distrust(HUNG)
        raise EncoderLostError from None
    except grpc.aio.AioRpcError as failure:
        raise _meaning(link, failure) from None
    finally:
        call.cancel()


def _meaning(link: EncoderLink, failure: grpc.aio.AioRpcError) -> Exception:
    codes, details = grpc.StatusCode, failure.details() or ""
    match failure.code():
        case codes.INVALID_ARGUMENT:
            return InvalidRequestError(details)
        case codes.RESOURCE_EXHAUSTED if "larger than max" in details:  # gRPC's own refusal
            return InvalidRequestError(
                "The options are too large for the encoder; raise its --max-request-size."
            )
        case codes.RESOURCE_EXHAUSTED:
            return OverloadedError(details)
        case codes.ABORTED:
            return BlocksBusyError(details)
        case codes.FAILED_PRECONDITION | codes.UNAUTHENTICATED | codes.UNIMPLEMENTED:
            link.distrust(CONNECTING)  # it sleeps, or another process has taken over the address
            return EncoderRefusedError()
        case codes.DEADLINE_EXCEEDED:
            link.distrust(HUNG)
            return EncoderLostError()
        case codes.UNAVAILABLE | codes.CANCELLED:
            link.distrust(UNREACHABLE)
            return EncoderLostError()
        case codes.INTERNAL if "from Core" in details:  # how gRPC reports a write that broke off
            link.distrust(UNREACHABLE)
            return EncoderLostError()
    return SplitserveError(f"The encoder at {link.address} failed: {details}")


def _heartbeat_ms(link: EncoderLink) -> int:
    return int(min(link.timeout_s / 4, 1.0) * 1000)


def _int64(number: int) -> int:
    return min(max(number, -(2**63)), 2**63 - 1)


def _metadata(link: EncoderLink) -> tuple[tuple[str, str], ...]:
    return *link.metadata, *tracing.trace_metadata()


def _header(item: MediaItem) -> pb.MediaItem:
    try:
        options = msgspec.json.encode(item.options).decode()
    except (TypeError, ValueError, OverflowError, RecursionError):
        raise InvalidRequestError("mm_processor_kwargs must be valid JSON.") from None
    return pb.MediaItem(
        kind=item.kind, low_detail=item.low_detail, options_json=options, size_bytes=len(item.data)
    )
