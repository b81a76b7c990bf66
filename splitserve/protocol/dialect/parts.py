"""A message's content, read by a dialect's table of the kinds of parts."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Literal

from splitserve.protocol.data_urls import decode_base64, decode_data_url, is_data_url
from splitserve.protocol.dialect.fields import Fields
from splitserve.protocol.records import Audio, Detail, Media, Message, Video

Parts = tuple[str | Media, ...]
PartReaders = Mapping[str, Callable[[Fields], Parts]]  # by a part's `type`

NO_FILES = "the server stores no files, so send this one's bytes"


def content_of(holder: Fields, name: str) -> Iterator[str | Fields]:
    """The parts of a field that is a string, or a list of strings and objects."""
    content, path = holder.take(name, str | list, ""), holder.path(name)
    for i, part in enumerate([content] if isinstance(content, str) else content):
        yield part if isinstance(part, str) else Fields(part, f"{path}[{i}]")


def read_parts(holder: Fields, name: str, readers: PartReaders, harmless: Collection[str]) -> Parts:
    parts: list[str | Media] = []
    for part in content_of(holder, name):
        if isinstance(part, str):
            parts.append(part)
        else:
            parts += readers[part.one_of("type", readers)](part)
            part.finish(harmless)
    return tuple(parts)


def text_part(part: Fields, name: str = "text") -> Parts:
    return (part.require(name, str),)


def url_part(kind: type[Media], name: str, part: Fields) -> Parts:
    """The field `name` is a URL, or an object that has one."""
    value = part.require(name, str | dict)
    source = Fields({"url": value} if isinstance(value, str) else value, part.path(name))
    media = media_at(kind, source, "url")
    source.finish()
    return (media,)


def media_at(kind: type[Media], source: Fields, name: str) -> Media:
    """The file at the URL in the field `name`."""
    url, detail = source.require(name, str), _detail(source)
    if is_data_url(url):
        return kind(decode_data_url(url, source.path(name)), detail)
    return kind(url=url, detail=detail)


def media_in(kind: type[Media], source: Fields, name: str) -> Media:
    """The file whose base64 is in the field `name`."""
    return kind(decode_base64(source.require(name, str), source.path(name)), _detail(source))


def join_turns(pieces: Iterable[Message], roles: Collection[str]) -> tuple[Message, ...]:
    """Makes one turn of the neighbours that share one of these roles."""
    turns: list[Message] = []
    for role, group in groupby(pieces, key=lambda piece: piece.role):
        neighbours = list(group)
        turns += [_joined(role, neighbours)] if role in roles else neighbours
    return tuple(turns)


def _joined(role: str, pieces: list[Message]) -> Message:
    return Message(
        role,
        tuple(part for piece in pieces for part in piece.parts if part != "") or ("",),
        tuple(call for piece in pieces for call in piece.tool_calls),
        reasoning="\n".join(piece.reasoning for piece in pieces if piece.reasoning),
    )


def _detail(source: Fields) -> Detail:
    detail: Detail | Literal["original"] = source.take(
        "detail", Literal[Detail, "original"], "auto"
    )
    return "high" if detail == "original" else detail


def _input_audio(part: Fields) -> Parts:
    source = Fields(part.require("input_audio", object), part.path("input_audio"))
    audio = media_in(Audio, source, "data")
    source.finish(("format",))  # the content decides
    return (audio,)


# Every dialect takes these as chat completions do.
VIDEO_AND_AUDIO: PartReaders = {
    "video_url": partial(url_part, Video, "video_url"),
    "audio_url": partial(url_part, Audio, "audio_url"),
    "input_audio": _input_audio,
}
