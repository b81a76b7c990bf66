"""gRPC set-up for both services: limits, keepalive, keys, health, reflection and TLS."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shared.serving.access import Keys
from shared.serving.listening import bind, join_address, tls_files, warn_if_open
from splitserve.protocol.errors import SplitserveError, StartupError
from splitserve.protocol.request_ids import REQUEST_ID, take_or_make
from splitserve.settings import MIB, DecoderSettings, ServiceSettings

Context = grpc.aio.ServicerContext[Any, Any]
Refuse = Callable[[str, Context, SplitserveError], Awaitable[None]]  # first, the call's full name

_LARGEST_MESSAGE = 2**31 - 1
_LONGEST_DETAILS = 2000  # bytes; escaped, they must fit the 8 KiB of trailers that clients take
_HEALTH_POLL_SECONDS = 0.2
_CHANGES_STATE = {  # in both services
    "AbortRequests",
    "ResetPrefixCache",
    "Sleep",
    "StartProfile",
    "StopProfile",
    "UpdateWeights",
    "Wake",
}


def create_server(
    settings: ServiceSettings,
    services: Sequence[str] = (),
    is_serving: Callable[[str], bool] = lambda service: True,
    refuse: Refuse | None = None,
) -> grpc.aio.Server:
    """A server for `services` (full names), whose servicers the caller adds.

    Health answers with `is_serving(name)`, for those names and for "", the process as a whole.
    `refuse` ends a call that lacks its key.
    """
    server = grpc.aio.server(
        interceptors=[_KeyCheck(Keys(settings), refuse or _refuse)],
        options=[
            ("grpc.so_reuseport", 0),
            # Room above the limit lets a handler refuse by the flag's name, which gRPC cannot.
            (
                "grpc.max_receive_message_length",
                min(2 * settings.max_request_size + MIB, _LARGEST_MESSAGE),
            ),
            # A stream is silent during a long encode, and its client may ping as it likes.
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.keepalive_permit_without_calls", 1),
            # Our own pings find clients that vanished without closing their connection.
            ("grpc.keepalive_time_ms", 60_000),
            ("grpc.keepalive_timeout_ms", 60_000),
            ("grpc.http2.max_pings_without_data", 0),
            # By default gRPC cancels at random in a burst of over 1,000 calls.
            ("grpc.server.max_pending_requests", 16_384),
            ("grpc.server.max_pending_requests_hard_limit", 32_768),
            # And those that wait for 30 s, as in a burst on a busy loop, which takes one at a time.
            ("grpc.server_max_unrequested_time_in_server", 600),
        ],
    )
    health_pb2_grpc.add_HealthServicer_to_server(_Health(("", *services), is_serving), server)
    reflection.enable_server_reflection(
        (*services, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )
    return server


def listen(server: grpc.aio.Server, settings: ServiceSettings, port: int) -> str:
    """Binds the server and returns its address. A `unix:/path` host takes no port and no TLS."""
    try:
        if settings.host.startswith("unix:"):
            server.add_insecure_port(settings.host)
            return settings.host
        # gRPC does not say why a bind failed, so try it first.
        with bind(settings.host, port, "--grpc-port") as probe:
            warn_if_open(probe, settings)
        port = add_port(server, join_address(settings.host, port), settings)
        return join_address(settings.host, port)
    except RuntimeError:
        raise StartupError(
            f"Cannot listen for gRPC on {settings.host}; check --host and --grpc-port."
        ) from None


def add_port(server: grpc.aio.Server, address: str, settings: ServiceSettings) -> int:
    """With TLS, if the service has a certificate. Returns the port."""
    if (tls := tls_files(settings)) is None:
        return server.add_insecure_port(address)
    chain, key = (Path(name).read_bytes() for name in tls)
    return server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))


def open_channel(
    address: str, settings: DecoderSettings, name: str | None = None
) -> grpc.aio.Channel:
    """A decoder's channel to an encoder. Each call passes `metadata=call_metadata(settings)`.

    `name` is the HOST:PORT that `address` was resolved from, which a certificate must match.
    """
    options: list[tuple[str, int | str]] = [
        ("grpc.max_receive_message_length", _LARGEST_MESSAGE),
        ("grpc.enable_http_proxy", 0),
        # A restarted encoder should be found at once; by default the wait grows to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 500),
        ("grpc.dns_min_time_between_resolutions_ms", 1000),
        ("grpc.use_local_subchannel_pool", 1),
    ]
    if settings.encoder_ca_file is None or address.startswith("unix:"):
        return grpc.aio.insecure_channel(address, options)
    if name is not None:
        options.append(("grpc.default_authority", name))
    credentials = trusting(settings.encoder_ca_file, "--encoder-ca-file")
    return grpc.aio.secure_channel(address, credentials, options)


def trusting(ca_file: str, flag: str) -> grpc.ChannelCredentials:
    try:
        ssl.create_default_context(cafile=ca_file)  # gRPC takes any bytes, and never connects
        return grpc.ssl_channel_credentials(Path(ca_file).read_bytes())
    except ssl.SSLError:
        raise StartupError(f"{ca_file} holds no PEM certificate; check {flag}.") from None
    except OSError as error:
        raise StartupError(f"Cannot read {ca_file} ({error.strerror}); check {flag}.") from None


def call_metadata(
    settings: DecoderSettings, *, changes_state: bool = False
) -> tuple[tuple[str, str], ...]:
    """What a decoder presents to those it calls: its first API key, or its admin key if need be."""
    keys = (settings.admin_key,) if changes_state and settings.admin_key else settings.api_key
    return tuple(("authorization", f"Bearer {key}") for key in keys[:1])


def request_id_of(context: Context) -> str:
    """The id that the caller gave, or a new one."""
    return take_or_make(dict(context.invocation_metadata() or ()).get(REQUEST_ID))


async def abort(context: Context, error: SplitserveError) -> NoReturn:
    """Ends a call with the error's status."""
    details = str(error).encode(errors="backslashreplace")[:_LONGEST_DETAILS]
    await context.abort(grpc.StatusCode[error.grpc_status], details.decode(errors="ignore"))


