import asyncio
import json
import os
import re
import signal

import pytest

from splitserve import StructuredOutputs, join_replies
from tests.support.engines import answer, bits, chat, running_engine
from tests.support.heavy_requests import linked_definitions, terms, wide_object
from tests.support.matrix import ALONE, CONTEXT, SCARCE

PATTERN = r"[a-m ]{20,40}[0-9]"
CONSTRAINTS = (
    StructuredOutputs(regex=PATTERN),
    StructuredOutputs(choice=("the river runs", "the river sleeps", "a stone")),
    StructuredOutputs(json_schema='{"type": "array", "items": {"enum": [1, "a"]}, "minItems": 9}'),
    None,
)


@pytest.mark.ci
def test_constrained_answers_are_exact_under_async_scheduling_pipelining_and_preemption(tiny):
    options = {"temperature": 1.0, "max_tokens": 60, "logprobs": 0}
    requests = [
        chat("Say something.", seed=seed, structured_outputs=constraint, **options)
        for seed in range(4)
        for constraint in CONSTRAINTS
    ]

    async def both():
        async with running_engine(tiny, max_model_len=CONTEXT, **ALONE) as engine:
            alone = [await answer(engine, request) for request in requests]
        async with running_engine(tiny, max_model_len=CONTEXT, pp=2, **SCARCE) as engine:
            crowd = await asyncio.gather(*(answer(engine, request) for request in requests))
            assert engine.status().preemptions
        return alone, crowd

    alone, crowd = asyncio.run(both())
    assert list(map(bits, crowd)) == list(map(bits, alone))
    assert [bool(re.fullmatch(PATTERN, r.text)) for r in alone] == [True, False, False, False] * 4
    assert len({reply.text for reply in alone[::4]}) == 4


@pytest.mark.ci
def test_bulky_options_outlast_a_restart_and_a_sleep(tiny):
    request = chat(
        "Say something.",
        n=3,
        seed=1,
        temperature=1.0,
        max_tokens=150,
        logprobs=0,
        structured_outputs=StructuredOutputs(regex=f"[a-z ]{{500}}({'|'.join(terms(5000))})"),
        bad_words=("a", "the", "zq", *terms(2000)),
        logit_bias=dict.fromkeys(range(0, 400, 7), 2.0),
    )

    async def crash(engine):
        os.kill(engine.status().workers[0].pid, signal.SIGKILL)

    async def nap(engine):
        await engine.sleep(2)
        await engine.wake(())

    async def answers(engine, interruptions):
        replies = []
        async for reply in engine.generate(request, "test"):
            replies.append(reply)
            if len(replies) in interruptions:
                await interruptions[len(replies)](engine)
        return list(map(bits, join_replies(replies)))

    async def scenario():
        async with running_engine(tiny, max_model_len=CONTEXT, drain_timeout=0) as engine:
            calm = await answers(engine, {})
            assert await answers(engine, {20: nap, 100: crash}) == calm
            assert engine.status().restarts == 1

    asyncio.run(scenario())


def post(http, **fields):
    messages = [{"role": "user", "content": "Hello."}]
    return http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 8} | fields)


def test_a_schema_that_overflows_the_compiler_s_stack_is_refused_and_ends_nothing(http):
    refused = post(http, guided_json=linked_definitions(3000))
    assert refused.status_code == 400 and "nests too deeply" in refused.text
    answered = post(http, guided_json=json.dumps(wide_object(2000)), temperature=0)
    assert answered.json()["choices"][0]["message"]["content"].startswith("{")
