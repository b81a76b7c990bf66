"""Follows a sequence through its grammar, with llguidance."""

from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from decoder_service.tokenizer.grammar import GrammarTokenizer


class GrammarError(Exception):
    """The grammar cannot go on. Only its own sequence is affected."""


class Grammar:
    """It catches up with the tokens whenever it is asked, so resuming is no special case."""

    def __init__(self, source: str, tokenizer: GrammarTokenizer, generated: Iterable[int]) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._matcher: LLMatcher | None = None
        self._unconsumed = list(generated)

    def advance(self, token: int) -> None:
        self._unconsumed.append(token)

    def allowed(self) -> NDArray[np.int32]:
        """A set bit for each token that may come next."""
        matcher = self._matcher = self._matcher or self._begin()
        for token in self._unconsumed:
            if not matcher.is_stopped():  # steps may go on after the end
                matcher.consume_token(token)
        self._unconsumed.clear()
        bits = np.frombuffer(matcher.compute_bitmask(), np.int32)  # once stopped, the end tokens
        if matcher.is_error():
            raise GrammarError(matcher.get_error().strip().partition("\n")[0])
        return bits

    def _begin(self) -> LLMatcher:
        try:
            return LLMatcher(self._tokenizer.converted, self._source, log_level=0)
        except (OSError, KeyError, ValueError) as error:
            raise GrammarError("the model has no tokenizer.json that llguidance reads") from error
