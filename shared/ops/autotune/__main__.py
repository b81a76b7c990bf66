"""Where candidates run: `python -P -m shared.ops.autotune FD DEVICE`."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from shared.device import Device, open_device
from shared.ops.autotune.trial import PLAIN, Form, Trial

_TIMINGS = 7
_ENOUGH_TIMING_S = 0.2
_REASON_CHARACTERS = 200


class CandidateChecker:
    """Holds one trial's inputs, and the bits of its plain form."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._form: Callable[[str], Form] | None = None
        self._expected: list[Tensor] = []

    def measure(self, trial: Trial, name: str) -> float | str:
        """The seconds that the form takes, or why it is dropped. PLAIN begins a trial."""
        if name == PLAIN:
            self._form, self._expected = None, []
            self._device.release()
            self._form = trial.prepare(self._device)
        assert self._form is not None
        outputs, run = self._form(name)
        bits = [output.reshape(-1).contiguous().view(torch.uint8) for output in outputs]
        if name == PLAIN:
            self._expected = [output.clone() for output in bits]
        elif not all(torch.equal(*pair) for pair in zip(bits, self._expected, strict=True)):
            return "gave other bits than the plain form"
        return self._seconds(run)

    def _seconds(self, run: Callable[[], object]) -> float:
        """The least of a few, since whatever else uses the device can only add."""
        run()
        self._device.synchronize()
        least, stop = math.inf, time.perf_counter() + _ENOUGH_TIMING_S
        for _ in range(_TIMINGS):
            if (began := time.perf_counter()) > stop and least < math.inf:
                break
            run()
            self._device.synchronize()
            least = min(least, time.perf_counter() - began)
        return least


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # it writes nothing there
    os._exit(0)


def main(fd: str, place: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    parent, device = Connection(int(fd)), open_device(torch.device(place))
    prover = CandidateChecker(device)
    while True:
        try:
            trial, name = parent.recv()
        except EOFError:
            return
        try:
            answer = prover.measure(trial, name)
        except Exception as error:
            device.synchronize()  # if the context is ruined, this ends the process
            answer = f"raised {error!r}"[:_REASON_CHARACTERS]
        parent.send(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
