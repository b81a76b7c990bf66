"""The sampling options that are lists or texts. All choices and prompts of a call share them."""

from collections.abc import Iterable
from itertools import chain, count

from msgspec import Struct

from decoder_service.models.served import ServedModel
from decoder_service.plan import TokenOptions
from decoder_service.preprocess.constraints.helper import Compiled
from decoder_service.preprocess.jobs import Job
from decoder_service.preprocess.ranges import check_token_ids, within
from decoder_service.preprocess.token_options import BadWords, pack_token_options, token_mask
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Sampling, StructuredOutputs
from splitserve.settings import DecoderSettings

_SLICE = 128  # words, which take a few milliseconds
_FEW = 1024  # token ids or bytes, which are not worth a turn among the long jobs
_SLOW_BUILD_S = 0.003  # less is better waited for in a step than by a round trip to the ranks


class SharedOptions(Struct, frozen=True, kw_only=True):
    call: int  # a number that no other call has
    tokens: TokenOptions | None
    eos_tokens: frozenset[int]
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]


class SharedOptionBuilder:
    def __init__(
        self, settings: DecoderSettings, model: ServedModel, tokenizer: TextTokenizer
    ) -> None:
        self._settings = settings
        self._tokenizer = tokenizer
        self._eos = frozenset(model.eos_tokens)
        self._context, self._vocab_size = model.max_length, model.spec.vocab_size
        self._calls = count(1)

    def check_constraint(self, constraint: StructuredOutputs) -> None:
        texts = (constraint.json_schema or "", constraint.regex or "", *constraint.choice)
        self._check_size("structured_outputs", texts)

    def build(self, sampling: Sampling, compiled: Compiled | None) -> Job[SharedOptions]:
        allowed = sampling.allowed_token_ids
        if len(sampling.logit_bias) + len(sampling.stop_token_ids) + len(allowed) > _FEW:
            yield
        # A complete grammar allows nothing but the end, so there the end cannot be ignored.
        eos = frozenset() if sampling.ignore_eos and compiled is None else self._eos
        stop_tokens = frozenset(sampling.stop_token_ids)
        check_token_ids("stop_token_ids", stop_tokens, self._vocab_size)
        check_token_ids("logit_bias", sampling.logit_bias, self._vocab_size)
        check_token_ids("allowed_token_ids", allowed, self._vocab_size)
        for bias in sampling.logit_bias.values():
            within("logit_bias", bias, -100.0, 100.0)
        stop_strings = self._stop_strings(sampling.stop)
        bad_words = yield from self._bad_words(sampling.bad_words)
        tokens = yield from pack_token_options(
            sampling.logit_bias,
            eos | stop_tokens if sampling.min_tokens else (),
            bad_words,
            grammar=None if compiled is None else compiled.grammar,
            slow_to_build=compiled is not None and compiled.cpu_seconds > _SLOW_BUILD_S,
            allowed=token_mask(allowed, self._vocab_size) if allowed else b"",
        )
        return SharedOptions(
            call=next(self._calls),
            tokens=tokens,
            eos_tokens=eos,
            stop_tokens=stop_tokens,
            stop_strings=stop_strings,
        )

    def _stop_strings(self, stops: tuple[str, ...]) -> tuple[str, ...]:
        limit = self._settings.max_stop_strings
        within("The number of stop strings", len(stops), 0, limit, " (--max-stop-strings)")
        self._check_size("stop", stops)
        return tuple(sorted(set(stops) - {""}))

    def _bad_words(self, words: tuple[str, ...]) -> Job[BadWords]:
        """Each word's tokens, with and without a space before it."""
        is_long = self._check_size("bad_words", words) > _FEW
        spellings = BadWords()
        for start in range(0, len(words), _SLICE):
            if is_long:
                yield
            bare = [word.lstrip() for word in words[start : start + _SLICE]]
            if not all(bare):
                raise InvalidRequestError("bad_words has an empty entry; remove it.")
            encoded = self._tokenizer.encode_all([*bare, *(f" {word}" for word in bare)])
            check_token_ids("bad_words", list(chain.from_iterable(encoded)), self._vocab_size)
            for tokens in encoded:
                if len(tokens) < self._context:  # no answer could hold a longer one
                    spellings.add(tokens)
        return spellings

    def _check_size(self, name: str, texts: Iterable[str]) -> int:
        size, limit = len("".join(texts).encode()), self._settings.max_schema_size
        return within(f"The size of {name} in bytes", size, 0, limit, " (--max-schema-size)")
