import json

import pytest

from splitserve import (
    Document,
    Image,
    InvalidRequestError,
    Message,
    Sampling,
    StructuredOutputs,
    Tool,
    ToolCall,
)
from splitserve.protocol.anthropic_format import parse_messages
from splitserve.protocol.anthropic_format.requests import HARMLESS_IN_MESSAGES_API

NOW = {"name": "now", "input_schema": {"type": "object"}}
USE = {"type": "tool_use", "id": "a", "name": "now", "input": {"x": 1}}
FILE = {"type": "base64", "media_type": "image/png", "data": "ZmlsZQ=="}
CACHED = {"cache_control": {"type": "ephemeral"}}


def turn(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def text(words):
    return {"type": "text", "text": words}


def ask(*turns, **fields):
    body = {"messages": turns or [turn("user", "Hi")], **fields}
    [request] = parse_messages(json.dumps(body).encode()).requests
    return request


def test_system_blocks_are_one_turn_without_a_coding_agents_billing_line():
    system = [text("x-anthropic-billing-header: cch=1;"), text("a") | CACHED, text("b")]
    assert ask(system=system).messages[0] == Message("system", ("a", "b"))
    assert ask(system="a").messages[0] == Message("system", ("a",))
    assert ask(system="") == ask(system=[]) == ask()


def test_a_later_system_turn_stays_in_its_place_and_neighbours_of_one_role_join():
    turns = turn("user", "a"), {"role": "user", "content": "b"}, turn("system", "c")
    assert ask(*turns).messages == (Message("user", ("a", "b")), Message("system", ("c",)))


def test_pictures_and_documents_come_from_every_kind_of_source():
    picture = {"type": "image", "source": FILE}
    sources = [
        FILE,
        {"type": "url", "url": "https://host/a.pdf"},
        {"type": "text", "media_type": "text/plain", "data": "a"},
        {"type": "content", "content": [text("b"), picture]},
    ]
    documents = [{"type": "document", "source": source} for source in sources]
    documents[0] |= {"title": "Sales", "citations": {"enabled": False}}
    assert ask(turn("user", picture, *documents)).messages[0].parts == (
        *(Image(b"file"), "Sales\n", Document(b"file"), Document(url="https://host/a.pdf")),
        *("a", "b", Image(b"file")),
    )


def test_the_results_in_a_users_turn_are_a_tools_turns():
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    hidden = {"type": "redacted_thinking", "data": "x"}
    result = {"type": "tool_result", "tool_use_id": "a"}
    results = [
        result | {"content": [{"type": "image", "source": FILE}], "is_error": False} | CACHED,
        result | {"content": "No clock.", "is_error": True},
        result,
    ]
    request = ask(turn("assistant", thinking, hidden, "Wait.", USE), turn("user", *results, "Go."))
    assert request.messages == (
        Message("assistant", ("Wait.",), (ToolCall("a", "now", '{"x":1}'),), reasoning="Hm."),
        Message("tool", (Image(b"file"),), tool_call_id="a"),
        Message("tool", ("Error: ", "No clock."), tool_call_id="a"),
        Message("tool", ("",), tool_call_id="a"),
        Message("user", ("Go.",)),
    )


def test_an_assistants_last_turn_is_continued_unless_it_is_empty():
    assert ask(turn("user", "Hi"), turn("assistant", "{")).continue_final_message
    assert ask(turn("user", "Hi"), turn("assistant", "")) == ask()
    assert not ask().continue_final_message


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (None, ("auto", (), None)),
        ({"type": "auto", "disable_parallel_tool_use": True}, ("auto", (), False)),
        ({"type": "any"}, ("required", (), None)),
        ({"type": "tool", "name": "now"}, ("required", ("now",), False)),
    ],
)
def test_every_tool_choice_reaches_the_request(choice, expected):
    request = ask(tools=[NOW | CACHED | {"type": "custom", "strict": True}], tool_choice=choice)
    assert request.tools == (Tool("now", None, '{"type":"object"}'),)
    assert (request.tool_choice, request.allowed_tools, request.parallel_tool_calls) == expected


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 2048}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
    ],
)
def test_thinking_is_an_effort(fields, effort):
    request = ask(**fields)
    assert (request.reasoning_effort, request.parse_reasoning) == (effort, True)


def test_options_come_under_the_dialects_names_and_under_ours():
    form = {"type": "json_schema", "schema": {"type": "array"}}
    options = {"max_tokens": 3, "top_k": 2, "seed": 7}
    request = ask(stop_sequences=["a"], output_config={"format": form}, **options)
    schema = StructuredOutputs(json_schema='{"type":"array"}')
    assert request.sampling == Sampling(stop=("a",), structured_outputs=schema, **options)
    assert ask(output_format=form).sampling.structured_outputs == schema


def test_what_clients_send_unasked_changes_nothing():
    assert ask(**dict.fromkeys(HARMLESS_IN_MESSAGES_API, "x"), mcp_servers=[], tools=[]) == ask()
    assert ask(tools=[NOW], tool_choice={"type": "none"}) == ask() != ask(tools=[NOW])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [turn("tool", "a")]}, "messages[0].role 'tool' is not supported"),
        ({"messages": [turn("user", USE)]}, "messages[0].content[0].type 'tool_use'"),
        ({"messages": [turn("assistant", USE)]}, "add one with its tool_result"),
        ({"messages": [turn("user", {"type": "tool_result"})]}, "content[0].tool_use_id"),
        ({"messages": [turn("user", {"type": "image"})]}, "content[0].source is required"),
        (
            {"messages": [turn("user", {"type": "image", "source": {"file_id": "f"}})]},
            "stores no files",
        ),
        (
            {"messages": [turn("user", {"type": "image", "source": FILE | {"data": "*"}})]},
            "content[0].source.data is not valid base64",
        ),
        (
            {"messages": [turn("user", {"type": "document", "citations": {"enabled": True}})]},
            "citations.enabled is supported only as false",
        ),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0].type 'web_search_20250305'"),
        ({"tools": [{"name": "a", "parameters": {}}]}, "tools[0].parameters is not supported"),
        ({"tools": [NOW], "tool_choice": "auto"}, "tool_choice must be an object"),
        ({"tools": [NOW], "tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"tool_choice": {"type": "any"}}, "there are no tools"),
        ({"thinking": {"type": "on"}}, "thinking.type 'on'"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is supported only as []"),
        ({"container": "c"}, "container is not supported"),
        ({"stop_sequence": ["a"]}, "did you mean stop_sequences?"),
        ({"n": 2}, "n is not supported here"),
    ],
)
def test_a_fault_is_refused_by_name_in_one_short_line(fields, named):
    with pytest.raises(InvalidRequestError) as caught:
        ask(**fields)
    message = str(caught.value)
    assert named in message
    assert "\n" not in message and len(message) < 200
