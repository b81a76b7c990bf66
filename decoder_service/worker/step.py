"""A step between its launch and its collection."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from decoder_service.models.shard import Shard
from decoder_service.plan import Plan, StepResult, Timing
from decoder_service.worker.sampling.sampler import PendingSamples
from shared.device import Device, Event

Phase = Literal["load", "compute"]


class LaunchedStep:
    event: Event
    """After all of the step's work. Until then its blocks and pages must not go to others."""

    def __init__(self, plan: Plan, shard: Shard, device: Device) -> None:
        self.plan, self._shard, self._device = plan, shard, device
        self.loaded: tuple[tuple[int, int, int], ...] = ()
        self.pending: PendingSamples | None = None  # on the last stage
        self._marks: dict[Phase, tuple[Event, Event]] = {}

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        start = self._device.record(timed=True) if self.plan.timed else None
        yield
        if start is not None:
            self._marks[phase] = start, self._device.record(timed=True)

    def seal(self) -> None:
        self.event = self._device.record(self.plan.timed)

    def collect(self) -> StepResult:
        """Wait for the event: a rank's only wait for its device."""
        self.event.synchronize()
        step, timings = self.plan.step, (self._timing(),) if "compute" in self._marks else ()
        if self.pending is None:
            return StepResult(step, timings=timings)
        return StepResult(step, self.pending.samples(), self.pending.prompt_scores(), timings)

    def _timing(self) -> Timing:
        def times(phase: Phase) -> tuple[int, int]:
            start, end, _ = self._device.times_ns([*self._marks[phase], self.event])
            return start, end

        place = self._shard.stage, self._shard.tensor_rank, self._shard.context_rank, os.getpid()
        return Timing(*place, times("compute"), times("load") if self.loaded else None, self.loaded)
