"""How models set their reasoning and their tool calls apart from text, as rows of data.

A *marker* is a token that has such a role. Grammars and parsers know it by its id, so the same
characters, spelt with other tokens, are text.
"""

import re
from typing import Literal

from msgspec import Struct

Marker = Literal[
    "reasoning_open",
    "reasoning_close",
    "call_open",
    "call_close",
    "quote",  # around a string in a call
    "calls_end",  # ends a turn that waits for results
    "result_open",  # only a template writes these two
    "result_close",
]

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")  # no format has to escape it
PARAMETER_END = "\n</parameter>"
OTHER_PARAMETERS = ">"  # which no parameter in XML is named

JsonValues = dict[str, dict[str, str]]
"""XML quotes no string. By tool and parameter, a pattern for the values that are not strings."""


class ReasoningFormat(Struct, frozen=True, kw_only=True):
    """`reasoning_open` head REASONING `reasoning_close` gap"""

    markers: dict[Marker, str]
    head: str
    gap: str


class CallFormat(Struct, frozen=True, kw_only=True):
    """`call_open` head NAME middle ARGUMENTS tail `call_close`"""

    syntax: Literal["json", "xml", "gemma"]  # of the arguments
    markers: dict[Marker, str] = {}
    head: str
    middle: str
    tail: str
    separator: str | None = None  # between calls; None: an answer has at most one
    lead: str = ""  # an answer that begins so is a call, with or without `call_open`


_TOOL_CALL_TAGS: dict[Marker, str] = {
    "call_open": "<tool_call>",
    "call_close": "</tool_call>",
    "result_open": "<tool_response>",
    "result_close": "</tool_response>",
}

REASONING_FORMATS = {
    "think": ReasoningFormat(
        markers={"reasoning_open": "<think>", "reasoning_close": "</think>"}, head="\n", gap="\n\n"
    ),
    "gemma4": ReasoningFormat(
        markers={"reasoning_open": "<|channel>", "reasoning_close": "<channel|>"},
        head="thought\n",
        gap="",
    ),
}

CALL_FORMATS = {
    "hermes": CallFormat(
        syntax="json",
        markers=_TOOL_CALL_TAGS,
        head='\n{"name": "',
        middle='", "arguments": ',
        tail="}\n",
        separator="\n",
    ),
    "qwen3_xml": CallFormat(
        syntax="xml",
        markers=_TOOL_CALL_TAGS,
        head="\n<function=",
        middle=">\n",
        tail="\n",
        separator="\n",
    ),
    "gemma4": CallFormat(
        syntax="gemma",
        markers={
            "call_open": "<|tool_call>",
            "call_close": "<tool_call|>",
            "quote": '<|"|>',
            "calls_end": "<|tool_response>",
            "result_close": "<tool_response|>",
        },
        head="call:",
        middle="",
        tail="",
        separator="",
    ),
    "llama3_json": CallFormat(
        syntax="json",
        markers={"call_open": "<|python_tag|>", "calls_end": "<|eom_id|>"},
        head='{"name": "',
        middle='", "parameters": ',
        tail="}",
        lead='{"name"',
    ),
}

# For a call that is forced on a model with no format of its own.
PLAIN_JSON = CallFormat(
    syntax="json", head='{"name": "', middle='", "arguments": ', tail="}", lead='{"name"'
)

MARKER_TEXTS = frozenset(
    [text for form in REASONING_FORMATS.values() for text in form.markers.values()]
    + [text for form in CALL_FORMATS.values() for text in form.markers.values()]
)


class AnswerFormat(Struct, frozen=True, kw_only=True):
    """The parts that one request's answers may have. Its grammar and its parser both follow it."""

    ids: dict[Marker, int] = {}  # none of them is an end token
    reasoning: ReasoningFormat | None = None  # None also if the prompt has closed it
    in_reasoning: bool = False  # the prompt has opened it
    calls: CallFormat | None = None
    forced: bool = False  # the answer is calls, and no text
    parallel: bool = True
    constrained: bool = False  # its text follows the request's `structured_outputs`

    @property
    def lead(self) -> str:
        """How a call begins that has no marker. A constrained text might begin so as well."""
        return self.calls.lead if self.calls and (self.forced or not self.constrained) else ""
