"""Who runs and who waits: the one place where slots, pages and items are taken and released.

Priority, then arrival, rules every pool. Nobody passes a sequence that waits for the same pool,
and a sequence may take back what later ones hold. So the first in line always gets to its end.
"""

from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable
from itertools import chain, count
from operator import attrgetter

from decoder_service.scheduler.blocks import BlockPool, Item
from decoder_service.scheduler.events import Events
from decoder_service.scheduler.pages import PagePool
from decoder_service.scheduler.prefixes import Prefix, SharedPrefills
from decoder_service.scheduler.sequence import Sequence, WaitReason
from shared.model.paging import PAGE_TOKENS, Paging, pages_for

_ORDER = attrgetter("order")
_USAGE: dict[WaitReason, Callable[[Sequence], int]] = {
    WaitReason.SLOT: lambda sequence: 1,
    WaitReason.KV_CACHE: lambda s: len(s.pages) + sum(len(table.pages) for table in s.sliding),
    WaitReason.REGION: lambda sequence: sum(len(item.blocks) for item in sequence.held_items),
}


class Admission:
    def __init__(
        self,
        slots: int,
        pages: PagePool,
        paging: Paging,
        blocks: BlockPool,
        prefills: SharedPrefills,
        events: Events,
    ) -> None:
        self.pages = pages
        self.blocks = blocks
        self._paging = paging
        self._prefills = prefills
        self.waiting: list[Sequence] = []  # both in order
        self.running: list[Sequence] = []
        self.preemptions = 0
        self.closes: list[int] = []  # what the next plan must tell the ranks to let go of
        self.drops: list[int] = []
        self._events = events
        self._free_slots = list(reversed(range(slots)))
        self._arrivals = count()
        self._blocked_on = WaitReason.SLOT  # what those behind the last one examined wait for
        self._changed = False  # whether examining the queue again could admit anyone

    def add(self, sequence: Sequence) -> None:
        sequence.order = (sequence.priority, next(self._arrivals))
        self._enqueue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.finished:
            return
        sequence.finished = True
        self._events.finished(sequence)
        self._changed = True
        if sequence.slot < 0:
            _delete(self.waiting, sequence)
        else:
            self._release_when_idle(sequence)

    def preempt(self, sequence: Sequence) -> None:
        if sequence.slot >= 0 and not sequence.releasing:  # it may have left with its leader
            self.preemptions += 1
            self._events.preempted(sequence)
            self._release_when_idle(sequence)

    def admit(self) -> None:
        """Gives those who run their next pages, and then admits each who can have all it needs."""
        starved = self._grow()
        if not self._changed:
            return
        self._changed = False
        region_blocked = False
        index = 0
        while index < len(self.waiting):
            sequence = self.waiting[index]
            if starved is not None and starved.order < sequence.order:
                self._block(sequence, WaitReason.KV_CACHE)
                return
            prefix = self._prefills.find(sequence, self.pages)
            reused = len(prefix.pages) * PAGE_TOKENS
            items = {p.key: p.rows for p in sequence.media if p.end > reused}
            if not (items and region_blocked):
                shortfalls = self._shortfalls(sequence, prefix, items)
                if shortfalls and self._preempt_for(sequence, shortfalls):
                    continue
                if shortfalls.keys() - {WaitReason.REGION}:  # everyone behind needs these too
                    self._block(sequence, next(iter(shortfalls)))
                    return
                if not shortfalls and (held := self.blocks.take(items)) is not None:
                    self._start(sequence, prefix, held)
                    continue
            region_blocked = True
            sequence.wait = WaitReason.REGION
            self._events.blocked(sequence, WaitReason.REGION)
            index += 1

    def make_room(self, sequence: Sequence, drafts: int) -> int:
        """Returns for how many of its drafts it has pages. They preempt and delay nobody.

        So it takes pages only while no one waits for any, and leaves some for all to grow into.
        """
        wanted, paging = sequence.length + sequence.pending, self._paging
        end = min(wanted + drafts, sequence.computed + paging.lookahead)
        contested = self.waiting and self._blocked_on is WaitReason.KV_CACHE
        if end > sequence.room and not contested:
            needed = self._new_pages(end, len(sequence.pages), sequence.computed, sequence.room)
            if self.pages.available() >= needed + len(self.running) * paging.pages_to_keep(1):
                self._extend(sequence, end)
        return max(min(end, sequence.room) - wanted, 0)

    def release_unused(self, sequence: Sequence) -> None:
        """Lets go of what a sequence no longer needs, now that one of its steps has returned."""
        for item in [item for item, end in sequence.held_items.items() if end <= sequence.computed]:
            self._release_item(sequence, item)
        for table in sequence.sliding:
            if passed := table.slide(sequence.computed):
                self.pages.release(passed, table.cache.kind)
                self._changed = True
        if sequence.releasing and not sequence.in_flight:
            self._release(sequence)

    def retry_quarantined(self) -> None:
        self.blocks.retry_quarantined()
        self._changed = True

    def reset(self, pages: PagePool) -> None:
        """Sends everyone back to the queue, for ranks that have lost all their state."""
        for sequence in self.running[::-1]:  # followers before their leaders
            if not sequence.finished:
                self._events.interrupted(sequence)
            self._release(sequence)
        self.pages = pages
        self.closes.clear()
        self.drops.clear()

    def waits(self) -> Counter[WaitReason]:
        waits = Counter(sequence.wait or self._blocked_on for sequence in self.waiting)
        stalled: set[Sequence] = set()
        for s in self.running:
            if s.leader in stalled if s.leader else s.runs and not (s.in_flight or s.computable()):
                stalled.add(s)
        return waits + Counter({WaitReason.ENCODER: len(stalled)})

    def _grow(self) -> Sequence | None:
        """Extends each that has outgrown its room. Returns the first that must wait for pages."""
        starved = None
        for s in [s for s in self.running if s.room < s.length + s.pending]:
            while s.may_grow():
                wanted = s.length + s.pending
                needed = self._new_pages(wanted, len(s.pages), s.computed, s.room)
                if (lacking := needed - self.pages.available()) <= 0:
                    self._extend(s, wanted)
                    break
                if not self._preempt_for(s, {WaitReason.KV_CACHE: lacking}):
                    starved = starved or s
                    break
        return starved

    def _room_for(self, wanted: int, computed: int) -> int:
        """The position up to which a sequence should have pages of every kind."""
        return pages_for(min(wanted, computed + self._paging.lookahead)) * PAGE_TOKENS

    def _new_pages(self, wanted: int, pages: int, computed: int, room: int) -> int:
        """Full attention takes pages for all its tokens at once, and sliding caches as it goes."""
        sliding = self._paging.pages_between(room, self._room_for(wanted, computed))
        return pages_for(wanted) - pages + sliding

    def _extend(self, sequence: Sequence, wanted: int) -> None:
        sequence.pages += self.pages.take(pages_for(wanted) - len(sequence.pages))
        room = self._room_for(wanted, sequence.computed)
        for table in sequence.sliding:
            count = table.cache.pages_between(sequence.room, room)
            table.pages += self.pages.take(count, table.cache.kind)
        sequence.room = room

    def _block(self, sequence: Sequence, reason: WaitReason) -> None:
        self._blocked_on = reason
        self._events.blocked(sequence, reason)
        sequence.wait = None

    def _shortfalls(
        self, sequence: Sequence, prefix: Prefix, items: dict[bytes, int]
    ) -> dict[WaitReason, int]:
        reused, found = len(prefix.pages) * PAGE_TOKENS, chain(prefix.pages, *prefix.sliding)
        new_pages = self._new_pages(sequence.length, len(prefix.pages), reused, reused)
        shortfalls = {
            WaitReason.SLOT: 1 - len(self._free_slots),
            WaitReason.KV_CACHE: new_pages - self.pages.available(besides=found),
            WaitReason.REGION: self.blocks.shortfall(items),
        }
        return {pool: lacking for pool, lacking in shortfalls.items() if lacking > 0}

    def _preempt_for(self, sequence: Sequence, shortfalls: dict[WaitReason, int]) -> bool:
        """Preempts later sequences, last first, if that can cover every shortfall.

        Returns whether anything came free at once. What is shared counts for each of its holders,
        so it may take more than one round.
        """
        victims = [s for s in self.running if s.releasing]
        later = [s for s in reversed(self.running) if s.order > sequence.order and not s.releasing]
        for pool, lacking in shortfalls.items():
            holding = _USAGE[pool]
            lacking -= sum(map(holding, victims))
            for candidate in later:
                if lacking > 0 and holding(candidate) and candidate not in victims:
                    victims.append(candidate)
                    lacking -= holding(candidate)
            if lacking > 0:
                return False
        for victim in victims:
            self.preempt(victim)
        return any(victim.slot < 0 for victim in victims)

    def _start(self, sequence: Sequence, prefix: Prefix, items: dict[bytes, Item]) -> None:
        reused = len(prefix.pages) * PAGE_TOKENS
        sequence.slot = self._free_slots.pop()
        sequence.pages = self.pages.hold(prefix.pages)
        for table in sequence.sliding:
            table.start(reused)
        sequence.room = sequence.computed = sequence.planned = reused
        sequence.pages_published = prefix.published
        if not sequence.generated:
            sequence.cached_tokens = min(reused, sequence.prompt_length)
        needed = [(p, items[p.key]) for p in sequence.media if p.end > reused]
        sequence.held_items = {item: placement.end for placement, item in needed}
        sequence.runs = deque((r, item) for p, item in needed for r in p.runs if r.end > reused)
        sequence.wait = None
        self._prefills.enter(sequence, prefix, self.pages)
        self._extend(sequence, sequence.length)  # only now, or it could evict the pages found
        _delete(self.waiting, sequence)
        insort(self.running, sequence, key=_ORDER)
        self._events.admitted(sequence)

    def _release_when_idle(self, sequence: Sequence) -> None:
        sequence.releasing = True
        if not sequence.in_flight:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        """Those who still wait for it queue again. They have computed nothing, so lose nothing."""
        for each in self._prefills.leave(sequence):
            self._release_one(each)

    def _release_one(self, sequence: Sequence) -> None:
        for item in list(sequence.held_items):
            self._release_item(sequence, item)
        self.pages.release(sequence.pages)
        for table in sequence.sliding:
            self.pages.release(table.pages, table.cache.kind)
        if sequence.opened_length:
            self.closes.append(sequence.slot)
        self._free_slots.append(sequence.slot)
        _delete(self.running, sequence)
        sequence.reset()
        self._changed = True
        if not sequence.finished:
            self._enqueue(sequence)

    def _release_item(self, sequence: Sequence, item: Item) -> None:
        del sequence.held_items[item]
        self.blocks.release(item)
        if item.loaded and not item.holders:
            item.loaded = False
            self.drops.append(item.id)
        self._changed = True

    def _enqueue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=_ORDER)
        self._changed = True


def _delete(queue: list[Sequence], sequence: Sequence) -> None:
    del queue[bisect_left(queue, sequence.order, key=_ORDER)]
