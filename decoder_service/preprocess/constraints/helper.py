"""The process that compiles constraints: `python -P -m THIS_MODULE CPU_SECONDS MEMORY_BYTES`.

It answers each line of JSON with one. Past a cap it dies, and its signal tells which cap it was.
"""

import json
import os
import resource
import signal
import sys
import time
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer

from decoder_service.preprocess.constraints import lark
from decoder_service.preprocess.constraints.answers import (
    AnswerGrammar,
    AnswerRules,
    parameters_of,
    trial_opening,
)
from decoder_service.preprocess.constraints.json_schema import rewrite_schema
from decoder_service.tokenizer.formats import JsonValues
from decoder_service.tokenizer.grammar import (
    TRIAL_STACK_BYTES,
    GrammarError,
    explain,
    new_matcher,
    next_mask,
    start_thread,
)
from splitserve.protocol.records import StructuredOutputs

# One token for each byte. What compiling costs hardly depends on the vocabulary.
_BYTES = LLTokenizer("byte")
_Source = tuple[StructuredOutputs | None, AnswerRules | None]


class Compiled(msgspec.Struct, frozen=True):
    """A grammar in llguidance's form, or why there is none."""

    grammar: str = ""
    refusal: str = ""
    cpu_seconds: float = 0.0
    subject: str = ""  # the tool that is refused, if it is one
    json_values: JsonValues = {}


def translate(constraint: StructuredOutputs) -> str:
    """The grammar in llguidance's form, not yet checked."""
    if constraint.json_schema is not None:
        return _from_schema(rewrite_schema(json.loads(constraint.json_schema)))
    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    return f"start: CHOICE\nCHOICE: {lark.one_of(constraint.choice)}"


def compile_here(constraint: StructuredOutputs | None, rules: AnswerRules | None) -> Compiled:
    began, subject, grammar = time.thread_time(), "", ""
    writer = AnswerGrammar(rules) if rules else None
    try:
        if constraint is not None:
            _try_out(grammar := translate(constraint))
        if writer is not None:
            for tool in writer.rules.tools:
                subject = f"The parameters of the tool {tool.name}"
                schema = rewrite_schema(parameters_of(tool))
                _try_out(_from_schema(schema))  # so every format refuses what JSON's does
                writer.add_tool(tool.name, schema)
            subject, grammar = "", writer.finish(constraint)
            _try_out(trial_opening(writer.rules.format) + grammar)
    except (GrammarError, RecursionError, ValueError) as error:
        return Compiled(refusal=_reason(error), subject=subject)
    cpu_seconds = time.thread_time() - began
    return Compiled(grammar, "", cpu_seconds, json_values=writer.json_values if writer else {})


def _from_schema(schema: Any) -> str:
    return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=lark.JSON_STYLE)


def _try_out(grammar: str) -> None:
    next_mask(new_matcher(_BYTES, grammar))  # a grammar that no text can start shows here


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "it nests too deeply"
    if isinstance(error, json.JSONDecodeError):
        return f"it is not JSON ({error})"
    return str(error) if isinstance(error, GrammarError) else explain(str(error))


def _serve(cpu_seconds: float) -> None:
    try:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            compiled = compile_here(*msgspec.json.decode(line, type=_Source))
            sys.stdout.buffer.write(msgspec.json.encode(compiled) + b"\n")
            sys.stdout.buffer.flush()
    except MemoryError:
        os.abort()  # as Rust does


def main(cpu_seconds: str, memory_bytes: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (int(memory_bytes),) * 2)
    start_thread("compile", lambda: _serve(float(cpu_seconds)), TRIAL_STACK_BYTES).join()


if __name__ == "__main__":
    main(*sys.argv[1:])
