"""Guesses how a sequence goes on, from where its last tokens occurred before.

It is a compressor's match finder: a table from the hash of three tokens to the position after
their latest occurrence. A match is followed for as long as it holds. Every token tests the guess,
whether or not that was drafted, so the hit rates are learned at no cost in rows.
"""

from array import array
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

NGRAM = 3
PLACEHOLDER = -1  # stands for an embedding row, which no model can draw

_LONG_MATCH = 16  # longer ones are no more reliable
# The hit rates to start from, for matches of 3, 4 to 7, 8 to 15, and more tokens.
_PRIOR_RATES = (0.45, 0.65, 0.85, 0.95)
_LEARNING_RATE = 1 / 8
_MOST_ENTRIES = 2**17

Ids = TypeVar("Ids", int, NDArray[np.int64])


class NgramIndex:
    def __init__(self, expected_tokens: int) -> None:
        """It takes any number of tokens. Beyond those expected, it forgets older n-grams."""
        entries = min(2 << expected_tokens.bit_length(), _MOST_ENTRIES)
        self._ends = array("i", bytes(4 * entries))  # 0: none
        self._tokens = array("i", [PLACEHOLDER] * NGRAM)  # so that every token ends an n-gram
        self._source = 0  # where the match goes on; 0 if there is none
        self._matched = 0
        self._rates = list(_PRIOR_RATES)

    def __len__(self) -> int:
        return len(self._tokens) - NGRAM

    def extend(self, tokens: NDArray[np.int32]) -> None:
        """Many times faster than `append`, but it drops the match and learns no rates."""
        start = len(self._tokens)
        self._tokens.frombytes(tokens.tobytes())
        ids = np.array(self._tokens[start - NGRAM + 1 :], np.int64)
        entries = self._entry(ids[:-2], ids[1:-1], ids[2:])
        np.frombuffer(self._ends, np.int32)[entries] = np.arange(len(tokens)) + (start + 1)
        self._source = 0

    def append(self, token: int) -> None:
        tokens, source = self._tokens, self._source
        tokens.append(token)
        entry = self._entry(tokens[-3], tokens[-2], token)
        earlier, self._ends[entry] = self._ends[entry], len(tokens)
        if source:
            hit, kind = tokens[source] == token, _kind(self._matched)
            self._rates[kind] += _LEARNING_RATE * (hit - self._rates[kind])
            if hit:
                self._source += 1
                self._matched += 1
                return
        self._matched = self._match_length(earlier)  # n-grams may share an entry
        self._source = earlier if self._matched >= NGRAM else 0

    def guesses(self) -> Iterator[tuple[int, float]]:
        """The next tokens, each with its chance given those before. There may be no end to them."""
        tokens, source, matched = self._tokens, self._source, self._matched
        while source and (token := tokens[source]) != PLACEHOLDER:
            yield token, self._rates[_kind(matched)]
            matched += 1
            source = source + 1 if source + 1 < len(tokens) else self._source  # it is a loop

    def _entry(self, first: Ids, second: Ids, third: Ids) -> Ids:
        mixed = first * 0x9E3779B1 + second * 0x85EBCA77 + third * 0xC2B2AE3D
        return (mixed >> 15) & (len(self._ends) - 1)

    def _match_length(self, end: int) -> int:
        tokens, most = self._tokens, min(end, _LONG_MATCH)
        for length in range(most):
            if not PLACEHOLDER != tokens[end - 1 - length] == tokens[-1 - length]:
                return length
        return most


def _kind(matched: int) -> int:
    return min(matched, _LONG_MATCH).bit_length() - NGRAM.bit_length()
