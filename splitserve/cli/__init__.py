"""The `splitserve` command. Commands import what is heavy only when they run."""

import io
import os
import signal
import sys
from importlib.metadata import version as installed_version
from typing import Annotated, NoReturn

import typer

from splitserve.cli import ask, batch, bench, chat, profile, services, sleep, status, verify
from splitserve.protocol.errors import SplitserveError
from splitserve.protocol.terminal import one_line

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
_VARIABLES = "Each flag is also a variable: --log-level is SPLITSERVE_LOG_LEVEL."
for service in (services.serve, services.encoder, services.decoder):
    app.command(epilog=_VARIABLES)(service)
for command in (
    *(ask.ask, chat.chat, batch.batch, status.status, sleep.sleep, sleep.wake),
    *(sleep.update_weights, profile.profile, verify.verify, bench.bench),
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def splitserve(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Serve a multimodal language model, and put questions to it."""
    if version:
        print(installed_version("splitserve"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    # gRPC's own log would say again, less clearly, what our errors say.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Unwind, so that a command stops the services it started.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(app(prog_name="splitserve", standalone_mode=False))
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except SplitserveError as error:
        _fail(str(error), 1)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error), 1)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {one_line(message)}", file=sys.stderr)
    sys.exit(status)
