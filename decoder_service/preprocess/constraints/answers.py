"""The grammar of a whole answer: its reasoning, and then its text, its tool calls, or both.

Free text is any token but a marker. So until a call opens, the model is as free as without tools,
and the ranks need to know nothing of reasoning or calls.
"""

import json
import re
from collections.abc import Collection
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from decoder_service.preprocess.constraints.arguments import GemmaArguments, XmlArguments
from decoder_service.preprocess.constraints.json_schema import Schema, rewrite_schema
from decoder_service.preprocess.constraints.lark import ANY_TEXT, Lark, literal, one_of, regex
from decoder_service.tokenizer.formats import AnswerFormat, CallFormat, JsonValues
from decoder_service.tokenizer.grammar import GrammarError
from splitserve.protocol.records import StructuredOutputs, Tool

_SAY_WHICH_PROPERTIES = {"additionalProperties", "patternProperties", "propertyNames"}
_ADD_PROPERTIES = {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}


class AnswerRules(Struct, frozen=True):
    """All that the costly part of the grammar depends on. The prompt is no part of it."""

    format: AnswerFormat
    tools: tuple[Tool, ...] = ()  # those that may be called


def opening(form: AnswerFormat, end_tokens: Collection[int]) -> str:
    """The rules that come before those of an `AnswerGrammar`: the start, and the tokens."""
    reasoning = ""
    if form.reasoning is not None:
        is_free = not (form.forced or form.constrained or form.lead)
        reasoning = f"free* reasoning_close {'' if is_free else literal(form.reasoning.gap)}"
        reasoning = reasoning if form.in_reasoning else f"(reasoning_open {reasoning})?"
    taken = ",".join(map(str, sorted({*form.ids.values(), *end_tokens})))
    markers = "".join(f"{marker}: <[{token}]>\n" for marker, token in form.ids.items())
    return f"start: {reasoning} answer\nfree: <[{f'^{taken}' if taken else '*'}]>\n{markers}"


def trial_opening(form: AnswerFormat) -> str:
    """With ids that the smallest vocabulary has."""
    return opening(replace(form, ids=dict(zip(form.ids, count()))), ())


def parameters_of(tool: Tool) -> Schema:
    """Unless the schema says otherwise, a call has only the parameters that it names."""
    schema = json.loads(tool.parameters or "{}") or {"properties": {}}
    if not isinstance(schema, dict) or schema.setdefault("type", "object") != "object":
        raise GrammarError('they must be a schema with "type": "object"')
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
        and schema.keys().isdisjoint(_SAY_WHICH_PROPERTIES | _ADD_PROPERTIES)
    ):
        schema["additionalProperties"] = False
    return schema


class AnswerGrammar:
    """Defines the rule `answer`."""

    def __init__(self, rules: AnswerRules) -> None:
        self.rules = rules
        self.json_values: JsonValues = {}
        self._lark = Lark()
        self._tools: list[str] = []

    def add_tool(self, name: str, schema: Schema) -> None:
        form = self.rules.format.calls
        assert form is not None
        if form.syntax == "xml":
            xml = XmlArguments(self._lark, schema)
            arguments, self.json_values[name] = xml.rule(), xml.json_values
        elif form.syntax == "gemma":
            arguments = GemmaArguments(self._lark, schema).rule()
        else:
            arguments = self._lark.json(schema)
        self._tools.append(f"{literal(name + form.middle)} {arguments}")

    def finish(self, constraint: StructuredOutputs | None) -> str:
        form, lark = self.rules.format, self._lark
        text = self._constrained(constraint) if constraint else "free*"
        if form.calls is None:
            lark.define("answer", text)
            return str(lark)
        marked, unmarked = self._calls(form.calls)
        if form.forced:
            lark.define("answer", *marked, *unmarked)
        elif constraint:
            lark.define("answer", text, *marked)
        else:
            if form.lead:
                text = lark.terminal(f"{ANY_TEXT} & ~{regex(re.escape(form.lead) + '(?s:.*)')}")
            lark.define("answer", text, *(f"{text} {calls}" for calls in marked), *unmarked)
        # llguidance panics if it forces a marker after a pattern whose end it did not foresee.
        options = '%llguidance {"no_forcing": true}\n' if "quote" in form.ids else ""
        return options + str(lark)

    def _calls(self, form: CallFormat) -> tuple[list[str], list[str]]:
        """The ways to write them that open with a marker, and those that do not."""
        ids, lark = self.rules.format.ids, self._lark
        close = "call_close" if "call_close" in ids else ""
        end = "calls_end?" if "calls_end" in ids else ""
        call = lark.rule(
            f"{literal(form.head)} {lark.rule(*self._tools)} {literal(form.tail)} {close}"
        )
        more = ""
        if form.separator is not None and self.rules.format.parallel:
            more = f"({literal(form.separator)} call_open {call})*"
        marked = [f"call_open {call} {more} {end}"] if "call_open" in ids else []
        return marked, [f"{call} {end}"] if form.lead else []

    def _constrained(self, constraint: StructuredOutputs) -> str:
        if constraint.json_schema is not None:
            return self._lark.json(rewrite_schema(json.loads(constraint.json_schema)))
        if constraint.regex is not None:
            return self._lark.terminal(regex(constraint.regex, ascii_classes=""))
        return self._lark.terminal(one_of(constraint.choice))
