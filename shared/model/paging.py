"""The units of the cache, which the scheduler allocates by and the kernels are built for."""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from enum import StrEnum
from itertools import accumulate, pairwise

from msgspec import Struct

PAGE_TOKENS = 16
STATE_TOKENS = 256  # a recurrent state is saved at the multiples of this


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class CacheKind(StrEnum):
    FULL = "full_attention"
    WINDOW = "sliding_window"
    STATE = "recurrent_state"


class SlidingCache(Struct, frozen=True):
    """A cache of which a sequence needs only the latest *units*: a window's KV, or a state.

    A state's unit is updated in place, so once its last position is computed it is a saved state.
    """

    unit_tokens: int  # a multiple of PAGE_TOKENS
    unit_pages: int
    lookback: int  # how many positions before its own a row depends on
    recurrent: bool = False  # a unit cannot be read in the step in which another writes it

    @property
    def kind(self) -> CacheKind:
        return CacheKind.STATE if self.recurrent else CacheKind.WINDOW

    def first_unit(self, position: int) -> int:
        """The first that the rows from `position` on need."""
        return max(position - self.lookback, 0) // self.unit_tokens

    def units_for(self, tokens: int) -> int:
        return -(-tokens // self.unit_tokens)

    def pages_between(self, start: int, end: int) -> int:
        """What it takes to reach `end`, if it reaches `start`."""
        return self.unit_pages * (self.units_for(end) - self.units_for(start))

    def most_units(self, rows: int) -> int:
        """That so many consecutive rows need."""
        return self.units_for(self.lookback + rows - 1) + 1


class Paging(Struct, frozen=True):
    """What a sequence takes from the pool: a page for each 16 tokens, and its sliding caches."""

    sliding: tuple[SlidingCache, ...] = ()
    # Those reach so far past its computed positions: enough for the steps in flight, and any span.
    lookahead: int = sys.maxsize

    @property
    def kv_parts(self) -> int:
        """How many pages hold the KV of 16 tokens in all layers."""
        return 1 + sum(cache.unit_pages for cache in self.sliding if not cache.recurrent)

    def in_whole_pages(self, counts: Iterable[int]) -> list[int]:
        """In pages of all layers, as users count them. They are rounded so that they add up."""
        ends = (-(-end // self.kv_parts) for end in accumulate(counts, initial=0))
        return [end - start for start, end in pairwise(ends)]

    def pages_between(self, start: int, end: int) -> int:
        return sum(cache.pages_between(start, end) for cache in self.sliding)

    def pages_to_keep(self, tokens: int) -> int:
        """All that so many tokens leave in the prefix cache."""
        return pages_for(tokens) + self.pages_between(0, tokens)

    def pages_to_run(self, tokens: int) -> int:
        """The most that a sequence of so many tokens holds at once."""
        return pages_for(tokens) + sum(
            cache.unit_pages * min(cache.units_for(tokens), cache.most_units(self.lookahead))
            for cache in self.sliding
        )

    def longest(self, pages: int) -> int:
        """The most tokens that a sequence can have in a pool of `pages`."""
        lengths = range(PAGE_TOKENS, (pages + 1) * PAGE_TOKENS, PAGE_TOKENS)
        return bisect_right(lengths, pages, key=self.pages_to_run) * PAGE_TOKENS
