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
    Video,
)
from splitserve.protocol.openai_format import parse_chat, parse_completion
from splitserve.protocol.openai_format.messages import HARMLESS_IN_MESSAGES, NEUTRAL_IN_MESSAGES
from splitserve.protocol.openai_format.requests import HARMLESS, NEUTRAL
from tests.support.calls import image_part, user

TOOLS = [{"type": "function", "function": {"name": "now"}}]


def chat(ignore_tools=False, **fields):
    body = json.dumps({"messages": [user("Hi")], **fields}).encode()
    [request] = parse_chat(body, ignore_tools).requests
    return request


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_every_option_reaches_the_request_under_its_own_name():
    options = {
        "n": 2,
        "max_tokens": 3,
        "min_tokens": 1,
        "top_k": -1,
        "seed": -(2**63),
        "temperature": 0.1,
        "top_p": 0.2,
        "min_p": 0.3,
        "no_repeat_ngram_size": 4,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.5,
        "repetition_penalty": 2,
        "logit_bias": {7: -1.5},
        "bad_words": ("a",),
        "stop": ("b",),
        "stop_token_ids": (8,),
        "ignore_eos": True,
        "include_stop_str_in_output": True,
        "skip_special_tokens": False,
        "prompt_logprobs": 0,
        "allowed_token_ids": (7, 8),
    }
    others = {"priority": -1, "cache_salt": "s", "model": "m", "continue_final_message": True}
    others |= {"chat_template_kwargs": {"a": None}, "mm_processor_kwargs": {"b": 1}}
    others |= {"score_token_ids": ((1, 2), (3,)), "add_special_tokens": True}
    request = chat(**options, **others, logprobs=True, top_logprobs=5)
    assert request.sampling == Sampling(**options, logprobs=5)
    assert {name: getattr(request, name) for name in others} == others
    assert set(Sampling.__struct_fields__) - set(options) == {"logprobs", "structured_outputs"}


def test_parts_keep_their_order():
    parts = user("a", image_part(b"file", detail="low"), "", image_part("https://host/b"))
    expected = ("a", Image(b"file", "low"), "", Image(url="https://host/b"))
    assert chat(messages=[parts]).messages == (Message("user", expected),)


@pytest.mark.parametrize(
    ("kind", "source", "expected"),
    [
        ("video_url", {"url": "data:video/mp4;base64,ZmlsZQ=="}, Video(b"file")),
        ("video_url", {"url": "https://a/b", "detail": "low"}, Video(b"", "low", "https://a/b")),
        ("audio_url", {"url": "data:audio/ogg;base64,ZmlsZQ=="}, Audio(b"file")),
        ("audio_url", "https://a/b", Audio(url="https://a/b")),
        ("input_audio", {"data": "ZmlsZQ==", "format": "wav"}, Audio(b"file")),
        ("input_audio", {"data": "Zmls\nZQ"}, Audio(b"file")),
        ("input_audio", {"data": "data:;base64,ZmlsZQ==", "format": "m4a"}, Audio(b"file")),
    ],
)
def test_video_and_audio_come_under_openais_and_vllms_names(kind, source, expected):
    assert chat(messages=[user({"type": kind, kind: source})]).messages[0].parts == (expected,)


def test_nulls_neutral_values_and_harmless_fields_change_nothing():
    nulls = dict.fromkeys([*Sampling.__struct_fields__, "tools", "response_format", "unheard_of"])
    assert chat(**nulls) == chat(**NEUTRAL) == chat(**dict.fromkeys(HARMLESS, "x")) == chat()
    assert chat(tools=[], tool_choice="auto", response_format={"type": "text"}) == chat()
    assert chat(stream_options={"continuous_usage_stats": True}, logprobs=False) == chat()
    assert chat(tools=TOOLS, tool_choice="none") == chat(True, tools=TOOLS) == chat()
    assert chat(seed=0) != chat()


def test_what_client_libraries_add_to_a_history_changes_nothing():
    added = dict.fromkeys(HARMLESS_IN_MESSAGES, "x") | NEUTRAL_IN_MESSAGES | {"parsed": {"n": 1}}
    added |= {"reasoning": {"effort": "low"}, "reasoning_content": ""}
    turn = {"role": "assistant", "content": [{"type": "text", "text": "a", "index": 0}]}
    assert chat(messages=[turn | added]).messages == (Message("assistant", ("a",)),)


