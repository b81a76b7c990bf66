"""From a tool's schema to the grammar of its arguments, in the formats that are not JSON.

Like a rewrite, a translation may allow less than the schema and never more. What the format writes
as JSON is left to llguidance.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from decoder_service.preprocess.constraints import strings
from decoder_service.preprocess.constraints.arms import Member, arms_of, members_of, refuse
from decoder_service.preprocess.constraints.json_schema import (
    Schema,
    gather_definitions,
    with_definitions,
)
from decoder_service.preprocess.constraints.lark import ANY_TEXT, Lark, literal, one_of, regex
from decoder_service.tokenizer.formats import OTHER_PARAMETERS, PARAMETER_END
from decoder_service.tokenizer.grammar import GrammarError

_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_OPENINGS = {"array": r"\[", "object": r"\{"}
# Qwen3.5's template spells a parameter's constants as Python does, and so its models may.
_NOT_A_STRING = {
    "null": "null|None",
    "boolean": "true|false|True|False",
    "integer": _NUMBER,
    "number": _NUMBER,
    **{kind: f"{opening}(?s:.*)" for kind, opening in _OPENINGS.items()},
}
_CONSTANTS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
# The lexer sees at once that its complement is empty. With `.*` it would count up to `maxLength`.
_ANY_BYTES = r"(~/[^\s\S]/)"
_XML_KEY = r"[^>\n]+"
_GEMMA_KEY = r"[^:,{}\[\]\n]+"


class XmlArguments:
    """`<parameter=KEY>`, the value and `</parameter>`, each on a line; at last `</function>`."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self.json_values: dict[str, str] = {}
        self._lark, self._schema = lark, schema
        self._definitions = gather_definitions(schema)

    def rule(self) -> str:
        arms = list(map(members_of, arms_of(self._schema, self._definitions)))
        # The reader goes by a parameter's name, so arms may differ only in what they require.
        shapes = [([(it.key, it.schema) for it in members], rest) for members, rest in arms]
        if any(shape != shapes[0] for shape in shapes):
            raise GrammarError(
                "this model's format for calls cannot hold a union of whole sets of parameters; "
                "make the union one parameter"
            )
        return self._lark.rule(*(self._parameters(*arm) for arm in arms))

    def _parameters(self, members: list[Member], rest: Any) -> str:
        lines = []
        for member in members:
            if value := self._value(member.key, member.schema):
                line = f"{literal(f'<parameter={_key(member, _XML_KEY)}>')} {value}"
                lines.append(line if member.required else f"({line})?")
            else:
                _check_optional(member)
        if value := self._value(OTHER_PARAMETERS, rest):
            key = self._lark.terminal(f'"<parameter=" ({_other_key(_XML_KEY, members)}) ">"')
            lines.append(f"({key} {value})*")
        return " ".join([*lines, '"</function>"'])

    def _value(self, key: str, schema: Any) -> str | None:
        """A text that looks like a value of one of the other types is never read as a string."""
        lark, arms = self._lark, arms_of(schema, self._definitions)
        texts = [f"({_text(arm)})" for arm in arms if arm["type"] == "string"]
        others = [arm for arm in arms if arm["type"] != "string"]
        end = literal(PARAMETER_END + "\n")
        values = [f"{self._json(arm)} {end}" for arm in others]
        kinds = dict.fromkeys(arm["type"] for arm in others)
        looks = self.json_values[key] = "|".join(map(_NOT_A_STRING.__getitem__, kinds))
        if texts:
            # The lexer never goes back. So a string includes its end, and gives way at once.
            starts = [rf"(?s:.*\n)?{PARAMETER_END.lstrip()}"]
            starts += [_OPENINGS.get(kind) or rf"(?:{_NOT_A_STRING[kind]})\n" for kind in kinds]
            unlike = f"{regex('|'.join(starts))} {_ANY_BYTES}"
            unlike += f" | {regex(looks)}" if looks else ""
            values.append(lark.terminal(f"(({' | '.join(texts)}) & ~({unlike})) {end}"))
        return f'"\\n" {lark.rule(*values)}' if values else None

    def _json(self, arm: Schema) -> str:
        if arm["type"] not in _CONSTANTS:
            return self._lark.json(with_definitions(arm, self._definitions))
        values = arm.get("enum", _CONSTANTS[arm["type"]])
        return self._lark.terminal(one_of([*map(json.dumps, values), *map(str, values)]))


