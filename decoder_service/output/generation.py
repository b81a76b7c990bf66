"""One request while it runs: its choices, and the replies that its caller has yet to read."""

import asyncio
from collections import deque
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from decoder_service.engine.aborts import AbortedError
from decoder_service.engine.request import MediaInput
from decoder_service.output.detokenizer import Detokenizer
from decoder_service.output.parser import AnswerParser, ParserOptions
from decoder_service.plan import Sample, Score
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
    logprobs: int | None = None  # these two count alternatives
    prompt_logprobs: int | None = None
    parser: ParserOptions | None = None  # None: all of the answer is text


class _Choice(Struct):
    """What a choice has gained since its last reply."""

    detokenizer: Detokenizer
    parser: AnswerParser | None  # it stands before the detokenizer
    text: str = ""
    tokens: list[int] = []
    generated: int = 0  # in all its replies; its sequence may be a step's tokens ahead
    drawn: int = 0  # its sequence's, when the reader was last checked

    @classmethod
    def of(cls, sequence: Sequence, options: OutputOptions) -> Self:
        text, sampler = Detokenizer(options.stop_strings, options.include_stop), sequence.sampler
        if options.parser is None:
            return cls(text, None)
        return cls(text, AnswerParser(options.parser, text, sampler.seed, sampler.choice))

    def push(self, token: int, data: bytes, may_stop: bool) -> None:
        self.tokens.append(token)
        self.generated += 1
        if self.parser is None:
            self.text += self.detokenizer.push(data, may_stop=may_stop)
        else:
            self.text += self.parser.push(token, data, may_stop=may_stop)

    def end(self) -> None:
        """Lets go of what was held back, in case it began a stop string or a marker."""
        self.text += (self.parser or self.detokenizer).flush()


