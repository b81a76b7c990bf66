"""/health follows the step loop: a real engine behind both edges, with a fault put in the loop."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from decoder_service.api import serving
from decoder_service.engine import watchdog
from decoder_service.executor import Pipeline, PipelineError
from decoder_service.scheduler.scheduler import Scheduler
from splitserve import UnavailableError
from splitserve.settings import DecoderSettings
from tests.support.calls import refusal
from tests.support.engines import answer, chat, running_engine

pytestmark = pytest.mark.ci

HALF_LIMIT_S = 1.0
LIMIT_S = 2 * HALF_LIMIT_S
REQUEST = chat("Hi", max_tokens=4, ignore_eos=True)


@pytest.fixture(autouse=True)
def short_margin(monkeypatch):
    monkeypatch.setattr(watchdog, "MARGIN_S", HALF_LIMIT_S)


@asynccontextmanager
async def probed(model):
    """An engine that has answered once, and a call that asks whether it is healthy."""
    async with (
        asyncio.timeout(120),
        running_engine(model, executor="inproc", step_timeout=HALF_LIMIT_S) as engine,
        serving(engine, DecoderSettings(grpc_port=0, http_port=0)) as (address, url),
        httpx.AsyncClient(base_url=url, trust_env=False) as http,
        grpc.aio.insecure_channel(address) as channel,
    ):

        async def is_healthy():
            over_http = (await http.get("/health")).status_code == 200
            status = (await HealthStub(channel).Check(HealthCheckRequest())).status
            assert over_http == (status == HealthCheckResponse.SERVING)
            return over_http

        await answer(engine, REQUEST)
        yield engine, http, is_healthy


def held_back(function, gate):
    async def held(*arguments):
        await gate.wait()
        return await function(*arguments)

    return held


@pytest.mark.parametrize("task", ["planning", "collecting"])
def test_a_stuck_task_fails_health_and_readiness_until_it_goes_on(tiny, monkeypatch, task):
    async def check():
        async with probed(tiny) as (engine, http, is_healthy):
            gate = asyncio.Event()
            news = engine._components.loop._changed
            owner, name = (news, "wait") if task == "planning" else (Pipeline, "result")
            monkeypatch.setattr(owner, name, held_back(getattr(owner, name), gate))
            stalled = asyncio.create_task(answer(engine, REQUEST))
            await asyncio.sleep(2 * LIMIT_S)

            assert not stalled.done() and not await is_healthy()
            for path in ("/health", "/ready"):
                assert "stuck" in refusal(await http.get(path), 503)
            with pytest.raises(UnavailableError, match="stuck"):
                await answer(engine, REQUEST)

            gate.set()
            await stalled
            assert await is_healthy()

    asyncio.run(check())


def test_a_dead_task_fails_health_and_ends_the_streams(tiny, monkeypatch):
    async def check():
        async with probed(tiny) as (engine, _, is_healthy):
            monkeypatch.setattr(Scheduler, "complete", lambda *_: 1 / 0)
            with pytest.raises(UnavailableError, match="stopped"):
                await answer(engine, REQUEST)
            while engine.alive:
                await asyncio.sleep(0.01)
            assert not await is_healthy()

    asyncio.run(check())


def test_idling_slow_steps_and_a_slow_restart_are_healthy(tiny, monkeypatch):
    result = Pipeline.result

    async def slow(pipeline):
        await asyncio.sleep(LIMIT_S / 4)
        return await result(pipeline)

    async def lost(_):
        raise PipelineError("A rank died.")

    async def check():
        async with probed(tiny) as (engine, _, is_healthy):
            await asyncio.sleep(1.25 * LIMIT_S)
            assert await is_healthy()

            gate = asyncio.Event()
            monkeypatch.setattr(Pipeline, "start", held_back(Pipeline.start, gate))
            monkeypatch.setattr(Pipeline, "result", lost)
            running = asyncio.create_task(answer(engine, chat("Hi", max_tokens=6, ignore_eos=True)))
            await asyncio.sleep(1.25 * LIMIT_S)
            assert engine.state == "recovering" and await is_healthy()

            monkeypatch.setattr(Pipeline, "result", slow)
            gate.set()
            while not running.done():  # its steps together take longer than the limit
                assert await is_healthy()
                await asyncio.sleep(0.05)
            await running

    asyncio.run(check())
