"""Times the steps, and the gaps between each stream's tokens. This runs for every token."""

import time
from collections import Counter, deque
from dataclasses import dataclass

from decoder_service.plan import Plan, Sample
from decoder_service.scheduler.sequence import Sequence
from shared.telemetry.metrics import Metrics

_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4),
    *(0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80),
)
_TOKENS = tuple(2**power for power in range(15))


@dataclass(slots=True)
class Pace:
    """What one stream has met since its first token."""

    steps: int = 0  # that gave it a token
    longest_gap_s: float = 0.0
    other_prompt_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


class StepMeter:
    def __init__(self, metrics: Metrics) -> None:
        self._duration = metrics.tally(
            "splitserve_step_duration_seconds", "The time that each step adds.", _SECONDS
        )
        self._tokens = metrics.tally(
            "splitserve_iteration_tokens_total", "Tokens in a step, those of prompts too.", _TOKENS
        )
        self._gap = metrics.tally(
            "splitserve_inter_token_latency_seconds", "From a choice's token to its next.", _SECONDS
        )
        self._drafts = metrics.counter(
            "splitserve_spec_decode_num_drafts_total", "Times that a choice had drafts in a step."
        )
        self._drafted = metrics.counter(
            "splitserve_spec_decode_num_draft_tokens_total", "Draft tokens that were checked."
        )
        self._accepted = metrics.counter(
            "splitserve_spec_decode_num_accepted_tokens_total", "Draft tokens that were right."
        )
        self._in_flight: deque[tuple[Plan, float]] = deque()  # with when each was sent
        self._returned_at = 0.0
        self._given: dict[int, int] = {}  # by slot: the positions that came as a prompt
        self._sampled_at: dict[Sequence, float] = {}
        self._followed: dict[Sequence, Pace] = {}

    def follow(self, sequence: Sequence) -> Pace:
        """It is kept up to date until the sequence ends."""
        return self._followed.setdefault(sequence, Pace())

    def forget(self, sequence: Sequence) -> None:
        self._sampled_at.pop(sequence, None)
        self._followed.pop(sequence, None)

    def planned(self, plan: Plan) -> None:
        self._in_flight.append((plan, time.monotonic()))

    def returned(self, step: int, samples: list[tuple[Sequence, Sample]]) -> None:
        now = time.monotonic()
        plan, sent_at = self._in_flight.popleft()
        while plan.step != step:  # it was lost with the ranks
            plan, sent_at = self._in_flight.popleft()
        # A step that was sent ahead begins to count when the one before it has returned.
        began, self._returned_at = max(sent_at, self._returned_at), now
        if not plan.chunks:
            return
        self._duration.add(now - began)
        self._tokens.add(sum([chunk.count for chunk in plan.chunks]))
        for opened in plan.opens:
            self._given[opened.slot] = len(opened.tokens)

        sampled = dict.fromkeys([sequence for sequence, _ in samples], now)
        if self._followed:
            self._note_paces(plan, sampled, now)
        if drafted := {chunk.slot: len(chunk.drafts) for chunk in plan.chunks if chunk.drafts}:
            self._count_drafts(drafted, samples)
        # Most streams had their last token in the same step, so there are few distinct gaps.
        for then, streams in Counter(map(self._sampled_at.get, sampled)).items():
            if then is not None:
                self._gap.add(now - then, streams)
        self._sampled_at.update(sampled)

    def _count_drafts(
        self, drafted: dict[int, int], samples: list[tuple[Sequence, Sample]]
    ) -> None:
        """`drafted` is by slot. The drafts of a sequence that had ended do not count."""
        gained = Counter((s, sample.slot) for s, sample in samples if sample.slot in drafted)
        for (sequence, slot), tokens in gained.items():
            if pace := self._followed.get(sequence):
                pace.draft_tokens += drafted[slot]
                pace.accepted_tokens += tokens - 1
        accepted = gained.total() - len(gained)
        self._drafts.inc(len(gained))
        self._drafted.inc(sum(drafted[slot] for _, slot in gained))
        self._accepted.inc(accepted)
        self._gap.add(0.0, accepted)

    def _note_paces(self, plan: Plan, sampled: dict[Sequence, float], now: float) -> None:
        """A prompt also delays the streams that are not in its step, as under --pp."""
        given, sampled_at = self._given, self._sampled_at
        prompts = {c.slot: c.count for c in plan.chunks if c.start < given[c.slot]}
        prompt_tokens = sum(prompts.values())
        for sequence, pace in self._followed.items():
            if prompt_tokens:  # after a preemption, some may be its own
                pace.other_prompt_tokens += prompt_tokens - prompts.get(sequence.slot, 0)
            if sequence in sampled:
                pace.steps += 1
                if (gap := now - sampled_at[sequence]) > pace.longest_gap_s:
                    pace.longest_gap_s = gap
