"""Scripted answers and failures go through the real edge, and the makers' SDKs read them."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from msgspec.structs import replace
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from splitserve import (
    ContextLengthError,
    InvalidRequestError,
    Message,
    ModelInfo,
    OverloadedError,
    Reply,
    SplitserveError,
    TokenLogprob,
    ToolCall,
    UnavailableError,
    Usage,
    join_replies,
)
from tests.support.calls import CHAT, MESSAGES, RESPONSES, events, named_events
from tests.support.edges import edges

USAGE = Usage(prompt_tokens=5, completion_tokens=9, cached_tokens=2, reasoning_tokens=3)
CALLS = (
    ToolCall("call_a", "weather", '{"city": "Köln\u2028"}', 0, True),
    ToolCall("call_b", "now", "{}", 1, True),
)
FULL = Reply(reasoning="Hm, so.", text="One moment.", tool_calls=CALLS, finish_reason="tool_calls")
HALF_A_CALL = replace(CALLS[0], arguments='{"city": "K', complete=False)
ANSWERS = {
    "full": FULL,
    "calls": Reply(tool_calls=CALLS, finish_reason="tool_calls"),
    "text": Reply(text="Hello.", finish_reason="stop"),
    "nothing": Reply(finish_reason="stop"),
    "cut in reasoning": Reply(reasoning="Hm", finish_reason="length"),
    "cut in a call": Reply(text="So:", tool_calls=(HALF_A_CALL,), finish_reason="length"),
}
HI = [{"role": "user", "content": "Hi"}]
QUESTIONS = {
    CHAT: {"model": "m", "messages": HI},
    RESPONSES: {"model": "m", "input": HI},
    MESSAGES: {"model": "m", "messages": HI, "max_tokens": 9},
}
# The fields that we add to the makers' types.
OURS = {"seed", "system_fingerprint", "checkpoint_digest", "reasoning", "stop_reason"}


def cut_up(answer, seed=0):
    """The answer as a stream. A reply may hold nothing, or the ends of several sections."""
    chance = random.Random(seed)
    steps = [Reply(reasoning=c) for c in answer.reasoning] + [Reply(text=c) for c in answer.text]
    for call in answer.tool_calls:
        deltas = [replace(call, arguments="", complete=False)]
        deltas += [ToolCall(arguments=c, index=call.index) for c in call.arguments]
        deltas += [ToolCall(index=call.index, complete=True)] * call.complete
        steps += [Reply(tool_calls=(delta,)) for delta in deltas]
    steps.append(replace(answer, reasoning="", text="", tool_calls=(), usage=USAGE))
    cuts = [0, *sorted(chance.choices(range(len(steps)), k=chance.randrange(12))), len(steps)]
    replies = [join_replies(steps[a:b] or [Reply()])[0] for a, b in pairwise(cuts)]
    return [replace(replies[0], prompt_token_ids=(1,) * 5), *replies[1:]]


@asynccontextmanager
async def scripted(**flags):
    """The engine answers with `script`, and raises the errors in it."""
    async with edges(**flags) as (engine, _, http):
        url, options = str(http.base_url), {"api_key": "key", "max_retries": 0}
        async with (
            openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as gpt,
            anthropic.AsyncAnthropic(base_url=url, **options) as claude,
        ):
            server = SimpleNamespace(http=http, openai=gpt, anthropic=claude, script=[])

            async def generate(request, request_id):
                server.request = request
                for step in server.script:
                    if isinstance(step, Exception):
                        raise step
                    yield step

            sizes = {"max_model_len": 99, "vocab_size": 9, "media_kinds": ()}
            info = ModelInfo(names=("m",), family="", dtype="", fingerprint="f", **sizes)
            engine.generate, engine.model_info = generate, lambda: info
            yield server


def with_server(**flags):
    """Runs an asynchronous check, whose argument is a scripted server."""

    async def run(check):
        async with scripted(**flags) as server:
            await check(server)

    return lambda check: asyncio.run(run(check))


adapter = cache(pydantic.TypeAdapter)


def valid(kind, value, ours=OURS):
    """The value as the SDK's type, which it fits with no conversion and no unknown field."""

    def unknown(item):
        if isinstance(item, list):
            return {name for each in item for name in unknown(each)}
        if not isinstance(item, pydantic.BaseModel):
            return set()
        return set(item.model_extra) | unknown(list(vars(item).values()))

    parsed = adapter(kind).validate_python(value, strict=True)
    assert unknown(parsed) <= ours
    return parsed


