"""The last stage's part of a step: asks for the logits it needs, and reports tokens and scores."""

from collections.abc import Callable

from torch import Tensor

from decoder_service.models.transformer import LOGIT_ROWS
from decoder_service.plan import (
    Chunk,
    Plan,
    PromptScores,
    Sample,
    SamplerSpec,
    Score,
    StepResult,
)
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.sampling import drawing, processing, truncation
from decoder_service.worker.sampling.grammar import GrammarError
from decoder_service.worker.sampling.scoring import digest, score
from decoder_service.worker.sampling.state import SamplerState
from decoder_service.worker.sequence import SequenceState
from shared.ops import Ops

Logits = Callable[[list[int]], Tensor]  # of up to LOGIT_ROWS of the step's rows

_NO_TOKEN = (
    "The sampling options forbid every token; relax bad_words, no_repeat_ngram_size, "
    "min_tokens or structured_outputs."
)


class Sampler:
    def __init__(self, ops: Ops, tokenizer: GrammarTokenizer) -> None:
        self._ops, self._tokenizer = ops, tokenizer
        self._states: dict[int, SamplerState] = {}

    def open(self, slot: int, sequence: SequenceState, spec: SamplerSpec) -> None:
        self._states[slot] = SamplerState(sequence, spec, self._tokenizer)

    def close(self, slot: int) -> None:
        del self._states[slot]

    def step(self, plan: Plan, logits: Logits) -> StepResult:
        """Sample for each chunk that reaches its sequence's end, and add the token to it."""
        slots, rows, prompt_scores = [], [], []
        row = 0
        for chunk in plan.chunks:
            state = self._states[chunk.slot]
            if state.spec.prompt_logprobs is not None:
                scores = self._score_prompt(chunk, row, logits, state.spec.prompt_logprobs)
                if scores:
                    prompt_scores.append(PromptScores(chunk.slot, chunk.start + 1, scores))
            row += chunk.count
            if chunk.samples:
                if chunk.start + chunk.count != state.sequence.length:
                    raise ValueError(f"{chunk} samples, but does not end where its sequence does.")
                slots.append(chunk.slot)
                rows.append(row - 1)
        samples: list[Sample] = []
        for first in range(0, len(rows), LOGIT_ROWS):
            part = slice(first, first + LOGIT_ROWS)
            samples += self._sample(slots[part], logits(rows[part]))
        return StepResult(plan.step, tuple(samples), tuple(prompt_scores))

    def _score_prompt(
        self, chunk: Chunk, first_row: int, logits: Logits, alternatives: int
    ) -> tuple[Score, ...]:
        sequence = self._states[chunk.slot].sequence
        end = min(chunk.start + chunk.count + 1, sequence.prompt_length)
        targets = sequence.tokens[chunk.start + 1 : end].tolist()
        scores: list[Score] = []
        for first in range(0, len(targets), LOGIT_ROWS):
            tokens = targets[first : first + LOGIT_ROWS]
            rows = logits([first_row + first + index for index in range(len(tokens))])
            for row, token in zip(rows.cpu().numpy(), tokens, strict=True):
                scores.append(score(self._ops, row, token, alternatives))
        return tuple(scores)

    def _sample(self, slots: list[int], logits: Tensor) -> list[Sample]:
        states = [self._states[slot] for slot in slots]
        originals = {
            index: logits[index].to("cpu", copy=True).numpy()
            for index, state in enumerate(states)
            if state.spec.logprobs is not None or state.spec.digests
        }
        errors = _process(logits, states)

        samples = []
        for index, token in enumerate(drawing.draw(self._ops, logits, states)):
            spec, sequence = states[index].spec, states[index].sequence
            scored, digests = None, None
            if token < 0:
                token = 0
                errors.setdefault(index, _NO_TOKEN)
            if spec.logprobs is not None:
                scored = score(self._ops, originals[index], token, spec.logprobs)
            if spec.digests:
                digests = digest(originals[index]), digest(logits[index].cpu().numpy())
            sequence.set_token(sequence.length, token)
            samples.append(Sample(slots[index], token, scored, digests, errors.get(index)))
        return samples


def _process(logits: Tensor, states: list[SamplerState]) -> dict[int, str]:
    """In place, and returns the errors by row. A GPU's rows visit the host only to be adjusted."""
    errors, on_gpu = {}, logits.is_cuda
    for index, state in enumerate(states):
        try:
            if not on_gpu and (state.adjusts or state.spec.temperature):
                processing.process_logits(logits[index].numpy(), state)
            elif state.adjusts:
                row = logits[index].cpu()
                processing.adjust(row.numpy(), state)
                logits[index].copy_(row)
        except GrammarError as error:
            errors[index] = f"The structured output cannot go on: {error}"
    if on_gpu:
        truncation.truncate(logits, [state.spec for state in states])
    return errors
