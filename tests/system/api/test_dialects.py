"""Chat completions, Responses and Messages on a real engine, beside gRPC."""

import base64
import json

import httpx
import pytest
from msgspec.structs import replace

from splitserve import (
    Document,
    Image,
    Message,
    Request,
    Sampling,
    StructuredOutputs,
    Tool,
    ToolCall,
    join_replies,
)
from splitserve.protocol.anthropic_format import blocks
from splitserve.protocol.anthropic_format import requests as messages_api
from splitserve.protocol.responses_format import items
from splitserve.protocol.responses_format import requests as responses_api
from tests.support.calls import CHAT, MESSAGES, RESPONSES, data_url, named_events, refusal
from tests.support.commands import command
from tests.support.documents import report
from tests.support.examples import examples, page, run_example
from tests.support.pictures import picture
from tests.support.servers import serve
from tests.support.tool_models import token_ids, tool_model

PAGE = page("dialects.md")
EXAMPLES = [code for _, code in examples(PAGE) if "granite" not in code]
NUMBER = {"type": "integer", "minimum": 0, "maximum": 999}
SCHEMA = {"type": "object", "properties": {"n": NUMBER}, "required": ["n"]}
SCHEMA["additionalProperties"] = False
PHOTO, PDF = picture(1), report(2)


def block(kind, data):
    return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}


def turn(role, *content):
    return {"role": role, "content": list(content)}


MEDIA = {
    "grpc": Request(
        messages=(
            Message("system", ("Be brief.",)),
            Message("user", (Image(PHOTO), Document(PDF), "What?")),
        )
    ),
    CHAT: {
        "messages": [
            turn("system", "Be brief."),
            turn(
                "user",
                {"type": "image_url", "image_url": {"url": data_url(PHOTO)}},
                {"type": "file", "file": {"file_data": data_url(PDF)}},
                "What?",
            ),
        ]
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            turn(
                "user",
                {"type": "input_image", "image_url": data_url(PHOTO)},
                {"type": "input_file", "file_data": data_url(PDF)},
                "What?",
            )
        ],
    },
    MESSAGES: {
        "system": "Be brief.",
        "messages": [turn("user", block("image", PHOTO), block("document", PDF), "What?")],
    },
}
FORMAT = {"type": "json_schema", "schema": SCHEMA}
STRUCTURED = {
    "grpc": Request(
        messages=(Message("user", ("Count.",)),),
        sampling=Sampling(structured_outputs=StructuredOutputs(json_schema=json.dumps(SCHEMA))),
    ),
    CHAT: {
        "messages": [turn("user", "Count.")],
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
    RESPONSES: {"input": "Count.", "text": {"format": FORMAT | {"name": "a"}}},
    MESSAGES: {"messages": [turn("user", "Count.")], "output_config": {"format": FORMAT}},
}
# A second call, after a result that has a picture.
FUNCTION = {"name": "count", "description": "Counts.", "parameters": SCHEMA}
CALL = {"name": "count", "arguments": '{"n": 1}'}
TOOLS = {
    "grpc": Request(
        messages=(
            Message("user", ("Count.",)),
            Message("assistant", (), (ToolCall("c", **CALL),)),
            Message("tool", (Image(PHOTO),), tool_call_id="c"),
        ),
        tools=(Tool("count", "Counts.", json.dumps(SCHEMA)),),
        tool_choice="required",
        allowed_tools=("count",),
        parallel_tool_calls=False,
    ),
    CHAT: {
        "messages": [
            turn("user", "Count."),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": CALL}]},
            turn("tool", {"type": "image_url", "image_url": data_url(PHOTO)})
            | {"tool_call_id": "c"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "count"}},
    },
    RESPONSES: {
        "input": [
            turn("user", "Count."),
            {"type": "function_call", "call_id": "c", **CALL},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [{"type": "input_image", "image_url": data_url(PHOTO)}],
            },
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {"type": "function", "name": "count"},
    },
    MESSAGES: {
        "messages": [
            turn("user", "Count."),
            turn("assistant", {"type": "tool_use", "id": "c", "name": "count", "input": {"n": 1}}),
            turn(
                "user",
                {"type": "tool_result", "tool_use_id": "c", "content": [block("image", PHOTO)]},
            ),
        ],
        "tools": [{"name": "count", "description": "Counts.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "count"},
    },
}


def post(http, path, body):
    answer = http.post(path, json=body)
    assert answer.status_code == 200, answer.text
    return named_events(answer.text) if body.get("stream") else answer.json()


@pytest.mark.parametrize("forms", [MEDIA, STRUCTURED, TOOLS], ids=["media", "schema", "tools"])
def test_one_request_has_the_same_tokens_in_every_dialect_and_over_grpc(forms, http, client):
    options = {"max_tokens": 24, "temperature": 1.0, "seed": 7}
    reported = {"return_token_ids": True, "return_digests": True}

    def over_grpc(**changes):
        sampling = replace(forms["grpc"].sampling, **options | changes)
        request = replace(forms["grpc"], sampling=sampling, **reported)
        [reply] = join_replies(client.generate(request))
        digests = [digest.logits for digest in reply.digests]
        return list(reply.prompt_token_ids), list(reply.token_ids), digests

    def ask(path, **fields):
        return post(http, path, forms[path] | options | reported | fields)

    chat = ask(CHAT)
    answers = [chat | chat["choices"][0], ask(RESPONSES), ask(MESSAGES)]
    answers += [ask(RESPONSES, stream=True)[-1]["response"], ask(MESSAGES, stream=True)[-2]]
    expected = over_grpc()
    for answer in answers:
        digests = [digest["logits"] for digest in answer["digests"]]
        assert (answer["prompt_token_ids"], answer["token_ids"], digests) == expected
    assert over_grpc(seed=8) != expected

    counted = {name: value for name, value in forms[CHAT].items() if name != "response_format"}
    assert post(http, "/tokenize", counted)["tokens"] == expected[0]
    for path, route in ((RESPONSES, "input_tokens"), (MESSAGES, "count_tokens")):
        assert post(http, f"{path}/{route}", forms[path])["input_tokens"] == len(expected[0])


@pytest.mark.long
def test_reasoning_and_a_call_are_the_same_in_every_dialect_and_in_a_batch(tiny, tmp_path):
    model = tool_model(tiny, tmp_path / "model", "qwen3_xml")
    options = {"max_tokens": 200, "temperature": 1.0, "seed": 7}
    options["logit_bias"] = {token_ids(model)["</think>"]: 4}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "q", "body": TOOLS[CHAT] | options}))
    with serve(model) as server, httpx.Client(base_url=server.http_url, trust_env=False) as http:
        http.timeout = 120
        chat, response, message = (
            post(http, path, TOOLS[path] | options) for path in (CHAT, RESPONSES, MESSAGES)
        )
        ran = command("batch", tmp_path / "in", tmp_path / "out", "--server", server.grpc_address)
    line = json.loads((tmp_path / "out").read_text())
    assert (ran.status, line["response"]["body"]["choices"]) == (0, chat["choices"])

    answer = chat["choices"][0]["message"]
    [call], reasoning = answer["tool_calls"], answer["reasoning"]
    expected = reasoning, call["id"], json.loads(call["function"]["arguments"])
    thought, call = response["output"]
    [part] = thought["content"]
    assert (part["text"], call["call_id"], json.loads(call["arguments"])) == expected
    thought, call = message["content"]
    assert (thought["thinking"], call["id"], call["input"]) == expected
    assert chat["usage"]["completion_tokens_details"]["reasoning_tokens"] > 1


