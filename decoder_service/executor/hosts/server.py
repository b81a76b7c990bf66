"""The port on which the leader meets its followers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from msgspec import msgpack

from decoder_service.executor.hosts.group import HostGroup
from decoder_service.executor.hosts.identity import HostIdentity
from decoder_service.executor.hosts.link import FollowerLink
from decoder_service.executor.hosts.messages import (
    JOIN,
    LINK_OPTIONS,
    READ,
    SERVICE,
    SILENCE_S,
    FromFollower,
    Hello,
    UpdateFile,
)
from decoder_service.executor.inbox import HostLostError
from shared.serving import rpc
from shared.serving.access import Keys
from shared.serving.listening import bind, is_local, join_address
from splitserve.protocol.errors import InvalidRequestError, NotFoundError, SplitserveError
from splitserve.settings import DecoderSettings

log = logging.getLogger(__name__)

_PART_BYTES = 512 << 10  # copying a larger message would stall the streams


@asynccontextmanager
async def serving_followers(
    settings: DecoderSettings, address: str, group: HostGroup, identity: HostIdentity
) -> AsyncIterator[None]:
    """Listens on `address`, which --master-addr stands for, with the server's key and TLS."""
    servicer = _HostsServicer(Keys(settings), group, identity)
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        JOIN: grpc.stream_stream_rpc_method_handler(
            servicer.join, msgpack.Decoder(FromFollower).decode
        ),
        READ: grpc.unary_stream_rpc_method_handler(
            servicer.read, msgpack.Decoder(UpdateFile).decode
        ),
    }
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=(*LINK_OPTIONS, ("grpc.so_reuseport", 0)),
    )
    bind(address, settings.master_port, "--master-port", "--master-addr").close()
    listening = join_address(address, settings.master_port)
    rpc.add_port(server, listening, settings)
    await server.start()
    log.info("Waiting on %s for the other hosts.", listening)
    if not (settings.admin_key or settings.api_key or is_local(address)):
        log.warning("With no key, anyone who reaches that may join and read the prompts.")
    try:
        yield
    finally:
        await server.stop(None)


class _HostsServicer:
    def __init__(self, keys: Keys, group: HostGroup, identity: HostIdentity) -> None:
        self._keys, self._group, self._identity = keys, group, identity

    async def join(self, messages: AsyncIterator[FromFollower], context: rpc.Context) -> None:
        await self._check_key(context)
        hello = None
        with suppress(TimeoutError):
            hello = await asyncio.wait_for(anext(messages, None), SILENCE_S)
        if not isinstance(hello, Hello):
            return
        link = FollowerLink(hello)
        jobs = self._receive(link, messages), self._send(link, context)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            if refusal := await self._group.admit(link, self._identity):
                await rpc.abort(context, InvalidRequestError(refusal))
            await link.closed.wait()
        except HostLostError:  # while it was admitted
            pass
        finally:
            self._group.remove(link)
            for task in tasks:
                task.cancel()

    async def read(self, wanted: UpdateFile, context: rpc.Context) -> AsyncIterator[bytes]:
        await self._check_key(context)
        files = {each.folder: each.small_files + each.weight_files for each in self._group.updates}
        if wanted.name not in files.get(wanted.folder, ()):
            await rpc.abort(context, NotFoundError("That is no file of the weights in use."))
        with Path(wanted.folder, wanted.name).open("rb") as file:
            while part := await asyncio.to_thread(file.read, _PART_BYTES):
                yield part

    async def _check_key(self, context: rpc.Context) -> None:
        """A follower sees every prompt, so it needs what an admin call does."""
        headers: dict[str, Any] = dict(context.invocation_metadata() or ())
        try:
            self._keys.check(headers.get("authorization"), changes_state=True)
        except SplitserveError as error:
            log.warning("Refused a host at %s, for its key.", context.peer())
            await rpc.abort(context, error)

    async def _receive(self, link: FollowerLink, messages: AsyncIterator[FromFollower]) -> None:
        try:
            with suppress(grpc.aio.BaseError):
                async for message in messages:
                    link.receive(message)
        finally:
            self._group.remove(link)

    async def _send(self, link: FollowerLink, context: rpc.Context) -> None:
        with suppress(grpc.aio.BaseError):
            while True:
                await context.write(await link.outbox.get())
