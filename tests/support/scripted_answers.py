"""A request's way through the engine, with a script in place of the model.

The prompt, the grammar and the parser are the engine's own.
"""

import asyncio
import random
from contextlib import contextmanager

import numpy as np

from decoder_service.engine.aborts import AbortedError
from decoder_service.models.served import ServedModel
from decoder_service.plan import Sample
from decoder_service.preprocess.input_processor import InputProcessor
from decoder_service.preprocess.media import MediaProcessor
from decoder_service.tokenizer.grammar import GrammarTokenizer, new_matcher, next_mask
from splitserve import join_replies
from splitserve.settings import DecoderSettings


@contextmanager
def scripted(folder, **flags):
    with asyncio.Runner() as runner:
        engine = ScriptedEngine(folder, flags, runner.run)
        yield engine
        engine.end_helpers()


class ScriptedEngine:
    def __init__(self, folder, flags, run):
        settings = DecoderSettings(model=str(folder), **flags)
        model = ServedModel.open(settings)
        self.processor = InputProcessor(settings, model, MediaProcessor(settings, (), "", None))
        self.tokenizer, self.end = self.processor.tokenizer, model.eos_tokens[0]
        self._words = GrammarTokenizer(model.checkpoint.folder, model.spec.vocab_size, (self.end,))
        self._run = run

    def end_helpers(self):
        """The next grammar starts one again."""
        self._run(self.processor.aclose())

    def prompt(self, request):
        return self._run(self.processor.prompt(request)).tokens

    def prepare(self, request):
        return self._run(self.processor.prepare(request, "id"))

    def tokens(self, *pieces):
        """A whole answer. No token reaches across two pieces."""
        return [*(token for piece in pieces for token in self.tokenizer.encode(piece)), self.end]

    def allows(self, request, tokens):
        """Where a text is forced, a mask has only one of its spellings. This takes any."""
        matcher, (*body, end) = self._matcher(request), tokens
        return all(map(matcher.consume_token, body)) and end in _allowed(matcher)

    def random_tokens(self, request, count, most=2000):
        """Seeded answers that the request's grammar allows. Strings and lists end soon."""
        start, dice = self._matcher(request), random.Random(0)
        markers = list(self.tokenizer.controls.values())
        endings = [*self.tokens(*'"]}\n<>:')[:-1], *markers]
        way_out = self.tokens(*"\n</parameter>")[:-1]  # of a string in XML
        for _ in range(count):
            matcher, tokens = start.deep_copy(), []
            while self.end not in tokens[-1:] and len(tokens) < most:
                allowed = _allowed(matcher)
                near = np.intersect1d(endings, allowed).tolist()
                hurry = near and dice.random() < min(len(tokens) / 100, 0.5)
                more = [dice.choice(near if hurry else allowed.tolist())]
                if hurry and set(near).isdisjoint(markers):
                    more = way_out if matcher.validate_tokens(way_out) == len(way_out) else more
                matcher.consume_tokens(more)
                tokens += more
            yield tokens

    def replies(self, request, tokens, flushes=None):
        """It is flushed after each token, or after these many. If it has not ended, aborted."""
        generation = self.prepare(request).generation
        [sequence] = generation.sequences
        for count, token in enumerate(tokens, 1):
            sequence.append(token)
            if generation.add_sample(sequence, Sample(0, token, None)):
                break
            if flushes is None or count in flushes:
                generation.flush(sequence)
        else:
            generation.fail(AbortedError())
        return self._run(_read(generation))

    def answer(self, request, *pieces):
        return join_replies(self.replies(request, self.tokens(*pieces)))[0]

    def _matcher(self, request):
        return new_matcher(self._words.converted, self.prepare(request).token_options.grammar)


def _allowed(matcher):
    bits = np.frombuffer(next_mask(matcher), np.uint8)
    return np.flatnonzero(np.unpackbits(bits, bitorder="little"))


async def _read(generation):
    replies = []
    try:
        while reply := await generation.next_reply():
            replies.append(reply)
    except AbortedError:
        pass
    return replies
