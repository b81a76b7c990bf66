"""A request with `score_token_ids` while it runs: its answers are given, and gain their scores."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from decoder_service.output.detokenizer import Detokenizer
from decoder_service.output.generation import Generation
from decoder_service.plan import Sample
from decoder_service.scheduler.scores import narrowed
from decoder_service.scheduler.sequence import Sequence
from splitserve.protocol.records import Reply, Usage

_REPLY_TOKENS = 64  # with 20 alternatives each, they hold the event loop for 2 ms


class Rescoring(Generation):
    """An answer is queued once it is scored, and spelled out in pieces as it is read.

    Only the tokens that it scored itself count as unread. Equal answers share their scores and end
    in one step, with which no reader could keep up.
    """

    _pieces: Iterator[Reply] = iter(())

    @property
    def usage(self) -> Usage:
        scored = sum(s.given_length - s.prompt_length for s in self.sequences if s.generated)
        return replace(super().usage, completion_tokens=scored)

    async def next_reply(self) -> Reply | None:
        await asyncio.sleep(0)
        if (piece := next(self._pieces, None)) is not None:
            return piece
        whole = await super().next_reply()
        if whole is None:
            return None
        self._pieces = self._spell(whole)
        return next(self._pieces)

    def add_sample(self, sequence: Sequence, sample: Sample) -> bool:
        """The token only marks the end of the scores."""
        self._check(sequence, sample)
        options, answer, sheet = self._options, sequence.output[:-1], sequence.sheet
        assert sheet is not None
        first_own = max(sheet.positions.start + sheet.borrowed - sequence.prompt_length, 0)
        stopped = answer[-1] in options.stop_tokens
        self._queue(
            Reply(
                index=sequence.sampler.choice,
                token_ids=tuple(answer[first_own:]),
                finish_reason="stop" if stopped or answer[-1] in options.eos_tokens else "length",
                stop_reason=answer[-1] if stopped else None,
                seed=sequence.sampler.seed,
            )
        )
        return True

    def _spell(self, whole: Reply) -> Iterator[Reply]:
        sequence = self.sequences[whole.index]
        options, answer, detokenizer = self._options, tuple(sequence.output[:-1]), Detokenizer()
        sheet, sequence.sheet = sequence.sheet, None  # or a request would hold all to its end
        assert sheet is not None
        of_prompt, of_answer = sheet.scores[: -len(answer)], sheet.scores[-len(answer) :]
        hidden = self._tokenizer.control_ids if options.skip_special_tokens else frozenset()
        shown = (
            answer[:-1] if whole.finish_reason == "stop" and not options.include_stop else answer
        )

        for start in range(0, len(answer), _REPLY_TOKENS):
            part = slice(start, start + _REPLY_TOKENS)
            last = part.stop >= len(answer)
            data = b"".join(self._tokenizer.token_bytes(t) for t in shown[part] if t not in hidden)
            scores = narrowed(of_answer[part], options.logprobs or 0)
            piece = replace(
                whole if last else Reply(index=whole.index, seed=whole.seed),
                text=detokenizer.push(data) + (detokenizer.flush() if last else ""),
                token_ids=answer[part],
                logprobs=tuple(map(self._logprob, answer[part], scores)),
            )
            if not (start or whole.index):
                piece = self._with_prompt(piece, narrowed(of_prompt, options.prompt_logprobs or 0))
            yield piece
