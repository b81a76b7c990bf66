"""Compiles a request's constraint to a grammar, and refuses a bad one before it reaches a rank."""

import json
import threading
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from decoder_service.tokenizer.grammar import convert_tokenizer
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import StructuredOutputs

# Left free to choose its whitespace, a small model may write nothing else until it is cut off.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAX_REASON = 300


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocab_size: int, eos_tokens: tuple[int, ...]) -> None:
        """`tokenizer` is transformers' fast tokenizer. Nothing is done with it before first use."""
        self._tokenizer, self._vocab_size, self._eos_tokens = tokenizer, vocab_size, eos_tokens
        self._converted: LLTokenizer | None = None
        self._converting = threading.Lock()

    def compile(self, constraint: StructuredOutputs) -> str:
        """The grammar in llguidance's form. It blocks, for up to a second or so."""
        try:
            field, grammar = _translate(constraint)
            matcher = LLMatcher(self._vocabulary(), grammar, log_level=0)
        except ValueError as error:
            raise _refusal("structured_outputs", str(error)) from error
        matcher.compute_bitmask()  # a grammar that no text can start shows only here
        if matcher.is_error():
            raise _refusal(f"structured_outputs.{field}", matcher.get_error())
        return grammar

    def _vocabulary(self) -> LLTokenizer:
        with self._converting:
            if self._converted is None:
                description = self._tokenizer.backend_tokenizer.to_str()
                self._converted = convert_tokenizer(description, self._vocab_size, self._eos_tokens)
            return self._converted


def _translate(constraint: StructuredOutputs) -> tuple[str, str]:
    """The field that is set, and its grammar."""
    schema, regex, choice = constraint.json_schema, constraint.regex, constraint.choice
    if (schema is not None) + (regex is not None) + bool(choice) != 1:
        raise ValueError("set exactly one of json_schema, regex and choice")
    if schema is not None:
        return "json_schema", LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)
    if regex is not None:
        return "regex", LLMatcher.grammar_from_regex(regex)
    # As one terminal: a rule with thousands of alternatives would pass the parser's limits.
    options = " | ".join(json.dumps(option, ensure_ascii=False) for option in choice)
    options = options.replace("\x7f", r"\u007f")  # JSON leaves it bare, and Lark refuses that
    return "choice", LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")


def _refusal(field: str, reason: str) -> InvalidRequestError:
    reason = " ".join(reason.partition("<state>")[0].split())[:_MAX_REASON]
    return InvalidRequestError(f"{field} cannot be used: {reason}")
