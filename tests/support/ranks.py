"""Drives ranks by hand-made plans, with no scheduler."""

import dataclasses
import queue
import tempfile
import threading
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from decoder_service.executor.results import merge_results
from decoder_service.models import describe_model
from decoder_service.models.shard import plan_shards
from decoder_service.plan import Chunk, EmbeddingLoad, EmbeddingRows, NewSequence, Plan, SamplerSpec
from decoder_service.worker.memory.profile_run import with_pages
from decoder_service.worker.messages import Failed, RankConfig, RankSettings, Register, Step
from shared.model.checkpoint import Checkpoint
from shared.model.paging import PAGE_TOKENS
from shared.region import Grant, Mapping, RowWrite
from splitserve.settings import DecoderSettings
from tests.support.token_options import split_spec

MAX_MODEL_LEN = 256
SLOT_PAGES = MAX_MODEL_LEN // PAGE_TOKENS


class RankFailedError(Exception):
    pass


def prompt(seed, length):
    return tuple((seed * 101 + index * index * 7) % 400 for index in range(length))


def pages_of(slot):
    """A slot's own pages, backwards, so that a page's number is not its place."""
    return tuple(reversed(range(slot * SLOT_PAGES, (slot + 1) * SLOT_PAGES)))


def write(region, item, blocks, rows):
    """Put a tensor's rows into the region, as an encoder would."""
    import torch

    region.grant(item, blocks)
    with closing(Mapping.attach(region.name)) as mapping:
        grant = Grant(region.name, item, blocks)
        mapping.write(RowWrite(grant, 0, rows.view(torch.uint8).numpy().tobytes()))
    region.revoke(blocks)
    return EmbeddingLoad(item, blocks, len(rows), len(rows))


def starts(folder, *, dtype="float32", segment=None, rendezvous="", **flags):
    settings, checkpoint = DecoderSettings(**flags), Checkpoint(folder)
    spec = describe_model(checkpoint)
    eos = (checkpoint.config.get("text_config") or checkpoint.config).get("eos_token_id")
    return [
        RankConfig(
            settings=RankSettings.of(settings),
            spec=spec,
            shard=shard,
            folder=str(folder),
            dtype=dtype,
            max_model_len=MAX_MODEL_LEN,
            eos_tokens=(eos,) if isinstance(eos, int) else (),
            segment=segment,
            depth=settings.pp + 1 if settings.async_scheduling else 1,
            rendezvous=rendezvous,
        )
        for shard in plan_shards(spec, settings.pp, settings.tp, settings.pcp)
    ]


class Ranks:
    """Real ranks on real gloo groups, but on threads, which spares each an import of torch."""

    def __init__(self, starts):
        from decoder_service.worker.serve import serve

        self.depth, self.paging = starts[0].depth, starts[0].paging()
        self.commands = [queue.SimpleQueue() for _ in starts]
        self.reports = [queue.SimpleQueue() for _ in starts]
        self.threads = [
            threading.Thread(
                target=serve,
                args=(start, commands, reports.put),
                name=str(start.shard),
                daemon=True,
            )
            for start, commands, reports in zip(starts, self.commands, self.reports, strict=True)
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, plan, to=None):
        for rank in to or range(len(self.commands)):
            self.commands[rank].put(Step(plan))

    def register(self, options):
        for commands in self.commands:
            commands.put(Register(options))

    def ask(self, command):
        for commands in self.commands:
            commands.put(command)
        return self.collect()

    def collect(self):
        reports = [reports.get(timeout=120) for reports in self.reports]
        if reasons := [report.reason for report in reports if isinstance(report, Failed)]:
            raise RankFailedError(" ".join(reasons))
        return reports

    def result(self):
        return merge_results([report.result for report in self.collect()])


@contextmanager
def ranks(folder, **options):
    # A fixed cache, since each of these ranks would count the whole test process against its share.
    options = {"kv_cache_tokens": 256 * MAX_MODEL_LEN, "speculate": 4} | options
    with tempfile.TemporaryDirectory() as directory:
        running = Ranks(starts(folder, rendezvous=f"{directory}/rendezvous", **options))
        try:
            running.collect()
            yield running
        finally:
            for commands in running.commands:
                commands.put(None)
            for thread in running.threads:
                thread.join(120)


