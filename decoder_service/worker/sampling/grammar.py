"""Follows a sequence through its grammar, with llguidance."""

import time
from collections.abc import Iterable, Iterator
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

# Every stream in a step waits for its masks. An ordinary one takes under a millisecond.
STEP_SECONDS, CHOICE_SECONDS, RESERVE_SECONDS = 0.05, 0.005, 0.5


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
    """The CPU time that the masks of one call's sequences may take, as a token bucket."""

    def __init__(self) -> None:
        self._left_s, self._step = RESERVE_SECONDS, -1

    @contextmanager
    def spending(self, step: int) -> Iterator[None]:
        if self._left_s < 0:
            raise GrammarError(
                f"finding the tokens that it allows takes more than {1000 * STEP_SECONDS:g} ms a "
                f"step and {1000 * CHOICE_SECONDS:g} ms a choice; simplify it, or lower n"
            )
        if step != self._step:
            self._left_s, self._step = min(self._left_s + STEP_SECONDS, RESERVE_SECONDS), step
        began = time.thread_time()
        try:
            yield
        finally:
            self._left_s += CHOICE_SECONDS - (time.thread_time() - began)


class Grammar:
    """It catches up with the tokens whenever it is asked, so resuming is no special case."""

    def __init__(self, start: GrammarStart, budget: MaskBudget, generated: Iterable[int]) -> None:
        self._start, self._budget = start, budget
        self._matcher: LLMatcher | None = None
        self._unconsumed = list(generated)

    def advance(self, token: int) -> None:
        self._unconsumed.append(token)

    def allowed(self, step: int) -> NDArray[np.int32]:
        """A set bit for each token that may come next."""
        if self._matcher is None:
            start, first_mask = self._start.result()
            if not self._unconsumed:
                return np.frombuffer(first_mask, np.int32)
            self._matcher = start.deep_copy()
        unconsumed, self._unconsumed = self._unconsumed, []
        for token in unconsumed[:-1]:  # after a preemption: they were paid for the first time
            self._consume(token)
        with self._budget.spending(step):
            for token in unconsumed[-1:]:
                self._consume(token)
            return np.frombuffer(next_mask(self._matcher), np.int32)

    def _consume(self, token: int) -> None:
        if self._matcher and not self._matcher.is_stopped():  # steps may go on after the end
            self._matcher.consume_token(token)
