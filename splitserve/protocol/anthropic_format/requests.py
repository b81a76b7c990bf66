"""A Messages body, read into records. What would be ignored wrongly is refused by name."""

from msgspec.structs import replace

from splitserve.protocol.anthropic_format.blocks import read_turns
from splitserve.protocol.dialect.call import (
    Body,
    Call,
    call_for_one_answer,
    conversation,
    with_options,
)
from splitserve.protocol.dialect.fields import Fields
from splitserve.protocol.dialect.sampling import read_format
from splitserve.protocol.dialect.tools import ToolDemand, check_kind, read_function, with_tools
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import ReasoningEffort, Request, Tool, ToolChoice
from splitserve.protocol.strict_json import read_object

# docs/dialects.md publishes the tables.
HARMLESS_IN_MESSAGES_API = (
    "cache_control",
    "context_management",  # a history that is too long is refused, so nobody is misled
    "diagnostics",
    "inference_geo",
    "metadata",
    "service_tier",
    "speed",
)
HARMLESS_IN_THINKING = ("block_binding", "budget_tokens", "display")
HARMLESS_IN_TOOLS = ("cache_control", "defer_loading", "eager_input_streaming")

_CHOICES: dict[str, ToolChoice] = {"auto": "auto", "none": "none", "any": "required"}


class ThreadRefusedError(InvalidRequestError):
    """The SDK's tool runner asks for a thread unbidden, and does without at this error's code."""


def parse_messages(body: Body, ignore_tools: bool = False) -> Call:
    fields = Fields(read_object(body, "The body"))
    if "thread" in fields:
        raise ThreadRefusedError(
            "thread is not supported; the server stores nothing, so send the whole conversation."
        )
    request = _with_prefill(conversation(read_turns(fields), fields))
    request = with_tools(request, fields, _tool, _demand(fields), ignore_tools)

    output = fields.child("output_config")
    constraints = {
        holder.path(name): read_format(holder.child(name))
        for holder, name in ((output, "format"), (fields, "output_format"))
        if name in holder
    }
    effort = _effort(fields, output.take("effort", ReasoningEffort))
    output.finish()

    request = with_options(request, fields, None, constraints)
    stop = request.sampling.stop + fields.take("stop_sequences", tuple[str, ...], ())
    request = replace(
        request,
        sampling=replace(request.sampling, stop=stop),
        reasoning_effort=effort,
        clamp_max_tokens=True,  # the field is required, so clients send a large constant
    )
    call = call_for_one_answer(request, fields)
    fields.finish(HARMLESS_IN_MESSAGES_API, {"mcp_servers": []})
    # A stream's first event counts the prompt.
    return replace(call, requests=(replace(call.requests[0], return_token_ids=True),))


def _with_prefill(request: Request) -> Request:
    """The answer goes on from an assistant's last turn."""
    last = request.messages[-1]
    if last.role != "assistant" or request.add_generation_prompt is not None:
        return request
    if last.tool_calls:
        raise InvalidRequestError("The last message has a tool_use; add one with its tool_result.")
    if last.parts == ("",) and len(request.messages) > 1:
        return replace(request, messages=request.messages[:-1])
    return replace(request, continue_final_message=True)


def _tool(tool: Fields) -> Tool:
    check_kind(tool, "custom")
    function = read_function(tool, "input_schema")
    tool.finish(HARMLESS_IN_TOOLS, {"allowed_callers": ["direct"], "input_examples": []})
    return function


def _demand(fields: Fields) -> ToolDemand:
    choice = fields.child("tool_choice")
    kind = choice.one_of("type", (*_CHOICES, "tool"), "auto")
    parallel = False if choice.take("disable_parallel_tool_use", bool) else None
    if kind == "tool":
        demand = ToolDemand.one_call_of(choice.require("name", str))
    else:
        demand = ToolDemand(_CHOICES[kind], (), parallel)
    choice.finish()
    return demand


def _effort(fields: Fields, effort: ReasoningEffort | None) -> ReasoningEffort | None:
    """With no `thinking`, the model does as it would in the other dialects."""
    if "thinking" not in fields:
        return effort
    thinking = fields.child("thinking")
    kind = thinking.one_of("type", ("enabled", "adaptive", "disabled"))
    thinking.finish(HARMLESS_IN_THINKING)
    return "none" if kind == "disabled" else effort or "high"
