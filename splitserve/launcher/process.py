"""The launcher's handle on one child process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from weakref import WeakSet

import msgspec

from splitserve.launcher import messages
from splitserve.launcher.crashes import Reached
from splitserve.launcher.messages import AnyOrder, ChildFailed, Listening, Report, Working

_LINES: WeakSet[socket.socket] = WeakSet()


def _close_lines() -> None:
    """A child learns of the launcher's death when its line closes, so no fork may keep one."""
    for line in _LINES:
        if line.fileno() >= 0:
            os.close(line.detach())


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_close_lines)


class Child:
    """A process in a group of its own, so that a terminal's Ctrl-C reaches the launcher alone.

    Its fields change under `changed`, which is then notified.
    """

    def __init__(self, role: str, order: AnyOrder, changed: threading.Condition) -> None:
        self.role = role
        self.order = order
        self.report: Report | None = None  # the latest
        self.reached = Reached.START
        self.exit_code: int | None = None
        self._changed = changed
        self._line, theirs = socket.socketpair()
        _LINES.add(self._line)
        with theirs:
            # -P keeps a folder named `shared` in the user's directory from hiding ours.
            command = [sys.executable, "-P", "-m", "splitserve.launcher.child"]
            self._process = subprocess.Popen(
                [*command, role, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a command's stdout holds its answer and nothing else
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.pid = self._process.pid
        threading.Thread(target=self._follow, name=f"{role}-{self.pid}", daemon=True).start()

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    def cause_of_death(self) -> str:
        if isinstance(self.report, ChildFailed):
            return self.report.reason
        if self.exit_code is not None and self.exit_code < 0:
            hint = ", as happens when memory runs out" if self.exit_code == -signal.SIGKILL else ""
            return f"The {self.role} was killed by signal {-self.exit_code}{hint}."
        return f"The {self.role} exited with status {self.exit_code}; see its log above."

    def signal(self, number: int) -> None:
        with self._changed:
            if self.alive:  # and so not yet reaped: the pid is still its own
                os.kill(self.pid, number)

    def _follow(self) -> None:
        with self._line, self._line.makefile("rb") as reader:
            messages.send(self._line, self.order)
            with contextlib.suppress(ConnectionError, msgspec.DecodeError):  # it died mid-line
                for text in reader:
                    report: Report = msgspec.json.decode(text, type=Report)
                    with self._changed:
                        self.report = report
                        self.reached = max(self.reached, _shown_by(report))
                        self._changed.notify_all()
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        with self._changed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # whatever it left behind
            self.exit_code = self._process.wait()
            self._changed.notify_all()


def _shown_by(report: Report) -> Reached:
    if isinstance(report, Working):
        return Reached.PIECE if report.finished else Reached.FILE
    return Reached.LISTENING if isinstance(report, Listening) else Reached.START