async def whole_and_stream(server, path, **fields):
    body, headers = QUESTIONS[path] | fields, {"x-request-id": "r"}
    whole = await server.http.post(path, json=body, headers=headers)
    stream = await server.http.post(path, json=body | {"stream": True}, headers=headers)
    return whole.json(), (events if path == CHAT else named_events)(stream.text)


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_a_chat_completion_has_the_answer_however_it_is_cut(answer):
    def parts(choice):
        message = choice.message
        calls = [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        return getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason

    calls = [(call.id, call.name, call.arguments) for call in answer.tool_calls]
    expected = answer.reasoning, answer.text, calls, answer.finish_reason

    @with_server()
    async def _(server):
        for seed in range(3):
            server.script = cut_up(answer, seed)
            whole, chunks = await whole_and_stream(server, CHAT)
            whole = valid(ChatCompletion, whole)
            assert whole.usage.completion_tokens_details.reasoning_tokens == 3
            assert parts(whole.choices[0]) == expected
            assert all(valid(ChatCompletionChunk, chunk) for chunk in chunks)
            async with server.openai.chat.completions.stream(**QUESTIONS[CHAT]) as stream:
                await stream.until_done()
            assert parts(stream.current_completion_snapshot.choices[0]) == expected


def test_functions_get_their_call_in_the_older_form():
    @with_server()
    async def _(server):
        server.script = cut_up(Reply(tool_calls=CALLS[:1], finish_reason="tool_calls"))
        question = QUESTIONS[CHAT] | {"functions": [{"name": "weather"}]}
        async with server.openai.chat.completions.stream(**question) as stream:
            streamed = await stream.get_final_completion()
        for answer in (streamed, await server.openai.chat.completions.create(**question)):
            [choice] = answer.choices
            assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
            call = choice.message.function_call
            assert (call.name, call.arguments) == ("weather", CALLS[0].arguments)


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_a_response_is_what_its_events_add_up_to(answer):
    cut_off = answer.finish_reason == "length"
    texts = [answer.reasoning, answer.text, *(call.arguments for call in answer.tool_calls)]
    texts = list(filter(None, texts)) or [""]
    tools = [{"type": "function", "name": "now", "parameters": {"type": "object"}}]

    @with_server()
    async def _(server):
        for seed in range(3):
            server.script = cut_up(answer, seed)
            whole, stream = await whole_and_stream(server, RESPONSES, tools=tools)
            assert stream[-1]["response"] | {"created_at": 0} == whole | {"created_at": 0}
            assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
            done = [event["item"] for event in stream if event["type"].endswith("item.done")]
            assert done == whole["output"]
            whole, stream = valid(Response, whole), [valid(ResponseStreamEvent, e) for e in stream]

            deltas = [event for event in stream if event.type.endswith(".delta")]
            for item, text in zip(whole.output, texts, strict=True):
                assert "".join(event.delta for event in deltas if event.item_id == item.id) == text
                assert (item.arguments if hasattr(item, "name") else item.content[0].text) == text
            status = "incomplete" if cut_off else "completed"
            assert [item.status for item in whole.output] == [
                *["completed"] * len(done[1:]),
                status,
            ]
            assert (whole.status, stream[-1].type) == (status, f"response.{status}")
            assert (whole.incomplete_details is not None) == cut_off
            assert whole.usage.output_tokens_details.reasoning_tokens == 3
            async with server.openai.responses.stream(**QUESTIONS[RESPONSES]) as accumulated:
                assert [event.type async for event in accumulated] == [e.type for e in stream]


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_a_message_is_what_its_events_add_up_to(answer):
    blocks = [{"type": "thinking", "thinking": answer.reasoning, "signature": "unsigned"}]
    blocks = blocks * bool(answer.reasoning)
    if answer.text or not (blocks or answer.tool_calls):
        blocks.append({"type": "text", "text": answer.text})
    for call in answer.tool_calls:
        arguments = json.loads(call.arguments) if call.complete else {}
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
    reason = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}

    @with_server()
    async def _(server):
        for seed in range(3):
            server.script = cut_up(answer, seed)
            whole, stream = await whole_and_stream(server, MESSAGES)
            assert whole["content"] == blocks
            whole = valid(anthropic.types.Message, whole)
            assert whole.stop_reason == reason[answer.finish_reason]
            assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (3, 2)
            stream = [valid(RawMessageStreamEvent, event) for event in stream]
            assert stream[0].message.usage.input_tokens == 5
            ends = [event.index for event in stream if event.type.endswith(("k_start", "k_stop"))]
            assert ends == sorted([*range(len(blocks))] * 2)

            async with server.anthropic.messages.stream(**QUESTIONS[MESSAGES]) as accumulated:
                streamed = await accumulated.get_final_message()
            assert [block.to_dict(exclude_none=True) for block in streamed.content] == blocks
            assert (streamed.stop_reason, streamed.usage) == (whole.stop_reason, whole.usage)


