import asyncio
import json
import signal

import psutil
import pytest

from decoder_service.preprocess.constraints import compiler as module
from decoder_service.preprocess.constraints.answers import AnswerRules
from decoder_service.preprocess.constraints.compiler import GrammarCompiler
from decoder_service.tokenizer.formats import PLAIN_JSON, AnswerFormat
from splitserve import StructuredOutputs, Tool
from splitserve.protocol.errors import InvalidRequestError
from tests.support.heavy_requests import linked_definitions, wide_object

PLAIN = StructuredOutputs(regex="a+")


def schema(value):
    return StructuredOutputs(json_schema=json.dumps(value))


SLOW = schema(wide_object(20_000, required=True))


def helpers():
    children = psutil.Process().children()
    return [child for child in children if "constraints.helper" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def compiler(run):
    compiler = GrammarCompiler()
    yield compiler
    run(compiler.close())
    assert not helpers()


def arm(tag):
    return {"type": "object", "properties": {"kind": {"enum": tag}}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        (StructuredOutputs(), "exactly one"),
        (StructuredOutputs(regex="a", choice=("a",)), "exactly one"),
        (StructuredOutputs(regex="("), "unclosed group"),
        (StructuredOutputs(regex=r"(a)\1"), "backreferences"),
        (StructuredOutputs(regex=r"[^\s\S]"), "no text fits"),
        (StructuredOutputs(json_schema="{"), "not JSON"),
        (StructuredOutputs(json_schema='{"items":' * 5000 + "{}" + "}" * 5000), "too deeply"),
        (schema(3), "a JSON object"),
        (schema(False), "a JSON object"),
        (schema({"type": "colour"}), "colour"),
        (schema({"$ref": "#/$defs/missing"}), "missing"),
        (schema({"$ref": "#"}), "no text fits"),
        (schema({"type": "array", "uniqueItems": True}), "`uniqueItems` is not supported"),
        (schema({"type": "string", "format": "isbn"}), "`isbn` is not supported"),
        (schema({"type": "string", "pattern": "^(?!a)."}), "look-around"),
        (schema({"type": "string", "pattern": "^(?=a)..|b"}), "look-around"),
        (schema({"type": "string", "pattern": "^(?=a)?b"}), "look-around"),
        (schema({"propertyNames": {"pattern": "a", "maxLength": 3}}), "`propertyNames` must"),
        (schema({"propertyNames": {"pattern": "a", "format": "uuid"}}), "`propertyNames` must"),
        (schema({"oneOf": [arm(["a", "b"]), arm(["b"])]}), "may overlap"),
        (schema({"oneOf": [arm([1]), arm([1.0])]}), "may overlap"),
        (schema(linked_definitions(3000)), "nests too deeply"),
    ],
    ids=lambda each: ascii(each)[-30:],
)
def test_a_refusal_names_its_cause_in_one_line(run, compiler, constraint, cause):
    with pytest.raises(
        InvalidRequestError, match=r"^structured_outputs\S* cannot be used: .+\Z"
    ) as e:
        run(compiler.compile(constraint))
    assert cause in str(e.value)
    assert run(compiler.compile(PLAIN))


@pytest.mark.parametrize(
    ("cap", "value", "cause"),
    [("CPU_SECONDS", 0.1, "of CPU time"), ("MEMORY_BYTES", 40 * 2**20, "MiB")],
)
def test_a_cap_ends_the_helper_and_is_named(run, monkeypatch, cap, value, cause):
    monkeypatch.setattr(module, cap, value)
    with pytest.raises(InvalidRequestError, match=cause):
        run(GrammarCompiler().compile(SLOW))


def test_a_costly_schema_delays_no_plain_one_and_ends_with_its_caller(run, compiler):
    async def scenario():
        await compiler.compile(PLAIN)
        before = helpers()
        slow = asyncio.create_task(compiler.compile(SLOW))
        while not (started := set(helpers()) - set(before)):
            await asyncio.sleep(0.01)
        started.pop().send_signal(signal.SIGSTOP)
        assert await compiler.compile(PLAIN) and not slow.done()
        slow.cancel()
        await asyncio.wait([slow])
        assert helpers() == before

    run(scenario())


def test_callers_of_one_costly_schema_pay_for_it_once(run, monkeypatch):
    monkeypatch.setattr(module, "CPU_SECONDS", 0.3)
    starts, start = [], asyncio.create_subprocess_exec
    monkeypatch.setattr(
        asyncio, "create_subprocess_exec", lambda *a, **k: starts.append(a) or start(*a, **k)
    )

    async def scenario():
        compiler = GrammarCompiler()
        slow = (compiler.compile(SLOW) for _ in range(4))
        return await asyncio.gather(*slow, return_exceptions=True)

    assert all(isinstance(outcome, InvalidRequestError) for outcome in run(scenario()))
    assert len(starts) <= 2  # the quick helper and the patient one


def test_tools_that_come_again_need_no_helper(run, compiler):
    def compile_tool(name):
        rules = AnswerRules(AnswerFormat(calls=PLAIN_JSON, forced=True), (Tool(name),))
        return run(compiler.compile(None, rules))

    first = compile_tool("a")
    run(compiler.close())
    assert compile_tool("a") == first and not helpers()
    assert compile_tool("b") != first and helpers()


def test_a_helper_that_was_killed_costs_no_request(run, compiler):
    run(compiler.compile(PLAIN))
    [helper] = helpers()
    helper.kill()
    assert run(compiler.compile(PLAIN))
