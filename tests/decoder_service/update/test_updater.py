"""The order of an update, with an engine and an encoder that run in this process."""

import asyncio
import shutil

import pytest

from decoder_service.encoder_client import EncoderClient
from decoder_service.executor import Pipeline
from decoder_service.update.updater import MOST_OPEN_UPDATES
from decoder_service.worker.memory import model_memory
from splitserve import OverloadedError, UnavailableError
from tests.support.encoders import asynchronous, encoder, until
from tests.support.faults import bits, question
from tests.support.updates import (
    QUESTIONS,
    engine_at,
    load_tower,
    replies_to,
    served_by,
    trained,
    whole_server,
)

STORY, PICTURE = QUESTIONS
ENDLESS = question("Go on.", max_tokens=4000)


async def begun(engine, request):
    """Its first reply, and its stream. The request stays open until that is read."""
    stream = engine.generate(request, "begun")
    return await anext(stream), stream


async def rest_of(stream):
    return [reply async for reply in stream]


@pytest.fixture
def held_ranks(monkeypatch):
    """An update waits in front of the ranks, with `entered` set, until `go` is set."""
    entered, go, load = asyncio.Event(), asyncio.Event(), Pipeline.load_weights

    async def held(*arguments):
        entered.set()
        await go.wait()
        await load(*arguments)

    monkeypatch.setattr(Pipeline, "load_weights", held)
    return entered, go


@asynchronous
async def test_an_update_gives_a_fresh_servers_bits_and_touches_only_a_changed_tower(
    tiny, tmp_path, expected
):
    tower = load_tower(tiny)
    async with encoder(tower) as address, engine_at(tiny, address) as engine:
        await served_by(engine)
        adapter, handed_over = tower.adapter, engine.status().encoders[0].region_bytes
        assert (await replies_to(engine, PICTURE))[-1].usage.cached_tokens > 0

        info = await engine.update_weights(str(trained(tmp_path, "text")))
        assert (info.checkpoint_digest, info.fingerprint) == expected["text"][1:]
        assert engine.status().kv_cache.cached == 0
        assert await served_by(engine) == expected["text"]
        assert tower.adapter is adapter and engine.status().encoders[0].region_bytes == handed_over

        for step in ("both", "start"):
            await engine.update_weights(str(trained(tmp_path, step)))
            assert await served_by(engine) == expected[step]
        status = engine.status()
        assert (status.weight_updates, status.updating, status.restarts) == (3, False, 0)
        assert status.checkpoint_digest == expected["start"].checkpoint_digest


@pytest.mark.ci
@asynchronous
async def test_a_sleeping_server_sleeps_on_and_wakes_on_the_new_weights(tmp_path, expected):
    """The trainer saves over the folder that both services started on, and then deletes it."""
    folder = trained(tmp_path / "model", "start")
    async with whole_server(folder) as engine:
        for level, woken, step in [
            (2, (), "text"),
            (1, (), "both"),
            (2, (), "start"),
            (1, (), "text"),
            (2, ("weights",), "later"),
            (1, ("kv_cache",), "both"),
        ]:
            await engine.sleep(level)
            if woken:
                await engine.wake(woken)
            await engine.update_weights(str(trained(folder, step)))
            shutil.rmtree(folder)
            assert engine.state == "sleeping"
            assert engine.status().encoders[0].state == (
                "ready" if "weights" in woken else "sleeping"
            )
            await engine.wake(())
            assert await served_by(engine) == expected[step]
        assert engine.status().restarts == 0


@pytest.mark.ci
@asynchronous
async def test_an_open_request_ends_on_the_old_weights_and_a_new_one_waits_for_the_new(
    tiny, tmp_path, expected
):
    async with whole_server(tiny, drain_timeout=200) as engine:
        first, stream = await begun(engine, STORY)
        update = asyncio.create_task(engine.update_weights(str(trained(tmp_path, "both"))))
        while not engine.status().waiting.get("update"):  # it serves on during the check
            late = asyncio.create_task(replies_to(engine, PICTURE))
            await until(lambda late=late: late.done() or engine.status().waiting.get("update"))
        status = engine.status()
        assert (status.state, status.updating, status.weight_updates) == ("ready", True, 0)

        old = [first, *await rest_of(stream)]
        assert bits(old) == expected["start"].answers[0]
        assert {reply.checkpoint_digest for reply in old} == {expected["start"].checkpoint_digest}
        assert bits(await late) == expected["both"].answers[1]
        await update


@pytest.mark.ci
@pytest.mark.parametrize("asleep", [False, True])
@asynchronous
async def test_a_request_that_outlasts_the_drain_is_told_to_ask_again(
    tiny, tmp_path, expected, asleep
):
    folder = trained(tmp_path, "text")
    async with whole_server(tiny, drain_timeout=0.01, max_model_len=4096) as engine:
        _, stream = await begun(engine, ENDLESS)
        rest = asyncio.create_task(rest_of(stream))
        if asleep:
            await engine.sleep(1)
        await engine.update_weights(str(folder))
        with pytest.raises(UnavailableError, match=r"weights were replaced.*ask again"):
            await rest
        await engine.wake(())
        assert engine.status().kv_cache.held == 0
        assert await served_by(engine) == expected["text"]


@pytest.mark.ci
@asynchronous
async def test_a_request_that_is_still_being_prepared_does_not_cross_an_update(
    tiny, tmp_path, monkeypatch
):
    go, describe = asyncio.Event(), EncoderClient.describe

    async def held(*arguments):
        await go.wait()
        return await describe(*arguments)

    monkeypatch.setattr(EncoderClient, "describe", held)
    async with whole_server(tiny, drain_timeout=0.01) as engine:
        early = asyncio.create_task(replies_to(engine, PICTURE))
        await engine.update_weights(str(trained(tmp_path, "both")))
        go.set()
        with pytest.raises(UnavailableError, match="weights were replaced"):
            await early


@pytest.mark.ci
@asynchronous
async def test_waits_are_bounded_and_an_update_outlives_its_caller(tiny, tmp_path, held_ranks):
    entered, go = held_ranks
    folder = str(trained(tmp_path, "text"))
    async with whole_server(tiny, drain_timeout=0.1, step_timeout=0.2) as engine:
        calls = [
            asyncio.create_task(engine.update_weights(folder)) for _ in range(MOST_OPEN_UPDATES)
        ]
        await entered.wait()
        with pytest.raises(OverloadedError, match="updates are open already"):
            await engine.update_weights(folder)
        with pytest.raises(UnavailableError, match=r"updating its weights for 0\.3 s"):
            await replies_to(engine, STORY)
        for call in calls:
            call.cancel()
        go.set()
        await until(lambda: engine.status().weight_updates == MOST_OPEN_UPDATES)


@pytest.mark.ci
@asynchronous
async def test_files_written_in_place_under_the_ranks_leave_the_earlier_weights(
    tiny, tmp_path, expected, monkeypatch
):
    folder, other = trained(tmp_path / "model", "both"), trained(tmp_path / "other", "later")
    overwrite = model_memory.overwrite_weights

    def copied_over(*arguments):
        shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
        overwrite(*arguments)

    monkeypatch.setattr(model_memory, "overwrite_weights", copied_over)
    async with whole_server(tiny) as engine:
        with pytest.raises(UnavailableError, match="written to while it was read"):
            await engine.update_weights(str(folder))
        assert await served_by(engine) == expected["start"]
        assert engine.status().weight_updates == 0