def test_a_prefill_is_continued_as_in_chat_completions(http):
    turns = [turn("user", "Count."), turn("assistant", "One, two")]
    body = {"messages": turns, "max_tokens": 1, "return_token_ids": True}
    prompt = post(http, MESSAGES, body)["prompt_token_ids"]
    assert prompt == post(http, CHAT, body | {"continue_final_message": True})["prompt_token_ids"]
    assert prompt != post(http, CHAT, body)["prompt_token_ids"]


def test_only_messages_lower_max_tokens_to_the_room_in_the_context(http, client):
    body = {"messages": [turn("user", "Hi")], "max_tokens": 32000, "guided_choice": ["yes"]}
    assert post(http, f"{MESSAGES}?beta=true", body)["content"][0]["text"] == "yes"
    assert "max_tokens is 32000" in refusal(http.post(CHAT, json=body))
    asked = {"input": "Hi", "max_output_tokens": 32000}
    assert "max_output_tokens is 32000" in refusal(http.post(RESPONSES, json=asked))
    too_long = [turn("user", "é" * client.model_info().max_model_len)]
    message = refusal(http.post(MESSAGES, json=body | {"messages": too_long}))
    assert message.startswith("prompt is too long")


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_prints_an_answer(code, server, tmp_path):
    assert run_example("python", code, server, tmp_path).strip()


def test_the_page_lists_every_tolerated_field():
    modules = (blocks, messages_api, items, responses_api)
    tables = [v for m in modules for name, v in vars(m).items() if name.startswith("HARMLESS_IN")]
    assert len(tables) == 8
    assert [name for table in tables for name in table if f"`{name}`" not in PAGE] == []
