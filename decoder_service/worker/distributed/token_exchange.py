"""Brings sampled tokens from the last stage back to the first, ahead of the scheduler.

With async scheduling a plan may use a token that the scheduler has not seen yet. Two hangs are
classic here. A receive with no send is ruled out because both sides ask `senders` about the same
plan. Two sends that face each other are ruled out because the first stage posts its receive as
soon as it has sent a step's activations, and waits only when a later plan needs the tokens.
The ids go from device to device, so with NCCL it is the GPU that waits, and not the host.

A chunk with drafts sends the token of its first row, like any other. The plan brings the rest.
"""

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from decoder_service.plan import Chunk, Plan
from decoder_service.worker.distributed.groups import Group, PendingReceive
from decoder_service.worker.inputs import InputBatch
from shared.device import Device

_FIRST, _LAST = 0, 1


def senders(plan: Plan, stages: int, depth: int) -> list[Chunk]:
    """The chunks whose sampled tokens travel back. If there are none, neither side talks."""
    if stages == 1 or depth == 1:
        return []
    return [chunk for chunk in plan.chunks if chunk.samples]


class _PendingTokens(NamedTuple):
    receive: PendingReceive
    tokens: Tensor
    places: list[tuple[int, int]]  # slot and position


class TokenExchange:
    def __init__(self, group: Group | None, stages: int, depth: int, device: Device) -> None:
        self._group, self._stages, self._depth, self._device = group, stages, depth, device
        self._pending: deque[_PendingTokens] = deque()

    def send(self, plan: Plan, tokens: Tensor | None) -> None:
        """On the last stage, once the draw has been launched."""
        if chunks := senders(plan, self._stages, self._depth):
            assert self._group is not None and tokens is not None
            if tokens.shape != (len(chunks),):
                raise ValueError(
                    f"Expected one token for each of {len(chunks)} rows, not {tuple(tokens.shape)}."
                )
            self._group.send(tokens, _FIRST)

    def expect(self, plan: Plan, inputs: InputBatch) -> None:
        """On the first stage, once the step's activations have left."""
        if chunks := senders(plan, self._stages, self._depth):
            assert self._group is not None
            tokens = torch.empty(len(chunks), dtype=torch.int32, device=self._device.place)
            receive = self._group.post_receive(tokens, _LAST)
            places = [(c.slot, c.start + c.count - len(c.drafts)) for c in chunks]
            self._pending.append(_PendingTokens(receive, tokens, places))
            if len(self._pending) > self._depth:
                self._take_oldest(inputs)  # no longer in flight, so its tokens are here already

    def complete(self, plan: Plan, inputs: InputBatch) -> None:
        """On the first stage: take the tokens that this plan starts from, and wait for no more."""
        for chunk in plan.chunks if self._pending else ():
            while inputs.sequences[chunk.slot].length <= chunk.start and self._pending:
                self._take_oldest(inputs)
        if self._stages > 1 and self._depth == 1:  # the scheduler has seen them all
            inputs.put_seen_tokens([chunk for chunk in plan.chunks if chunk.token is not None])

    def drain(self, slots: set[int], inputs: InputBatch) -> None:
        """Before these slots close. Their steps have returned, so their tokens have been sent."""
        while any(slot in slots for pending in self._pending for slot, _ in pending.places):
            self._take_oldest(inputs)

    def _take_oldest(self, inputs: InputBatch) -> None:
        receive, tokens, places = self._pending.popleft()
        receive.wait()
        inputs.put_tokens(places, tokens)
