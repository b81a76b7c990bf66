"""What the grammar of a whole answer allows, in every format."""

import json
from datetime import date
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from msgspec.structs import replace

from decoder_service.tokenizer.grammar import GrammarError
from splitserve import (
    InvalidRequestError,
    Message,
    Request,
    Sampling,
    StructuredOutputs,
    Tool,
    join_replies,
)
from tests.support.random_requests import RandomRequests
from tests.support.tool_models import FORMATS, tool

ASK = Request(
    messages=(Message("user", ("Hi",)),), tools=(tool("add", n={"type": "integer"}), tool("now"))
)
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
THOUGHT = "<think>\nHm.\n</think>\n\n"
FORMAT_CHECKER = jsonschema.FormatChecker(["date"])
YES_OR_NO = Sampling(structured_outputs=StructuredOutputs(choice=("yes", "no")))


class Click(pydantic.BaseModel):
    kind: Literal["click"]
    at: tuple[int, Annotated[float, pydantic.Field(ge=0, le=1)]]


class Keys(pydantic.BaseModel):
    kind: Literal["keys"]
    keys: list[Literal["up", "down", 1, None]] = pydantic.Field(min_length=1, max_length=3)
    then: "Keys | None" = None


class Act(pydantic.BaseModel):
    action: Click | Keys = pydantic.Field(discriminator="kind")
    day: date | None = None
    code: str = pydantic.Field("A1", pattern=r"^[A-C]\d|x$", max_length=4)
    Label: str | Annotated[int, pydantic.Field(gt=0, lt=50)] | bool | None = None
    counts: dict[str, int] = {}


