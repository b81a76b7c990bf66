"""Turns the model's logits into the distribution that a token is drawn from."""

import math

import numpy as np
from numpy.typing import NDArray

from decoder_service.plan import SamplerSpec
from decoder_service.worker.sampling.ranking import Row, best
from decoder_service.worker.sampling.state import SamplerState

# Extreme options are held within these, where float32 gives neither an infinity nor a NaN.
_SMALLEST, _LARGEST = 1e-37, 1e37


def process_logits(row: Row, state: SamplerState) -> None:
    """In place, in vLLM's order: bias, penalties, bans, temperature, min-p, top-k, top-p.

    Afterwards softmax(row) is the distribution, or for a greedy sequence argmax(row) the token.
    """
    adjust(row, state)
    if state.spec.temperature > 0 and math.isfinite(peak := row.max()):
        with np.errstate(over="ignore", under="ignore"):
            row -= peak
            row /= np.float32(held_temperature(state.spec))
            _truncate(row, state.spec)


def adjust(row: Row, state: SamplerState) -> None:
    """The part that names tokens: bias, penalties and bans."""
    with np.errstate(over="ignore", under="ignore"):
        row[state.bias_tokens] += state.bias_values
        _penalise(row, state)
        _ban(row, state)


def held_temperature(spec: SamplerSpec) -> float:
    return min(max(spec.temperature, _SMALLEST), _LARGEST)


def _penalise(row: Row, state: SamplerState) -> None:
    spec, sequence = state.spec, state.sequence
    if (penalty := spec.repetition_penalty) != 1:
        seen = row[sequence.tokens].astype(np.float64)
        seen = np.where(seen > 0, seen / penalty, seen * penalty)
        row[sequence.tokens] = seen.clip(-_LARGEST, _LARGEST)
    if spec.frequency_penalty or spec.presence_penalty:
        tokens, counts = np.unique(sequence.generated, return_counts=True)
        row[tokens] -= spec.frequency_penalty * counts + spec.presence_penalty


def _ban(row: Row, state: SamplerState) -> None:
    spec, generated = state.spec, state.sequence.generated
    if len(generated) < spec.min_tokens:
        row[list(spec.end_tokens)] = -np.inf
    for length in state.bad_stem_lengths:
        if length > len(generated):
            break
        if endings := state.bad_endings.get(tuple(generated[len(generated) - length :].tolist())):
            row[endings] = -np.inf
    if 0 < spec.no_repeat_ngram_size <= state.sequence.length:
        row[_ngram_endings(state.sequence.tokens, spec.no_repeat_ngram_size)] = -np.inf
    if state.grammar is not None:
        np.putmask(row, state.grammar.forbidden(generated), -np.inf)


def _ngram_endings(tokens: NDArray[np.int32], size: int) -> NDArray[np.int32]:
    """The tokens that have already followed the last `size - 1`."""
    ends = np.arange(size - 1, len(tokens))
    for back in range(1, size):
        ends = ends[tokens[ends - back] == tokens[-back]]
        if not len(ends):
            break
    return tokens[ends]


def _truncate(row: Row, spec: SamplerSpec) -> None:
    """`row` peaks at 0, so exp(row) is each token's probability over the likeliest one's."""
    kept: NDArray[np.intp] | None = None  # all
    values = row

    def narrow(indices: NDArray[np.intp]) -> None:
        nonlocal kept, values
        kept, values = indices if kept is None else kept[indices], values[indices]

    if spec.min_p > 0:
        narrow(np.flatnonzero(values >= math.log(spec.min_p)))
    if 0 < spec.top_k < len(values):
        narrow(best(values, spec.top_k))
    if spec.top_p < 1:
        narrow(_nucleus(values, spec.top_p))
    if kept is not None:
        row.fill(-np.inf)
        row[kept] = values


def _nucleus(values: Row, top_p: float) -> NDArray[np.intp]:
    """The indices of the fewest best values that hold `top_p` of the probability."""
    weights = np.exp(values)
    total = weights.sum(dtype=np.float64)
    # All that lie below this hold less than 1 - top_p together, so they need no sorting.
    floor = np.float32(min(1.0, (1 - top_p) * total / len(values)))
    candidates = np.flatnonzero(weights >= floor)
    running = np.sort(weights[candidates])[::-1].cumsum(dtype=np.float64)
    count = int(running.searchsorted(top_p * total)) + 1
    return candidates[best(values[candidates], count)]
