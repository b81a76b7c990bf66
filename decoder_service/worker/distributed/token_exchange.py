"""Brings sampled tokens from the last stage back to the first, ahead of the scheduler.

With async scheduling a plan may use a token that the scheduler has not seen yet. Two hangs are
classic here. A receive with no send is ruled out because both sides ask `senders` about the same
plan. Two sends that face each other are ruled out because the first stage posts its receive as
soon as it has sent a step's activations, and waits only when a later plan needs the tokens.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from decoder_service.plan import Chunk, Plan
from decoder_service.worker.distributed.groups import Group, PendingReceive
from decoder_service.worker.sequence import SequenceState

_FIRST, _LAST = 0, 1


def senders(plan: Plan, stages: int, depth: int) -> list[Chunk]:
    """The chunks whose sampled tokens travel back. If there are none, neither side talks."""
    if stages == 1 or depth == 1:
        return []
    return [chunk for chunk in plan.chunks if chunk.samples]


class _PendingTokens(NamedTuple):
    receipt: PendingReceive
    tokens: Tensor
    places: list[tuple[SequenceState, int]]  # not slots: one may have been reopened by then


class TokenExchange:
    def __init__(self, group: Group | None, stages: int, depth: int) -> None:
        self._group, self._stages, self._depth = group, stages, depth
        self._expected: deque[_PendingTokens] = deque()

    def send(self, plan: Plan, tokens: list[int]) -> None:
        """On the last stage, once its own state has the tokens."""
        if chunks := senders(plan, self._stages, self._depth):
            assert self._group is not None
            ids = torch.tensor(tokens, dtype=torch.int32)
            if ids.shape != (len(chunks),):
                raise ValueError(
                    f"Expected one token for each of {len(chunks)} rows, not {tuple(ids.shape)}."
                )
            self._group.send(ids, _FIRST)

    def expect(self, plan: Plan, sequences: dict[int, SequenceState]) -> None:
        """On the first stage, once the step's activations have left."""
        if chunks := senders(plan, self._stages, self._depth):
            assert self._group is not None
            tokens = torch.empty(len(chunks), dtype=torch.int32)
            places = [(sequences[chunk.slot], chunk.start + chunk.count) for chunk in chunks]
            self._expected.append(
                _PendingTokens(self._group.post_receive(tokens, _LAST), tokens, places)
            )
            if len(self._expected) > self._depth:
                self._take_oldest()  # no longer in flight, so its tokens are here already

    def complete(self, plan: Plan, sequences: dict[int, SequenceState]) -> None:
        """On the first stage: learn the tokens that this plan starts from, and wait for no more."""
        for chunk in plan.chunks:
            sequence = sequences[chunk.slot]
            if chunk.token is not None:
                sequence.set_token(chunk.start, chunk.token)
            while sequence.length <= chunk.start and self._expected:
                self._take_oldest()

    def _take_oldest(self) -> None:
        receipt, tokens, places = self._expected.popleft()
        receipt.wait()
        for (sequence, position), token in zip(places, tokens.tolist(), strict=True):
            sequence.set_token(position, token)
