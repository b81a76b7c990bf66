"""Calls and reasoning from real ranks. The models are random, so only the grammar holds them."""

import asyncio
import json
from collections import Counter

import jsonschema
import openai
import pytest

from splitserve import Message, Request, Sampling, join_replies
from tests.support.calls import user
from tests.support.engines import running_engine
from tests.support.examples import examples, page, run_example
from tests.support.pictures import picture
from tests.support.servers import serve
from tests.support.tool_models import FORMATS, token_ids, tool, tool_model

LOOP, FORCED, REASONING = (code for _, code in examples(page("tools.md")))
WORD = {"type": "string", "maxLength": 4}
POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": -9, "maximum": 99}, "y": WORD},
    "required": ["x"],
    "additionalProperties": False,
}
TOOLS = (
    tool("go", to=POINT, how={"enum": ["fast", 1, None]}),
    tool("go_on", ["ids"], ids={"type": "array", "items": WORD, "maxItems": 2}, at=WORD),
    tool("put", code={"type": "string", "pattern": r"^[a-f]\d$"}, on={"type": "boolean"}),
    tool("say", text={"type": "string"}),  # which a random model seldom ends
)
OPENING = {"gemma4": "<|tool_call>", "llama3_json": "<|python_tag|>"}


@pytest.fixture(scope="module")
def thinker(tiny, tmp_path_factory):
    """Its prompts open the reasoning."""
    folder = tool_model(tiny, tmp_path_factory.mktemp("thinker") / "model", "qwen3_xml")
    with serve(folder, "--executor=inproc") as running:
        yield running, token_ids(folder)


@pytest.mark.ci
@pytest.mark.parametrize("form", FORMATS)
def test_200_seeded_calls_are_valid_or_reported_as_cut_off(form, tiny, tmp_path):
    folder = tool_model(tiny, tmp_path / "model", form)
    ids = token_ids(folder)
    bias = {ids[OPENING.get(form, "<tool_call>")]: 100.0}
    sampling = Sampling(n=200, seed=1, temperature=3.0, max_tokens=100, logit_bias=bias)
    request = Request(
        messages=(Message("user", ("Go.",)),),
        tools=TOOLS,
        parallel_tool_calls=False,
        reasoning_effort="none",
        sampling=sampling,
    )

    async def ask():
        async with running_engine(folder, executor="inproc", dtype="float32") as engine:
            return join_replies([reply async for reply in engine.generate(request, "test")])

    schemas, endings = {each.name: json.loads(each.parameters) for each in TOOLS}, Counter()
    for answer in asyncio.run(ask()):
        [call] = answer.tool_calls
        if call.complete:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
        else:
            assert (answer.finish_reason, len(answer.token_ids)) == ("length", 100)
        assert not answer.text
        endings[call.name if answer.finish_reason == "tool_calls" else answer.finish_reason] += 1
    assert endings.total() == 200
    assert endings.keys() >= {"go", "go_on", "put", "length"}, endings


@pytest.mark.ci
def test_reasoning_and_a_call_stream_to_the_sdk_after_a_result_with_a_picture(thinker):
    server, ids = thinker
    sdk = openai.OpenAI(base_url=f"{server.http_url}/v1", api_key="unused")
    put = {"name": "put", "parameters": json.loads(TOOLS[2].parameters)}
    made = {"id": "c", "type": "function", "function": {"name": "put", "arguments": "{}"}}

    def options(seed):
        result = user(picture(seed)) | {"role": "tool", "tool_call_id": "c"}
        return {
            "model": sdk.models.list().data[0].id,
            "messages": [user("Go."), {"role": "assistant", "tool_calls": [made]}, result],
            "tools": [{"type": "function", "function": put}],
            "tool_choice": {"type": "function", "function": {"name": "put"}},
            "logit_bias": {ids["</think>"]: 4},
            "seed": 1,
        }

    whole = sdk.chat.completions.create(**options(1))
    with sdk.chat.completions.stream(**options(1)) as stream:
        streamed = stream.get_final_completion()
    other = sdk.chat.completions.create(**options(2))

    def parts(answer):
        [choice] = answer.choices
        [call] = choice.message.tool_calls
        return choice.message.reasoning, call.id, call.function.arguments, choice.finish_reason

    assert parts(whole) == parts(streamed) != parts(other)
    reasoning, _, arguments, finish_reason = parts(whole)
    jsonschema.validate(json.loads(arguments), put["parameters"])
    assert reasoning and finish_reason == "tool_calls" and not whole.choices[0].message.content
    usage = whole.usage
    assert 1 < usage.completion_tokens_details.reasoning_tokens < usage.completion_tokens


@pytest.mark.ci
def test_the_example_of_a_loop_uses_the_result(granite, tmp_path):
    assert "17" in run_example("python", LOOP, granite, tmp_path)


def test_the_example_of_a_forced_call_runs_on_a_model_without_tools(server, tmp_path):
    assert "file_photo {'place': '" in run_example("python", FORCED, server, tmp_path)


@pytest.mark.ci
def test_the_example_of_reasoning_ends_with_its_choice(thinker, tmp_path):
    server, ids = thinker
    nudge = f"logit_bias={{{ids['</think>']}: 4}},"  # or a random model would think on and on
    printed = run_example(
        "python", REASONING.replace("seed=1,", f"seed=1, {nudge}"), server, tmp_path
    )
    assert printed.endswith(("reasoning\nyes\n", "reasoning\nno\n"))
