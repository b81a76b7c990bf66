import pytest

from splitserve import join_replies
from tests.support.encoders import asynchronous
from tests.support.engines import answer, bits, chat, running_engine


@pytest.mark.ci
@asynchronous
async def test_a_sleep_that_begins_with_drafts_in_flight_loses_no_token(tiny):
    mostly_one = {"allowed_token_ids": (300, 301), "logit_bias": {300: 8.0}, "temperature": 2.0}
    request = chat("Go on.", max_tokens=600, seed=1, logprobs=0, **mostly_one)
    async with running_engine(tiny, executor="inproc", drain_timeout=0) as engine:
        undisturbed, scheduler = await answer(engine, request), engine._components.loop.scheduler
        stream = engine.generate(request, "test")
        replies = [await anext(stream)]
        [sequence] = scheduler.running
        while not sequence.awaits_drafts:
            replies.append(await anext(stream))
        await engine.sleep(2)
        assert not sequence.finished and engine.status().kv_cache.held == 0
        await engine.wake(())
        [resumed] = join_replies(replies + [reply async for reply in stream])
    assert bits(resumed) == bits(undisturbed) and set(resumed.token_ids) == {300, 301}
