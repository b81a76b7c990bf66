"""The `input` of a Responses body, which holds earlier answers' output items as they were."""

from collections.abc import Callable
from functools import partial

from splitserve.protocol.dialect.fields import Fields
from splitserve.protocol.dialect.parts import (
    NO_FILES,
    VIDEO_AND_AUDIO,
    PartReaders,
    Parts,
    content_of,
    join_turns,
    media_at,
    media_in,
    read_parts,
    text_part,
)
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Document, Image, Message, ToolCall

# In an item or a part. docs/dialects.md publishes the table.
HARMLESS_IN_ITEMS = (
    "annotations",
    "caller",
    "encrypted_content",
    "filename",
    "id",
    "index",
    "logprobs",
    "name",
    "parsed",
    "parsed_arguments",
    "phase",
    "prompt_cache_breakpoint",
    "status",
)


def read_input(body: Fields, instructions: str | None) -> tuple[Message, ...]:
    items = list(map(_item, content_of(body, "input"))) if "input" in body else []
    if not items:
        raise InvalidRequestError("input is missing or empty; send a string or a list of items.")
    system = [Message("system", (instructions,))] if instructions else []
    return join_turns(system + items, ("assistant",))


def _item(item: str | Fields) -> Message:
    if isinstance(item, str):
        return Message("user", (item,))
    piece = _ITEMS[item.one_of("type", _ITEMS, "message")](item)
    item.finish(HARMLESS_IN_ITEMS)
    return piece


def _message(item: Fields) -> Message:
    role = item.one_of("role", ("system", "developer", "user", "assistant"))
    return Message(role, read_parts(item, "content", _PARTS, HARMLESS_IN_ITEMS))


def _reasoning(item: Fields) -> Message:
    """Another server's item may have only a summary."""
    content, summary = (
        "\n".join(part.require("text", str) for part in item.children(name))
        for name in ("content", "summary")
    )
    return Message("assistant", (), reasoning=content or summary)


def _function_call(item: Fields) -> Message:
    call_id, name = item.require("call_id", str), item.require("name", str)
    call = ToolCall(call_id, name, item.json_text("arguments", required=True))
    return Message("assistant", (), (call,))


def _function_call_output(item: Fields) -> Message:
    parts = read_parts(item, "output", _PARTS, HARMLESS_IN_ITEMS)
    return Message("tool", parts, tool_call_id=item.require("call_id", str))


def _image(part: Fields) -> Parts:
    part.refuse("file_id", NO_FILES)
    return (media_at(Image, part, "image_url"),)


def _file(part: Fields) -> Parts:
    part.refuse("file_id", NO_FILES)
    if "file_url" in part:
        return (media_at(Document, part, "file_url"),)
    return (media_in(Document, part, "file_data"),)


_ITEMS: dict[str, Callable[[Fields], Message]] = {
    "message": _message,
    "reasoning": _reasoning,
    "function_call": _function_call,
    "function_call_output": _function_call_output,
}
_PARTS: PartReaders = {
    "input_text": text_part,
    "output_text": text_part,
    "refusal": partial(text_part, name="refusal"),
    "input_image": _image,
    "input_file": _file,
    **VIDEO_AND_AUDIO,
}
