"""A sequence's pages for a window or a recurrent state, which it lets go of as it moves on.

    0 ....... first unit ..... computed ..... planned ..... room
     released     read by the rows    in flight      taken ahead

They come from the same pool as all others, and are published like them, so a prefix hit can end
wherever the units just before it are still there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from decoder_service.plan import SlidingPages
from decoder_service.scheduler.pages import PagePool
from shared.model.paging import PAGE_TOKENS, SlidingCache


@dataclass(slots=True, eq=False)
class SlidingTable:
    index: int  # of its cache, in `Paging.sliding`
    cache: SlidingCache
    first: int = 0  # the unit that `pages` begins with
    pages: list[int] = field(default_factory=list)
    _sent: int = 0  # the ranks know the units before this one

    def longest_hit(self, pool: PagePool, keys: list[bytes], count: int) -> int:
        """`count` if a hit can end after so many pages. If not, none can end after the result."""
        cache, end = self.cache, count * PAGE_TOKENS
        if end % cache.unit_tokens:
            return (end - end % cache.unit_tokens) // PAGE_TOKENS
        for unit in self._units_before(end):
            if len(self._find_unit(pool, keys, unit)) < cache.unit_pages:
                return unit * cache.unit_tokens // PAGE_TOKENS
        return count

    def find(self, pool: PagePool, keys: list[bytes], end: int) -> list[int]:
        """The published pages that the rows from `end` on read."""
        return [p for unit in self._units_before(end) for p in self._find_unit(pool, keys, unit)]

    def can_lend(self, computed: int, end: int) -> bool:
        """Whether one that has `computed` so many has not slid past what `lend` would return."""
        cache = self.cache
        return not end % cache.unit_tokens and cache.first_unit(computed) <= cache.first_unit(end)

    def lend(self, end: int) -> list[int]:
        """Its own pages that the rows from `end` on read."""
        return self._pages_of(self._units_before(end))

    def start(self, position: int) -> None:
        self.first = self._sent = position // self.cache.unit_tokens
        self.pages = []

    def prepend(self, pages: list[int]) -> None:
        """Before its first chunk: the units that were found or lent."""
        self.first = self._sent = self.first - len(pages) // self.cache.unit_pages
        self.pages[:0] = pages

    def unsent(self, end: int) -> SlidingPages | None:
        """What the ranks must be told for a chunk up to `end`, which is being planned."""
        if end <= self._sent * self.cache.unit_tokens:
            return None
        units = range(self._sent, self.cache.units_for(end))
        self._sent = units.stop
        pages = tuple(tuple(self._pages_of(range(unit, unit + 1))) for unit in units)
        return SlidingPages(self.index, units.start, pages)

    def publish(self, pool: PagePool, key: bytes, end: int) -> None:
        """Offers the unit that ends at `end`, if it holds one. `key` is that of the page there."""
        units, rest = divmod(end, self.cache.unit_tokens)
        if not rest and units > self.first:
            pages = self._pages_of(range(units - 1, units))
            for page, own_key in zip(pages, self._keys(key), strict=True):
                pool.publish(page, own_key)

    def slide(self, computed: int) -> list[int]:
        """Gives up the pages that no row from `computed` on reads. No step in flight is earlier."""
        first = self.cache.first_unit(computed)
        passed = self._pages_of(range(self.first, first))
        del self.pages[: len(passed)]
        self.first = first
        return passed

    def _units_before(self, end: int) -> range:
        return range(self.cache.first_unit(end), end // self.cache.unit_tokens)

    def _pages_of(self, units: range) -> list[int]:
        width = self.cache.unit_pages
        return self.pages[(units.start - self.first) * width : (units.stop - self.first) * width]

    def _find_unit(self, pool: PagePool, keys: list[bytes], unit: int) -> list[int]:
        return pool.find(self._keys(keys[(unit + 1) * self.cache.unit_tokens // PAGE_TOKENS - 1]))

    def _keys(self, key: bytes) -> Iterator[bytes]:
        """A unit depends on what its last page does. Its bits are the same whoever computes it."""
        return (b"%b %d %d" % (key, self.index, part) for part in range(self.cache.unit_pages))
