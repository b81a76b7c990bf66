"""The edges around an engine that has not started, which no whole server stays in for long."""

import asyncio
import random
import socket
import threading
from contextlib import aclosing

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from decoder_service.api.media_urls import MediaFetcher
from decoder_service.api.request_reader import RequestReader
from splitserve import (
    AsyncClient,
    InvalidRequestError,
    SplitserveError,
    Trace,
    UnavailableError,
)
from splitserve.protocol import wire
from splitserve.protocol.errors import StartupError
from splitserve.settings import DecoderSettings
from splitserve.v1.admin_pb2 import StopProfileRequest
from splitserve.v1.admin_pb2_grpc import AdminStub
from tests.support.calls import CHAT, chat_body, refusal
from tests.support.edges import edges
from tests.support.file_hosts import file_host
from tests.support.pictures import picture


def test_a_starting_server_is_alive_but_not_ready_in_both_protocols():
    async def check():
        async with (
            edges() as (engine, address, http),
            grpc.aio.insecure_channel(address) as channel,
        ):

            async def is_serving(service):
                answer = await HealthStub(channel).Check(HealthCheckRequest(service=service))
                return answer.status == HealthCheckResponse.SERVING

            assert (await http.get("/health")).json() == {"state": "starting"}
            assert "starting" in refusal(await http.get("/ready"), 503)
            assert "starting" in refusal(await http.post(CHAT, json=chat_body("Hi")), 503)
            assert await is_serving("") and not await is_serving("splitserve.v1.Inference")
            async with AsyncClient(address) as client:
                assert (await client.status()).state == "starting"
                with pytest.raises(UnavailableError, match=r"^The server is starting"):
                    await client.ask("Hi")

            assert 'state="starting"} 1' in (await http.get("/metrics")).text

            engine.alive = False
            assert (await http.get("/health")).status_code == 503
            assert not await is_serving("")

    asyncio.run(check())


def test_a_fault_gives_the_caller_an_id_and_the_log_the_details(caplog):
    def broken():
        raise RuntimeError("private details")

    async def errors():
        async with edges() as (engine, address, http), AsyncClient(address) as client:
            engine.model_info = broken
            with pytest.raises(SplitserveError) as caught:
                await client.model_info()
            return str(caught.value), refusal(await http.get("/v1/models"), 500)

    messages = asyncio.run(errors())
    faults = [record for record in caplog.records if record.exc_info]
    for message, fault in zip(messages, faults, strict=True):
        assert fault.request_id in message and "private" not in message
    assert "private details" in caplog.text


def test_a_change_of_state_runs_to_its_end_though_its_caller_leaves(caplog):
    caplog.set_level("INFO")

    async def check():
        begun, allowed, ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def slow_sleep(level):
            begun.set()
            await allowed.wait()
            ended.set()

        async with (
            asyncio.timeout(60),
            edges() as (engine, address, _),
            AsyncClient(address) as client,
        ):
            engine.sleep = slow_sleep
            call = asyncio.create_task(client.sleep())
            await begun.wait()
            call.cancel()
            while "cancelled" not in caplog.text:
                await asyncio.sleep(0.01)
            assert not ended.is_set()
            allowed.set()
            await ended.wait()

    asyncio.run(check())


def test_traces_of_any_size_reach_a_client_with_grpcs_default_limits():
    traces = (Trace("large", random.Random(0).randbytes(9 * 2**20 + 1)), Trace("empty", b""))

    async def stop_profile():
        return traces

    async def check():
        async with (
            edges() as (engine, address, _),
            AsyncClient(address) as client,
            grpc.aio.insecure_channel(address) as default,
        ):
            engine.stop_profile = stop_profile
            assert await client.stop_profile() == traces
            chunks = [chunk async for chunk in AdminStub(default).StopProfile(StopProfileRequest())]
            assert wire.traces_from_proto(chunks) == traces

    asyncio.run(check())


def from_a_page(origin, allowed):
    """The answers to a browser's preflight, which has no key, and to a call with a wrong one."""

    async def run():
        async with edges(allowed_origins=allowed, api_key=("secret",)) as (_, _, http):
            http.headers["origin"] = origin
            wants = {"method": "POST", "headers": "authorization, x-stainless-os"}
            headers = {f"access-control-request-{name}": value for name, value in wants.items()}
            return await http.options(CHAT, headers=headers), await http.post(CHAT)

    return asyncio.run(run())


@pytest.mark.parametrize("allowed", ["https://app.test", "HTTPS://App.test:443/", "*"])
def test_a_page_from_an_allowed_origin_may_call_and_read_errors(allowed):
    preflight, call = from_a_page("https://app.test", ("http://[::1]:5173", allowed))
    assert (preflight.status_code, call.status_code) == (200, 401)
    assert "x-stainless-os" in preflight.headers["access-control-allow-headers"]
    assert "x-request-id" in call.headers["access-control-expose-headers"]
    for answer in (preflight, call):
        assert answer.headers["access-control-allow-origin"] in ("https://app.test", "*")


@pytest.mark.parametrize("allowed", [(), ("https://app.test:8443",)])
def test_no_other_page_may(allowed):
    for answer in from_a_page("https://app.test", allowed):
        assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize("entry", ["app.test", "https://*.test", "https://a.test/chat", '["*"]'])
def test_an_allowed_origin_that_could_match_nothing_stops_the_start(entry):
    with pytest.raises(StartupError, match="--allowed-origins"):
        from_a_page("https://app.test", (entry,))


def test_bodies_with_many_values_keep_no_other_request_waiting():
    async def check():
        stuck = threading.Event()
        async with aclosing(RequestReader(DecoderSettings())) as reader, asyncio.timeout(60):
            heavy = asyncio.gather(
                *(reader.parse(lambda _: stuck.wait(), b"", 10**5) for _ in range(64))
            )
            await asyncio.sleep(0)
            try:
                assert await reader.parse(len, bytes(2**20), 10) == 2**20
            finally:
                stuck.set()
            await heavy

    asyncio.run(check())


def test_an_http_port_in_use_is_named():
    async def start(port):
        async with edges(port):
            pass

    with (
        socket.create_server(("127.0.0.1", 0)) as owner,
        pytest.raises(StartupError, match=r"is in use.*--http-port"),
    ):
        asyncio.run(start(owner.getsockname()[1]))


def test_a_host_allows_all_its_ports_and_another_name_is_not_even_looked_up(monkeypatch):
    lookups = []

    async def fetch(url):
        fetcher = MediaFetcher(["127.0.0.1"])
        try:
            return await fetcher.fetch({"It": url}, lambda size: None, 60)
        finally:
            await fetcher.close()

    with file_host() as host:
        assert asyncio.run(fetch(f"{host.url}/picture/1")) == {"It": picture(1)}
        monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **options: lookups.append(args))
        with pytest.raises(InvalidRequestError, match="--allowed-media-hosts"):
            asyncio.run(fetch(f"http://localhost:{host.server_port}/picture/1"))
        assert (lookups, host.connections) == ([], 1)


@pytest.mark.parametrize("entry", ["", "*", "https://a.test", "a.test,b.test", "a.test:http"])
def test_an_allowed_host_that_could_match_nothing_stops_the_start(entry):
    with pytest.raises(StartupError, match="--allowed-media-hosts"):
        MediaFetcher([entry])
