"""Records to protobuf messages and back, for both the gRPC edge and the client.

Fields pair up by name, so a new plain field needs no code here.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, get_args

import msgspec
from google.protobuf.message import Message as ProtoMessage
from msgspec.structs import asdict

from splitserve.protocol import strict_json
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import (
    Audio,
    Detail,
    Document,
    Image,
    Media,
    Message,
    ReasoningEffort,
    Reply,
    Request,
    Sampling,
    Tool,
    ToolCall,
    ToolChoice,
    Trace,
    Video,
)
from splitserve.v1 import admin_pb2
from splitserve.v1 import inference_pb2 as pb

R = TypeVar("R", bound=msgspec.Struct)
P = TypeVar("P", bound=ProtoMessage)

_MEDIA: dict[str, type[Media]] = {media.kind: media for media in (Image, Video, Audio, Document)}
_JSON_FIELDS = ("chat_template_kwargs", "mm_processor_kwargs")
_CHOICES = {"tool_choice": get_args(ToolChoice), "reasoning_effort": get_args(ReasoningEffort)}
_CHUNK_BYTES = 2**20  # by default, a gRPC client takes no message over 4 MiB


def to_proto(record: msgspec.Struct, kind: type[P]) -> P:
    return kind(**msgspec.to_builtins(record, builtin_types=(bytes,)))


def from_proto(message: ProtoMessage, kind: type[R]) -> R:
    return msgspec.convert(_fields(message), kind)


def message_of(kind: type[P], /, **fields: Any) -> P:
    """A message of a caller's values. One that does not fit is refused by its name."""
    message = kind()
    for name, value in fields.items():
        _merge(message, name, value)
    return message


def traces_to_proto(traces: Iterable[Trace]) -> Iterator[admin_pb2.TraceChunk]:
    for trace in traces:
        for start in range(0, len(trace.data) or 1, _CHUNK_BYTES):
            yield admin_pb2.TraceChunk(
                name=trace.name, data=trace.data[start : start + _CHUNK_BYTES]
            )


def traces_from_proto(chunks: Iterable[admin_pb2.TraceChunk]) -> tuple[Trace, ...]:
    parts: dict[str, list[bytes]] = {}
    for chunk in chunks:
        parts.setdefault(chunk.name, []).append(chunk.data)
    return tuple(Trace(name, b"".join(data)) for name, data in parts.items())


def reply_to_proto(reply: Reply) -> pb.GenerateReply:
    plain: dict[str, Any] = {
        "index": reply.index,
        "text": reply.text,
        "token_ids": reply.token_ids,
        "seed": reply.seed,
        "checkpoint_digest": reply.checkpoint_digest,
    }
    if reply == Reply(**plain):  # as nearly all are; protobuf is slow to set an empty field
        return pb.GenerateReply(**plain)
    fields = msgspec.to_builtins(reply, builtin_types=(bytes,))
    reason = fields.pop("stop_reason")
    fields["stop_string" if isinstance(reason, str) else "stop_token_id"] = reason
    return pb.GenerateReply(**fields)


def reply_from_proto(message: pb.GenerateReply) -> Reply:
    fields = _fields(message)
    fields["stop_reason"] = fields.get("stop_string", fields.get("stop_token_id"))
    return msgspec.convert(fields, Reply)


def request_to_proto(request: Request) -> pb.GenerateRequest:
    message = pb.GenerateRequest()
    for name, value in asdict(request).items():
        if name == "sampling":
            if not isinstance(value, Sampling):
                raise InvalidRequestError(f"sampling must be a Sampling, not {value!r:.80}.")
            for option, setting in asdict(value).items():
                _merge(message.sampling, option, setting)
        else:
            _merge(message, name, value)
    return message


