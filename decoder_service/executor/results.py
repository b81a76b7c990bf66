"""Makes one result of those that the ranks report for a step."""

from itertools import groupby
from operator import attrgetter

from msgspec import structs

from decoder_service.plan import PromptScores, Sample, StepResult


def merge_results(results: list[StepResult]) -> StepResult:
    """The last rank's samples, with every rank's errors, prompt scores and timings."""
    if len(results) == 1:
        return results[0]
    timings = tuple(timing for result in results for timing in result.timings)
    return StepResult(results[-1].step, _samples(results), _prompt_scores(results), timings)


def _samples(results: list[StepResult]) -> tuple[Sample, ...]:
    """A rank that gave up on a grammar went on with another token than its peers.

    The others judge no drafts, so such an error is at a chunk's first sample, and takes the place
    of them all.
    """
    *others, last = results
    if not (errors := {s.slot: s for other in others for s in other.samples if s.error}):
        return last.samples
    samples: list[Sample] = []
    for slot, own in groupby(last.samples, attrgetter("slot")):
        samples += [errors[slot]] if slot in errors else own
    return tuple(samples)


def _prompt_scores(results: list[StepResult]) -> tuple[PromptScores, ...]:
    """Each context rank scores the rows that it computed. Ranks that share a row agree."""
    parts = {(p.slot, p.position): p for result in results for p in result.prompt_scores}
    joined: dict[int, PromptScores] = {}
    for (slot, _), part in sorted(parts.items()):
        before = joined.get(slot)
        joined[slot] = (
            structs.replace(before, scores=before.scores + part.scores) if before else part
        )
    return tuple(joined.values())
