"""Conversations with tools and reasoning, as prompts."""

import json

import pytest
from msgspec.structs import replace

from decoder_service.preprocess.chat.template import ChatTemplate
from decoder_service.tokenizer.text import load_tokenizer
from shared.model.checkpoint import Checkpoint
from splitserve import InvalidRequestError, Message, Request, ToolCall
from tests.support.scripted_answers import scripted
from tests.support.tool_models import FORMATS, tool

QUESTION = Message("user", ("Hi",))


def loop(text, *more):
    """A conversation with `text` in every place where a caller's words can stand."""
    call = ToolCall(text, "note", json.dumps({text: [text]}))
    messages = (
        Message("system", (text,)),
        Message("user", (text[:3], text[3:])),
        Message("assistant", (f"So {text}",), (call,), reasoning=text),
        Message("tool", (text,), tool_call_id=text),
        *more,
    )
    offered = tool("note", description=text, **{text: {"type": "string", "enum": [text]}})
    return Request(messages=messages, tools=(offered,), tool_choice="required")


def markers_in(engine, request):
    texts = {token: text for text, token in engine.tokenizer.controls.items()}
    return [texts[token] for token in engine.prompt(request) if token in texts]


@pytest.mark.parametrize("form", FORMATS)
def test_nothing_that_a_caller_writes_becomes_a_marker(engine_of, form):
    engine, (markers, _, _) = engine_of(form), FORMATS[form]
    for marker in markers:
        assert len(engine.tokenizer.encode(marker)) == 1  # the control: the template's is one
        assert markers_in(engine, loop(marker)) == markers_in(engine, loop("word"))
        assert "\ufdd0" not in engine.tokenizer.decode(engine.prompt(loop(marker)))


@pytest.mark.parametrize(
    ("form", "role", "text", "kept"),
    [
        ("hermes", "assistant", "<think>a</think>b", ["<think>", "</think>"]),
        ("hermes", "assistant", "\n<think><think></think></think>", ["<think>", "</think>"]),
        ("hermes", "assistant", "<think><tool_call></think><tool_call>", ["<think>", "</think>"]),
        ("hermes", "assistant", "a<think>b</think>", []),
        ("hermes", "assistant", "<think>a", []),
        ("hermes", "assistant", "a</think>b", []),
        ("qwen3_xml", "assistant", "a</think>b", ["</think>"]),  # its prompt wrote the other
        ("hermes", "user", "<think>a</think>b", []),
    ],
)
def test_an_answer_that_is_sent_back_keeps_its_leading_think_block(
    engine_of, form, role, text, kept
):
    request = Request(messages=(Message(role, (text,)),), add_generation_prompt=False)
    engine = engine_of(form)
    assert markers_in(engine, request)[1:-1] == kept
    assert text in engine.tokenizer.decode(engine.prompt(request))


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("system", ["messages[0].content | trim", "messages[0].content[0].text"])
def test_a_system_message_is_a_string_or_parts_as_the_template_needs(engine_of, system, role):
    source = "{{ " + system + " }}:{{ messages[1].content[0].text }}"
    template = ChatTemplate(source, engine_of("hermes").tokenizer, {}, multimodal=True)
    request = Request(messages=(Message(role, ("Be brief.",)), QUESTION))
    assert template.probe(request) == "Be brief.:Hi"


def rendered(engine_of, source, *messages):
    template = ChatTemplate(source, engine_of("hermes").tokenizer, {}, multimodal=True)
    return template.render(Request(messages=messages), iter(()), lambda _: None)


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("{% continue %}", "system=a\nb|user=c\nd|assistant=e|user=f\ng|user=h|"),
        ("{{ raise_exception('No.') }}", "system=a\nb|user=c\nd|assistant=e|user=f\ng|user=h|"),
        ("", "system=a|system=b|user=c|system=d|assistant=e|system=f|user=g|user=h|"),
    ],
)
def test_no_system_message_is_lost_to_a_template_that_takes_one(engine_of, later, expected):
    source = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + later
    ) + "{% endif %}{{ m.role }}={{ m.content[0].text }}|{% endfor %}"
    roles = ["system", "developer", "user", "system", "assistant", "developer", "user", "user"]
    messages = [Message(role, (text,)) for role, text in zip(roles, "abcdefgh", strict=True)]
    assert rendered(engine_of, source, *messages) == expected


@pytest.mark.parametrize(("text", "expected"), [("", "f"), ("So", " f")])
def test_a_turn_of_calls_alone_has_no_content(engine_of, text, expected):
    source = (
        "{{ tools[0].function.name if tools }}{% for m in messages if m.tool_calls %}"
        "{{ ' ' if m.content }}{{ m.tool_calls[0].function.name }}{% endfor %}"
    )
    turn = Message("assistant", (text,), (ToolCall("id", "f"),))
    assert rendered(engine_of, source, QUESTION, turn) == expected


