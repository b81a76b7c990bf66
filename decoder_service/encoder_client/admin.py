"""The calls that change one encoder's state, and the question that goes before an update."""

from contextlib import suppress
from typing import Any

import grpc

from decoder_service.encoder_client.tower import TowerIdentity, WantedTower
from shared.serving import rpc
from splitserve.protocol.errors import InvalidRequestError, UnavailableError
from splitserve.protocol.records import ProfileKind
from splitserve.settings import DecoderSettings
from splitserve.v1 import encoder_pb2 as pb
from splitserve.v1.encoder_pb2_grpc import EncoderStub

_TIMEOUT_S = 600.0  # a wake may read all the weights from a slow disk
_DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class _DeniedError(UnavailableError):
    pass


class EncoderAdminClient:
    """Each call raises UnavailableError with the cause, or InvalidRequestError for a tower."""

    def __init__(self, address: str, stub: EncoderStub, settings: DecoderSettings) -> None:
        self._address, self._stub = address, stub
        self._metadata = rpc.call_metadata(settings, changes_state=True)
        self._api_metadata = rpc.call_metadata(settings)

    async def sleep(self, level: int) -> None:
        await self._call("sleep", self._stub.Sleep, pb.EncoderSleepRequest(level=level))

    async def wake(self) -> None:
        with suppress(_DeniedError):  # then our handshake wakes it, and a picture waits for that
            await self._call("wake", self._stub.Wake, pb.EncoderWakeRequest())

    async def identify(self, wanted: WantedTower) -> TowerIdentity:
        request = pb.IdentifyTowerRequest(weights_digest=wanted.weights_digest, files=wanted.files)
        reply: pb.IdentifyTowerReply = await self._call_about_tower(
            self._stub.IdentifyTower, request, self._api_metadata
        )
        return TowerIdentity(reply.tower_digest, reply.fingerprint)

    async def update(self, wanted: WantedTower, decoder_id: str, dry_run: bool = False) -> None:
        request = pb.EncoderUpdateWeightsRequest(
            decoder_id=decoder_id,
            weights_digest=wanted.weights_digest,
            model=wanted.model,
            revision=wanted.revision or "",
            folder=wanted.folder,
            dry_run=dry_run,
        )
        await self._call_about_tower(self._stub.UpdateWeights, request, self._metadata)

    async def start_profile(self, kind: ProfileKind) -> None:
        request = pb.EncoderStartProfileRequest(kind=kind)
        await self._call("start a profile", self._stub.StartProfile, request)

    async def stop_profile(self) -> bytes:
        request = pb.EncoderStopProfileRequest()
        trace: pb.EncoderTrace = await self._call("stop a profile", self._stub.StopProfile, request)
        return trace.data

    async def _call(self, what: str, method: Any, request: object) -> Any:
        try:
            return await method(request, timeout=_TIMEOUT_S, metadata=self._metadata)
        except grpc.aio.AioRpcError as failure:
            cannot = f"The encoder at {self._address} cannot {what}."
            if failure.code() in _DENIED:
                raise _DeniedError(f"{cannot} Give it this decoder's --admin-key.") from None
            raise UnavailableError(f"{cannot} {failure.details()}") from None

    async def _call_about_tower(self, method: Any, request: object, metadata: object) -> Any:
        try:
            return await method(request, timeout=_TIMEOUT_S, metadata=metadata)
        except grpc.aio.AioRpcError as failure:
            code, cause = failure.code(), failure.details()
        cannot = f"The encoder at {self._address} cannot take this tower."
        if code in _DENIED:
            cause = "Start it and this decoder with the same --admin-key."
        elif code == grpc.StatusCode.UNIMPLEMENTED:
            cause = "It is of an earlier release; upgrade it."
        elif code != grpc.StatusCode.INVALID_ARGUMENT:
            raise UnavailableError(f"{cannot} {cause}")
        raise InvalidRequestError(f"{cannot} {cause}")
