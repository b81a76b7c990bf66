"""--mm-processor-kwargs, which only an encoder can check."""

import asyncio
import tempfile

import pytest
from msgspec.structs import replace

from splitserve.protocol.errors import StartupError, UnavailableError
from tests.support.encoders import asynchronous, encoder
from tests.support.engines import answer, chat, running_engine
from tests.support.pictures import picture

WRONG = {"executor": "inproc", "mm_processor_kwargs": {"do_image_splitting": "no"}}
CAUSE = r"--mm-processor-kwargs is wrong: .*Expected `bool.*do_image_splitting"


@asynchronous
async def test_wrong_media_options_end_the_start_beside_a_private_encoder(tiny):
    with tempfile.TemporaryDirectory() as folder:
        async with encoder(host=f"unix:{folder}/encoder") as address:
            with pytest.raises(StartupError, match=CAUSE):
                async with running_engine(tiny, encoder=(address,), **WRONG):
                    pass


@asynchronous
async def test_with_an_encoder_that_comes_later_they_fail_only_what_needs_them(
    tiny, monkeypatch, caplog
):
    async def once_up(name):
        await up.wait()
        return {address}

    up, request = asyncio.Event(), chat(picture(1), max_tokens=1)
    monkeypatch.setattr("decoder_service.encoder_client.addresses.resolve", once_up)
    async with encoder() as address, running_engine(tiny, encoder=(address,), **WRONG) as engine:
        up.set()
        with pytest.raises(UnavailableError, match=CAUSE):
            await answer(engine, request)
        overriding = replace(request, mm_processor_kwargs={"do_image_splitting": False})
        for served in (overriding, chat("Hello", max_tokens=1)):
            assert (await answer(engine, served)).token_ids
    assert caplog.text.count("--mm-processor-kwargs is wrong") == 1
