"""Cuts the running sequences' work into steps, and takes in their results."""

from collections import Counter, deque
from collections.abc import Iterable
from itertools import starmap

from msgspec import Struct
from msgspec.structs import replace

from decoder_service.plan import (
    Chunk,
    EmbeddingLoad,
    NewSequence,
    Plan,
    Sample,
    SlidingPages,
    StepResult,
)
from decoder_service.scheduler.admission import Admission
from decoder_service.scheduler.blocks import BlockPool, Item
from decoder_service.scheduler.drafts import Drafter, DraftLimits
from decoder_service.scheduler.events import Events
from decoder_service.scheduler.pages import PagePool
from decoder_service.scheduler.prefixes import SharedPrefills
from decoder_service.scheduler.sequence import Sequence, WaitReason
from decoder_service.scheduler.sliding import SlidingTable
from shared.model.paging import PAGE_TOKENS, Paging

# After this many crashes a sequence runs alone until its next token, so that the next crash has
# one suspect.
CRASHES_BEFORE_ISOLATION = 2


class TooLargeError(Exception):
    """A sequence could not run even with a pool to itself."""

    def __init__(self, pool: WaitReason, needed: int, total: int) -> None:
        super().__init__(f"needs {needed} of the {total} units of {pool}")
        self.pool, self.needed, self.total = pool, needed, total


class SchedulerLimits(Struct, frozen=True, kw_only=True):
    step_tokens: int
    sequences: int
    kv_pages: int
    paging: Paging = Paging()
    prefix_cache: bool = True
    microbatches: int = 1  # how many consecutive steps share out the running sequences
    # The most prompt tokens in a step that includes decoding requests; at least one per sequence.
    mixed_prefill_tokens: int | None = None
    drafts: DraftLimits | None = None  # None: no speculation


class StepOutput(Struct, frozen=True):
    """What a step yielded for the sequences that still want it.

    A sequence that had drafts accepted appears once for each token, and has gained them all.
    """

    samples: list[tuple[Sequence, Sample]]


