"""The sampling options that are lists or texts. All choices and prompts of a call share them."""

from collections.abc import Iterable

from msgspec import Struct

from decoder_service.models.served import ServedModel
from decoder_service.preprocess.jobs import Job
from decoder_service.preprocess.ranges import check_token_ids, within
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Sampling, StructuredOutputs
from splitserve.settings import DecoderSettings

_SLICE = 128  # words, which take about a millisecond
_FEW_TOKENS = 1024


class SharedOptions(Struct, frozen=True, kw_only=True):
    logit_bias: tuple[tuple[int, float], ...]
    bad_words: tuple[tuple[int, ...], ...]
    end_tokens: tuple[int, ...]
    grammar: str | None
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
        self._vocab_size = model.spec.vocab_size

    def check_constraint(self, constraint: StructuredOutputs) -> None:
        texts = (constraint.json_schema or "", constraint.regex or "", *constraint.choice)
        self._check_size("structured_outputs", texts)

    def build(self, sampling: Sampling, grammar: str | None) -> Job[SharedOptions]:
        if len(sampling.logit_bias) + len(sampling.stop_token_ids) > _FEW_TOKENS:
            yield
        # A complete grammar allows nothing but the end, so there the end cannot be ignored.
        eos = frozenset() if sampling.ignore_eos and grammar is None else self._eos
        stop_tokens = frozenset(sampling.stop_token_ids)
        check_token_ids("stop_token_ids", stop_tokens, self._vocab_size)
        check_token_ids("logit_bias", sampling.logit_bias, self._vocab_size)
        for bias in sampling.logit_bias.values():
            within("logit_bias", bias, -100.0, 100.0)
        stop_strings = self._stop_strings(sampling.stop)
        bad_words = yield from self._bad_words(sampling.bad_words)
        return SharedOptions(
            logit_bias=tuple(sorted(sampling.logit_bias.items())),
            bad_words=tuple(map(tuple, bad_words)),
            end_tokens=tuple(sorted(eos | stop_tokens)),
            grammar=grammar,
            eos_tokens=eos,
            stop_tokens=stop_tokens,
            stop_strings=stop_strings,
        )

    def _stop_strings(self, stops: tuple[str, ...]) -> tuple[str, ...]:
        limit = self._settings.max_stop_strings
        within("The number of stop strings", len(stops), 0, limit, " (--max-stop-strings)")
        self._check_size("stop", stops)
        return tuple(sorted(set(stops) - {""}))

    def _bad_words(self, words: tuple[str, ...]) -> Job[list[list[int]]]:
        """Each word's tokens, with and without a space before it."""
        is_long = self._check_size("bad_words", words) > _FEW_TOKENS
        spellings: list[list[int]] = []
        for start in range(0, len(words), _SLICE):
            if is_long:
                yield
            bare = [word.lstrip() for word in words[start : start + _SLICE]]
            if not all(bare):
                raise InvalidRequestError("bad_words has an empty entry; remove it.")
            for tokens in self._tokenizer.encode_all([*bare, *(f" {word}" for word in bare)]):
                check_token_ids("bad_words", tokens, self._vocab_size)
                spellings.append(tokens)
        return spellings

    def _check_size(self, name: str, texts: Iterable[str]) -> int:
        size, limit = len("".join(texts).encode()), self._settings.max_schema_size
        return within(f"The size of {name} in bytes", size, 0, limit, " (--max-schema-size)")
