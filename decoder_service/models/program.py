"""Turns a list of calls into something that is cheap to run again and again."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from torch import Tensor

from decoder_service.models.shard import Split
from decoder_service.models.sublayer import AllGather, Call, GatherRows

Program = Callable[[], object]
Capture = Callable[[Program], Program]  # `Ops.capture` or `Device.capture_graph`


class Peers(Protocol):
    """The other ranks of a stage."""

    def gather(self, matrix: Tensor, split: Split) -> None:
        """Carry out an `AllGather`."""

    def gather_rows(self, parts: Tensor, own: Tensor) -> None:
        """Carry out a `GatherRows`."""


def compile_program(calls: Iterable[Call], capture: Capture, peers: Peers) -> Program:
    """A gather is no operation of the backend, so the stretches between gathers are captured."""
    steps: list[Program] = []
    stretch: list[Program] = []
    for call in calls:
        if not isinstance(call, AllGather | GatherRows):
            stretch.append(call)
        elif isinstance(call, GatherRows) or len(call.split.shares) > 1:
            gather = peers.gather_rows if isinstance(call, GatherRows) else peers.gather
            steps += capture(partial(_run, stretch)), partial(gather, *call)
            stretch = []
    if stretch:
        steps.append(capture(partial(_run, stretch)))
    return partial(_run, steps)


def _run(programs: list[Program]) -> None:
    for program in programs:
        program()