@pytest.mark.parametrize(
    "turn",
    [
        {"content": None, "refusal": "No."},
        {"content": [{"type": "refusal", "refusal": "No."}]},
        {"content": "No.", "refusal": ""},
    ],
)
def test_a_refusal_is_what_the_assistant_said(turn):
    assert chat(messages=[{"role": "assistant", **turn}]).messages[0].parts == ("No.",)


def test_a_file_is_a_document_in_a_data_url_or_in_bare_base64():
    for data in ("data:application/pdf;base64,ZmlsZQ==", "ZmlsZQ=="):
        part = {"type": "file", "file": {"filename": "a.pdf", "file_data": data}}
        assert chat(messages=[user(part)]).messages[0].parts == (Document(b"file"),)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ("auto", (), None)),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ("required", (), False)),
        ({"tool_choice": TOOLS[0], "parallel_tool_calls": True}, ("required", ("now",), False)),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"tools": TOOLS}}},
            ("auto", ("now",), None),
        ),
        ({"tools": None, "functions": [{"name": "now"}]}, ("auto", (), False)),
        (
            {"tools": None, "functions": [{"name": "now"}], "function_call": {"name": "now"}},
            ("required", ("now",), False),
        ),
        ({"ignore_tools": True, "tool_choice": "required"}, ("required", (), None)),
    ],
)
def test_every_tool_choice_reaches_the_request(fields, expected):
    request = chat(**{"tools": TOOLS} | fields)
    assert request.tools == (Tool("now"),)
    assert (request.tool_choice, request.allowed_tools, request.parallel_tool_calls) == expected


def test_tools_that_the_model_will_not_see_may_be_of_any_kind():
    hosted = [{"type": "web_search"}]
    assert chat(True, tools=hosted) == chat(tools=hosted, tool_choice="none") == chat()


def test_a_history_keeps_its_calls_results_and_reasoning():
    function = {"name": "now", "arguments": '{"a": 1}', "parsed_arguments": {"a": 1}}
    call = {"id": "c", "type": "function", "index": 0, "function": function}
    turns = [
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [call]},
        user("Noon", b"file") | {"role": "tool", "tool_call_id": "c"},
        {"role": "assistant", "function_call": {"name": "now", "arguments": {"a": 1}}},
        {"role": "function", "name": "now", "content": "One"},
    ]
    assert chat(messages=turns).messages == (
        Message("assistant", ("",), (ToolCall("c", "now", '{"a": 1}'),), reasoning="Hm."),
        Message("tool", ("Noon", Image(b"file")), tool_call_id="c"),
        Message("assistant", ("",), (ToolCall("call_0", "now", '{"a":1}'),)),
        Message("tool", ("One",), tool_call_id="call_0"),
    )


def test_original_detail_is_high():
    [turn] = chat(messages=[user(image_part(b"file", detail="original"))]).messages
    assert turn.parts == (Image(b"file", "high"),)


def test_a_bias_for_every_token_arrives_whole():
    bias = {token: token / 100 for token in range(5000)}
    assert chat(logit_bias=bias).sampling.logit_bias == bias


