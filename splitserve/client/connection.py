"""What the blocking and the asynchronous client have in common."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from splitserve.protocol import wire
from splitserve.protocol.errors import (
    ERROR_CODE,
    AuthenticationError,
    InvalidRequestError,
    UnavailableError,
    error_for_status,
)
from splitserve.v1.admin_pb2 import UpdateWeightsRequest
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # a long prompt's log-probabilities pass 4 MB
    # Pings find a server that vanished, while a stream may rightly be silent for minutes.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)


def model_for_server(model: str | os.PathLike[str]) -> str:
    """The server may work in another folder, so one that is meant here goes by its whole path.

    A `Path` is never a hub name. A string that names no folder here is the server's to look up.
    """
    name = os.fspath(model)
    local = os.path.expanduser(name)  # noqa: PTH111 (pathlib's raises for an unknown user)
    is_folder = not isinstance(model, str) or os.path.isdir(local)  # noqa: PTH112
    return str(Path(local).absolute()) if is_folder else name


def update_request(model: str | os.PathLike[str], revision: str | None) -> UpdateWeightsRequest:
    return wire.message_of(UpdateWeightsRequest, model=model_for_server(model), revision=revision)


class Connection:
    """A channel and its stubs. `flavour` is the module `grpc` or `grpc.aio`."""

    def __init__(
        self,
        flavour: Any,
        address: str,
        api_key: str | None,
        tls: bool,
        ca_file: str | os.PathLike[str] | None,
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise InvalidRequestError(
                f"{address} is a URL; give the gRPC address, such as {DEFAULT_ADDRESS}."
            )
        if api_key and not re.fullmatch(r"[ -~]+", api_key):
            raise AuthenticationError("The key must be printable ASCII, with no line break.")
        self._address = address
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        if tls or ca_file:
            roots = Path(ca_file).read_bytes() if ca_file else None
            credentials = grpc.ssl_channel_credentials(roots)
            self.channel = flavour.secure_channel(address, credentials, _OPTIONS)
        else:
            self.channel = flavour.insecure_channel(address, _OPTIONS)
        self.inference = InferenceStub(self.channel)
        self.admin = AdminStub(self.channel)

    @contextmanager
    def call(
        self, timeout: float | None, request_id: str | None = None
    ) -> Iterator[dict[str, Any]]:
        """Yields the options for one call, and turns its failure into a splitserve error."""
        if request_id and not re.fullmatch(r"[!-~]{1,128}", request_id):
            raise InvalidRequestError("request_id must be at most 128 visible ASCII characters.")
        named = (("x-request-id", request_id),) if request_id else ()
        try:
            yield {"timeout": timeout, "metadata": self._metadata + named}
        except grpc.RpcError as failure:
            status: Any = failure
            name, trailers = status.code().name, dict(tuple(status.trailing_metadata() or ()))
            error = error_for_status(name, status.details() or name, trailers.get(ERROR_CODE))
            answered = trailers.get("x-request-id")
            if isinstance(error, UnavailableError) and not answered:
                error = UnavailableError(self._why_unreachable(str(error)))
            error.request_id = answered or request_id
            raise error from None

    def _why_unreachable(self, details: str) -> str:
        if "http1.x server" in details or "ALPN" in details:  # gRPC's words, without TLS and with
            return (
                f"{self._address} is an HTTP port; give the server's gRPC address, "
                f"such as {DEFAULT_ADDRESS}."
            )
        return f"No answer from {self._address}; check that a server runs there ({details})."
