"""Follows a sequence through its grammar, with llguidance."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from decoder_service.tokenizer.grammar import (
    RANK_STACK_BYTES,
    GrammarError,
    new_matcher,
    next_mask,
    start_thread,
)

GrammarStart = Future[tuple[LLMatcher, bytes]]  # a matcher before any token, and its mask
Mask = NDArray[np.int32]  # a set bit for each token that may come next

# Every stream in a step waits for its masks. An ordinary one takes under a millisecond.
STEP_SECONDS, CHOICE_SECONDS, RESERVE_SECONDS = 0.05, 0.005, 0.5
DRAFT_SECONDS = 0.02  # a step


def begin_grammar(
    tokenizer: LLTokenizer | None, source: str, turn: AbstractContextManager[object]
) -> GrammarStart:
    """Builds it on a thread, in its turn, unless cancelled first. llguidance drops the GIL."""
    start: GrammarStart = Future()

    def build() -> None:
        with turn:
            if not start.set_running_or_notify_cancel():
                return
            try:
                if tokenizer is None:
                    raise GrammarError("the model has no tokenizer.json that llguidance reads")
                matcher = new_matcher(tokenizer, source)
                start.set_result((matcher, next_mask(matcher)))
            except BaseException as error:  # a panic in Rust is no `Exception`
                start.set_exception(GrammarError(str(error)))

    start_thread("grammar", build, RANK_STACK_BYTES)
    return start


class MaskBudget:
    """The CPU time that the masks of one call's sequences may take, as token buckets.

    Work for drafts has a bucket of its own, so that it is never the reason why a call fails.
    """

    def __init__(self) -> None:
        self._left_s, self._for_drafts_s, self._step = RESERVE_SECONDS, DRAFT_SECONDS, -1

    @contextmanager
    def spending(self, step: int) -> Iterator[None]:
        if self._left_s < 0:
            raise GrammarError(
                f"finding the tokens that it allows takes more than {1000 * STEP_SECONDS:g} ms a "
                f"step and {1000 * CHOICE_SECONDS:g} ms a choice; simplify it, or lower n"
            )
        if step != self._step:
            self._left_s, self._step = min(self._left_s + STEP_SECONDS, RESERVE_SECONDS), step
            self._for_drafts_s = min(self._for_drafts_s + DRAFT_SECONDS, DRAFT_SECONDS)
        began = time.thread_time()
        try:
            yield
        finally:
            self._left_s += CHOICE_SECONDS - (time.thread_time() - began)

    def has_time_for_drafts(self) -> bool:
        return self._for_drafts_s > 0

    @contextmanager
    def spending_on_drafts(self) -> Iterator[None]:
        began = time.thread_time()
        try:
            yield
        finally:
            self._for_drafts_s -= time.thread_time() - began


class Grammar:
    """It catches up with the tokens whenever it is asked, so resuming is no special case."""

    def __init__(self, start: GrammarStart, budget: MaskBudget, generated: Iterable[int]) -> None:
        self._start, self._budget = start, budget
        self._matcher: LLMatcher | None = None
        self._unconsumed = list(generated)
        self._ahead: tuple[LLMatcher, Sequence[int]] | None = None  # a copy, and the drafts it took

    def advance(self, tokens: Sequence[int]) -> None:
        if self._ahead is not None:
            (matcher, drafts), self._ahead = self._ahead, None
            if list(tokens[: len(drafts)]) == list(drafts):
                self._matcher, tokens = matcher, tokens[len(drafts) :]
        self._unconsumed += tokens

    def allowed(self, step: int) -> Mask:
        if self._matcher is None and not self._unconsumed:
            return np.frombuffer(self._start.result()[1], np.int32)
        matcher = self._catch_up(leave=1)  # the others were paid for as drafts, or before a pause
        with self._budget.spending(step):
            self._catch_up()
            return np.frombuffer(next_mask(matcher), np.int32)

    def allowed_after(self, drafts: Sequence[int], mask: Mask) -> list[Mask]:
        """The mask after each draft, until one is forbidden or time is up. `mask` is `allowed`'s.

        A copy of the matcher takes the drafts, since no `rollback` undoes an error. The masks
        judge them, since `validate_tokens` also passes other spellings of forced text.
        """
        masks: list[Mask] = []
        ahead = None
        for draft in drafts:
            if not (mask[draft // 32] >> draft % 32 & 1 and self._budget.has_time_for_drafts()):
                break
            with self._budget.spending_on_drafts():
                ahead = ahead or self._catch_up().deep_copy()
                _consume(ahead, draft)
                try:
                    mask = np.frombuffer(next_mask(ahead), np.int32)
                except GrammarError:  # if the answer does go there, a later step reports it
                    return masks
            masks.append(mask)
        if ahead is not None:
            self._ahead = ahead, drafts[: len(masks)]
        return masks

    def forced(self) -> list[int]:
        """The tokens that must come next. The next mask needs them too, and finds them cached."""
        if not self._budget.has_time_for_drafts():
            return []
        with self._budget.spending_on_drafts():
            matcher = self._catch_up()
            return [] if matcher.is_stopped() else matcher.compute_ff_tokens()

    def _catch_up(self, leave: int = 0) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._start.result()[0].deep_copy()
        due = max(len(self._unconsumed) - leave, 0)
        for token in self._unconsumed[:due]:
            _consume(self._matcher, token)
        del self._unconsumed[:due]
        return self._matcher


def _consume(matcher: LLMatcher, token: int) -> None:
    if not matcher.is_stopped():  # steps may go on after the end
        matcher.consume_token(token)
