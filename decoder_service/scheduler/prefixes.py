"""Where a sequence starts: after the pages that are cached, or that another is about to fill.

A *follower* holds the first pages of its *leader*, and computes nothing until the leader's steps
cover them. Steps run in order, and a layer writes all its KV before it reads any, so the follower
may join the very step that fills the last page; a recurrent state it can read only in the next.
It borrows the leader's sliding pages at that moment, since until then the leader may not have them.
A leader is always ahead of it in line. If the leader leaves first, the follower queues again.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from decoder_service.plan import Score
from decoder_service.scheduler.pages import PagePool
from decoder_service.scheduler.sequence import Sequence
from shared.model.paging import PAGE_TOKENS


class Prefix(NamedTuple):
    pages: list[int]
    published: int  # how many of them; the rest are the leader's
    scores: list[Score]  # of their rows, for a sequence that wants those
    leader: Sequence | None = None
    sliding: tuple[list[int], ...] = ()  # for each of its tables, unless the leader lends them


class SharedPrefills:
    def __init__(self, across_requests: bool) -> None:
        self.followers: dict[Sequence, None] = {}  # those that wait, each after its leader
        self._across_requests = across_requests
        self._leaders: dict[bytes, Sequence] = {}  # by the key of a page that it fills itself

    def find(self, sequence: Sequence, pool: PagePool) -> Prefix:
        """The longest prefix that it need not compute. Its last row it always must."""
        keys = sequence.page_keys()
        most = cached = (sequence.length - 1) // PAGE_TOKENS
        scores: list[Score] = []
        if sheet := sequence.open_sheet:
            scores = pool.scores.find(keys, sheet)
            cached = min(most, (sheet.positions.start + len(scores) - 1) // PAGE_TOKENS)
        pages = pool.find(keys[:cached])
        hit = _longest_hit(sequence, pool, keys, len(pages))

        promised = list(takewhile(self._leaders.__contains__, keys[len(pages) : most]))
        for count in range(len(pages) + len(promised), hit, -1):
            leader = self._leaders.get(keys[count - 1])
            if leader is not None and self._may_follow(sequence, leader, count):
                scores = leader.sheet.scores if leader.sheet else []
                del pages[count:]
                return Prefix(pages + leader.pages[len(pages) : count], len(pages), scores, leader)
        sliding = tuple(table.find(pool, keys, hit * PAGE_TOKENS) for table in sequence.sliding)
        return Prefix(pages[:hit], hit, scores, sliding=sliding)

    def enter(self, sequence: Sequence, prefix: Prefix, pool: PagePool) -> None:
        """For a sequence that has been admitted at the end of `prefix`."""
        if prefix.leader is None:
            _prepend(sequence, prefix.sliding, pool)
        elif prefix.leader.planned >= sequence.planned:
            _borrow(sequence, prefix.leader, pool)
        else:
            sequence.leader = prefix.leader
            self.followers[sequence] = None
        if sheet := sequence.open_sheet:
            sheet.borrow(prefix.scores, sequence.planned)
        self._leaders.update(dict.fromkeys(sequence.page_keys()[len(prefix.pages) :], sequence))

    def resume(self, shares: Mapping[Sequence, int], pool: PagePool) -> Iterator[Sequence]:
        """Frees the followers whose pages a step fills, and yields those that may join it."""
        for follower in list(self.followers):
            leader = follower.leader
            assert leader is not None
            if leader.planned + shares.get(leader, 0) >= follower.planned:
                follower.leader = None
                del self.followers[follower]
                _borrow(follower, leader, pool)
                if not any(table.cache.recurrent for table in follower.sliding):
                    yield follower

    def leave(self, sequence: Sequence) -> list[Sequence]:
        """Forgets a sequence and all who wait for it, directly or not. Returns them all."""
        leaving = {sequence: None}
        for follower in self.followers:
            if follower.leader in leaving:
                leaving[follower] = None
        for each in leaving:
            self.followers.pop(each, None)
            for key in each.page_keys():
                if self._leaders.get(key) is each:
                    del self._leaders[key]
        return list(leaving)

    def _may_follow(self, sequence: Sequence, leader: Sequence, pages: int) -> bool:
        siblings = leader.prompt_keys is sequence.prompt_keys
        if leader.order > sequence.order or not (siblings or self._across_requests):
            return False
        own, other, end = sequence.open_sheet, leader.sheet, pages * PAGE_TOKENS
        if sequence.uncut_pages(pages) < pages:
            return False
        if not all(table.can_lend(leader.computed, end) for table in leader.sliding):
            return False
        if own is None or end < own.positions.start:
            return True
        return (  # the leader scores all that these rows predict, the token after them included
            other is not None
            and other.positions.start == own.positions.start
            and other.alternatives >= own.alternatives
            and end in other.positions
            and leader.token_ids(end, end + 1) == sequence.token_ids(end, end + 1)
        )


def _longest_hit(sequence: Sequence, pool: PagePool, keys: list[bytes], count: int) -> int:
    """The most of `count` cached pages that cut no span, and after which every table can start."""
    while True:
        bounds = [table.longest_hit(pool, keys, count) for table in sequence.sliding]
        if (fewer := min([sequence.uncut_pages(count), *bounds])) == count:
            return count
        count = fewer


def _borrow(follower: Sequence, leader: Sequence, pool: PagePool) -> None:
    _prepend(follower, [table.lend(follower.planned) for table in leader.sliding], pool)


def _prepend(sequence: Sequence, sliding: Iterable[list[int]], pool: PagePool) -> None:
    for table, pages in zip(sequence.sliding, sliding, strict=True):
        table.prepend(pool.hold(pages, table.cache.kind))
