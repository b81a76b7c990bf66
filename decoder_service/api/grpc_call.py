"""What every gRPC call goes through."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from decoder_service.api.outcomes import CallerLeftError, logged
from decoder_service.telemetry import Observer
from shared.serving import rpc
from splitserve.protocol.errors import ERROR_CODE, InvalidRequestError, SplitserveError
from splitserve.protocol.request_ids import REQUEST_ID

M = TypeVar("M", bound=Message)


@asynccontextmanager
async def answering(
    call: str, context: rpc.Context, observer: Observer | None = None, level: int = logging.INFO
) -> AsyncIterator[str]:
    """Gives a call its id, its line in the log and, if it fails, its status.

    With an `observer` it is also traced and counted.
    """
    request_id = rpc.request_id_of(context)
    metadata = ((REQUEST_ID, request_id),)
    context.set_trailing_metadata(metadata)
    observed = observer and observer.call(call, context.invocation_metadata() or (), request_id)
    try:
        with observed or nullcontext(), logged(call.rpartition("/")[2], request_id, level):
            try:
                await context.send_initial_metadata(metadata)
                yield request_id
            except grpc.aio.InternalError:  # a write to a call that has just ended
                raise CallerLeftError from None
    except CallerLeftError:
        raise asyncio.CancelledError from None
    except SplitserveError as error:
        if error.code:
            context.set_trailing_metadata((*metadata, (ERROR_CODE, error.code)))
        await rpc.abort(context, error)


def parsed(payload: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(payload)
    except DecodeError:
        raise InvalidRequestError(
            f"The message is not a {kind.__name__}, or has a string that is not UTF-8."
        ) from None
