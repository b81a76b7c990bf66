"""Launches a step's sampling and scoring, and reads their results once the device has them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoder_service.plan import Chunk, Plan, PromptScores, Sample, Score
from decoder_service.tokenizer.grammar import GrammarError
from decoder_service.worker.sampling.scoring import digest, read_scores, score_width
from decoder_service.worker.sampling.state import SamplerSlots, SamplerState
from shared.device import Device
from shared.ops.sampling.interface import DrawStatus, GrammarMasks, SamplerOps, SamplerRows

Logits = Callable[[Tensor], Tensor]  # of the step's rows that an int32 vector names

_ERRORS: dict[int, str] = {
    DrawStatus.ALL_FORBIDDEN: "The sampling options forbid every token; relax allowed_token_ids, "
    "bad_words, no_repeat_ngram_size, min_tokens or structured_outputs.",
    DrawStatus.NOT_FINITE: "The model's logits are NaN or infinite. The request is not at fault: "
    "check the weights, or serve the model with a wider --dtype.",
}


@dataclass(slots=True)
class PendingSamples:
    """The arrays are downloads, and valid only once the step's event is done."""

    step: int
    slots: list[int] = field(default_factory=list)
    states: list[SamplerState] = field(default_factory=list)
    alternatives: list[int] = field(default_factory=list)  # -1: no score was asked for
    tokens: Tensor | None = None  # on the device
    # Each row's token, each row's outcome, and then the scores, if any row asked for one.
    results: NDArray[np.int32] | None = None
    errors: dict[int, str] = field(default_factory=dict)  # these two by row
    digested: dict[int, list[NDArray[np.float32]]] = field(default_factory=dict)
    # Slot, first position, alternatives, and the scores of each pass.
    prompts: list[tuple[int, int, int, list[NDArray[np.int32]]]] = field(default_factory=list)

    def samples(self) -> tuple[Sample, ...]:
        """Call it once: it also moves each grammar on."""
        if self.results is None:
            return ()
        count = len(self.slots)
        tokens, outcomes = self.results[: 2 * count].reshape(2, count).tolist()
        packed = self.results[2 * count :].reshape(count, -1)
        scores = read_scores(packed, self.alternatives) if packed.size else [None] * count
        samples = []
        for row, (slot, state, token) in enumerate(
            zip(self.slots, self.states, tokens, strict=True)
        ):
            if state.grammar is not None:
                state.grammar.advance(token)
            digests = None
            if state.spec.digests:
                raw, processed = self.digested[row]
                digests = digest(raw), digest(processed)
            error = _ERRORS.get(outcomes[row]) or self.errors.get(row)
            fault = outcomes[row] == DrawStatus.NOT_FINITE
            samples.append(Sample(slot, token, scores[row], digests, error, fault))
        return tuple(samples)

    def prompt_scores(self) -> tuple[PromptScores, ...]:
        return tuple(
            PromptScores(slot, position, _joined(parts, most))
            for slot, position, most, parts in self.prompts
        )


def _joined(parts: list[NDArray[np.int32]], alternatives: int) -> tuple[Score, ...]:
    packed = np.concatenate(parts)
    return tuple(filter(None, read_scores(packed, [alternatives] * len(packed))))