class Scheduler:
    """Plans may be made ahead of results, which must then come back in the same order."""

    def __init__(
        self, limits: SchedulerLimits, blocks: BlockPool, events: Events | None = None
    ) -> None:
        self.blocks = blocks
        self._limits = limits
        self._prefills = SharedPrefills(across_requests=limits.prefix_cache)
        pages, events = PagePool(limits.kv_pages), events or Events()
        self._admission = Admission(
            limits.sequences, pages, limits.paging, blocks, self._prefills, events
        )
        self._drafter = limits.drafts and Drafter(
            limits.drafts, limits.step_tokens, limits.sequences
        )
        self._in_flight: deque[tuple[Plan, list[Sequence]]] = deque()
        self._step = 0

    @property
    def pages(self) -> PagePool:
        return self._admission.pages

    @property
    def running(self) -> list[Sequence]:
        return self._admission.running

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    @property
    def steps_in_flight(self) -> int:
        return len(self._in_flight)

    def waits(self) -> Counter[WaitReason]:
        return self._admission.waits()

    def holders(self, item: Item) -> list[Sequence]:
        return [s for s in self.running if item in s.held_items and not s.finished]

    def add(self, sequence: Sequence) -> None:
        item_rows = {placement.key: placement.rows for placement in sequence.media}
        blocks = sum(map(self.blocks.blocks_for, item_rows.values()))
        if blocks > self.blocks.total:
            raise TooLargeError(WaitReason.REGION, blocks, self.blocks.total)
        paging = self._limits.paging
        pages = paging.pages_to_run(sequence.max_length - 1)  # the last token is never an input
        if pages > self.pages.total:
            raise TooLargeError(WaitReason.KV_CACHE, pages, self.pages.total)
        sequence.sliding = tuple(starmap(SlidingTable, enumerate(paging.sliding)))
        self._admission.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence, for whatever reason. Tokens that are in flight for it are discarded."""
        self._admission.remove(sequence)

    def regrant(self, item: Item) -> None:
        """Gives up an unfinished item's blocks. Its holders queue again, and get other ones."""
        self.blocks.abandon(item)
        for sequence in self.holders(item):
            self._admission.preempt(sequence)

    def retry_quarantined(self) -> None:
        self._admission.retry_quarantined()

    def reset(self) -> list[Sequence]:
        """Forgets the steps in flight and all KV. Returns the sequences that were in flight."""
        interrupted = [s for s in self.running if s.in_flight and not s.finished]
        self._in_flight.clear()
        self._admission.reset(PagePool(self._limits.kv_pages))
        return interrupted

    def plan(self) -> Plan | None:
        """The next step, or None if there is nothing to tell the ranks."""
        admission = self._admission
        admission.admit()
        chosen = self._share_budget(self._choose())
        if not (chosen or admission.closes or admission.drops):
            return None

        self._step += 1
        drafts = self._drafter.draft(chosen, admission) if self._drafter else {}
        opens = [_open(sequence) for sequence in chosen if not sequence.opened_length]
        items: dict[Item, None] = {}
        chunks = [self._chunk(s, count, drafts.get(s, ()), items) for s, count in chosen.items()]
        plan = Plan(
            self._step,
            tuple(admission.closes),
            tuple(admission.drops),
            tuple(opens),
            tuple(
                EmbeddingLoad(item.id, item.blocks, item.rows, item.ready_rows) for item in items
            ),
            tuple(chunks),
        )
        admission.closes.clear()
        admission.drops.clear()
        self._in_flight.append((plan, list(chosen)))
        return plan

    def complete(self, result: StepResult) -> StepOutput:
        """Takes in the result of the oldest step in flight."""
        plan, sequences = self._in_flight.popleft()
        assert result.step == plan.step, f"step {result.step} returned before {plan.step}"
        scores = {scored.slot: scored.scores for scored in result.prompt_scores}
        samples = deque(result.samples)
        progress, publishes = StepOutput([]), self._limits.prefix_cache
        for sequence, chunk in zip(sequences, plan.chunks, strict=True):
            sequence.in_flight -= 1
            sequence.pending -= chunk.samples
            drawn = [samples.popleft()] if chunk.samples else []
            while chunk.drafts and samples and samples[0].slot == chunk.slot:
                drawn.append(samples.popleft())
            if sequence.sheet is not None:
                sequence.sheet.add(scores.get(chunk.slot, ()))
            if not sequence.finished:
                sequence.computed = chunk.start + chunk.count
                if chunk.drafts:  # the KV of rejected ones is never published, and is overwritten
                    sequence.planned = sequence.computed = chunk.start + len(drawn)
                for sample in drawn:
                    sequence.append(sample.token)
                    sequence.crashes, sequence.forced = 0, sample.forced
                    progress.samples.append((sequence, sample))
                # Asked here too, since a call for each sequence would cost more than the work.
                if publishes and sequence.pages_published < sequence.computed // PAGE_TOKENS:
                    self._publish(sequence)
            if sequence.held_items or sequence.releasing or sequence.sliding:
                self._admission.release_unused(sequence)
        return progress

    def _choose(self) -> list[tuple[Sequence, int]]:
        """The sequences for the next step, in order, each with how much it could compute."""
        running = self.running
        ready = [(s, computable) for s in running if (computable := s.computable())]
        if suspect := _first_suspect(running):
            alone = suspect.in_flight == len(self._in_flight)
            return [entry for entry in ready if entry[0] is suspect and alone]
        share = min(-(-len(ready) // self._limits.microbatches), self._limits.step_tokens)
        if share < len(ready):
            ready.sort(key=lambda entry: entry[0].last_step)
            ready = sorted(ready[:share], key=lambda entry: entry[0].order)
        return ready

    def _share_budget(self, chosen: list[tuple[Sequence, int]]) -> dict[Sequence, int]:
        """Each gets one token, so that no stream stalls, and the rest goes out in order.

        One run that cannot be cut may overdraw the budget. Any other then waits for a later step.
        """
        spare = self._limits.step_tokens - len(chosen)
        most = self._limits.mixed_prefill_tokens
        if most is not None and self._delays_a_stream(chosen):
            spare = min(spare, max(most, len(chosen)))
        shares = {}
        for sequence, count in chosen:
            if count > 1:
                count = sequence.uncut(min(count, 1 + max(spare, 0)))
                if count > 1 and spare < 0:
                    continue
                spare -= count - 1
            shares[sequence] = count
        if self._prefills.followers:
            self._add_followers(shares, spare)
        return shares

    def _delays_a_stream(self, chosen: list[tuple[Sequence, int]]) -> bool:
        """One that awaits its drafts is not in this step, but its next one comes behind it."""
        decodes = any(n == 1 and s.planned >= s.prompt_length for s, n in chosen)
        return decodes or any(s.awaits_drafts for s in self.running)

    def _add_followers(self, shares: dict[Sequence, int], spare: int) -> None:
        """What the budget leaves goes to those whose shared pages this very step fills."""
        if spare < 0 or any(s.crashes >= CRASHES_BEFORE_ISOLATION for s in self.running):
            spare = 0
        for follower in self._prefills.resume(shares, self.pages):
            count = follower.uncut(min(follower.computable(), spare))
            if 0 < count <= spare:
                shares[follower] = count
                spare -= count

    def _chunk(
        self, sequence: Sequence, count: int, drafts: tuple[int, ...], items: dict[Item, None]
    ) -> Chunk:
        start, known = sequence.planned, sequence.length
        samples = start + count == known + sequence.pending
        end = start + count + len(drafts)
        token = sequence.output[start - known] if sequence.opened_length <= start < known else None

        new_pages: tuple[int, ...] = ()
        if sequence.pages_sent < len(sequence.pages):
            new_pages = tuple(sequence.pages[sequence.pages_sent :])
            sequence.pages_sent = len(sequence.pages)
        sliding: tuple[SlidingPages, ...] = ()
        if sequence.sliding:
            sliding = tuple(filter(None, [table.unsent(end) for table in sequence.sliding]))
        rows = []
        for span, item in sequence.take_rows(start, end) if sequence.runs else ():
            rows.append(span)
            item.loaded = True
            items[item] = None

        sequence.planned = end
        sequence.pending += samples
        sequence.in_flight += 1
        sequence.last_step = self._step
        return Chunk(
            sequence.slot,
            start,
            end - start,
            samples,
            token,
            new_pages,
            tuple(rows),
            sliding,
            drafts,
        )

    def _publish(self, sequence: Sequence) -> None:
        while (index := sequence.pages_published) < sequence.computed // PAGE_TOKENS:
            key = sequence.page_key(index)
            self.pages.publish(sequence.pages[index], key)
            for table in sequence.sliding:
                table.publish(self.pages, key, (index + 1) * PAGE_TOKENS)
            if sequence.sheet is not None:
                self.pages.scores.store(key, index, sequence.sheet)
            sequence.pages_published += 1


def _open(sequence: Sequence) -> NewSequence:
    sequence.opened_length, sampler = sequence.length, sequence.sampler
    return NewSequence(
        sequence.slot,
        sequence.token_ids(0, sequence.length),
        sequence.given_length,
        sampler if sequence.open_sheet else replace(sampler, prompt_logprobs=None),
        tuple((run.position, run.end) for run in sequence.whole_runs()),
        sequence.rotary,
        sequence.rotary_shift,
    )


def _first_suspect(running: Iterable[Sequence]) -> Sequence | None:
    for s in running:
        if s.crashes >= CRASHES_BEFORE_ISOLATION and (s.in_flight or s.computable()):
            return s
    return None
