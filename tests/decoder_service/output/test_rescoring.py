"""`score_token_ids` and `prompt_logprobs` on one real engine. The matrix has them in crowds."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from msgspec.structs import replace

from splitserve import Request, Sampling, StructuredOutputs, join_replies
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from tests.support.adapters import load_encoder
from tests.support.encoders import encoder
from tests.support.engines import chat, running_engine
from tests.support.pictures import picture

CONTEXT = 256
MOST_UNREAD = 4096
PLACEHOLDER = 441  # the tiny model's <image>
QUESTION = chat(picture(0), "Describe this picture at length.", detail="low")


@pytest.fixture(scope="module")
def ask(tiny):
    """Sends requests together, and returns the choices of each."""

    async def start():
        address = await stack.enter_async_context(encoder(load_encoder(tiny, dtype="float32")))
        settings = {"executor": "inproc", "max_model_len": CONTEXT, "kv_cache_tokens": 8192}
        settings["max_unread_tokens"] = MOST_UNREAD
        started = running_engine(tiny, encoder=(address,), dtype="float32", **settings)
        return await stack.enter_async_context(started)

    async def choices(request):
        return join_replies([reply async for reply in engine.generate(request, "test")])

    async def together(requests):
        return await asyncio.gather(*map(choices, requests))

    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        engine = runner.run(start())
        yield lambda *requests: runner.run(together(requests))
        runner.run(stack.aclose())


def sampled(request, **options):
    return replace(request, sampling=Sampling(**{"seed": 1, "logprobs": 2} | options))


def rescoring(request, choices):
    return replace(request, score_token_ids=tuple(choice.token_ids for choice in choices))


def reported(choices):
    return [(c.token_ids, c.logprobs, c.text, c.finish_reason, c.stop_reason) for c in choices]


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 1},
        {"ignore_eos": True},
        {"max_tokens": 70, "temperature": 0.7, "top_k": 9, "repetition_penalty": 1.5},
        {"structured_outputs": StructuredOutputs(regex="[a-z]{3}日本")},
        {"stop_token_ids": tuple(range(100, 200))},
        {"max_tokens": 20, "logit_bias": {PLACEHOLDER: 100}, "skip_special_tokens": False},
    ],
    ids=["one token", "the whole context", "penalties", "to its end", "a stop id", "placeholders"],
)
def test_the_request_that_made_the_answers_rescores_them_to_the_same_replies(ask, options):
    request = sampled(QUESTION, n=3, **options)
    [generated] = ask(request)
    again = rescoring(request, generated)
    warm, cold = ask(again, replace(again, cache_salt=repr(options)))
    assert reported(warm) == reported(cold) == reported(generated)
    assert warm[0].usage == replace(generated[0].usage, cached_tokens=warm[0].usage.cached_tokens)
    assert warm[0].usage.cached_tokens >= warm[0].usage.prompt_tokens - 16 > 0
    assert cold[0].usage.cached_tokens == 0


def test_another_picture_gives_other_scores(ask):
    other = chat(picture(1), QUESTION.messages[0].parts[1], detail="low")
    [one], [two] = ask(*(replace(r, score_token_ids=((50, 51),)) for r in (QUESTION, other)))
    assert one.token_ids == two.token_ids == (50, 51)
    assert [len(entry.top) for entry in one.logprobs] == [0, 0]
    assert one.logprobs[0].logprob != two.logprobs[0].logprob


def test_more_lists_than_slots_with_common_beginnings_each_score_as_alone(ask):
    lists = [(50,) * 40 + (60 + index % 100,) * (1 + index // 100) for index in range(300)]
    [together] = ask(replace(QUESTION, score_token_ids=tuple(lists)))
    assert [choice.token_ids for choice in together] == lists
    for index in (0, 1, 299):
        [[alone]] = ask(replace(QUESTION, score_token_ids=(lists[index],), cache_salt=str(index)))
        assert together[index].logprobs == alone.logprobs


def test_equal_answers_that_are_scored_at_once_leave_no_reader_behind(ask):
    lists = ((50,) * 240,) * (MOST_UNREAD // 240 + 2)
    [choices] = ask(Request(prompt_token_ids=(5, 6), score_token_ids=lists))
    assert [len(choice.logprobs) for choice in choices] == list(map(len, lists))


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(3, 1), (0, 2)])
def test_the_prompt_can_be_scored_beside_the_answers(ask, logprobs, prompt_logprobs):
    options = {"logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
    request = sampled(QUESTION, n=2, max_tokens=5, **options)
    [generated] = ask(request)
    [rescored] = ask(replace(rescoring(request, generated), cache_salt="cold"))
    assert reported(rescored) == reported(generated)
    assert rescored[0].prompt_logprobs == generated[0].prompt_logprobs
    assert {len(entry.top) for entry in rescored[0].prompt_logprobs} == {prompt_logprobs}


def test_scored_prompts_share_their_prefix_whether_they_come_together_or_in_turn(ask):
    def scored(ending, alternatives, salt):
        sampling = Sampling(max_tokens=1, prompt_logprobs=alternatives)
        tokens = (*range(100, 200), ending)
        return Request(prompt_token_ids=tokens, sampling=sampling, cache_salt=salt)

    cases = [(50, 2), (51, 2), (52, 1), (53, 3), (54, 3)]
    alone = ask(*(scored(*case, salt=repr(case)) for case in cases))
    in_turn = [ask(scored(*case, salt="in turn"))[0] for case in cases]
    together = ask(*(scored(*case, salt="together") for case in cases))
    for shared in in_turn, together:
        assert [r.prompt_logprobs for [r] in shared] == [r.prompt_logprobs for [r] in alone]
    # More alternatives than are kept mean a new start.
    assert [reply.usage.cached_tokens for [reply] in in_turn] == [0, 80, 80, 0, 80]
    assert sum(reply.usage.cached_tokens >= 80 for [reply] in together) >= 2


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"score_token_ids": ((5,), ())}, InvalidRequestError, r"score_token_ids\[1\] is empty"),
        ({"score_token_ids": ((5, 10**6),)}, InvalidRequestError, r"id in score_token_ids\[0\]"),
        ({"score_token_ids": ((-1,),)}, InvalidRequestError, "not -1"),
        ({"score_token_ids": ((5,), (5,) * 255)}, ContextLengthError, "255 tokens.*room for 254"),
        ({"score_token_ids": ((5,),) * 5000}, InvalidRequestError, "--max-queued-requests"),
        ({"score_token_ids": ((5,),), "return_digests": True}, InvalidRequestError, "draws none"),
        ({"prompt_token_ids": (5, PLACEHOLDER)}, InvalidRequestError, "Token 1 .* '<image>'"),
        ({"prompt_token_ids": (), "prompt": "a<image>"}, InvalidRequestError, "send messages"),
    ],
)
def test_what_cannot_be_scored_is_refused_with_its_cause(ask, changes, error, cause):
    with pytest.raises(error, match=cause):
        ask(replace(Request(prompt_token_ids=(5, 6)), **changes))
