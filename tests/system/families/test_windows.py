"""Layers with a window let go of what lies behind it, and no bit changes."""

import asyncio

import pytest

from decoder_service.models.cache import layout
from splitserve import join_replies
from tests.support.engines import answer, bits
from tests.support.family_engines import both_services, request_of
from tests.support.media_cases import Case, File

pytestmark = pytest.mark.ci

# Six layers in seven have a window of 40, which the picture's span of 36 lies far past.
CONTEXT = 512
STORY = request_of(
    Case(("123 " * 30, File("image", 1, ((200, 90),)), "456 " * 30)),
    max_tokens=150,
    temperature=1.0,
    seed=1,
    logprobs=1,
)
SETTINGS = {"max_model_len": CONTEXT, "max_num_batched_tokens": 16, "drain_timeout": 0.001}


def test_a_cache_of_under_half_a_context_serves_it_with_the_bits_of_whole_layers(monkeypatch):
    async def in_a_small_cache():
        async with both_services("gemma3", kv_cache_tokens=192, **SETTINGS) as engine:
            stream = engine.generate(STORY, "test")
            first = await anext(stream)
            status = engine.status()
            await engine.sleep(1)
            assert sum(engine.status().waiting.values()) == 1
            await engine.wake(())
            return join_replies([first] + [reply async for reply in stream])[0], status

    async def in_whole_layers():
        async with both_services("gemma3", **SETTINGS) as engine:
            return await answer(engine, STORY), engine.status()

    reply, status = asyncio.run(in_a_small_cache())
    pool, held = status.kv_cache, status.kv_cache_held
    assert len(reply.prompt_token_ids + reply.token_ids) > 2 * 192
    assert pool.total == pool.free + pool.cached + pool.held == 192 // 16
    assert sum(held.values()) == pool.held and 0 < held["sliding_window"] <= 4

    monkeypatch.setattr(layout, "_window", lambda *_: 0)
    expected, status = asyncio.run(in_whole_layers())
    assert status.kv_cache_held.keys() == {"full_attention"}
    assert bits(reply) == bits(expected)
    assert len({digests.logits for digests in reply.digests}) == 150
