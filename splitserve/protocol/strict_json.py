"""Reads callers' JSON, and says where it holds what JSON cannot carry."""

import codecs
import json
import math
import re
from typing import Any

import msgspec

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.long_strings import LongStrings

MAX_DEPTH = 64


def read_object(text: bytes | bytearray | str, name: str) -> dict[str, Any]:
    """Parses a JSON object. `name` says in errors what it is."""
    lifted = LongStrings()
    if not isinstance(text, str):
        text = lifted.lift(text)
        if text.startswith(codecs.BOM_UTF8):
            text = text[len(codecs.BOM_UTF8) :]
    try:
        try:
            value = lifted.restore(msgspec.json.decode(text))
        except (msgspec.DecodeError, UnicodeError) as error:
            _name_the_fault(text, name)
            fault = re.sub(
                r"(?<=\(byte )\d+", lambda at: str(lifted.offset(int(at[0]))), str(error)
            )
            raise InvalidRequestError(f"{name} is not valid JSON: {fault}.") from None
    except RecursionError:
        raise _too_deep(name) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{name} must be a JSON object.")
    return value


def check(value: Any, path: str, depth: int = 0) -> None:
    """Refuses free-form values that later code would choke on."""
    if depth > MAX_DEPTH:
        raise _too_deep(shorten(path))
    if isinstance(value, dict):
        for key, item in value.items():
            check(key, f"A key of {path}")
            check(item, f"{path}.{shorten(str(key))}", depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check(item, f"{path}[{index}]", depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidRequestError(f"{path} must be a finite number.")
    elif isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(
                f"{path} holds half of a surrogate pair; send whole characters."
            ) from None


def shorten(text: str) -> str:
    """A caller's text, fit to be a part of a one-line message."""
    shown = repr(text[:60])[1:-1]
    return f"{shown}..." if len(text) > 60 else shown


def _name_the_fault(text: bytes | bytearray | str, name: str) -> None:
    # Python's own parser takes NaN, infinities and lone surrogates, so they can be given a place.
    try:
        value = json.loads(text, parse_int=float)
    except ValueError:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            check(key, f"A key of {name.lower()}")
            check(item, shorten(key))


def _too_deep(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is nested too deeply; the most is {MAX_DEPTH} levels.")
