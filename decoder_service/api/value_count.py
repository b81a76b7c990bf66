"""Counts the values in a serialized protobuf message, without building it.

An empty submessage is two bytes on the wire and dozens in memory, and the parser holds the GIL
until it has built them all.
"""

from typing import Any

from google.protobuf.message import Message

from splitserve.protocol.errors import InvalidRequestError

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}  # by wire type; proto3 has no groups, which are the other two
_LONGEST_VARINT = 10
_NOT_LAST = bytes(range(0x80, 0x100))  # the bytes of a varint that more follow


def count_values(payload: bytes, kind: type[Message], most: int) -> int:
    """The number of fields and list items. Past `most` it stops, with some larger number."""
    try:
        return _count(memoryview(payload), kind.DESCRIPTOR, most)
    except LookupError:
        raise InvalidRequestError(f"The message is not a {kind.__name__}.") from None


def _count(data: memoryview, descriptor: Any, most: int) -> int:
    count = at = 0
    while at < len(data) and count <= most:
        count += 1
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
            if field := descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF):
                count += _within(data[at : at + size], field, most - count)
            at += size
        else:
            at += _FIXED_SIZES[tag & 7]
    return count


def _within(data: memoryview, field: Any, most: int) -> int:
    if field.message_type is not None:
        return _count(data, field.message_type, most)
    if not field.is_repeated or field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        return 0
    enough = bytes(data[: (most + 1) * _LONGEST_VARINT])  # a packed list; ours are all of varints
    return len(enough.translate(None, _NOT_LAST))


def _varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for place in range(_LONGEST_VARINT):
        byte = data[start + place]
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise IndexError
