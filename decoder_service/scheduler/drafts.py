"""Decides which guesses are worth a row in a step. That changes its speed, and never an answer."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from decoder_service.scheduler.admission import Admission
from decoder_service.scheduler.ngrams import PLACEHOLDER, NgramIndex
from decoder_service.scheduler.sequence import Sequence

# Tokens that drafts must be expected to gain, since the next step cannot be planned behind theirs.
LEAST_GAIN = 0.4
# Each row reads experts of its own, so the weights that all rows share cost only about so many.
FIXED_ROWS_WITH_EXPERTS = 2
# A step indexes at most so many slices of prompts, and of answers that grew while steps were full.
SLICES_PER_STEP, SLICE_TOKENS = 4, 2048


class DraftLimits(Struct, frozen=True, kw_only=True):
    tokens: int  # for one sequence in one step
    # A step of so many rows is full: more would each cost as much as they could gain.
    full_rate_rows: int
    # The share of its next turn that a sequence misses, if others go on while its drafts are out.
    missed_turn: float = 0.0
    has_experts: bool = False


class Drafter:
    def __init__(self, limits: DraftLimits, step_tokens: int, sequences: int) -> None:
        self._limits = limits
        self._most_rows = min(limits.full_rate_rows, step_tokens)
        self._most_drawn = sequences + limits.tokens  # the ranks have logits for no more
        # The part of a step's time that does not grow with its rows, as a number of rows.
        self._fixed_rows = (
            FIXED_ROWS_WITH_EXPERTS if limits.has_experts else limits.full_rate_rows / 2
        )
        self._slices_left = 0

    def draft(
        self, shares: Mapping[Sequence, int], admission: Admission
    ) -> dict[Sequence, tuple[int, ...]]:
        """Drafts for a step, out of the rows and pages that nobody else wants."""
        limits, rows = self._limits, sum(shares.values())
        spare = min(self._most_rows - rows, self._most_drawn - len(shares))
        # A further row raises the rate of tokens if its chance beats the rows' share of the time.
        least_chance = rows / (rows + self._fixed_rows)
        least_gain = LEAST_GAIN + (limits.missed_turn if len(admission.running) > 1 else 0)
        self._slices_left, drafts = SLICES_PER_STEP, {}
        for sequence in shares:
            if spare <= 0:
                break
            if not 0 < sequence.opened_length <= sequence.planned:
                continue  # its chunk starts at no sampled token
            wanted = sequence.length + sequence.pending
            most = min(limits.tokens, spare, sequence.max_length - 1 - wanted)
            tokens, chances = self._likely(sequence, most, least_chance)
            if sum(chances) >= least_gain:
                count = admission.make_room(sequence, len(tokens))
                if sum(chances[:count]) >= least_gain:
                    drafts[sequence] = tuple(tokens[:count])
                    spare -= count
        return drafts

    def _likely(
        self, sequence: Sequence, most: int, least_chance: float
    ) -> tuple[list[int], list[float]]:
        """Drafts, and the chance that each is accepted. The tokens in flight are guessed too."""
        tokens, chances, chance, skipped = [], [], 1.0, sequence.pending
        for token, rate in islice(self._guesses(sequence), skipped + most):
            if (chance := chance * rate) < least_chance:
                break
            tokens.append(token)
            chances.append(chance)
        return tokens[skipped:], chances[skipped:]

    def _guesses(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        """What its grammar forces, and then its n-gram match, if that agrees so far."""
        guesses = self._matches(sequence)
        for forced in sequence.forced:
            yield forced, 1.0
            if next(guesses, (None,))[0] != forced:
                guesses = iter(())
        yield from guesses

    def _matches(self, sequence: Sequence) -> Iterator[tuple[int, float]]:
        """Brings its index up to date first. Until that is done there are none."""
        index, length = sequence.ngrams, sequence.length
        if not sequence.generated:
            return iter(())
        most_gained = self._limits.tokens + 2  # by a step with drafts, and the one before it
        while index is None or len(index) < max(sequence.prompt_length, length - most_gained):
            if not self._slices_left:
                return iter(())
            self._slices_left -= 1
            if index is None:
                index = sequence.ngrams = NgramIndex(min(sequence.max_length, length + 2048))
            index.extend(_ids(sequence, len(index), min(len(index) + SLICE_TOKENS, length - 1)))
        for token in sequence.output[len(index) - sequence.prompt_length :]:
            index.append(token)
        return index.guesses()


def _ids(sequence: Sequence, start: int, end: int) -> NDArray[np.int32]:
    ids = np.array(sequence.token_ids(start, end), np.int32)
    for placement in sequence.media:
        if placement.runs[0].position < end and start < placement.end:
            for run in placement.runs:
                ids[max(run.position - start, 0) : max(run.end - start, 0)] = PLACEHOLDER
    return ids
