import asyncio

import pytest

from splitserve.protocol.errors import ContextLengthError, StartupError
from tests.support.engines import answer, chat, running_engine

SMALL_CACHE = {"executor": "inproc", "kv_cache_tokens": 64}


def test_with_no_flag_the_context_is_lowered_to_what_the_cache_holds(tiny, caplog):
    async def ask():
        async with running_engine(tiny, **SMALL_CACHE) as engine:
            with pytest.raises(ContextLengthError, match="the context is 64 tokens"):
                await answer(engine, chat("Hello.", max_tokens=64))
            return engine.model_info(), await answer(engine, chat("Hello.", ignore_eos=True))

    info, reply = asyncio.run(ask())
    assert info.max_model_len == len(reply.prompt_token_ids + reply.token_ids) == 64
    assert "lowered from the model's 4096 tokens to the 64" in caplog.text


def test_a_context_that_was_asked_for_is_not_lowered(tiny):
    async def start():
        async with running_engine(tiny, max_model_len=65, **SMALL_CACHE):
            pass

    with pytest.raises(StartupError, match="holds 64 tokens, less than one context of 65"):
        asyncio.run(start())