def test_an_answer_that_the_sdk_sends_back_is_the_turn_that_it_was():
    @with_server()
    async def _(server):
        server.script = cut_up(FULL)
        chat, responses = server.openai.chat.completions, server.openai.responses
        messages, turns = server.anthropic.beta.messages, []

        async with chat.stream(**QUESTIONS[CHAT]) as stream:
            [choice] = (await stream.get_final_completion()).choices
        await chat.create(model="m", messages=[*HI, choice.message.model_dump(), *HI])
        turns.append(server.request.messages[1])

        async with responses.stream(**QUESTIONS[RESPONSES]) as stream:
            items = [item.model_dump() for item in (await stream.get_final_response()).output]
        await responses.create(model="m", input=[*HI, *items, *HI])
        turns.append(server.request.messages[1])

        async with messages.stream(**QUESTIONS[MESSAGES]) as stream:
            blocks = [block.model_dump() for block in (await stream.get_final_message()).content]
        history = [*HI, {"role": "assistant", "content": blocks}, *HI]
        await messages.create(model="m", max_tokens=9, messages=history)
        turns.append(server.request.messages[1])

        for turn in turns:
            assert replace(turn, tool_calls=()) == Message(
                "assistant", (FULL.text,), reasoning=FULL.reasoning
            )
            sent = [(call.id, call.name, json.loads(call.arguments)) for call in turn.tool_calls]
            assert sent == [(call.id, call.name, json.loads(call.arguments)) for call in CALLS]


def test_a_response_repeats_its_instructions_and_metadata():
    @with_server()
    async def _(server):
        server.script = cut_up(ANSWERS["text"])
        sent = {"instructions": "Be brief.", "metadata": {"run": "7"}}
        response = await server.openai.responses.create(**QUESTIONS[RESPONSES], **sent)
        assert response.model_dump(include=set(sent)) == sent


def test_a_responses_text_has_the_scores_of_its_own_tokens():
    def token(data, **shown):
        score = TokenLogprob(1, -1.0, 1, data.decode(errors="replace"), data)
        return Reply(logprobs=(score,), **shown)

    @with_server()
    async def _(server):
        server.script = [token(b"Hm", reasoning="Hm"), token(b"\xc3"), token(b"\xa9", text="é")]
        server.script.append(token(b"</s>", finish_reason="stop", usage=USAGE))
        include = ["message.output_text.logprobs"]
        whole, stream = await whole_and_stream(server, RESPONSES, include=include)
        [part] = valid(Response, whole).output[1].content
        assert [score.bytes for score in part.logprobs] == [[0xC3], [0xA9]]
        assert stream[-1]["response"]["output"] == whole["output"]
        assert all(valid(ResponseStreamEvent, event, OURS | {"bytes"}) for event in stream)


def test_a_message_tells_a_stop_sequence_and_a_full_context_from_other_endings():
    @with_server()
    async def _(server):
        async def ending(max_tokens, **last):
            server.script = [Reply(text="a", usage=USAGE, **last)]
            message = await server.anthropic.messages.create(
                model="m", messages=HI, max_tokens=max_tokens
            )
            return message.stop_reason, message.stop_sequence

        assert await ending(9, finish_reason="stop", stop_reason="b") == ("stop_sequence", "b")
        assert await ending(9, finish_reason="stop", stop_reason=7) == ("end_turn", None)
        assert await ending(10, finish_reason="length") == ("model_context_window_exceeded", None)


def test_an_error_before_the_first_token_has_its_status_and_the_dialects_shape():
    errors = {
        InvalidRequestError: "invalid_request_error",
        OverloadedError: "rate_limit_error",
        UnavailableError: "overloaded_error",
        SplitserveError: "api_error",
        ContextLengthError: "invalid_request_error",
    }

    @with_server()
    async def _(server):
        for error, kind in errors.items():
            server.script = [error("No.")]
            with pytest.raises(openai.APIStatusError, match=r"No\.") as caught:
                await server.openai.responses.create(**QUESTIONS[RESPONSES], stream=True)
            assert (caught.value.status_code, caught.value.code) == (error.http_status, error.code)
            with pytest.raises(anthropic.APIStatusError, match=r"No\.") as caught:
                await server.anthropic.messages.create(**QUESTIONS[MESSAGES], stream=True)
            body, answer = valid(ErrorResponse, caught.value.body), caught.value.response
            assert (answer.status_code, body.error.type) == (error.http_status, kind)
            assert body.request_id == caught.value.request_id == answer.headers["x-request-id"]
            assert ("retry-after" in answer.headers) == (error.http_status in (429, 503))
            assert ("prompt is too long" in body.error.message) == (error is ContextLengthError)


