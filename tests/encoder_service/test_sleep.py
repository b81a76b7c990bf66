"""An encoder's sleep, as its decoders drive it."""

import asyncio
import json
import shutil
import tempfile
import weakref

import grpc
import pytest

from decoder_service.encoder_client import link
from decoder_service.worker.messages import MemoryState
from encoder_service import sleep
from encoder_service.model import EncoderModel
from shared.model.checkpoint import Checkpoint
from splitserve.protocol.errors import UnavailableError
from splitserve.settings import EncoderSettings
from splitserve.v1 import encoder_pb2 as pb
from splitserve.v1.encoder_pb2_grpc import EncoderStub
from tests.support.encoders import (
    asynchronous,
    decoder,
    encoder,
    held_encoder,
    item,
    rows_of,
    until,
)
from tests.support.engines import answer, bits, chat, running_engine
from tests.support.pictures import picture


@pytest.fixture(autouse=True)
def _quick_handshakes(monkeypatch):
    monkeypatch.setattr(link, "_HANDSHAKE_INTERVAL_S", 0.02)
    monkeypatch.setattr(sleep, "_RETRY_S", 0.02)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def model(folder):
    return EncoderModel.load(Checkpoint(folder), EncoderSettings(dtype="float32", device="cpu"))


async def met(*decoders):
    await until(lambda: all(one.states() == ["ready"] for one in decoders))


@asynchronous
async def test_level_1_keeps_the_weights_level_2_frees_them_and_neither_changes_a_bit(model):
    expected = rows_of(item(1))
    async with encoder(model) as address, decoder(address) as ours:
        for level in (1, 2):
            assert await ours.encode(item(1)) == expected
            weights = [weakref.ref(weight) for weight in model.adapter.weights()]
            await ours.encoders.sleep(level)
            await ours.encoders.sleep(1)
            await ours.encoders.wake(("kv_cache",))
            assert ours.states() == ["sleeping"]
            assert any(weight() is not None for weight in weights) == (level == 1)
            await ours.encoders.wake(("weights",))
            assert ours.states() == ["ready"]
            await ours.encoders.wake(())
        assert await ours.encode(item(1)) == expected


def move_away(folder):
    folder.rename(folder.with_name("elsewhere"))


def change_a_weight(folder):
    path = next(folder.glob("*.safetensors"))
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def change_the_preprocessing(folder):
    for path in folder.glob("*processor_config.json"):
        saved = json.loads(path.read_text())
        saved.get("image_processor", saved)["image_mean"] = [0.1, 0.2, 0.3]
        path.write_text(json.dumps(saved))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (move_away, "no config.json"),
        (change_a_weight, "has changed"),
        (change_the_preprocessing, "has changed"),
    ],
)
@asynchronous
async def test_a_wake_from_level_2_needs_the_same_checkpoint_and_can_be_retried(
    model, folder, tiny, harm, cause
):
    async with encoder(model) as address, decoder(address) as ours:
        await met(ours)
        harm(folder)
        await ours.encoders.sleep(1)
        await ours.encoders.wake(())
        assert ours.states() == ["ready"]
        await ours.encoders.sleep(2)
        with pytest.raises(UnavailableError, match=f"cannot wake.*{cause}.*{folder}"):
            await ours.encoders.wake(())
        assert model.loaded is None
        shutil.copytree(tiny, folder, dirs_exist_ok=True)
        await ours.encoders.wake(())
        assert await ours.encode(item(1)) == rows_of(item(1))


@asynchronous
async def test_the_ranks_go_back_to_sleep_when_an_encoder_cannot_wake(model, folder, tiny):
    request = chat(picture(1), max_tokens=2)
    async with (
        encoder(model) as address,
        running_engine(tiny, encoder=(address,), dtype="float32", executor="inproc") as engine,
    ):
        before = bits(await answer(engine, request))
        await engine.sleep(2)
        shutil.rmtree(folder)
        with pytest.raises(UnavailableError, match="cannot wake"):
            await engine.wake(())
        assert engine._components.pipeline._held == MemoryState("disk", kv_cache=False)
        shutil.copytree(tiny, folder)
        await engine.wake(())
        assert bits(await answer(engine, request)) == before


@asynchronous
async def test_an_encoder_sleeps_only_when_all_of_its_decoders_do(model):
    async with encoder(model) as address, decoder(address) as first, decoder(address) as second:
        await met(first, second)
        await first.encoders.sleep(2)
        assert first.states() == ["ready"] and model.loaded is not None
        assert await second.encode(item(1)) == rows_of(item(1))
        await second.encoders.sleep(2)
        assert second.states() == ["sleeping"] and model.loaded is None


