"""Progress, on stderr: live on a terminal, and as an occasional line anywhere else."""

import sys
import threading
import time
from typing import Self

from splitserve.protocol.terminal import one_line

_FIRST_LINE_S = 2.0  # what is over sooner needs no mention in a log
_LINE_INTERVAL_S = 15.0


def note(message: str) -> None:
    print(one_line(message), file=sys.stderr, flush=True)


class Progress:
    """Shows that work goes on. With a `total`, also how much of it is done."""

    def __init__(self, description: str, *, total: int | None = None, done: int = 0) -> None:
        from rich import progress
        from rich.console import Console

        console = Console(stderr=True)
        columns = [
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
        ]
        if total is None:
            columns.append(progress.TimeElapsedColumn())
        else:
            bar, count = progress.BarColumn(), progress.MofNCompleteColumn()
            columns += [bar, count, progress.TimeRemainingColumn()]
        self._live = console.is_terminal and not console.is_dumb_terminal
        self._display = progress.Progress(
            *columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4
        )
        self._id = self._display.add_task(one_line(description), total=total, completed=done)
        self._over = threading.Event()
        self._lines = threading.Thread(target=self._print_lines, daemon=True)

    def __enter__(self) -> Self:
        (self._display if self._live else self._lines).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._live:
            self._display.stop()
        else:
            self._lines.join()

    def update(self, description: str, *, advance: int = 0) -> None:
        self._display.update(self._id, description=one_line(description), advance=advance)

    def _print_lines(self) -> None:
        [task] = self._display.tasks
        started, pause = time.monotonic(), _FIRST_LINE_S
        while not self._over.wait(pause):
            count = "" if task.total is None else f"{task.completed:.0f} of {task.total:.0f}, "
            note(f"{task.description} ({count}{time.monotonic() - started:.0f} s)")
            pause = _LINE_INTERVAL_S