def request_from_proto(message: pb.GenerateRequest) -> Request:
    fields: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    fields["messages"] = tuple(
        Message(
            turn.role,
            tuple(
                _part_from_proto(part, f"messages[{i}].parts[{j}]")
                for j, part in enumerate(turn.parts)
            ),
            tuple(from_proto(call, ToolCall) for call in turn.tool_calls),
            turn.tool_call_id,
            turn.reasoning,
        )
        for i, turn in enumerate(message.messages)
    )
    fields["prompt_token_ids"] = tuple(message.prompt_token_ids)
    fields["sampling"] = from_proto(message.sampling, Sampling)
    fields["tools"] = tuple(from_proto(tool, Tool) for tool in message.tools)
    fields["allowed_tools"] = tuple(message.allowed_tools)
    fields["score_token_ids"] = tuple(tuple(each.token_ids) for each in message.score_token_ids)
    for name, words in _CHOICES.items():
        if name in fields and fields[name] not in words:
            raise InvalidRequestError(f"{name} must be one of {', '.join(words)}.")
    for name in fields.keys() & _JSON_FIELDS:
        fields[name] = strict_json.read_object(fields[name], name)
        strict_json.check(fields[name], name)
    return Request(**fields)


def _merge(message: ProtoMessage, name: str, value: Any) -> None:
    """Sets one field, so that a value which does not fit is refused by its name."""
    if value is None:
        return
    try:
        if name == "messages":
            value = [_turn_to_proto(turn) for turn in value]
        elif name == "tools":
            value = [_fields_of(tool, Tool) for tool in value]
        elif name == "score_token_ids":
            value = [{"token_ids": tokens} for tokens in value]
        elif name in _JSON_FIELDS:
            value = json.dumps(value, allow_nan=False) if value else ""
        elif isinstance(value, msgspec.Struct):
            value = asdict(value)
        elif isinstance(value, str) and message.DESCRIPTOR.fields_by_name[name].is_repeated:
            value = [value]  # not its characters
        message.MergeFrom(type(message)(**{name: value}))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequestError(f"{name} cannot be sent: {error}.") from None


def _fields_of(record: object, kind: type[msgspec.Struct]) -> dict[str, Any]:
    if not isinstance(record, kind):
        raise TypeError(f"expected a {kind.__name__}, got {type(record).__name__}")
    return asdict(record)


def _turn_to_proto(turn: Message) -> dict[str, Any]:
    fields = _fields_of(turn, Message)
    parts = (turn.parts,) if isinstance(turn.parts, str) else turn.parts
    fields["parts"] = [_part_to_proto(part) for part in parts]
    fields["tool_calls"] = [_fields_of(call, ToolCall) for call in turn.tool_calls]
    return fields


def _part_to_proto(part: str | Media) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if not isinstance(part, Media):
        raise TypeError(
            f"a part is a str, an Image, a Video, an Audio or a Document (see load_media), "
            f"not {type(part).__name__}"
        )
    if part.url and part.data:
        raise ValueError("a media item has data or a url, not both")
    source = {"url": part.url} if part.url else {"data": part.data}
    return {part.kind: {**source, "detail": part.detail}}


def _part_from_proto(part: pb.Part, path: str) -> str | Media:
    kind = part.WhichOneof("content")
    if kind is None:
        raise InvalidRequestError(f"{path} is empty; set one of text, {', '.join(_MEDIA)}.")
    if kind == "text":
        return part.text
    media = getattr(part, kind)
    detail: Any = {"": "auto", "original": "high"}.get(media.detail, media.detail)
    if detail not in get_args(Detail):
        raise InvalidRequestError(f"{path}.{kind}.detail must be auto, low or high.")
    return _MEDIA[kind](media.data, detail, media.url)


def _fields(message: Any) -> dict[str, Any]:
    """A message as plain data, less the optional fields that are not set."""
    fields = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type is None:
            fields[field.name] = tuple(value) if field.is_repeated else value
        elif not field.is_repeated:
            fields[field.name] = _fields(value)
        elif hasattr(value, "items"):  # a map, which protobuf keeps in no fixed order
            fields[field.name] = dict(sorted(value.items()))
        else:
            fields[field.name] = [_fields(item) for item in value]
    return fields