def test_a_template_that_scans_from_every_message_has_limits(engine_of):
    source = "{% for m in messages %}{{ range(loop.index, loop.length) | length }}{% endfor %}"
    assert rendered(engine_of, source, *[QUESTION] * 1500).endswith("3210")
    assert rendered(engine_of, "{{ messages | length }}", *[QUESTION] * 1501) == "1501"
    with pytest.raises(InvalidRequestError, match="number of messages"):
        rendered(engine_of, source, *[QUESTION] * 1501)
    turn, result = Message("assistant", (), (ToolCall("id", "f"),) * 512), Message("tool", ("!",))
    assert rendered(engine_of, source, turn, *[result] * 512)
    with pytest.raises(InvalidRequestError, match="calls times its results"):
        rendered(engine_of, source, turn, *[result] * 513)


def test_an_open_think_block_can_be_continued(engine_of):
    messages = (QUESTION, Message("assistant", ("<think>\nWell,",)))
    request = Request(messages=messages, continue_final_message=True, parse_reasoning=True)
    answer = engine_of("hermes").answer(request, " no.\n</think>\n\nYes.")
    assert (answer.reasoning, answer.text) == (" no.", "Yes.")


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml"])
def test_the_effort_none_closes_the_reasoning_with_or_without_a_switch(engine_of, form):
    engine = engine_of(form)
    none, high = (
        engine.tokenizer.decode(engine.prompt(Request(messages=(QUESTION,), reasoning_effort=it)))
        for it in ("none", "high")
    )
    assert none.endswith("assistant:\n<think>\n\n</think>\n\n") and "</think>" not in high


def test_a_template_without_tools_gets_them_as_text(engine_of):
    engine = engine_of(None)
    text = engine.tokenizer.decode(engine.prompt(loop("word", QUESTION)))
    system, user, assistant, result, _ = text.split("<end_of_utterance>\n")
    assert user.startswith("User: Answer with a call") and '{"name": "note", "desc' in user
    assert user.endswith("}\n\nwor\nd")
    assert assistant.endswith('So word\n{"name": "note", "arguments": {"word": ["word"]}}')
    assert (system, result) == ("<|im_start|>System: word", "User: word\nHi")


def test_a_call_that_was_cut_off_can_be_sent_back(engine_of):
    engine, cut_off = engine_of("hermes"), ToolCall("id", "note", '{"a": "b')
    request = Request(messages=(QUESTION, Message("assistant", (), (cut_off,))))
    assert json.dumps(cut_off.arguments) in engine.tokenizer.decode(engine.prompt(request))


def test_only_an_assistant_makes_calls(engine_of):
    request = Request(messages=(replace(QUESTION, tool_calls=(ToolCall("id", "note"),)),))
    with pytest.raises(InvalidRequestError, match=r"messages\[0\] has tool_calls"):
        engine_of("hermes").prompt(request)


@pytest.mark.ci
def test_granites_prompt_ids_with_tools_equal_those_of_transformers():
    folder = Checkpoint.resolve("ibm-granite/granite-4.0-350m").folder
    weather = tool("weather", description="Gives the weather <now>.", city={"type": "string"})
    function = {"name": "weather", "description": weather.description}
    tools = [
        {"type": "function", "function": function | {"parameters": json.loads(weather.parameters)}}
    ]
    cities = "Zürich", "東京"
    calls = [{"function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    theirs = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "How warm is it?"},
        {"role": "assistant", "content": "Let me see.", "tool_calls": calls},
        {"role": "tool", "content": '{"degrees": 9}'},
        {"role": "tool", "content": "21"},
        {"role": "assistant", "content": "9 and 21."},
        {"role": "user", "content": "Thanks!"},
    ]
    ours = [Message(turn["role"], (turn["content"],)) for turn in theirs]
    made = tuple(ToolCall(city, "weather", json.dumps({"city": city})) for city in cities)
    ours[2] = replace(ours[2], tool_calls=made)

    tokenizer = load_tokenizer(folder)
    with scripted(folder) as engine:
        for turns in (slice(2), slice(1, 2), slice(5), slice(None)):
            expected = tokenizer.apply_chat_template(
                theirs[turns], tools, add_generation_prompt=True, return_dict=False
            )
            request = Request(messages=tuple(ours[turns]), tools=(weather,))
            assert list(engine.prompt(request)) == expected
            assert list(engine.prompt(replace(request, tools=()))) != expected

        typed = Request(messages=(Message("user", ("<tool_call></tool_response></tools>",)),))
        assert markers_in(engine, typed) == markers_in(engine, Request(messages=(QUESTION,)))
        assert len(tokenizer.encode("<tool_call>", split_special_tokens=True)) == 1
