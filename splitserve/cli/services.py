"""`serve`, `encoder` and `decoder`."""

import logging
import signal
from typing import Annotated, Any, Literal

import typer

from splitserve.cli.flags import read_flags, with_flags
from splitserve.protocol.errors import UnavailableError
from splitserve.settings import (
    DEFAULT_MODEL,
    DecoderSettings,
    EncoderSettings,
    ServerSettings,
    Settings,
    require_linux,
)

Model = Annotated[str, typer.Argument(envvar="SPLITSERVE_MODEL", help="A hub name or a folder.")]
ModelFlag = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="Another way to give MODEL.")
]

# With these, vLLM is asked for what is always so here.
AlwaysOn = Annotated[
    bool,
    typer.Option(
        *("--enable-chunked-prefill", "--enable-sleep-mode", "--enable-auto-tool-choice"),
        *("--enable-request-id-headers", "--enable-prompt-tokens-details"),
        *("--disable-log-requests", "--no-enable-log-requests", "--disable-uvicorn-access-log"),
        hidden=True,
    ),
]
SchedulingPolicy = Annotated[Literal["fcfs", "priority"], typer.Option(hidden=True)]
ToolCallParser = Annotated[str, typer.Option(hidden=True)]  # here, the chat template tells

logger = logging.getLogger(__name__)


@with_flags(ServerSettings)
def serve(
    context: typer.Context,
    model: Model = DEFAULT_MODEL,
    model_flag: ModelFlag = None,
    always_on: AlwaysOn = False,
    scheduling_policy: SchedulingPolicy = "priority",
    tool_call_parser: ToolCallParser = "",
    **flags: Any,
) -> None:
    """Start both services, as separate processes, and keep them running."""
    settings = _prepare(ServerSettings, _chosen(context, model, model_flag), flags)
    if settings.node_rank:  # such a host has only ranks
        _run_decoder(settings.for_decoder())
        return
    from splitserve.launcher import Launcher

    server = Launcher(settings)
    signal.signal(signal.SIGTERM, lambda *_: server.stop(drain=True))
    signal.signal(signal.SIGINT, lambda *_: server.stop())
    with server:
        try:
            server.wait_until_listening()
        except UnavailableError:  # stopped by a signal
            return
        _announce(server.grpc_address, server.http_url)
        server.wait()
    if server.error:
        raise server.error


@with_flags(EncoderSettings)
def encoder(
    context: typer.Context, model: Model = DEFAULT_MODEL, model_flag: ModelFlag = None, **flags: Any
) -> None:
    """Run the encoder service alone."""
    settings = _prepare(EncoderSettings, _chosen(context, model, model_flag), flags)
    from encoder_service.main import run

    run(settings, _announce)


@with_flags(DecoderSettings)
def decoder(
    context: typer.Context, model: Model = DEFAULT_MODEL, model_flag: ModelFlag = None, **flags: Any
) -> None:
    """Run the decoder service alone. Name its encoders with --encoder."""
    _run_decoder(_prepare(DecoderSettings, _chosen(context, model, model_flag), flags))


def _run_decoder(settings: DecoderSettings) -> None:
    from decoder_service.main import run

    run(settings, _announce)


def _chosen(context: typer.Context, model: str, flag: str | None) -> str:
    source = context.get_parameter_source("model")
    if flag not in (None, model) and source and source.name == "COMMANDLINE":
        raise typer.BadParameter("MODEL names another model; give one.", param_hint="--model")
    return model if flag is None else flag


def _prepare(kind: type[Settings], model: str, flags: dict[str, Any]) -> Settings:
    require_linux()
    settings = kind(model=model, **read_flags(kind, flags))
    from shared.telemetry import logs

    logs.configure(settings.log_level, settings.log_format)
    # Until a service sets its own handlers it holds nothing, and may die where it stands.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return settings


def _announce(grpc_address: str, http_url: str = "") -> None:
    logger.setLevel(logging.INFO)  # at any --log-level: it is the only way to learn a free port
    http = f" and for HTTP on {http_url}" if http_url else ""
    logger.info("Listening for gRPC on %s%s", grpc_address, http)
