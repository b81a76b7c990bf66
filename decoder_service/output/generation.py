"""One request while it runs: its choices, and the replies that its caller has yet to read."""

import asyncio
from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from decoder_service.engine.request import MediaInput
from decoder_service.output.detokenizer import Detokenizer
from decoder_service.plan import PromptScores, Sample, Score
from decoder_service.scheduler.sequence import Sequence
from decoder_service.tokenizer.text import TextTokenizer
from splitserve.protocol.errors import InvalidRequestError, OverloadedError, SplitserveError
from splitserve.protocol.records import (
    FinishReason,
    Reply,
    StepDigest,
    TokenLogprob,
    Usage,
)


class OutputOptions(Struct, frozen=True, kw_only=True):
    """When a choice ends, and what its replies show."""

    max_tokens: int
    eos_tokens: frozenset[int]
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]
    include_stop: bool
    skip_special_tokens: bool
    return_prompt: bool


class Generation:
    """The step loop's `EngineRequest`."""

    def __init__(
        self,
        sequences: list[Sequence],
        media_inputs: list[MediaInput],
        options: OutputOptions,
        tokenizer: TextTokenizer,
        max_unread: int,
        checkpoint_digest: str,
    ) -> None:
        self.sequences = sequences
        # The bytes stay until the end: after a preemption or a crash the rows are needed again.
        self.media_inputs = {media.key: media for media in reversed(media_inputs)}
        self.finish_reasons: dict[int, FinishReason] = {}  # by choice
        self._texts = [
            Detokenizer(options.stop_strings, options.include_stop) for _ in self.sequences
        ]
        self._options = options
        self._tokenizer = tokenizer
        self._prompt_scores: list[Score] = []
        self._max_unread = max_unread
        self._checkpoint_digest = checkpoint_digest
        self._replies: deque[Reply] = deque()
        self._error: SplitserveError | None = None
        self._changed = asyncio.Event()

    @property
    def usage(self) -> Usage:
        generated = sum(len(s.tokens) - s.prompt_length for s in self.sequences)
        first = self.sequences[0]
        return Usage(first.prompt_length, generated, first.cached_tokens)

    @property
    def _unfinished(self) -> bool:
        return len(self.finish_reasons) < len(self.sequences)

    async def next_reply(self) -> Reply | None:
        """None after the last one. A failure is raised after the replies that came before it."""
        while not self._replies:
            if not self._unfinished:
                return None
            if self._error is not None:
                raise self._error
            self._changed.clear()
            await self._changed.wait()
        return self._replies.popleft()

    def fail(self, error: SplitserveError) -> None:
        self._error = self._error or error
        self._changed.set()

    def add_prompt_scores(self, scored: PromptScores) -> None:
        """A prompt that is computed again is scored again, with the same bits."""
        first = scored.position - 1  # nothing predicts position 0
        self._prompt_scores[first : first + len(scored.scores)] = scored.scores

    def add_sample(self, sequence: Sequence, sample: Sample) -> bool:
        """Queues the reply for a sequence's newest token, and returns whether it was the last."""
        if sample.error is not None:
            raise InvalidRequestError(sample.error)
        if len(self._replies) >= self._max_unread:
            raise OverloadedError(
                f"The client fell {self._max_unread} tokens behind (--max-unread-tokens); "
                "read the stream as it comes."
            )
        generated = len(sequence.tokens) - sequence.prompt_length
        text, finish_reason, stop_reason = self._read(sequence, sample.token, generated)
        if finish_reason is not None:
            self.finish_reasons[sequence.sampler.choice] = finish_reason
        reply = Reply(
            index=sequence.sampler.choice,
            text=text,
            token_ids=(sample.token,),
            logprobs=(self._logprob(sample.token, sample.score),) if sample.score else (),
            digests=(StepDigest(*sample.digests),) if sample.digests else (),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
            seed=sequence.sampler.seed,
            usage=None if self._unfinished else self.usage,
            checkpoint_digest="" if self._unfinished else self._checkpoint_digest,
        )
        if generated == 1 and reply.index == 0:
            tokens = tuple(sequence.tokens[: sequence.prompt_length])
            reply = replace(
                reply,
                prompt_token_ids=tokens if self._options.return_prompt else (),
                prompt_logprobs=tuple(map(self._logprob, tokens[1:], self._prompt_scores)),
            )
        self._replies.append(reply)
        self._changed.set()
        return finish_reason is not None

    def _read(
        self, sequence: Sequence, token: int, generated: int
    ) -> tuple[str, FinishReason | None, str | int | None]:
        """The text that a token adds, and why it ends the choice, if it does."""
        options, text = self._options, self._texts[sequence.sampler.choice]
        ends = token in options.eos_tokens or token in options.stop_tokens
        hidden = (ends and not options.include_stop) or (
            options.skip_special_tokens and token in self._tokenizer.control_ids
        )
        data = b"" if hidden else self._tokenizer.token_bytes(token)
        new = text.push(data, may_stop=generated > sequence.sampler.min_tokens)
        if text.stopped_at is not None:
            return new, "stop", text.stopped_at
        if ends:
            return new + text.flush(), "stop", token if token in options.stop_tokens else None
        if generated == options.max_tokens:
            return new + text.flush(), "length", None
        return new, None, None

    def _logprob(self, token: int, score: Score) -> TokenLogprob:
        top = tuple(
            self._logprob(other, Score(logprob, rank, ()))
            for rank, (other, logprob) in enumerate(score.top, 1)
        )
        data = self._tokenizer.token_bytes(token)
        text = data.decode(errors="replace")
        return TokenLogprob(token, score.logprob, score.rank, text, data, top)
