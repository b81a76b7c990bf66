"""The `messages` of a chat body."""

from functools import partial
from typing import Any

from msgspec.structs import replace

from splitserve.protocol.dialect.fields import Fields
from splitserve.protocol.dialect.parts import (
    NO_FILES,
    VIDEO_AND_AUDIO,
    PartReaders,
    Parts,
    media_in,
    read_parts,
    text_part,
    url_part,
)
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Document, Image, Message, ToolCall

# What client libraries add to a message, a part or a call. docs/api.md publishes both tables.
HARMLESS_IN_MESSAGES = (
    "annotations",
    "cache_control",
    "id",
    "index",
    "metadata",
    "name",
    "parsed",
    "parsed_arguments",
    "prompt_cache_breakpoint",
    "provider_specific_fields",
    "reasoning",  # where it is not an assistant's text
    "reasoning_content",  # likewise
    "reasoning_details",
    "thinking_blocks",
)
NEUTRAL_IN_MESSAGES: dict[str, Any] = {"function_call": {}, "images": [], "tool_calls": []}

_FUNCTION_CALL_ID = "call_0"  # the older form has one call at a time, and so no ids


def read_messages(body: Fields) -> tuple[Message, ...]:
    turns = body.require("messages", list)
    if not turns:
        raise InvalidRequestError("messages is empty; send at least one.")
    return tuple(_message(Fields(turn, f"messages[{i}]")) for i, turn in enumerate(turns))


def _message(turn: Fields) -> Message:
    role = turn.require("role", str)
    parts = read_parts(turn, "content", _PARTS, HARMLESS_IN_MESSAGES)
    if refusal := turn.take("refusal", str):  # what the assistant said in place of an answer
        parts = (refusal,) if parts == ("",) else (*parts, refusal)
    message = Message(role, parts)
    if role == "assistant":
        message = replace(message, tool_calls=_calls(turn), reasoning=_reasoning(turn))
    elif role == "tool":
        message = replace(message, tool_call_id=turn.take("tool_call_id", str, ""))
    elif role == "function":
        message = Message("tool", parts, tool_call_id=_FUNCTION_CALL_ID)
    turn.finish(HARMLESS_IN_MESSAGES, NEUTRAL_IN_MESSAGES)
    return message


def _reasoning(turn: Fields) -> str:
    given = [turn.take(name, object) for name in ("reasoning", "reasoning_content")]
    return next((text for text in given if text and isinstance(text, str)), "")


def _calls(turn: Fields) -> tuple[ToolCall, ...]:
    calls = []
    for call in turn.children("tool_calls"):
        call.one_of("type", ("function",), "function")
        calls.append(_call(call.take("id", str, ""), call.child("function")))
        call.finish(HARMLESS_IN_MESSAGES)
    if older := turn.take("function_call", dict):
        calls.append(_call(_FUNCTION_CALL_ID, Fields(older, turn.path("function_call"))))
    return tuple(calls)


def _call(call_id: str, function: Fields) -> ToolCall:
    call = ToolCall(call_id, function.require("name", str), function.json_text("arguments") or "")
    function.finish(HARMLESS_IN_MESSAGES)
    return call


def _file(part: Fields) -> Parts:
    file = part.child("file")
    file.refuse("file_id", NO_FILES)
    document = media_in(Document, file, "file_data")
    file.finish(("filename", "format"))  # the content decides
    return (document,)


_PARTS: PartReaders = {
    "text": text_part,
    "refusal": partial(text_part, name="refusal"),
    "image_url": partial(url_part, Image, "image_url"),
    "file": _file,
    **VIDEO_AND_AUDIO,
}
