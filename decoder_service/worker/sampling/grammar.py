"""Follows a sequence through its grammar, with llguidance."""

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from decoder_service.tokenizer.grammar import GrammarTokenizer


class GrammarError(Exception):
    """The grammar cannot go on. Only its own sequence is affected."""


class Grammar:
    """It catches up with the tokens whenever it is asked, so resuming is no special case."""

    def __init__(self, source: str, tokenizer: GrammarTokenizer) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._matcher: LLMatcher | None = None
        self._consumed = 0

    def forbidden(self, generated: NDArray[np.int32]) -> NDArray[np.bool_]:
        """For each token, whether it may not follow `generated`."""
        matcher = self._matcher = self._matcher or self._begin()
        for token in generated[self._consumed :].tolist():
            if not matcher.is_stopped():  # steps may go on after the end
                matcher.consume_token(token)
        self._consumed = len(generated)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)  # once stopped, the end tokens
        if matcher.is_error():
            raise GrammarError(matcher.get_error().strip().partition("\n")[0])
        return np.unpackbits(~bits, count=self._tokenizer.size, bitorder="little").view(np.bool_)

    def _begin(self) -> LLMatcher:
        try:
            return LLMatcher(self._tokenizer.converted, self._source, log_level=0)
        except (OSError, KeyError, ValueError) as error:
            raise GrammarError("the model has no tokenizer.json that llguidance reads") from error
