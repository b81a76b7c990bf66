"""A recurrent state gives the same bits after it was saved, shared, slept on or lost."""

import asyncio
import functools

import psutil
import pytest
from msgspec.structs import replace

from shared.model.paging import STATE_TOKENS
from splitserve import Message, join_replies
from tests.support.engines import answer, bits
from tests.support.family_engines import both_services, request_of
from tests.support.matrix import ALONE, rescoring
from tests.support.media_cases import Case, File
from tests.support.telemetry import Scrape

pytestmark = pytest.mark.ci

FAMILY = "qwen3_5"
# The picture lies across the first saved state, and the answer across the second.
ANSWER_TOKENS = 100
STORY = request_of(
    Case(("123 " * 59, File("image", 1, ((200, 90),)), "456 " * 48)),
    max_tokens=ANSWER_TOKENS,
    temperature=1.0,
    seed=1,
    logprobs=1,
)
CHOICES = replace(STORY, sampling=replace(STORY.sampling, n=3))
SEQUEL = replace(STORY, messages=(*STORY.messages, Message("assistant", ("789 " * 30,))))
SEQUEL = replace(SEQUEL, messages=(*SEQUEL.messages, Message("user", ("And then?",))))


async def choices_of(engine, request):
    return join_replies([reply async for reply in engine.generate(request, "test")])


@functools.cache
def alone():
    """The story's three choices, and the sequel. With one slot, nothing is shared."""

    async def ask():
        async with both_services(FAMILY, max_num_seqs=1, **ALONE) as engine:
            return await choices_of(engine, CHOICES), await answer(engine, SEQUEL)

    stories, sequel = asyncio.run(ask())
    assert 2 * STATE_TOKENS - ANSWER_TOKENS < len(stories[0].prompt_token_ids) < 2 * STATE_TOKENS
    assert len(set(map(bits, stories))) == 3
    return stories, sequel


def test_choices_rescoring_and_later_requests_go_on_from_saved_states():
    stories, sequel = alone()

    async def ask():
        async with both_services(FAMILY) as engine:
            shared = await choices_of(engine, CHOICES)
            scored = await choices_of(engine, replace(rescoring(STORY, stories), cache_salt="cold"))
            return shared, scored, [await answer(engine, SEQUEL) for _ in range(2)]

    shared, scored, sequels = asyncio.run(ask())
    assert list(map(bits, shared)) == list(map(bits, stories))
    assert [each.logprobs for each in scored] == [each.logprobs for each in stories]
    assert list(map(bits, sequels)) == [bits(sequel)] * 2
    assert [each.usage.cached_tokens for each in sequels] == [STATE_TOKENS, 2 * STATE_TOKENS]


def test_an_answer_that_repeats_itself_gets_no_drafts(caplog):
    loop = replace(STORY, sampling=replace(STORY.sampling, allowed_token_ids=(300,)))

    async def ask():
        async with both_services(FAMILY, speculate=4) as engine:
            return await answer(engine, loop), Scrape(engine.observer.metrics.render().decode())

    with caplog.at_level("INFO"):
        reply, scrape = asyncio.run(ask())
    assert reply.token_ids == (300,) * ANSWER_TOKENS
    assert scrape("splitserve_spec_decode_num_draft_tokens_total") == 0
    assert "Speculation is off" in caplog.text


async def interrupted(engine, interrupt):
    """The story's bits, with `interrupt` awaited once it has begun and before it has ended."""
    stream = engine.generate(replace(STORY, cache_salt=interrupt.__name__), "test")
    first = await anext(stream)
    await interrupt()
    return bits(join_replies([first] + [reply async for reply in stream])[0])


@pytest.mark.parametrize("level", [1, 2])
def test_a_stream_goes_on_after_sleep(level):
    stories, _ = alone()

    async def ask():
        async def sleep():
            await engine.sleep(level)
            status = engine.status()
            assert (sum(status.waiting.values()), status.kv_cache.held) == (1, 0)
            await engine.wake(())

        async with both_services(FAMILY, drain_timeout=0.001) as engine:
            return await interrupted(engine, sleep)

    assert asyncio.run(ask()) == bits(stories[0])


@pytest.mark.long
def test_a_stream_goes_on_after_a_rank_is_killed():
    """The first of the two stages holds only states."""
    stories, _ = alone()

    async def ask():
        async def kill():
            status = engine.status()
            assert status.running == 1
            [rank] = (
                child
                for child in psutil.Process().children(recursive=True)
                if child.pid == status.workers[0].pid
            )
            rank.kill()

        async with both_services(FAMILY, executor="process", pp=2) as engine:
            return await interrupted(engine, kill), engine.status().restarts

    assert asyncio.run(ask()) == (bits(stories[0]), 1)
