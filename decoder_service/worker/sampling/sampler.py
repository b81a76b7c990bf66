"""Launches a step's sampling and scoring, and reads their results once the device has them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from decoder_service.plan import Chunk, Plan, PromptScores, Sample, Score
from decoder_service.tokenizer.grammar import GrammarError
from decoder_service.worker.sampling.grammar import Grammar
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
    """The arrays are downloads, and valid only once the step's event is done.

    The rows that draw are one for each chunk that samples, and then one for each draft.
    """

    step: int
    most_forced: int  # tokens to report for a grammar
    vocab_size: int
    slots: list[int] = field(default_factory=list)
    states: list[SamplerState] = field(default_factory=list)
    alternatives: list[int] = field(default_factory=list)  # -1: no score was asked for
    chunks: int = 0
    # By a chunk's row: the row of its first draft, and the drafts that can be accepted.
    drafts: dict[int, tuple[int, tuple[int, ...]]] = field(default_factory=dict)
    tokens: Tensor | None = None  # of the chunks' rows, on the device
    # Each row's token, each row's outcome, and then the scores, if any row asked for one.
    results: NDArray[np.int32] | None = None
    errors: dict[int, str] = field(default_factory=dict)  # these two by row
    digested: dict[int, list[NDArray[np.float32]]] = field(default_factory=dict)
    # Slot, first position, alternatives, and the scores of each pass.
    prompts: list[tuple[int, int, int, list[NDArray[np.int32]]]] = field(default_factory=list)

    def add_drafts(self, row: int, drafts: tuple[int, ...]) -> None:
        """Give each of a chunk's drafts a row like the chunk's own."""
        self.drafts[row] = len(self.slots), drafts
        self.slots += [self.slots[row]] * len(drafts)
        self.states += [self.states[row]] * len(drafts)
        self.alternatives += [self.alternatives[row]] * len(drafts)

    def samples(self) -> tuple[Sample, ...]:
        """Call it once: it also moves each grammar on."""
        drawn = self._drawn()
        if not (self.drafts or any(state.grammar for state in self.states)):
            return tuple(drawn)
        samples: list[Sample] = []
        for row, state in enumerate(self.states[: self.chunks]):
            first = len(samples)
            samples.append(drawn[row])
            if row in self.drafts:
                draft_row, drafts = self.drafts[row]
                for draft, after in zip(drafts, drawn[draft_row:], strict=False):
                    if samples[-1].error or samples[-1].token != draft:
                        break
                    samples.append(after)
            if state.grammar is not None:
                state.grammar.advance([sample.token for sample in samples[first:]])
                if self.most_forced and not samples[-1].error:
                    samples[-1] = replace(samples[-1], forced=self._forced(state.grammar))
        return tuple(samples)

    def _forced(self, grammar: Grammar) -> tuple[int, ...]:
        """A tokenizer may know more tokens than its model."""
        forced = grammar.forced()[: self.most_forced]
        return tuple(takewhile(lambda token: token < self.vocab_size, forced))

    def _drawn(self) -> list[Sample]:
        if self.results is None:
            return []
        count = len(self.slots)
        tokens, outcomes = self.results[: 2 * count].reshape(2, count).tolist()
        packed = self.results[2 * count :].reshape(count, -1)
        scores = read_scores(packed, self.alternatives) if packed.size else [None] * count
        drawn = []
        for row, (slot, token) in enumerate(zip(self.slots, tokens, strict=True)):
            digests = None
            if row in self.digested:
                raw, processed = self.digested[row]
                digests = digest(raw), digest(processed)
            error = _ERRORS.get(outcomes[row]) or self.errors.get(row)
            fault = outcomes[row] == DrawStatus.NOT_FINITE
            drawn.append(Sample(slot, token, scores[row], digests, error, fault))
        return drawn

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
        self,
        ops: SamplerOps,
        device: Device,
        slots: SamplerSlots,
        tokens: Tensor,
        max_rows: int,
        most_drafts: int = 0,
    ) -> None:
        """`tokens` is the table of every slot's tokens. Logits come for up to `max_rows` rows.

        With no `most_drafts` it judges no draft, and learns of those accepted from later plans.
        """
        self.slots = slots
        self._ops, self._device, self._tokens = ops, device, tokens
        self._most_drafts = most_drafts
        self._vocab_size = slots.counts.shape[1]
        self._processed = torch.empty(max_rows, self._vocab_size, device=device.place)
        words = -(-self._vocab_size // 32)
        self._no_masks = GrammarMasks(self._integers(1, words), self._integers(max_rows).fill_(-1))

    def launch(self, plan: Plan, logits: Logits, collect: Callable[[], None]) -> PendingSamples:
        """Sample for each chunk that reaches its sequence's end, and after each of its drafts.

        Only a grammar needs earlier tokens on the host. `collect` waits for them.
        """
        # The next token may be in flight when the scheduler drafts, and then uses up a forced one.
        most_forced = self._most_drafts and self._most_drafts + 1
        pending = PendingSamples(plan.step, most_forced, self._vocab_size)
        rows: list[int] = []  # of the step
        drafted, row = {}, 0
        for chunk in plan.chunks:
            state = self.slots.states[chunk.slot]
            if state.spec.prompt_logprobs is not None:
                self._score_prompt(pending, chunk, row, logits)
            row += chunk.count
            if chunk.samples:
                if chunk.start + chunk.count - len(chunk.drafts) != state.sequence.length:
                    raise ValueError(f"{chunk} samples, but does not end where its sequence does.")
                if chunk.drafts:
                    drafted[len(rows)] = chunk.drafts
                pending.slots.append(chunk.slot)
                pending.states.append(state)
                pending.alternatives.append(self._alternatives(state.spec.logprobs))
                rows.append(row - 1 - len(chunk.drafts))
        pending.chunks = len(rows)
        depths = [0] * len(rows)  # how many drafts each row comes after
        for own, drafts in drafted.items():
            if self._most_drafts:
                pending.add_drafts(own, drafts)
            depths += range(1, len(drafts) + 1)
            rows += range(rows[own] + 1, rows[own] + 1 + len(drafts))
        if len(rows) > len(self._processed):
            raise ValueError(
                f"A step draws for more rows than the {len(self._processed)} that fit."
            )
        if rows:
            self._sample(pending, rows, depths, logits, collect)
        return pending

    def add_accepted(self, gained: dict[int, tuple[int, ...]]) -> None:
        """Take in the tokens that were drawn after accepted drafts, by slot."""
        self.slots.count(gained)
        for slot, tokens in () if self._most_drafts else gained.items():
            if grammar := self.slots.states[slot].grammar:
                grammar.advance(tokens)

    def _sample(
        self,
        pending: PendingSamples,
        rows: list[int],
        depths: list[int],
        logits: Logits,
        collect: Callable[[], None],
    ) -> None:
        ops, states, count = self._ops, pending.states, len(pending.states)
        lengths = [state.sequence.length for state in states]
        for row in range(pending.chunks, count):
            lengths[row] += depths[row]
        vectors = rows[:count], pending.slots, lengths, depths[:count], pending.alternatives
        picked, slots, places, drafts, alternatives = self._device.upload(
            np.array(vectors, np.int32)
        )
        if count == len(rows):
            raw = logits(picked)
        else:  # the rank that judges the drafts needs this one's columns of their logits
            raw = logits(self._device.upload(np.array(rows, np.int32)))[:count]
        tables = self.slots.options, self._tokens, self.slots.counts
        processed, where = raw, SamplerRows(*tables, slots, places, drafts)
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
        tokens = results[:count]
        ops.draw(processed, where, tokens, results[count : 2 * count])
        if most >= 0:
            ops.score(raw, tokens, alternatives, results[2 * count :].view(count, -1))

        pending.tokens = tokens[: pending.chunks] if pending.drafts else tokens
        pending.results = self._device.download(results)
        for row in digested:
            pending.digested[row].append(self._device.download(processed[row]))
        for state in states[: pending.chunks]:
            state.sequence.length += 1

    def _masks(self, pending: PendingSamples, collect: Callable[[], None]) -> GrammarMasks:
        states = enumerate(pending.states[: pending.chunks])
        masked = {row: s for row, s in states if s.grammar or s.allowed is not None}
        if not masked:
            return GrammarMasks(self._no_masks.bits, self._no_masks.of_row[: len(pending.states)])
        if any(state.grammar for state in masked.values()):
            collect()
        of_row, words = np.full(len(pending.states), -1, np.int32), self._no_masks.bits.shape[1]
        bits = np.empty((len(masked) + len(pending.states) - pending.chunks, words), np.int32)
        used = 0
        for row, state in masked.items():
            draft_row, drafts = pending.drafts.get(row, (0, ()))
            masks = [np.full(words, -1, np.int32)] * (1 + len(drafts))
            try:
                if state.grammar:
                    first = state.grammar.allowed(pending.step)
                    masks = [first, *state.grammar.allowed_after(drafts, first)]
            except GrammarError as error:
                pending.errors[row] = f"The structured output cannot go on: {error}."
            if drafts:
                pending.drafts[row] = draft_row, drafts[: len(masks) - 1]
            for own, mask in zip(
                [row, *range(draft_row, draft_row + len(drafts))], masks, strict=False
            ):
                bits[used] = mask[:words] if state.allowed is None else mask[:words] & state.allowed
                of_row[own], used = used, used + 1
        return GrammarMasks(self._device.upload(bits[:used]), self._device.upload(of_row))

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