class GemmaArguments:
    """JSON with no spaces, with bare keys in alphabetical order, and with a marker for a quote."""

    def __init__(self, lark: Lark, schema: Schema) -> None:
        self._lark, self._schema = lark, schema
        self._definitions = gather_definitions(schema)
        self._rules: dict[str, str | None] = {}  # by schema

    def rule(self) -> str:
        return str(self._value(self._schema))

    def _value(self, schema: Any) -> str | None:
        """None if no value fits."""
        if (key := json.dumps(schema)) not in self._rules:
            arms = arms_of(schema, self._definitions)
            name = self._rules[key] = self._lark.declare() if arms else None
            if name:
                self._lark.define(name, *map(self._arm, arms))
        return self._rules[key]

    def _arm(self, arm: Schema) -> str:
        writers: dict[str, Callable[[Schema], str]] = {
            "string": lambda arm: f"quote {self._lark.terminal(_text(arm))} quote",
            "null": lambda _: '("null" | "None")',  # earlier templates print Python's
            "array": self._array,
            "object": self._object,
        }
        return writers.get(arm["type"], self._lark.json)(arm)

    def _array(self, arm: Schema) -> str:
        refuse(arm, "enum")
        first, rest = arm.get("prefixItems", []), arm.get("items", True)
        if isinstance(rest, list):  # as drafts before 2020 write a tuple
            first, rest = rest, arm.get("additionalItems", True)
        least, most = int(arm.get("minItems", 0)), arm.get("maxItems")
        items = [self._value(schema) for schema in (*first, rest)]
        if None in items:
            most = min(items.index(None), len(items) if most is None else most)
        if most is not None and least > most:
            raise GrammarError("no value fits one of its arrays")
        if most == 0:
            return '"[" "]"'
        # The first item has no comma, so it is always written out.
        head = (items[:-1] or items)[: None if most is None else int(most)]
        rule = ""
        if most is None or most > len(head):
            more = "" if most is None else int(most) - len(head)
            rule = f'("," {items[-1]}){{{max(least - len(head), 0)},{more}}}'
        for index, item in reversed(list(enumerate(head))):
            rule = self._lark.rule(f"{literal(',' if index else '')} {item} {rule}")
            rule += "" if index < least else "?"
        return f'"[" {rule} "]"'

    def _object(self, arm: Schema) -> str:
        lark = self._lark
        members, rest = members_of(arm)
        # From one member on: the rules for when none has been written yet, and for after one.
        first = later = '""'
        if value := self._value(rest):
            key = lark.terminal(f'({_other_key(_GEMMA_KEY, members)}) ":"')
            later = lark.rule(f'("," {key} {value})*')
            first = lark.rule(f"{key} {value} {later}", first)
        for member in sorted(members, key=lambda member: member.key.lower(), reverse=True):
            if value := self._value(member.schema):
                pair = f"{literal(_key(member, _GEMMA_KEY) + ':')} {value} {later}"
                first = lark.rule(pair, *[first] * (not member.required))
                later = lark.rule(f'"," {pair}', *[later] * (not member.required))
            else:
                _check_optional(member)
        return f'"{{" {first} "}}"'


def _text(arm: Schema) -> str:
    """The body of a terminal for a string as it is, with no quotes and no escapes."""
    patterns = [strings.searching(pattern) for pattern in arm.get("pattern", ())]
    if "minLength" in arm or "maxLength" in arm:
        most = int(arm["maxLength"]) if "maxLength" in arm else ""
        patterns.append(f"(?s:.{{{int(arm.get('minLength', 0))},{most}}})")
    if "format" in arm:
        patterns.append(strings.of_format(arm["format"]) or "(?s:.*)")
    listed = [f"({one_of(arm['enum'])})"] if "enum" in arm else []
    return " & ".join([*listed, *map(regex, patterns)]) or ANY_TEXT


def _check_optional(member: Member) -> None:
    """For one that no value fits."""
    if member.required:
        raise GrammarError(f"no value fits the required key {member.key[:60]!r}")


def _key(member: Member, pattern: str) -> str:
    if not re.fullmatch(pattern, member.key):
        raise GrammarError(
            f"this model's format for calls cannot hold the key {member.key[:60]!r}; rename it"
        )
    return member.key


def _other_key(pattern: str, members: list[Member]) -> str:
    named = f" & ~({one_of(member.key for member in members)})" if members else ""
    return regex(pattern) + named
