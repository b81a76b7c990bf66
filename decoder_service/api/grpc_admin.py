"""The `Admin` service. `shared.serving.rpc` has checked the key before a call gets here."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from decoder_service.api.grpc_call import M, answering, parsed
from shared.serving import rpc
from splitserve.protocol import wire
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import ProfileKind
from splitserve.protocol.strict_json import shorten
from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.inference_pb2 import ModelInfo

if TYPE_CHECKING:
    from decoder_service.async_engine import AsyncEngine

T = TypeVar("T")

_LARGEST_REQUEST = 2**20  # room for the ids of a full queue


class Admin:
    def __init__(self, engine: "AsyncEngine") -> None:
        self._engine = engine
        self._changes: set[asyncio.Task[Any]] = set()

    async def get_status(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("GetStatus", context, level=logging.DEBUG):
            return self._status()

    async def sleep(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("Sleep", context):
            request = _small(payload, pb.SleepRequest)
            level = request.level if request.HasField("level") else 1
            await self._to_its_end(self._engine.sleep(level))
            return self._status()

    async def wake(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("Wake", context):
            await self._to_its_end(self._engine.wake(tuple(_small(payload, pb.WakeRequest).tags)))
            return self._status()

    async def start_profile(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("StartProfile", context):
            kind: Any = _small(payload, pb.StartProfileRequest).kind or "torch"
            if kind not in get_args(ProfileKind):
                raise InvalidRequestError(f"kind must be torch or cuda, not '{shorten(kind)}'.")
            await self._to_its_end(self._engine.start_profile(kind))
            return pb.StartProfileReply().SerializeToString()

    async def stop_profile(self, payload: bytes, context: rpc.Context) -> None:
        async with answering("StopProfile", context):
            for chunk in wire.traces_to_proto(await self._to_its_end(self._engine.stop_profile())):
                await context.write(chunk.SerializeToString())

    async def reset_prefix_cache(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("ResetPrefixCache", context):
            self._engine.reset_prefix_cache()
            return self._status()

    async def abort_requests(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("AbortRequests", context):
            aborted = self._engine.abort(_small(payload, pb.RequestIds).request_ids)
            return pb.RequestIds(request_ids=aborted).SerializeToString()

    async def update_weights(self, payload: bytes, context: rpc.Context) -> bytes:
        async with answering("UpdateWeights", context):
            request = _small(payload, pb.UpdateWeightsRequest)
            info = await self._engine.update_weights(request.model, request.revision or None)
            return wire.to_proto(info, ModelInfo).SerializeToString()

    def _status(self) -> bytes:
        return wire.to_proto(self._engine.status(), pb.Status).SerializeToString()

    async def _to_its_end(self, change: Coroutine[Any, Any, T]) -> T:
        """A caller that leaves must not strand some processes asleep and others awake."""
        task = asyncio.create_task(change)
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)


def _small(payload: bytes, kind: type[M]) -> M:
    if len(payload) > _LARGEST_REQUEST:
        raise InvalidRequestError(f"A {kind.__name__} has at most {_LARGEST_REQUEST} bytes.")
    return parsed(payload, kind)