@asynchronous
async def test_a_decoder_that_was_refused_keeps_no_encoder_awake(model):
    async with (
        encoder(model) as address,
        decoder(address) as ours,
        decoder(address, dtype="bfloat16") as unfit,
    ):
        await met(ours)
        await until(lambda: "refused" in unfit.states()[0])
        await ours.encoders.sleep(1)
        assert ours.states() == ["sleeping"]


@asynchronous
async def test_a_decoder_that_arrives_wakes_the_encoder_which_sleeps_again_when_it_has_left(
    model, folder, tiny, monkeypatch
):
    async with encoder(model, admin_key="k") as address, decoder(address, admin_key="k") as ours:
        await met(ours)
        await ours.encoders.sleep(2)
        move_away(folder)
        async with decoder(address) as newcomer:
            waiting = asyncio.create_task(newcomer.encode(item(1)))
            await until(lambda: "cannot wake" in newcomer.encoders.not_ready())
            shutil.copytree(tiny, folder)
            assert await waiting == rows_of(item(1))
            await met(ours)
            monkeypatch.setattr(sleep, "_USE_LASTS_S", 0.0)
            await until(lambda: model.loaded is None)


@asynchronous
async def test_an_encoder_that_restarts_in_a_sleep_is_put_back_and_a_dead_one_stops_no_wake(model):
    with tempfile.TemporaryDirectory() as sockets:
        address = f"unix:{sockets}/encoder"
        async with decoder(address) as ours:
            async with encoder(model, host=address):
                await met(ours)
                await ours.encoders.sleep(2)
            model.wake()
            async with encoder(model, host=address):
                await until(lambda: model.loaded is None)
            await ours.encoders.wake(())
            async with encoder(host=address):
                assert await ours.encode(item(1)) == rows_of(item(1))


@asynchronous
async def test_an_item_that_a_sleep_interrupts_is_held_for_any_time_and_goes_on_at_the_wake():
    async with held_encoder() as (address, tower), decoder(address) as ours:
        waiting = asyncio.create_task(ours.encode(item(1)))
        await until(lambda: tower.entered)
        falling_asleep = asyncio.create_task(ours.encoders.sleep(1))
        await until(lambda: ours.states() != ["ready"])
        assert not falling_asleep.done(), "the tower still has a piece"
        tower.let()
        await falling_asleep
        settings = ours.encoders._pool._settings
        object.__setattr__(settings, "encoder_timeout", 0.01)
        ours.encoders._pool._notify()
        assert (await asyncio.wait([waiting], timeout=0.4))[1] and len(tower.entered) == 1
        object.__setattr__(settings, "encoder_timeout", 60)
        await ours.encoders.wake(())
        assert await waiting == rows_of(item(1))


@asynchronous
async def test_calls_that_change_state_need_the_admin_key(model):
    keys = {"api_key": ("user",), "admin_key": "admin"}
    async with encoder(model, **keys) as address:
        async with grpc.aio.insecure_channel(address) as channel:
            for method in ("Sleep", "Wake", "StartProfile", "StopProfile"):
                call = channel.unary_unary(f"/splitserve.v1.Encoder/{method}")
                with pytest.raises(grpc.aio.AioRpcError) as refusal:
                    await call(b"", metadata=[("authorization", "Bearer user")])
                assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED
        async with decoder(address, api_key=("user",)) as plain, decoder(address, **keys) as ours:
            await met(plain, ours)
            await ours.encoders.sleep(1)
            with pytest.raises(UnavailableError, match=r"cannot sleep.*--admin-key"):
                await plain.encoders.sleep(1)
            await until(lambda: plain.states() == ["sleeping"])
            await plain.encoders.wake(())
            assert await plain.encode(item(1)) == rows_of(item(1))


@asynchronous
async def test_an_unknown_level_tag_or_kind_is_refused_and_changes_nothing(model):
    async with encoder(model) as address, grpc.aio.insecure_channel(address) as channel:
        stub = EncoderStub(channel)
        for method, request, known in [
            (stub.Sleep, pb.EncoderSleepRequest(level=0), "1 or 2"),
            (stub.Wake, pb.EncoderWakeRequest(tags=["all"]), "weights or kv_cache"),
            (stub.StartProfile, pb.EncoderStartProfileRequest(kind="perf"), "torch or cuda"),
        ]:
            with pytest.raises(grpc.aio.AioRpcError, match=known) as refusal:
                await method(request)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert (await stub.GetEncoderInfo(pb.GetEncoderInfoRequest())).sleep_level == 0