SCHEMAS = {
    "pydantic": Act.model_json_schema(),
    "anything": {"type": "object"},
    "typed_others": {"required": ["a"], "additionalProperties": {"type": ["string", "array"]}},
    "enums": {
        "properties": {"a": {"enum": ["x\ny", "", 2.5, False]}, "b": {"const": "null"}, "c": False},
        "required": ["a", "b"],
    },
    "long_text": {
        "properties": {"a": {"type": ["string", "array"], "maxLength": 10**5}},
        "required": ["a"],
    },
    "whole_floats": {"properties": {"a": {"type": "integer", "enum": [1.0]}}, "required": ["a"]},
    "either": {
        "properties": {"id": {"type": "integer"}, "name": {"enum": ["x"]}},
        "anyOf": [{"required": ["id"]}, {"required": ["name"]}],
        "x-guidance": None,
    },
    "all_of": {
        "allOf": [
            {"properties": {"n": {"type": "number", "minimum": 3}}, "required": ["n"]},
            {"properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}}},
        ]
    },
}


def forcing(name, schema):
    tools = (Tool(name, parameters=json.dumps(schema)),)
    return replace(ASK, tools=tools, tool_choice="required", parallel_tool_calls=False)


@pytest.mark.parametrize("form", [*FORMATS, None])
@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("count", [3, pytest.param(100, marks=pytest.mark.long)])
def test_whatever_the_grammar_allows_is_a_valid_call(engine_of, form, name, count):
    engine, schema = engine_of(form), SCHEMAS[name]
    request = forcing(name, schema)
    for tokens in engine.random_tokens(request, count):
        [answer] = join_replies(engine.replies(request, tokens, ()))
        [call] = answer.tool_calls
        assert (call.name, answer.text, answer.finish_reason) == (name, "", "tool_calls")
        jsonschema.validate(json.loads(call.arguments), schema, format_checker=FORMAT_CHECKER)


@pytest.mark.long
@pytest.mark.parametrize("form", ["qwen3_xml", "gemma4"])
def test_a_random_schema_is_refused_or_its_translation_holds(engine_of, form):
    engine, checked = engine_of(form), 0
    for seed in range(200):
        dice = RandomRequests(seed, 0)
        schema = {"properties": {"a": dice.schema(3), "B": dice.schema(1)}, "required": ["a"]}
        schema |= {"type": "object", "$defs": {name: dice.schema(1) for name in "abc"}}
        request = replace(forcing("f", schema), reasoning_effort="none")
        try:
            answers = list(engine.random_tokens(request, 4, most=300))
        except (InvalidRequestError, GrammarError):  # the second: a limit that a mask has met
            continue
        for tokens in answers:
            for call in join_replies(engine.replies(request, tokens, ()))[0].tool_calls:
                if call.complete and "\\p{L}" not in str(schema):  # which Python cannot check
                    jsonschema.Draft202012Validator(schema).validate(json.loads(call.arguments))
                    checked += 1
    assert checked > 60


@pytest.mark.parametrize(
    ("changes", "allowed", "forbidden"),
    [
        ({}, ["", "Hi", NOW, f"{THOUGHT}So:\n{NOW}\n{NOW}"], [NOW + "Done", "<think>", "</think>"]),
        ({}, [], [NOW.replace("now", "then"), NOW.replace("{}", '{"n": 1}'), "<tool_response>"]),
        ({}, [], [NOW.replace("now", "add"), f"<think>{NOW}</think>", f"Hi{THOUGHT}"]),
        ({"tool_choice": "required"}, [NOW, THOUGHT + NOW], ["", "Hi", f"Hi{NOW}", THOUGHT]),
        ({"allowed_tools": ("add",)}, ["Hi"], [NOW]),
        ({"parallel_tool_calls": False}, [NOW], [f"{NOW}\n{NOW}"]),
        ({"reasoning_effort": "none"}, ["Hi", NOW], [THOUGHT]),
        ({"sampling": YES_OR_NO}, ["no", NOW, THOUGHT + "yes"], ["Hi", "no" + NOW]),
        ({"sampling": YES_OR_NO, "tools": ()}, ["no"], [THOUGHT + "no"]),
        (
            {"sampling": YES_OR_NO, "tools": (), "reasoning_effort": "high"},
            ["no", THOUGHT + "no"],
            [THOUGHT + "Hi", THOUGHT],
        ),
    ],
)
def test_an_answer_has_the_parts_that_its_request_allows(engine_of, changes, allowed, forbidden):
    engine, request = engine_of("hermes"), replace(ASK, **changes)
    texts = [*allowed, *forbidden]
    assert [text for text in texts if engine.allows(request, engine.tokens(text))] == allowed


def test_llamas_call_is_bound_from_its_leading_name(engine_of):
    engine, call = engine_of("llama3_json"), '{"name": "now", "parameters": {}}'
    allowed = [call, f"<|python_tag|>{call}<|eom_id|>", '{"names": 1}', 'So {"name": 1}']
    texts = [*allowed, '{"name": "then"', '{"name": 1}', call + call, "<|python_tag|>Hi"]
    assert [text for text in texts if engine.allows(ASK, engine.tokens(text))] == allowed


def test_a_prompt_that_opens_the_reasoning_binds_only_after_it(engine_of):
    engine = engine_of("qwen3_xml")
    request = replace(ASK, tools=(), sampling=YES_OR_NO, parse_reasoning=True)
    assert engine.allows(request, engine.tokens("Hm.\n</think>\n\nno"))
    assert not engine.allows(request, engine.tokens("no"))
    assert engine.allows(replace(request, reasoning_effort="none"), engine.tokens("no"))


@pytest.mark.parametrize(
    ("form", "schema", "reason"),
    [
        ("hermes", "{", "not JSON"),
        ("hermes", {"type": "array"}, '"type": "object"'),
        ("hermes", {"properties": {"a": {"uniqueItems": True}}}, "`uniqueItems`"),
        ("gemma4", {"properties": {"a": {"uniqueItems": True}}}, "`uniqueItems`"),
        ("gemma4", {"properties": {"a:b": {}}}, "the key 'a:b'"),
        ("gemma4", {"properties": {"a": {"maxProperties": 1}}}, "`maxProperties`"),
        ("gemma4", {"properties": {"a": {"const": [1]}}}, "`enum` in an array"),
        ("gemma4", {"properties": {"a": {"items": False, "minItems": 1}}}, "no value fits"),
        ("qwen3_xml", {"properties": {"a>b": {}}}, "the key 'a>b'"),
        ("qwen3_xml", {"patternProperties": {"^a": {}}}, "`patternProperties`"),
        ("qwen3_xml", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "a union"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_by_name(engine_of, form, schema, reason):
    bad = Tool("bad", parameters=schema if isinstance(schema, str) else json.dumps(schema))
    with pytest.raises(InvalidRequestError, match=f"of the tool bad cannot be used: .*{reason}"):
        engine_of(form).prepare(replace(ASK, tools=(*ASK.tools, bad)))
