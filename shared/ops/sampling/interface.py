"""The sampler's operations. Each takes all of a step's rows in one call, and sorts nothing.

Logits are float32 [rows, vocabulary]. A row's result depends on that row and its slot alone.
Tokens have one order everywhere: the higher logit first, and the lower id among equals.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from torch import Tensor

# One slot's options. `struct sampler_options` in csrc/calls.h has the same fields.
OPTIONS = np.dtype(
    [
        ("seed", "i8"),
        ("choice", "i8"),
        ("prompt_length", "i8"),
        ("min_tokens", "i8"),
        ("no_repeat_ngram_size", "i8"),  # 0: off
        ("top_k", "i8"),  # 0: off
        ("rules", "i8"),  # the address of the slot's packed `TokenRules` on the device, or 0
        ("temperature", "f8"),  # 0: greedy
        ("log_min_p", "f8"),
        ("top_p", "f8"),
        ("repetition_penalty", "f8"),
        ("frequency_penalty", "f8"),
        ("presence_penalty", "f8"),
    ]
)
OPTION_COUNT = OPTIONS.itemsize // 8

LARGEST_LOGIT = 1e37  # the repetition penalty stops here, short of float32's infinity
# top-p adds probabilities as integers, in which the likeliest token counts this much. So the order
# of the sum cannot matter, and a vocabulary of 2 ** 22 cannot overflow it.
MASS_SCALE = 2.0**40
SCORE_HEAD = 4


class DrawStatus(IntEnum):
    """How a draw went. Unless it is OK, the token is 0."""

    OK = 0
    ALL_FORBIDDEN = 1
    NOT_FINITE = 2  # the row holds NaN or plus infinity


@dataclass(frozen=True, slots=True)
class SamplerRows:
    """What the device keeps for each slot, and which slot each row of logits belongs to.

    A slot has one row that follows its sampled tokens, and one more after each of its drafts.
    """

    options: Tensor  # int64 [slots, OPTION_COUNT]: `OPTIONS`
    tokens: Tensor  # int32 [slots, positions]: prompt and answer
    # int32 [slots, vocabulary], valid only for a slot with a penalty: 1 if the prompt has the
    # token, plus 2 for each time that the answer has it.
    counts: Tensor
    slots: Tensor  # int32 [rows]
    lengths: Tensor  # int32 [rows]: how many tokens the slot has before this draw
    drafts: Tensor  # int32 [rows]: so many of the last of those are drafts, and not in `counts`


@dataclass(frozen=True, slots=True)
class GrammarMasks:
    bits: Tensor  # int32 [masks, vocabulary / 32, rounded up]: a set bit allows its token
    of_row: Tensor  # int32 [rows]: which mask, or -1 for none


class SamplerOps(ABC):
    @abstractmethod
    def adjust(self, logits: Tensor, rows: SamplerRows, masks: GrammarMasks) -> None:
        """In place: the bias, then the penalties, then every ban, which makes a logit -inf.

        A row's drafts count as tokens of the answer.
        """

    @abstractmethod
    def truncate(self, logits: Tensor, rows: SamplerRows) -> None:
        """In place: (logit - highest) / temperature, then min-p, top-k and top-p.

        Greedy rows stay as they are, and so do those that `draw` will refuse.
        """

    @abstractmethod
    def draw(self, logits: Tensor, rows: SamplerRows, tokens: Tensor, outcomes: Tensor) -> None:
        """Choose a token for each row, and add it to the slot's `tokens` and `counts`.

        A greedy row takes its best. Another draws from softmax(logits) by Gumbel-max, with noise
        that is a function of seed, choice, length and token id. Both results are int32 [rows].
        A row after a draft adds nothing to its slot, since the draft may be wrong.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, alternatives: Tensor, out: Tensor) -> None:
        """What the log-probabilities of a row's token and of its best `alternatives` follow from.

        Both vectors are int32 [rows], and a row with -1 alternatives is left out. `out` is int32
        [rows, SCORE_HEAD + 2 * the most alternatives], with floats as their bits:

            highest logit, log of the sum of exp(logit - highest), the token's logit, its rank,
            and then (id, logit) of each alternative, by ascending id
        """
