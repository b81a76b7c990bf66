"""A request's choices, as the scheduler's sequences: answers to generate, or answers to score."""

from msgspec.structs import replace

from decoder_service.plan import SamplerSpec
from decoder_service.preprocess.jobs import Job
from decoder_service.preprocess.options import ResolvedOptions
from decoder_service.preprocess.placement import Prompt
from decoder_service.preprocess.ranges import check_token_ids
from decoder_service.scheduler.sequence import Sequence
from splitserve.protocol.errors import ContextLengthError, InvalidRequestError
from splitserve.protocol.records import Request, Sampling

_FEW_TOKENS = 2**14  # their pages' keys take a few milliseconds


def for_rescoring(request: Request) -> Request:
    """Without the options that choose tokens, on which no log-probability depends."""
    if request.return_digests:
        raise InvalidRequestError(
            "return_digests describes how tokens were drawn, and score_token_ids draws none; "
            "leave one of them out."
        )
    given = request.sampling
    sampling = Sampling(
        temperature=0.0,
        seed=given.seed or 0,
        logprobs=given.logprobs or 0,
        prompt_logprobs=given.prompt_logprobs,
        # These decide the text and the finish reason.
        stop_token_ids=given.stop_token_ids,
        ignore_eos=given.ignore_eos,
        include_stop_str_in_output=given.include_stop_str_in_output,
        skip_special_tokens=given.skip_special_tokens,
    )
    return replace(request, sampling=sampling)


def sequences_of(
    request: Request, prompt: Prompt, options: ResolvedOptions, vocab_size: int
) -> Job[list[Sequence]]:
    if len(prompt.tokens) + sum(map(len, request.score_token_ids)) > _FEW_TOKENS:
        yield
    first = Sequence(
        prompt.tokens,
        max_length=len(prompt.tokens) + options.output.max_tokens,
        sampler=options.sampler,
        media=prompt.media,
        rotary=prompt.rotary,
        rotary_shift=prompt.rotary_shift,
        priority=request.priority,
        salt=request.cache_salt.encode(),
    )
    if request.score_token_ids:
        return (yield from _to_score(request.score_token_ids, first, vocab_size))
    others = (
        first.fork(replace(first.sampler, choice=choice, prompt_logprobs=None), first.max_length)
        for choice in range(1, options.choices)
    )
    return [first, *others]


def _to_score(
    answers: tuple[tuple[int, ...], ...], first: Sequence, vocab_size: int
) -> Job[list[Sequence]]:
    """Each is a longer prompt whose end is scored. The one token that it then draws is dropped."""
    sequences, room, unbroken = [], first.max_length - first.length, 0
    for choice, answer in enumerate(answers):
        where = f"score_token_ids[{choice}]"
        if not answer:
            raise InvalidRequestError(f"{where} is empty; an answer has at least one token.")
        if len(answer) > room:
            raise ContextLengthError(
                f"{where} has {len(answer)} tokens, but after the prompt's {first.length} the "
                f"context (--max-model-len) has room for {room}."
            )
        if (unbroken := unbroken + len(answer)) > _FEW_TOKENS:
            unbroken = 0
            yield
        check_token_ids(where, answer, vocab_size)
        sampler = _scorer(first.sampler, choice, first.length)
        sequences.append(first.fork(sampler, first.length + len(answer) + 1, answer))
    return sequences


def _scorer(asked: SamplerSpec, choice: int, prompt_length: int) -> SamplerSpec:
    """The first choice also scores the prompt, if that was asked for."""
    whole = asked.prompt_logprobs is not None and not choice
    alternatives = max(asked.logprobs or 0, asked.prompt_logprobs or 0 if whole else 0)
    return SamplerSpec(
        seed=asked.seed,
        choice=choice,
        prompt_logprobs=alternatives,
        scored_from=1 if whole else prompt_length,
    )
