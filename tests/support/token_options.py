"""Sampling options written in one piece, for tests that drive a sampler without an engine."""

from msgspec import convert, structs

from decoder_service.plan import SamplerSpec
from decoder_service.preprocess.token_options import BadWords, pack_token_options


class WholeSpec(SamplerSpec, frozen=True, kw_only=True):
    logit_bias: tuple = ()  # of (token, bias)
    bad_words: tuple = ()
    end_tokens: tuple = ()
    grammar: str | None = None


def finish(job):
    try:
        while True:
            next(job)
    except StopIteration as end:
        return end.value


def split_spec(spec, call=0):
    """What a plan holds, and the `TokenOptions` to register, if any."""
    if not isinstance(spec, WholeSpec):
        return spec, None
    words = BadWords()
    for word in spec.bad_words:
        words.add(word)
    options = finish(
        pack_token_options(dict(spec.logit_bias), spec.end_tokens, words, spec.grammar)
    )
    plain = convert(structs.asdict(spec), SamplerSpec)
    return structs.replace(plain, token_options=options.key if options else b"", call=call), options
