import asyncio
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from shared.serving import rpc
from shared.serving.listening import bind, tls_files, warn_if_open
from splitserve.protocol.errors import InvalidRequestError, StartupError, error_for_status
from splitserve.settings import DecoderSettings
from tests.support.calls import make_certificate

ADMIN = "splitserve.v1.Admin"


@asynccontextmanager
async def connected(server, handler, options=()):
    calls = dict.fromkeys(("GetStatus", "Sleep"), grpc.unary_unary_rpc_method_handler(handler))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(ADMIN, calls)])
    address = rpc.listen(server, DecoderSettings(), 0)
    await server.start()
    try:
        async with grpc.aio.insecure_channel(address, options) as channel:
            yield channel
    finally:
        await server.stop(0)


async def echo(request, context):
    return request


@pytest.mark.parametrize(
    ("keys", "method", "expected"),  # for no key, "user" and "root"
    [
        ({}, "Sleep", "OK OK OK"),
        ({"api_key": ("user",)}, "Sleep", "UNAUTHENTICATED OK UNAUTHENTICATED"),
        ({"admin_key": "root"}, "Sleep", "UNAUTHENTICATED UNAUTHENTICATED OK"),
        ({"admin_key": "root"}, "GetStatus", "OK OK OK"),
        (
            {"api_key": ("user",), "admin_key": "root"},
            "Sleep",
            "UNAUTHENTICATED PERMISSION_DENIED OK",
        ),
        ({"api_key": ("user",), "admin_key": "root"}, "GetStatus", "UNAUTHENTICATED OK OK"),
    ],
)
def test_changing_state_needs_the_admin_key_where_there_is_one(keys, method, expected):
    async def codes():
        async with connected(rpc.create_server(DecoderSettings(**keys)), echo) as channel:
            call = channel.unary_unary(f"/{ADMIN}/{method}")
            sent = [[], *([("authorization", f"Bearer {key}")] for key in ("user", "root"))]
            return [(await call(b"", metadata=metadata).code()).name for metadata in sent]

    assert asyncio.run(codes()) == expected.split()


def test_pings_that_a_default_server_hangs_up_on_are_welcome():
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]

    async def outcomes():
        done = asyncio.Event()

        async def silent(request, context):
            await done.wait()
            return request

        async with (
            connected(rpc.create_server(DecoderSettings()), silent, pings) as ours,
            connected(grpc.aio.server(), silent, pings) as default,
        ):
            calls = [c.unary_unary(f"/{ADMIN}/Sleep")(b"", timeout=60) for c in (ours, default)]
            control = await calls[1].code()
            await asyncio.sleep(0.3)
            done.set()
            return await calls[0].code(), control

    assert asyncio.run(outcomes()) == (grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE)


def test_an_error_of_any_length_keeps_its_kind():
    async def refuse(request, context):
        await rpc.abort(context, InvalidRequestError("é\ud800" * 50_000))

    async def error():
        async with connected(rpc.create_server(DecoderSettings()), refuse) as channel:
            with pytest.raises(grpc.aio.AioRpcError) as caught:
                await channel.unary_unary(f"/{ADMIN}/Sleep")(b"")
            return error_for_status(caught.value.code().name, caught.value.details())

    raised = asyncio.run(error())
    assert isinstance(raised, InvalidRequestError)
    assert str(raised).startswith("é\\ud800")


def test_a_health_watch_follows_the_service():
    async def statuses():
        serving = set()
        server = rpc.create_server(DecoderSettings(), [ADMIN], serving.__contains__)
        async with connected(server, echo) as channel:
            watch = HealthStub(channel).Watch(HealthCheckRequest(service=ADMIN))
            before = await watch.read()
            serving.add(ADMIN)
            return before.status, (await watch.read()).status

    assert asyncio.run(statuses()) == (HealthCheckResponse.NOT_SERVING, HealthCheckResponse.SERVING)


def test_a_port_in_use_is_named_even_if_its_owner_would_share_it():
    async def listen(port):
        rpc.listen(rpc.create_server(DecoderSettings()), DecoderSettings(), port)

    with (
        socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner,
        pytest.raises(StartupError, match=r"is in use.*--grpc-port"),
    ):
        asyncio.run(listen(owner.getsockname()[1]))


def test_listening_beyond_loopback_with_no_key_is_warned_of(caplog):
    everywhere = SimpleNamespace(getsockname=lambda: ("0.0.0.0", 8000))
    with bind("127.0.0.1", 0, "--http-port") as loopback:
        warn_if_open(loopback, DecoderSettings())
    warn_if_open(everywhere, DecoderSettings(api_key=("key",)))
    assert not caplog.records
    warn_if_open(everywhere, DecoderSettings())
    assert "--api-key" in caplog.text


def test_a_file_that_is_no_certificate_is_named():
    with pytest.raises(StartupError, match="--ssl-certfile"):
        tls_files(DecoderSettings(ssl_certfile=__file__, ssl_keyfile=__file__))
    with pytest.raises(StartupError, match="holds no PEM certificate; check --master-ca-file"):
        rpc.trusting(__file__, "--master-ca-file")


def test_an_encoders_certificate_is_checked_against_the_name_that_was_resolved(tmp_path):
    chain, key = map(str, make_certificate(tmp_path, "DNS:encoder.test"))
    settings = DecoderSettings(ssl_certfile=chain, ssl_keyfile=key, encoder_ca_file=chain)

    async def codes():
        server = rpc.create_server(settings)
        address = rpc.listen(server, settings, 0)
        await server.start()
        found = []
        for name in ("encoder.test:50052", "other.test:50052", None):
            async with rpc.open_channel(address, settings, name) as channel:
                found.append((await HealthStub(channel).Check(HealthCheckRequest()).code()).name)
        await server.stop(0)
        return found

    assert asyncio.run(codes()) == ["OK", "UNAVAILABLE", "UNAVAILABLE"]
