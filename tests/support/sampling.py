"""The real sampler, on made-up logits."""

import os
from pathlib import Path

import torch

from decoder_service.plan import Chunk, NewSequence, Plan
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.sampling.registry import OptionRegistry
from decoder_service.worker.sampling.sampler import Sampler
from decoder_service.worker.sampling.state import SamplerSlots
from decoder_service.worker.sequence import SequenceState
from shared.device import open_device
from tests.support.token_options import split_spec

STEPS = 64
DRAFTS = 4


class SamplerRig:
    """Slot i has case i, a (prompt, answer so far, spec)."""

    def __init__(self, ops, vocab_size, cases):
        self._device, count = open_device(ops.device), len(cases)
        longest = max(len(prompt) + len(answer) for prompt, answer, _ in cases)
        tokens = torch.zeros(count, longest + STEPS, dtype=torch.int32, device=ops.device)
        registry = OptionRegistry(GrammarTokenizer(Path(os.devnull), vocab_size, ()))
        slots = SamplerSlots(self._device, count, vocab_size, registry)
        self.sampler = Sampler(
            ops.sampler, self._device, slots, tokens, count * (1 + DRAFTS), DRAFTS
        )
        for slot, (prompt, answer, spec) in enumerate(cases):
            spec, options = split_spec(spec)
            if options is not None:
                registry.add(options, None)
            new = NewSequence(slot, (*prompt, *answer), len(prompt), spec)
            tokens[slot, : len(new.tokens)] = torch.tensor(new.tokens)
            slots.open(new, SequenceState(new))

    def step(self, logits):
        """A sample for each slot. Unless one is scored, they were drawn from `processed`."""
        states = self.sampler.slots.states
        chunks = tuple(Chunk(slot, s.sequence.length - 1, 1, True) for slot, s in states.items())
        logits = torch.as_tensor(logits, dtype=torch.float32).expand(len(chunks), -1)
        self.processed = logits.to(self._device.place, copy=True).contiguous()
        pending = self.sampler.launch(Plan(0, chunks=chunks), lambda _: self.processed, None)
        self._device.synchronize()
        return pending.samples()

    def check(self, logits, drafts):
        """Each slot's samples in a step with its drafts. `logits` is [slots, 1 + drafts, width]."""
        chunks = []
        for (slot, state), own in zip(self.sampler.slots.states.items(), drafts, strict=True):
            length = state.sequence.length
            self.sampler._tokens[slot, length : length + len(own)] = torch.tensor(own)
            chunks.append(Chunk(slot, length - 1, 1 + len(own), True, drafts=tuple(own)))
        logits = logits.flatten(0, 1).to(self._device.place)
        pending = self.sampler.launch(Plan(0, chunks=tuple(chunks)), lambda r: logits[r], None)
        self._device.synchronize()
        samples = pending.samples()
        return [[each for each in samples if each.slot == chunk.slot] for chunk in chunks]
