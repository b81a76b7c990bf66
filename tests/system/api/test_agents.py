"""A tool loop on published weights, through the SDKs and frameworks that agents are built on."""

import json
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.examples import examples, page, run_example
from tests.support.servers import environment

pytestmark = pytest.mark.ci

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = "17 degrees in Oslo"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the weather in a city."}
OPTIONS = {"model": MODEL, "extra_body": {"temperature": 0, "seed": 1}}  # call ids follow the seed

FRAMEWORKS = Path(__file__).with_name("frameworks")
EXAMPLES = [code for _, code in examples(page("dialects.md")) if MODEL in code]
SDK_EXAMPLES = [code for code in EXAMPLES if "agent" not in code]


def chat_loop(url, streamed):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
    tools = [{"type": "function", "function": TOOL | {"parameters": CITY}}]

    def ask(*messages):
        if not streamed:
            return sdk.create(messages=messages, tools=tools, **OPTIONS).choices[0]
        with sdk.stream(messages=messages, tools=tools, **OPTIONS) as stream:
            return stream.get_final_completion().choices[0]

    first = ask(QUESTION)
    [call] = first.message.tool_calls
    last = ask(
        QUESTION, first.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    )
    assert (first.finish_reason, last.finish_reason) == ("tool_calls", "stop")
    return call.id, call.function.name, json.loads(call.function.arguments), last.message.content


def responses_loop(url, streamed):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").responses
    tools = [{"type": "function", **TOOL, "parameters": CITY}]

    def ask(*items):
        if not streamed:
            return sdk.create(input=list(items), tools=tools, **OPTIONS)
        with sdk.stream(input=list(items), tools=tools, **OPTIONS) as stream:
            return stream.get_final_response()

    [call] = ask(QUESTION).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    last = ask(QUESTION, call, result)
    assert call.status == last.status == "completed"
    return call.call_id, call.name, json.loads(call.arguments), last.output_text


def messages_loop(url, streamed):
    sdk = anthropic.Anthropic(base_url=url, api_key="unused").messages
    options = OPTIONS | {"tools": [TOOL | {"input_schema": CITY}], "max_tokens": 8192}

    def ask(*messages):
        if not streamed:
            return sdk.create(messages=messages, **options)
        with sdk.stream(messages=messages, **options) as stream:
            return stream.get_final_message()

    first = ask(QUESTION)
    [call] = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}
    last = ask(QUESTION, *turns)
    assert (first.stop_reason, last.stop_reason) == ("tool_use", "end_turn")
    return call.id, call.name, call.input, last.content[0].text


def test_the_loop_is_the_same_through_each_sdk_whole_and_streamed(granite):
    loops = (chat_loop, responses_loop, messages_loop)
    first, *others = (loop(granite.http_url, streamed) for loop in loops for streamed in (0, 1))
    _, name, arguments, answer = first
    assert (name, arguments) == ("get_weather", {"city": "Oslo"})
    assert "17" in answer
    assert others == [first] * 5


@pytest.mark.parametrize("code", SDK_EXAMPLES, ids=range(len(SDK_EXAMPLES)))
def test_an_example_prints_what_its_tool_said(code, granite, tmp_path):
    assert "17" in run_example("python", code, granite, tmp_path)


@pytest.fixture(scope="module")
def frameworks(tmp_path_factory):
    """The environment in which they can be imported. They are installed aside."""
    folder = tmp_path_factory.mktemp("frameworks")
    install = ("-m", "pip", "install", "--quiet", "--no-compile", "--target", folder)
    subprocess.run([sys.executable, *install, "-r", FRAMEWORKS / "requirements.txt"], check=True)
    quiet = {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    return {"PYTHONPATH": folder, **quiet}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "count"), [("langchain", 6), ("pydantic_ai", 6), ("openai_agents", 4)]
)
def test_a_framework_runs_the_loop_in_each_dialect(name, count, granite, frameworks):
    command = [sys.executable, FRAMEWORKS / "loops.py", name, granite.http_url, MODEL]
    ran = subprocess.run(command, env=environment(frameworks), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    loops = [json.loads(line) for line in ran.stdout.splitlines()]
    assert [(loop["cities"], "17" in loop["answer"]) for loop in loops] == [
        (["Oslo"], True)
    ] * count


@pytest.mark.long
def test_the_frameworks_examples_print_what_their_tool_said(granite, frameworks, tmp_path):
    langchain, pydantic_ai = (code for code in EXAMPLES if code not in SDK_EXAMPLES)
    for code in (langchain, pydantic_ai):
        assert "17" in run_example("python", code, granite, tmp_path, frameworks)
