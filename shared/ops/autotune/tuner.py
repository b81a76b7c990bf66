"""Takes trials through the child, one candidate at a time, until the deadline."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from shared.device import Device
from shared.device.nvidia import driver_cuda
from shared.ops.autotune.cache import ResultCache
from shared.ops.autotune.child import ChildLostError, TrialProcess
from shared.ops.autotune.trial import PLAIN, Trial
from shared.ops.interface import Ops
from splitserve.protocol.records import AutotuneResult, DroppedCandidate

log = logging.getLogger(__name__)

_OUT_OF_TIME = "was not tried in time"
_TURN_S = 0.05  # between trials, in which a process that waits to measure its memory takes the lock


def autotune(
    device: Device, ops: Ops, trials: Sequence[Trial], budget_s: float, candidate_s: float = 30
) -> tuple[AutotuneResult, ...]:
    """One result for each trial. Put those that matter most first, since time may run out.

    The trials take at most `budget_s`, and a candidate that takes `candidate_s` is hanging. It
    holds the device's lock shared, so never call it from inside `Device.measure`.
    """
    deadline = time.monotonic() + budget_s
    cache = ResultCache(device.kind, str(driver_cuda()), ops.name, ops.build)
    results = {trial: result for trial in trials if (result := cache.read(trial))}
    if len(results) == len(set(trials)):
        return tuple(results[trial] for trial in trials)

    log.info("Autotuning for %s, which takes up to %.0f s, once.", device.kind, budget_s)
    tuner = _Tuner(device, deadline, candidate_s)
    with cache.locked(trials, budget_s), closing(tuner):
        for done, trial in enumerate(trials, 1):
            if (result := cache.read(trial)) is None:
                with tuner.turn():
                    result, lasting = tuner.run(trial)
                if lasting:
                    cache.write(trial, result)
            results[trial] = result
            progress = done, len(trials), result.subject, result.kept, result.speedup
            log.info("Autotuned %d of %d, %s: kept %s, at %.2f times the plain speed.", *progress)
    if any(gone.reason == _OUT_OF_TIME for result in results.values() for gone in result.dropped):
        log.warning("Autotuning ran out of time; to try again, delete %s.", cache.folder)
    return tuple(results[trial] for trial in trials)


class _PlainFormError(Exception):
    """It says nothing of the candidates: the device may be full, or allow only one process."""


class _Tuner:
    def __init__(self, device: Device, deadline: float, candidate_s: float) -> None:
        self._device, self._deadline, self._candidate_s = device, deadline, candidate_s
        self._child: TrialProcess | None = None
        self._fatal: dict[str, str] = {}  # forms that cost a child, and get no second one
        self._begun = False  # time that runs out before this went on a slow start, or on a wait

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The child allocates only in here. Waiting while another process measures is free."""
        began = time.monotonic()
        time.sleep(_TURN_S)
        with self._device.loading():
            self._deadline += time.monotonic() - began
            yield

    def close(self) -> None:
        if self._child is not None:
            with self._device.loading():
                self._child.close()

    def run(self, trial: Trial) -> tuple[AutotuneResult, bool]:
        """The result, and whether it holds for later starts too."""
        seconds: dict[str, float] = {}
        dropped: dict[str, str] = {}
        try:
            for name in trial.candidates:
                if name not in self._fatal and not (self._child and PLAIN in seconds):
                    self._begin(trial, seconds)
                answer = self._measure(trial, name, self._candidate_s)
                if isinstance(answer, str):
                    dropped[name] = answer
                else:
                    seconds[name] = answer
        except _PlainFormError as error:
            log.warning("Nothing was chosen for %s, since %s.", trial.subject, error)
            reason = f"was not tried, since {error}"
            return _result(trial, {}, dict.fromkeys(trial.candidates, reason)), False
        for name, reason in dropped.items():
            if reason != _OUT_OF_TIME:
                log.warning("Dropped %s for %s: it %s.", name, trial.subject, reason)
        crowded = any("OutOfMemory" in reason for reason in dropped.values())
        return _result(trial, seconds, dropped), self._begun and not crowded

    def _begin(self, trial: Trial, seconds: dict[str, float]) -> None:
        """The plain form has no deadline of its own, since it also waits for the child's start."""
        answer = self._measure(trial, PLAIN, float("inf"))
        if not isinstance(answer, str):
            seconds[PLAIN], self._begun = answer, True
        elif answer != _OUT_OF_TIME:
            raise _PlainFormError(f"the plain form {answer}")

    def _measure(self, trial: Trial, name: str, limit_s: float) -> float | str:
        if name in self._fatal:
            return self._fatal[name]
        if (left_s := self._deadline - time.monotonic()) <= 0:
            return _OUT_OF_TIME
        self._child = self._child or TrialProcess(self._device.place)
        try:
            return self._child.measure(trial, name, min(limit_s, left_s))
        except ChildLostError as error:
            self._child = None
            if time.monotonic() >= self._deadline:
                return _OUT_OF_TIME
            self._fatal[name] = str(error)
            return str(error)


def _result(trial: Trial, seconds: dict[str, float], dropped: dict[str, str]) -> AutotuneResult:
    eligible = [name for name in seconds if trial.must_be_faster or name != PLAIN]
    kept = min(eligible, key=seconds.__getitem__, default=PLAIN)
    return AutotuneResult(
        subject=trial.subject,
        kept=kept,
        speedup=seconds[PLAIN] / seconds[kept] if seconds else 1.0,
        dropped=tuple(DroppedCandidate(*pair) for pair in dropped.items()),
    )
