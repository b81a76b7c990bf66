"""The drafting policy, against a model that says what the test scripts."""

import random
from collections import deque

import pytest
from msgspec.structs import replace

from decoder_service.plan import Sample, SamplerSpec, StepResult
from decoder_service.scheduler.blocks import BlockPool, NoRegion
from decoder_service.scheduler.drafts import SLICE_TOKENS, SLICES_PER_STEP, DraftLimits
from decoder_service.scheduler.scheduler import Scheduler, SchedulerLimits
from decoder_service.scheduler.sequence import Sequence
from shared.model.paging import PAGE_TOKENS
from tests.support.scheduler_rig import Rig
from tests.support.simulation import HINTED, REPEATS, alone, outcome

DRAFTS = DraftLimits(tokens=7, full_rate_rows=32, missed_turn=1.0)
PASSAGE = random.Random(0).sample(range(1000, 9000), 200)
PROSE = random.Random(1).sample(range(10_000, 20_000), 200)


class Script:
    """Keeps two steps in flight, as async scheduling does."""

    def __init__(self, drafts=DRAFTS, step_tokens=512, kv_pages=8000, depth=2, **limits):
        limits = SchedulerLimits(
            step_tokens=step_tokens, sequences=64, kv_pages=kv_pages, drafts=drafts, **limits
        )
        self.scheduler, self.depth = Scheduler(limits, BlockPool(0, 1, NoRegion())), depth
        self.texts, self.plans, self.in_flight = {}, [], deque()

    def add(self, prompt, answer):
        sequence = Sequence(tuple(prompt), len(prompt) + len(answer), salt=b"%d" % len(self.texts))
        self.texts[sequence] = [*prompt, *answer]
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        while len(self.in_flight) < self.depth and (plan := self.scheduler.plan()):
            self.in_flight.append(plan)
            self.plans += [plan] * bool(plan.chunks)
        if not self.in_flight:
            return False
        plan, samples = self.in_flight.popleft(), []
        texts = {s.slot: self.texts[s] for s in self.scheduler.running}
        for chunk in (chunk for chunk in plan.chunks if chunk.samples):
            drawn = texts[chunk.slot][chunk.start + chunk.count - len(chunk.drafts) :]
            for token, draft in zip(drawn, (*chunk.drafts, None), strict=False):
                samples.append(Sample(chunk.slot, token))
                if token != draft:
                    break
        for sequence, _ in self.scheduler.complete(StepResult(plan.step, tuple(samples))).samples:
            if sequence.length == sequence.max_length:
                self.scheduler.remove(sequence)
        return True

    def run(self):
        while self.step():
            pass
        assert all([*s.prompt, *s.output] == text for s, text in self.texts.items())
        return self

    @property
    def drafts(self):
        return [len(c.drafts) for plan in self.plans for c in plan.chunks if c.drafts]


def one(prompt, answer, **options):
    script = Script(**options)
    script.add(prompt, answer)
    return script.run()


def test_a_copy_takes_few_steps_and_its_drafts_grow():
    script = one(PASSAGE, PASSAGE)
    assert len(script.plans) <= 32 and len(one(PASSAGE, PASSAGE, drafts=None).plans) == 200
    assert script.drafts[0] < script.drafts[3] == DRAFTS.tokens


def test_a_sequence_with_nothing_to_draft_is_planned_as_without_speculation():
    assert one(PASSAGE, PROSE).plans == one(PASSAGE, PROSE, drafts=None).plans


def test_drafts_that_keep_missing_stop_and_start_again_when_they_would_hit():
    labelled = [token for value in PROSE[:100] for token in (1, 2, 3, value)]
    assert 0 < len(one(PASSAGE, labelled, depth=1).drafts) < 10
    assert len(one(PASSAGE, labelled + PASSAGE, depth=1).plans) < len(labelled) + 40


def test_with_experts_a_short_match_gets_fewer_drafts_and_a_copy_as_many():
    experts = replace(DRAFTS, has_experts=True)
    quotes = [token for i in range(0, 40, 10) for token in PASSAGE[i : i + 4] + PROSE[i : i + 9]]
    assert (
        0 < 3 * sum(one(PASSAGE, quotes, drafts=experts).drafts) < sum(one(PASSAGE, quotes).drafts)
    )
    assert len(one(PASSAGE, PASSAGE, drafts=experts).plans) <= 34


def test_a_stream_beside_a_copy_gets_a_token_in_every_step():
    script = Script()
    script.add(PASSAGE, PASSAGE)
    script.add(PASSAGE, PROSE)
    assert sum(script.run().drafts) > 150 and len(script.plans) == len(PROSE)


def test_a_new_prompt_takes_short_steps_while_a_stream_awaits_its_drafts():
    script = Script(mixed_prefill_tokens=32)
    stream = script.add(PASSAGE, PASSAGE)
    while not script.drafts:
        script.step()
    assert stream.awaits_drafts
    before = len(script.plans)
    script.add(PROSE * 3, [1])
    assert max(c.count for plan in script.run().plans[before:] for c in plan.chunks) == 1 + 32


@pytest.mark.parametrize(("streams", "drafts"), [(4, True), (32, False)])
def test_drafts_never_fill_a_step_beyond_its_full_rate(streams, drafts):
    script = Script(step_tokens=10_000)
    for _ in range(streams):
        script.add(PASSAGE, PASSAGE)
    assert bool(script.run().drafts) == drafts
    assert max(sum(c.count for c in plan.chunks) for plan in script.plans[1:]) == 32


def test_drafts_leave_the_last_pages_to_others():
    """The later one needs the last free page just after drafts would have reached into it."""
    reach = {}
    for kv_pages in (3, 30):
        script = Script(kv_pages=kv_pages, depth=1, drafts=DraftLimits(tokens=7, full_rate_rows=32))
        script.add([5] * 12, [5] * 12)
        script.add(PROSE[:15], PROSE[15:18])
        first = script.run().plans[1].chunks[0]
        reach[kv_pages] = first.start + first.count
        assert not script.scheduler.preemptions
    assert reach[3] == PAGE_TOKENS < reach[30]


def test_a_long_prompt_is_indexed_a_little_in_each_step():
    rng = random.Random(2)
    prompt = [rng.randrange(50_000) for _ in range(100_000)]
    script, indexed = Script(step_tokens=100_000), [0]
    sequence = script.add(prompt, prompt[70_000:70_200])
    while script.step() and not sequence.finished:
        indexed.append(len(sequence.ngrams or ()))
        assert indexed[-1] - indexed[-2] <= SLICES_PER_STEP * SLICE_TOKENS
    assert indexed[-1] > len(prompt) and len(script.plans) < 50


@pytest.mark.parametrize("seed", [HINTED, REPEATS])
def test_only_accepted_positions_enter_the_prefix_cache(seed):
    """A later prompt goes on with the answer, and so reads whatever its pages hold."""
    hits = drafts = 0
    for choice in range(30):
        rig, sampler = Rig(drafts=DRAFTS), SamplerSpec(seed=seed, choice=choice)
        first = rig.add(text=4, answer=60, sampler=sampler)
        rig.drain()
        again = Sequence((*first.prompt, *first.output), first.length + 1)
        rig.scheduler.add(again)
        rig.drain()
        assert outcome(again) == alone(again)
        hits, drafts = hits + (again.cached_tokens == 64), drafts + rig.drafts
    assert hits == 30 and drafts > 300
