"""Tools and earlier calls, in the forms that chat templates take."""

import json
from typing import Any

from msgspec.structs import replace

from decoder_service.tokenizer.formats import PLAIN_JSON
from splitserve.protocol import strict_json
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Media, Message, Request, Tool, ToolCall


def tool_size(tool: Tool) -> int:
    return len(tool.name) + len(tool.description or "") + len(tool.parameters or "")


def callable_tools(request: Request) -> tuple[Tool, ...]:
    allowed = set(request.allowed_tools)
    return tuple(tool for tool in request.tools if tool.name in allowed or not allowed)


def declaration(tool: Tool) -> dict[str, Any]:
    """Templates print it, so its keys have the order that transformers gives a function's."""
    function: dict[str, Any] = {"name": tool.name}
    if tool.description is not None:
        function["description"] = tool.description
    if tool.parameters:
        function["parameters"] = _object(tool.parameters, f"The schema of the tool {tool.name}")
    return {"type": "function", "function": function}


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Agents send back a call that was cut off, with the error that it caused."""
    try:
        return _object(call.arguments.strip() or "{}", "arguments")
    except InvalidRequestError:
        return {"arguments": call.arguments}


def tools_as_text(request: Request) -> Request:
    """For a template that would leave tools, calls and results out. Roles still take turns."""
    messages: list[Message] = []
    parts: list[list[str | Media]] = []
    offer, follows_result = _offer(callable_tools(request)), False
    for message in request.messages:
        role = "user" if message.role == "tool" else message.role
        if follows_result and role == "user":
            parts[-1] += ["\n", *message.parts]
        else:
            messages.append(replace(message, role=role, tool_calls=()))
            parts.append(list(message.parts))
        if message.tool_calls:
            calls = "\n".join(map(_written, message.tool_calls))
            parts[-1] = [*filter(None, parts[-1]), calls]
        if offer and role == "user":
            parts[-1].insert(0, offer)
            offer = ""
        follows_result = message.role == "tool"
    turns = (replace(turn, parts=tuple(own)) for turn, own in zip(messages, parts, strict=True))
    return replace(request, messages=tuple(turns), tools=())


def _offer(tools: tuple[Tool, ...]) -> str:
    lines = [json.dumps(declaration(tool)["function"], ensure_ascii=False) for tool in tools]
    return (
        "\n".join(["Answer with a call of one of these functions:", *lines, "\n"]) if lines else ""
    )


def _written(call: ToolCall) -> str:
    arguments = json.dumps(arguments_of(call), ensure_ascii=False)
    return PLAIN_JSON.head + call.name + PLAIN_JSON.middle + arguments + PLAIN_JSON.tail


def _object(text: str, name: str) -> dict[str, Any]:
    value = strict_json.read_object(text, name)
    strict_json.check(value, name)
    return value
