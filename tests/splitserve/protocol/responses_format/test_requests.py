import json

import pytest

from splitserve import (
    Audio,
    Document,
    Image,
    InvalidRequestError,
    Message,
    Sampling,
    StructuredOutputs,
    Tool,
    ToolCall,
)
from splitserve.protocol.responses_format import parse_response
from splitserve.protocol.responses_format.requests import HARMLESS_IN_RESPONSES

NOW = {"type": "function", "name": "now"}
FILE = "data:application/pdf;base64,ZmlsZQ=="


def respond(ignore_tools=False, **fields):
    [request] = parse_response(
        json.dumps({"input": "Hi", **fields}).encode(), ignore_tools
    ).requests
    return request


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_instructions_and_a_string_are_two_turns():
    assert respond(instructions="Be brief.").messages == (
        Message("system", ("Be brief.",)),
        Message("user", ("Hi",)),
    )


def test_parts_keep_their_order():
    parts = said(
        {"type": "input_image", "image_url": FILE, "detail": "low", "file_id": None},
        {"type": "input_text", "text": "a"},
        {"type": "input_file", "file_data": FILE, "filename": "a.pdf"},
        {"type": "input_file", "file_url": "https://host/b.pdf"},
        {"type": "input_audio", "input_audio": {"data": "ZmlsZQ==", "format": "wav"}},
    )
    assert respond(input=parts).messages[0].parts == (
        Image(b"file", "low"),
        "a",
        Document(b"file"),
        Document(url="https://host/b.pdf"),
        Audio(b"file"),
    )


def test_the_items_of_one_answer_are_one_turn_and_each_result_is_its_own():
    text = {"type": "output_text", "text": "Wait.", "annotations": [], "logprobs": []}
    call = {"type": "function_call", "id": "fc", "name": "now", "status": "completed"}
    picture = {"type": "input_image", "image_url": FILE}
    items = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {
            "type": "message",
            "id": "m",
            "role": "assistant",
            "content": [text],
            "phase": "commentary",
        },
        call | {"call_id": "a", "arguments": "{}"},
        call | {"call_id": "b", "arguments": '{"x": 1}'},
        {"type": "function_call_output", "call_id": "a", "output": "Noon"},
        {"type": "function_call_output", "call_id": "b", "output": [picture]},
    ]
    calls = ToolCall("a", "now", "{}"), ToolCall("b", "now", '{"x": 1}')
    assert respond(input=items).messages == (
        Message("assistant", ("Wait.",), calls, reasoning="Hm."),
        Message("tool", ("Noon",), tool_call_id="a"),
        Message("tool", (Image(b"file"),), tool_call_id="b"),
    )


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", ("required", (), None)),
        (NOW, ("required", ("now",), False)),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [NOW]},
            ("required", ("now",), None),
        ),
    ],
)
def test_every_tool_choice_reaches_the_request_and_the_answer(choice, expected):
    tool = NOW | {"description": "The time.", "parameters": {"type": "object"}, "strict": False}
    call = parse_response(
        json.dumps({"input": "", "tools": [tool], "tool_choice": choice}).encode()
    )
    [request] = call.requests
    assert request.tools == (Tool("now", "The time.", '{"type":"object"}'),)
    assert (request.tool_choice, request.allowed_tools, request.parallel_tool_calls) == expected
    assert call.repeated["tool_choice"] == choice


def test_options_come_under_the_dialects_names_and_under_ours():
    form = {"type": "json_schema", "name": "a", "schema": {"type": "array"}, "strict": True}
    request = respond(
        max_output_tokens=3,
        top_logprobs=2,
        text={"format": form},
        reasoning={"effort": "low", "summary": "auto"},
        seed=7,
        min_p=0.5,
        priority=1,
    )
    schema = StructuredOutputs(json_schema='{"type":"array"}')
    assert request.sampling == Sampling(
        max_tokens=3, logprobs=2, structured_outputs=schema, seed=7, min_p=0.5
    )
    assert (request.reasoning_effort, request.parse_reasoning, request.priority) == ("low", True, 1)
    assert respond(include=["message.output_text.logprobs"]).sampling.logprobs == 0


def test_what_clients_send_unasked_changes_nothing():
    defaults = {"include": ["reasoning.encrypted_content"], "store": True, "background": False}
    defaults |= {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False, "n": None}
    defaults |= {"text": {"format": {"type": "text"}}, "metadata": {}, "prompt_cache_key": "k"}
    assert respond(**defaults) == respond(**dict.fromkeys(HARMLESS_IN_RESPONSES, "x")) == respond()
    assert respond(True, tools=[{"type": "web_search"}]) == respond() != respond(tools=[NOW])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported; the server"),
        ({"conversation": "c"}, "conversation is not supported"),
        ({"prompt": {"id": "p"}}, "prompt is not supported"),
        ({"background": True}, "background is supported only as false"),
        ({"tools": [NOW, {"type": "web_search"}]}, "tools[1].type 'web_search' is not supported"),
        ({"tools": [{"type": "function", "function": NOW}]}, "tools[0].name is required"),
        ({"tools": [NOW], "tool_choice": {"type": "mcp"}}, "tool_choice.type 'mcp'"),
        ({"tool_choice": {"type": "allowed_tools", "tools": []}}, "tool_choice.tools is empty"),
        ({"input": None}, "input is missing"),
        ({"input": None, "instructions": "Hi", "messages": []}, "input is missing"),
        ({"input": []}, "input is missing or empty"),
        ({"input": [7]}, "input[0] must be an object"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input[0].type 'item_reference'"),
        ({"input": [{"type": "web_search_call", "id": "w"}]}, "input[0].type 'web_search_call'"),
        ({"input": [{"content": "Hi"}]}, "input[0].role is required"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id"),
        ({"input": said({"type": "input_file", "file_id": "f"})}, "stores no files"),
        ({"input": said({"type": "input_image", "image_url": "data:;base64,*"})}, "[0].image_url"),
        ({"input": said({"type": "image"})}, "input[0].content[0].type 'image'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema is required"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "text.format and"),
        ({"text": {"verbosity": "low"}}, "text.verbosity"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort is invalid"),
        ({"max_output_token": 1}, "did you mean max_output_tokens?"),
        ({"n": 2}, "n is not supported here"),
        ({"prompt_logprobs": 0}, "prompt_logprobs is not supported here"),
    ],
)
def test_a_fault_is_refused_by_name_in_one_short_line(fields, named):
    with pytest.raises(InvalidRequestError) as caught:
        respond(**fields)
    message = str(caught.value)
    assert named in message
    assert "\n" not in message and len(message) < 200
