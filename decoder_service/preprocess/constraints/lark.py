"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

# Left free to choose its whitespace, a small model may write nothing else until it is cut off.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "/(?s:.*)/"


class Lark:
    """A grammar's definitions. Equal ones share a name, which keeps the lexer small."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}

    def __str__(self) -> str:
        return "".join(f"{name}: {body}\n" for name, body in self._bodies.items())

    def rule(self, *alternatives: str) -> str:
        return self._named("r", " | ".join(alternatives))

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def json(self, schema: dict[str, Any]) -> str:
        style = JSON_STYLE | (schema.get("x-guidance") or {})
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': style})}")

    def declare(self) -> str:
        """The name of a rule that may refer to itself, to be given to `define`."""
        self._bodies[name := f"r{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, *alternatives: str) -> None:
        self._bodies[name] = " | ".join(alternatives)

    def _named(self, kind: str, body: str) -> str:
        name = self._names.setdefault((kind, body), f"{kind}{len(self._bodies)}")
        self._bodies[name] = body
        return name


def literal(text: str) -> str:
    # JSON leaves DEL bare, and Lark refuses that.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def one_of(texts: Iterable[str]) -> str:
    """For a terminal: a rule with thousands of alternatives would pass the parser's limits."""
    return " | ".join(map(literal, texts))


def regex(pattern: str, ascii_classes: str = "dw") -> str:
    r"""By default `\d` and `\w` mean what they do in a JSON schema."""
    return f"/{regex_to_lark(pattern or '(?:)', ascii_classes)}/"
