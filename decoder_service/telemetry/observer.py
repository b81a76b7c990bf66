"""Turns what the edges, the engine and the scheduler report into spans and metrics."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from decoder_service.plan import Plan, StepResult
from decoder_service.scheduler.blocks import Item
from decoder_service.scheduler.events import Events
from decoder_service.scheduler.scheduler import StepOutput
from decoder_service.scheduler.sequence import Sequence, WaitReason
from decoder_service.telemetry.instruments import Instruments, report_status
from decoder_service.telemetry.steps import StepMeter
from decoder_service.telemetry.timeline import ObservedRequest, Source, Timeline
from shared.telemetry import logs, tracing
from shared.telemetry.metrics import Metrics
from shared.telemetry.tracing import Span
from splitserve.protocol.records import Request, Status


class Observer(Events):
    def __init__(self, model_name: str, status: Callable[[], Status]) -> None:
        self.metrics = Metrics(model_name)
        self._model_name = model_name
        self._instruments = Instruments(self.metrics, model_name)
        self._steps = StepMeter(self.metrics)
        self._timelines: dict[Sequence, Timeline] = {}
        self._prefilling: dict[Sequence, Timeline] = {}  # first choices, admitted, with no token
        self._encodes: dict[Item, Span] = {}
        self._generated = 0
        report_status(self.metrics, status)
        self.metrics.reading(
            "splitserve_generated_tokens_total", "Tokens generated.", lambda: self._generated
        )
        self.metrics.reading(
            "splitserve_encodes_pending",
            "Items that have their blocks and still lack rows.",
            lambda: len(self._encodes),
        )

    # From the edges and the engine.

    @contextmanager
    def call(
        self, name: str, headers: Iterable[tuple[str, object]], request_id: str
    ) -> Iterator[None]:
        """One inference call. It may hold several requests, or be refused before the first."""
        with tracing.serving_span(name, headers, request_id), _ending(self._count_call):
            yield

    @contextmanager
    def request(self, request: Request) -> Iterator[Timeline]:
        timeline = Timeline(request, self._model_name)
        with _ending(lambda outcome: self._end(timeline, outcome)):
            yield timeline

    def queued(self, timeline: Timeline, generation: ObservedRequest) -> None:
        timeline.queued(generation)
        self._timelines.update(dict.fromkeys(generation.sequences, timeline))

    @contextmanager
    def encoding(self, item: Item, holders: list[Sequence]) -> Iterator[None]:
        """The span lies in one holder's trace, and the others link to it."""
        timelines = list(dict.fromkeys(self._timelines[holder] for holder in holders))
        owner = max(timelines, key=lambda timeline: timeline.traced, default=None)
        size = {"splitserve.rows": item.rows, "splitserve.blocks": len(item.blocks)}
        began = time.monotonic()
        parent, ids = (owner.span, owner.ids) if owner else (None, {})  # all may have left by now
        with logs.tagged(ids), tracing.span("encode", size, parent) as span:
            for timeline in timelines:
                if timeline is not owner:
                    _link(timeline, span)
            self._encodes[item] = span
            try:
                yield
            finally:
                del self._encodes[item]
        self._instruments.encode.observe(time.monotonic() - began)

    def planned(self, plan: Plan) -> Plan:
        """The plan to send: a timed one if it has a part of a traced prompt."""
        self._steps.planned(plan)
        if not self._prefilling:
            return plan
        traced = {s.slot: s for s, timeline in self._prefilling.items() if timeline.traced}
        timed = False
        for chunk in plan.chunks if traced else ():
            if (sequence := traced.get(chunk.slot)) and chunk.start < sequence.prompt_length:
                self._prefilling[sequence].chunks[plan.step] = chunk
                timed = True
        return replace(plan, timed=True) if timed else plan

    def returned(self, result: StepResult, progress: StepOutput) -> None:
        self._steps.returned(result.step, progress.samples)
        if not self._prefilling:
            return
        for timeline in self._prefilling.values():
            if chunk := timeline.chunks.pop(result.step, None):
                timeline.computed(chunk, result.timings)
        for sequence, _ in progress.samples:
            if answered := self._prefilling.pop(sequence, None):
                answered.first_token(self._steps.follow(sequence) if answered.traced else None)
                self._instruments.count_first_token(
                    answered, sequence.prompt_length, sequence.cached_tokens
                )

    def delivered(self, tokens: int) -> None:
        """Those of a step's samples that became part of an answer."""
        self._generated += tokens

    # From the scheduler.

    def blocked(self, sequence: Sequence, pool: WaitReason) -> None:
        self._timelines[sequence].blocked(pool)

    def admitted(self, sequence: Sequence) -> None:
        timeline = self._timelines[sequence]
        if sequence.sampler.choice:
            return
        for item in sequence.held_items:
            if (encode := self._encodes.get(item)) is not None:
                _link(timeline, encode)
        if "prefill" in timeline.began:
            timeline.span.add_event("resumed", {"splitserve.tokens": sequence.computed})
            return
        sources = _sources(sequence)
        for source in sources:
            self._instruments.items.labels(source).inc()
        timeline.admitted(sequence, sources)
        self._prefilling[sequence] = timeline

    def preempted(self, sequence: Sequence) -> None:
        self._mark(sequence, "preempted")

    def interrupted(self, sequence: Sequence) -> None:
        self._mark(sequence, "interrupted")

    def finished(self, sequence: Sequence) -> None:
        self._prefilling.pop(sequence, None)
        self._steps.forget(sequence)
        self._timelines[sequence].choice_ended()

    def _mark(self, sequence: Sequence, name: str) -> None:
        lost = {
            "splitserve.choice": sequence.sampler.choice,
            "splitserve.tokens": sequence.computed,
        }
        self._timelines[sequence].span.add_event(name, lost)

    def _count_call(self, outcome: str) -> None:
        self._instruments.calls.labels(outcome).inc()

    def _end(self, timeline: Timeline, outcome: str) -> None:
        if (generation := timeline.generation) is not None:
            for sequence in generation.sequences:
                del self._timelines[sequence]
            usage = generation.usage
            logs.tally(
                prompt_tokens=usage.prompt_tokens,
                cached_tokens=usage.cached_tokens,
                completion_tokens=usage.completion_tokens,
            )
        timeline.end(outcome)
        self._instruments.count_end(timeline, outcome)


@contextmanager
def _ending(report: Callable[[str], None]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        report(tracing.outcome_of(error))
        raise
    report(tracing.outcome_of(None))


def _link(timeline: Timeline, encode: Span) -> None:
    if encode.is_recording():
        timeline.span.add_link(encode.get_span_context(), {"splitserve.link": "shared encode"})


def _sources(sequence: Sequence) -> list[Source]:
    """Where each distinct item of a sequence that was just admitted gets its rows."""
    distinct = len({placement.key for placement in sequence.media})
    sources: list[Source] = ["prefix_cache"] * (distinct - len(sequence.held_items))
    for item in sequence.held_items:
        if item.ready_rows == item.rows:
            sources.append("region_cache")
        else:
            sources.append("shared_encode" if item.holders > 1 else "encoder")
    return sources
