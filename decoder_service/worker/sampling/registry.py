"""The `TokenOptions` that the engine has registered, built for use and kept by their keys."""

import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from decoder_service.plan import TokenOptions
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.sampling.grammar import GrammarStart, begin_grammar
from shared import heap
from shared.ops.sampling.rules import TokenRules


@dataclass(frozen=True, slots=True)
class BuiltOptions:
    rules: NDArray[np.int32] | None  # packed
    grammar: GrammarStart | None
    allowed: NDArray[np.int32] | None  # a bit for each token


class OptionRegistry:
    def __init__(self, tokenizer: GrammarTokenizer | None) -> None:
        """With no tokenizer, nothing is sampled here."""
        self._built: dict[bytes, BuiltOptions] = {}
        self._slow_builds = threading.Lock()  # one at a time, since each may take much memory
        self._samples = tokenizer is not None
        self._tokenizer: LLTokenizer | None = None
        if tokenizer is not None:
            self.use(tokenizer)

    def use(self, tokenizer: GrammarTokenizer) -> None:
        """It is converted now, since that would stall a step."""
        self._tokenizer = None
        with suppress(OSError, KeyError, ValueError):  # only requests with a grammar fail
            self._tokenizer = tokenizer.converted
        heap.trim()

    def __getitem__(self, key: bytes) -> BuiltOptions:
        return self._built[key]

    def add(self, options: TokenOptions, on_slow_built: Callable[[], None]) -> None:
        """Returns at once. A grammar is built on a thread, which then makes the call."""
        rules = grammar = None
        if options.rules and self._samples:
            rules = TokenRules(*(np.frombuffer(part, np.int32) for part in options.rules)).packed()
        if options.grammar is not None and self._samples:
            turn = self._slow_builds if options.slow_to_build else nullcontext()
            grammar = begin_grammar(self._tokenizer, options.grammar, turn)
            if options.slow_to_build:
                grammar.add_done_callback(lambda _: on_slow_built())
        elif options.slow_to_build:
            on_slow_built()
        allowed = np.frombuffer(options.allowed, np.int32) if options.allowed else None
        self._built[options.key] = BuiltOptions(rules, grammar, allowed)

    def remove(self, key: bytes) -> None:
        if grammar := self._built.pop(key).grammar:
            grammar.cancel()