def test_aliases_mean_the_same():
    schema = {"type": "object"}
    forms = [
        {"guided_json": schema},
        {"guided_json": '{"type":"object"}'},
        {"structured_outputs": {"json": schema}},
        {"structured_outputs": {"json_object": True}},
        {"response_format": {"type": "json_object"}},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        },
    ]
    constraints = {chat(**form).sampling.structured_outputs for form in forms}
    assert constraints == {StructuredOutputs(json_schema='{"type":"object"}')}
    assert chat(guided_regex="a") == chat(structured_outputs={"regex": "a"}) != chat()
    assert chat(guided_choice=["a"]) == chat(structured_outputs={"choice": ["a"]}) != chat()
    assert chat(vllm_xargs={"no_repeat_ngram_size": 3}) == chat(no_repeat_ngram_size=3)
    assert chat(max_completion_tokens=3, max_tokens=9) == chat(max_tokens=3)
    assert chat(stop="ab") == chat(stop=["ab"])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temprature": 1}, "temprature is not supported; did you mean temperature?"),
        ({"maxTokens": 1}, "did you mean max_tokens?"),
        ({"stream_option": {}}, "did you mean stream_options?"),
        ({"stream_options": {"include_useage": True}}, "did you mean include_usage?"),
        ({"messages": [{"role": "user", "contents": "Hi"}]}, "did you mean content?"),
        ({"messages": None, "message": []}, "did you mean messages for message?"),
        ({"colour": 1}, "colour is not supported; leave it out."),
        ({"messages": [{"role": "user", "tool_calls": TOOLS}]}, "messages[0].tool_calls"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"vllm_xargs": {"window_size": 9}}, "vllm_xargs.window_size"),
        ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_regex and guided_choice"),
        ({"guided_choice": []}, "guided_choice is empty"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema is required"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice is invalid"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function.name is required"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type 'custom' is not supported"),
        ({"tools": [{"type": "function", "name": "now"}]}, "tools[0].function.name is required"),
        ({"tools": [{"function": {"name": "a", "parameter": {}}}]}, "did you mean parameters?"),
        ({"tools": [{"function": {"name": "a", "parameters": nested(65)}}]}, "nested too deeply"),
        ({"tools": TOOLS, "functions": [{"name": "a"}]}, "tools and functions"),
        ({"reasoning_effort": "some"}, "reasoning_effort is invalid"),
        ({"messages": [user({"type": "file", "file": {"file_id": "f"}})]}, "stores no files"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"temperature": float("nan")}, "temperature must be a finite number"),
        ({"logit_bias": {"1": float("-inf")}}, "logit_bias.1 must be a finite number"),
        ({"logit_bias": {"one": 1}}, "logit_bias"),
        ({"temperature": "1"}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"max_tokens": 2**31}, "max_tokens"),
        ({"seed": 2**63}, "seed"),
        ({"n": True}, "n is invalid"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "messages is empty"),
        ({"messages": ["Hi"]}, "messages[0] must be an object"),
        ({"messages": [user("a", "\ud83d")]}, "messages[0].content[1].text holds half"),
        ({"messages": [user({"type": "picture"})]}, "messages[0].content[0].type"),
        ({"messages": [user(image_part(b"", detail="max"))]}, "image_url.detail"),
        ({"messages": [user(image_part("data:;base64,*"))]}, "content[0].image_url.url"),
        ({"messages": [user({"type": "input_audio"})]}, "content[0].input_audio is required"),
        ({"messages": [user({"type": "input_audio", "input_audio": "a"})]}, "must be an object"),
        (
            {"messages": [user({"type": "input_audio", "input_audio": {"data": "/a.wav"}})]},
            "input_audio.data is not valid base64",
        ),
        ({"chat_template_kwargs": nested(65)}, "chat_template_kwargs"),
        ({"guided_json": nested(65)}, "guided_json"),
        ({"line\nbreak" * 99: 1}, "line\\nbreak"),
    ],
)
def test_a_fault_is_refused_by_name_in_one_short_line(fields, named):
    with pytest.raises(InvalidRequestError) as caught:
        chat(**fields)
    message = str(caught.value)
    assert named in message
    assert "\n" not in message and len(message) < 200


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"user":' + b"[" * 100_000, "nested too deeply"),
        (b'{"seed":' + b"9" * 5000 + b"}", "seed"),
        (b'{"top_p":1e999}', "top_p"),
        (b'{"prompt":[]}', "prompt is an empty list"),
        (b'{"prompt":[1,"a"]}', r"prompt\[1\]"),
        (b'{"prompt":[[1],[2.5]]}', r"prompt\[1\]\[0\]"),
    ],
    ids=range(9),
)
def test_a_body_that_cannot_be_read_is_refused(body, named):
    with pytest.raises(InvalidRequestError, match=named):
        parse_completion(body)


def test_a_byte_order_mark_changes_nothing():
    assert parse_completion(b'\xef\xbb\xbf{"prompt":"a"}').requests[0].prompt == "a"
