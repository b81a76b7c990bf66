"""Checks a request's sampling options and fills in their defaults."""

import secrets
import sys
from typing import TypeVar

from msgspec import Struct

from decoder_service.models.served import ServedModel
from decoder_service.output.generation import OutputOptions
from decoder_service.plan import SamplerSpec
from decoder_service.preprocess.grammar import GrammarCompiler
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import Request, Sampling, StructuredOutputs
from splitserve.settings import DecoderSettings

Number = TypeVar("Number", int, float)

_LARGEST = sys.float_info.max
_SEED_BITS = 53  # a seed that we choose survives JSON in every language
_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ResolvedOptions(Struct, frozen=True, kw_only=True):
    choices: int
    sampler: SamplerSpec  # of the first choice
    output: OutputOptions


class OptionResolver:
    def __init__(
        self,
        settings: DecoderSettings,
        model: ServedModel,
        tokenizer: TextTokenizer,
        grammars: GrammarCompiler,
    ) -> None:
        self._settings = settings
        self._defaults = {name: model.generation_config.get(name) for name in _MODEL_DEFAULTS}
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._eos = frozenset(model.eos_tokens)
        self._vocab_size = model.spec.vocab_size
        self._max_model_len = model.max_length

    def resolve(self, request: Request, prompt_length: int) -> ResolvedOptions:
        sampling, settings = request.sampling, self._settings

        def number(name: str, neutral: Number, low: Number, high: Number) -> Number:
            given = (getattr(sampling, name), self._defaults.get(name), neutral)
            return _within(name, next(value for value in given if value is not None), low, high)

        _within("priority", request.priority, -(2**63), 2**63 - 1)
        max_tokens = self._max_tokens(sampling, prompt_length)
        grammar = self._grammar(sampling.structured_outputs)
        # A complete grammar allows nothing but the end, so there the end cannot be ignored.
        eos = frozenset() if sampling.ignore_eos and grammar is None else self._eos
        stop_tokens = frozenset(self._token("stop_token_ids", t) for t in sampling.stop_token_ids)
        top_k = min(max(number("top_k", 0, -1, sys.maxsize), 0), self._vocab_size)
        top_p = number("top_p", 1.0, 0.0, 1.0)
        if sampling.repetition_penalty is not None and not sampling.repetition_penalty > 0:
            raise InvalidRequestError("repetition_penalty must be above 0; 1 means none.")

        sampler = SamplerSpec(
            seed=number("seed", secrets.randbits(_SEED_BITS), -(2**63), 2**63 - 1),
            temperature=number("temperature", 1.0, 0.0, _LARGEST),
            top_k=top_k if top_p else 1,  # the smallest nucleus is the likeliest token
            top_p=top_p or 1.0,
            min_p=number("min_p", 0.0, 0.0, 1.0),
            presence_penalty=number("presence_penalty", 0.0, -2.0, 2.0),
            frequency_penalty=number("frequency_penalty", 0.0, -2.0, 2.0),
            repetition_penalty=number("repetition_penalty", 1.0, 0.0, _LARGEST),
            no_repeat_ngram_size=number("no_repeat_ngram_size", 0, 0, self._max_model_len),
            logit_bias=tuple(
                (self._token("logit_bias", token), _within("logit_bias", bias, -100.0, 100.0))
                for token, bias in sorted(sampling.logit_bias.items())
            ),
            bad_words=self._bad_words(sampling.bad_words),
            min_tokens=number("min_tokens", 0, 0, max_tokens),
            end_tokens=tuple(sorted(eos | stop_tokens)),
            grammar=grammar,
            logprobs=self._alternatives("logprobs", sampling.logprobs),
            prompt_logprobs=self._alternatives("prompt_logprobs", sampling.prompt_logprobs),
            digests=request.return_digests,
        )
        return ResolvedOptions(
            sampler=sampler,
            choices=number("n", 1, 1, settings.max_queued_requests),
            output=OutputOptions(
                max_tokens=max_tokens,
                eos_tokens=eos,
                stop_tokens=stop_tokens,
                stop_strings=self._stop_strings(sampling.stop),
                include_stop=bool(sampling.include_stop_str_in_output),
                skip_special_tokens=sampling.skip_special_tokens is not False,
                return_prompt=request.return_token_ids,
            ),
        )

    def _max_tokens(self, sampling: Sampling, prompt_length: int) -> int:
        room = self._max_model_len - prompt_length
        context = f"the context is {self._max_model_len} tokens (--max-model-len)"
        if not prompt_length:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.")
        if room < 1:
            raise InvalidRequestError(
                f"The prompt has {prompt_length} tokens and {context}; "
                "shorten it, or send fewer pictures or lower detail."
            )
        if sampling.max_tokens is None:
            return room
        if sampling.max_tokens > room:
            raise InvalidRequestError(
                f"max_tokens is {sampling.max_tokens}, but the prompt has {prompt_length} tokens "
                f"and {context}; ask for at most {room}, or leave max_tokens out."
            )
        return _within("max_tokens", sampling.max_tokens, 1, room)

    def _token(self, name: str, token: int) -> int:
        return _within(f"A token id in {name}", token, 0, self._vocab_size - 1)

    def _alternatives(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        _within(name, count, 0, self._settings.max_logprobs, " (--max-logprobs)")
        return min(count, self._vocab_size)

    def _stop_strings(self, stops: tuple[str, ...]) -> tuple[str, ...]:
        limit = self._settings.max_stop_strings
        _within("The number of stop strings", len(stops), 0, limit, " (--max-stop-strings)")
        self._check_size("stop", *stops)
        return tuple(sorted(set(stops) - {""}))

    def _bad_words(self, words: tuple[str, ...]) -> tuple[tuple[int, ...], ...]:
        self._check_size("bad_words", *words)
        if not all(word.strip() for word in words):
            raise InvalidRequestError("bad_words has an empty entry; remove it.")
        forms = {space + word.lstrip() for word in words for space in ("", " ")}
        return tuple(sorted({tuple(self._tokenizer.encode(form)) for form in forms}))

    def _grammar(self, constraint: StructuredOutputs | None) -> str | None:
        if constraint is None:
            return None
        texts = (constraint.json_schema or "", constraint.regex or "", *constraint.choice)
        self._check_size("structured_outputs", *texts)
        return self._grammars.compile(constraint)

    def _check_size(self, name: str, *texts: str) -> None:
        size, limit = sum(len(text.encode()) for text in texts), self._settings.max_schema_size
        _within(f"The size of {name} in bytes", size, 0, limit, " (--max-schema-size)")


def _within(name: str, value: Number, low: Number, high: Number, flag: str = "") -> Number:
    if not low <= value <= high:  # NaN fails too
        bounds = f"finite and at least {low}" if high == _LARGEST else f"from {low} to {high}"
        raise InvalidRequestError(f"{name} must be {bounds}{flag}, not {value}.")
    return value
