"""The real scheduler among the simulation's fakes, stepped by hand."""

from msgspec.structs import replace

from decoder_service.scheduler.blocks import BlockPool
from decoder_service.scheduler.scheduler import Scheduler, SchedulerLimits
from decoder_service.scheduler.sequence import PlaceholderRange, Placement, Sequence
from tests.support.simulation import BLOCK_ROWS, ROW_TOKEN, FakeRanks, FakeRegion


class Rig:
    def __init__(self, *, blocks=8, step_tokens=64, sequences=8, kv_pages=32, **limits):
        self.rows = 0  # that have been computed
        self.drafts = 0  # among them
        self.region = FakeRegion()
        self.blocks = BlockPool(blocks, BLOCK_ROWS, self.region)
        limits = SchedulerLimits(
            step_tokens=step_tokens, sequences=sequences, kv_pages=kv_pages, **limits
        )
        self.ranks = FakeRanks(self.region, limits.paging)
        self.scheduler = Scheduler(limits, self.blocks)

    def add(self, text=4, picture=None, rows=16, answer=8, token=2, **options):
        """A sequence of `text` tokens, then a picture's rows, then one more token."""
        tokens, media = [token] * text, ()
        if picture is not None:
            media = (Placement(b"%d" % picture, (PlaceholderRange(text, 0, rows),)),)
            tokens += [ROW_TOKEN] * rows
        sequence = Sequence((*tokens, 3), len(tokens) + 1 + answer, media=media, **options)
        self.scheduler.add(sequence)
        return sequence

    def choices(self, count, **options):
        first = self.add(**options)
        samplers = (replace(first.sampler, choice=n, prompt_logprobs=None) for n in range(1, count))
        others = [first.fork(sampler, first.max_length) for sampler in samplers]
        for sequence in others:
            self.scheduler.add(sequence)
        return [first, *others]

    def encode(self, rows=None):
        for item in list(self.blocks.encoding.values()):
            self.region.write(item, range(rows or item.rows))
            self.blocks.landed(item, rows or item.rows)

    def complete(self, plan):
        self.drafts += sum(len(chunk.drafts) for chunk in plan.chunks)
        self.rows += sum(chunk.count for chunk in plan.chunks)
        progress = self.scheduler.complete(self.ranks.run(plan))
        for sequence, _ in progress.samples:
            if sequence.length == sequence.max_length:
                self.scheduler.remove(sequence)
        return progress

    def step(self):
        if plan := self.scheduler.plan():
            self.complete(plan)
        return plan

    def drain(self):
        while self.step() or self.blocks.encoding:
            self.encode()


def spans(plan):
    return [(chunk.start, chunk.count) for chunk in plan.chunks]
