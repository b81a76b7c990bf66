"""The pages of every kind of cache, and the prefix cache that finds them again by content."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from decoder_service.scheduler.scores import ScoreCache
from shared.model.paging import CacheKind


class PagePool:
    """Each page is free, held by one or more sequences, or cached: published and held by none."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.scores = ScoreCache()  # of published pages
        self.held_by_kind: Counter[CacheKind] = Counter()
        self._free = list(reversed(range(total)))  # a stack, so that few pages are ever touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The published pages for the longest run of `keys` from their start."""
        pages = []
        for key in keys:
            if (page := self._by_key.get(key)) is None:
                break
            pages.append(page)
        return pages

    def available(self, besides: Iterable[int] = ()) -> int:
        """How many new pages could be taken along with the found pages `besides`."""
        return self.free + self.cached - sum(page in self._cached for page in besides)

    def hold(self, pages: list[int], kind: CacheKind = CacheKind.FULL) -> list[int]:
        """Adds a holder to pages that were found, or that another holds."""
        before = self.held
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        self.held_by_kind[kind] += self.held - before
        return pages

    def take(self, count: int, kind: CacheKind = CacheKind.FULL) -> list[int]:
        """Holds `count` new pages, evicting as needed."""
        pages = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        return self.hold(pages, kind)

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to later sequences. Of two with the same content, a held one stays."""
        if (twin := self._by_key.get(key)) is not None:
            if twin in self._holders:
                return
            del self._cached[twin], self._keys[twin]
            self._free.append(twin)
        self._by_key[key] = page
        self._keys[page] = key

    def forget(self) -> None:
        """Withdraws every offer. Held pages stay with their holders."""
        self._free += self._cached
        self._cached.clear()
        self._by_key.clear()
        self._keys.clear()
        self.scores = ScoreCache()

    def release(self, pages: list[int], kind: CacheKind = CacheKind.FULL) -> None:
        for page in reversed(pages):  # a prefix's tail is evicted before its head
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            self.held_by_kind[kind] -= 1
            if page in self._keys:
                self._cached[page] = None
            else:
                self._free.append(page)

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        key = self._keys.pop(page)
        del self._by_key[key]
        self.scores.drop(key)
        return page
