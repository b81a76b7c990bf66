"""A host other than the first: it joins the leader, and runs ranks for it."""

import asyncio
import logging
import socket
from contextlib import closing
from functools import partial
from typing import NoReturn

import grpc
from msgspec import msgpack

from decoder_service.background import in_background
from decoder_service.executor.hosts.identity import HostIdentity
from decoder_service.executor.hosts.messages import (
    JOIN,
    LINK_OPTIONS,
    READ,
    SERVICE,
    FromLeader,
    Hello,
    UpdateFile,
)
from decoder_service.executor.hosts.relay import Relay
from decoder_service.executor.hosts.weights import FollowerWeights
from decoder_service.models.served import ServedModel
from shared.serving import rpc
from shared.serving.listening import join_address, route_to
from splitserve.protocol.errors import StartupError
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_CONNECT_TIMEOUT_MS = 5000  # by gRPC's 20 s, TCP would be slow to try again after a partition
_REFUSALS = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNAUTHENTICATED,
}


class Follower:
    def __init__(self, settings: DecoderSettings) -> None:
        self._settings = settings
        self._relay: Relay | None = None
        self._last_failure = ""

    async def run(self) -> NoReturn:
        """Calls the leader for as long as it takes, and again whenever the link breaks."""
        settings = self._settings
        trusted = settings.master_ca_file or settings.ssl_certfile
        credentials = rpc.trusting(trusted, "--master-ca-file") if trusted else None
        model = await in_background(partial(ServedModel.open, settings))
        identity = await HostIdentity.of(settings, model)
        with closing(FollowerWeights(model.checkpoint)) as weights:
            while True:
                try:
                    await self._join(credentials, identity, weights)
                    self._note_failure("it ended the call")
                except (OSError, UnicodeError) as error:  # its name may have no address yet
                    self._note_failure(str(error))
                except grpc.aio.AioRpcError as error:
                    if error.code() in _REFUSALS:
                        raise StartupError(f"Host 0 refused this host. {error.details()}") from None
                    self._note_failure(error.details() or error.code().name)
                await asyncio.sleep(_RETRY_S)

    async def drain(self) -> None:
        """The leader may be draining too, and needs these ranks for that."""
        if self._relay is not None:
            await self._relay.until_halted(self._settings.drain_timeout)

    async def _join(
        self,
        credentials: grpc.ChannelCredentials | None,
        identity: HostIdentity,
        weights: FollowerWeights,
    ) -> None:
        settings = self._settings
        own, leader = await in_background(partial(route_to, settings.master_addr))
        options = (
            *LINK_OPTIONS,
            ("grpc.min_reconnect_backoff_ms", _CONNECT_TIMEOUT_MS),
            ("grpc.default_authority", self._leader_name()),  # which its certificate must match
        )
        target = join_address(leader, settings.master_port)
        key = rpc.call_metadata(settings, changes_state=True)
        async with (
            grpc.aio.secure_channel(target, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(target, options)
        ) as channel:
            read: grpc.aio.UnaryStreamMultiCallable[UpdateFile, bytes]
            read = channel.unary_stream(f"/{SERVICE}/{READ}", msgpack.encode)
            join = channel.stream_stream(
                f"/{SERVICE}/{JOIN}", msgpack.encode, msgpack.Decoder(FromLeader).decode
            )
            relay = self._relay = Relay(settings, weights, partial(read, metadata=key))
            relay.outbox.put_nowait(Hello(settings.node_rank, socket.gethostname(), own, *identity))
            await relay.run(join(relay.outgoing(), metadata=key))

    def _note_failure(self, cause: str) -> None:
        """Once for each cause, however long the leader is away."""
        if self._relay is not None and self._relay.was_answered:
            log.warning("Lost host 0 at %s (%s). Calling it again.", self._leader_name(), cause)
        elif cause != self._last_failure:
            log.info(
                "Waiting for host 0 at %s (%s). If it runs, check --master-addr and --master-port, "
                "and with TLS --master-ca-file.",
                *(self._leader_name(), cause),
            )
        self._relay, self._last_failure = None, cause

    def _leader_name(self) -> str:
        return join_address(self._settings.master_addr, self._settings.master_port)