@dataclass
class Job:
    tokens: tuple
    count: int  # of tokens to generate
    sampler: SamplerSpec = field(default_factory=SamplerSpec)
    prompt_length: int | None = None  # if some of `tokens` were generated earlier
    item: EmbeddingLoad | None = None  # its rows stand for the tokens from position `item_at` on
    item_at: int = 0
    opening: dict = field(default_factory=dict)  # more fields of its `NewSequence`
    guesses: tuple = ()  # at its answer, which are drafted `most_drafts` at a time
    most_drafts: int = 4

    def drafts(self, start):
        index = start + 1 - len(self.tokens)
        return self.guesses[: self.count - 1][index : index + self.most_drafts] if index > 0 else ()

    def chunk_end(self, start, size):
        end = max(start + 1, min(start + size, len(self.tokens)))
        return next((b for a, b in self.opening.get("spans", ()) if a < end < b), end)

    def rows(self, start, end):
        if self.item is None:
            return ()
        first, stop = max(start, self.item_at), min(end, self.item_at + self.item.rows)
        rows = EmbeddingRows(self.item.item, first - self.item_at, first, stop - first)
        return (rows,) if first < stop else ()


@dataclass
class Answer:
    samples: list = field(default_factory=list)  # (token, score, digests, error)
    prompt_scores: list = field(default_factory=list)
    # For each chunk with drafts, how many it had and how many were accepted.
    checks: list = field(default_factory=list, compare=False)
    forced: dict = field(default_factory=dict, compare=False)  # by the length of the answer

    @property
    def tokens(self):
        return tuple(sample[0] for sample in self.samples)


def with_guesses(jobs, answers, wrong=(4, 5, 8)):
    """The jobs, drafting their own answers but for the tokens at `wrong`."""
    return [
        dataclasses.replace(
            job, guesses=tuple(t ^ (i in wrong) for i, t in enumerate(answer.tokens))
        )
        for job, answer in zip(jobs, answers, strict=True)
    ]


def generate(pipeline, jobs, chunk_size=64):
    """Run the jobs side by side, job i in slot i, with as many steps in flight as are allowed."""
    answers = [Answer() for _ in jobs]
    computed, reached = [0] * len(jobs), [0] * len(jobs)
    drafting = set()  # the slots with drafts in flight
    opens, spare = (), count(len(jobs) * SLOT_PAGES)  # the pages for windows and states
    for slot, job in enumerate(jobs):
        spec, options = split_spec(job.sampler, call=slot)
        if options is not None:
            pipeline.register(options)
        prompt_length = job.prompt_length or len(job.tokens)
        opens += (NewSequence(slot, job.tokens, prompt_length, spec, **job.opening),)

    def next_chunks():
        for slot, job in enumerate(jobs):
            start, given = computed[slot], len(job.tokens)
            if start < given + job.count - 1 and slot not in drafting:
                end = computed[slot] = job.chunk_end(start, chunk_size)
                if drafts := job.drafts(start):
                    drafting.add(slot)
                    end += len(drafts)
                seen = answers[slot].tokens
                token = seen[start - given] if 0 <= start - given < len(seen) else None
                pages = () if start else pages_of(slot)
                rows = job.rows(start, end)
                chunk = Chunk(slot, start, end - start, end >= given, token, pages, rows)
                chunk = with_pages(chunk, pipeline.paging, reached[slot], spare)
                reached[slot] = max(reached[slot], end)
                yield replace(chunk, new_pages=pages, drafts=drafts)

    loads = tuple(job.item for job in jobs if job.item)
    step, in_flight = 0, deque()
    while True:
        while len(in_flight) < pipeline.depth and (chunks := tuple(next_chunks())):
            pipeline.submit(Plan(step, opens=() if step else opens, loads=loads, chunks=chunks))
            in_flight.append((step, chunks))
            step += 1
        if not in_flight:
            break
        result = pipeline.result()
        oldest, chunks = in_flight.popleft()
        assert result.step == oldest
        for sample in result.samples:
            answer = answers[sample.slot]
            answer.samples.append((sample.token, sample.score, sample.digests, sample.error))
            if sample.forced:
                answer.forced[len(answer.samples)] = sample.forced
        for chunk in (chunk for chunk in chunks if chunk.drafts):
            accepted = sum(sample.slot == chunk.slot for sample in result.samples) - 1
            answers[chunk.slot].checks.append((len(chunk.drafts), accepted))
            computed[chunk.slot] += accepted
            drafting.remove(chunk.slot)
        for part in result.prompt_scores:
            assert part.position == len(answers[part.slot].prompt_scores) + 1
            answers[part.slot].prompt_scores += part.scores
    pipeline.submit(Plan(step, closes=tuple(range(len(jobs)))))
    pipeline.result()
    return answers
