"""What the last stage keeps for each slot: options and counts on the device, and a grammar."""

import math
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from decoder_service.plan import NewSequence, SamplerSpec
from decoder_service.worker.sampling.grammar import Grammar, MaskBudget
from decoder_service.worker.sampling.registry import OptionRegistry
from decoder_service.worker.sequence import SequenceState
from shared.device import Device
from shared.model.elementary import log
from shared.ops.sampling.interface import OPTION_COUNT, OPTIONS

# Within these, no option gives a NaN or a number that the kernels would flush to zero.
_COLDEST, _HOTTEST, _TINIEST = 1e-37, 1e30, 1e-300


@dataclass(frozen=True, slots=True)
class SamplerState:
    sequence: SequenceState
    spec: SamplerSpec
    adjusts: bool  # it has a bias, a penalty or a ban
    rules: Tensor | None  # the device's options hold its address
    grammar: Grammar | None
    allowed: NDArray[np.int32] | None  # a bit for each token


class SamplerSlots:
    """A slot's state follows from its tokens, so a sequence resumes anywhere by being opened."""

    def __init__(
        self, device: Device, slots: int, vocab_size: int, registry: OptionRegistry
    ) -> None:
        self._device, self._vocab_size, self._registry = device, vocab_size, registry
        self._rules: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()
        self._budgets: WeakValueDictionary[int, MaskBudget] = WeakValueDictionary()  # by call
        self.states: dict[int, SamplerState] = {}
        self.options = torch.empty(slots, OPTION_COUNT, dtype=torch.int64, device=device.place)
        self.counts = torch.empty(slots, vocab_size, dtype=torch.int32, device=device.place)

    def open(self, new: NewSequence, sequence: SequenceState) -> None:
        spec, rules = new.sampler, self._rules_of(new.sampler.token_options)
        self._device.upload(self._options(new, rules), self.options[new.slot])
        if penalized := _is_penalized(spec):
            tokens = np.array(new.tokens, np.intp)
            counts = 2 * np.bincount(tokens[new.prompt_length :], minlength=self._vocab_size)
            counts[tokens[: new.prompt_length]] |= 1
            self._device.upload(counts.astype(np.int32), self.counts[new.slot])
        grammar = self._grammar_of(new)
        allowed = self._registry[spec.token_options].allowed if spec.token_options else None
        adjusts = bool(penalized or spec.no_repeat_ngram_size or spec.token_options)
        self.states[new.slot] = SamplerState(sequence, spec, adjusts, rules, grammar, allowed)

    def count(self, tokens: dict[int, tuple[int, ...]]) -> None:
        """Add tokens of the answers, by slot, that `SamplerOps.draw` has not counted."""
        cells = [
            slot * self._vocab_size + token
            for slot, own in tokens.items()
            if _is_penalized(self.states[slot].spec)
            for token in own
        ]
        if cells:
            twos = self._device.upload(np.full(len(cells), 2, np.int32))
            self.counts.view(-1).index_add_(0, self._device.upload(np.array(cells)), twos)

    def _rules_of(self, key: bytes) -> Tensor | None:
        if not key or (packed := self._registry[key].rules) is None:
            return None
        if (rules := self._rules.get(key)) is None:
            rules = self._rules[key] = self._device.upload(packed)
        return rules

    def _grammar_of(self, new: NewSequence) -> Grammar | None:
        key = new.sampler.token_options
        if not key or (start := self._registry[key].grammar) is None:
            return None
        budget = self._budgets.setdefault(new.sampler.call, MaskBudget())
        return Grammar(start, budget, new.tokens[new.prompt_length :])

    def _options(self, new: NewSequence, rules: Tensor | None) -> np.ndarray:
        spec = new.sampler
        fields = {
            "seed": spec.seed,
            "choice": spec.choice,
            "prompt_length": new.prompt_length,
            "min_tokens": spec.min_tokens,
            "no_repeat_ngram_size": spec.no_repeat_ngram_size,
            "top_k": spec.top_k if spec.top_k < self._vocab_size else 0,
            "rules": 0 if rules is None else rules.data_ptr(),
            "temperature": spec.temperature and min(max(spec.temperature, _COLDEST), _HOTTEST),
            "log_min_p": log(spec.min_p) if spec.min_p else -math.inf,
            "top_p": max(spec.top_p, _TINIEST),
            "repetition_penalty": max(spec.repetition_penalty, _TINIEST),
            "frequency_penalty": spec.frequency_penalty,
            "presence_penalty": spec.presence_penalty,
        }
        record = tuple(fields[name] for name in OPTIONS.names or ())
        return np.array([record], OPTIONS).view(np.int64)


def _is_penalized(spec: SamplerSpec) -> bool:
    return bool(spec.repetition_penalty != 1 or spec.frequency_penalty or spec.presence_penalty)
