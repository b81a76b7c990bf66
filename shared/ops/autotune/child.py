"""Starts, asks and ends the process in which candidates run."""

import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress

import torch

from shared.ops.autotune.trial import Trial

_EXIT_S = 5.0


class ChildLostError(Exception):
    """It ended or hung, and is gone. The text says what the form did."""


class TrialProcess:
    def __init__(self, place: torch.device) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            fd = theirs.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "shared.ops.autotune", str(fd), str(place)],
                stdin=subprocess.PIPE,  # its end tells the child that this process has gone
                stdout=2,  # a command's stdout holds its answer and nothing else
                pass_fds=[fd],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # with the compilers that it starts
            )

    def measure(self, trial: Trial, name: str, timeout_s: float) -> float | str:
        """The seconds that the form takes, or why it is dropped. PLAIN begins a trial."""
        try:
            self._connection.send((trial, name))
            if self._connection.poll(timeout_s):
                answer: float | str = self._connection.recv()
                return answer
            cause = f"gave no answer in {timeout_s:.0f} s"
        except (EOFError, OSError):
            cause = "ended its process"
        self.close()
        raise ChildLostError(cause)

    def close(self) -> None:
        """Returns once its memory is free, unless the driver keeps it from ending."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_EXIT_S)
        self._connection.close()