class Sampler:
    def __init__(
        self, ops: SamplerOps, device: Device, slots: SamplerSlots, tokens: Tensor, max_rows: int
    ) -> None:
        """`tokens` is the table of every slot's tokens. Logits come for up to `max_rows` rows."""
        self.slots = slots
        self._ops, self._device, self._tokens = ops, device, tokens
        self._vocab_size = slots.counts.shape[1]
        self._processed = torch.empty(max_rows, self._vocab_size, device=device.place)
        words = -(-self._vocab_size // 32)
        self._no_masks = GrammarMasks(self._integers(1, words), self._integers(max_rows).fill_(-1))

    def launch(self, plan: Plan, logits: Logits, collect: Callable[[], None]) -> PendingSamples:
        """Sample for each chunk that reaches its sequence's end.

        Only a grammar needs earlier tokens on the host. `collect` waits for them.
        """
        pending, rows, row = PendingSamples(plan.step), [], 0
        for chunk in plan.chunks:
            state = self.slots.states[chunk.slot]
            if state.spec.prompt_logprobs is not None:
                self._score_prompt(pending, chunk, row, logits)
            row += chunk.count
            if chunk.samples:
                if chunk.start + chunk.count != state.sequence.length:
                    raise ValueError(f"{chunk} samples, but does not end where its sequence does.")
                pending.slots.append(chunk.slot)
                pending.states.append(state)
                pending.alternatives.append(self._alternatives(state.spec.logprobs))
                rows.append(row - 1)
        if rows:
            self._sample(pending, rows, logits, collect)
        return pending

    def _sample(
        self, pending: PendingSamples, rows: list[int], logits: Logits, collect: Callable[[], None]
    ) -> None:
        ops, states, count = self._ops, pending.states, len(rows)
        vectors = rows, pending.slots, [s.sequence.length for s in states], pending.alternatives
        picked, slots, lengths, alternatives = self._device.upload(np.array(vectors, np.int32))
        where = SamplerRows(self.slots.options, self._tokens, self.slots.counts, slots, lengths)
        raw = processed = logits(picked)
        digested = [row for row, state in enumerate(states) if state.spec.digests]
        for row in digested:
            pending.digested[row] = [self._device.download(raw[row])]

        most = max(pending.alternatives)
        adjusts = any(state.adjusts for state in states)
        truncates = any(state.spec.temperature for state in states)
        if most >= 0 and (adjusts or truncates):  # scores are the model's own
            processed = self._processed[:count].copy_(raw)
        if adjusts:
            ops.adjust(processed, where, self._masks(pending, collect))
        if truncates:
            ops.truncate(processed, where)
        results = self._integers(count * (2 + (score_width(most) if most >= 0 else 0)))
        pending.tokens = results[:count]
        ops.draw(processed, where, pending.tokens, results[count : 2 * count])
        if most >= 0:
            ops.score(raw, pending.tokens, alternatives, results[2 * count :].view(count, -1))

        pending.results = self._device.download(results)
        for row in digested:
            pending.digested[row].append(self._device.download(processed[row]))
        for state in states:
            state.sequence.length += 1

    def _masks(self, pending: PendingSamples, collect: Callable[[], None]) -> GrammarMasks:
        masked = {r: s for r, s in enumerate(pending.states) if s.grammar or s.allowed is not None}
        if not masked:
            return GrammarMasks(self._no_masks.bits, self._no_masks.of_row[: len(pending.states)])
        if any(state.grammar for state in masked.values()):
            collect()
        bits = np.full((len(masked), self._no_masks.bits.shape[1]), -1, np.int32)
        of_row = np.full(len(pending.states), -1, np.int32)
        for mask, (row, state) in enumerate(masked.items()):
            of_row[row] = mask
            if state.allowed is not None:
                bits[mask] = state.allowed
            try:
                if state.grammar:
                    bits[mask] &= state.grammar.allowed(pending.step)[: bits.shape[1]]
            except GrammarError as error:
                pending.errors[row] = f"The structured output cannot go on: {error}."
        return GrammarMasks(self._device.upload(bits), self._device.upload(of_row))

    def _score_prompt(
        self, pending: PendingSamples, chunk: Chunk, first_row: int, logits: Logits
    ) -> None:
        state, size = self.slots.states[chunk.slot], len(self._processed)
        most = self._alternatives(state.spec.prompt_logprobs)
        first = max(chunk.start + 1, state.spec.scored_from)  # a row scores the token after it
        end = min(chunk.start + chunk.count + 1, state.sequence.prompt_length)
        parts = []
        for position in range(first, end, size):
            targets = self._tokens[chunk.slot, position : min(position + size, end)]
            vectors = np.full((2, len(targets)), most, np.int32)
            vectors[0] = np.arange(len(targets)) + (first_row + position - 1 - chunk.start)
            picked, alternatives = self._device.upload(vectors)
            out = self._integers(len(targets), score_width(most))
            self._ops.score(logits(picked), targets, alternatives, out)
            parts.append(self._device.download(out))
        if parts:
            pending.prompts.append((chunk.slot, first, most, parts))

    def _alternatives(self, asked: int | None) -> int:
        return -1 if asked is None else min(asked, self._vocab_size)

    def _integers(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._device.place)
