"""Reads a tool call as it is written, and gives its arguments as JSON text.

A grammar has held the call to its format, so nothing here checks it. Each reader is a generator
that is sent one character at a time.
"""

import json
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from decoder_service.tokenizer.formats import (
    OTHER_PARAMETERS,
    PARAMETER_END,
    TOOL_NAME,
    CallFormat,
    JsonValues,
)

T = TypeVar("T")
Reader = Generator[None, str, T]
Write = Callable[[str], object]

QUOTE = "<quote>"  # in place of a character: the marker, whatever text would spell it
_PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}


class CallReader:
    def __init__(self, form: CallFormat, json_values: JsonValues) -> None:
        self.name = ""  # until all of it is known
        self.complete = False
        self._written: list[str] = []
        self._reader = self._read(form, json_values)
        next(self._reader)

    def push(self, characters: Iterable[str]) -> str:
        """Returns the part of the arguments that is now certain."""
        for character in characters:
            self._reader.send(character)
        written = "".join(self._written)
        self._written.clear()
        return written

    def _read(self, form: CallFormat, json_values: JsonValues) -> Reader[None]:
        write, name = self._written.append, ""
        for _ in form.head:
            yield
        while TOOL_NAME.match(character := (yield)):
            name += character
        self.name = name
        for _ in form.middle[1:]:
            yield
        if form.syntax == "xml":
            yield from _xml(write, json_values[name])
        else:  # in Gemma's format, the brace is what has ended the name
            yield from _gemma(write) if form.syntax == "gemma" else _json(write)
        self.complete = True
        while True:
            yield


def _json(write: Write) -> Reader[None]:
    depth = 0
    while True:
        write(character := (yield))
        if character == '"':
            while (character := (yield)) != '"':
                write(character)
                if character == "\\":
                    write((yield))
            write(character)
        depth += (character in "{[") - (character in "}]")
        if not depth:
            return


def _gemma(write: Write) -> Reader[None]:
    character, containers = "{", []
    while True:
        if character == QUOTE:
            write('"')
            while (character := (yield)) != QUOTE:
                write(_escaped(character))
            write('"')
        elif character == "N":
            yield from _until("e")
            write(_PYTHON_CONSTANTS["None"])
        else:
            write(", " if character == "," else character)
        if character in "{[":
            containers.append(character)
        elif character in "}]":
            containers.pop()
            if not containers:
                return
        key_follows = character in "{," and containers[-1] == "{"
        character = yield
        if key_follows and character != "}":
            key = character + (yield from _until(":"))
            write(f'"{_escaped(key)}": ')
            character = yield


def _xml(write: Write, json_values: dict[str, str]) -> Reader[None]:
    """`json_values` is empty for a parameter that is always a string, which can then stream."""
    separator = ""
    write("{")
    while (tag := (yield from _until(">"))) != "</function":
        key = tag.removeprefix("<parameter=")
        write(f'{separator}"{_escaped(key)}": ')
        yield
        if not_a_string := json_values.get(key, json_values[OTHER_PARAMETERS]):
            value = yield from _until(PARAMETER_END)
            is_json = re.fullmatch(not_a_string, value)
            write(_PYTHON_CONSTANTS.get(value, value) if is_json else f'"{_escaped(value)}"')
        else:
            write('"')
            yield from _copy(lambda text: write(_escaped(text)), PARAMETER_END)
            write('"')
        yield
        separator = ", "
    write("}")


def _until(end: str) -> Reader[str]:
    pieces: list[str] = []
    yield from _copy(pieces.append, end)
    return "".join(pieces)


def _copy(write: Write, end: str) -> Reader[None]:
    """Up to `end`, whose first character is nowhere else in it."""
    held = ""
    while held != end:
        held += yield
        if not end.startswith(held):
            certain = len(held) - held.endswith(end[0])
            write(held[:certain])
            held = held[certain:]


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
