"""The log-probabilities of tokens that a caller gave. The scheduler keeps them, and reads none."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from decoder_service.plan import Score
from shared.model.paging import PAGE_TOKENS

SCORE_CACHE_BYTES = 64 << 20
_OBJECT_BYTES = 160  # at most, of a score or of one of its alternatives


@dataclass(slots=True, eq=False)
class ScoreSheet:
    """One sequence's scores, which fill up in order. A token's comes from the row before it."""

    positions: range
    alternatives: int
    scores: list[Score] = field(default_factory=list)
    borrowed: int = 0  # how many of its first scores are another's
    _lent: list[Score] | None = None

    def borrow(self, scores: list[Score], rows: int) -> None:
        """It skips its first `rows`. `scores` will have theirs once its first step returns."""
        self._lent, self.borrowed = scores, max(rows + 1 - self.positions.start, 0)

    def add(self, scores: Iterable[Score]) -> None:
        """Takes the result of each of its steps."""
        if self._lent is not None:
            self.scores += narrowed(self._lent[: self.borrowed], self.alternatives)
            self._lent = None
        self.scores += scores


def narrowed(scores: Iterable[Score], alternatives: int) -> list[Score]:
    """As if fewer alternatives had been asked for. They are in order, so those come first."""
    return [
        s if len(s.top) == alternatives else Score(s.logprob, s.rank, s.top[:alternatives])
        for s in scores
    ]


class _PageScores(NamedTuple):
    alternatives: int
    scores: list[Score]


class ScoreCache:
    """The scores of published pages' own tokens, which the pages' keys therefore cover."""

    def __init__(self) -> None:
        self._by_key: LRUCache[bytes, _PageScores] = LRUCache(SCORE_CACHE_BYTES, _bytes_held)

    def __len__(self) -> int:
        return len(self._by_key)

    def find(self, keys: Iterable[bytes], sheet: ScoreSheet) -> list[Score]:
        """As many of a blank sheet's first scores as are here."""
        scores: list[Score] = []
        for key in keys if sheet.positions.start == 1 else ():
            page = self._by_key.get(key)
            if page is None or page.alternatives < sheet.alternatives:
                break
            scores += page.scores
        return scores

    def store(self, key: bytes, index: int, sheet: ScoreSheet) -> None:
        """Keeps those of page `index`, if the sheet has all from the prompt's start up to there."""
        end = (index + 1) * PAGE_TOKENS - 1  # nothing predicts position 0
        if sheet.positions.start != 1 or len(sheet.scores) < end:
            return
        page = _PageScores(sheet.alternatives, sheet.scores[max(end - PAGE_TOKENS, 0) : end])
        if self._by_key.get(key, page).alternatives <= page.alternatives:
            with suppress(ValueError):  # it is larger than the whole cache
                self._by_key[key] = page

    def drop(self, key: bytes) -> None:
        self._by_key.pop(key, None)


def _bytes_held(page: _PageScores) -> int:
    return (1 + PAGE_TOKENS * (1 + page.alternatives)) * _OBJECT_BYTES
