"""Turns a list of calls into something that is cheap to run again and again."""

from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from decoder_service.models.shard import Split
from decoder_service.models.sublayer import AllGather, Call

Program = Callable[[], object]
Capture = Callable[[Program], Program]  # `Ops.capture` or `Device.capture_graph`
Gather = Callable[[Tensor, Split], None]


def compile_program(calls: Iterable[Call], capture: Capture, gather: Gather) -> Program:
    """A gather is no operation of the backend, so the stretches between gathers are captured."""
    steps: list[Program] = []
    stretch: list[Program] = []
    for call in calls:
        if not isinstance(call, AllGather):
            stretch.append(call)
        elif len(call.split.shares) > 1:
            steps += capture(partial(_run, stretch)), partial(gather, *call)
            stretch = []
    if stretch:
        steps.append(capture(partial(_run, stretch)))
    return partial(_run, steps)


def _run(programs: list[Program]) -> None:
    for program in programs:
        program()
