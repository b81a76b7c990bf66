"""Reads callers' JSON, and says where it holds what JSON cannot carry."""

import codecs
import json
import math
import re
from collections.abc import Callable
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

import msgspec

from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.long_strings import LongStrings

MAX_DEPTH = 64
FEW_VALUES = 2**11  # so many are parsed in a millisecond or two


def values_at_most(text: bytes | bytearray) -> int:
    """A bound on the values in some JSON text, as these marks count inside strings too."""
    return sum(text.count(mark) for mark in b",[{" if mark in text)


def read_object(text: bytes | bytearray | str, name: str) -> dict[str, Any]:
    """Parses a JSON object. `name` says in errors what it is."""
    lifted = LongStrings()
    text = lifted.lift(text.encode(errors="surrogatepass") if isinstance(text, str) else text)
    if text.startswith(codecs.BOM_UTF8):
        text = text[len(codecs.BOM_UTF8) :]
    try:
        try:
            value = lifted.restore(_decode(text))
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


def _decode(text: bytes | bytearray) -> Any:
    if values_at_most(text) <= FEW_VALUES:
        return msgspec.json.decode(text)
    msgspec.json.decode(text, type=msgspec.Raw)  # checks the syntax, and builds nothing
    return _decode_in_python(text.decode(), msgspec.json.decode)


def _decode_in_python(text: str, parse_number: Callable[[str], Any]) -> Any:
    """A parser in C holds the GIL until it has built every value. This one lets streams run."""
    decoder: Any = json.JSONDecoder(
        parse_int=parse_number,
        parse_float=parse_number,
        object_pairs_hook=lambda pairs: {key: item for key, item in pairs},  # noqa: C416
    )
    decoder.scan_once = py_make_scanner(decoder)
    return decoder.decode(text)


def _name_the_fault(text: bytes | bytearray, name: str) -> None:
    # Python's own parser takes NaN, infinities and lone surrogates, so they can be given a place.
    try:
        value = _decode_in_python(text.decode(errors="surrogatepass"), float)
    except ValueError:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            check(key, f"A key of {name.lower()}")
            check(item, shorten(key))


def _too_deep(name: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} is nested too deeply; the most is {MAX_DEPTH} levels.")
