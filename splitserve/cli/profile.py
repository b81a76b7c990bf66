"""`splitserve profile`."""

import re
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Annotated

import typer

from splitserve.cli.progress import Progress, note
from splitserve.cli.target import DEFAULT_SERVER, AdminKey, ApiKey, CaFile, Server, Target, Tls
from splitserve.protocol.errors import InvalidRequestError
from splitserve.protocol.records import ProfileKind, Trace
from splitserve.protocol.terminal import one_line

if TYPE_CHECKING:
    from splitserve.client import Client

_LONGEST_S = 3600


def profile(
    seconds: Annotated[
        float, typer.Option(metavar="N", help="How long to record. Ctrl-C ends it sooner.")
    ] = 5,
    kind: Annotated[
        ProfileKind, typer.Option(help="`cuda` only tells an attached Nsight when to record.")
    ] = "torch",
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to put the traces.")] = Path(),
    stop: Annotated[
        bool, typer.Option("--stop", help="Only end a profile that was left running.")
    ] = False,
    server: Server = DEFAULT_SERVER,
    admin_key: AdminKey = None,
    api_key: ApiKey = None,
    tls: Tls = False,
    ca_file: CaFile = None,
) -> None:
    """Record what every rank and encoder computes, as traces that Perfetto opens."""
    if not 0 < seconds <= _LONGEST_S:
        raise typer.BadParameter(f"give above 0 and at most {_LONGEST_S}.", param_hint="--seconds")
    target = Target(server, admin_key or api_key, tls, ca_file)
    _check_writable(out)  # the server hands its traces over only once
    with target.client() as client:
        if stop:
            _collect(client, out)
            return
        client.start_profile(kind)
        try:
            with suppress(KeyboardInterrupt), Progress(f"Recording for {seconds:g} s"):
                time.sleep(seconds)
        finally:  # also after SIGTERM, since a profile that is left running keeps growing
            _collect(client, out)


def _collect(client: "Client", folder: Path) -> None:
    with Progress("Collecting the traces"):
        traces = client.stop_profile()
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for trace in traces:
        print(one_line(str(_write(trace, folder, stamp))))
    if not traces:
        note("The server had no trace to give.")


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidRequestError(
            f"Cannot write into {folder} ({error.strerror}); choose another --out."
        ) from None


def _write(trace: Trace, folder: Path, stamp: str) -> Path:
    """No name from the server can lead out of the folder, or replace a file."""
    name = re.sub(r"[^\w.-]", "_", trace.name, flags=re.ASCII)[-100:]
    numbers = (f"-{number}" if number > 1 else "" for number in count(1))
    paths = (folder / f"{stamp}{number}-{name}" for number in numbers)
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        file.write(trace.data)
    return path