def test_the_tool_runner_does_without_the_thread_that_it_asks_for():
    @with_server()
    async def _(server):
        server.script = cut_up(ANSWERS["text"])
        messages = server.anthropic.beta.messages
        answer = await messages.tool_runner(**QUESTIONS[MESSAGES], tools=[]).until_done()
        assert answer.content[0].text == "Hello."
        with pytest.raises(anthropic.BadRequestError, match="thread is not supported"):
            await messages.create(**QUESTIONS[MESSAGES], thread={"type": "create"})


def test_a_route_that_needs_stored_state_says_what_to_do_instead():
    @with_server()
    async def _(server):
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            await server.openai.responses.retrieve("resp_1")
        with pytest.raises(openai.NotFoundError, match="stores no files"):
            await server.openai.files.create(file=b"%PDF", purpose="user_data")
        with pytest.raises(anthropic.NotFoundError, match="splitserve batch") as caught:
            await server.anthropic.messages.batches.retrieve("batch_1")
        assert valid(ErrorResponse, caught.value.body).error.type == "not_found_error"


def test_an_error_in_mid_stream_is_an_event_at_which_the_sdks_raise():
    @with_server()
    async def _(server):
        server.script = [Reply(text="So"), OverloadedError("Too slow.")]
        _, (*before, error, failed) = await whole_and_stream(server, RESPONSES)
        assert valid(ResponseStreamEvent, error, {"error"}).message == "Too slow."
        assert (error["sequence_number"], failed["type"]) == (len(before), "response.failed")
        response = valid(ResponseStreamEvent, failed).response
        assert (response.error.code, response.output_text) == ("rate_limit_exceeded", "So")
        with pytest.raises(openai.APIError, match="Too slow"):
            async with server.openai.responses.stream(**QUESTIONS[RESPONSES]) as stream:
                await stream.until_done()

        _, (*_, error) = await whole_and_stream(server, MESSAGES)
        assert valid(ErrorResponse, error).error.type == "rate_limit_error"
        with pytest.raises(anthropic.APIStatusError, match="Too slow"):
            async with server.anthropic.messages.stream(**QUESTIONS[MESSAGES]) as stream:
                await stream.until_done()


def test_an_aborted_answer_never_passes_for_a_whole_one():
    @with_server()
    async def _(server):
        server.script = [Reply(text="So"), Reply(finish_reason="abort", usage=USAGE)]
        whole, stream = await whole_and_stream(server, RESPONSES)
        assert (whole["status"], stream[-1]["type"]) == ("incomplete", "response.incomplete")
        whole, stream = await whole_and_stream(server, MESSAGES)
        assert whole == stream[-1] and "aborted" in whole["error"]["message"]


def test_a_list_of_prompts_is_never_answered_by_two_sets_of_weights():
    @with_server()
    async def _(server):
        last = Reply(finish_reason="stop", usage=USAGE, checkpoint_digest="a")
        server.script = (replace(last, checkpoint_digest=digest) for digest in "ab")
        answer = await server.http.post("/v1/completions", json={"prompt": ["x", "y"]})
        assert answer.status_code == 503
        server.script = [last]
        answer = await server.http.post("/v1/completions", json={"prompt": ["x", "y"]})
        assert answer.json()["checkpoint_digest"] == "a"


def test_anthropics_sdk_is_let_in_by_its_key_alone():
    @with_server(api_key=("key",))
    async def _(server):
        server.script = cut_up(FULL)
        assert await server.anthropic.messages.create(**QUESTIONS[MESSAGES])
        assert (await server.anthropic.models.list()).data[0].id == "m"
        stranger = server.anthropic.with_options(api_key="other")
        with pytest.raises(anthropic.AuthenticationError, match="--api-key") as caught:
            await stranger.messages.create(**QUESTIONS[MESSAGES])
        assert valid(ErrorResponse, caught.value.body).error.type == "authentication_error"
