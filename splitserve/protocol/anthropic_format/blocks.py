"""The `system` and `messages` of a Messages body, which hold content blocks."""

from collections.abc import Callable, Iterator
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
from splitserve.protocol.records import Document, Image, Media, Message, ToolCall

# docs/dialects.md publishes the table.
HARMLESS_IN_BLOCKS = (
    "cache_control",
    "caller",
    "citations",
    "index",
    "parsed_output",
    "signature",
    "transformations",
)

# A coding agent puts this first, with a hash that differs each time. It is not for the model, and
# no prefix would be cached behind it.
_BILLING = "x-anthropic-billing-header:"


def read_turns(body: Fields) -> tuple[Message, ...]:
    system = tuple(
        part
        for part in _content(body, "system")
        if isinstance(part, Media) or (part and not part.startswith(_BILLING))
    )
    turns = body.require("messages", list)
    if not turns:
        raise InvalidRequestError("messages is empty; send at least one.")
    pieces = [Message("system", system)] if system else []
    for i, turn in enumerate(turns):
        pieces += _pieces(Fields(turn, f"messages[{i}]"))
    return join_turns(pieces, ("system", "user", "assistant"))


def _pieces(turn: Fields) -> Iterator[Message]:
    """A message for each block, since a user's turn holds the results that are a tool's turns."""
    role = turn.one_of("role", _OWN_BLOCKS)
    own = _OWN_BLOCKS[role]
    for block in list(content_of(turn, "content")) or [""]:
        if isinstance(block, str):
            yield Message(role, (block,))
            continue
        kind = block.one_of("type", (*_PARTS, *own))
        yield own[kind](block) if kind in own else Message(role, _PARTS[kind](block))
        block.finish(HARMLESS_IN_BLOCKS)
    turn.finish(HARMLESS_IN_BLOCKS)


def _content(holder: Fields, name: str) -> Parts:
    return read_parts(holder, name, _PARTS, HARMLESS_IN_BLOCKS)


def _thinking(block: Fields) -> Message:
    return Message("assistant", (), reasoning=block.require("thinking", str))


def _redacted_thinking(block: Fields) -> Message:
    block.take("data", str)  # only the server that wrote it can read it
    return Message("assistant", ())


def _tool_use(block: Fields) -> Message:
    call_id, name = block.require("id", str), block.require("name", str)
    call = ToolCall(call_id, name, block.json_text("input", required=True))
    return Message("assistant", (), (call,))


def _tool_result(block: Fields) -> Message:
    parts = _content(block, "content")
    status = block.one_of("status", ("completed", "failed"), "completed")
    if block.take("is_error", bool) or status == "failed":
        parts = ("Error: ", *parts)  # no chat template has a field for it
    return Message("tool", parts, tool_call_id=block.require("tool_use_id", str))


def _source(kind: type[Media], block: Fields) -> Parts:
    source = Fields(block.require("source", object), block.path("source"))
    source.refuse("file_id", NO_FILES)
    form = source.one_of("type", ("base64", "url", *(("text", "content") * (kind is Document))))
    parts: Parts
    if form == "base64":
        parts = (media_in(kind, source, "data"),)
    elif form == "url":
        parts = (media_at(kind, source, "url"),)
    elif form == "text":
        parts = text_part(source, "data")
    else:
        parts = read_parts(source, "content", _TEXT_AND_IMAGES, HARMLESS_IN_BLOCKS)
    source.finish(("media_type",))  # the content decides
    return parts


def _document(block: Fields) -> Parts:
    block.child("citations").finish(neutral={"enabled": False})
    labels = (block.take(name, str) for name in ("title", "context"))
    return (*(f"{label}\n" for label in labels if label), *_source(Document, block))


_TEXT_AND_IMAGES: PartReaders = {"text": text_part, "image": partial(_source, Image)}
_PARTS: PartReaders = {**_TEXT_AND_IMAGES, "document": _document, **VIDEO_AND_AUDIO}
_OWN_BLOCKS: dict[str, dict[str, Callable[[Fields], Message]]] = {  # by role
    "user": {"tool_result": _tool_result},
    "assistant": {
        "thinking": _thinking,
        "redacted_thinking": _redacted_thinking,
        "tool_use": _tool_use,
    },
    "system": {},
}
