"""What the last stage keeps for one slot."""

from collections import defaultdict

import numpy as np

from decoder_service.plan import SamplerSpec
from decoder_service.tokenizer.grammar import GrammarTokenizer
from decoder_service.worker.sampling.grammar import Grammar
from decoder_service.worker.sequence import SequenceState


class SamplerState:
    """A sequence and its options, laid out for use in every step.

    Penalties and bans are worked out from the tokens each time, so they cannot fall out of step
    with them, under async scheduling or after a preemption.
    """

    def __init__(
        self, sequence: SequenceState, spec: SamplerSpec, tokenizer: GrammarTokenizer
    ) -> None:
        self.sequence, self.spec = sequence, spec
        self.grammar = None if spec.grammar is None else Grammar(spec.grammar, tokenizer)
        self.bias_tokens = np.array([token for token, _ in spec.logit_bias], np.intp)
        self.bias_values = np.array([value for _, value in spec.logit_bias], np.float32)
        # What would complete a bad word, by the tokens before it.
        self.bad_endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        for word in filter(None, spec.bad_words):
            self.bad_endings[word[:-1]].append(word[-1])
        self.bad_stem_lengths = sorted({len(stem) for stem in self.bad_endings})
        self.adjusts = bool(  # it has a bias, a penalty or a ban
            spec.presence_penalty
            or spec.frequency_penalty
            or spec.repetition_penalty != 1
            or spec.no_repeat_ngram_size
            or spec.logit_bias
            or spec.bad_words
            or spec.min_tokens
            or spec.grammar is not None
        )
