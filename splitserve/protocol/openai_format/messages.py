"""The `messages` of a chat body."""

from typing import Any, Literal

from splitserve.protocol.data_urls import decode_base64, decode_data_url, is_data_url
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.openai_format.fields import Fields
from splitserve.protocol.records import Audio, Detail, Image, Media, Message, Video
from splitserve.protocol.strict_json import shorten

_MEDIA: dict[str, type[Media]] = {"image_url": Image, "video_url": Video, "audio_url": Audio}

# What client libraries add to a message or a part. docs/api.md publishes both tables.
HARMLESS_IN_MESSAGES = (
    "annotations",
    "cache_control",
    "id",
    "index",
    "metadata",
    "name",
    "parsed",
    "prompt_cache_breakpoint",
    "provider_specific_fields",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "thinking_blocks",
)
NEUTRAL_IN_MESSAGES: dict[str, Any] = {"function_call": {}, "images": [], "tool_calls": []}


def read_messages(body: Fields) -> tuple[Message, ...]:
    turns = body.require("messages", list)
    if not turns:
        raise InvalidRequestError("messages is empty; send at least one.")
    return tuple(_message(Fields(turn, f"messages[{i}]")) for i, turn in enumerate(turns))


def _message(turn: Fields) -> Message:
    role = turn.require("role", str)
    content = turn.take("content", str | list, "")
    refusal = turn.take("refusal", str)  # what the assistant said in place of an answer
    turn.finish(HARMLESS_IN_MESSAGES, NEUTRAL_IN_MESSAGES)
    if refusal and not content:
        return Message(role, (refusal,))
    if isinstance(content, str):
        parts: tuple[str | Media, ...] = (content,)
    else:
        path = turn.path("content")
        parts = tuple(_part(part, f"{path}[{i}]") for i, part in enumerate(content))
    return Message(role, (*parts, refusal) if refusal else parts)


def _part(value: Any, path: str) -> str | Media:
    if isinstance(value, str):
        return value
    fields = Fields(value, path)
    kind = fields.require("type", str)
    part: str | Media
    if kind in ("text", "refusal"):
        part = fields.require(kind, str)
    elif kind in _MEDIA:
        source = fields.require(kind, str | dict)
        source = {"url": source} if isinstance(source, str) else source
        part = _media(_MEDIA[kind], Fields(source, fields.path(kind)))
    elif kind == "input_audio":
        part = _input_audio(Fields(fields.require(kind, Any), fields.path(kind)))
    else:
        raise InvalidRequestError(
            f"{path}.type '{shorten(kind)}' is not supported; "
            f"use one of text, {', '.join(_MEDIA)}, input_audio."
        )
    fields.finish(HARMLESS_IN_MESSAGES)
    return part


def _input_audio(source: Fields) -> Audio:
    data = source.require("data", str)
    source.finish(("format",))  # the content decides
    return Audio(decode_base64(data, source.path("data")))


def _media(kind: type[Media], source: Fields) -> Media:
    url = source.require("url", str)
    detail = source.take("detail", Literal[Detail, "original"], "auto").replace("original", "high")
    source.finish()
    if is_data_url(url):
        return kind(decode_data_url(url, source.path("url")), detail)
    return kind(url=url, detail=detail)
