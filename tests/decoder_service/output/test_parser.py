"""Answers as each format's template writes them come apart into what they were made of."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from splitserve import Message, Request, Sampling, StructuredOutputs, ToolCall, join_replies
from tests.support.tool_models import FORMATS, tool

TOOLS = (
    tool("now"),
    tool(
        "note",
        required=["text"],
        text={"type": "string"},
        count={"type": ["integer", "null"]},
        urgent={"type": "boolean"},
        extra={"type": "object"},
    ),
    tool("note.many", lines={"type": "array", "items": {"type": "string"}}),
)
QUESTION = Message("user", ("Hi",))
ASK = Request(messages=(QUESTION,), tools=TOOLS, sampling=Sampling(seed=1))
CALL = ("<tool_call>", '\n{"name": "note", "arguments": {"text": "a b"}}\n', "</tool_call>")

# The markers' characters, spelt with other tokens, are text.
FRAGMENTS = ["<tool_call>", "</think>", '<|"|>', '{"na', "\n</param", "null", *' \n"\\{}[,:é日🙂']
strings = st.lists(st.sampled_from(FRAGMENTS), max_size=5).map("".join)
passages = strings.map(str.strip)
keys = st.text('ab" é', min_size=1, max_size=3)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.just(-1.5e-07) | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)
notes = st.fixed_dictionaries(
    {"text": strings},
    optional={
        "count": st.none() | st.integers(-99, 99),
        "urgent": st.booleans(),
        "extra": st.dictionaries(keys, values, max_size=2),
    },
).map(lambda note: {key: note[key] for key in ("text", "count", "urgent", "extra") if key in note})
calls = st.one_of(
    st.just(("now", {})),
    st.tuples(st.just("note"), notes),
    st.tuples(
        st.just("note.many"), st.fixed_dictionaries({"lines": st.lists(strings, max_size=2)})
    ),
)


def with_sampling(request=ASK, **options):
    return replace(request, sampling=replace(request.sampling, **options))


def written(engine, message):
    """The tokens that the template has for an answer."""
    whole = replace(ASK, messages=(QUESTION, message), add_generation_prompt=False)
    return engine.prompt(whole)[len(engine.prompt(ASK)) :]


def cut_again(engine, tokens, dice):
    """The same bytes and markers, with other boundaries, also within characters."""
    by_byte = {engine.tokenizer.token_bytes(token): token for token in range(engine.end)}
    for token in tokens:
        data = engine.tokenizer.token_bytes(token)
        if token in engine.tokenizer.controls.values() or dice.random() < 0.5:
            yield token
        else:
            yield from (by_byte[bytes([byte])] for byte in data)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("count", [20, pytest.param(400, marks=pytest.mark.long)])
def test_streamed_and_whole_answers_agree_at_any_boundaries(engine_of, form, count):
    @settings(derandomize=True, max_examples=count, deadline=None)
    @given(passages, passages, st.lists(calls, max_size=2), st.randoms(use_true_random=True))
    def check(reasoning, text, made, dice):
        check_answer(engine, form, reasoning, text, made, dice)

    engine = engine_of(form)
    check()


def check_answer(engine, form, reasoning, text, made, dice):
    if form == "llama3_json":  # it has no reasoning, and either text or one call
        reasoning, text, made = "", "" if made else text, made[:1]
    elif form == "qwen3_xml":
        reasoning = reasoning or "Hm."
    history = tuple(ToolCall("id", name, json.dumps(arguments)) for name, arguments in made)
    original = written(engine, Message("assistant", (text,), history, reasoning=reasoning))
    tokens = list(cut_again(engine, original, dice))
    assert engine.allows(ASK, original)

    flushes = {count for count in range(len(tokens)) if dice.random() < 0.3}
    streamed, whole = (
        join_replies(engine.replies(ASK, each, cuts))[0]
        for each, cuts in ((tokens, flushes), (original, ()))
    )
    for answer in (streamed, whole):
        assert (answer.reasoning, answer.text) == (reasoning, text)
        assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == made
        assert all(call.complete for call in answer.tool_calls)
        assert answer.finish_reason == ("tool_calls" if made else "stop")
    assert streamed.tool_calls == whole.tool_calls


@pytest.mark.parametrize("form", FORMATS)
def test_a_call_is_cut_off_wherever_max_tokens_falls(engine_of, form):
    engine, arguments = engine_of(form), '{"text": "a b"}'
    message = Message("assistant", (), (ToolCall("id", "note", arguments),), reasoning="Hm.")
    tokens = written(engine, message)
    seen = []
    for limit in range(1, len(tokens)):
        [answer] = join_replies(engine.replies(with_sampling(max_tokens=limit), tokens, ()))
        assert answer.finish_reason == "length"
        assert '{"name"'.startswith(answer.text)  # until then, Llama's might be text
        for call in answer.tool_calls:
            assert call.name == "note" and arguments.startswith(call.arguments)
            assert call.complete == (call.arguments == arguments)
            seen.append(call.arguments)
    assert '{"text": "a' in seen  # a string streams


def test_gemma_may_spell_null_as_python_does(engine_of):
    engine, call = engine_of("gemma4"), 'call:note{count:None,text:<|"|>None<|"|>}'
    pieces = "<|tool_call>", call, "<tool_call|>", "<|tool_response>"
    assert engine.allows(ASK, engine.tokens(*pieces))
    assert engine.answer(ASK, *pieces).tool_calls[0].arguments == '{"count": null, "text": "None"}'


def test_only_a_calls_first_delta_has_its_id_and_name(engine_of):
    engine = engine_of("hermes")
    replies = engine.replies(ASK, engine.tokens("Well.\n\n", *CALL, "\n", *CALL))
    deltas = [delta for reply in replies for delta in reply.tool_calls]
    assert "".join(reply.text for reply in replies) == "Well."
    for before, delta in pairwise([ToolCall(index=-1, complete=True), *deltas]):
        is_first = delta.index != before.index
        assert bool(delta.id) == bool(delta.name) == before.complete == is_first
    assert len(deltas) > 10 and deltas[-1].index == 1


def test_ids_follow_from_the_prompt_and_the_seed(engine_of):
    def ids(request):
        answer = engine_of("hermes").answer(request, *CALL, "\n", *CALL)
        return [call.id for call in answer.tool_calls]

    others = with_sampling(seed=2), replace(ASK, messages=(QUESTION, QUESTION))
    assert ids(ASK) == ids(ASK)
    assert len({each for request in (ASK, *others) for each in ids(request)}) == 6
    assert re.fullmatch("call_[0-9a-f]{24}", ids(ASK)[0])


def test_stop_strings_apply_to_the_text_alone(engine_of):
    engine, request = engine_of("hermes"), with_sampling(stop=("a b", "\n\n", "so!"))
    thought = "<think>\na b\n\nc\n</think>\n\n"
    answer = engine.answer(request, thought, "so", *CALL, "\n", *CALL)
    assert (answer.reasoning, answer.text, len(answer.tool_calls)) == ("a b\n\nc", "so", 2)
    answer = engine.answer(request, thought, "Say a b c")
    assert (answer.text, answer.stop_reason) == ("Say ", "a b")


@pytest.mark.parametrize(
    ("form", "so_far", "reasoning", "text"),
    [
        ("hermes", "<think>\nLet me \n", "Let me \n", ""),
        ("hermes", "One \nsto", "", "One \nsto"),
        ("llama3_json", '{"nam', "", '{"nam'),
    ],
)
def test_an_abort_lets_go_of_what_was_held_back(engine_of, form, so_far, reasoning, text):
    engine = engine_of(form)
    *earlier, last = engine.replies(with_sampling(stop=("stop",)), engine.tokens(so_far)[:-1])
    [answer] = join_replies([*earlier, last])
    assert (answer.reasoning, answer.text) == (reasoning, text)
    assert not last.token_ids


@pytest.mark.parametrize(
    ("flags", "fields", "is_apart"),
    [
        ({}, {}, False),
        ({}, {"tools": TOOLS, "tool_choice": "none"}, False),
        ({}, {"tools": TOOLS}, True),
        ({}, {"reasoning_effort": "low"}, True),
        ({}, {"parse_reasoning": True}, True),
        ({"reasoning_parser": "auto"}, {}, True),
    ],
)
def test_reasoning_comes_apart_only_where_it_is_asked_for(engine_of, flags, fields, is_apart):
    engine, thought = engine_of("hermes", **flags), "<think>\nHm.\n</think>"
    answer = engine.answer(Request(messages=(QUESTION,), **fields), thought, "\n\nYes.")
    apart = "Hm.", "Yes.", len(engine.tokenizer.encode(thought))
    expected = apart if is_apart else ("", f"{thought}\n\nYes.", 0)
    assert (answer.reasoning, answer.text, answer.usage.reasoning_tokens) == expected


def test_a_structured_output_that_begins_like_llamas_call_is_text(engine_of):
    request = with_sampling(
        replace(ASK, tool_choice="auto"), structured_outputs=StructuredOutputs(json_schema="{}")
    )
    engine, text = engine_of("llama3_json"), '{"name": "now", "parameters": {}}'
    assert engine.answer(request, text).text == text
    assert engine.answer(request, "<|python_tag|>", text).tool_calls[0].name == "now"
    assert engine.answer(ASK, text).tool_calls[0].name == "now"
