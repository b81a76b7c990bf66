"""The sampler's definition: numpy, row by row, with a full sort."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shared.ops.sampling.interface import (
    LARGEST_LOGIT,
    MASS_SCALE,
    OPTIONS,
    SCORE_HEAD,
    DrawStatus,
    GrammarMasks,
    SamplerOps,
    SamplerRows,
)
from shared.ops.sampling.rules import TokenRules

Row = NDArray[np.float32]

_quietly = np.errstate(all="ignore")


class ReferenceSamplerOps(SamplerOps):
    @_quietly
    def adjust(self, logits: Tensor, rows: SamplerRows, masks: GrammarMasks) -> None:
        for index, (x, options, slot, length) in enumerate(_each(logits, rows)):
            tokens = rows.tokens[slot, :length].numpy()
            answer = tokens[options["prompt_length"] :]
            rules = TokenRules.at(int(options["rules"])) if options["rules"] else None
            if rules:
                x[rules.bias_tokens] += rules.bias_values.view(np.float32)
            if _is_penalized(options):
                drafted = np.bincount(tokens[length - int(rows.drafts[index]) :], minlength=len(x))
                _penalize(x, rows.counts[slot].numpy() + 2 * drafted, options)
            if rules:
                x[list(_bad_endings(rules, answer))] = -np.inf
                if len(answer) < options["min_tokens"]:
                    x[rules.end_tokens] = -np.inf
            if 0 < (size := options["no_repeat_ngram_size"]) <= length:
                ngrams = np.lib.stride_tricks.sliding_window_view(tokens, size)
                x[ngrams[(ngrams[:, :-1] == tokens[length - size + 1 :]).all(1), -1]] = -np.inf
            if (mask := int(masks.of_row[index])) >= 0:
                bits = masks.bits[mask].numpy().view(np.uint8)
                x[np.unpackbits(bits, count=len(x), bitorder="little") == 0] = -np.inf

    @_quietly
    def truncate(self, logits: Tensor, rows: SamplerRows) -> None:
        for x, options, _, _ in _each(logits, rows):
            if not options["temperature"] or _outcome(x):
                continue
            x[:] = (x - x.max()) / np.float32(options["temperature"])
            x[x < np.float32(options["log_min_p"])] = -np.inf
            order = _in_order(x)
            x[order[options["top_k"] or len(x) :]] = -np.inf
            if options["top_p"] < 1:
                mass = (np.exp(x[order]) * MASS_SCALE).astype(np.int64).cumsum()
                x[order[mass.searchsorted(math.ceil(options["top_p"] * mass[-1])) + 1 :]] = -np.inf

    def draw(self, logits: Tensor, rows: SamplerRows, tokens: Tensor, outcomes: Tensor) -> None:
        for index, (x, options, slot, length) in enumerate(_each(logits, rows)):
            outcomes[index] = outcome = _outcome(x)
            noise = _gumbel_noise(options, length, len(x)) if options["temperature"] else 0
            tokens[index] = 0 if outcome else int((x + noise).argmax())
            if rows.drafts[index]:
                continue
            rows.tokens[slot, length] = tokens[index]
            if _is_penalized(options):
                rows.counts[slot, tokens[index]] += 2

    @_quietly
    def score(self, logits: Tensor, tokens: Tensor, alternatives: Tensor, out: Tensor) -> None:
        by_row = logits.numpy(), tokens.tolist(), alternatives.tolist(), out.numpy()
        for x, token, count, ints in zip(*by_row, strict=True):
            if count < 0:
                continue
            top, order, floats = x.max(), _in_order(x), ints.view(np.float32)
            floats[:3] = top, np.log(np.exp(x - top).sum(dtype=np.float64)), x[token]
            ints[3] = 1 + np.flatnonzero(order == token)[0]
            best, end = np.sort(order[:count]), SCORE_HEAD + 2 * count
            ints[SCORE_HEAD:end:2], floats[SCORE_HEAD + 1 : end : 2] = best, x[best]


def _each(logits: Tensor, rows: SamplerRows) -> Iterator[tuple[Row, Any, int, int]]:
    options = rows.options.numpy().view(OPTIONS)[:, 0]
    slots = rows.slots.tolist()
    return zip(logits.numpy(), options[slots], slots, rows.lengths.tolist(), strict=True)


def _in_order(x: Row) -> NDArray[np.intp]:
    return np.argsort(-x, kind="stable")


def _outcome(x: Row) -> DrawStatus:
    if not (x < np.inf).all():
        return DrawStatus.NOT_FINITE
    return DrawStatus.OK if (x > -np.inf).any() else DrawStatus.ALL_FORBIDDEN


def _is_penalized(options: Any) -> bool:
    others = options["frequency_penalty"], options["presence_penalty"]
    return options["repetition_penalty"] != 1 or any(others)


def _penalize(x: Row, counts: NDArray[np.integer], options: Any) -> None:
    seen, penalty = x[counts > 0].astype(np.float64), options["repetition_penalty"]
    seen = np.where(seen > 0, seen / penalty, seen * penalty)
    x[counts > 0] = seen.clip(-LARGEST_LOGIT, LARGEST_LOGIT)
    times = counts[counts > 1] // 2
    x[counts > 1] -= options["frequency_penalty"] * times + options["presence_penalty"]


def _bad_endings(rules: TokenRules, answer: NDArray[np.int32]) -> Iterator[int]:
    node = 0
    for token in [*answer[::-1].tolist(), None]:
        first, end = rules.first_edges[node : node + 2]
        edges = rules.edges[first:end].tolist()
        yield from (~edge for edge in edges if edge < 0)
        if token not in edges:
            return
        node = first + edges.index(token) + 1


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def _gumbel_noise(options: Any, length: int, count: int) -> NDArray[np.float64]:
    step = np.uint64(0x9E3779B97F4A7C15)
    key = _mix(np.array([int(options["seed"]) % 2**64], np.uint64) + step)
    key = _mix(key ^ np.uint64(int(options["choice"]) << 32 | length))
    bits = _mix(key + step * np.arange(1, count + 1, dtype=np.uint64))
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log1p(-uniform))
