"""OpenAI request bodies, read into records. What would be ignored wrongly is refused by name."""

import sys
from typing import Any, Literal

from msgspec.structs import replace

from splitserve.protocol.dialect.call import Body, Call, conversation, with_options
from splitserve.protocol.dialect.fields import Fields, Int32, convert
from splitserve.protocol.dialect.tools import (
    ToolDemand,
    check_kind,
    read_function,
    read_openai_demand,
    with_tools,
)
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format.messages import read_messages
from splitserve.protocol.records import ReasoningEffort, Request, Tool
from splitserve.protocol.strict_json import read_object

# docs/api.md publishes both tables.
HARMLESS = (
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
NEUTRAL: dict[str, Any] = {
    "best_of": 1,
    "documents": [],
    "echo": False,
    "length_penalty": 1,
    "logits_processors": [],
    "modalities": ["text"],
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
    "verbosity": "medium",
}

_NEUTRAL_IN_COMPLETIONS = {"reasoning_effort": "none", "tool_choice": "none", "tools": []}


def parse_chat(body: Body, ignore_tools: bool = False) -> Call:
    fields = Fields(read_object(body, "The body"))
    wanted, alternatives = fields.take("logprobs", bool), fields.take("top_logprobs", Int32, 0)
    if alternatives and not wanted:
        raise InvalidRequestError("top_logprobs needs logprobs to be true.")
    request, functions = _with_tools(_conversation(fields), fields, ignore_tools)
    request = _with_options(request, fields, alternatives if wanted else None)
    call = _call(fields, request, chat=True)
    fields.finish(HARMLESS, NEUTRAL)
    return replace(call, functions=functions)


def parse_completion(body: Body, most_answers: int = sys.maxsize) -> Call:
    """`most_answers` is the queue's depth: a list that asks for more would never get in."""
    fields = Fields(read_object(body, "The body"))
    prompt = fields.require("prompt", str | list)
    logprobs = fields.take("logprobs", Int32 | bool)
    if isinstance(logprobs, bool):  # the chat form of the field
        logprobs = 0 if logprobs else None
    request = _with_options(Request(), fields, logprobs)
    call = _call(fields, request, chat=False)
    if fields.take("echo", bool):
        call, request = _with_echo(call, request)
    neutral = NEUTRAL | _NEUTRAL_IN_COMPLETIONS | {"best_of": request.sampling.n or 1}
    fields.finish((*HARMLESS, "parallel_tool_calls"), neutral)
    prompts = _prompts(prompt, max(request.choices, 1), most_answers)
    return replace(call, requests=tuple(replace(request, **each) for each in prompts))


def parse_tokenize(body: Body, ignore_tools: bool = False) -> Request:
    fields = Fields(read_object(body, "The body"))
    chat = "prompt" not in fields
    request = _conversation(fields) if chat else Request(prompt=fields.take("prompt", str))
    request, _ = _with_tools(request, fields, ignore_tools)
    request = replace(
        request,
        model=fields.take("model", str) or None,
        add_special_tokens=fields.take("add_special_tokens", bool),
    )
    fields.finish(HARMLESS, {"return_token_strs": False})
    return request


def parse_detokenize(body: Body) -> tuple[int, ...]:
    fields = Fields(read_object(body, "The body"))
    tokens: tuple[int, ...] = fields.require("tokens", tuple[Int32, ...])
    fields.finish(("model",))
    return tokens


def _conversation(fields: Fields) -> Request:
    effort = fields.take("reasoning_effort", ReasoningEffort)
    return replace(conversation(read_messages(fields), fields), reasoning_effort=effort)


def _with_tools(request: Request, fields: Fields, ignore_tools: bool) -> tuple[Request, bool]:
    """Also tells whether they came in the older form, as `functions`."""
    demand = read_openai_demand(fields, Fields.child)
    newer = with_tools(request, fields, _tool, demand, ignore_tools)
    older = with_tools(request, fields, _function, _older_demand(fields), ignore_tools, "functions")
    if newer.tools and older.tools:
        raise InvalidRequestError("tools and functions both offer tools; send one.")
    return (older, True) if older.tools else (newer, False)


def _tool(tool: Fields) -> Tool:
    check_kind(tool, "function")
    function = _function(tool.child("function"))
    tool.finish(("cache_control", "strict"))
    return function


def _function(function: Fields) -> Tool:
    tool = read_function(function)
    function.finish(neutral={"type": "function"})
    return tool


def _older_demand(fields: Fields) -> ToolDemand:
    given = fields.take("function_call", str | dict, "auto")
    if isinstance(given, dict):
        return ToolDemand.one_call_of(Fields(given, "function_call").require("name", str))
    return ToolDemand(convert(given, Literal["auto", "none"], "function_call"), parallel=False)


def _prompts(prompt: str | list[Any], n: int, most_answers: int) -> list[dict[str, Any]]:
    """A string, token ids, or a list of either, as fields of `Request`."""
    if prompt == []:
        raise InvalidRequestError("prompt is an empty list; send text or token ids.")
    several = isinstance(prompt, list) and isinstance(prompt[0], str | list)
    if several and len(prompt) * n > most_answers:
        raise InvalidRequestError(
            f"prompt asks for {len(prompt) * n} answers and the queue holds {most_answers}; "
            "send fewer or raise --max-queued-requests."
        )
    prompts = [
        convert(item, str | tuple[Int32, ...], f"prompt[{i}]" if several else "prompt")
        for i, item in enumerate(prompt if several else [prompt])
    ]
    return [{"prompt" if isinstance(item, str) else "prompt_token_ids": item} for item in prompts]


def _with_options(request: Request, fields: Fields, logprobs: int | None) -> Request:
    to_score = fields.take("score_token_ids", tuple[tuple[Int32, ...], ...])
    if to_score == ():
        raise InvalidRequestError("score_token_ids is empty; send a list of ids for each answer.")
    request = with_options(request, fields, 0 if to_score and logprobs is None else logprobs, {})
    return replace(request, score_token_ids=to_score or ())


def _call(fields: Fields, request: Request, *, chat: bool) -> Call:
    options = fields.child("stream_options")
    include_usage = options.take("include_usage", bool, False)
    options.finish(("continuous_usage_stats", "include_obfuscation"))
    return Call(
        chat=chat,
        requests=(request,),
        stream=fields.take("stream", bool, False),
        include_usage=include_usage,
        token_ids=request.return_token_ids,
        prompt_logprobs=request.sampling.prompt_logprobs is not None,
        tokens_as_ids=fields.take("return_tokens_as_token_ids", bool, False),
    )


def _with_echo(call: Call, request: Request) -> tuple[Call, Request]:
    sampling = request.sampling
    prompt_only = sampling.max_tokens == 0
    if prompt_only:
        sampling = replace(sampling, max_tokens=1)
    if sampling.prompt_logprobs is None:
        sampling = replace(sampling, prompt_logprobs=sampling.logprobs)
    return (
        replace(call, echo=True, prompt_only=prompt_only),
        replace(request, sampling=sampling, return_token_ids=True),
    )
