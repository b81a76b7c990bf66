import pytest
from msgspec.structs import replace

from splitserve import InvalidRequestError, Message, Request, Tool
from tests.support.tool_models import tool

PLAIN = Request(messages=(Message("user", ("Hi",)),))
ASK = replace(PLAIN, tools=(tool("now"),))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tools": (), "tool_choice": "required"}, "has no tools"),
        ({"messages": (), "prompt": "Hi"}, "tools need messages"),
        ({"tools": (tool("a"), tool('a"b'))}, r"tools\[1\] is named 'a\"b'"),
        ({"tools": (tool("a"), tool("a"))}, "Two tools are named a"),
        ({"allowed_tools": ("then",)}, "'then', which is not one of the tools"),
        ({"tools": tuple(tool(f"t{n}") for n in range(1025))}, "number of tools"),
        ({"tools": (Tool("a", "x" * 2**20),)}, "--max-schema-size"),
    ],
)
def test_tools_that_cannot_be_offered_are_refused(engine_of, changes, message):
    engine = engine_of("hermes")
    for step in (engine.prompt, engine.prepare):
        with pytest.raises(InvalidRequestError, match=message):
            step(replace(ASK, **changes))


def test_a_model_without_tools_refuses_auto_with_advice_that_works(engine_of):
    engine, ignoring = engine_of(None), engine_of(None, ignore_tools=True)
    with pytest.raises(InvalidRequestError, match=r"'required'.*'none'.*--ignore-tools"):
        engine.prepare(ASK)
    assert engine.prompt(replace(ASK, tool_choice="none")) == engine.prompt(PLAIN)
    assert ignoring.prompt(ASK) == engine.prompt(PLAIN)
    assert ignoring.prepare(ASK).token_options is None
    for each in (engine, ignoring):
        forced = replace(ASK, tool_choice="required")
        assert each.answer(forced, '{"name": "now", "arguments": {}}').tool_calls[0].name == "now"


def test_flags_that_change_answers_change_the_fingerprint(engine_of):
    assert engine_of(None).processor.digest != engine_of(None, ignore_tools=True).processor.digest
    parsing = engine_of("hermes", reasoning_parser="auto")
    assert engine_of("hermes").processor.digest != parsing.processor.digest