class _KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, keys: Keys, refuse: Refuse) -> None:
        self._keys, self._refuse = keys, refuse

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method = handler_call_details.method
        name = method.rpartition("/")[2]
        if not method.startswith(f"/{health.SERVICE_NAME}/"):
            authorization = dict(handler_call_details.invocation_metadata).get("authorization")
            try:
                self._keys.check(
                    authorization if isinstance(authorization, str) else None,
                    changes_state=name in _CHANGES_STATE,
                    names_path=name == "UpdateWeights",
                )
            except SplitserveError as error:
                return self._refusal(method.lstrip("/"), error)
        return await continuation(handler_call_details)

    def _refusal(self, call: str, error: SplitserveError) -> "grpc.RpcMethodHandler[Any, Any]":
        async def refuse(requests: object, context: Context) -> None:
            await self._refuse(call, context, error)

        # A streaming handler fits every kind of call, and runs before the request is read.
        return grpc.stream_stream_rpc_method_handler(refuse)


async def _refuse(call: str, context: Context, error: SplitserveError) -> None:
    context.set_trailing_metadata([(REQUEST_ID, request_id_of(context))])
    await abort(context, error)


class _Health:
    """grpc.health.v1, asking the service each time so that the answer is never stale."""

    def __init__(self, services: Sequence[str], is_serving: Callable[[str], bool]) -> None:
        self._services = services
        self._is_serving = is_serving

    async def Check(self, request: Any, context: Context) -> Any:
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service.")
        return self._status(request.service)

    async def List(self, request: Any, context: Context) -> Any:
        statuses = {service: self._status(service) for service in self._services}
        return health_pb2.HealthListResponse(statuses=statuses)

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        reported = None
        while True:
            if (status := self._status(request.service)) != reported:
                yield (reported := status)
            await asyncio.sleep(_HEALTH_POLL_SECONDS)

    def _status(self, service: str) -> Any:
        if service not in self._services:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = self._is_serving(service)
        return health_pb2.HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
