"""The server that a command talks to: one that runs already, or one started for the command."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from splitserve.cli.flags import options_of, read_flags, with_flags
from splitserve.cli.progress import Progress
from splitserve.protocol.errors import NotFoundError, UnavailableError
from splitserve.protocol.records import ModelInfo
from splitserve.settings import DEFAULT_MODEL, ServerSettings, check_address, require_linux

if TYPE_CHECKING:
    from splitserve.client import AsyncClient, Client
    from splitserve.launcher import Launcher

DEFAULT_SERVER = "127.0.0.1:50051"
_START_TIMEOUT_S = 900
_OWN = "Without --server"

Server = Annotated[
    str | None,
    typer.Option(envvar="SPLITSERVE_SERVER", metavar="HOST:PORT", help="A server's gRPC address."),
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="SPLITSERVE_API_KEY", metavar="KEY", help="The server's key.")
]
AdminKey = Annotated[
    str | None,
    typer.Option(envvar="SPLITSERVE_ADMIN_KEY", metavar="KEY", help="The server's admin key."),
]
Tls = Annotated[bool, typer.Option("--tls", help="Use TLS, trusting the system's authorities.")]
CaFile = Annotated[Path | None, typer.Option(help="Use TLS, trusting this PEM certificate.")]
Model = Annotated[
    str | None,
    typer.Option(
        envvar="SPLITSERVE_MODEL",
        metavar="NAME",
        help="A hub name or a folder to start; with --server, the name that it must serve.",
        show_default=False,
    ),
]

# A command's own server listens where the command chooses, and serves nobody else.
with_server_flags = with_flags(
    ServerSettings,
    panel=_OWN,
    without=(
        *("host", "grpc_port", "http_port", "ssl_certfile", "ssl_keyfile", "api_key", "admin_key"),
        *("encoder", "encoder_ca_file", "drain_timeout", "ignore_tools"),
        *("nnodes", "node_rank", "master_addr", "master_port", "master_ca_file", "node_timeout"),
        "headless",
    ),
)


@dataclass(frozen=True)
class Target:
    address: str | None  # None: a server is to be started
    api_key: str | None = None
    tls: bool = False
    ca_file: Path | None = None
    launcher: "Launcher | None" = None

    def __post_init__(self) -> None:
        if self.address is not None:
            check_address(self.address, "--server")

    def client(self) -> "Client":
        from splitserve.client import Client

        return Client(self.address or DEFAULT_SERVER, **self._access())

    def async_client(self) -> "AsyncClient":
        from splitserve.client import AsyncClient

        return AsyncClient(self.address or DEFAULT_SERVER, **self._access())

    def check_running(self) -> None:
        """Raise the reason, if the command's own server has ended."""
        if self.launcher and self.launcher.error:
            raise self.launcher.error

    def model_info(self, name: str | None = None) -> ModelInfo:
        """What the server serves, once it has started."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        with self.client() as client, Progress(f"Waiting for {self.address or DEFAULT_SERVER}"):
            while client.status().state == "starting":
                if time.monotonic() > deadline:
                    raise UnavailableError("The server is still starting; see its log.")
                time.sleep(0.2)
            info = client.model_info()
        if name and not self.launcher and name not in info.names:
            raise NotFoundError(f"The server serves {', '.join(info.names)}; drop --model {name}.")
        return info

    def _access(self) -> dict[str, Any]:
        # Where a server's variable holds several keys, any of them will do.
        key = next(iter((self.api_key or "").split()), None)
        return {"api_key": key, "tls": self.tls, "ca_file": self.ca_file}


def own_server(target: Target, model: str | None, flags: dict[str, Any]) -> ServerSettings | None:
    """The settings of the server to start, or None with --server."""
    if target.address is not None:
        for option in options_of(ServerSettings):
            if flags.get(option.setting):
                raise typer.BadParameter(
                    "with --server it has no effect; give it to `splitserve serve`.",
                    param_hint=option.name,
                )
        return None
    require_linux()
    given = read_flags(ServerSettings, flags)
    given.setdefault("log_level", "warning")
    return ServerSettings(
        **given,
        model=model or DEFAULT_MODEL,
        grpc_port=0,
        http_port=0,
        api_key=(secrets.token_urlsafe(),),  # others on this machine can reach its ports
    )


@contextmanager
def running(target: Target, settings: ServerSettings | None) -> Iterator[Target]:
    """`target` itself, or the server of `settings`, ready, for as long as the context lasts."""
    if settings is None:
        yield target
        return
    from shared.telemetry import logs
    from splitserve.launcher import Launcher

    logs.configure(settings.log_level, settings.log_format)
    with Launcher(settings) as launcher:
        launcher.wait_for_model()  # a download draws its own bars
        with Progress(f"Loading {settings.model}"):
            launcher.wait_until_ready()
        yield Target(launcher.grpc_address, settings.api_key[0], launcher=launcher)
