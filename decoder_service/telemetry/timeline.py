"""Where one request's time goes: its phases, and the spans that show them.

    chat MODEL
    ├─ prepare
    ├─ queue ───── wait for blocks
    ├─ encode
    ├─ prefill ─── load blocks, prefill chunk   (each rank's, from the timings of its steps)
    └─ decode

The phases follow the first choice. No step after its first token leaves a span: `decode` sums
them up.
"""

import time
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Literal, Protocol

from decoder_service.plan import Chunk, Timing
from decoder_service.scheduler.sequence import Sequence, WaitReason
from decoder_service.telemetry.steps import Pace
from shared.telemetry import logs, tracing
from shared.telemetry.rank_id import RankId
from shared.telemetry.tracing import Span
from splitserve.protocol.records import FinishReason, Request, Usage

PROVIDER = "splitserve"

Phase = Literal["prepare", "queue", "prefill", "decode"]
Source = Literal["encoder", "shared_encode", "region_cache", "prefix_cache"]

_SAMPLING = ("temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty", "seed")


class ObservedRequest(Protocol):
    sequences: list[Sequence]
    finish_reasons: dict[int, FinishReason]  # by choice

    @property
    def usage(self) -> Usage: ...


class Timeline:
    def __init__(self, request: Request, model_name: str) -> None:
        self.operation = "chat" if request.messages else "text_completion"
        self.generation: ObservedRequest | None = None
        self.ids = logs.ids()
        self.began: dict[Phase, float] = {}  # these two on the monotonic clock
        self.ended = 0.0
        self.chunks: dict[int, Chunk] = {}  # of the prompt, by the timed step that has them
        self.span = self._phase = tracing.start(
            f"{self.operation} {model_name}",
            tracing.current_span(),
            {
                "gen_ai.operation.name": self.operation,
                "gen_ai.provider.name": PROVIDER,
                "gen_ai.request.model": model_name,
            },
        )
        self._blocked_ns: int | None = None  # since when it has lacked region blocks
        self._pace: Pace | None = None
        self._enter("prepare")

    @property
    def traced(self) -> bool:
        return self.span.is_recording()

    def preparing(self) -> AbstractContextManager[Span]:
        """Calls to an encoder that are made in the block belong to this request."""
        return tracing.current(self._phase)

    def queued(self, generation: ObservedRequest) -> None:
        self.generation = generation
        self._enter("queue")

    def blocked(self, pool: WaitReason) -> None:
        if "prefill" not in self.began:
            self._phase.set_attribute("splitserve.waited_for", pool.value)
            if pool is WaitReason.REGION:
                self._blocked_ns = self._blocked_ns or time.time_ns()

    def admitted(self, sequence: Sequence, sources: list[Source]) -> None:
        if sequence.held_items:
            blocks = {"splitserve.blocks": sum(len(item.blocks) for item in sequence.held_items)}
            tracing.start("wait for blocks", self._phase, blocks, self._blocked_ns).end()
        if sequence.computed:
            self.span.add_event("prefix cache hit", {"splitserve.tokens": sequence.computed})
        if hits := sources.count("region_cache"):
            self.span.add_event("region cache hit", {"splitserve.items": hits})
        self._enter("prefill")

    def computed(self, chunk: Chunk, timings: tuple[Timing, ...]) -> None:
        items = {rows.item for rows in chunk.rows}
        size = {"splitserve.position": chunk.start, "splitserve.tokens": chunk.count}
        for timing in timings:
            rank = RankId(timing.stage, timing.tensor_rank, timing.context_rank, timing.pid)
            own = [entry for entry in timing.loaded if entry[0] in items]
            if timing.load and own:
                copied = {
                    "splitserve.items": len(own),
                    "splitserve.rows": sum(rows for _, rows, _ in own),
                    "splitserve.bytes": sum(size for _, _, size in own),
                }
                self._record("load blocks", rank, timing.load, copied)
            self._record("prefill chunk", rank, timing.compute, size)

    def first_token(self, pace: Pace | None) -> None:
        self._enter("decode")
        self._pace = pace
        waited = self.began["decode"] - self.began["prepare"]
        self.span.set_attribute("gen_ai.response.time_to_first_chunk", waited)

    def choice_ended(self) -> None:
        """The last one ends the request, however long its caller then takes to read it."""
        self.ended = time.monotonic()

    def end(self, outcome: str) -> None:
        self.ended = self.ended or time.monotonic()
        if self.traced and self.generation is not None:
            self._describe(self.generation)
        if pace := self._pace:
            self._phase.set_attributes({f"splitserve.{k}": v for k, v in asdict(pace).items()})
        tracing.end(self._phase, outcome)
        tracing.end(self.span, outcome)

    def _enter(self, phase: Phase) -> None:
        if self.began:
            self._phase.end()
        self.began[phase] = time.monotonic()
        self._phase = tracing.start(phase, self.span)

    def _record(self, name: str, rank: RankId, ns: tuple[int, int], counts: dict[str, int]) -> None:
        tracing.start(name, self._phase, counts, ns[0], rank).end(ns[1])

    def _describe(self, generation: ObservedRequest) -> None:
        first, usage = generation.sequences[0], generation.usage
        self.span.set_attributes(
            {f"gen_ai.request.{name}": getattr(first.sampler, name) for name in _SAMPLING}
            | {
                "gen_ai.request.max_tokens": first.max_length - first.prompt_length,
                "gen_ai.request.choice.count": len(generation.sequences),
                "gen_ai.response.finish_reasons": [
                    reason for _, reason in sorted(generation.finish_reasons.items())
                ],
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
                "splitserve.items": len(first.media),
            }
        )
