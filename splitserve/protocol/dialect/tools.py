"""The tools that a body offers, and what it demands of them."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from splitserve.protocol.dialect.fields import Fields, convert
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Request, Tool, ToolChoice
from splitserve.protocol.strict_json import shorten


class ToolDemand(Struct, frozen=True):
    choice: ToolChoice = "auto"
    allowed: tuple[str, ...] = ()
    parallel: bool | None = None

    @classmethod
    def one_call_of(cls, name: str) -> "ToolDemand":
        return cls("required", (name,), False)


def with_tools(
    request: Request,
    body: Fields,
    read_tool: Callable[[Fields], Tool],
    demand: ToolDemand,
    ignore_tools: bool,
    name: str = "tools",
) -> Request:
    """Tools that the model will not see go unread, so that no kind or field is refused."""
    offered, forced = body.children(name), demand.choice == "required"
    seen = forced or (demand.choice == "auto" and not ignore_tools)
    tools = tuple(map(read_tool, offered)) if seen else ()
    if not tools:
        if forced:
            raise InvalidRequestError(f"A call is demanded, and there are no {name}; offer some.")
        return request
    return replace(
        request,
        tools=tools,
        tool_choice=demand.choice,
        allowed_tools=demand.allowed,
        parallel_tool_calls=demand.parallel,
    )


def check_kind(tool: Fields, kind: str) -> None:
    """`kind` is the dialect's word for a function that takes JSON and that the caller runs."""
    if (given := tool.take("type", str, kind)) != kind:
        raise InvalidRequestError(
            f"{tool.path('type')} '{shorten(given)}' is not supported; the server runs no tool, "
            f"so offer only those of the type '{kind}', which you run."
        )


def read_function(function: Fields, schema: str = "parameters") -> Tool:
    function.take("strict", object)  # every call follows its schema
    name, description = function.require("name", str), function.take("description", str)
    return Tool(name, description, function.json_text(schema))


def read_openai_demand(body: Fields, inner: Callable[[Fields, str], Fields]) -> ToolDemand:
    """`inner` finds the fields of an object of some type, which chat completions nest."""
    parallel = body.take("parallel_tool_calls", bool)
    given = body.take("tool_choice", str | dict, "auto")
    if isinstance(given, str):
        return ToolDemand(convert(given, ToolChoice, "tool_choice"), (), parallel)
    choice = Fields(given, "tool_choice")
    kind = choice.one_of("type", ("function", "allowed_tools"))
    details = inner(choice, kind)
    if kind == "function":
        demand = ToolDemand.one_call_of(details.require("name", str))
    else:
        names = tuple(
            inner(tool, tool.one_of("type", ("function",))).require("name", str)
            for tool in details.children("tools")
        )
        if not names:
            raise InvalidRequestError(f"{details.path('tools')} is empty; list at least one.")
        demand = ToolDemand(details.take("mode", ToolChoice, "auto"), names, parallel)
    details.finish()
    choice.finish()
    return demand
