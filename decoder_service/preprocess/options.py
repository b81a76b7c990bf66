"""Checks the sampling options that are numbers, and fills in their defaults."""

import secrets
import sys

from msgspec import Struct

from decoder_service.models.served import ServedModel
from decoder_service.output.generation import OutputOptions
from decoder_service.plan import SamplerSpec
from decoder_service.preprocess.ranges import LARGEST, Number, within
from decoder_service.preprocess.shared_options import SharedOptions
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from splitserve.protocol.records import Request
from splitserve.settings import DecoderSettings

_SEED_BITS = 53  # a seed that we choose survives JSON in every language
_MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ResolvedOptions(Struct, frozen=True, kw_only=True):
    choices: int
    sampler: SamplerSpec  # of the first choice
    output: OutputOptions


class OptionResolver:
    def __init__(self, settings: DecoderSettings, model: ServedModel, skips_controls: bool) -> None:
        self._settings = settings
        self._defaults = {name: model.generation_config.get(name) for name in _MODEL_DEFAULTS}
        self._vocab_size = model.spec.vocab_size
        self._max_model_len = model.max_length
        self._skips_controls = skips_controls  # by default

    def resolve(
        self, request: Request, prompt_length: int, shared: SharedOptions
    ) -> ResolvedOptions:
        sampling, settings = request.sampling, self._settings

        def number(name: str, neutral: Number, low: Number, high: Number) -> Number:
            given = (getattr(sampling, name), self._defaults.get(name), neutral)
            return within(name, next(value for value in given if value is not None), low, high)

        within("priority", request.priority, -(2**63), 2**63 - 1)
        max_tokens = self._max_tokens(request, prompt_length)
        top_k = min(max(number("top_k", 0, -1, sys.maxsize), 0), self._vocab_size)
        top_p = number("top_p", 1.0, 0.0, 1.0)
        if sampling.repetition_penalty is not None and not sampling.repetition_penalty > 0:
            raise InvalidRequestError("repetition_penalty must be above 0; 1 means none.")

        skips = sampling.skip_special_tokens
        sampler = SamplerSpec(
            seed=number("seed", secrets.randbits(_SEED_BITS), -(2**63), 2**63 - 1),
            temperature=number("temperature", 1.0, 0.0, LARGEST),
            top_k=top_k if top_p else 1,  # the smallest nucleus is the likeliest token
            top_p=top_p or 1.0,
            min_p=number("min_p", 0.0, 0.0, 1.0),
            presence_penalty=number("presence_penalty", 0.0, -2.0, 2.0),
            frequency_penalty=number("frequency_penalty", 0.0, -2.0, 2.0),
            repetition_penalty=number("repetition_penalty", 1.0, 0.0, LARGEST),
            no_repeat_ngram_size=number("no_repeat_ngram_size", 0, 0, self._max_model_len),
            min_tokens=number("min_tokens", 0, 0, max_tokens),
            token_options=shared.tokens.key if shared.tokens else b"",
            call=shared.call,
            logprobs=self._alternatives("logprobs", sampling.logprobs),
            prompt_logprobs=self._alternatives("prompt_logprobs", sampling.prompt_logprobs),
            digests=request.return_digests,
        )
        return ResolvedOptions(
            sampler=sampler,
            choices=number("n", 1, 1, settings.max_queued_requests),
            output=OutputOptions(
                max_tokens=max_tokens,
                eos_tokens=shared.eos_tokens,
                stop_tokens=shared.stop_tokens,
                stop_strings=shared.stop_strings,
                include_stop=bool(sampling.include_stop_str_in_output),
                skip_special_tokens=self._skips_controls if skips is None else skips,
                return_prompt=request.return_token_ids,
                logprobs=sampler.logprobs,
                prompt_logprobs=sampler.prompt_logprobs,
            ),
        )

    def _max_tokens(self, request: Request, prompt_length: int) -> int:
        sampling, room = request.sampling, self._max_model_len - prompt_length
        context = f"the context is {self._max_model_len} tokens (--max-model-len)"
        if not prompt_length:
            raise InvalidRequestError("The prompt is empty; it needs at least one token.")
        if room < 1:
            raise ContextLengthError(
                f"The prompt has {prompt_length} tokens and {context}; "
                "shorten it, or send fewer pictures or lower detail."
            )
        if sampling.max_tokens is None or (request.clamp_max_tokens and sampling.max_tokens > room):
            return room
        if sampling.max_tokens > room:
            raise ContextLengthError(
                f"max_tokens is {sampling.max_tokens}, but the prompt has {prompt_length} tokens "
                f"and {context}; ask for at most {room}, or leave max_tokens out."
            )
        return within("max_tokens", sampling.max_tokens, 1, room)

    def _alternatives(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        within(name, count, 0, self._settings.max_logprobs, " (--max-logprobs)")
        return min(count, self._vocab_size)
