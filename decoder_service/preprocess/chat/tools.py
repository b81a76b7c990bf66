"""Tools, earlier calls and system messages, in the forms that chat templates take."""

import json
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from decoder_service.tokenizer.formats import PLAIN_JSON
from splitserve.protocol import strict_json
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Media, Message, Request, Tool, ToolCall

_SYSTEM_ROLES = {"system", "developer"}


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
    turns: list[tuple[Message, list[str | Media]]] = []
    offer, follows_result = _offer(callable_tools(request)), False
    for message in request.messages:
        role = "user" if message.role == "tool" else message.role
        if not (follows_result and role == "user"):
            turns.append((replace(message, role=role, tool_calls=()), []))
        parts = turns[-1][1]
        if offer and role == "user":
            parts.append(offer)
            offer = ""
        parts += [*message.parts, *map(_written, message.tool_calls)]
        follows_result = message.role == "tool"
    messages = (
        turn if len(parts) == len(turn.parts) else replace(turn, parts=_on_lines(parts))
        for turn, parts in turns
    )
    return replace(request, messages=tuple(messages), tools=())


def with_one_system(request: Request) -> Request:
    """For a template that would drop or refuse a system message that is not the first.

    Those at the start become one. A later one is the user's, so the turns before it stay cached.
    """
    runs: list[list[Message]] = []
    for message in request.messages:
        roles = {runs[-1][-1].role, message.role} if runs else set()
        opens = len(runs) == 1 and runs[0][0].role in _SYSTEM_ROLES
        if roles & _SYSTEM_ROLES and roles - _SYSTEM_ROLES <= (set() if opens else {"user"}):
            runs[-1].append(message)
        else:
            runs.append([message])
    messages: list[Message] = []
    for first, *others in runs:
        if messages and first.role in _SYSTEM_ROLES:
            first = replace(first, role="user")
        parts = [part for message in (first, *others) for part in message.parts]
        messages.append(replace(first, parts=_on_lines(parts)) if others else first)
    return replace(request, messages=tuple(messages))


def _offer(tools: tuple[Tool, ...]) -> str:
    lines = [json.dumps(declaration(tool)["function"], ensure_ascii=False) for tool in tools]
    heading = "Answer with a call of one of these functions:"
    return "\n".join([heading, *lines, ""]) if tools else ""


def _on_lines(parts: list[str | Media]) -> tuple[str | Media, ...]:
    """Neighbouring texts as one, since a template may trim each part and run them together."""
    joined: list[str | Media] = []
    for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
        neighbours = list(run)
        joined += ["\n".join(map(str, neighbours))] if is_text else neighbours
    return tuple(joined)


def _written(call: ToolCall) -> str:
    arguments = json.dumps(arguments_of(call), ensure_ascii=False)
    return PLAIN_JSON.head + call.name + PLAIN_JSON.middle + arguments + PLAIN_JSON.tail


def _object(text: str, name: str) -> dict[str, Any]:
    value = strict_json.read_object(text, name)
    strict_json.check(value, name)
    return value