class Generation:
    """The step loop's `EngineRequest`."""

    def __init__(
        self,
        sequences: list[Sequence],
        media_inputs: list[MediaInput],
        options: OutputOptions,
        tokenizer: TextTokenizer,
        max_unread: int,
    ) -> None:
        self.sequences = sequences
        # The bytes stay until the end: after a preemption or a crash the rows are needed again.
        self.media_inputs = {media.key: media for media in reversed(media_inputs)}
        self.finish_reasons: dict[int, FinishReason] = {}  # by choice
        self._choices = {sequence: _Choice.of(sequence, options) for sequence in sequences}
        self._options = options
        self._tokenizer = tokenizer
        self._max_unread = max_unread
        self._replies: deque[Reply] = deque()
        self._unread = 0  # tokens in those replies
        self._error: SplitserveError | None = None
        self._reader: asyncio.Future[None] | None = None  # half the cost of an `asyncio.Event`

    @property
    def usage(self) -> Usage:
        generated = sum(sequence.generated for sequence in self.sequences)
        first = self.sequences[0]
        reasoning = sum(it.parser.reasoning_tokens for it in self._choices.values() if it.parser)
        return Usage(first.prompt_length, generated, first.cached_tokens, reasoning)

    @property
    def _finished(self) -> bool:
        return len(self.finish_reasons) == len(self.sequences)

    async def next_reply(self) -> Reply | None:
        """None after the last one. A failure is raised after the tokens that came before it."""
        while not self._replies:
            if self._finished:
                return None
            if self._error is not None:
                raise self._error
            self._reader = asyncio.Future()
            await self._reader
        reply = self._replies.popleft()
        self._unread -= len(reply.token_ids)
        return reply

    def fail(self, error: SplitserveError) -> None:
        for sequence, choice in self._choices.items():
            if sequence.sampler.choice in self.finish_reasons:
                continue
            if isinstance(error, AbortedError):  # the answer stands, as far as it has come
                choice.end()
            reply = self._gained(sequence)
            if reply.token_ids or reply.text or reply.reasoning:
                self._queue(reply)
        self._error = self._error or error
        self._wake_reader()

    def add_sample(self, sequence: Sequence, sample: Sample) -> bool:
        """Takes a sequence's next token, and returns whether it was the last.

        It waits for `flush`, unless it is the first or the last, or has a score or digests.
        """
        self._check(sequence, sample)
        choice, token = self._choices[sequence], sample.token
        generated = choice.generated + 1
        may_stop = generated > sequence.sampler.min_tokens
        finish_reason, stop_reason = self._read(choice, token, generated, may_stop)
        if not (generated == 1 or finish_reason or sample.score or sample.digests):
            return False
        if finish_reason:
            sequence.truncate(generated)
        reply = replace(
            self._gained(sequence),
            logprobs=(self._logprob(token, sample.score),) if sample.score else (),
            digests=(StepDigest(*sample.digests),) if sample.digests else (),
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )
        if generated == 1 and reply.index == 0:
            reply = self._with_prompt(reply, sequence.sheet.scores if sequence.sheet else [])
        self._queue(reply)
        return finish_reason is not None

    def flush(self, sequence: Sequence) -> None:
        if self._choices[sequence].tokens:
            self._queue(self._gained(sequence))

    def _check(self, sequence: Sequence, sample: Sample) -> None:
        """Only a step's first token checks the reader, who gets no turn between the others."""
        if sample.error is not None:
            raise (SplitserveError if sample.fault else InvalidRequestError)(sample.error)
        if sequence.generated == self._choices[sequence].drawn:
            return
        for each, choice in self._choices.items():
            choice.drawn = each.generated
        if self._unread >= self._max_unread:
            raise OverloadedError(
                f"The client fell {self._max_unread} tokens behind (--max-unread-tokens); "
                "read the stream as it comes."
            )

    def _with_prompt(self, reply: Reply, scores: list[Score]) -> Reply:
        """`scores` start at the second token, since nothing predicts the first."""
        prompt = self.sequences[0].prompt
        return replace(
            reply,
            prompt_token_ids=prompt if self._options.return_prompt else (),
            prompt_logprobs=tuple(map(self._logprob, prompt[1:], scores)),
        )

    def _gained(self, sequence: Sequence) -> Reply:
        choice, sampler = self._choices[sequence], sequence.sampler
        text, tokens = choice.text, tuple(choice.tokens)
        choice.text, choice.tokens = "", []
        reasoning, calls = choice.parser.take() if choice.parser else ("", ())
        return Reply(
            index=sampler.choice,
            text=text,
            token_ids=tokens,
            seed=sampler.seed,
            reasoning=reasoning,
            tool_calls=calls,
        )

    def _queue(self, reply: Reply) -> None:
        if reply.finish_reason is not None:
            self.finish_reasons[reply.index] = reply.finish_reason
            if self._finished:
                reply = replace(reply, usage=self.usage)
        self._replies.append(reply)
        self._unread += len(reply.token_ids)
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    def _read(
        self, choice: _Choice, token: int, generated: int, may_stop: bool
    ) -> tuple[FinishReason | None, str | int | None]:
        """Adds a token and its text to a choice. Returns why it ends the choice, if it does."""
        options, detokenizer = self._options, choice.detokenizer
        ends = token in options.eos_tokens or token in options.stop_tokens
        hidden = (ends and not options.include_stop) or (
            options.skip_special_tokens and token in self._tokenizer.control_ids
        )
        choice.push(token, b"" if hidden else self._tokenizer.token_bytes(token), may_stop)
        if detokenizer.stopped_at is not None:
            return "stop", detokenizer.stopped_at
        if not ends and generated < options.max_tokens:
            return None, None
        choice.end()
        if not ends:
            return "length", None
        has_called = choice.parser is not None and choice.parser.has_called
        return (
            "tool_calls" if has_called else "stop",
            token if token in options.stop_tokens else None,
        )

    def _logprob(self, token: int, score: Score) -> TokenLogprob:
        top = tuple(
            self._logprob(other, Score(logprob, rank, ()))
            for rank, (other, logprob) in enumerate(score.top, 1)
        )
        data = self._tokenizer.token_bytes(token)
        text = data.decode(errors="replace")
        return TokenLogprob(token, score.logprob, score.rank, text, data, top)
