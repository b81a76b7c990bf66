"""Runs a command in the test's own process, which spares an interpreter's start."""

import contextlib
import io
import os
import signal
from typing import NamedTuple
from unittest import mock

from splitserve.cli import main
from tests.support.servers import environment


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The one line that a failure ends with."""
        errors = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.status != 0 and "Traceback" not in self.err, self.err
        assert errors == self.err.splitlines()[-1:] != [], self.err
        return errors[0]


def command(*arguments, env=None):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with (
        mock.patch("sys.argv", ["splitserve", *map(str, arguments)]),
        mock.patch.dict(os.environ, environment(env), clear=True),
        mock.patch("shared.telemetry.logs.configure"),  # pytest owns this process's logging
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
    ):
        try:
            main()
        except SystemExit as end:
            return Outcome(end.code or 0, out.getvalue(), err.getvalue())
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
