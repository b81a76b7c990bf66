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

from decoder_service.preprocess.constraints.json_schema import rewrite_schema
from decoder_service.tokenizer.grammar import (
    TRIAL_STACK_BYTES,
    GrammarError,
    explain,
    new_matcher,
    next_mask,
    start_thread,
)
from splitserve.protocol.records import StructuredOutputs

# Left free to choose its whitespace, a small model may write nothing else until it is cut off.
_JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Compiled(msgspec.Struct, frozen=True):
    """A grammar in llguidance's form, or why there is none."""

    grammar: str = ""
    refusal: str = ""
    cpu_seconds: float = 0.0


def translate(constraint: StructuredOutputs) -> str:
    """The grammar in llguidance's form, not yet checked."""
    if constraint.json_schema is not None:
        schema = json.dumps(rewrite_schema(json.loads(constraint.json_schema)))
        return LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_STYLE)
    if constraint.regex is not None:
        return LLMatcher.grammar_from_regex(constraint.regex)
    # As one terminal: a rule with thousands of alternatives would pass the parser's limits.
    options = " | ".join(json.dumps(option, ensure_ascii=False) for option in constraint.choice)
    options = options.replace("\x7f", r"\u007f")  # JSON leaves it bare, and Lark refuses that
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {options}")


def _compile(constraint: StructuredOutputs, tokenizer: LLTokenizer) -> Compiled:
    began = time.thread_time()
    try:
        grammar = translate(constraint)
        next_mask(new_matcher(tokenizer, grammar))  # a grammar that no text can start shows here
    except GrammarError as error:
        return Compiled(refusal=str(error))
    except RecursionError:
        return Compiled(refusal="it nests too deeply")
    except json.JSONDecodeError as error:
        return Compiled(refusal=f"it is not JSON ({error})")
    except ValueError as error:
        return Compiled(refusal=explain(str(error)))
    return Compiled(grammar, cpu_seconds=time.thread_time() - began)


def _serve(cpu_seconds: float) -> None:
    # One token for each byte. What compiling costs hardly depends on the vocabulary.
    tokenizer = LLTokenizer("byte")
    try:
        for line in sys.stdin.buffer:
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            compiled = _compile(msgspec.json.decode(line, type=StructuredOutputs), tokenizer)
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
