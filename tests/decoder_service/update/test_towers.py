"""Encoders that are shared, cannot read the checkpoint, restart or join, around an update."""

import shutil
import tempfile
from contextlib import AsyncExitStack

import pytest

from decoder_service.encoder_client import link
from encoder_service import sleep, update
from shared.model.checkpoint import Checkpoint
from shared.serving import access
from splitserve import InvalidRequestError, UnavailableError
from tests.support.encoders import asynchronous, encoder, until
from tests.support.updates import engine_at, load_tower, served_by, trained

pytestmark = pytest.mark.ci


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(link, "_HANDSHAKE_INTERVAL_S", 0.05)
    monkeypatch.setattr(link, "_TOWER_RETRY_S", 0.1)
    monkeypatch.setattr(sleep, "_RETRY_S", 0.1)


@pytest.fixture
def address():
    """For one encoder after another. `tmp_path` is too long for a unix socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield f"unix:{folder}/encoder"


@pytest.fixture
def on_another_host(monkeypatch, tmp_path):
    """To encoders, every path that a decoder names leads under the folder that is returned."""
    root = tmp_path / "other host"

    class Elsewhere(Checkpoint):
        @classmethod
        def resolve(cls, model, *arguments):
            return Checkpoint.resolve(f"{root}/{model}", *arguments)

    monkeypatch.setattr(update, "Checkpoint", Elsewhere)
    return root


def state_of(engine):
    return engine.status().encoders[0].state


@asynchronous
async def test_a_shared_encoder_keeps_its_tower_even_for_a_decoder_that_sleeps(
    tiny, tmp_path, expected
):
    async with (
        encoder(load_tower(tiny)) as address,
        engine_at(tiny, address) as ours,
        engine_at(tiny, address) as theirs,
    ):
        await ours.update_weights(str(trained(tmp_path, "text")))
        for _ in range(2):
            with pytest.raises(InvalidRequestError, match="served another decoder"):
                await ours.update_weights(str(trained(tmp_path, "both")))
            await theirs.sleep(1)
        await theirs.wake(())
        assert await served_by(ours) == expected["text"]
        assert await served_by(theirs) == expected["start"]


@asynchronous
async def test_only_a_changed_tower_must_be_on_the_encoders_host(
    tiny, tmp_path, expected, on_another_host
):
    folder = tmp_path / "model"
    theirs = on_another_host / folder.relative_to("/")
    async with encoder(load_tower(tiny)) as address, engine_at(tiny, address) as engine:
        await engine.update_weights(str(trained(folder, "text")))
        trained(folder, "both")
        with pytest.raises(InvalidRequestError, match="same path on its host"):
            await engine.update_weights(str(folder))
        trained(theirs, "later")
        with pytest.raises(InvalidRequestError, match="holds another"):
            await engine.update_weights(str(folder))
        assert await served_by(engine) == expected["text"]
        trained(theirs, "both")
        await engine.update_weights(str(folder))
        assert await served_by(engine) == expected["both"]


@pytest.mark.parametrize("flags", [{}, {"admin_key": "theirs"}], ids=["no key", "another key"])
@asynchronous
async def test_an_encoder_beyond_loopback_takes_a_tower_only_with_its_key(
    tiny, tmp_path, monkeypatch, flags
):
    monkeypatch.setattr(access, "is_local", lambda host: False)
    async with (
        encoder(load_tower(tiny), **flags) as address,
        engine_at(tiny, address, admin_key="ours") as engine,
    ):
        await engine.update_weights(str(trained(tmp_path, "text")))
        with pytest.raises(InvalidRequestError, match="same --admin-key"):
            await engine.update_weights(str(trained(tmp_path, "both")))
        assert engine.status().weight_updates == 1


@asynchronous
async def test_whichever_service_restarts_the_encoder_gets_the_decoders_tower(
    tiny, tmp_path, expected, address, monkeypatch
):
    monkeypatch.setattr(sleep, "_USE_LASTS_S", 0.5)
    async with AsyncExitStack() as encoders:
        await encoders.enter_async_context(encoder(load_tower(tiny), host=address))
        async with engine_at(tiny, address) as engine:
            await engine.update_weights(str(trained(tmp_path / "model", "both")))
            shutil.rmtree(tmp_path / "model")
            await encoders.aclose()
            await encoders.enter_async_context(encoder(load_tower(tiny), host=address))
            assert await served_by(engine) == expected["both"]
        async with engine_at(tiny, address) as engine:
            assert await served_by(engine) == expected["start"]


@asynchronous
async def test_an_encoder_that_cannot_find_the_tower_is_refused_until_it_can_or_the_next_comes(
    tiny, tmp_path, expected, address, on_another_host
):
    folder = trained(tmp_path / "model", "both")
    theirs = trained(on_another_host / folder.relative_to("/"), "both")
    async with AsyncExitStack() as encoders:
        await encoders.enter_async_context(encoder(load_tower(tiny), host=address))
        async with engine_at(tiny, address) as engine:

            async def restart_without_the_tower():
                await encoders.aclose()
                shutil.rmtree(theirs)
                await encoders.enter_async_context(encoder(load_tower(tiny), host=address))
                await until(lambda: "cannot read the new tower" in state_of(engine))
                assert state_of(engine).startswith("refused")

            await engine.update_weights(str(folder))
            await restart_without_the_tower()
            trained(theirs, "both")
            assert await served_by(engine) == expected["both"]

            for step in ("later", "start"):  # another tower, and the one that the encoder has
                await restart_without_the_tower()
                trained(theirs, step)
                await engine.update_weights(str(trained(folder, step)))
                assert state_of(engine) == "ready"
                assert await served_by(engine) == expected[step]


@asynchronous
async def test_the_caller_hears_of_a_tower_that_did_not_load(tiny, tmp_path, expected):
    def no_room():
        raise MemoryError

    tower = load_tower(tiny)
    async with encoder(tower) as address, engine_at(tiny, address, encoder_timeout=2) as engine:
        tower.wake = no_room
        with pytest.raises(UnavailableError, match=r"weights are replaced.*has no room"):
            await engine.update_weights(str(trained(tmp_path, "both")))
        del tower.wake
        await until(lambda: state_of(engine) == "ready")
        assert await served_by(engine) == expected["both"]
