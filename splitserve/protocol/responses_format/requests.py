"""A Responses body, read into records. What would be ignored wrongly is refused by name."""

from typing import Any

import msgspec
from msgspec.structs import replace

from splitserve.protocol.dialect.call import (
    Body,
    Call,
    call_for_one_answer,
    conversation,
    with_options,
)
from splitserve.protocol.dialect.fields import Fields, Int32
from splitserve.protocol.dialect.sampling import read_format
from splitserve.protocol.dialect.tools import (
    ToolDemand,
    check_kind,
    read_function,
    read_openai_demand,
    with_tools,
)
from splitserve.protocol.openai_format.requests import HARMLESS
from splitserve.protocol.records import ReasoningEffort, Request, Tool
from splitserve.protocol.responses_format.items import read_input
from splitserve.protocol.strict_json import read_object

# Beside those of chat completions. docs/dialects.md publishes the tables.
HARMLESS_IN_RESPONSES = (
    "client_metadata",
    "context_management",
    "max_tool_calls",  # it counts hosted tools alone
    "stream_options",
    "truncation",  # an input that is too long is refused, so nobody is misled
)
HARMLESS_IN_REASONING = ("context", "generate_summary", "summary")
HARMLESS_IN_FUNCTIONS = ("defer_loading", "output_schema")

NO_HISTORY = "the server stores nothing, so send the whole conversation as input"


def parse_response(body: Body, ignore_tools: bool = False) -> Call:
    fields = Fields(read_object(body, "The body"))
    for name in ("previous_response_id", "conversation", "prompt"):
        fields.refuse(name, NO_HISTORY)
    instructions = fields.take("instructions", str)
    request = conversation(read_input(fields, instructions), fields)
    demand = read_openai_demand(fields, lambda whole, _: whole)
    request = with_tools(request, fields, _tool, demand, ignore_tools)

    text, reasoning = fields.child("text"), fields.child("reasoning")
    form = text.free_form("format", default={"type": "text"})
    constraints = {"text.format": read_format(Fields(form, "text.format"))}
    text.finish(neutral={"verbosity": "medium"})
    effort = reasoning.take("effort", ReasoningEffort)
    reasoning.finish(HARMLESS_IN_REASONING, {"mode": "standard"})

    request = with_options(request, fields, _logprobs(fields), constraints)
    limit = fields.take("max_output_tokens", Int32, request.sampling.max_tokens)
    sampling = replace(request.sampling, max_tokens=limit)
    request = replace(request, sampling=sampling, reasoning_effort=effort)
    call = call_for_one_answer(request, fields)
    as_ids = fields.take("return_tokens_as_token_ids", bool, False)
    metadata = fields.free_form("metadata", default={})
    fields.finish((*HARMLESS, *HARMLESS_IN_RESPONSES), {"background": False})
    as_sent = {"instructions": instructions, "metadata": metadata, "text": {"format": form}}
    return replace(call, tokens_as_ids=as_ids, repeated=_repeated(request, demand, as_sent))


def _tool(tool: Fields) -> Tool:
    check_kind(tool, "function")
    function = read_function(tool)
    tool.finish(HARMLESS_IN_FUNCTIONS, {"allowed_callers": ["direct"], "async": False})
    return function


def _logprobs(fields: Fields) -> int | None:
    """All else that `include` can name belongs to hosted tools, or is in the answer anyway."""
    wanted = "message.output_text.logprobs" in fields.take("include", tuple[str, ...], ())
    alternatives: int = fields.take("top_logprobs", Int32, 0)
    return alternatives if wanted or alternatives else None


def _repeated(request: Request, demand: ToolDemand, as_sent: dict[str, Any]) -> dict[str, Any]:
    """A stream has these three times, so the large ones are encoded here, off the event loop."""
    tools = [
        {
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": tool.parameters and read_object(tool.parameters, "A tool's parameters"),
            "strict": True,
        }
        for tool in request.tools
    ]
    large = as_sent | {"tools": tools}
    return {
        **{name: msgspec.Raw(msgspec.json.encode(value)) for name, value in large.items()},
        "tool_choice": _tool_choice(demand),
        "parallel_tool_calls": demand.parallel is not False,
        "reasoning": {"effort": request.reasoning_effort},
        "max_output_tokens": request.sampling.max_tokens,
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
    }


def _tool_choice(demand: ToolDemand) -> str | dict[str, Any]:
    allowed = [{"type": "function", "name": name} for name in demand.allowed]
    if not allowed:
        return demand.choice
    if demand == ToolDemand.one_call_of(demand.allowed[0]):
        return allowed[0]
    return {"type": "allowed_tools", "mode": demand.choice, "tools": allowed}
