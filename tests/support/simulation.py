"""The real scheduler among fakes that notice every misuse, driven by one seed.

The model is a hash: a position's KV is a hash of its input and of all the KV before it, read
through the page table. So a wrong, stale or shared page changes the tokens that follow. Windows
and states hold copies of it, in the same memory, and are checked whenever they are read.
Some sequences mostly repeat themselves, and some get hints as from a grammar, so both are drafted.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import astuple, replace

from decoder_service.plan import PromptScores, Sample, SamplerSpec, Score, StepResult
from decoder_service.scheduler.blocks import BlockPool
from decoder_service.scheduler.drafts import DraftLimits
from decoder_service.scheduler.events import Events
from decoder_service.scheduler.scheduler import Scheduler, SchedulerLimits
from decoder_service.scheduler.sequence import PlaceholderRange, Placement, Sequence
from shared.model.paging import PAGE_TOKENS, CacheKind, Paging, SlidingCache

BLOCK_ROWS = 4
RUN_ROWS = 7
ROW_TOKEN = 0
END_TOKEN = 1
VOCABULARY = 40
REPEATS, HINTED = 1, 2  # seeds


def next_token(kv, sampler):
    drawn = hash((*kv, sampler.seed, sampler.choice))
    return 2 if sampler.seed == REPEATS and drawn % 11 else 1 + drawn % VOCABULARY


def hints(kv, token, sampler):
    """The tokens after `token`, as a grammar would force them, except that some are wrong."""
    kv, forced = list(kv), []
    for _ in range(kv[-1] % 7 if sampler.seed == HINTED else 0):
        kv.append(hash((*kv, token)))
        token = next_token(kv, sampler)
        forced.append(token + (kv[-1] % 9 == 0))
    return tuple(forced)


def scores_of(kv, tokens, positions, sampler):
    top = range(sampler.prompt_logprobs or 0)
    return [Score(kv[p - 1], tokens[p], tuple((kv[p - 1], i) for i in top)) for p in positions]


def row_value(key, row):
    return hash((int(key), row, -1))


def alone(sequence):
    """The output and the scores that a sequence must end with, worked out with no scheduler."""
    given, sampler = sequence.token_ids(0, sequence.given_length), sequence.sampler
    inputs = list(given)
    for placement in sequence.media:
        for run in placement.runs:
            rows = range(run.first_row, run.first_row + run.count)
            inputs[run.position : run.end] = [row_value(placement.key, row) for row in rows]
    kv, answer = [], []
    while len(inputs) < sequence.max_length and END_TOKEN not in answer:
        for value in inputs[len(kv) :]:
            kv.append(hash((*kv, value)))
        answer.append(next_token(kv, sampler))
        inputs.append(answer[-1])
    scored = () if sampler.prompt_logprobs is None else range(sampler.scored_from, len(given))
    return [*given[sequence.prompt_length :], *answer], scores_of(kv, given, scored, sampler)


def outcome(sequence):
    return sequence.output, sequence.sheet.scores if sequence.sheet else []


class FakeRegion:
    """Rows behind a fence. A block that a stuck writer has locked cannot be revoked."""

    def __init__(self):
        self.numbers = {}
        self.rows = {}
        self.locked = set()

    def grant(self, number, blocks):
        assert not any(block in self.numbers for block in blocks), "granted twice"
        self.numbers.update(dict.fromkeys(blocks, number))

    def revoke(self, blocks):
        for block in set(blocks) - self.locked:
            del self.numbers[block]
        return [block for block in blocks if block in self.locked]

    def write(self, item, rows):
        for row in rows:
            block = item.blocks[row // BLOCK_ROWS]
            assert self.numbers[block] == item.id
            self.rows[block, row % BLOCK_ROWS] = row_value(item.key, row)


@dataclass
class Slot:
    tokens: list
    opened: int
    prompt_length: int
    sampler: SamplerSpec
    spans: tuple
    pages: list = field(default_factory=list)
    units: dict = field(default_factory=dict)  # their pages, by (sliding cache, unit)


class FakeRanks:
    """Runs each plan as late as it may, when its result is due, so an early reuse shows."""

    def __init__(self, region, paging):
        self.region, self.sliding = region, paging.sliding
        self.slots, self.kv, self.items = {}, {}, {}

    def run(self, plan):
        for slot in plan.closes:
            del self.slots[slot]
        for item in plan.drops:
            del self.items[item]
        for new in plan.opens:
            assert new.slot not in self.slots
            self.slots[new.slot] = Slot(
                [*new.tokens], len(new.tokens), new.prompt_length, new.sampler, new.spans
            )
        for load in plan.loads:
            rows = self.items.setdefault(load.item, [])
            for row in range(len(rows), load.ready_rows):
                block = load.blocks[row // BLOCK_ROWS]
                assert self.region.numbers.get(block) == load.item, "block freed in flight"
                rows.append(self.region.rows[block, row % BLOCK_ROWS])
        samples, scores, states = [], [], {}
        for chunk in plan.chunks:
            slot, kv = self.slots[chunk.slot], self.compute(chunk)
            states |= self.slide(chunk, kv)
            first = max(chunk.start + 1, slot.sampler.scored_from)
            scored = range(first, min(len(kv) + 1, slot.prompt_length))
            if scored and slot.sampler.prompt_logprobs is not None:
                found = scores_of(kv, slot.tokens, scored, slot.sampler)
                scores.append(PromptScores(chunk.slot, first, tuple(found)))
            if chunk.samples:
                samples += self.draw(chunk, kv)
        self.kv |= states  # a kernel's runs go side by side, so none sees another's
        return StepResult(plan.step, tuple(samples), tuple(scores))

    def draw(self, chunk, kv):
        slot, drawn = self.slots[chunk.slot], []
        for draft in (*chunk.drafts, None):
            seen = kv[: len(slot.tokens)]
            slot.tokens.append(token := next_token(seen, slot.sampler))
            if token != draft:
                break
            drawn.append(Sample(chunk.slot, token))
        return [*drawn, Sample(chunk.slot, token, forced=hints(seen, token, slot.sampler))]

    def compute(self, chunk):
        """Returns the KV up to the chunk's end."""
        slot = self.slots[chunk.slot]
        slot.pages += chunk.new_pages
        end = chunk.start + chunk.count
        for first, last in slot.spans:
            assert not (first < chunk.start < last or first < end < last), "a span was cut"
        tokens = [*slot.tokens, *chunk.drafts]
        assert chunk.samples == (end == len(tokens))
        if chunk.drafts:
            assert slot.opened <= chunk.start == len(slot.tokens) - 1
            assert ROW_TOKEN not in chunk.drafts and min(chunk.drafts) > 0
        assert chunk.start >= slot.opened or chunk.token is None
        assert chunk.token in (None, slot.tokens[chunk.start])
        inputs = dict(enumerate(tokens[chunk.start : end], chunk.start))
        for rows in chunk.rows:
            for offset in range(rows.count):
                assert inputs[rows.position + offset] == ROW_TOKEN
                inputs[rows.position + offset] = self.items[rows.item][rows.first_row + offset]
        cells = [(slot.pages[p // PAGE_TOKENS], p % PAGE_TOKENS) for p in range(end)]
        kv = [self.kv[cell] for cell in cells[: chunk.start]]
        for position, value in inputs.items():
            kv.append(hash((*kv, value)))
            self.kv[cells[position]] = kv[-1]
        return kv

    def slide(self, chunk, kv):
        """Reads and writes the sliding caches. Returns the writes of states."""
        units, states = self.slots[chunk.slot].units, {}
        for index, first, pages in map(astuple, chunk.sliding):
            for unit, own in enumerate(pages, first):
                assert units.setdefault((index, unit), own) is own, "a unit was sent twice"
        for index, cache in enumerate(self.sliding):
            for position in range(max(chunk.start - cache.lookback, 0), len(kv)):
                for part, page in enumerate(units[index, position // cache.unit_tokens]):
                    cell = page, 0 if cache.recurrent else position % PAGE_TOKENS
                    value = hash((kv[position], index, part))
                    if position < chunk.start:
                        assert self.kv.get(cell) == value, "a stale window or state"
                    else:
                        (states if cache.recurrent else self.kv)[cell] = value
        return states


def random_paging(rng, kinds, tokens_in_flight):
    sliding = []
    if "window" in kinds:
        sliding.append(SlidingCache(PAGE_TOKENS, rng.randint(1, 3), rng.choice((4, 16, 37))))
    if "state" in kinds:
        unit_tokens = PAGE_TOKENS * rng.randint(1, 2)
        sliding.append(SlidingCache(unit_tokens, rng.randint(1, 5), 1, recurrent=True))
    return Paging(tuple(sliding), max(tokens_in_flight, RUN_ROWS)) if sliding else Paging()


def random_sequence(rng, form):
    """Made of few distinct parts, so that prefixes and items are often shared.

    Those of one `form` differ at most in their pictures and in where they end.
    """
    tokens, media, parts = [], [], random.Random(form)
    for _ in range(rng.randint(1, 3)):
        tokens += [parts.choice((2, 3))] * parts.choice((1, 5, 16, 20, 32))
        if parts.random() < 0.4:
            key = parts.randrange(3) + rng.choice((0, 3))
            runs = []
            for piece in range(1 + key % 3):  # keys 0 and 3 look alike in the prompt, and so on
                runs.append(
                    PlaceholderRange(len(tokens), piece * RUN_ROWS, RUN_ROWS, whole=key >= 4)
                )
                tokens += [ROW_TOKEN] * RUN_ROWS + [4] * (key % 3)
            media.append(Placement(b"%d" % key, tuple(runs)))
    alternatives = rng.choice((0, 1, 2, None, None, None, None))
    return Sequence(
        tuple(tokens),
        max_length=len(tokens) + rng.randint(1, 40),
        sampler=SamplerSpec(seed=rng.randrange(3), prompt_logprobs=alternatives),
        media=tuple(media),
        priority=rng.choice((0, 0, -1, 1)),
        salt=rng.choice((b"", b"", b"tenant")),
    )


def random_request(rng, form):
    """One choice, several, or several answers to score, which may begin alike."""
    first = random_sequence(rng, form)
    choices = [replace(first.sampler, choice=n, prompt_logprobs=None) for n in range(1, 4)]
    del choices[rng.choice((0, 0, 1, 3)) :]
    if rng.random() < 0.8:
        return [first, *(first.fork(sampler, first.max_length) for sampler in choices)]
    scorer = SamplerSpec(prompt_logprobs=rng.randrange(2), scored_from=first.length)
    answers = [[2] * rng.choice((0, 11, 27)) + [rng.choice((ROW_TOKEN, 3))] * 2 for _ in range(3)]
    return [first.fork(scorer, first.length + len(answer) + 1, answer) for answer in answers]


def held_pages(sequence):
    return set(sequence.pages).union(*(table.pages for table in sequence.sliding))


def pages_touched(sequence, chunk):
    pages = set(sequence.pages)
    for table in sequence.sliding:
        cache = table.cache
        units = range(cache.first_unit(chunk.start), cache.units_for(chunk.start + chunk.count))
        pages.update(table._pages_of(units))
    return pages


class SharingCounts(Events):
    def __init__(self, seen):
        self.seen, self.followers = seen, []

    def admitted(self, sequence):
        self.followers = [s for s in (*self.followers, sequence) if s.leader]
        scored = sequence.open_sheet and sequence.planned >= sequence.sheet.positions.start
        if sequence.leader:
            self.seen["scores from a leader" if scored else "followers"] += 1
        elif scored:
            self.seen["scores from a cache"] += 1

    def preempted(self, sequence):
        self.seen["leaders preempted"] += any(s.leader is sequence for s in self.followers)

    def finished(self, sequence):
        self.seen["leaders cancelled"] += any(s.leader is sequence for s in self.followers)


class Simulation:
    def __init__(self, seed, kinds=(), requests=13):
        """`kinds` are those of the caches beside full attention: "window", "state" or both."""
        self.rng = rng = random.Random(seed)
        self.arrivals = deque(random_request(rng, seed + rng.randrange(4)) for _ in range(requests))
        sequences = list(chain.from_iterable(self.arrivals))
        roominess = rng.choice((1, 1, 2, 6))  # 1: each pool fits exactly the largest request
        blocks = roominess * max(
            sum(-(-rows // BLOCK_ROWS) for rows in {p.key: p.rows for p in s.media}.values())
            for s in sequences
        )
        stages = rng.randint(1, 3)
        self.depth = rng.choice((1, stages + 1, stages + 1))
        step_tokens = rng.choice((1, 3, 16, 64))
        self.paging = paging = random_paging(rng, kinds, self.depth * step_tokens)
        drafts = DraftLimits(tokens=rng.choice((1, 4, 20)), full_rate_rows=rng.choice((8, 128)))
        self.limits = SchedulerLimits(
            step_tokens=step_tokens,
            sequences=rng.choice((1, 3, 16)),
            kv_pages=roominess * max(paging.pages_to_run(s.max_length - 1) for s in sequences),
            paging=paging,
            prefix_cache=rng.random() < 0.8,
            microbatches=min(stages, self.depth),
            mixed_prefill_tokens=rng.choice((None, 2, 8)),
            drafts=drafts if "state" not in kinds and rng.random() < 0.7 else None,
        )
        self.region = FakeRegion()
        self.ranks = FakeRanks(self.region, paging)
        self.seen = Counter()
        pool = BlockPool(blocks, BLOCK_ROWS, self.region)
        self.scheduler = Scheduler(self.limits, pool, SharingCounts(self.seen))
        self.in_flight = deque()
        self.live = []
        self.delivered = Counter()

    def run(self):
        """Returns counts of what happened, for the caller to check that the run was eventful."""
        work = {self.arrive: 6, self.plan: 40, self.complete: 40, self.encode: 10, self.unlock: 1}
        faults = {self.cancel: 0.3, self.fail_encode: 0.3, self.stick_writer: 0.5, self.crash: 0.1}
        faults |= {self.strike_leader: 1, self.strike_drafts: 4}
        # The faults cease after a while, or a lucky one could end a deadlock.
        for event in chain(self.events(work | faults, 1_000), self.events(work, 50_000)):
            event()
            self.audit()
            idle = not (self.arrivals or self.live or self.region.locked or self.in_flight)
            if idle and not self.plan():
                break
        else:
            raise AssertionError(f"{len(self.live)} sequences never ended")
        scheduler = self.scheduler
        assert scheduler.pages.held == scheduler.blocks.held == scheduler.blocks.quarantined == 0
        assert not self.ranks.slots and not self.ranks.items, "the ranks were left holding state"
        assert not scheduler._prefills._leaders and not scheduler._prefills.followers
        self.seen["preemptions"] = scheduler.preemptions
        return self.seen

    def events(self, weights, count):
        for _ in range(count // 100):
            yield from self.rng.choices(list(weights), list(weights.values()), k=100)

    def arrive(self):
        for sequence in self.arrivals.popleft() if self.arrivals else ():
            self.live.append(sequence)
            self.scheduler.add(sequence)

    def plan(self):
        followers = [s for s in self.scheduler.running if s.leader]
        if len(self.in_flight) == self.depth or (plan := self.scheduler.plan()) is None:
            return False
        by_slot = {s.slot: s for s in self.scheduler.running}
        overdraft = sum(chunk.count for chunk in plan.chunks) - self.limits.step_tokens
        if overdraft > 0:
            assert overdraft < RUN_ROWS and any(by_slot[c.slot].whole_runs() for c in plan.chunks)
            self.seen["overdrafts"] += 1
        self.check_drafts(plan, by_slot)
        self.seen["joins"] += any(s.in_flight for s in followers)
        touched = [(by_slot[c.slot], pages_touched(by_slot[c.slot], c)) for c in plan.chunks]
        self.seen["slides"] += any(table.first for s in by_slot.values() for table in s.sliding)
        self.in_flight.append((plan, touched))
        return True

    def check_drafts(self, plan, by_slot):
        out = {c.slot for earlier, _ in self.in_flight for c in earlier.chunks if c.drafts}
        assert out.isdisjoint(c.slot for c in plan.chunks), "planned with drafts in flight"
        for chunk in (chunk for chunk in plan.chunks if chunk.drafts):
            limits, sequence = self.limits, by_slot[chunk.slot]
            assert len(chunk.drafts) <= limits.drafts.tokens
            assert chunk.start + chunk.count < sequence.max_length
            assert sum(c.count for c in plan.chunks) <= limits.step_tokens
            drawn = sum(c.samples + len(c.drafts) for c in plan.chunks)
            assert drawn <= limits.sequences + limits.drafts.tokens
            self.seen["drafts past a token in flight"] += chunk.token is None
            self.seen["drafts in a window"] += any(table.first for table in sequence.sliding)
            self.seen["drafts after a prefix hit"] += bool(sequence.cached_tokens)

    def count_drafts(self, plan, touched, result):
        drawn = Counter(sample.slot for sample in result.samples)
        for chunk, (sequence, _) in zip(plan.chunks, touched, strict=True):
            if chunk.drafts:
                source = "hints" if sequence.sampler.seed == HINTED else "n-grams"
                self.seen[f"{source} accepted"] += drawn[chunk.slot] > 1
                self.seen[f"{source} rejected"] += drawn[chunk.slot] < chunk.count
                if sequence.releasing:
                    self.seen["drafts cancelled" if sequence.finished else "drafts preempted"] += 1

    def complete(self):
        if not self.in_flight:
            return
        plan, touched = self.in_flight.popleft()
        result = self.ranks.run(plan)
        self.count_drafts(plan, touched, result)
        for sequence, sample in self.scheduler.complete(result).samples:
            if sequence.finished:
                self.seen["tokens after a stop"] += 1
                continue
            self.delivered[sequence] += 1
            length = sequence.given_length + self.delivered[sequence]
            if sample.token == END_TOKEN or length == sequence.max_length:
                sequence.truncate(self.delivered[sequence])
                assert outcome(sequence) == alone(sequence)
                self.seen["prefix hits"] += bool(sequence.cached_tokens)
                self.end(sequence, "answers")

    def encode(self):
        if item := self.some_encoding():
            ready = min(item.rows, item.ready_rows + self.rng.randint(1, 9))
            self.region.write(item, range(item.ready_rows, ready))
            self.scheduler.blocks.landed(item, ready)
            self.seen["shared items"] += item.holders > 1

    def fail_encode(self):
        if item := self.some_encoding():
            self.scheduler.blocks.abandon(item)
            for sequence in self.scheduler.holders(item):
                self.end(sequence, "failed encodes")

    def stick_writer(self):
        if item := self.some_encoding():
            self.region.locked.add(self.rng.choice(item.blocks))
            if self.rng.random() < 0.5:
                self.scheduler.regrant(item)

    def unlock(self):
        if self.region.locked:
            self.seen["quarantines"] += bool(self.scheduler.blocks.quarantined)
            self.region.locked.remove(min(self.region.locked))
            self.scheduler.retry_quarantined()

    def cancel(self):
        if self.live:
            self.end(self.rng.choice(self.live), "cancels")

    def strike_leader(self):
        """Chance alone seldom cancels or preempts one while others wait for it."""
        if leaders := [s.leader for s in self.live if s.leader and not s.leader.finished]:
            self.strike(self.rng.choice(leaders))

    def strike_drafts(self):
        if drafting := [s for s in self.live if s.planned > s.length + s.pending]:
            self.strike(self.rng.choice(drafting))

    def strike(self, sequence):
        if self.rng.random() < 0.5:
            self.end(sequence, "cancels")
        else:
            self.scheduler._admission.preempt(sequence)

    def crash(self):
        for sequence in self.scheduler.reset():
            sequence.crashes += self.rng.randint(1, 2)
            self.seen["crashes"] += 1
        self.in_flight.clear()
        self.ranks = FakeRanks(self.region, self.paging)

    def end(self, sequence, how):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)
        self.seen[how] += 1

    def some_encoding(self):
        items = list(self.scheduler.blocks.encoding.values())
        return self.rng.choice(items) if items else None

    def audit(self):
        pages, blocks, running = self.scheduler.pages, self.scheduler.blocks, self.scheduler.running
        assert pages.free + pages.cached + pages.held == pages.total
        by_kind = {CacheKind.FULL: set().union(*(s.pages for s in running))}
        for index, cache in enumerate(self.paging.sliding):
            by_kind[cache.kind] = set().union(*(s.sliding[index].pages for s in running))
        assert all(pages.held_by_kind[kind] == len(own) for kind, own in by_kind.items())
        assert pages.held == sum(map(len, by_kind.values())), "a page serves two kinds"
        for s in running if self.paging.sliding else ():
            drafts = self.limits.drafts.tokens if self.limits.drafts else 0
            reach = s.max_length if s.finished else s.length + s.pending + drafts
            most = self.paging.pages_to_run(min(reach, s.max_length))
            assert len(held_pages(s)) <= most, "more pages than the budget counts on"
        assert blocks.free + blocks.cached + blocks.held + blocks.quarantined == blocks.total
        assert blocks.held == len(
            {b for s in running for item in s.held_items for b in item.blocks}
        )
        assert blocks.total - blocks.free == len(self.region.numbers)
        assert all(s.leader.slot >= 0 and s.leader.order < s.order for s in running if s.leader)
        for _, touched in self.in_flight:
            for sequence, its_pages in touched:
                assert its_pages <= held_pages(sequence), "page freed in flight"
